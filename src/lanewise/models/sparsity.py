"""`keep=`: which attention gets a block mask, and with what share at each timestep.

A schedule's share travels as a tensor on the host, between two custom ops. So a compiled program has no graph break,
and serves every share.
"""

from __future__ import annotations

import inspect
import numbers
import threading
import weakref
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves

from lanewise import ops
from lanewise.ops.attention.checks import mask_blocks

SHORTEST = 4096  # tokens. Below that, choosing the blocks costs what skipping them saves.
SCHEDULE = "_lanewise_schedule"  # the model's attribute
_TIMESTEP_NAMES = ("timestep", "timesteps", "t")
_UNSAFE_IN_GRAPHS = (torch.Tag.cudagraph_unsafe,)

ShareAt = Callable[[float], "float | None"]


def checked_share(share: object, name: str) -> float:
    """None keeps all."""
    if share is None:
        return 1.0
    if isinstance(share, bool) or not isinstance(share, numbers.Real):
        raise TypeError(f"{name} must be a number or None; found a {type(share).__name__}")
    if not 0 < float(share) <= 1:
        raise ValueError(f"{name} must be a share above 0 and at most 1; found {share}")
    return float(share)


def timestep_parameter(model: torch.nn.Module) -> tuple[str, int]:
    """Its name and position in `forward`."""
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    for name in _TIMESTEP_NAMES:
        if name in names:
            return name, names.index(name)
    wanted = " or ".join(_TIMESTEP_NAMES)
    raise ValueError(f"keep is a function of the timestep, but {type(model).__name__}.forward has no {wanted}")


def _needs_gradients(model: torch.nn.Module, arguments: object) -> bool:
    tensors = [*tree_leaves(arguments), *model.parameters()]
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in tensors)


class Schedule:
    """Two hooks on the model, between which `share` is that of the call's timestep."""

    def __init__(self, model: torch.nn.Module, share_at: ShareAt) -> None:
        self.share_at = share_at
        self._name, self._position = timestep_parameter(model)
        self._start()

    def install(self, model: torch.nn.Module) -> None:
        vars(model)[SCHEDULE] = self
        self._hooks = [
            model.register_forward_pre_hook(self._before, with_kwargs=True),
            model.register_forward_hook(self._after),
        ]

    def _start(self) -> None:
        self._thread = _Thread()
        self._key = id(self)
        _SCHEDULES[self._key] = self

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_thread"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def share(self) -> torch.Tensor | None:
        return self._thread.step.share

    def _before(self, model: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        timestep = args[self._position] if self._position < len(args) else kwargs.get(self._name)
        # A checkpoint runs its block again after `_after`, and both passes have to agree.
        is_dense = timestep is None or (torch.is_grad_enabled() and _needs_gradients(model, [args, kwargs]))
        self._thread.step.share = None if is_dense else _share_at(torch.as_tensor(timestep).detach(), self._key)

    def _after(self, model: torch.nn.Module, args: object, result: object) -> None:
        self._thread.step.share = None

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()


class _Step:
    def __init__(self) -> None:
        self.share: torch.Tensor | None = None


class _Thread(threading.local):
    """Dynamo loses what a compiled function assigns to a `threading.local`, but not to an object in one."""

    def __init__(self) -> None:
        self.step = _Step()


_SCHEDULES: weakref.WeakValueDictionary[int, Schedule] = weakref.WeakValueDictionary()


def _evaluate(timestep: torch.Tensor, schedule: int) -> torch.Tensor:
    """Of the largest timestep in the batch. It waits for the GPU."""
    latest = float(timestep.max())
    share = checked_share(_SCHEDULES[schedule].share_at(latest), f"keep({latest:g})")
    return torch.tensor(share, dtype=torch.float64, device="cpu")


def _all_blocks(q: torch.Tensor, k: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_ones((*q.shape[:2], mask_blocks(q.shape[2]), mask_blocks(k.shape[2])), dtype=torch.bool)


def _select(q: torch.Tensor, k: torch.Tensor, share: torch.Tensor, scale: float | None) -> torch.Tensor:
    return ops.select_blocks(q, k, float(share), scale=scale) if float(share) < 1 else _all_blocks(q, k)


_share_at = torch.library.custom_op("lanewise::share_at", _evaluate, mutates_args=(), tags=_UNSAFE_IN_GRAPHS)
_share_at.register_fake(lambda timestep, schedule: torch.empty((), dtype=torch.float64, device="cpu"))
_select_share = torch.library.custom_op("lanewise::select_share", _select, mutates_args=(), tags=_UNSAFE_IN_GRAPHS)
_select_share.register_fake(_all_blocks)


def _is_long_self_attention(q: torch.Tensor, k: torch.Tensor, is_causal: bool) -> bool:
    return not is_causal and bool(q.shape[2] == k.shape[2] and k.shape[2] >= SHORTEST)


def block_mask(
    keep: float | Schedule,
    q: torch.Tensor,
    k: torch.Tensor,
    key_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor | None:
    """For [B, H, L, D], and a boolean mask of [B or 1, 1, 1, L]. None is dense."""
    share = keep.share if isinstance(keep, Schedule) else keep
    if share is None or not _is_long_self_attention(q, k, is_causal):
        return None
    is_known = not (isinstance(keep, Schedule) and torch.compiler.is_compiling())
    if is_known and share == 1:
        return None
    if key_mask is not None:
        k = _with_neutral_padding(k, key_mask.mT)
    blocks = ops.select_blocks(q, k, float(share), scale=scale) if is_known else _select_share(q, k, share, scale)
    if key_mask is not None:  # so that no real query is left with padding alone
        blocks = blocks | torch.eye(blocks.shape[-1], dtype=torch.bool, device=blocks.device)
    return blocks


def _with_neutral_padding(k: torch.Tensor, is_seen: torch.Tensor) -> torch.Tensor:
    """Hidden keys become the mean of the others, so that what they held draws no attention."""
    total = k.where(is_seen, 0).sum(2, keepdim=True, dtype=torch.float32)
    mean = total / is_seen.sum(2, keepdim=True).clamp_min(1)
    return k.where(is_seen, mean.to(k.dtype))
