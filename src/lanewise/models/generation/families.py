"""Reads a model's weights and sizes, and declines one in which any code would run that the decode step skips.

A model is read anew at each call, and nothing keeps the result. So no change is missed, and no old weight stays alive.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F

from lanewise.models import calls, registration
from lanewise.models.generation.network import (
    NO_NORM,
    Declined,
    Layer,
    Network,
    Norm,
    Projection,
    Shape,
    Weight,
    format_of,
    rows_of,
)
from lanewise.models.patches import is_wrapped
from lanewise.models.torch_internals import has_global_hooks, has_hooks, hooks_of, parameter, pytorch_attention
from lanewise.nn.linear import QuantizedLinear

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_ATTENTIONS = ("sdpa", "eager", "lanewise", "flex_attention", "flash_attention_2", "flash_attention_3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
_HEAD_DIMS = range(16, 257, 16)
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_HELPERS = (  # functions of a family's Python module, whose work the decode step does
    "apply_rotary_pos_emb",
    "rotate_half",
    "repeat_kv",
    "eager_attention_forward",
    "create_causal_mask",
    "create_sliding_window_causal_mask",
)
_STOCK = ("transformers", "torch", "kernels")  # the last decorates transformers' layers
_OUTPUT_RECORDER = "transformers.utils.output_capturing"  # whose hooks stay for good, and act only when asked


def can_generate(module: torch.nn.Module) -> bool:
    return any(owner.__name__ == "GenerationMixin" for owner in type(module).__mro__)


def family_of(module: torch.nn.Module) -> str | None:
    """None for a subclass too, and for remote code of the same name."""
    name = type(module).__name__.removesuffix("ForCausalLM")
    home = f"transformers.models.{name.lower()}.modeling_{name.lower()}"
    return name if name in FAMILIES and can_generate(module) and type(module).__module__ == home else None


def formats(module: torch.nn.Module, precision: str) -> dict[torch.nn.Module, str]:
    """For the linear layers that a step reads, if this model has one.

    K and V take the format of Q, however narrow they are, since one launch reads all three. The head is a large share
    of the bytes, but its errors reach the logits undamped, so it keeps 8 bits.
    """
    if family_of(module) is None:
        return {}
    found = {part: precision for name, part in module.named_modules() if name.rpartition(".")[2] in _PROJECTIONS}
    return found if module.config.tie_word_embeddings else found | {module.lm_head: "int8"}


@functools.lru_cache(maxsize=256)
def _is_stock_file(path: str) -> bool:
    folders = [Path(inspect.getfile(sys.modules[library])).parent for library in _STOCK if library in sys.modules]
    return any(map(Path(path).is_relative_to, folders))


def is_stock(function: object) -> bool:
    """Whether it is transformers' or PyTorch's own code, and so is all that it wraps."""
    if isinstance(function, torch.nn.Module):  # which `kernels` makes of a function
        return is_stock(type(function).forward)
    code = getattr(function, "__code__", None)
    if code is None or not _is_stock_file(code.co_filename):
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)


def _require_stock_functions(code: ModuleType, attention: str) -> None:
    """A replacement may differ only on long texts, where the check of the logits would miss it."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    functions = {name: vars(code)[name] for name in _HELPERS if name in vars(code)}
    for role, registry in ("attention", code.ALL_ATTENTION_FUNCTIONS), ("mask", ALL_MASK_ATTENTION_FUNCTIONS):
        if attention != registration.NAME and attention in registry:
            functions[f"the {role} function of {attention!r}"] = registry[attention]
    for name, function in functions.items():
        if not is_stock(function):
            raise Declined(f"{name} was replaced")
    if attention in ("sdpa", registration.NAME) and F.scaled_dot_product_attention is not pytorch_attention:
        raise Declined("F.scaled_dot_product_attention was replaced")


