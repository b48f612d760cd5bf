"""Reads a model's weights and sizes, and declines one in which any code would run that the decode step skips.

A model is read anew at each call, and nothing keeps the result. So no change is missed, and no old weight stays alive.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

from lanewise import ops
from lanewise.models import calls
from lanewise.models.patches import is_wrapped
from lanewise.models.torch_internals import has_global_hooks, hooks_of
from lanewise.nn.linear import QuantizedLinear
from lanewise.nn.linear import Weight as Quantized

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_ATTENTIONS = ("sdpa", "eager", "lanewise", "flex_attention", "flash_attention_2", "flash_attention_3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
_HEAD_DIMS = range(16, 257, 16)
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_STOCK = ("transformers", "torch", "kernels")  # the last decorates transformers' layers
_OUTPUT_RECORDER = "transformers.utils.output_capturing"  # whose hooks stay for good, and act only when asked

Weight: TypeAlias = torch.Tensor | Quantized


class Declined(Exception):
    """The model's own code has to take the call. The message says why."""


class Norm(NamedTuple):
    weight: torch.Tensor | None
    eps: float


NO_NORM = Norm(None, 1e-6)


class Projection(NamedTuple):
    """A norm, and the linear layers that read its result."""

    norm: Norm
    weights: tuple[Weight, ...]
    biases: tuple[torch.Tensor, ...] | None
    activation: str | None = None

    @property
    def format(self) -> str | None:
        return _format(self.weights[0])

    def __call__(
        self, x: torch.Tensor, out: torch.Tensor, *, adds_to_out: bool = False, constant_weights: bool = False
    ) -> None:
        ops.rms_norm_linear(
            x,
            self.norm.weight,
            self.weights,
            self.norm.eps,
            bias=self.biases,
            residual=out if adds_to_out else None,
            activation=self.activation,
            constant_weights=constant_weights,
            out=out,
        )


class Layer(NamedTuple):
    qkv: Projection
    q_norm: Norm
    k_norm: Norm
    scale: float
    window: int | None
    output: Projection
    gate_up: Projection
    down: Projection


class Shape(NamedTuple):
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def split_heads(self, qkv: torch.Tensor) -> Sequence[torch.Tensor]:
        """Views of Q, K and V, as [..., heads, head_dim]."""
        return tuple(qkv.unflatten(-1, (-1, self.head_dim)).split([self.heads, self.kv_heads, self.kv_heads], -2))


class Network(NamedTuple):
    shape: Shape
    embedding: torch.Tensor
    rotary: torch.nn.Module
    layers: tuple[Layer, ...]
    head: Projection
    helpers: tuple[object, ...]
    """The functions that the model's attention calls, which other libraries replace."""

    def signature(self) -> object:
        """All that a CUDA graph of it depends on. The weights' values are no part of that."""
        return _described((self.shape, self.embedding, self.layers, self.head, self.helpers))

    def bytes_read(self) -> int:
        """By one step, apart from the cache."""
        return sum(x.nbytes for x in _tensors((self.layers, self.head)))


def _described(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_described, value))
    if isinstance(value, torch.Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return value


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple):
        for part in value:
            yield from _tensors(part)
    elif isinstance(value, torch.Tensor):
        yield value


def can_generate(module: torch.nn.Module) -> bool:
    return any(owner.__name__ == "GenerationMixin" for owner in type(module).__mro__)


def family_of(module: torch.nn.Module) -> str | None:
    """None for a subclass too, and for remote code of the same name."""
    name = type(module).__name__.removesuffix("ForCausalLM")
    home = f"transformers.models.{name.lower()}.modeling_{name.lower()}"
    return name if name in FAMILIES and can_generate(module) and type(module).__module__ == home else None


