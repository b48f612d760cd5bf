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
from lanewise.ops.common.reduce import ClusterReduce, total
from lanewise.ops.common.results import round_up
from lanewise.ops.common.structs import pack
from lanewise.ops.rowwise.config import BACKWARD_THREADS_PER_SM, RowConfig, backward_config
from lanewise.ops.rowwise.forward import add_each
from lanewise.ops.rowwise.prefetch import prefetch_rows
from lanewise.ops.rowwise.rows import merged_rows, row_tile

_TALL_TILE = (288, 16)  # partial sums, and their columns
_WIDE_TILE = (32, 64)  # for the few partial sums that long or few rows leave
_REDUCE_THREADS = 128

# A thread's elements. Those that are loaded one by one stay apart, since packing them would wait for the loads.
Loaded = tuple[lw.Vector, ...]


class BackwardArgs(NamedTuple):
    grad: lw.Tensor
    x: lw.Tensor
    weight: lw.Tensor | None
    grad_total: lw.Tensor | None  # which is added to `grad_x`
    grad_x: lw.Tensor
    partials: tuple[lw.Tensor | None, ...]  # [cluster, padded column], for each weight whose gradient is wanted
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

    def place(self, tensor: lw.Tensor, group: lw.Scalar, j: lw.Scalar) -> lw.Tensor:
        return row_tile(self.config.with_facts(tensor), self.shape, group, j)

    def load(self, tensor: lw.Tensor, group: lw.Scalar, j: lw.Scalar) -> Loaded:
        place = self.place(tensor, group, j)
        if self.config.vector > 1:
            return (lw.cluster.load(place, self.config.layout).regs,)
        own = place.partition(self.config.layout, lw.cluster.rank)
        return tuple(own[:, i].load() for i in range(self.config.vectors_per_thread))

    def widened(self, loaded: Loaded) -> lw.Tile:
        return lw.Tile(lw.vector(map(lw.f32, loaded)), self.config.layout, lw.cluster)

    def load_inputs(self, group: lw.Scalar, j: lw.Scalar = 0) -> tuple[Loaded, Loaded]:
        return self.load(self.args.x, group, j), self.load(self.args.grad, group, j)

    def prefetch_inputs(self, group: lw.Scalar) -> None:
        for tensor in (self.args.x, self.args.grad):
            prefetch_rows(tensor, self.shape, group)

    def load_grad_total(self, group: lw.Scalar, j: lw.Scalar = 0) -> Loaded | None:
        return None if self.args.grad_total is None else self.load(self.args.grad_total, group, j)

    def load_weight(self, j: lw.Scalar = 0) -> lw.Tile | None:
        weight = self.config.with_facts(self.args.weight)
        return None if weight is None else lw.cluster.load(weight.tile(self.shape[1], j), self.config.layout)

    def elements(self, x: Loaded, grad: Loaded, weight: lw.Tile | None, j: lw.Scalar = 0) -> Elements:
        scale = 1.0 if weight is None else lw.f32(weight)
        if self.args.weight_offset is not None:
            scale += self.args.weight_offset
        values, grads = self.widened(x), self.widened(grad)
        return Elements(values, grads, grads * scale, self.config.is_inside(values, self.args.x.shape[-1], j))

    def reread(self, group: lw.Scalar, j: lw.Scalar) -> Elements:
        return self.elements(*self.load_inputs(group, j), self.load_weight(j), j)


class GradientRow:
    """One turn's rows, as a `Formula` sees them."""

    def __init__(self, rows: _Rows, group: lw.Scalar, held: Elements) -> None:
        self._rows = rows
        self._group = group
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
            sums = reducer.sums(partials)
        else:
            sums = lw.reduce(partials, add_each, axis=1, keepdims=True, scratch=reducer)
        inverse_length = lw.divide(1.0, lw.f32(self._rows.args.x.shape[-1]), fast=True)
        return [x * inverse_length for x in sums]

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

    def store_grad_x(grad_x: lw.Tile, grad_total: Loaded | None, group: lw.Scalar, j: lw.Scalar) -> None:
        whole = grad_x if grad_total is None else grad_x + rows.widened(grad_total)
        whole.store(rows.place(args.grad_x, group, j))

    is_starved = CONFIG.vector == 1 and rows_per_block == 1 and not CONFIG.rereads  # few bytes fill its registers
    prefetched_turns = 3 if is_starved else 2
    for turn in lw.unroll(prefetched_turns):  # the memory is idle while the previous kernel ends
        rows.prefetch_inputs(cluster + turn * clusters)
    pdl.wait_and_launch_dependents()
    upcoming = rows.load_inputs(cluster)
    weight = rows.load_weight()
    weight_sums = (lw.cluster.full(0, lw.f32, CONFIG.layout),) * len(args.partials)
    for group in range(cluster, groups, clusters):
        grad_total = rows.load_grad_total(group)
        held = rows.elements(*upcoming, weight)
        upcoming = rows.load_inputs(group + clusters)
        if is_starved:  # otherwise this would only disturb the loads
            rows.prefetch_inputs(group + prefetched_turns * clusters)
        gradients = FORMULA.gradients(GradientRow(rows, group, held))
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
                    (term + lw.cluster.load(place, CONFIG.layout, mask=group > cluster)).store(place)

    _store_partials(args.partials, weight_sums, CONFIG)


