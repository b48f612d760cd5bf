"""The accesses that a piece of memory has had, as far as a later one could conflict with them.

Memory is divided into granules, which split when an access covers only a part of one. A granule keeps its last plain
write. Reads and atomics since then may be many and concurrent, so they go into logs, which cost almost nothing until
something that conflicts with them comes. A plain write ends the history of its granules: whatever is ordered after it
is ordered after all that it was checked against.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.sim.checker.columns import GRID
from lanewise.sim.checker.epochs import Epochs
from lanewise.sim.checker.keys import expand_ranges, run_starts

WIDEST = 128  # bytes in a granule
_PAGE_BITS = 12
_PAGED_FROM = 1 << 26

# The most entries that a log scans, and keeps, before they are sorted into one.
_MOST_SCANNED = 96
_MOST_KEPT = 512

_EMPTY = np.zeros(0, np.int64)


@dataclass(slots=True)
class _Entry:
    granules: Array
    epochs: Array
    low: int  # the bytes that it lies within, in any block's copy of the buffer
    high: int


class Log:
    """The latest accesses as they came, and the older ones sorted by granule, with only each actor's newest."""

    def __init__(self, size: int, epochs: Epochs) -> None:
        self._epochs = epochs
        self._marks = np.zeros(size, np.uint8)  # 1 where a granule has entries
        self._recent: dict[Hashable, _Entry] = {}
        self._older = _Entry(_EMPTY, _EMPTY, 0, 0)
        self._keys = itertools.count()
        self._length = 0  # of the recent entries together
        self.narrowest = GRID  # reach of any access that it has had

    def add(self, granules: Array, epochs: Array, low: int, high: int, reach: int) -> None:
        self.narrowest = min(self.narrowest, reach)
        self._marks[granules] = 1
        identity = self._epochs.identity
        key = int(epochs[0]) & identity, int(granules[0]), int(granules[-1]), len(granules)
        if old := self._recent.get(key):  # a loop mostly repeats its accesses exactly
            if np.array_equal(old.granules, granules) and not ((old.epochs ^ epochs) & identity).any():
                old.epochs = epochs
                return
            self._recent[next(self._keys)] = old
        self._recent[key] = _Entry(granules, epochs, low, high)
        self._length += len(granules)
        if len(self._recent) > _MOST_KEPT or self._length > len(self._older.epochs) + 8 * len(self._marks) + (1 << 21):
            self._sort()

    def _sort(self) -> None:
        entries = [self._older, *self._recent.values()]
        granules = np.concatenate([e.granules for e in entries])
        epochs = np.concatenate([e.epochs for e in entries])
        granules = granules[epochs != 0]
        epochs = epochs[epochs != 0]
        identities = epochs & self._epochs.identity
        order = np.lexsort((-epochs, identities, granules))
        order = order[run_starts(granules[order], identities[order])]
        self._older = _Entry(granules[order], epochs[order], 0, 0)
        self._recent = {}
        self._length = 0

    def find(self, granules: Array, low: int, high: int, remove: bool = False) -> tuple[Array, Array]:
        """The granule and the epoch of each access to any of these."""
        wanted = granules[self._marks[granules] != 0]
        if not len(wanted):
            return _EMPTY, _EMPTY
        near = [(key, entry) for key, entry in self._recent.items() if entry.low < high and low < entry.high]
        if len(near) > _MOST_SCANNED:
            self._sort()
            near = []
        self._marks[wanted] = 2
        places = [_EMPTY]
        epochs = [_EMPTY]
        for key, entry in near:
            hit = self._marks[entry.granules] == 2
            if count := int(np.count_nonzero(hit)):
                is_whole = count == len(hit)
                places.append(entry.granules if is_whole else entry.granules[hit])
                epochs.append(entry.epochs if is_whole else entry.epochs[hit])
                if remove:
                    self._length -= count
                    if is_whole:
                        del self._recent[key]
                    else:
                        entry.granules = entry.granules[~hit]
                        entry.epochs = entry.epochs[~hit]
        self._marks[wanted] = not remove
        if len((older := self._older).granules):
            wanted = wanted if remove else np.unique(wanted)
            starts = older.granules.searchsorted(wanted)
            found = expand_ranges(starts, older.granules.searchsorted(wanted, "right") - starts)[1]
            found = found[older.epochs[found] != 0]
            places.append(older.granules[found])
            epochs.append(older.epochs[found])
            if remove:
                older.epochs[found] = 0
        return np.concatenate(places), np.concatenate(epochs)

    def split(self, parts: int) -> None:
        self._marks = self._marks.repeat(parts)
        self._length *= parts
        for entry in (self._older, *self._recent.values()):
            entry.granules = (entry.granules[:, None] * parts + np.arange(parts)).reshape(-1)
            entry.epochs = entry.epochs.repeat(parts)
        order = np.argsort(self._older.granules, kind="stable")
        self._older.granules = self._older.granules[order]
        self._older.epochs = self._older.epochs[order]

    def grow(self, size: int) -> None:
        self._marks = _grown(self._marks, size)


