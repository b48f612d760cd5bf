"""A tensor map in the driver's terms: the rules of `cuTensorMapEncodeTiled`, which need no driver, and the call."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import threading
from typing import NamedTuple

from lanewise.ir.types import DType, bf16, f16, f32, f64, i32, i64, u32, u64
from lanewise.runtime.backends import cuda

MAP_BYTES = 128
_MAP_ALIGN = 128
_ARRAY_BYTES = 64
MOST_BOX_BYTES = 228 * 1024  # the shared memory of an SM
MOST_EXTENT = 2**31  # as the manual has it in CUDA 13.5. Earlier drivers take twice that, which no coordinate reaches.
SWIZZLES = (None, 32, 64, 128)
INTERLEAVES = (None, 16, 32)
L2_PROMOTIONS = (None, 64, 128, 256)
_TYPE_CODES = {u32: 2, i32: 3, u64: 4, i64: 5, f16: 6, f32: 7, f64: 8, bf16: 9}  # the others move as u8 or u16
_INT = ctypes.c_uint32
_POINTER = ctypes.c_void_p
ENCODE_PARAMETERS = (_POINTER, _INT, _INT, *[_POINTER] * 5, *[_INT] * 4)


class Fields(NamedTuple):
    """All but the address. Axes are in the array's order. With interleave, the last one counts slices."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of every axis but the last
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int | None
    interleave: int | None
    l2_promotion: int | None
    nan_fill: bool

    @property
    def align(self) -> int:
        """Of the address and the strides."""
        return 32 if self.interleave == 32 else 16

    @property
    def type_code(self) -> int:
        return _TYPE_CODES.get(self.dtype, self.dtype.itemsize - 1)

    @property
    def modes(self) -> tuple[int, int, int, int]:
        """The call's last four arguments. Each setting's number is its place among the options."""
        interleave = INTERLEAVES.index(self.interleave)
        swizzle = SWIZZLES.index(self.swizzle)
        return interleave, swizzle, L2_PROMOTIONS.index(self.l2_promotion), int(self.nan_fill)

    def problem(self, address: int) -> str | None:
        """Why the driver would refuse it."""
        if found := _problem_of_settings(self.dtype, *self[3:]):
            return found
        for axis, n in enumerate(self.shape):
            if not 1 <= n <= 2**32:
                return f"shape[{axis}] must be from 1 to {2**32}; found {n}"
        align = self.align
        for axis, stride in enumerate(self.strides):
            if stride % align or not 0 <= stride < 2**40:
                return f"strides[{axis}] must be a multiple of {align} bytes, from 0 to below 2^40; found {stride}"
        if address % align:
            return f"the array's address must be a multiple of {align} bytes; found {address:#x}"
        return None

    def check(self, address: int) -> None:
        if problem := self.problem(address):
            raise ValueError(problem)

    def encode(self, address: int, device: cuda.CudaDevice) -> bytes:
        """Ask the driver, whatever our own rules say."""
        data, encoded, shape, strides, box, steps = _room.parts
        rank = len(self.shape)
        sizes = *self.shape[::-1], *self.strides[::-1], 0, *self.box[::-1], *self.element_strides[::-1]
        _sizes_layout(rank).pack_into(data, 0, *sizes)
        encode = cuda.native("cuTensorMapEncodeTiled", *ENCODE_PARAMETERS)  # the bindings would not align the map
        arguments = encoded, self.type_code, rank, address, shape, strides, box, steps, *self.modes
        if device.is_current():
            status = encode(*arguments)
        else:
            with device.current():
                status = encode(*arguments)
        cuda.check(status, "cuTensorMapEncodeTiled")
        return ctypes.string_at(encoded, MAP_BYTES)


@functools.lru_cache(maxsize=1024)
def _problem_of_settings(
    dtype: DType,
    box: tuple[int, ...],
    element_strides: tuple[int, ...],
    swizzle: int | None,
    interleave: int | None,
    l2_promotion: int | None,
    nan_fill: bool,
) -> str | None:
    """The rules that an array of another shape would pass too."""
    rank = len(box)
    if not 1 <= rank <= 5:
        return f"the array's rank must be from 1 to 5; found {rank}"
    if interleave and rank < 3:
        return f"interleave needs a rank of at least 3; found {rank}"
    if nan_fill and dtype not in (f16, bf16, f32, f64):
        return f'fill="nan" needs f16, bf16, f32 or f64; found {dtype}'
    for name, numbers, highest in (("box", box, 256), ("element_strides", element_strides, 8)):
        for axis, n in enumerate(numbers):
            if not 1 <= n <= highest:
                unit = " slices" * bool(interleave and axis == rank - 1)
                return f"{name}[{axis}] must be from 1 to {highest}{unit}; found {n}"
    inner = f"box[{rank - 1}]"
    row = box[-1] * dtype.itemsize
    if row % 16 and interleave:
        return f"{inner} must be a multiple of {16 // dtype.itemsize} slices; found {box[-1]}"
    if row % 16:
        return f"{inner} must span a multiple of 16 bytes; found {box[-1]} elements, which are {row} bytes"
    if not interleave and row > (swizzle or row):
        return f"{inner} must span at most the swizzle's {swizzle} bytes, or a multiple of that; found {row}"
    counts = (n // step for n, step in zip(box, element_strides, strict=True))  # as the driver rounds
    nbytes = math.prod(counts) * dtype.itemsize
    if nbytes > MOST_BOX_BYTES:
        return f"box must fit in {MOST_BOX_BYTES} bytes of shared memory; found {nbytes}"
    return None


@functools.cache
def _sizes_layout(rank: int) -> struct.Struct:
    """Of the call's four arrays, each at the start of its part of a `_Room`."""
    wide = f"{rank}Q{_ARRAY_BYTES - 8 * rank}x"
    narrow = f"{rank}I{_ARRAY_BYTES - 4 * rank}x"
    return struct.Struct(f"={wide}{wide}{narrow}{narrow}")


class _Room(threading.local):
    """For the arguments and the result of the driver's call, which releases the GIL."""

    def __init__(self) -> None:
        data = ctypes.create_string_buffer(4 * _ARRAY_BYTES + MAP_BYTES + _MAP_ALIGN)
        shape, strides, box, steps, end = (ctypes.addressof(data) + i * _ARRAY_BYTES for i in range(5))
        self.parts = data, end + -end % _MAP_ALIGN, shape, strides, box, steps


_room = _Room()
