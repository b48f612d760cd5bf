"""Packed sequences as one long sequence, under a mask that gives each query a range of keys, and each key of queries.

So the kernels need not know where a sequence starts. Their tiles may hold several, and none is padded.
"""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.ops.attention.checks import LONGEST
from lanewise.ops.common import pdl
from lanewise.ops.common.structs import pack

_THREADS = 128


class Side(NamedTuple):
    """The queries, or the keys."""

    offsets: lw.Unaligned  # of each sequence, and of the end of the last
    tokens: int
    before: int  # a token sees so many of the other side's before its own place there, counted from the end
    after: int
    ranges: lw.Unaligned | None  # [2, token], if they are wanted: the first that it sees, and their end

    @lw.device
    def sequence_of(self, token: lw.Value) -> lw.Value:
        """The last that starts at or before it, or else the first."""
        low = lw.i32(0)
        high = lw.i32(len(self.offsets)) - 1
        while high - low > 1:
            middle = (low + high) // 2
            if self.offsets[middle] <= token:
                low = middle
            else:
                high = middle
        return low


@lw.device
def _write_range(own: Side, other: Side, used: lw.Tensor | None, token: lw.Value, is_key: bool) -> None:
    """Both sides must agree on which blocks meet, also where ranges are empty: the backward kernel counts on that."""
    if own.ranges is not None and token < own.tokens:
        sequence = own.sequence_of(token)
        own_start, own_end = lw.i32(own.offsets[sequence : sequence + 2].load())
        start, end = lw.i32(other.offsets[sequence : sequence + 2].load())
        if used is not None:
            end = start + lw.i32(used[sequence])
        place = lw.i64(token) - own_end + end
        seen = lw.i32(lw.clamp(lw.vector([place - own.before, place + own.after + 1]), start, end))
        if token < own_start:
            seen = lw.vector([0 if is_key else start] * 2, lw.i32)
        if token >= own_end:
            seen = lw.vector([other.tokens if is_key else end] * 2, lw.i32)
        own.ranges[0, token] = lw.where(seen[0] < other.tokens, seen[0], LONGEST)  # past the last, partial block too
        own.ranges[1, token] = seen[1]


@lw.kernel
def find_ranges(queries: Side, keys: Side, used_keys: lw.Unaligned | None) -> None:
    """A thread checks a sequence, and takes a query and a key."""
    i = lw.i32(lw.grid.rank)
    pdl.wait_and_launch_dependents()
    if i < len(queries.offsets) - 1:
        for name, side in (("cu_seq_q", queries), ("cu_seq_k", keys)):
            start, end = side.offsets[i : i + 2].load()
            assert 0 <= start <= end <= side.tokens, (
                f"{name} must rise from 0 to at most {side.tokens}; found {start}, {end}"
            )
        if used_keys is not None:
            assert 0 <= used_keys[i] <= end - start, f"seqused_k[{i}] must be from 0 to {end - start}"
    _write_range(queries, keys, used_keys, i, is_key=False)
    _write_range(keys, queries, None, i, is_key=True)


def ranges_of(
    offsets: tuple[lw.Array, lw.Array],
    tokens: tuple[int, int],
    window: tuple[int, int],
    used_keys: lw.Array | None = None,
    wants_keys: bool = False,
) -> tuple[lw.Array, lw.Array | None]:
    """Of the queries, and of the keys. Each pair is in that order, but `window`, which is (left, right)."""
    left, right = (LONGEST if side < 0 else min(side, LONGEST) for side in window)
    of_queries = lw.empty((2, tokens[0]), lw.i32, like=offsets[0])
    of_keys = lw.empty((2, tokens[1]), lw.i32, like=offsets[0]) if wants_keys else None
    queries = pack(Side, offsets=offsets[0], tokens=tokens[0], before=left, after=right, ranges=of_queries)
    keys = pack(Side, offsets=offsets[1], tokens=tokens[1], before=right, after=left, ranges=of_keys)
    threads = max(tokens[0], tokens[1] * wants_keys, offsets[0].size)
    pdl.launch(find_ranges, lw.target_of(of_queries), lw.cdiv(threads, _THREADS), _THREADS)(queries, keys, used_keys)
    return of_queries, of_keys
