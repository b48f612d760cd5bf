"""Which keys a head's queries see, and the order in which they go through the tiles."""

from __future__ import annotations

from typing import Any, NamedTuple

import lanewise as lw
from lanewise.ops.attention import softmax
from lanewise.ops.attention.launches import split
from lanewise.ops.attention.operands import RUN, RUNS, TILE

FEW_KEYS = 2048  # fewer take a second sweep, for the faint ones
PLAIN, MIXED = range(2)  # tiles that a key mask leaves as they are, and those of which it hides or changes a part
MEMBERS, BEFORE = range(2)  # the tiles of a kind in order, and how many of them come before each tile


class Sweep(NamedTuple):
    """The tiles that any of some queries sees. Those that need no mask come first."""

    length: Any
    steps: Any  # in one sweep or in two
    plain: Any  # how many come from the first of the lists, if there are any
    lists: Any

    def tile_at(self, step: Any) -> Any:
        place = lw.where(step < self.length, step, step - self.length)
        if self.lists is None:
            return place
        is_plain = place < self.plain
        return self.lists[lw.where(is_plain, PLAIN, MIXED), MEMBERS, lw.where(is_plain, place, place - self.plain)]


class Sight(NamedTuple):
    """Which keys the queries of one head see."""

    unmasked: Any  # this many come first and need no mask, but for what the lists say
    keys: Any
    lists: Any
    mask: Any
    is_causal: bool
    is_dense: bool  # whether every tile needs the mask

    @classmethod
    def of(cls, head: Any, keys: Any, counts: Any, lists: Any, mask: Any, is_causal: bool) -> Sight:
        def own(x: Any) -> Any:
            return None if x is None else x[split(head, x.shape[1])]

        is_dense = mask is not None and lists is None and counts is None
        unmasked, keys = (0 if is_dense else keys, keys) if counts is None else own(counts)[:2]
        return cls(unmasked, keys, own(lists), own(mask), is_causal, is_dense)

    def whole(self, first: Any) -> Any:
        """How many steps need no mask for the queries from `first` on."""
        tiles = (lw.minimum(self.unmasked, first + 1) if self.is_causal else self.unmasked) // TILE
        return tiles if self.lists is None else self.lists[PLAIN, BEFORE, tiles]

    def reach(self, end: Any) -> Any:
        """The queries before `end` see nothing from this tile on."""
        return lw.cdiv(lw.minimum(self.keys, end) if self.is_causal else self.keys, TILE)

    def sweep(self, end: Any) -> Sweep:
        """For the queries before `end`."""
        length, plain = self.reach(end), None
        if self.lists is not None:
            plain = self.lists[PLAIN, BEFORE, length]
            length = plain + self.lists[MIXED, BEFORE, length]
        return Sweep(length, lw.where(self.keys < FEW_KEYS, 2 * length, length), plain, self.lists)

    def window(self, rows: int, index: Any, j: Any) -> Any:
        """Of the mask if there is one, for window `index` of the queries and tile `j` of the keys."""
        return None if self.mask is None else self.mask.tile((rows, TILE), (index, j)).reshape(rows, RUNS, RUN)

    def fit(self, window: Any, index: Any, j: Any, shift: Any, is_whole: Any, is_second: Any, pieces: int = 1) -> Any:
        """What takes the place of `softmax.fit` for any tile. The mask's `window` may be loaded already."""

        @lw.device
        def fit(scores: lw.Tile, gain: Any) -> Any:
            if not self.is_dense and is_whole:
                return softmax.fit(scores, gain, softmax.EXACT, shift)
            query = gain.coords(0) + lw.i32(index) * scores.shape[0]
            room = (lw.minimum(self.keys, query + 1) if self.is_causal else self.keys) - j * TILE
            return softmax.fit_masked(scores, gain, shift, room, window, is_second, 1 if window is None else pieces)

        return fit
