"""`lw.TensorMap`: an array described for the tensor copy instructions.

All but the address is checked once and kept as a `MapLayout`, which equal maps share. That keeps what the driver has
encoded for each address, so neither a new but equal map nor an operator's replay calls the driver again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, Literal, cast

from lanewise.frontend.scalars.values import Scalar
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.tensor_map import Box
from lanewise.ir.types import DType
from lanewise.isa.boxes import RUN, MapType
from lanewise.runtime.arrays.array import TORCH_TYPES, Array, ArrayLike, describe
from lanewise.runtime.arrays.map_rules import INTERLEAVES, L2_PROMOTIONS, MOST_EXTENT, SWIZZLES, Fields
from lanewise.runtime.backends import cuda

_MOST_LAYOUTS = 4096
_MOST_ADDRESSES = 1024


def _integers(name: str, value: Any, rank: int) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, value if isinstance(value, Sequence) else (value,)))
    except TypeError:
        raise TypeError(f"{name} must be a tuple of integers; found {value!r}") from None
    if len(numbers) != rank:
        raise ValueError(f"{name} must have a number for each of the array's {rank} axes; found {value!r}")
    return numbers


def _chosen(name: str, value: Any, options: Sequence[Any]) -> Any:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; found {value!r}")
    return options[options.index(value)]


def _fields(kind: MapType, shape: tuple[int, ...], strides: tuple[int, ...], l2_promotion: int | None) -> Fields:
    last = len(shape) - 1
    box = kind.box
    for axis, n in enumerate(shape):
        if not 1 <= n <= MOST_EXTENT:
            raise ValueError(f"shape[{axis}] must be from 1 to {MOST_EXTENT}; found {n}")
    if shape and shape[-1] > 1 and strides[-1] != 1:
        raise ValueError(f"strides[{last}] must be one element; found {strides[-1]}. Put the adjacent axis last")
    if shape and kind.interleave:
        for name, n in (("shape", shape[-1]), ("box", box[-1])):
            if n % kind.unit:
                raise ValueError(f"{name}[{last}] must be whole slices of {kind.unit} elements; found {n}")
        # The driver lets these two pass. Its manual forbids the first, and for the second the chip moves too little.
        if kind.interleave == 32 and kind.swizzle != 32:
            raise ValueError(f"interleave=32 needs swizzle=32; found {kind.swizzle}")
        if wide := [axis for axis in range(1, last) if box[axis] != 1]:
            raise ValueError(f"with interleave, box[{wide[0]}] must be 1; found {box[wide[0]]}")
        shape = (*shape[:-1], shape[-1] // kind.unit)
        box = (*box[:-1], box[-1] // kind.unit)
    elif shape and kind.element_strides[-1] != 1:
        raise ValueError(f"element_strides[{last}] must be 1 without interleave; found {kind.element_strides[-1]}")
    # Libraries give an axis of one element any stride, since it is never used.
    in_bytes = tuple(32 if n == 1 else s * kind.dtype.itemsize for n, s in zip(shape, strides[:-1], strict=False))
    return Fields(
        kind.dtype,
        shape,
        in_bytes,
        box,
        kind.element_strides,
        kind.swizzle,
        kind.interleave,
        l2_promotion,
        kind.nan_fill,
    )


class _Encoded(dict[int, bytes]):
    """What the driver has made of a map, by the array's address."""

    def __init__(self, fields: Fields, device: int | None) -> None:
        self._fields = fields
        self._device = device

    def __missing__(self, address: int) -> bytes:
        assert self._device is not None
        if address % self._fields.align:
            self._fields.check(address)
        if len(self) >= _MOST_ADDRESSES:
            self.clear()
        found = self[address] = self._fields.encode(address, cast(cuda.CudaDevice, cuda.device(self._device)))
        return found


class MapLayout:
    """A checked tensor map without its address. Compared by identity."""

    def __init__(self, kind: MapType, piece: MapType, array: Array, l2_promotion: int | None) -> None:
        self.type = kind
        self.array_layout = (array.dtype, array.shape, array.strides)
        self.fields = _fields(piece, array.shape, array.strides, l2_promotion)
        self.align = self.fields.align
        self.fields.check(0)
        self.encoded = _Encoded(self.fields, array.device)

    def require_storable(self, kernel: str, name: str) -> None:
        """A store writes whole units of 16 bytes, also where the array's row ends inside one."""
        dtype, shape, _ = self.array_layout
        if (row := shape[-1] * dtype.itemsize) % RUN:
            raise ValueError(
                f"{kernel} stores through {name}, whose rows of {row} bytes are not a multiple of {RUN}, so TMA "
                "would overwrite what follows them; map the padding too, or store from registers"
            )


_layouts: dict[Hashable, MapLayout] = {}


def _remembered(key: Hashable, layout: MapLayout) -> MapLayout:
    if len(_layouts) >= _MOST_LAYOUTS:
        _layouts.clear()
    return _layouts.setdefault(key, layout)


