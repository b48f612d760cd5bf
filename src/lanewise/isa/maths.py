"""Maths that the IR leaves to instructions. The models of floats compute in float64 and round once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import f32, f64, u32, u64
from lanewise.isa.machine import Machine
from lanewise.isa.record import Form, Memory, Register, instruction

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Value

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "atan2": np.arctan2,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": np.reciprocal,
}
_APPROXIMATE = {
    "exp2": "ex2.approx.ftz",
    "log2": "lg2.approx.ftz",
    "sin": "sin.approx.ftz",
    "cos": "cos.approx.ftz",
    "tanh": "tanh.approx",
    "sqrt": "sqrt.approx.ftz",
    "rsqrt": "rsqrt.approx.ftz",
    "reciprocal": "rcp.approx.ftz",
}


def flush(x: Array) -> Array:
    """Subnormal f32 numbers become zeros of the same sign."""
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


@instruction()
def accurate(name: str, *arguments: Any) -> Form:
    """A function of CUDA's maths library, on f32 or f64."""
    dtype = arguments[0].dtype
    operands: dict[str, Register | Memory] = {f"x{i}": Register(x, dtype) for i, x in enumerate(arguments)}

    def model(machine: Machine, **arrays: Array) -> Any:
        return _FUNCTIONS[name](*(x.astype(np.float64) for x in arrays.values())).astype(dtype.numpy)

    text = f"{name}{'' if dtype is f64 else 'f'}({', '.join(f'${key}' for key in operands)})"
    return Form(text, operands, {"out": dtype}, model, elementwise=True, is_cpp=True)


@instruction()
def approximate(name: str, x: Any) -> Form:
    """One instruction of the special-function unit, on f32."""
    prepare = flush if _APPROXIMATE[name].endswith("ftz") else np.asarray

    def model(machine: Machine, x: Array) -> Any:
        return prepare(_FUNCTIONS[name](prepare(x).astype(np.float64)).astype(np.float32))

    return Form(f"{_APPROXIMATE[name]}.f32 $out, $x;", {"x": Register(x, f32)}, {"out": f32}, model, elementwise=True)


@instruction()
def multiply_wide(a: Value, b: int) -> Form:
    """The u64 product of two u32. As a product of u64 with a constant, it would also add partial products of 0."""

    def model(machine: Machine, a: Array, b: Array) -> Array:
        return np.multiply(a.T, b.T, dtype=np.uint64).T

    operands: dict[str, Register | Memory] = {"a": Register(a, u32), "b": Register(b, u32)}
    return Form("mul.wide.u32 $out, $a, $b;", operands, {"out": u64}, model, elementwise=True)