@lw.device
def _store_partials(partials: Sequence[lw.Tensor | None], sums: Sequence[lw.Tile], config: RowConfig) -> None:
    """Add up the block's rows in shared memory. From there adjacent threads can also fill whole sectors."""
    wanted = [(place, tile) for place, tile in zip(partials, sums, strict=True) if place is not None]
    if not wanted:
        return
    layout = config._replace(blocks_per_row=1).layout
    rows, width = layout.extents
    stretch = config.threads_per_row * config.vector  # adjacent columns that are this block's
    scratch = lw.shared(lw.f32, (rows, width))
    for i, (place, tile) in enumerate(wanted):
        if i:
            lw.block.sync()
        lw.Tile(tile.regs, layout, lw.block).store(scratch)
        lw.block.sync()
        for first in lw.unroll(0, width // 4, lw.block.size):
            if (quad := first + lw.block.rank) < width // 4:
                column_sums = total(row.tile(4, quad).load() for row in scratch)
                index, within = divmod(quad, stretch // 4)
                stretches = index * lw.cluster.blocks + lw.cluster_rank
                place[lw.cluster.index].tile(4, stretches * (stretch // 4) + within).store(column_sums)


@lw.kernel
def reduce_weight_grads(pairs: tuple[tuple[lw.Tensor, lw.Tensor], ...], *, TILE: lw.Const) -> None:
    """Each row of the grid takes one pair, of partial sums and their gradient."""
    layout = blocked(TILE, lw.block.size, vector=4)
    scratch = lw.shared(lw.f32, lw.warp.count * TILE[1])
    pdl.launch_dependents()  # already, since this kernel is too short to hide the next one's start
    pdl.wait()
    for j, (partials, grad_weight) in enumerate(pairs):
        if lw.block_idx.y == j:
            sums = lw.block.full(0, lw.f32, layout)
            for i in range(lw.cdiv(partials.shape[0], TILE[0])):
                sums += lw.block.load(partials.tile(TILE, (i, lw.block_idx.x)), layout)
            sums.sum(axis=0, scratch=scratch).store(grad_weight.tile(TILE[1], lw.block_idx.x))


def _resident_clusters(config: RowConfig, target: lw.Target) -> int:
    """A cluster stays within one of the chip's groups of SMs, so wide ones leave a few SMs over in each."""
    sms = target.sm_count if config.blocks_per_row <= 2 else target.sm_count * 7 // 8
    blocks_per_sm = 1 if config.rows_per_block > 1 else BACKWARD_THREADS_PER_SM // config.threads
    return max(sms * blocks_per_sm // config.blocks_per_row, 1)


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
    weight_grads = results[1:]
    x, grad, [grad_x, grad_total] = merged_rows(x, grad, results[0], grad_total)
    config = backward_config(max(n, 1), x.dtype, target, len(weight_grads), adds=grad_total is not None)
    config = config.for_arrays(x, grad, weight, grad_x, grad_total)
    clusters = min(_resident_clusters(config, target), config.row_groups(x.shape)) if x.size else 0
    partials = tuple(wanted and lw.empty((clusters, round_up(n, 16)), lw.f32, like=x) for wanted in weight_grads)
    if clusters:
        arrays = {"grad": grad, "x": x, "weight": weight, "grad_total": grad_total, "grad_x": grad_x}
        args = pack(BackwardArgs, **arrays, partials=partials, eps=eps, weight_offset=weight_offset or None)
        grid = clusters * config.blocks_per_row
        launch = pdl.launch(norm_backward, target, grid, config.threads, config.blocks_per_row)
        launch(args, CONFIG=config, FORMULA=formula)
    if pairs := tuple((sums[:, :n], result) for sums, result in zip(partials, weight_grads, strict=True) if sums):
        tile = _WIDE_TILE if clusters <= _WIDE_TILE[0] else _TALL_TILE
        pdl.launch(reduce_weight_grads, target, (lw.cdiv(n, tile[1]), len(pairs)), _REDUCE_THREADS)(pairs, TILE=tile)
