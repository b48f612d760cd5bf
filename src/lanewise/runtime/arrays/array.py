"""One description for every kind of array: NumPy, PyTorch, JAX, the CUDA array interface and DLPack."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import ModuleType, NoneType, SimpleNamespace
from typing import Any, Generic, Protocol, SupportsIndex, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lanewise.frontend.tracer.entry import TensorType
from lanewise.ir.nodes import Array as Bytes
from lanewise.ir.types import BY_HOST_NAME, DType
from lanewise.runtime.arrays import dlpack, torch_internals, traits, views
from lanewise.runtime.arrays.views import row_major
from lanewise.runtime.backends import cuda, hip

# The exact types whose launches are remembered; filled in once the caller has imported PyTorch.
TORCH_TYPES: set[type] = set()
_NO_ARRAYS = (NoneType, int, float, str, np.generic, type)
_ARRAY_DTYPES = frozenset(BY_HOST_NAME.values())
T = TypeVar("T")


class ArrayLike(Protocol):
    """For annotations: an array of NumPy, PyTorch, CuPy, JAX or the like, or an `lw.Array`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Its extent along each axis."""

    @property
    def ndim(self) -> int:
        """The number of axes."""

    @property
    def dtype(self) -> object:
        """The type of its elements, as its library names it."""


class _computed_once(Generic[T]):
    """`functools.cached_property`, without the lock that it takes before Python 3.12."""

    def __init__(self, compute: Callable[[Array], T]) -> None:
        self._compute = compute
        self._name = compute.__name__

    def __get__(self, array: Array, owner: type) -> T:
        if array is None:
            return self
        found = array.__dict__[self._name] = self._compute(array)
        return found


@dataclass(eq=False)
class Storage:
    """What a description and its views share."""

    span: tuple[int, int] | None = None  # of an array from `lw.empty`, as long as only simulated launches have had it
    written: Bytes | None = None  # the simulator's record of those bytes, from its first launch on


@dataclass(frozen=True, eq=False, init=False)
class Array:
    """An array as an `@lw.operator` sees it: its layout, and none of its elements. Kernels take it for the array.

    Operators receive these, and `lw.empty` makes them. The constructor is not for users.
    """

    _source: Any = field(repr=False)  # the caller's object
    address: int
    """Of the first element. A replayed call may have another, with the same remainder modulo 16."""
    dtype: DType
    """The type of its elements."""
    shape: tuple[int, ...]
    """Its extent along each axis."""
    strides: tuple[int, ...]
    """In elements. They may be zero or negative."""
    device: int | None
    """The index of its GPU, or None on the host."""
    writable: bool = True
    """Whether a kernel may write to it."""
    _stream: int | None = field(default=None, repr=False)  # on which its library is using it, unless that is PyTorch
    _capsule: object = field(default=None, repr=False)  # keeps a DLPack export alive
    _storage: Storage = field(default_factory=Storage, repr=False)

    def __init__(
        self,
        _source: object,
        address: int,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        device: int | None,
        writable: bool = True,
        _stream: int | None = None,
        _capsule: object = None,
        _storage: Storage | None = None,
    ) -> None:
        # The one that a frozen dataclass would have takes three times as long.
        own = self.__dict__
        own["_source"] = _source
        own["address"] = address
        own["dtype"] = dtype
        own["shape"] = shape
        own["strides"] = strides
        own["device"] = device
        own["writable"] = writable
        own["_stream"] = _stream
        own["_capsule"] = _capsule
        own["_storage"] = _storage or Storage()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @_computed_once
    def _traits(self) -> traits.Traits:
        return traits.of(self.dtype, self.shape, self.strides)

    @property
    def _span(self) -> tuple[int, int]:
        """The address of its lowest byte, and the one past its highest."""
        below, above = self._traits.reach
        return self.address + below, self.address + above

    @property
    def _tensor_type(self) -> TensorType:
        whole = self._traits.aligned_type
        return whole._replace(address_bytes=self.dtype.itemsize) if self.address % traits.WIDEST else whole

    @_computed_once
    def _key(self) -> tuple[object, ...]:
        """All that a launch checks of it, and that selects the code."""
        return Array, type(self._source), self.device, self.writable, self._traits.kind, self.address % traits.WIDEST

    def _view(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        own = self.device, self.writable, self._stream, self._capsule, self._storage
        return Array(self._source, address, self.dtype, shape, strides, *own)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> Array:
        """Another view from the same first element, which must stay between this one's lowest and highest bytes."""
        view = self._viewed((tuple(map(operator.index, shape)), tuple(map(operator.index, strides)), 0))
        if view is self:
            return self
        if len(view.shape) != len(view.strides) or min(view.shape, default=0) < 0:
            raise ValueError(f"shape {view.shape} needs extents of 0 or more and a stride each; found {view.strides}")
        (low, high), (lowest, highest) = view._span, self._span
        if low < lowest or high > highest:
            raise ValueError(f"shape {view.shape} with strides {view.strides} reaches outside the array")
        return view

    def _viewed(self, geometry: views.Geometry) -> Array:
        shape, strides, offset = geometry
        if not offset and shape == self.shape and strides == self.strides:
            return self
        return self._view(self.address + offset * self.dtype.itemsize, shape, strides)

    def __getitem__(self, index: views.Index | tuple[views.Index, ...]) -> Array:
        """A view by integers, slices, `None` and `...`, as in NumPy. A full index gives a view with no axes."""
        return self._viewed(views.indexed(self.shape, self.strides, index if isinstance(index, tuple) else (index,)))

    @property
    def mT(self) -> Array:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs two axes or more; the shape is {self.shape}")
        shape, strides = self.shape, self.strides
        return self._view(self.address, (*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1]))

    def permute(self, *axes: int) -> Array:
        """A view whose axis `i` is this one's `axes[i]`."""
        return self._viewed(views.permuted(self.shape, self.strides, axes))

    def unsqueeze(self, axis: int) -> Array:
        """A view with a new axis of one element, which is then its `axis`."""
        return self[(slice(None),) * normalize_axis_index(axis, self.ndim + 1) + (None,)]

    def broadcast_to(self, shape: Sequence[SupportsIndex]) -> Array:
        """A view in which new leading axes, and those of one element, repeat."""
        return self._viewed(views.broadcast(self.shape, self.strides, tuple(map(operator.index, shape))))

    def reshape(self, *shape: SupportsIndex | Sequence[SupportsIndex]) -> Array:
        """A view of the elements in the same row-major order. One extent may be -1. It raises rather than copy."""
        extents: list[SupportsIndex] = []
        for part in shape:
            if type(part) is int or not isinstance(part, (tuple, Sequence)):
                extents.append(part)
            else:
                extents += part
        return self._viewed(views.reshaped(self.shape, self.strides, tuple(map(operator.index, extents))))

    def overlaps(self, other: Array) -> bool:
        """Whether the two share a byte. Where that is too hard to decide, they count as sharing one."""
        if self.device != other.device or max(self._span[0], other._span[0]) >= min(self._span[1], other._span[1]):
            return False
        try:
            return bool(np.shares_memory(self._outline(), other._outline(), max_work=100_000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> Any:
        """A NumPy array with our addresses. It must never be read."""
        size = self.dtype.itemsize
        interface = {"shape": self.shape, "strides": tuple(s * size for s in self.strides), "typestr": f"|V{size}"}
        return np.asarray(
            SimpleNamespace(__array_interface__={**interface, "data": (self.address, True), "version": 3})
        )

    def overlaps_itself(self) -> bool:
        """Whether two indices may name one element, as in a broadcast view."""
        reach = 0
        for stride, n in sorted((abs(stride), n) for stride, n in zip(self.strides, self.shape, strict=True) if n > 1):
            if stride <= reach and self.size:
                return True
            reach += (n - 1) * stride
        return False


def _dtype(name: str, found: str) -> DType:
    if found not in BY_HOST_NAME:
        raise TypeError(f"{name} has type {found}, which is not one of {', '.join(BY_HOST_NAME)}")
    return BY_HOST_NAME[found]


def _from_bytes(name: str, source: Any, kind: np.dtype[Any], address: int, shape: Any, strides: Any) -> Array:
    dtype = _dtype(name, kind.name if kind.isnative else f"byte-swapped {kind.name}")
    if strides is not None and any(s % dtype.itemsize for s, n in zip(strides, shape, strict=True) if n > 1):
        raise ValueError(f"{name} has strides of {tuple(strides)} bytes, which are not whole {dtype} elements; copy it")
    steps = row_major(shape) if strides is None else tuple(s // dtype.itemsize for s in strides)
    return Array(source, address, dtype, tuple(shape), steps, None)


@functools.cache
def _torch_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _torch_dtype(dtype: DType) -> object:
    return getattr(sys.modules["torch"], dtype.numpy.name)


def _from_torch(name: str, tensor: Any, torch: Any) -> Array:
    if not TORCH_TYPES:
        TORCH_TYPES.update((torch.Tensor, torch.nn.Parameter))
    if torch_internals.is_traced():  # the trace would hold the allocations and none of the launches
        raise TypeError(f"{name} is being traced by PyTorch, which cannot see a launch; use lw.with_custom_op")
    if torch_internals.is_wrapper(tensor) or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise TypeError(f"{name} is a sparse, nested, lazily negated or wrapper tensor; pass a plain dense one")
    if type(tensor) not in TORCH_TYPES and torch_internals.has_own_meaning(tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose storage may not be its value; pass a plain tensor, "
            f"which if the storage is the value is {name}.as_subclass(torch.Tensor)"
        )
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on {tensor.device}, which is neither the host nor an NVIDIA or AMD GPU")
    dtype = _dtype(name, _torch_name(tensor.dtype))
    device = tensor.get_device() if tensor.is_cuda else None
    array = Array(tensor, tensor.data_ptr(), dtype, tuple(tensor.shape), tensor.stride(), device)
    end = tensor.storage_offset() * dtype.itemsize + array._traits.reach[1]
    if array.size and (not array.address or end > tensor.untyped_storage().nbytes()):
        raise ValueError(f"{name} has no memory for its elements; its storage may have been freed, as FSDP does")
    return array


def _require_cuda(name: str) -> None:
    """The index of another library's GPU would be taken for one of AMD's."""
    if hip.in_use():
        raise TypeError(f"{name} is another library's GPU array; with a ROCm build of PyTorch, pass a PyTorch tensor")


def _from_cuda_interface(name: str, source: Any, interface: dict[str, Any]) -> Array:
    _require_cuda(name)
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array")
    own = getattr(source, "dtype", None)  # the interface cannot spell bfloat16 or fp8
    kind = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
    address, read_only = interface["data"]
    array = _from_bytes(name, source, kind, address, interface["shape"], interface.get("strides"))
    if hasattr(source, "__dlpack_device__"):
        device = source.__dlpack_device__()[1]
    else:
        device = cuda.device_of(address) if address else 0
    return replace(array, device=device, writable=not read_only, _stream=interface.get("stream"))


def _from_dlpack(name: str, source: Any) -> Array:
    if (kind := source.__dlpack_device__()[0]) in dlpack.CUDA_DEVICES:
        _require_cuda(name)
    elif kind not in dlpack.HOST_DEVICES:
        raise ValueError(f"{name} is on a device that is neither the host nor an NVIDIA GPU")
    found, writable, capsule = dlpack.export(name, source)
    shape = tuple(found.shape[: found.ndim]) if found.ndim else ()
    strides = tuple(found.strides[: found.ndim]) if found.strides else row_major(shape)
    address = found.data + found.byte_offset
    dtype = _dtype(name, found.type_name)
    array = Array(source, address, dtype, shape, strides, None, writable, _capsule=capsule)
    on_gpu = found.device_type in dlpack.CUDA_DEVICES
    return replace(array, device=found.device_id, _stream=dlpack.LEGACY_STREAM) if on_gpu else array


def _from_jax(name: str, source: Any, jax: Any) -> Array:
    if isinstance(source, jax.core.Tracer):
        raise TypeError(f"{name} is being traced by JAX; call Lanewise outside jax.jit, jax.grad and jax.vmap")
    if len(source.devices()) > 1:
        raise ValueError(f"{name} is sharded over {len(source.devices())} devices; pass one of its shards")
    return replace(_from_dlpack(name, source.block_until_ready()), writable=False)


def is_jax(source: object) -> bool:
    return isinstance(source, getattr(sys.modules.get("jax"), "Array", ()))


def _is_cupy(source: object) -> bool:
    return isinstance(source, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _cuda_interface(source: Any) -> Any:
    """CuPy reports the stream of the current device, which need not be the array's."""
    with source.device if _is_cupy(source) else nullcontext():
        return getattr(source, "__cuda_array_interface__", None)


def is_torch(source: object) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ()))


def all_plain_torch(arrays: Mapping[str, Array]) -> bool:
    return all(type(array._source) in TORCH_TYPES for array in arrays.values())


def is_array_type(kind: type) -> bool:
    exports = hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")
    return kind is Array or (exports and not issubclass(kind, np.generic))


def describe(name: str, source: object) -> Array | None:
    """None if `source` is no array."""
    if isinstance(source, Array):
        return source
    if isinstance(source, _NO_ARRAYS):
        return None
    if type(source) in TORCH_TYPES or is_torch(source):
        array = _from_torch(name, source, sys.modules["torch"])
    elif isinstance(source, np.ndarray):
        if isinstance(source, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise TypeError(f"{name} is a masked array; pass its .filled() or .data")
        array = _from_bytes(name, source, source.dtype, source.ctypes.data, source.shape, source.strides)
        array = array if source.flags.writeable else replace(array, writable=False)
    elif is_jax(source):
        array = _from_jax(name, source, sys.modules["jax"])
    elif interface := _cuda_interface(source):
        array = _from_cuda_interface(name, source, interface)
    elif hasattr(source, "__dlpack__"):
        array = _from_dlpack(name, source)
    else:
        return None
    if array.address % array.dtype.itemsize and array.size:
        raise ValueError(
            f"{name} starts at an address that is not a multiple of its {array.dtype.itemsize}-byte elements; copy it"
        )
    return array


def _place(array: Array) -> str:
    return "the host" if array.device is None else f"GPU {array.device}"


def common_device(arrays: Mapping[str, Array]) -> int | None:
    if not arrays:
        return None
    (first_name, first), *rest = arrays.items()
    for name, array in rest:
        if array.device != first.device:
            places = f"{first_name} is on {_place(first)} but {name} is on {_place(array)}"
            raise ValueError(f"{places}; move them to one place")
    return first.device


def _empty_in_order(library: ModuleType, shape: tuple[int, ...], dtype: DType, order: Sequence[int] | None) -> object:
    """Of NumPy or CuPy."""
    if order is None:
        return library.empty(shape, dtype.numpy)
    return library.empty([shape[axis] for axis in order], dtype.numpy).transpose(np.argsort(order).tolist())


def allocate(shape: tuple[int, ...], dtype: object, like: Array, order: Sequence[int] | None = None) -> Array:
    """A new array of the same library and device as `like`. `order` is as for `lw.empty`."""
    if not isinstance(dtype, DType) or dtype not in _ARRAY_DTYPES:
        raise TypeError(f"dtype must be a type that arrays can have, such as lw.f32; found {dtype!r}")
    source = like._source
    if type(source) in TORCH_TYPES and not torch_internals.is_intercepted():  # so it is just what is asked for
        strides, size = views.dense(shape, order and tuple(order))
        new = torch_internals.allocator(source.device)(shape, strides, _torch_dtype(dtype))
        address = new.data_ptr()
        storage = Storage((address, address + size * dtype.itemsize))
        return Array(new, address, dtype, shape, strides, like.device, _storage=storage)
    if is_torch(source):
        torch = sys.modules["torch"]
        options = {"dtype": _torch_dtype(dtype), "device": source.device}
        new = torch.empty(shape, **options) if order is None else torch.empty_permuted(shape, order, **options)
    elif isinstance(source, np.ndarray):
        new = _empty_in_order(np, shape, dtype, order)
    elif _is_cupy(source):
        with source.device:
            new = _empty_in_order(sys.modules["cupy"], shape, dtype, order)
    elif is_jax(source):
        new = sys.modules["jax"].numpy.zeros(shape, dtype.numpy, device=next(iter(source.devices())))
    else:
        raise TypeError(f"cannot make a new {type(source).__name__}; pass the result's array as out=")
    array = describe("the new array", new)
    assert array is not None
    if array.dtype is not dtype:
        raise TypeError(f"JAX makes {dtype} arrays only with jax_enable_x64")
    array._storage.span = array._span
    return array if array.writable else replace(array, writable=True)  # nobody has seen it yet, even if it is JAX's
