"""Entry points that PyTorch keeps for itself, which halve what a repeated call costs.

Reading a tensor's layout from Python takes about 0.6 µs; PyTorch's own guard compares it in C++ in a fifth of that.
They are private, so we take a slower way where one is missing or has changed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def _private(name: str) -> Any:
    return functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules["torch"]._C)


def tensor_guard(tensors: list[torch.Tensor]) -> Callable[..., bool] | None:
    """A test that tensors have the class, type, device, layout and flags of these. It does not keep them alive."""
    try:
        check: Callable[..., bool] = _private("_dynamo.guards.TensorGuards")(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        return check if check(*tensors) else None
    except (TypeError, RuntimeError):
        return None


@functools.cache
def torch_stream() -> Callable[[int], int]:
    """From a device's index to PyTorch's current stream on it."""
    fast: Callable[[int], int] | None = _private("_cuda_getCurrentRawStream")
    return fast or (lambda device: sys.modules["torch"].cuda.current_stream(device).cuda_stream)


def _allocates_on(empty_strided: Any, device: Any) -> bool:
    """Whether the private allocator still takes the arguments that we know."""
    torch = sys.modules["torch"]
    try:
        with torch.cuda.device(device):
            made = empty_strided((0, 2), (4, 1), torch.int16)
        return (made.shape, made.stride(), made.dtype, made.device) == ((0, 2), (4, 1), torch.int16, device)
    except (TypeError, RuntimeError, AttributeError):
        return False


def _quick_allocator(device: torch.device) -> Callable[..., object] | None:
    """It allocates on the current GPU."""
    found: Callable[..., object] = _private("_dynamo.guards._empty_strided_cuda")
    return found if device.type == "cuda" and _private("_cuda_getDevice") and _allocates_on(found, device) else None


@functools.cache
def allocator(device: Any) -> Callable[[tuple[int, ...], tuple[int, ...], object], Any]:
    """The quickest function from a shape, strides and a type to a new tensor there."""
    torch = sys.modules["torch"]
    quick = _quick_allocator(device)

    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: object) -> object:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if quick is None or torch.cuda.device_count() == 1:
        return quick or public
    current_device = _private("_cuda_getDevice")
    return lambda *layout: quick(*layout) if current_device() == device.index else public(*layout)


@functools.cache
def interceptors(autocast: bool) -> tuple[Callable[[], object], ...]:
    """Tests for what wants to see every op of this thread: dispatch modes, tracing, `torch.func` and autocast.

    The first is for dispatch modes. A shortcut calls that one alone, as `tensor_guard` notices the rest.
    """
    names = ["_len_torch_dispatch_stack", "_is_tracing", "_are_functorch_transforms_active"]
    tests = [_private(name) or (lambda: True) for name in names + ["_is_any_autocast_enabled"] * autocast]
    # The modes of a pre-dispatch trace have a stack of their own.
    is_included = _private("_dispatch_tls_is_dispatch_key_included")
    key = _private("DispatchKey.PreDispatch")
    return *tests, functools.partial(is_included, key) if is_included and key is not None else lambda: True


def is_intercepted(autocast: bool = False) -> bool:
    return any([test() for test in interceptors(autocast)])  # noqa: C419, as a list is quicker for so few


# Expressions, with `{}` for the `torch` module. Under a function mode each read of a tensor's layout is a Python call.
HAS_FUNCTION_MODE = "{}._C._is_torch_function_mode_enabled()"
WITHOUT_FUNCTION_MODES = "{}._C.DisableTorchFunction()"


def is_traced() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is writing down this thread's ops."""
    proxy_mode = getattr(sys.modules.get("torch.fx.experimental.proxy_tensor"), "get_proxy_mode", None)
    return bool(sys.modules["torch"].jit.is_tracing() or (proxy_mode and proxy_mode()))


@functools.cache
def _functorch_tests() -> list[Callable[[object], bool]]:
    found = map(_private, ("_functorch.is_functorch_wrapped_tensor", "_functorch.is_legacy_batchedtensor"))
    return [test for test in found if test]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its elements are elsewhere, as a DTensor's are, or those of a tensor under `torch.func`."""
    if type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        return True
    return any(test(tensor) for test in _functorch_tests())


def has_own_meaning(tensor: torch.Tensor) -> bool:
    """Whether a subclass takes over PyTorch's functions, as a lazy causal mask does. Its storage may hold anything."""
    torch = sys.modules["torch"]
    takes_over = getattr(type(tensor).__torch_function__, "__func__", None)
    return takes_over not in (None, torch.Tensor.__torch_function__.__func__)


@functools.cache
def version_incrementer() -> Callable[[tuple[object, ...]], None]:
    """Tells autograd that tensors were written, so that it refuses to use what it saved of them."""
    found: Callable[[tuple[object, ...]], None] = _private("_increment_version")
    return found


def may_have_tangents() -> bool:
    return getattr(sys.modules.get("torch.autograd.forward_ad"), "_current_level", 0) >= 0


def no_tangents(name_of: Callable[[object], str]) -> str | None:
    """An expression that is true only while no tensor can have a tangent. `name_of` names what it needs."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return f"{name_of(forward_ad)}._current_level < 0" if hasattr(forward_ad, "_current_level") else None


def has_tangent(tensor: torch.Tensor) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def needs_dispatcher(values: Iterable[object], autocast: bool, gradients: bool = True) -> bool:
    """Whether a call with these arguments, which may be structs, has to go through PyTorch.

    `autocast` and `gradients` say whether those are reasons.
    """
    if (torch := sys.modules.get("torch")) is None:
        return False
    has_tensors = False
    for value in values:
        if isinstance(value, torch.Tensor):
            has_tensors = True
            if (gradients and value.requires_grad and torch.is_grad_enabled()) or value.is_meta:
                return True
            if type(value) not in (torch.Tensor, torch.nn.Parameter):
                return True
        elif isinstance(value, tuple) and needs_dispatcher(value, autocast, gradients):
            return True
    return has_tensors and is_intercepted(autocast)