def _described(source: object) -> Array:
    array = describe("array", source)
    if array is None:
        raise TypeError(f"array must be an array; found a {type(source).__name__}")
    return array


def _read_settings(
    dtype: DType,
    rank: int,
    box: object,
    swizzle: object,
    steps: object,
    interleave: object,
    promotion: object,
    fill: object,
) -> tuple[MapType, MapType, int | None]:
    """The map's type, the piece that one instruction moves, and the L2 promotion."""
    kind = MapType(
        dtype,
        _integers("box", box, rank),
        (1,) * rank if steps is None else _integers("element_strides", steps, rank),
        _chosen("swizzle", swizzle, SWIZZLES),
        _chosen("interleave", interleave, INTERLEAVES),
        _chosen("fill", fill, ("zero", "nan")) == "nan",
    )
    return kind, kind.piece, _chosen("l2_promotion", promotion, L2_PROMOTIONS)


_read_known_settings = functools.lru_cache(maxsize=1024)(_read_settings)


def _layout(array: Array, kind: MapType, piece: MapType, promotion: int | None) -> MapLayout:
    key = kind, array.shape, array.strides, array.device, promotion
    return _layouts.get(key) or _remembered(key, MapLayout(kind, piece, array, promotion))


class TensorMap:
    """A kernel argument through which boxes of `array` are copied to and from shared memory.

    `box` and `element_strides` count elements, with axes in the array's order. `swizzle` (32, 64 or 128),
    `interleave` (16 or 32) and `l2_promotion` (64, 128 or 256) are in bytes. `fill` is what a load gives outside the
    array. A row of the box is at most one swizzle wide, or a whole number of swizzles. A setting that the driver would
    refuse is a ValueError that names it, with or without a GPU.
    """

    __slots__ = ("_key", "_layout", "_source")

    def __init__(
        self,
        array: ArrayLike,
        box: int | Sequence[int],
        *,
        swizzle: int | None = None,
        element_strides: Sequence[int] | None = None,
        interleave: int | None = None,
        l2_promotion: int | None = 128,
        fill: Literal["zero", "nan"] = "zero",
    ) -> None:
        settings = (box, swizzle, element_strides, interleave, l2_promotion, fill)
        layout = None
        key: Hashable = None
        source: Any = array
        try:
            if type(array) is Array:
                key = source.dtype, source.shape, source.strides, source.device, settings
                address = source.address
            elif type(array) in TORCH_TYPES:
                key = source.dtype, source.shape, source.stride(), source.device, source.is_neg(), settings
                address = source.data_ptr()
            layout = _layouts.get(key)
        except (TypeError, RuntimeError):  # a list for a box, or a tensor with no storage
            key = None
        if layout is None:
            described = _described(array)
            address = described.address
            read = _read_settings if key is None else _read_known_settings
            layout = _layout(described, *read(described.dtype, described.ndim, *settings))
            if key is not None:
                _remembered(key, layout)
        if address % layout.align:
            layout.fields.check(address)
        self._source = source
        self._layout = layout
        self._key: Hashable = layout
        if type(array) not in TORCH_TYPES:  # see `entry_points.describes_its_arrays`
            self._key = (source._key, layout.type) if type(array) is Array else Array

    @property
    def dtype(self) -> DType:
        """The type of the array's elements."""
        return self._layout.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's, when the map was made."""
        return self._layout.array_layout[1]

    @property
    def box_shape(self) -> tuple[int, ...]:
        """`box`, as a tuple."""
        return self._layout.type.box

    @property
    def swizzle(self) -> int | None:
        """In bytes. A box in shared memory has the same."""
        return self._layout.type.swizzle

    def at(self, *index: Scalar) -> Box:
        """In a kernel, the box whose first element is at `index`. It may overhang the array."""
        raise TypeError("a tensor map has boxes only in a kernel that takes it as an argument")

    def box(self, *index: Scalar) -> Box:
        """In a kernel, the box at `index` of the array cut into boxes."""
        return self.at(*index)

    def stored_at(self, descriptor: Tensor, array: Tensor) -> TensorMap:
        """In a kernel, the map in `descriptor`, which has this one's settings and describes `array` or a part of it."""
        raise TypeError("only a kernel can name a tensor map in memory")

    def __repr__(self) -> str:
        return f"<tensor map of {self.dtype}{list(self.shape)} in boxes of {self.box_shape}>"


def opened(name: str, tensor_map: TensorMap) -> tuple[Array, MapLayout]:
    """The array as it is now, and how it is mapped."""
    array = _described(tensor_map._source)
    layout = tensor_map._layout
    if (array.dtype, array.shape, array.strides) != layout.array_layout:
        raise ValueError(f"the array of {name} has changed its layout since the map was made; make a new map")
    return array, layout
