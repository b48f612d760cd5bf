"""Atomic updates of global and shared memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.types import DType, bf16, f16, f32, f64, i32, i64, u32, u64
from lanewise.isa.loads import run_operand
from lanewise.isa.maths import flush
from lanewise.isa.operands import integer_name, packed_operand
from lanewise.isa.record import (
    ORDERS,
    PTX_SPACES,
    Form,
    Memory,
    Register,
    instruction,
    require,
    require_one_of,
    scope_targets,
    space_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor

__all__ = ["atom", "red"]

_INTEGERS = (i32, u32, i64, u64)
_WORDS = (*_INTEGERS, f32, f64)
UPDATES: dict[str, tuple[tuple[DType, ...], Callable[..., Any]]] = {
    "add": ((*_WORDS, f16, bf16), np.add),
    "min": (_INTEGERS, np.minimum),
    "max": (_INTEGERS, np.maximum),
    "and": (_INTEGERS, np.bitwise_and),
    "or": (_INTEGERS, np.bitwise_or),
    "xor": (_INTEGERS, np.bitwise_xor),
    "inc": ((u32,), lambda old, limit: np.where(old >= limit, 0, old + 1)),
    "dec": ((u32,), lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1)),
    "exch": (_WORDS, lambda old, value: value),
    "cas": (_INTEGERS, lambda old, value, compare: np.where(old == compare, value, old)),
}
REDUCTIONS = tuple(op for op in UPDATES if op not in ("exch", "cas"))


def update_name(op: str, dtype: DType) -> str:
    """The operation and the type, as PTX spells them."""
    if op in ("min", "max"):
        return f"{op}.{integer_name(dtype)}"
    if op not in ("add", "inc", "dec"):
        return f"{op}.b{dtype.bits}"
    if dtype.is_integer:
        return f"{op}.u{dtype.bits}"
    return f"add.noftz.{dtype}" if dtype.bits == 16 else f"add.{dtype}"


def _combine(op: str, cell: Any) -> Callable[..., Any]:
    dtypes, combine = UPDATES[op]
    require_one_of("the cell's type", cell.dtype, dtypes)
    flushes = (op, cell.dtype, cell.space) == ("add", f32, "global")
    return (lambda a, b: flush(flush(a) + flush(b))) if flushes else combine


@instruction()
def atom(
    cell: Tensor, value: Scalar, *, op: str, compare: Scalar | None = None, order: str = "relaxed", scope: str = "gpu"
) -> Form:
    """Update one element atomically and return what it held.

    `op` is "add", "min", "max", "and", "or", "xor" or "exch"; "inc" or "dec", which count a u32 round from 0 to
    `value`; or "cas", which stores `value` if the element held `compare`. Floats have only "add" and "exch". An f32
    "add" flushes subnormal numbers to zero in global memory, and may in another block's shared memory.
    """
    require_one_of("op", op, UPDATES)
    require_one_of("order", order, ORDERS)
    require((compare is not None) == (op == "cas"), 'compare= goes with op="cas"')
    space_of("cell", cell, PTX_SPACES)
    require(isinstance(cell.size, int) and cell.size == 1, f"cell must be one element; found {cell!r}", "write t.at(i)")
    dtype = cell.dtype
    combine = _combine(op, cell)
    memory, qualifiers, _ = run_operand("cell", cell, "atomic", order, scope)
    operands: dict[str, Register | Memory] = {"cell": memory, "value": Register(value, dtype)}
    if op == "cas":
        operands["compare"] = Register(compare, dtype)
    return Form(
        f"atom.{qualifiers}.{update_name(op, dtype)} $old, [$cell], {'$compare, ' * (op == 'cas')}$value;",
        operands,
        {"old": dtype},
        lambda machine, cell, **values: cell.update(dtype, combine, *values.values()),
        polls=True,
        targets="sm_90+" if dtype is bf16 else scope_targets(scope),
    )


@instruction()
def red(cell: Tensor, value: Scalar, *, op: str, order: str = "relaxed", scope: str = "gpu") -> Form:
    """As `atom`, but with no result, so the thread does not wait. `order` is "relaxed" or "release".

    "add" also takes a run of floats, and is atomic for each: two f16 or bf16 anywhere, and from sm_90 8 or 16 bytes of
    f16, bf16 or f32 in global memory.
    """
    require_one_of("op", op, REDUCTIONS)
    require_one_of("order", order, ("relaxed", "release"))
    memory, qualifiers, length = run_operand("cell", cell, "atomic", order, scope)
    dtype = cell.dtype
    combine = _combine(op, cell)
    words = memory.access.nbytes // 4
    name = update_name(op, dtype)
    if length:
        require(dtype in (f16, bf16, f32), f"only f16, bf16 and f32 are updated several at once; found {cell!r}")
        require(words == 1 or cell.space == "global", f"more than 4 bytes must be in global memory; found {cell!r}")
        name += "x2" * (dtype.bits == 16) + f".v{words}" * (words > 1)
    return Form(
        f"red.{qualifiers}.{name} [$cell], $value;",
        {"cell": memory, "value": packed_operand("value", value, dtype, length)},
        model=lambda machine, cell, value: cell.update(dtype, combine, np.ascontiguousarray(value).view(dtype.numpy)),
        targets="sm_90+" if dtype is bf16 or (length and words > 1) else scope_targets(scope),
    )
