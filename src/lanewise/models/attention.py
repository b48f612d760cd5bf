"""Takes over a module's calls of `F.scaled_dot_product_attention`.

A function mode is on while the module runs, on that thread alone. So the model's own code, processors included, still
makes Q, K, V and the mask, and nothing global changes. `torch.compile` traces through the mode and leaves none of it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from lanewise import ops
from lanewise.models import calls, sparsity
from lanewise.models.patches import Patch, Tally
from lanewise.models.torch_internals import function_modes, is_in_autograd_function, pytorch_attention
from lanewise.ops.attention.checks import WIDEST
from lanewise.ops.attention.int8 import config as int8_config

_WIDEST_TO_TRAIN = 128  # channels of a head


class Settings(NamedTuple):
    is_int8: bool = False
    keep: float | sparsity.Schedule = 1.0

    def __str__(self) -> str:
        kernel = "INT8 where it is faster and passes its check, else exact" if self.is_int8 else "exact"
        share = "a scheduled share" if isinstance(self.keep, sparsity.Schedule) else f"{self.keep:g}"
        return kernel if self.keep == 1 else f"{kernel}; long self-attention keeps {share} of its blocks"


class Call(NamedTuple):
    """PyTorch's arguments."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


def _refusal(call: Call) -> str | None:
    q, k, v, mask = call[:4]
    if reason := calls.refusal((q, k, v, mask), gives_gradients=True):
        return reason
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.numel() == 0 or k.numel() == 0 or v.numel() == 0:
        return "an input is empty"
    if q.shape[-1] > WIDEST or v.shape[-1] > WIDEST:
        return f"a head has over {WIDEST} channels"
    if mask is not None and mask.dtype not in (torch.bool, *calls.FLOATS):
        return "the mask is not boolean, f16, bf16 or f32"
    if mask is not None and call.is_causal:
        return "it has both a mask and is_causal"
    if q.dtype not in calls.FLOATS or k.dtype not in calls.FLOATS or v.dtype not in calls.FLOATS:
        return "the inputs are not f16 or bf16"
    if any(_is_foreign(mode) for mode in function_modes()):
        return "another function mode is on"
    return _refusal_to_train(call) if _is_training(call) else None


def _is_training(call: Call) -> bool:
    needs_gradients = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:4])
    return needs_gradients or call.dropout_p != 0


def _refusal_to_train(call: Call) -> str | None:
    """With dropout this must not depend on the grad mode: a reentrant checkpoint's two passes need the same mask."""
    mask = call.attn_mask
    if mask is not None and mask.is_floating_point() and (call.dropout_p != 0 or mask.requires_grad):
        return "the mask may need a gradient"
    if call.query.is_cuda and not _trains_faster(call):
        return "PyTorch's kernels train it as fast"
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hopper(device: torch.device) -> bool:
    return bool(torch.cuda.get_device_capability(device) == (9, 0))


def _trains_faster(call: Call) -> bool:
    mask = call.attn_mask
    has_dense_bias = mask is not None and mask.is_floating_point() and mask.ndim > 1 and mask.shape[-2] != 1
    is_wide = max(call.query.shape[-1], call.value.shape[-1]) > _WIDEST_TO_TRAIN
    return _is_hopper(call.query.device) and not (has_dense_bias or is_wide)


def _is_foreign(mode: object) -> bool:
    """Such a mode may replace attention, as diffusers' perturbed guidance does, and would never see the call."""
    return not (isinstance(mode, Interception) or type(mode).__module__.startswith("torch."))


def _is_regular(call: Call) -> bool:
    """Whether it is [B, H, L, D] with no broadcasting, and masks whole keys at most, as INT8 and sparsity need."""
    q, k, v, mask = call[:4]
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[0] != k.shape[0]:
        return False
    if q.shape[1] != k.shape[1] and not call.enable_gqa:
        return False
    if mask is None:
        return True
    return mask.dtype == torch.bool and mask.ndim == 4 and bool(mask.shape[1:] == (1, 1, k.shape[2]))


def attend(call: Call, settings: Settings, tally: Tally) -> torch.Tensor | None:
    """None if the call is declined."""
    if reason := _refusal(call):
        tally.declined(reason)
        return None
    q, k, v, mask, dropout_p, is_causal, scale, enable_gqa = call
    if dtype := calls.autocast_type(q):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)

    is_lossy = settings.is_int8 or settings.keep != 1
    may_lose = is_lossy and _is_regular(call) and not (_is_training(call) or is_in_autograd_function())
    is_one_type = q.dtype == k.dtype == v.dtype
    blocks = sparsity.block_mask(settings.keep, q, k, mask, is_causal, scale) if may_lose and is_one_type else None
    sparse = "" if blocks is None else ", sparse"
    if may_lose and is_one_type and settings.is_int8 and int8_config.pays(q.shape, k.shape, is_causal, bool(sparse)):
        out, is_exact = ops.int8_attention(
            q,
            k,
            v,
            scale=scale,
            attn_mask=mask,
            is_causal=is_causal,
            block_mask=blocks,
            keep_layout=True,
            return_exact_heads=True,
        )
        tally.ran("INT8" + sparse)
        tally.checked(is_exact)
        return out
    if not is_one_type or q.dtype not in calls.HALVES:
        tally.declined("the inputs are not f16 or bf16")
        return None
    tally.ran("exact" + sparse)
    return ops.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa, block_mask=blocks)


class Interception(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, settings: Settings, tally: Tally) -> None:
        super().__init__()
        self.settings = settings
        self.tally = tally
        self.has_seen_attention = False

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, torch.Tensor] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function is pytorch_attention:
            self.has_seen_attention = True
            result = attend(Call(*args, **kwargs), self.settings, self.tally)
            if result is not None:
                return result
        elif torch.compiler.is_dynamo_compiling() and function is torch.Tensor.unflatten:
            return torch.unflatten(*args, **kwargs)  # Dynamo cannot trace the method's body
        return function(*args, **kwargs)


class AttentionPatch(Patch):
    kind = "attention"

    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        super().__init__(module)
        self.settings = settings
        self.detail = str(settings)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self.is_active:
            return self.own(*args, **kwargs)
        if self.settings.keep == 1 and _are_too_small([*args, *kwargs.values()]):
            self.tally.declined(calls.TOO_SMALL)
            return self.own(*args, **kwargs)
        return self.intercept(self.own, *args, **kwargs)

    def intercept(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Calls it with its attention taken over."""
        interception = Interception(self.settings, self.tally)
        with interception:
            result = function(*args, **kwargs)
        if not interception.has_seen_attention:
            self.tally.declined("it did not call F.scaled_dot_product_attention")
        return result


def _are_too_small(arguments: Sequence[object]) -> bool:
    """Going by the hidden states, which come first."""
    for x in arguments:
        if isinstance(x, torch.Tensor):
            return x.is_floating_point() and calls.is_too_small_to_attend(x)
    return False
