"""Reductions: within each thread's registers, then by shuffles within a warp, then through scratch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lanewise.frontend.intrinsics.functions import maximum, minimum, vector, where
from lanewise.frontend.intrinsics.threads import shuffle_xor
from lanewise.frontend.scalars.values import Value, Vector, wrap
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.trace import current
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, f32, i32, u32, u64
from lanewise.isa.nvidia.warp import redux_sync
from lanewise.tiles.distribution import Distribution, positions
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import Mailbox, Scratch, carve, publish
from lanewise.tiles.tile.ranks import Roles, log2

Vectors = Sequence[Value]  # one for each tile of those that are reduced together; of one element, a scalar
Combine = Callable[[Vectors, Vectors], Vectors]

_CHAINS = 8  # independent partial results hide the latency of each step
_WIDEST_READ = 4  # words
_READS = 8  # of partial results from scratch by one lane, before lanes share them


_REDUX = {
    maximum: "max",
    minimum: "min",
    operator.and_: "and",
    operator.or_: "or",
    operator.xor: "xor",
    operator.add: "add",
}


@dataclass(frozen=True)
class Single:
    """The `Combine` of one tile. Its function may be one that a whole warp has an instruction for."""

    function: Callable[[Value, Value], Value]

    def __call__(self, a: Vectors, b: Vectors) -> Vectors:
        return checked([self.function(a[0], b[0])], a)


def checked(combined: Sequence[object], given: Vectors) -> Vectors:
    results = [x for x in combined if isinstance(x, Value)]
    if len(results) != len(combined) or [x._node.type for x in results] != [x._node.type for x in given]:
        raise CompileError(f"combine must return what it is given, {', '.join(map(repr, given))}; found {combined!r}")
    return results


def _part(regs: Value, picks: Sequence[int]) -> Value:
    """Those elements. One alone is a scalar."""
    if not isinstance(regs, Vector):
        return regs
    return regs[picks] if len(picks) > 1 else regs[picks[0]]


def _picked(regs: Value, picks: list[int]) -> Value:
    """Picking from a product's factors lets each product fuse with the sum that it goes into."""
    multiply = regs._node.made_by("mul")
    if regs.dtype is f32 and multiply:
        a, b = map(wrap, multiply.operands)
        return _part(a, picks) * _part(b, picks)
    return _part(regs, picks)


