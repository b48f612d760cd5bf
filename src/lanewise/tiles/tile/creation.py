"""New tiles: from memory, from one number, and from two others."""

from __future__ import annotations

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Operand, Scalar, Vector, as_dtype, coerce, is_numeric
from lanewise.frontend.tensors.views import Shape, View, static_shape
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType
from lanewise.layout import Layout
from lanewise.tiles.distribution import count
from lanewise.tiles.groups import Group
from lanewise.tiles.tile import reshaping, transfers
from lanewise.tiles.tile.core import Tile, as_mask, as_operand, distribution_for


def load(group: Group, view: View, layout: Layout | Tile | None, mask: Operand, fill: Operand) -> Tile:
    if not isinstance(view, View):
        raise CompileError(f"a tile is loaded from a tensor; found {view!r}")
    if layout is None:
        distribution = transfers.coalesced(view, group.size)
    else:
        distribution = distribution_for(layout, group, view.ndim)
    distribution = transfers.fitted(distribution, view)
    flags = as_mask(mask, distribution, group)
    fills = as_operand(fill, distribution, group)
    regs = transfers.load(view, distribution, group, flags, fills)
    return Tile(regs, distribution, group)


def full(group: Group, value: Scalar, dtype: DType, layout: Layout | Tile | Shape) -> Tile:
    if not is_numeric(value):
        raise CompileError(f"full takes a number, a type such as lw.f32, and a shape or a layout; found {value!r}")
    dtype = as_dtype(dtype)
    if isinstance(layout, Layout | Tile):
        distribution = distribution_for(layout, group, 1)
    else:
        distribution = transfers.for_shape(static_shape(layout), dtype, group.size)
    regs = Vector(coerce(dtype(value), dtype, count(distribution.values)))
    return Tile(regs, distribution, group)


def join(a: Tile, b: Tile) -> Tile:
    """Two tiles of one shape, along a new last axis."""
    if not (isinstance(a, Tile) and isinstance(b, Tile) and a.shape == b.shape):
        raise CompileError(f"join takes two tiles of one shape; found {a!r} and {b!r}")
    n = len(a.regs)
    both = vector([a.regs, b._arranged(a._distribution, a.group)])
    interleaved = [start + i for i in range(n) for start in (0, n)]
    return Tile(both[interleaved], reshaping.joined(a._distribution), a.group)