def _grown(array: Array, size: int) -> Array:
    result = np.zeros(size, array.dtype)
    result[: len(array)] = array
    return result


class Shadow:
    """Of `copies` arrays of `nbytes`: one in global memory, or one for each resident block."""

    def __init__(self, nbytes: int, copies: int, epochs: Epochs) -> None:
        self._stride = -(-nbytes // WIDEST) * WIDEST
        self._copies = copies
        self._pages = None
        self._pages_used = 0
        if copies == 1 and nbytes > _PAGED_FROM:  # so that a huge array costs only where it is touched
            self._pages = np.zeros((nbytes >> _PAGE_BITS) + 1, np.int64)
            self._stride = 0
        self._shift = WIDEST.bit_length() - 1
        size = self._stride * copies >> self._shift
        self.writer = np.zeros(size, np.int64)
        self.reads = Log(size, epochs)
        self.updates = Log(size, epochs)
        self._claims = _EMPTY

    def granules(self, offsets: Array, owners: Array | None, nbytes: int) -> tuple[Array, int]:
        """Those that runs of `nbytes` cover, and how many each has."""
        bits = int(np.bitwise_or.reduce(offsets)) | nbytes
        if (finer := self._shift - ((bits & -bits).bit_length() - 1)) > 0:
            self._shift -= finer
            self.writer = (
                self.writer.repeat(1 << finer) if self.writer.any() else np.zeros(len(self.writer) << finer, int)
            )
            self.reads.split(1 << finer)
            self.updates.split(1 << finer)
        if owners is not None:
            offsets = offsets + owners * self._stride
        granules = offsets >> self._shift
        count = nbytes >> self._shift
        if count > 1:
            granules = (granules[:, None] + np.arange(count)).reshape(-1)
        return granules if self._pages is None else self._paged(self._pages, granules), count

    def _paged(self, pages: Array, granules: Array) -> Array:
        bits = _PAGE_BITS - self._shift
        wanted = granules >> bits
        if not (found := pages[wanted]).all():
            new = np.unique(wanted[found == 0])
            pages[new] = self._pages_used + 1 + np.arange(len(new))
            self._pages_used += len(new)
            found = pages[wanted]
            if (size := self._pages_used + 1 << bits) > len(self.writer):
                self.writer = _grown(self.writer, 2 * size)
                self.reads.grow(2 * size)
                self.updates.grow(2 * size)
        placed: Array = found << bits | granules & (1 << bits) - 1
        return placed

    def claim(self, granules: Array) -> Array:
        """A table of a position at which each of the granules stands. It lasts until the next claim."""
        if len(self._claims) != len(self.writer):
            self._claims = np.empty(len(self.writer), np.int32)
        self._claims[granules] = np.arange(len(granules), dtype=np.int32)
        return self._claims

    def forget(self, owners: Array) -> None:
        """New blocks take these places."""
        each = self._stride >> self._shift
        self.writer.reshape(self._copies, each)[owners] = 0
        granules = (owners[:, None] * each + np.arange(each)).reshape(-1)
        for log in (self.reads, self.updates):
            log.find(granules, 0, self._stride, remove=True)
