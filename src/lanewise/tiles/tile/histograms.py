"""`Tile.histogram`, by atomics in shared memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lanewise.frontend.intrinsics.atomics import atomic_add
from lanewise.frontend.intrinsics.functions import where
from lanewise.frontend.scalars.values import Operand
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import static_shape
from lanewise.ir.source import CompileError
from lanewise.ir.types import UNSIGNED, i32
from lanewise.isa.nvidia.cluster import mapa
from lanewise.layout import blocked
from lanewise.tiles.scratch import as_array, carve

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile


def histogram(tile: Tile, bins: int, mask: Operand, scratch: Tensor | None) -> Tile:
    if not tile.dtype.is_integer:
        raise CompileError(
            f"a histogram counts integers; found {tile!r}", "work out each bin, and convert it with lw.i32"
        )
    group = tile.group
    (counts,) = carve(as_array(scratch), group, [(i32, static_shape((bins,)))], "this histogram")
    scope = "cta"
    if group.blocks > 1:
        counts = mapa(counts, 0)
        scope = "cluster"
    group.sync()
    group.full(0, i32, bins).store(counts)
    group.sync()
    unsigned = UNSIGNED[max(tile.dtype.bits, 32)](tile)  # so that one comparison also rules out the negative
    atomic_add(counts, i32(tile), 1, scope=scope, mask=where(mask, unsigned < bins, False))
    group.sync()
    totals = group.load(counts, blocked(bins, group.size))  # adjacent lanes, adjacent bins: atomics on them coalesce
    if group.blocks > 1:
        group.sync()  # the first block must outlive the others' reads
    return totals
