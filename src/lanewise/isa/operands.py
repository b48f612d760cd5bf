"""How values and addresses cross into an instruction, and how a packed result comes back."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from lanewise.ir.facts import alignment
from lanewise.ir.types import DType, u16, u32
from lanewise.isa.record import Access, Form, Instruction, Memory, P, Register, require


def aligned_operand(name: str, tensor: Any, access: Access) -> Memory:
    """Refuses an address that is a proven multiple of the alignment plus a constant that is not."""
    pointer = getattr(tensor, "_start", None) if hasattr(tensor, "space") else None
    constant = 0
    while pointer is not None and pointer.facts.align < access.align:
        op = pointer.made_by("offset") or pointer.made_by("bound")
        if op is None:
            return Memory(tensor, access)
        pointer = op.operands[0]
        count = op.operands[1]
        scale = op.attrs.get("scale", 0)
        if count.known is None and count.facts.align * alignment(scale) < access.align:
            return Memory(tensor, access)
        constant += (count.known or 0) * scale
    excess = constant % access.align
    require(not excess, f"{name} must be aligned to {access.align} bytes; it starts {excess} past such an address")
    return Memory(tensor, access)


def integer_name(dtype: DType) -> str:
    return f"{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}"


def in_registers(dtype: DType, length: int) -> tuple[DType, int]:
    """The type and length with which a scalar or vector crosses into an instruction: narrow elements are packed."""
    bits = dtype.bits * length
    return (dtype, length) if dtype.bits >= 32 or not length else (u16, 0) if bits == 16 else (u32, bits // 32)


def packed_operand(name: str, value: Any, dtype: DType, length: int) -> Register:
    unit, count = in_registers(dtype, length)
    if (unit, count) != (dtype, length):
        found = getattr(value, "dtype", None), getattr(value, "length", 0)
        require(found == (dtype, length), f"{name} must be a vector of {length} {dtype}; found {value!r}")
        value = value.view(unit) if count else value.view(unit)[0]
    return Register(value, unit, count)


def fragment_operand(name: str, value: Any, dtype: DType, elements: int) -> Register:
    """An input fragment, given as its elements or as the words that hold them."""
    count = elements * dtype.bits // 32
    found = getattr(value, "dtype", None), max(getattr(value, "length", 0), 1)
    require(
        hasattr(value, "length") and found in ((dtype, elements), (u32, count)),
        f"for this shape {name} must be {elements} {dtype} or {count} u32; found {value!r}",
    )
    return Register(value.view(u32), u32, count)


class _Unpacking(Instruction[P]):
    _like: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        result = super().__call__(*args, **kwargs)
        operand = inspect.signature(self.describe).bind(*args, **kwargs).arguments[self._like]
        return result.view(operand.dtype) if hasattr(operand, "view") and operand.dtype.bits < 32 else result


def unpacking(targets: str = "sm_75+", *, like: str) -> Callable[[Callable[P, Form]], Instruction[P]]:
    """As `instruction`, where the result is packed and the caller gets elements of the type of operand `like`."""

    def make(describe: Callable[P, Form]) -> Instruction[P]:
        record = _Unpacking(describe, targets)
        record._like = like
        return record

    return make
