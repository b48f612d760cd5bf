"""Grouping and joining arrays of integers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lanewise.ir.nodes import Array

_CHUNK = 1 << 20


def run_starts(*keys: Array) -> Array:
    """Whether each position differs from the one before it in any of the arrays."""
    starts = np.empty(len(keys[0]), bool)
    starts[:1] = True
    np.not_equal(keys[0][1:], keys[0][:-1], out=starts[1:])
    for key in keys[1:]:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def distinct(keys: Array) -> tuple[Array, Array]:
    """Where each different key first stands, in ascending order of the keys, and each position's number among those.

    It is quick where neighbours are mostly equal, as lanes are.
    """
    starts = run_starts(keys)
    firsts = starts.nonzero()[0]
    runs = starts.cumsum() - 1
    heads = keys[firsts]
    if len(heads) == 1 or (heads[1:] > heads[:-1]).all():
        return firsts, runs
    _, chosen, numbers = np.unique(heads, return_index=True, return_inverse=True)
    return firsts[chosen], numbers[runs]


def ends(keys: Array) -> Array:
    """The first and the last position of each different key."""
    return np.union1d(distinct(keys)[0], len(keys) - 1 - distinct(keys[::-1])[0])


def expand_ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """For ranges of integers: which range each member is from, and the member."""
    which = np.arange(len(starts)).repeat(counts)
    return which, np.arange(len(which)) + (starts - counts.cumsum() + counts)[which]


def matches(left: Array, right: Array) -> Iterator[tuple[Array, Array]]:
    """Every pair of positions that hold equal keys, in pieces of bounded size."""
    order = np.argsort(right, kind="stable")
    ordered = right[order]
    starts = ordered.searchsorted(left)
    counts = ordered.searchsorted(left, "right") - starts
    step = len(left) if counts.sum() <= _CHUNK else max(_CHUNK // int(counts.max()), 1)
    for first in range(0, len(left), max(step, 1)):
        which, members = expand_ranges(starts[first : first + step], counts[first : first + step])
        if len(which):
            yield which + first, order[members]
