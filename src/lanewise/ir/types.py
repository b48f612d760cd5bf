"""The types of per-lane values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Union, overload

import ml_dtypes
import numpy as np

from lanewise.ir import dispatch

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Like, Operand, Value

Kind = Literal["bool", "int", "uint", "float", "pointer"]
Rounding = Literal["nearest", "zero", "down", "up"]


class DType:
    """An element type. Calling it converts: `lw.i8(x, round="nearest", saturate=True)`.

    It has a `name`, `bits`, an `itemsize` in bytes, a `numpy` type and a `kind`: "bool", "int", "uint" or "float".
    `is_integer` and `is_float` test that. `lowest` and `highest` are integers that bound its finite values tightly.
    Users do not make these.
    """

    def __init__(self, name: str, kind: Kind, bits: int, numpy: type[np.generic]) -> None:
        self.name = name
        self.kind = kind
        self.bits = bits
        self.itemsize = (bits + 7) // 8
        self.numpy: np.dtype[Any] = np.dtype(numpy)
        self.is_integer = kind in ("int", "uint")
        self.is_float = kind == "float"
        if kind == "float":
            limits = ml_dtypes.finfo(numpy)  # type: ignore[no-untyped-call]
            self.lowest = int(float(limits.min))
            self.highest = int(float(limits.max))
        else:
            self.lowest = -(1 << bits - 1) if kind == "int" else 0
            self.highest = 1 if kind == "bool" else self.lowest + (1 << bits) - 1

    @overload
    def __call__(self, value: Like, *, round: Rounding | None = None, saturate: bool = False) -> Like: ...
    @overload
    def __call__(
        self, value: float | np.generic, *, round: Rounding | None = None, saturate: bool = False
    ) -> Value: ...
    def __call__(self, value: Operand | np.generic, *, round: Rounding | None = None, saturate: bool = False) -> Any:
        return dispatch.frontend.convert(value, self, round, saturate)

    def __or__(self, other: object) -> object:
        """For annotations, as in `n: lw.i64 | None`."""
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # types are compared by identity, so copies must be the same object

    def holds(self, number: int) -> bool:
        """Whether `number` lies from `lowest` to `highest`."""
        return self.lowest <= number <= self.highest

    def wrap(self, number: int) -> int:
        """Of an integer type: the value with the same low bits as `number`."""
        if self.is_float:
            raise TypeError(f"only integer types wrap; found {self}")
        return (number - self.lowest) % (1 << self.bits) + self.lowest


bool_ = DType("bool_", "bool", 8, np.bool_)
i4 = DType("i4", "int", 4, ml_dtypes.int4)
u4 = DType("u4", "uint", 4, ml_dtypes.uint4)
i8 = DType("i8", "int", 8, np.int8)
u8 = DType("u8", "uint", 8, np.uint8)
i16 = DType("i16", "int", 16, np.int16)
u16 = DType("u16", "uint", 16, np.uint16)
i32 = DType("i32", "int", 32, np.int32)
u32 = DType("u32", "uint", 32, np.uint32)
i64 = DType("i64", "int", 64, np.int64)
u64 = DType("u64", "uint", 64, np.uint64)
f16 = DType("f16", "float", 16, np.float16)
bf16 = DType("bf16", "float", 16, ml_dtypes.bfloat16)
f32 = DType("f32", "float", 32, np.float32)
f64 = DType("f64", "float", 64, np.float64)
e4m3 = DType("e4m3", "float", 8, ml_dtypes.float8_e4m3fn)
e5m2 = DType("e5m2", "float", 8, ml_dtypes.float8_e5m2)
# The 8-bit floats of gfx942: no infinity and no negative zero, whose code is their one NaN.
e4m3fnuz = DType("e4m3fnuz", "float", 8, ml_dtypes.float8_e4m3fnuz)
e5m2fnuz = DType("e5m2fnuz", "float", 8, ml_dtypes.float8_e5m2fnuz)
e8m0 = DType("e8m0", "float", 8, ml_dtypes.float8_e8m0fnu)
e2m1 = DType("e2m1", "float", 4, ml_dtypes.float4_e2m1fn)

FNUZ = (e4m3fnuz, e5m2fnuz)
NUMBERS = (bool_, i4, u4, i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64, e4m3, e5m2, *FNUZ, e8m0, e2m1)
UNSIGNED = {8: u8, 16: u16, 32: u32, 64: u64}
SIGNED = {8: i8, 16: i16, 32: i32, 64: i64}


class FloatFormat(NamedTuple):
    mantissa_bits: int
    lowest_exponent: int  # of a normal number
    largest: float


FLOAT_FORMATS = {
    f64: FloatFormat(52, -1022, (2 - 2.0**-52) * 2.0**1023),
    f32: FloatFormat(23, -126, (2 - 2.0**-23) * 2.0**127),
    bf16: FloatFormat(7, -126, (2 - 2.0**-7) * 2.0**127),
    f16: FloatFormat(10, -14, 65504.0),
    e5m2: FloatFormat(2, -14, 57344.0),
    e4m3: FloatFormat(3, -6, 448.0),
    e5m2fnuz: FloatFormat(2, -15, 57344.0),
    e4m3fnuz: FloatFormat(3, -7, 240.0),
    e2m1: FloatFormat(1, 0, 6.0),
}

# Pointers are named after their memory space. "cluster" is the shared memory of any block of the cluster.
POINTERS = {
    space: DType(space, "pointer", bits, np.int64)
    for space, bits in (("global", 64), ("shared", 32), ("cluster", 32), ("local", 64), ("tensor_map", 64))
}

# Keyed by the names that NumPy, ml_dtypes and PyTorch agree on. Those of 4 bits are absent: hosts give them a byte.
BY_HOST_NAME = {dtype.numpy.name: dtype for dtype in NUMBERS if dtype.bits > 4}
