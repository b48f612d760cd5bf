"""`attn_implementation="lanewise"`: transformers' own code for "sdpa", with its one call of PyTorch taken over."""

from __future__ import annotations

import sys

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from lanewise.models.attention import AttentionPatch, Interception, Settings
from lanewise.models.patches import INTERFACE_TALLY, RECORD, Tally

# Tensors that models pass on to every attention function, and that the mask already stands for.
_HARMLESS = {"position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_HARMLESS |= {"seq_idx", "labels", "num_items_in_batch", "input_ids", "token_type_ids", "encoder_attention_mask"}
_TAKEN = sdpa_attention_forward.__code__.co_varnames[: sdpa_attention_forward.__code__.co_argcount]


def attention(module: torch.nn.Module, *args: object, **kwargs: object) -> object:
    for name, value in kwargs.items():
        is_unknown_tensor = isinstance(value, torch.Tensor) and name not in _TAKEN and name not in _HARMLESS
        if is_unknown_tensor or (name == "softcap" and value is not None):
            raise ValueError(
                f'{type(module).__name__} passes {name} to its attention, and attn_implementation="lanewise" cannot'
                ' apply it; use "eager"'
            )
    if isinstance(getattr(module, RECORD, None), AttentionPatch):  # which has its own settings
        return sdpa_attention_forward(module, *args, **kwargs)
    with Interception(Settings(), _tally_of(module)):
        return sdpa_attention_forward(module, *args, **kwargs)


def _tally_of(module: torch.nn.Module) -> Tally:
    """Tracing may not add to a module, so a model that is only ever compiled keeps no counts."""
    tally: Tally | None = getattr(module, INTERFACE_TALLY, None)
    if tally is None:
        tally = Tally()
        if not torch.compiler.is_compiling():
            setattr(module, INTERFACE_TALLY, tally)
    return tally


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_own_attention(configuration_module: str) -> bool:
    """Such a model would add our boolean mask to its logits."""
    name = configuration_module.replace(".configuration_", ".modeling_")
    code = sys.modules.get(name) if name != configuration_module else None
    if code is None or hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        return False
    return any(name.endswith("Attention") for name in vars(code))


def mask(*args: object, **kwargs: object) -> object:
    config = type(kwargs.get("config"))
    if _has_own_attention(config.__module__):
        raise ValueError(
            f'models of {config.__name__} have their own attention, and cannot take attn_implementation="lanewise"'
        )
    return sdpa_mask(*args, **kwargs)
