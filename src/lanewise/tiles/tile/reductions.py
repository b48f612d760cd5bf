"""Reductions: within each thread's registers, then by shuffles within a warp, then through scratch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.intrinsics.threads import shuffle_xor
from lanewise.frontend.scalars.values import wrap
from lanewise.ir.facts import alignment, is_power_of_two
from lanewise.ir.types import DType, f32, i32, u32
from lanewise.tiles.distribution import Digit, Distribution, count, cut, positions, read, with_places
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import Mailbox, carve, publish

Vectors = Sequence[Any]  # one for each tile of those that are reduced together; of one element, a scalar
Combine = Callable[[Vectors, Vectors], Vectors]
_CHAINS = 8  # independent partial results hide the latency of each step
_READS = 8  # of partial results from scratch by one lane, before lanes share them


def _part(regs: Any, picks: Sequence[int]) -> Any:
    return regs[picks if len(picks) > 1 else picks[0]] if regs.length else regs


def _picked(regs: Any, picks: list[int]) -> Any:
    """Picking from a product's factors lets each product fuse with the sum that it goes into."""
    if regs.dtype is f32 and (op := regs._node.made_by("mul")):
        a, b = map(wrap, op.operands)
        return _part(a, picks) * _part(b, picks)
    return _part(regs, picks)


def _fold(vectors: Vectors, kept: list[int], reduced: list[int], combine: Combine) -> Vectors:
    """For each of `kept`, combine the elements that are `reduced` places on from it."""
    ways = max(n for n in range(1, _CHAINS + 1) if len(reduced) % n == 0 and (n == 1 or n * len(kept) <= _CHAINS))
    chunks = [[k + r for r in reduced[i : i + ways] for k in kept] for i in range(0, len(reduced), ways)]
    pieces: list[Vectors] = [[_picked(regs, chunk) for regs in vectors] for chunk in chunks]
    wide = functools.reduce(combine, pieces)
    n = len(kept)
    return functools.reduce(combine, ([_part(regs, range(i * n, i * n + n)) for regs in wide] for i in range(ways)))


def _butterfly(vectors: Vectors, lane_bits: Sequence[int], group: Group, combine: Combine) -> Vectors:
    for bit in lane_bits:
        vectors = combine(vectors, [shuffle_xor(regs, bit, members=group.members) for regs in vectors])
    return vectors


def _as_words(dtype: DType) -> DType:
    """A type of at least 32 bits, as `st.async` needs, that holds all these numbers."""
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else i32 if dtype.kind == "int" else u32


def _number(pairs: Sequence[tuple[Digit, Any]]) -> Any:
    """The number that has these digits."""
    places = with_places([digit for digit, _ in pairs])
    return sum(place * value for (place, _), (_, value) in zip(places, pairs, strict=True))


def reduce(
    vectors: Vectors, spread: Distribution, group: Group, axes: Collection[int], combine: Combine, scratch: Any
) -> tuple[Vectors, Distribution]:
    """Every thread gets the results for the elements that it held. The axes stay, with an extent of 1."""
    keeps = [digit.axis is not None and digit.axis not in axes for digit in spread.values]
    folded = positions(spread.values, [digit.axis in axes for digit in spread.values])
    vectors = _fold(vectors, positions(spread.values, keeps), folded, combine)
    shape = [1 if axis in axes else n for axis, n in enumerate(spread.shape)]
    left = Distribution(
        spread.threads, tuple(d for d, kept in zip(spread.values, keeps, strict=True) if kept), spread.shape
    )
    result = left.relabelled([None if axis in axes else axis for axis in range(spread.ndim)], shape)

    # Split each reduced digit into the part that is bits of the lane's index, and the rest.
    lanes = group._lanes
    lane_bits = []
    roles: list[tuple[str, Digit]] = []
    for place, digit in with_places(spread.threads):
        if digit.axis not in axes:
            roles.append(("repeats" if digit.axis is None else "kept", digit))
            continue
        aligned = is_power_of_two(place) and place < lanes
        near, far = cut(digit, min(alignment(digit.extent), lanes // place) if aligned else 1)
        lane_bits += [place << i for i in range(near.extent.bit_length() - 1)]
        roles += [("near", near), ("far", far)]
    vectors = _butterfly(vectors, lane_bits, group, combine)
    partials = count(digit for role, digit in roles if role == "far")
    if partials == 1:
        return vectors, result

    # Scratch has a row for each set of kept elements, and in it a column for each partial result.
    values = read([digit for _, digit in roles], group.rank)
    by_role = {
        name: [(digit, value) for (role, digit), value in zip(roles, values, strict=True) if role == name]
        for name in ("repeats", "kept", "near", "far")
    }
    repeat, row, turn, column = (_number(pairs) for pairs in by_role.values())
    rows = count(digit for digit, _ in by_role["kept"])
    n = count(left.values)
    tables = carve(scratch, group, [(_as_words(v.dtype), (rows, n, partials)) for v in vectors], "this reduction")
    if isinstance(scratch, Mailbox):
        scratch._claim(group)
    parts = [(table[row, :, column], vector([own], table.dtype)) for table, own in zip(tables, vectors, strict=True)]
    publish(group, scratch, parts, repeat == 0, turn, 1 << len(lane_bits), sum(table.nbytes for table in tables))

    # Where there are many columns, lanes that need the same row each read a part of it.
    sharers = math.gcd(partials, 1 << len(lane_bits), 1 << max(partials // _READS, 1).bit_length() - 1)
    each = partials // sharers
    found = [v.dtype(t[row].tile(each, turn % sharers).load()) for t, v in zip(tables, vectors, strict=True)]
    found = list(_fold(found, list(range(0, n * each, each)), list(range(each)), combine))
    return _butterfly(found, lane_bits[: sharers.bit_length() - 1], group, combine), result
