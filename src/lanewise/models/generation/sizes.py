"""The few sizes to which a prompt and a cache are rounded up, so that every length runs on the same kernels."""

from __future__ import annotations

from typing import NamedTuple

import torch

from lanewise.ops.common.results import round_up


class Sizes(NamedTuple):
    rows: tuple[int, ...]
    """That a prompt's GEMMs may have, rising."""
    queries: int
    """A prompt's attention has a multiple of it."""
    slots: int
    """And so has the cache."""
    graphed: int
    """The longest prompt that runs in a CUDA graph. It is rounded up by at most `queries`."""

    def pieces(self, rows: int) -> list[slice]:
        """Covers the rows. Each piece reads all the weights, so one that is over half full beats smaller ones."""
        pieces: list[slice] = []
        start = 0
        while start < rows:
            size = max((size for size in self.rows if size < 2 * (rows - start)), default=self.rows[0])
            pieces.append(slice(start, start + size))
            start += size
        return pieces

    def padded_queries(self, length: int) -> int:
        return round_up(length, self.queries)

    def capacity(self, length: int) -> int:
        """With room for a prompt's padding. A long cache grows by an eighth to a quarter at a time."""
        return round_up(length + self.queries, max(self.slots, 2 ** (length.bit_length() - 3)))


_ON_GPU = Sizes(rows=(128, 512, 2048), queries=256, slots=1024, graphed=512)
_IN_SIMULATOR = Sizes(rows=(16, 64), queries=8, slots=32, graphed=16)  # which pays for every row


def on(device: torch.device) -> Sizes:
    return _ON_GPU if device.type == "cuda" else _IN_SIMULATOR
