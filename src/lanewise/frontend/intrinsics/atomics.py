"""Atomics on every target, for one element or for a tile of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lanewise.frontend.intrinsics import signatures
from lanewise.frontend.intrinsics.functions import isnan, named, where
from lanewise.frontend.scalars.branches import either
from lanewise.frontend.scalars.values import Composite, Operand, Scalar, Value, as_flags, length_of
from lanewise.frontend.tensors.tensor import Tensor, converted
from lanewise.frontend.tensors.views import as_tuple
from lanewise.frontend.trace import current
from lanewise.ir.source import CompileError
from lanewise.ir.types import UNSIGNED, f32, f64, i32, i64
from lanewise.isa import atomics, loads
from lanewise.isa.cdna import ordering

if TYPE_CHECKING:
    from lanewise.tiles.scratch import Scratch


def _at_each(
    name: str,
    access: Callable[..., Value | None],
    tensor: Tensor,
    index: signatures.Place,
    values: tuple[Operand, ...],
    mask: Operand,
    scratch: Scratch = None,
    fill: Scalar | None = 0,
) -> Any:
    """Call `access(cell, *values)` once for each element where `mask` holds. With no `fill` there is no result."""
    if not isinstance(tensor, Tensor):
        usage = f"lw.atomic_{name}(t, i{', value' * len(values)})"
        raise CompileError(f"expected a tensor and an index; found {tensor!r}", f"write {usage}")

    def act(*scalars: Scalar) -> list[Value]:
        cell = tensor.at(*scalars[len(values) :])._unguarded()
        result = access(cell, *(converted(value, tensor.dtype) for value in scalars[: len(values)]))
        return [] if result is None else [result]

    def act_if(flag: Scalar, *scalars: Scalar) -> Value | None:
        if length_of(flag):
            raise CompileError(f"the mask of an atomic is one flag, or a tile of them; found {flag!r}")
        skipped = [] if fill is None else [converted(fill, tensor.dtype)]
        results = either(as_flags(flag, "a mask"), lambda: act(*scalars), lambda: skipped)
        return results[0] if results else None

    items = *values, *as_tuple(index)
    tile = next((item for item in (*items, mask) if isinstance(item, Composite)), None)
    return act_if(mask, *items) if tile is None else tile._each_element(act_if, mask, items, scratch)  # type: ignore[arg-type]


def _update(cell: Tensor, value: Value, compare: Value | None = None, *, op: str, order: str, scope: str) -> Value:
    if op in ("min", "max") and cell.dtype.is_float:
        return _float_extreme(cell, value, op, order, scope)
    atom = ordering.atomic if current().target.is_amd else atomics.atom
    old: Value = atom(cell, value, op=op, compare=compare, order=order, scope=scope)
    return old


def _float_extreme(cell: Tensor, value: Value, op: str, order: str, scope: str) -> Value:
    """Positive floats order as signed integers do, and negative ones in the reverse of unsigned integers."""
    dtype = cell.dtype
    if dtype not in (f32, f64):
        raise CompileError(f"lw.atomic_{op} takes no floats but f32 and f64; found {cell!r}", "keep the cells in f32")
    signed = i32 if dtype is f32 else i64
    unsigned = UNSIGNED[dtype.bits]
    opposite = "min" if op == "max" else "max"
    winning_nan = signed(signed.highest if op == "max" else -1)
    update = functools.partial(_update, order=order, scope=scope)

    def apply(bits: Value) -> list[Value]:
        (old,) = either(
            bits >= 0,
            lambda: [update(cell.view(signed), bits, op=op)],
            lambda: [update(cell.view(unsigned), bits.view(unsigned), op=opposite).view(signed)],
        )
        return [old]

    (old_bits,) = apply(where(isnan(value), winning_nan, value.view(signed)))
    old: Value = old_bits.view(dtype)
    # A NaN of the other sign, such as one that the host wrote, has just lost. Put one back.
    nan_was_lost = isnan(old) & ((old_bits < 0) == (op == "max"))
    either(nan_was_lost, lambda: apply(winning_nan), lambda: [old_bits])
    return old


def _atomic(op: str, summary: str) -> signatures.Atomic:
    def function(
        tensor: Tensor,
        index: signatures.Place,
        value: Operand,
        *,
        order: str = "relaxed",
        scope: str = "gpu",
        mask: Operand = True,
        scratch: Scratch = None,
    ) -> Any:
        update = functools.partial(_update, op=op, order=order, scope=scope)
        return _at_each(op, update, tensor, index, (value,), mask, scratch)

    doc = f"""Atomically replace `tensor[index]` by {summary}, and return what it held, or 0 where `mask` is false.

    With tiles it acts once for each element. If several warps hold an element, its old value reaches them through
    `scratch`.
    """
    return named(function, f"atomic_{op}", doc)


atomic_add = _atomic("add", "its sum with `value`")
atomic_min = _atomic("min", "the smaller of it and `value`")
atomic_max = _atomic("max", "the larger of it and `value`")
atomic_and = _atomic("and", "its bitwise and with `value`")
atomic_or = _atomic("or", "its bitwise or with `value`")
atomic_xor = _atomic("xor", "its bitwise xor with `value`")
atomic_exch = _atomic("exch", "`value`")


def atomic_cas(
    tensor: Tensor,
    index: signatures.Place,
    compare: Operand,
    value: Operand,
    *,
    order: str = "relaxed",
    scope: str = "gpu",
    mask: Operand = True,
    scratch: Scratch = None,
) -> Any:
    """Atomically replace `tensor[index]` by `value` if it equals `compare`, and return what it held."""
    update = functools.partial(_update, op="cas", order=order, scope=scope)
    return _at_each("cas", update, tensor, index, (value, compare), mask, scratch)


def atomic_load(
    tensor: Tensor,
    index: signatures.Place,
    *,
    order: str = "acquire",
    scope: str = "gpu",
    mask: Operand = True,
    fill: Scalar = 0,
    scratch: Scratch = None,
) -> Any:
    """Read `tensor[index]`, which other threads may be writing. `order` is "acquire" or "relaxed"."""
    load = ordering.atomic_load if current().target.is_amd else loads.ld
    return _at_each("load", lambda cell: load(cell, order=order, scope=scope), tensor, index, (), mask, scratch, fill)


def atomic_store(
    tensor: Tensor,
    index: signatures.Place,
    value: Operand,
    *,
    order: str = "release",
    scope: str = "gpu",
    mask: Operand = True,
) -> None:
    """Write `tensor[index]`, which other threads may be reading. `order` is "release" or "relaxed"."""
    store = ordering.atomic_store if current().target.is_amd else loads.st
    _at_each("store", functools.partial(store, order=order, scope=scope), tensor, index, (value,), mask, fill=None)
