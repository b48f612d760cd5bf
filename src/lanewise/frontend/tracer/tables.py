"""Arrays that a kernel chooses at run time: by their place in a tuple, or by an address that it has read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from lanewise.frontend.scalars.values import Integer, Scalar, Value, is_numeric, known, lift, plain
from lanewise.frontend.tensors.tensor import Tensor, storable, strided
from lanewise.frontend.trace import builder
from lanewise.frontend.tracer.carrying import Merger, Slot
from lanewise.ir import facts
from lanewise.ir.nodes import Facts, Node, Op
from lanewise.ir.source import CompileError
from lanewise.ir.types import POINTERS, DType, i64, u64

Item = TypeVar("Item")


def _require_integer(name: str, number: object) -> None:
    if not is_numeric(number) or not lift(number).dtype.is_integer or lift(number).length:
        raise CompileError(f"{name} must be one integer; found {number!r}")


def _search(index: Value, positions: range, slots: Sequence[Slot], join: Op) -> None:
    """A binary search, so a thread's work grows only with the logarithm of the table's length."""
    if len(positions) == 1:
        builder().emit("exit", [slot.source(positions[0]) for slot in slots], label=join)
        return
    middle = len(positions) // 2
    branch = builder().emit("if", [(index < positions[middle])._node])
    for half in (positions[:middle], positions[middle:]):
        with builder().inside(branch.add_region()):
            _search(index, half, slots, join)


def pick(items: Sequence[Item], index: Scalar) -> Item:
    """`items[index]` for a run-time index, which must be from 0 to below `len(items)`.

    The items are tensors of one type and rank, tensor maps with the same settings, numbers, or tuples of those. So a
    tuple of arrays that is passed to a kernel is its table of addresses, shapes and strides.
    """
    if not isinstance(items, Sequence) or not items:
        raise CompileError(f"pick takes a tuple or a list with at least one item; found {items!r}")
    _require_integer("pick's index", index)
    position = lift(index)
    if (constant := known(position)) is not None and 0 <= constant < len(items):
        return items[constant]
    is_inside = (position >= 0) & (position < len(items))
    builder().check(
        is_inside._node, "out-of-bounds", f"index {{}} is outside a tuple of {len(items)} items", position._node
    )
    merger = Merger()
    try:
        chosen: Item = merger.merge("item", items)
    except CompileError as error:
        found = error.message.replace("on one run-time path", "at one index").replace("on another", "at another")
        raise CompileError(f"the items of a pick must be alike, but {found}", "pick among each kind apart") from None
    join = builder().emit("block")
    with builder().inside(join.add_region()):
        _search(position, range(len(items)), merger.slots, join)
    exits = [op for op in join.regions[0].walk() if op.kind == "exit"]
    for i, slot in enumerate(merger.slots):
        node = join.add_result(slot.value._node)
        if not node.dtype.is_float:  # the alignment that all the items have decides how wide an access may be
            node.facts = facts.either(op.operands[i].facts for op in exits)
    return chosen


def _row_major(shape: tuple[Integer, ...]) -> tuple[Integer, ...]:
    strides: list[Integer] = [1]
    for extent in reversed(shape[1:]):
        strides.insert(0, strides[0] * extent)
    return tuple(strides[: len(shape)])


def from_address(
    address: Scalar,
    dtype: DType,
    shape: Integer | Sequence[Integer],
    strides: Sequence[Integer] | None = None,
    *,
    within: Tensor | Sequence[Tensor],
    align: int | None = None,
) -> Tensor:
    """The global tensor that starts at a raw 64-bit address. `strides` count elements, and by default are row-major.

    `within` names the kernel's arrays that it may lie in. That costs nothing on the GPU, and tells the simulator its
    bounds, and autograd and replays what is written. `align` promises that the address is a multiple of so many
    bytes; 16 allows the widest accesses.
    """
    dtype = storable(dtype)
    if not isinstance(address, Value) or address.dtype not in (i64, u64) or address.length:
        raise CompileError(f"an address is a run-time i64 or u64; found {address!r}", "load it from a table of those")
    arrays = within if isinstance(within, Sequence) else [within]
    if not arrays or not all(isinstance(array, Tensor) and array.space == "global" for array in arrays):
        raise CompileError(f"within takes one or more of the kernel's arrays; found {within!r}")
    align = dtype.itemsize if align is None else align
    if not isinstance(align, int) or not facts.is_power_of_two(align) or align < dtype.itemsize:
        raise CompileError(f"align must be a power of two, and at least {dtype.itemsize} for {dtype}; found {align!r}")
    extents = tuple(map(plain, shape if isinstance(shape, Sequence) else [shape]))
    steps = _row_major(extents) if strides is None else tuple(map(plain, strides))
    if len(steps) != len(extents):
        raise CompileError(f"a shape of {len(extents)} axes needs as many strides; found {len(steps)}")
    for number in (*extents, *steps):
        _require_integer("each extent and stride", number)
    raw = u64(address)
    message = f"the address {{:#x}} is not a multiple of {align} bytes"
    builder().check((raw % align == 0)._node, "misaligned", message, raw._node)
    op = builder().emit("resolve", [raw._node, *(array._pointer._node for array in arrays)])
    pointer = op.add_result(Node(POINTERS["global"], 0, Facts(0, u64.highest, align)))
    return strided(Value(pointer), dtype, extents, steps)