class _Reader:
    """Its time is part of the first token's. So it reads a module's dictionaries, and not its slow attributes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.family = type(model).__name__.removesuffix("ForCausalLM")
        self.code = sys.modules[type(model).__module__]
        self.floats: list[torch.Tensor] = []
        self.codes: list[torch.Tensor] = []
        self.settings: list[object] = []
        self.known: set[tuple[type, tuple[str, ...]]] = {(QuantizedLinear, ("Linear",))}

    def decline(self, module: torch.nn.Module, problem: str) -> Declined:
        name = next(name for name, part in self.model.named_modules() if part is module)
        return Declined(f"{name or 'the model'} {problem}")

    def require_class(self, module: torch.nn.Module, names: tuple[str, ...]) -> None:
        kind = type(module)
        is_at_home = kind.__module__.startswith((self.code.__name__, "torch.nn.", "transformers.activations"))
        if not is_at_home or kind.__name__.removeprefix(self.family) not in names:
            raise self.decline(module, f"is a {kind.__module__}.{kind.__name__}, which the decode step does not know")
        for method in ("forward", "__call__"):
            if not is_stock(getattr(kind, method)):
                raise self.decline(module, f"runs other code, as the {method} of {kind.__name__} was replaced")
        self.known.add((kind, names))

    def plain(self, module: torch.nn.Module, *names: str) -> torch.nn.Module:
        """The module, if a call of it runs just the code of a class with one of these names."""
        if (type(module), names) not in self.known:
            self.require_class(module, names)
        if is_wrapped(module):
            raise self.decline(module, "has a wrapped forward, as under offloading or torch.compile")
        if has_hooks(module) and any(getattr(x, "__module__", None) != _OUTPUT_RECORDER for x in hooks_of(module)):
            raise self.decline(module, "has a hook")
        return module

    def parameter(self, module: torch.nn.Module, name: str) -> torch.Tensor | None:
        found = parameter(module, name)
        if found is not None:
            self.floats.append(found)
        return found

    def weight(self, linear: torch.nn.Module) -> Weight:
        if type(self.plain(linear, "Linear")) is not QuantizedLinear:
            return self.parameter(linear, "weight")
        quantized = linear.quantized_weight
        self.codes += quantized.codes, quantized.scales
        return quantized

    def norm(self, module: torch.nn.Module | None) -> Norm:
        if module is None:
            return NO_NORM
        weight = self.parameter(self.plain(module, "RMSNorm"), "weight")
        self.settings.append(module.variance_epsilon)
        return Norm(weight, module.variance_epsilon)

    def projection(
        self, norm: torch.nn.Module | None, *linears: torch.nn.Module, activation: str | None = None
    ) -> Projection:
        weights = tuple(map(self.weight, linears))
        biases = tuple(bias for linear in linears if (bias := self.parameter(linear, "bias")) is not None)
        if len(set(map(format_of, weights))) > 1 or len(biases) not in (0, len(linears)):
            raise self.decline(linears[0], "differs in its format or its bias from a layer with the same input")
        return Projection(self.norm(norm), weights, biases or None, activation)

    def windows(self) -> Iterator[int | None]:
        """Mistral's layers share one, and Llama has none whatever its config says."""
        config = self.model.config
        if self.family.startswith("Qwen"):
            return (config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
        return itertools.repeat(config.sliding_window if self.family == "Mistral" else None)

    def layer(self, index: int, module: torch.nn.Module, window: int | None) -> Layer:
        parts = self.plain(module, "DecoderLayer")._modules
        attention = self.plain(parts["self_attn"], "Attention")
        parts = parts | attention._modules | self.plain(parts["mlp"], "MLP")._modules
        self.plain(parts["mlp"].act_fn, "SiLU", "SiLUActivation")
        if attention.training and attention.attention_dropout:
            raise self.decline(attention, "has dropout, as the model is in training mode")
        if not attention.is_causal or attention.layer_idx != index:
            raise self.decline(attention, "is not causal, or uses another layer's cache")
        q_norm = self.norm(parts.get("q_norm"))
        k_norm = self.norm(parts.get("k_norm"))
        if q_norm.eps != k_norm.eps:
            raise self.decline(attention, "has norms of Q and K that differ in their eps")
        self.settings += attention.scaling, window
        gate_up = parts["gate_proj"], parts["up_proj"]
        return Layer(
            qkv=self.projection(parts["input_layernorm"], parts["q_proj"], parts["k_proj"], parts["v_proj"]),
            q_norm=q_norm,
            k_norm=k_norm,
            scale=attention.scaling,
            window=window,
            output=self.projection(None, parts["o_proj"]),
            gate_up=self.projection(parts["post_attention_layernorm"], *gate_up, activation="swiglu"),
            down=self.projection(None, parts["down_proj"]),
        )

    def network(self) -> Network:
        body = self.plain(self.plain(self.model, "ForCausalLM").model, "Model")
        embedding = self.plain(body.embed_tokens, "Embedding")
        rotary = self.plain(body.rotary_emb, "RotaryEmbedding")
        if rotary.rope_type not in _FIXED_ROPES:
            raise self.decline(rotary, f"is of the type {rotary.rope_type}, whose angles may change with the length")
        modules = list(body.layers)[: body.config.num_hidden_layers]
        layers = tuple(map(self.layer, itertools.count(), modules, self.windows()))
        head = self.projection(body.norm, self.model.lm_head)
        widths = {tuple(map(rows_of, (*layer.qkv.weights, *layer.gate_up.weights))) for layer in layers}
        if len(widths) != 1:
            raise Declined("the layers differ in their sizes, or there are none")
        vocabulary, hidden = embedding.weight.shape
        if embedding.max_norm is not None or rows_of(head.weights[0]) != vocabulary:
            raise self.decline(embedding, "has a max_norm, or another vocabulary than the head")
        # By the weights, since pruning or a resized vocabulary may have left the config behind.
        q_width, kv_width, _, intermediate, _ = widths.pop()
        head_dim = modules[0].self_attn.head_dim
        shape = Shape(vocabulary, hidden, intermediate, q_width // head_dim, kv_width // head_dim, head_dim)
        return Network(shape, embedding.weight, rotary, layers, head, self.floats + self.codes, self.settings)


def read(model: torch.nn.Module) -> Network:
    """Raises `Declined`."""
    if family_of(model) is None:
        raise Declined("its class was exchanged")
    if has_global_hooks():
        raise Declined("there is a hook on all modules")
    if (attention := model.config._attn_implementation) not in _ATTENTIONS:
        raise Declined(f"attn_implementation is {attention!r}")
    if not getattr(model.config, "is_causal", True):
        raise Declined("the model is not causal")
    reader = _Reader(model)
    _require_stock_functions(reader.code, attention)
    network = reader.network()
    with torch.no_grad():
        if reason := calls.refusal([network.embedding, *network.arrays]):
            raise Declined(reason)
    dtype = network.embedding.dtype
    if dtype not in calls.HALVES or any(weight.dtype != dtype for weight in reader.floats):
        raise Declined("the weights are not all f16 or all bf16")
    if calls.autocast_type(network.embedding) not in (None, dtype):
        raise Declined("autocast has another type than the weights")
    if network.shape.head_dim not in _HEAD_DIMS:
        raise Declined(f"a head has {network.shape.head_dim} channels, and not a multiple of 16 up to 256")
    return network
