"""The skeleton of a norm's backward pass. The forward pass saves only its input, and the statistics are made again.

A persistent cluster keeps the same columns from row to row, so its partial sums of the weights' gradients stay in
registers. A second kernel adds the clusters' partial sums in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.common import pdl
from lanewise.ops.common.reduce import ClusterReduce
from lanewise.ops.common.results import round_up
from lanewise.ops.common.structs import pack
from lanewise.ops.rowwise.config import BACKWARD_THREADS_PER_SM, RowConfig, backward_config
from lanewise.ops.rowwise.forward import add_each
from lanewise.ops.rowwise.rows import merged_rows, row_tile

_REDUCE_TILE = (288, 16)  # partial sums, and their columns
_REDUCE_THREADS = 128


class BackwardArgs(NamedTuple):
    grad: lw.Tensor
    x: lw.Tensor
    weight: lw.Tensor | None
    grad_total: lw.Tensor | None  # which is added to `grad_x`
    grad_x: lw.Tensor
    partials: tuple[lw.Tensor | None, ...]  # [cluster, column], for each weight whose gradient is wanted
    eps: float
    weight_offset: float | None


class Elements(NamedTuple):
    """Some of a row's, in f32. Past the row's end they are zeros."""

    x: lw.Tile
    grad: lw.Tile
    weighted_grad: lw.Tile
    is_inside: lw.Tile


Gradients = Callable[[Elements], tuple[lw.Tile, tuple[lw.Tile, ...]]]  # of x, and the terms of each weight's


class Formula(NamedTuple):
    """A norm's own part. `gradients` reduces a row, in as many `passes` of as many sums, and says what to write."""

    gradients: Callable[[GradientRow], Gradients]
    passes: tuple[int, ...]


class _Rows:
    """What a cluster keeps from turn to turn."""

    def __init__(self, args: BackwardArgs, config: RowConfig, passes: Sequence[int]) -> None:
        self.args = args
        self.config = config
        self.shape = config.layout.extents
        warps = lw.block.size // lw.warp.size
        is_clustered = lw.cluster.blocks > 1
        self.reducers = [ClusterReduce(sums) if is_clustered else lw.shared(lw.f32, sums * warps) for sums in passes]

    def reread_tiles(self) -> Iterable[int]:
        return self.config.reread_tiles(self.args.x.shape[-1])

    def load(self, tensor: lw.Tensor, group: lw.Scalar, j: lw.Scalar) -> lw.Tile:
        return lw.cluster.load(row_tile(tensor, self.shape, group, j), self.config.layout)

    def load_inputs(self, group: lw.Scalar, j: lw.Scalar = 0) -> tuple[lw.Tile, lw.Tile]:
        return self.load(self.args.x, group, j), self.load(self.args.grad, group, j)

    def load_grad_total(self, group: lw.Scalar, j: lw.Scalar = 0) -> lw.Tile | None:
        return None if self.args.grad_total is None else self.load(self.args.grad_total, group, j)

    def load_weight(self, j: lw.Scalar = 0) -> lw.Tile | None:
        weight = self.args.weight
        return None if weight is None else lw.cluster.load(weight.tile(self.shape[1], j), self.config.layout)

    def elements(self, x: lw.Tile, grad: lw.Tile, weight: lw.Tile | None, j: lw.Scalar = 0) -> Elements:
        scale = 1.0 if weight is None else lw.f32(weight)
        if self.args.weight_offset is not None:
            scale += self.args.weight_offset
        is_inside = self.config.is_inside(x, self.args.x.shape[-1], j)
        return Elements(lw.f32(x), lw.f32(grad), lw.f32(grad) * scale, is_inside)

    def reread(self, group: lw.Scalar, j: lw.Scalar) -> Elements:
        return self.elements(*self.load_inputs(group, j), self.load_weight(j), j)


class GradientRow:
    """One turn's rows, as a `Formula` sees them."""

    def __init__(self, rows: _Rows, group: lw.Scalar, turn: lw.Scalar, held: Elements) -> None:
        self._rows = rows
        self._group = group
        self._turn = turn
        self._held = held
        self._reducers = list(rows.reducers)

    @lw.device
    def means(self, terms: Callable[[Elements], tuple[lw.Tile, ...]]) -> list[lw.Tile]:
        """The next pass: each row's mean of each term, which must be 0 past the row's end."""
        reducer = self._reducers.pop(0)
        partials = terms(self._held)
        for j in self._rows.reread_tiles():
            partials = add_each(partials, terms(self._rows.reread(self._group, j)))
        if isinstance(reducer, ClusterReduce):
            sums = reducer.sums(partials, self._turn)
        else:
            sums = lw.reduce(partials, add_each, axis=1, keepdims=True, scratch=reducer)
        inverse_length = lw.divide(1.0, lw.f32(self._rows.args.x.shape[-1]), fast=True)
        return [total * inverse_length for total in sums]

    def inverse_root(self, variance: lw.Tile) -> lw.Tile:
        """`1 / sqrt(variance + eps)`, and 0 for a row past the array's end, where it may be infinite."""
        x = self._rows.args.x
        rows = self._rows.shape[0]
        scale = lw.rsqrt(variance + self._rows.args.eps)
        if rows == 1:
            return scale
        first_row = self._group // math.prod(x.shape[:-2]) * rows
        return lw.where(first_row + scale.coords(0) < x.shape[-2], scale, 0)


