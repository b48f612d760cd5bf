"""When a fused block may stand in for a block's own code.

It skips the `forward` of the block's parts, and so must know all of that code. Each function is recognised by its
digest, and each part by its class. The two versions are also compared once, on a miniature block in the simulator.
Whatever can change after `accelerate`, such as a hook or a processor, is looked at again in every call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import torch

from lanewise.models import calls, code
from lanewise.models.patches import Patch, is_bare
from lanewise.models.torch_internals import has_global_hooks, weights_of

_TOLERANCE = 0.03  # of what the miniature adds to its input. Rounding to bf16 alone makes about 0.006.
_SKIPPED_LAYERS = (torch.nn.Linear, torch.nn.LayerNorm, torch.nn.RMSNorm, torch.nn.GELU, torch.nn.Dropout)
_DISAGREEMENTS: dict[type, str | None] = {}

Inputs = TypeVar("Inputs")
Results: TypeAlias = torch.Tensor | tuple[torch.Tensor, ...]


class Known(NamedTuple):
    """A function of a class or of a Python module, whose work a fused block does."""

    owner: object
    name: str
    digest: str


class Miniature(NamedTuple):
    block: torch.nn.Module
    streams: tuple[torch.Tensor, ...]
    """The residual streams, in the order of the block's results."""
    arguments: tuple[object, ...]


class FusedBlock(Patch, Generic[Inputs]):
    kind = "block"
    detail = "norms, modulation, RoPE, activations, gates and residuals are fused, with each other or into ops.linear"

    CODE: ClassVar[Sequence[Known]]
    PARTS: ClassVar[Mapping[str, type]]
    """The modules whose `forward` it skips, parents first, but for linear layers."""
    PROCESSOR: ClassVar[type]
    READS_FUSED_PROJECTIONS: ClassVar[bool] = True
    """Whether that processor heeds an attention's `fused_projections`."""
    bind: Callable[..., Inputs]
    """Takes the block's own arguments."""

    @staticmethod
    def miniature() -> Miniature:
        raise NotImplementedError

    def input_refusal(self, inputs: Inputs) -> str | None:
        raise NotImplementedError

    def fused(self, inputs: Inputs) -> Results:
        raise NotImplementedError

    def versions(self) -> Sequence[Callable[[Inputs], Results]]:
        """Each way that `fused` may take, to be compared with the block's own code."""
        return [self.fused]

    @classmethod
    def objection(cls, block: torch.nn.Module) -> str | None:
        """Why the block is not to be patched."""
        if type(block) is not cls.CODE[0].owner:
            return f"its class is a variant of {type(block).__name__} that Lanewise does not know"
        return _unknown_code(cls) or _disagreement_once(cls)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self.is_active:
            return self.own(*args, **kwargs)
        reason = _unknown_code(type(self)) or self._part_refusal() or self.input_refusal(self.bind(*args, **kwargs))
        if reason:
            self.tally.declined(reason)
            return self.own(*args, **kwargs)
        self.tally.ran("fused")
        return self.fused(self.bind(*args, **kwargs))

    def _part_refusal(self) -> str | None:
        if type(self.module) is not self.CODE[0].owner:
            return "its class was exchanged"
        if has_global_hooks():
            return "a hook is registered for all modules"
        for path, kind in self.PARTS.items():
            part = self.module
            for name in path.split("."):
                part = part._modules.get(name) if part is not None else None
            if type(part) is not kind:
                return f"its {path} is not a plain {kind.__name__}"
            if not is_bare(part):
                return f"its {path} has a hook or is wrapped"
            is_attention = hasattr(kind, "set_processor")
            if setting := self._unknown_processing(part) if is_attention else _unknown_setting(part):
                return f"its {path} {setting}"
        return None

    def _unknown_processing(self, attention: torch.nn.Module) -> str | None:
        if getattr(attention.processor, "_parallel_config", None) is not None:
            return "is context-parallel"
        if type(attention.processor) is not self.PROCESSOR:
            return "has another processor"
        return "has fused projections" if self.READS_FUSED_PROJECTIONS and attention.fused_projections else None

    def tensor_refusal(self, streams: Sequence[torch.Tensor], others: Sequence[torch.Tensor | None]) -> str | None:
        """`streams` are the hidden states, each [B, L, C]."""
        first = streams[0]
        if reason := calls.refusal([*streams, *others, *weights_of(self.module)]):
            return reason
        if calls.autocast_type(first):
            return "autocast decides the types"
        for x in streams:
            if x.dtype != first.dtype or x.dtype not in calls.HALVES:
                return "the hidden states are not all f16 or all bf16"
            if x.ndim != 3 or x.shape[0] != first.shape[0] or x.numel() == 0:
                return "the hidden states are empty, or not of one batch"
        return None


def _unknown_setting(part: torch.nn.Module) -> str | None:
    """What diffusers' and PyTorch's modules can be told to do, and no fused block does."""
    kind = type(part).__name__
    if kind == "Dropout" and part.training and part.p > 0:
        return "is on"
    if "gelu" in vars(part):
        return "has a GELU of its own"
    if kind == "GELU" and part.approximate != "tanh":
        return "is not the tanh form"
    if kind == "FeedForward" and len(part.net) != 3:
        return "has further layers"
    if kind == "AdaLayerNormZero" and part.emb is not None:
        return "has an embedder"
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unknown_code(fused: type[FusedBlock[Inputs]]) -> str | None:
    for owner, name, digest in fused.CODE:
        if code.digest(getattr(owner, name, None)) != digest:
            return f"{getattr(owner, '__name__', owner)}.{name} is not the code that Lanewise knows"
    for layer in _SKIPPED_LAYERS:
        if getattr(layer.forward, "__globals__", {}).get("__name__") != layer.__module__:
            return f"{layer.__name__}.forward is not PyTorch's"
    return None


def _disagreement_once(fused: type[FusedBlock[Inputs]]) -> str | None:
    if fused not in _DISAGREEMENTS:
        _DISAGREEMENTS[fused] = _disagreement(fused)
    return _DISAGREEMENTS[fused]


def _disagreement(fused: type[FusedBlock[Inputs]]) -> str | None:
    """On the host, so that it costs the same for any model and builds no kernel for the miniature's sizes."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        block, streams, arguments = fused.miniature()
        for weight in block.parameters():
            weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.7)
        block.eval().to(torch.bfloat16)
        patch = fused(block)
        inputs = patch.bind(*[_cast(x, torch.bfloat16) for x in arguments])
        found = [_each(version(inputs)) for version in patch.versions()]
        expected = block.float()(*[_cast(x, torch.float32) for x in arguments])
    for results in found:
        for ours, theirs, before in zip(results, _each(expected), streams, strict=True):
            error = float((ours - theirs).norm() / (theirs - before).norm())
            if not error <= _TOLERANCE:
                return f"on a small input the fused path differs from the block's own by {error:.2g}"
    return None


def _cast(argument: object, dtype: torch.dtype) -> object:
    return argument.to(dtype) if isinstance(argument, torch.Tensor) and argument.is_floating_point() else argument


def _each(results: Results) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
