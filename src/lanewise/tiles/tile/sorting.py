"""`sort`, `argsort` and `topk`: a tile's values become records, go through the network, and become tiles again."""

from __future__ import annotations

from lanewise.frontend.intrinsics.functions import vector, where
from lanewise.frontend.scalars.values import Vector, plain
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.tiles.distribution import Distribution, coords, inside
from lanewise.tiles.scratch import as_array
from lanewise.tiles.tile.combining import require_flag
from lanewise.tiles.tile.conversion import convert_layout
from lanewise.tiles.tile.core import Tile
from lanewise.tiles.tile.keys import Packing, Records
from lanewise.tiles.tile.networks import Network


def _first(tile: Tile, k: int, axis: int, packing: Packing, scratch: Tensor | None) -> tuple[Records, Distribution]:
    distribution = tile._distribution
    rank = tile.group.rank
    tile.group._require_active()
    is_element = inside(distribution, rank, [axis])
    packed = packing.pack(tile.regs, coords(distribution, rank, axis))
    records = [vector([where(is_element, words, words.dtype.highest)]) for words in packed]
    return Network(records, distribution, axis, tile.group, as_array(scratch)).sort(k)


def _as_tile(like: Tile, regs: Vector, distribution: Distribution) -> Tile:
    """With zeros in the overhang, as a load leaves it. The padding's extreme values would overflow in arithmetic."""
    is_element = inside(distribution, like.group.rank)
    return like._with(where(is_element, regs, regs.dtype(0)), distribution)


def sort(tile: Tile, axis: int, descending: bool, scratch: Tensor | None) -> Tile:
    require_flag("descending", descending)
    axis = modes.axis_number(axis, tile.ndim)
    packing = Packing(tile.dtype, None, descending)
    records, distribution = _first(tile, tile.shape[axis], axis, packing, scratch)
    return convert_layout(_as_tile(tile, packing.values(records), distribution), tile, scratch=scratch)


def argsort(tile: Tile, axis: int, descending: bool, scratch: Tensor | None) -> Tile:
    require_flag("descending", descending)
    axis = modes.axis_number(axis, tile.ndim)
    packing = Packing(tile.dtype, tile.shape[axis], descending, keeps_values=False)
    records, distribution = _first(tile, tile.shape[axis], axis, packing, scratch)
    return convert_layout(_as_tile(tile, packing.indices(records), distribution), tile, scratch=scratch)


def topk(tile: Tile, k: int, axis: int, largest: bool, scratch: Tensor | None) -> tuple[Tile, Tile]:
    require_flag("largest", largest)
    axis = modes.axis_number(axis, tile.ndim)
    k = plain(k)
    if not isinstance(k, int):
        raise CompileError(f"k must be a compile-time integer; found {k!r}", "annotate it as lw.Const")
    if not 1 <= k <= tile.shape[axis]:
        raise CompileError(f"k must be from 1 to the {tile.shape[axis]} elements along axis {axis}; found {k}")
    packing = Packing(tile.dtype, tile.shape[axis], descending=largest)
    records, distribution = _first(tile, k, axis, packing, scratch)
    return _as_tile(tile, packing.values(records), distribution), _as_tile(tile, packing.indices(records), distribution)
