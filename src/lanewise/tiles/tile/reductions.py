"""Reductions: within each thread's registers, then by shuffles within a warp, then through scratch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.intrinsics.threads import shuffle_xor
from lanewise.frontend.scalars.values import Integer, Value, Vector, wrap
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.facts import alignment, is_power_of_two
from lanewise.ir.types import DType, f32, i32, u32
from lanewise.tiles.distribution import Digit, Digits, Distribution, count, cut, positions, read, with_places
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import Mailbox, Scratch, carve, publish

Vectors = Sequence[Value]  # one for each tile of those that are reduced together; of one element, a scalar
Combine = Callable[[Vectors, Vectors], Vectors]
# What a digit of a thread's rank does: it replicates, moves along an axis that is kept, or along one that is reduced.
# Those last are combined by shuffles where they are bits of the lane's index, and otherwise through scratch.
Role = Literal["replica", "kept", "shuffle", "scratch"]

_CHAINS = 8  # independent partial results hide the latency of each step
_READS = 8  # of partial results from scratch by one lane, before lanes share them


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


def _fold(vectors: Vectors, kept: list[int], reduced: list[int], combine: Combine) -> Vectors:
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


def _butterfly(vectors: Vectors, lane_bits: Sequence[int], group: Group, combine: Combine) -> Vectors:
    for bit in lane_bits:
        partners = [shuffle_xor(regs, bit, members=group.members) for regs in vectors]
        vectors = combine(vectors, partners)
    return vectors


def _as_words(dtype: DType) -> DType:
    """A type of at least 32 bits, as `st.async` needs, that holds all these numbers."""
    if dtype.bits >= 32:
        return dtype
    if dtype.is_float:
        return f32
    return i32 if dtype.kind == "int" else u32


def _log2(n: int) -> int:
    """Rounded down."""
    return n.bit_length() - 1


def _assign_roles(threads: Digits, axes: Collection[int], lanes: int) -> tuple[list[tuple[Role, Digit]], list[int]]:
    """The digits of a thread's rank with their roles, and the bits of the lane's index to shuffle over."""
    roles: list[tuple[Role, Digit]] = []
    lane_bits: list[int] = []
    for place, digit in with_places(threads):
        if digit.axis is None:
            roles.append(("replica", digit))
        elif digit.axis not in axes:
            roles.append(("kept", digit))
        else:
            starts_on_lane_bit = is_power_of_two(place) and place < lanes
            within_warp = min(alignment(digit.extent), lanes // place) if starts_on_lane_bit else 1
            low, high = cut(digit, within_warp)
            roles += [("shuffle", low), ("scratch", high)]
            lane_bits += [place << i for i in range(_log2(within_warp))]
    return roles, lane_bits


def _extent(roles: Sequence[tuple[Role, Digit]], wanted: Role) -> int:
    return count(digit for role, digit in roles if role == wanted)


def _index(roles: Sequence[tuple[Role, Digit]], values: Sequence[Value], wanted: Role) -> Integer:
    """The number that is made of those of a rank's digits that have one role."""
    index: Integer = 0
    place = 1
    for (role, digit), value in zip(roles, values, strict=True):
        if role == wanted:
            index = index + place * value
            place *= digit.extent
    return index


def _across_warps(
    vectors: Vectors,
    roles: Sequence[tuple[Role, Digit]],
    lane_bits: Sequence[int],
    group: Group,
    combine: Combine,
    scratch: Scratch,
) -> Vectors:
    """Scratch has a row for each set of kept elements, and in it a column for each partial result."""
    rank_digits = read([digit for _, digit in roles], group.rank)
    replica = _index(roles, rank_digits, "replica")
    row = _index(roles, rank_digits, "kept")
    turn = _index(roles, rank_digits, "shuffle")  # among the lanes that now hold the same partial result
    column = _index(roles, rank_digits, "scratch")
    turns = _extent(roles, "shuffle")
    partials = _extent(roles, "scratch")
    results = max(vectors[0].length, 1)

    shape = _extent(roles, "kept"), results, partials
    tables = carve(scratch, group, [(_as_words(regs.dtype), shape) for regs in vectors], "this reduction")
    if isinstance(scratch, Mailbox):
        scratch._claim(group)
    parts: list[tuple[Tensor, Vector]] = []
    for table, regs in zip(tables, vectors, strict=True):
        parts.append((table[row, :, column], vector([regs], table.dtype)))
    nbytes = sum(table.nbytes for table in tables)
    publish(group, scratch, parts, replica == 0, turn, turns, nbytes)

    # Where there are many columns, lanes that need the same row each read a part of it.
    most_readers = 1 << _log2(max(partials // _READS, 1))
    readers = math.gcd(partials, turns, most_readers)
    per_reader = partials // readers
    loaded = []
    for table, regs in zip(tables, vectors, strict=True):
        own_columns = table[row].tile(per_reader, turn % readers)
        loaded.append(regs.dtype(own_columns.load()))
    firsts = list(range(0, results * per_reader, per_reader))
    folded = _fold(loaded, firsts, list(range(per_reader)), combine)
    return _butterfly(folded, lane_bits[: _log2(readers)], group, combine)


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
    vectors = _fold(vectors, positions(values, is_kept), positions(values, is_reduced), combine)

    roles, lane_bits = _assign_roles(distribution.threads, axes, group._lanes)
    vectors = _butterfly(vectors, lane_bits, group, combine)
    if _extent(roles, "scratch") > 1:
        vectors = _across_warps(vectors, roles, lane_bits, group, combine, scratch)

    kept_values = tuple(digit for digit, kept in zip(values, is_kept, strict=True) if kept)
    folded = Distribution(distribution.threads, kept_values, distribution.shape)
    new_axes = [None if axis in axes else axis for axis in range(distribution.ndim)]
    shape = [1 if axis in axes else size for axis, size in enumerate(distribution.shape)]
    return vectors, folded.relabelled(new_axes, shape)