def fold(vectors: Vectors, kept: list[int], reduced: list[int], combine: Combine) -> Vectors:
    """For each of `kept`, combine the elements that are `reduced` places on from it."""
    results = len(kept)
    most_chains = max(_CHAINS // results, 1)
    chains = max(n for n in range(1, most_chains + 1) if len(reduced) % n == 0)

    steps: list[Vectors] = []
    for first in range(0, len(reduced), chains):
        picks = [start + offset for offset in reduced[first : first + chains] for start in kept]
        steps.append([_picked(regs, picks) for regs in vectors])
    side_by_side = functools.reduce(combine, steps)

    def chain(i: int) -> Vectors:
        return [_part(regs, range(i * results, (i + 1) * results)) for regs in side_by_side]

    return functools.reduce(combine, map(chain, range(chains)))


def _redux(value: Value, op: str) -> Value:
    """Over a whole warp. The extreme of 64 bits is that of the high words, and then of the low words that tie."""
    if isinstance(value, Vector):
        return vector(_redux(element, op) for element in value)
    if value.dtype is not u64:
        result: Value = redux_sync(value, op=op)
        return result
    high = _redux(u32(value >> 32), op)
    loser = 0 if op == "max" else u32.highest
    low = _redux(where(u32(value >> 32) == high, u32(value), loser), op)
    return u64(high) << 32 | u64(low)


def _redux_operation(value: Value, combine: Combine) -> str | None:
    if not isinstance(combine, Single) or not current().target.supports(redux_sync):
        return None
    op = next((name for function, name in _REDUX.items() if function is combine.function), None)
    dtype = value.dtype
    lowest, highest, _ = value._node.facts
    if (op, dtype) == ("add", i32) and not i32.holds(32 * max(-lowest, highest)):
        return None  # the instruction would wrap where the simulator should report an overflow
    return op if dtype in (i32, u32) or (dtype is u64 and op in ("max", "min")) else None


def _butterfly(vectors: Vectors, lane_bits: Sequence[int], group: Group, combine: Combine) -> Vectors:
    is_whole_warp = 1 << len(lane_bits) == current().target.warp_size
    if is_whole_warp and (op := _redux_operation(vectors[0], combine)):
        return [_redux(vectors[0], op)]
    for bit in lane_bits:
        partners = [shuffle_xor(regs, bit, members=group.members) for regs in vectors]
        vectors = combine(vectors, partners)
    return vectors


def as_words(dtype: DType) -> DType:
    """A type of at least 32 bits, as `st.async` needs, that holds all these numbers."""
    if dtype.bits >= 32:
        return dtype
    if dtype.is_float:
        return f32
    return i32 if dtype.kind == "int" else u32


def _across_warps(vectors: Vectors, roles: Roles, combine: Combine, scratch: Scratch) -> Vectors:
    """Scratch has a row for each set of kept elements, and in it a column for each partial result."""
    group = roles.group
    replica = roles.index("replica")
    row = roles.index("kept")
    turn = roles.index("shuffle")  # among the lanes that now hold the same partial result
    column = roles.index("scratch")
    turns = roles.extent("shuffle")
    partials = roles.extent("scratch")
    results = max(vectors[0].length, 1)

    # Where a warp's lanes have long rows of their own, those are interleaved, or they would meet in the same banks.
    rows = roles.extent("kept")
    interleaves = turns < group._lanes and results * partials > _WIDEST_READ
    shape = (results, partials, rows) if interleaves else (rows, results, partials)
    tables = carve(scratch, group, [(as_words(regs.dtype), shape) for regs in vectors], "this reduction")
    tables = [table.permute(2, 0, 1) if interleaves else table for table in tables]
    if isinstance(scratch, Mailbox):
        scratch._claim(group)
    parts: list[tuple[Tensor, Vector]] = []
    for table, regs in zip(tables, vectors, strict=True):
        parts.append((table[row, :, column], vector([regs], table.dtype)))
    nbytes = sum(table.nbytes for table in tables)
    publish(group, scratch, parts, replica == 0, turn, turns, nbytes)

    # Where there are many columns, lanes that need the same row each read a part of it.
    readers = min(turns, 1 << log2(max((2 * partials - 1) // _READS, 1)))
    reader = turn % readers
    per_reader, spare = divmod(partials, readers)
    loaded = []
    for table, regs in zip(tables, vectors, strict=True):
        own_columns = table[row, :, : partials - spare].tile(per_reader, reader)
        loaded.append(regs.dtype(own_columns.load()))
    firsts = list(range(0, results * per_reader, per_reader))
    folded = fold(loaded, firsts, list(range(per_reader)), combine)
    if spare:  # the first readers take one more each
        column = partials - spare + minimum(reader, spare - 1)
        extras = [
            _part(regs.dtype(table[row, :, column].load()), range(results))
            for table, regs in zip(tables, vectors, strict=True)
        ]
        pairs = zip(combine(folded, extras), folded, strict=True)
        folded = [where(reader < spare, more, fewer) for more, fewer in pairs]
    return _butterfly(folded, roles.lane_bits[: log2(readers)], group, combine)


def across_threads(vectors: Vectors, roles: Roles, combine: Combine, scratch: Scratch) -> Vectors:
    """Combine each register with the same one of the other threads along the reduced axes."""
    vectors = _butterfly(vectors, roles.lane_bits, roles.group, combine)
    return _across_warps(vectors, roles, combine, scratch) if roles.extent("scratch") > 1 else vectors


def reduce(
    vectors: Vectors,
    distribution: Distribution,
    group: Group,
    axes: Collection[int],
    combine: Combine,
    scratch: Scratch,
) -> tuple[Vectors, Distribution]:
    """Every thread gets the results for the elements that it held. The axes stay, with an extent of 1."""
    values = distribution.values
    is_reduced = [digit.axis in axes for digit in values]
    is_kept = [digit.axis is not None and digit.axis not in axes for digit in values]
    vectors = fold(vectors, positions(values, is_kept), positions(values, is_reduced), combine)

    vectors = across_threads(vectors, Roles(distribution.threads, axes, group), combine, scratch)

    return vectors, collapsed(distribution, axes)


def collapsed(distribution: Distribution, axes: Collection[int]) -> Distribution:
    """With an extent of 1 along those axes, whose threads now hold copies."""
    kept_values = tuple(digit for digit in distribution.values if digit.axis is not None and digit.axis not in axes)
    folded = Distribution(distribution.threads, kept_values, distribution.shape)
    new_axes = [None if axis in axes else axis for axis in range(distribution.ndim)]
    shape = [1 if axis in axes else size for axis, size in enumerate(distribution.shape)]
    return folded.relabelled(new_axes, shape)