def projections(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The linear layers that the decode step reads in groups, if it serves this model."""
    parts = module.named_modules() if family_of(module) else ()
    return [part for name, part in parts if name.rpartition(".")[2] in _PROJECTIONS]


@functools.lru_cache(maxsize=256)
def is_stock(function: object) -> bool:
    """Whether it is transformers' or PyTorch's own code, and so is all that it wraps."""
    folders = [Path(inspect.getfile(sys.modules[library])).parent for library in _STOCK if library in sys.modules]
    code = getattr(function, "__code__", None)
    if code is None or not any(map(Path(code.co_filename).is_relative_to, folders)):
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)


def _format(weight: Weight) -> str | None:
    return None if isinstance(weight, torch.Tensor) else weight.format


class _Reader:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.family = type(model).__name__.removesuffix("ForCausalLM")
        self.code = sys.modules[type(model).__module__]
        self.weights: list[torch.Tensor] = []

    def decline(self, module: torch.nn.Module, problem: str) -> Declined:
        name = next(name for name, part in self.model.named_modules() if part is module)
        return Declined(f"{name or 'the model'} {problem}")

    def plain(self, module: torch.nn.Module, *names: str) -> torch.nn.Module:
        """The module, if a call of it runs just the code of a class with one of these names."""
        kind = type(module)
        if kind is not QuantizedLinear:
            is_at_home = kind.__module__.startswith((self.code.__name__, "torch.nn.", "transformers.activations"))
            if not is_at_home or kind.__name__.removeprefix(self.family) not in names:
                raise self.decline(
                    module, f"is a {kind.__module__}.{kind.__name__}, which the decode step does not know"
                )
            if not is_stock(kind.forward):
                raise self.decline(module, f"runs other code, as the forward of {kind.__name__} was replaced")
        if is_wrapped(module):
            raise self.decline(module, "has a wrapped forward, as under offloading or torch.compile")
        if any(getattr(hook, "__module__", None) != _OUTPUT_RECORDER for hook in hooks_of(module)):
            raise self.decline(module, "has a hook")
        return module

    def weight(self, tensor: torch.Tensor) -> torch.Tensor:
        self.weights.append(tensor)
        return tensor

    def norm(self, module: torch.nn.Module | None) -> Norm:
        if module is None:
            return NO_NORM
        return Norm(self.weight(self.plain(module, "RMSNorm").weight), module.variance_epsilon)

    def projection(self, norm: torch.nn.Module | None, *linears: torch.nn.Module) -> Projection:
        weights = tuple(
            x.quantized_weight if type(x) is QuantizedLinear else self.weight(x.weight)
            for x in (self.plain(linear, "Linear") for linear in linears)
        )
        biases = tuple(self.weight(bias) for linear in linears if (bias := linear.bias) is not None)
        if len(set(map(_format, weights))) > 1 or len(biases) not in (0, len(linears)):
            raise self.decline(linears[0], "differs in its format or its bias from a layer with the same input")
        return Projection(self.norm(norm), weights, biases or None)

    def window(self, attention: torch.nn.Module) -> int | None:
        """Qwen's layers have their own, Mistral's share one, and Llama has none whatever its config says."""
        holder = self.model.config if self.family == "Mistral" else attention
        window: int | None = vars(holder).get("sliding_window")
        return window

    def layer(self, index: int, module: torch.nn.Module) -> Layer:
        parts = self.plain(module, "DecoderLayer")._modules
        attention = self.plain(parts["self_attn"], "Attention")
        mlp = self.plain(parts["mlp"], "MLP")
        self.plain(mlp.act_fn, "SiLU", "SiLUActivation")
        if attention.training and attention.attention_dropout:
            raise self.decline(attention, "has dropout, as the model is in training mode")
        if not attention.is_causal or attention.layer_idx != index:
            raise self.decline(attention, "is not causal, or uses another layer's cache")
        q_norm, k_norm = (self.norm(attention._modules.get(name)) for name in ("q_norm", "k_norm"))
        if q_norm.eps != k_norm.eps:
            raise self.decline(attention, "has norms of Q and K that differ in their eps")
        gate_up = self.projection(parts["post_attention_layernorm"], mlp.gate_proj, mlp.up_proj)
        return Layer(
            qkv=self.projection(parts["input_layernorm"], attention.q_proj, attention.k_proj, attention.v_proj),
            q_norm=q_norm,
            k_norm=k_norm,
            scale=attention.scaling,
            window=self.window(attention),
            output=self.projection(None, attention.o_proj),
            gate_up=gate_up._replace(activation="swiglu"),
            down=self.projection(None, mlp.down_proj),
        )

    def shape(self, layer: torch.nn.Module) -> Shape:
        """By the layers, since pruning or a resized vocabulary may have left the config behind."""
        attention = layer.self_attn
        heads, kv_heads = (x.out_features // attention.head_dim for x in (attention.q_proj, attention.k_proj))
        head = self.model.lm_head
        return Shape(
            head.out_features, head.in_features, layer.mlp.up_proj.out_features, heads, kv_heads, attention.head_dim
        )

    def network(self) -> Network:
        body = self.plain(self.plain(self.model, "ForCausalLM").model, "Model")
        embedding = self.plain(body.embed_tokens, "Embedding")
        rotary = self.plain(body.rotary_emb, "RotaryEmbedding")
        if rotary.rope_type not in _FIXED_ROPES:
            raise self.decline(rotary, f"is of the type {rotary.rope_type}, whose angles may change with the length")
        modules = list(body.layers)[: body.config.num_hidden_layers]
        layers = tuple(self.layer(index, module) for index, module in enumerate(modules))
        head = self.projection(body.norm, self.model.lm_head)
        shapes = set(map(self.shape, modules))
        if len(shapes) != 1:
            raise Declined("the layers differ in their sizes, or there are none")
        shape = shapes.pop()
        if embedding.max_norm is not None or embedding.weight.shape != (shape.vocabulary, shape.hidden):
            raise self.decline(embedding, "has a max_norm, or another shape than the head")
        helpers = self.code.apply_rotary_pos_emb, self.code.rotate_half
        return Network(shape, self.weight(embedding.weight), rotary, layers, head, helpers)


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
    network = reader.network()
    with torch.no_grad():
        if reason := calls.refusal(list(_tensors(network))):
            raise Declined(reason)
    dtype = network.embedding.dtype
    if dtype not in calls.HALVES or any(weight.dtype != dtype for weight in reader.weights):
        raise Declined("the weights are not all f16 or all bf16")
    if calls.autocast_type(network.embedding) not in (None, dtype):
        raise Declined("autocast has another type than the weights")
    if network.shape.head_dim not in _HEAD_DIMS:
        raise Declined(f"a head has {network.shape.head_dim} channels, and not a multiple of 16 up to 256")
    return network
