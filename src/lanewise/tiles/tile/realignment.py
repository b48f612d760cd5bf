"""Wide accesses for a tile whose rows start at odd addresses or have odd lengths.

A thread's *run* is 16 adjacent bytes of a row, and a *chunk* is 16 aligned bytes of memory. Here the runs of lanes
a to d each start 6 bytes into a chunk:

    runs      ......aaaaaaaaaa aaaaaabbbbbbbbbb bbbbbbcccccccccc ccccccdddddddddd dddddd..........
    stored by       a, narrow  a                b                c                d, narrow

A lane loads both chunks that its run touches, one of which its neighbour has just brought into L1, and shifts the run
out of them. It stores the chunk that begins in its run, whose rest it gets from the next lane.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from lanewise.frontend.intrinsics.functions import maximum, minimum, vector, where
from lanewise.frontend.intrinsics.threads import shuffle_down, sync_warp
from lanewise.frontend.scalars.values import Scalar, Value, Vector, coerce, known, lift, wrap
from lanewise.frontend.tensors import runs
from lanewise.frontend.tensors.runs import Edge, Elements
from lanewise.frontend.tensors.tensor import Tensor, converted, strided
from lanewise.frontend.trace import builder, current
from lanewise.ir.nodes import Node
from lanewise.ir.types import bool_, i32, u32, u64
from lanewise.isa.loads import ld_around
from lanewise.isa.nvidia.packed import prmt
from lanewise.tiles.distribution import Digit, Distribution
from lanewise.tiles.groups import Group

_CHUNK = 16
_WORDS = 4  # in a chunk
_WARP = 32
_FEWEST_LANES = 8  # along a row; the ends of a shorter stretch would outweigh its middle


class Run(NamedTuple):
    view: Tensor  # with no edge
    room: Value  # elements before the edge, from its first on; at most those of two runs
    skew: Value  # bytes from the start of a chunk to its own
    base: Value  # that chunk's address

    @property
    def inside(self) -> Value:
        """How many of its elements are before the edge."""
        return minimum(self.room, len(self.view))


def _lanes_along_row(distribution: Distribution) -> int:
    return math.gcd(distribution.threads[0].extent, _WARP)


def _holds_runs(distribution: Distribution, length: int) -> bool:
    """Whether each thread holds runs of so many elements, and those of adjacent lanes follow one another."""
    if not distribution.threads or not distribution.values or current().function.threads % _WARP:
        return False
    _, axis, step = distribution.threads[0]
    is_adjacent = distribution.values[0] == Digit(length, axis, 1) and step == length
    return is_adjacent and _lanes_along_row(distribution) >= _FEWEST_LANES


def _room(edges: list[Edge], first: int, length: int) -> Value:
    most = 2 * length
    room = i32(most)
    for edge in edges:
        before_edge = edge.room - edge.offsets[first]
        if edge.offsets[first + 1] == edge.offsets[first]:  # it lies between rows
            room = where(before_edge > 0, room, 0)
        else:
            room = i32(minimum(maximum(before_edge, 0), room))
    return room


def plan(own: Tensor, distribution: Distribution) -> list[Run] | None:
    """The runs of a thread's share, in the order of its registers. None if plain accesses are wide, or must do."""
    itemsize = own.dtype.itemsize
    length = _CHUNK // itemsize
    if own.dtype is bool_ or itemsize > 4 or not _holds_runs(distribution, length):
        return None
    elements = Elements(own)
    firsts = range(0, elements.count, length)
    if not all(elements.follows(i, i - 1) for i in range(elements.count) if i % length):
        return None
    edges = [Edge(limit) for limit in own._limits]
    if any(edge.offsets[1] - edge.offsets[0] not in (0, 1) for edge in edges):
        return None
    starts = [own._moved(elements.terms(first), (), ()) for first in firsts]
    halves = [range(first, first + length // 2) for first in range(0, elements.count, length // 2)]
    if min(start._start.facts.align for start in starts) >= _CHUNK // 2 and not runs.ragged(edges, halves):
        return None

    def run(first: int, start: Tensor) -> Run:
        """Runs that are whole chunks apart share their skew, and their base but for a constant."""
        *moving, (constant, _) = elements.terms(first)
        chunks, rest = divmod(constant, length)
        address = own._moved([*moving, (rest, 1)], (), ()).address
        skew = i32(0) if address._node.facts.align >= _CHUNK else i32(address % _CHUNK)
        base = address - u64(skew) + u64(chunks * _CHUNK % 2**64)
        return Run(strided(start._pointer, own.dtype, (length,), (1,)), _room(edges, first, length), skew, base)

    return [run(first, start) for first, start in zip(firsts, starts, strict=True)]


def _shifted(pairs: Sequence[Vector], skews: Sequence[Value]) -> list[Vector]:
    """From each eight words, the four that start so many bytes in. Those with one skew share a branch."""
    shifted: dict[int, Vector] = {}
    for skew in {skew._node: skew for skew in skews}.values():
        chosen = [i for i, own in enumerate(skews) if own._node is skew._node]
        words = cast(Vector, wrap(_from_word([pairs[i] for i in chosen], skew, range(_WORDS))))
        shifted |= {i: words[k * _WORDS : (k + 1) * _WORDS] for k, i in enumerate(chosen)}
    return [shifted[i] for i in range(len(pairs))]


def _from_word(pairs: Sequence[Vector], skew: Value, firsts: range) -> Node:
    """`skew` is in one of the words `firsts`. A branch, which is uniform along a row, costs less than selecting."""
    if len(firsts) > 1:
        lower, upper = firsts[: len(firsts) // 2], firsts[len(firsts) // 2 :]
        arms = (functools.partial(_from_word, pairs, skew, half) for half in (lower, upper))
        return cast(Node, builder().either(lift(skew < 4 * upper[0])._node, *arms))
    low, high = (vector(words[first : first + _WORDS] for words in pairs) for first in (firsts[0], firsts[0] + 1))
    if skew._node.facts.align >= 4:
        return low._node
    return cast(Node, prmt(low, high, vector([0x3210 + 0x1111 * u32(skew & 3)] * len(low)))._node)


def _chunks_around(run: Run) -> Vector:
    size = run.inside * run.view.dtype.itemsize
    has_high = known(run.skew) != 0 and run.skew + size > _CHUNK
    return vector(ld_around(run.view, size, run.base, size > 0, has_high))


def _filled(values: Vector, count: Value, fill: Scalar) -> Vector:
    def at_edge() -> Vector:
        fills = wrap(coerce(converted(fill, values.dtype), values.dtype, len(values)))
        return cast(Vector, where(vector(range(len(values)), i32) < count, values, fills))

    is_whole = lift(count == len(values))._node
    filled: Vector = wrap(builder().either(is_whole, lambda: values._node, lambda: at_edge()._node))
    return filled


def _part(regs: Vector, i: int, length: int) -> Vector:
    return regs[i * length : (i + 1) * length]


def load(own_runs: list[Run], fill: Scalar) -> Vector:
    chunks = [_chunks_around(run) for run in own_runs]  # all in flight before any is used
    parts = []
    for i, (run, words) in enumerate(zip(own_runs, _shifted(chunks, [run.skew for run in own_runs]), strict=True)):
        own_fill = _part(fill, i, len(run.view)) if isinstance(fill, Vector) else fill
        parts.append(_filled(words.view(run.view.dtype), run.inside, own_fill))
    return vector(parts)


def _store_aligned(run: Run, values: Vector) -> None:
    def by_element() -> None:
        run.view.store(values, mask=vector(range(len(values)), i32) < run.room)

    run.view.store(values, mask=run.room >= len(values))
    builder().either(lift((run.room > 0) & (run.room < len(values)))._node, by_element, lambda: None)


def _store_skewed(run: Run, values: Vector, chunk: Vector, lane: Value, lanes: int) -> None:
    """`chunk` is the one that begins in this run. The caller is one of so many lanes along the row."""
    length = len(values)
    never = 2 * length + 1
    head_bytes = -run.skew % _CHUNK
    stores_chunk = run.room >= where(head_bytes == 0, length, where(lane < lanes - 1, 2 * length, never))
    pointer = builder().offset(run.view._start, head_bytes._node)
    builder().emit("store", [pointer, chunk._node, stores_chunk._node], align=_CHUNK)

    # A bit for each element that is in no such chunk.
    head = (u32(1) << head_bytes // values.dtype.itemsize) - 1
    is_head_stored = run.room >= where(lane > 0, length, never)
    stored = where(is_head_stored, head, 0) | where(stores_chunk, ~head, 0)
    left = (u32(1) << run.room) - 1 & ~stored
    run.view.store(values, mask=left & vector([1 << i for i in range(length)], u32) != 0)


def store(own_runs: list[Run], regs: Vector, distribution: Distribution, group: Group, writes: Value | bool) -> None:
    """A lane may write some of its neighbour's elements. The syncs order that as if each had written its own."""
    own_runs = [run._replace(room=where(writes, run.room, 0)) for run in own_runs]
    parts = [run.view.dtype(_part(regs, i, len(run.view))) for i, run in enumerate(own_runs)]
    if all(known(run.skew) == 0 for run in own_runs):
        for run, values in zip(own_runs, parts, strict=True):
            _store_aligned(run, values)
        return
    lanes = _lanes_along_row(distribution)
    sync_warp(group.members)
    own_words = [values.view(u32) for values in parts]
    pairs = [vector([own, shuffle_down(own, 1, width=lanes, members=group.members)]) for own in own_words]
    chunks = _shifted(pairs, [-run.skew % _CHUNK for run in own_runs])
    for run, values, chunk in zip(own_runs, parts, chunks, strict=True):
        _store_skewed(run, values, chunk, group.rank % lanes, lanes)
    sync_warp(group.members)