@lw.kernel
def norm_backward(args: BackwardArgs, *, CONFIG: lw.Const, FORMULA: lw.Const) -> None:
    """A cluster takes every so many groups of rows, and loads one ahead."""
    rows = _Rows(args, CONFIG, FORMULA.passes)
    rows_per_block, width = rows.shape
    cluster = lw.block_idx.x // lw.cluster.blocks
    clusters = lw.grid_dim.x // lw.cluster.blocks
    groups = math.prod(args.x.shape[:-2]) * lw.cdiv(args.x.shape[-2], rows_per_block)

    def store_grad_x(grad_x: lw.Tile, grad_total: lw.Tile | None, group: lw.Scalar, j: lw.Scalar) -> None:
        total = grad_x if grad_total is None else grad_x + lw.f32(grad_total)
        total.store(row_tile(args.grad_x, rows.shape, group, j))

    pdl.wait_and_launch_dependents()
    upcoming = rows.load_inputs(cluster)
    weight = rows.load_weight()
    weight_sums = (lw.cluster.full(0, lw.f32, CONFIG.layout),) * len(args.partials)
    for turn in range(lw.cdiv(groups - cluster, clusters)):
        group = cluster + turn * clusters
        grad_total = rows.load_grad_total(group)
        held = rows.elements(*upcoming, weight)
        upcoming = rows.load_inputs(group + clusters)
        gradients = FORMULA.gradients(GradientRow(rows, group, turn, held))
        grad_x, terms = gradients(held)
        store_grad_x(grad_x, grad_total, group, 0)
        weight_sums = add_each(weight_sums, terms)
        for j in rows.reread_tiles():  # these columns' partial sums stay in memory
            grad_total = rows.load_grad_total(group, j)
            grad_x, terms = gradients(rows.reread(group, j))
            store_grad_x(grad_x, grad_total, group, j)
            for partials, term in zip(args.partials, terms, strict=True):
                if partials is not None:
                    place = partials.tile((1, width), (cluster, j))
                    (term + lw.cluster.load(place, CONFIG.layout, mask=turn > 0)).store(place)

    wanted = [(x, sums) for x, sums in zip(args.partials, weight_sums, strict=True) if x is not None]
    scratch = lw.shared(lw.f32, rows_per_block * width) if rows_per_block > 1 and wanted else None
    for partials, sums in wanted:
        total = sums.sum(axis=0, keepdims=True, scratch=scratch) if rows_per_block > 1 else sums
        total.store(partials.tile((1, width), (cluster, 0)))


@lw.kernel
def reduce_weight_grad(partials: lw.Tensor, grad_weight: lw.Tensor) -> None:
    layout = blocked(_REDUCE_TILE, lw.block.size, vector=4)
    pdl.wait_and_launch_dependents()
    sums = lw.block.full(0, lw.f32, layout)
    for i in range(lw.cdiv(partials.shape[0], _REDUCE_TILE[0])):
        sums += lw.block.load(partials.tile(_REDUCE_TILE, (i, lw.block_idx.x)), layout)
    total = sums.sum(axis=0, scratch=lw.shared(lw.f32, lw.block.size))
    total.store(grad_weight.tile(_REDUCE_TILE[1], lw.block_idx.x))


def _resident_clusters(config: RowConfig, target: lw.Target) -> int:
    """A cluster stays within one of the chip's groups of SMs, so wide ones leave a few SMs over in each."""
    sms = target.sm_count if config.blocks_per_row <= 2 else target.sm_count * 7 // 8
    return max(sms * (BACKWARD_THREADS_PER_SM // config.threads) // config.blocks_per_row, 1)


def launch(
    formula: Formula,
    grad: lw.Array,
    x: lw.Array,
    weight: lw.Array | None,
    eps: float,
    results: Sequence[lw.Array | None],
    *,
    grad_total: lw.Array | None = None,
    weight_offset: float = 0.0,
) -> None:
    """`results` are the gradient of `x`, and then that of each of the formula's weights, or None."""
    target = lw.target_of(x)
    n = x.shape[-1]
    x, grad, [grad_x, grad_total] = merged_rows(x, grad, results[0], grad_total)
    config = backward_config(max(n, 1), x.dtype, target)
    clusters = min(_resident_clusters(config, target), config.row_groups(x.shape)) if x.size else 0
    weight_grads = results[1:]
    partials = tuple(wanted and lw.empty((clusters, round_up(n, 16)), lw.f32, like=x)[:, :n] for wanted in weight_grads)
    if clusters:
        arrays = {"grad": grad, "x": x, "weight": weight, "grad_total": grad_total, "grad_x": grad_x}
        args = pack(BackwardArgs, **arrays, partials=partials, eps=eps, weight_offset=weight_offset or None)
        grid = clusters * config.blocks_per_row
        launch = pdl.launch(norm_backward, target, grid, config.threads, config.blocks_per_row)
        launch(args, CONFIG=config, FORMULA=formula)
    for sums, weight_grad in zip(partials, weight_grads, strict=True):
        if weight_grad is not None:
            pdl.launch(reduce_weight_grad, target, lw.cdiv(n, _REDUCE_TILE[1]), _REDUCE_THREADS)(sums, weight_grad)
