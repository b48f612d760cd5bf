"""The skeleton of a kernel that reduces each row and then writes it.

Each element is read once, stays in a register while its row is reduced, and is written once. Only what the registers
cannot hold is read again. A cluster takes one group of rows, or if it is persistent, one row after another.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl
from lanewise.ops.common.reduce import ClusterReduce, warp_any
from lanewise.ops.common.structs import pack
from lanewise.ops.rowwise.config import RowConfig, forward_config
from lanewise.ops.rowwise.prefetch import prefetch_rows
from lanewise.ops.rowwise.rows import merged_rows, row_tile

Values = TypeVar("Values", lw.Vector, lw.Tile)
Term = Callable[[lw.Tile], lw.Tile]

_FEWEST_TURNS = 6
_MOST_WAVES = 4


class RowArgs(NamedTuple):
    x: lw.Tensor
    y: lw.Tensor
    weights: tuple[lw.Tensor | None, ...]  # each has an element for each column
    residual: lw.Tensor | None  # the row is then `x + residual`,
    total: lw.Tensor | None  # which is also written here


def add_each(a: Sequence[Values], b: Sequence[Values]) -> tuple[Values, ...]:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def _mailbox(sums: int) -> lw.Mailbox:
    return lw.Mailbox(lw.f32, sums * lw.cluster.size // lw.warp.size)


def pinned(tile: lw.Tile) -> lw.Tile:
    """The same values. Without this, NVRTC would keep them also as the f32 of an earlier use."""
    return tile if lw.target_of().is_amd else tile.map(nv.pin)


class _Weights:
    """A cluster's columns of the weights, which wait where `config.weights_in` says."""

    def __init__(self, weights: Sequence[lw.Tensor | None], config: RowConfig) -> None:
        self._weights = weights
        self._config = config
        self._loaded = self.load(0) if config.weights_in == "registers" else []
        self._stages = [x if x is None else self._stage(x) for x in weights] if config.weights_in == "shared" else []

    def load(self, j: lw.Scalar) -> list[lw.Tile | None]:
        layout = self._config.layout
        return [x if x is None else lw.cluster.load(x.tile(layout.extents[1], j), layout) for x in self._weights]

    def _stage(self, weight: lw.Tensor) -> lw.Tensor:
        config = self._config
        stage = lw.shared(weight.dtype, (config.vectors_per_thread, lw.block.size, config.vector))[:, lw.block.rank]
        own = weight[None].tile((1, config.layout.extents[1]), (0, 0)).partition(config.layout, lw.cluster.rank)
        lw.copy(own.T, stage, using=nv.cp_async)
        nv.cp_async_commit_group()
        return stage

    def of_held_columns(self) -> list[lw.Tile | None]:
        if self._config.weights_in == "global":
            return self.load(0)
        if self._config.weights_in == "registers":
            return [x if x is None else pinned(x) for x in self._loaded]
        nv.cp_async_wait_group(0)
        return [x if x is None else lw.Tile(x.load(), self._config.layout, lw.cluster) for x in self._stages]


class Row:
    """This cluster's group of rows. Terms and formulas see it in f32. `means` will be given so many `terms`.

    `operands` have the shape of `x`, and formulas take them in place of the weights.
    """

    def __init__(self, args: RowArgs, config: RowConfig, terms: int, operands: Sequence[lw.Tensor | None] = ()) -> None:
        known = config.with_facts
        self._operands = tuple(map(known, operands))
        weights = tuple(map(known, args.weights))
        self._args = RowArgs(known(args.x), known(args.y), weights, known(args.residual), known(args.total))
        self._config = config
        self._group = lw.block_idx.x // lw.cluster.blocks
        self._scratch = ClusterReduce(terms) if config.is_persistent else _mailbox(terms)
        pdl.wait_and_launch_dependents()
        self._held = self._load(0)
        self._weights = _Weights(weights, config)  # behind the row's loads

    def _of_group(self, group: lw.Value, held: lw.Tile | None = None) -> Row:
        row = copy.copy(self)
        row._group = group
        row._held = row._load(0) if held is None else held
        return row

    @lw.device
    def take_turns(self, work: Callable[[Row], None]) -> None:
        """Do `work` on this row, and in a persistent cluster on each of its later ones. Those load a turn ahead."""
        if not self._config.is_persistent:
            work(self)
            return
        upcoming = self._held
        for index in range(self._group, self._config.row_groups(self._args.x.shape), lw.cluster.count):
            group = cast(lw.Value, index)
            row = self._of_group(group, upcoming)
            upcoming = self._of_group(group + lw.cluster.count)._held
            if lw.block.size > 256:  # it has the SM to itself, so no other block's loads fill the gaps between its own
                prefetch_rows(self._args.x, self._config.layout.extents, group + 2 * lw.cluster.count)
            work(row)

    def tile(self, tensor: lw.Tensor, j: lw.Scalar) -> lw.Tensor:
        """The `j`-th along these rows, of a tensor with the leading axes of `x`."""
        return row_tile(tensor, self._config.layout.extents, self._group, j)

    def _load(self, j: lw.Scalar) -> lw.Tile:
        values = lw.cluster.load(self.tile(self._args.x, j), self._config.layout)
        if self._args.residual is not None:
            values += lw.cluster.load(self.tile(self._args.residual, j), self._config.layout)
        return values

    def means(self, *terms: Term) -> list[lw.Value]:
        """The first pass: each row's mean of each `term(x)`, which must be 0 for the zeros past the row's end."""
        return self._reduce(self._held, lambda x, j: [term(x) for term in terms], self._scratch)

    def any(self, flag: lw.Value) -> lw.Value | bool:
        """True if this row's flag is, and the same in all the threads that can only take a later pass together."""
        config = self._config
        if config.rows_per_block == 1:
            return flag
        can_vote = config.threads_per_row <= lw.warp.size and not lw.target_of().is_amd
        return warp_any(lw.vector([flag])) if can_vote else True

    def means_again(self, *terms: Term, padding: lw.Value) -> list[lw.Value]:
        """A later pass. Past the row's end `x` is `padding`, for which each term must be 0."""

        def padded_terms(x: lw.Tile, j: lw.Scalar) -> list[lw.Tile]:
            padded = lw.where(self._config.is_inside(x, self._args.x.shape[-1], j), x, padding)
            return [term(padded) for term in terms]

        scratch = self._scratch if self._config.is_persistent else _mailbox(len(terms))
        return self._reduce(pinned(self._held), padded_terms, scratch)

    def _sums(self, partials: tuple[lw.Tile, ...], scratch: lw.Mailbox | ClusterReduce) -> Sequence[lw.Value]:
        if isinstance(scratch, ClusterReduce):
            return list(scratch.sums(partials))
        if rows_per_warp := lw.warp.size // self._config.threads_per_row:  # so that warps need not keep together
            layout = self._config._replace(rows_per_block=rows_per_warp).layout
            of_warp = tuple(lw.Tile(x.regs, layout, lw.warp) for x in partials)
            sums = lw.reduce(of_warp, add_each, axis=1, keepdims=True)
        else:
            sums = lw.reduce(partials, add_each, axis=1, keepdims=True, scratch=scratch)
        return [x.regs[0] for x in sums]

    @lw.device
    def _reduce(
        self, held: lw.Tile, terms: Callable[[lw.Tile, lw.Scalar], list[lw.Tile]], scratch: lw.Mailbox | ClusterReduce
    ) -> list[lw.Value]:
        length = self._args.x.shape[-1]
        partials = tuple(terms(lw.f32(held), 0))
        for j in self._config.reread_tiles(length):
            partials = add_each(partials, terms(lw.f32(self._load(j)), j))
        inverse_length = lw.divide(1.0, lw.f32(length), fast=True)
        return [total * inverse_length for total in self._sums(partials, scratch)]

    def _evaluate(
        self, formula: Callable[..., lw.Tile], j: lw.Scalar, weights: Sequence[lw.Tile | None], values: lw.Tile
    ) -> lw.Tile:
        if self._args.total is not None:
            values.store(self.tile(self._args.total, j))
        if self._operands:
            return self._by_vectors(formula, j, values)
        return formula(lw.f32(values), *(x if x is None else lw.f32(x) for x in weights))

    def _by_vectors(self, formula: Callable[..., lw.Tile], j: lw.Scalar, values: lw.Tile) -> lw.Tile:
        """So that the operands need not all be in registers at once."""
        shape = self._config._replace(vectors_per_thread=1).layout.extents
        operands = [x if x is None else self.tile(x, j) for x in self._operands]
        parts = []
        for i in range(self._config.vectors_per_thread):
            own = values.tile(shape, (0, i))
            loaded = (x if x is None else lw.f32(lw.cluster.load(x.tile(shape, (0, i)), own)) for x in operands)
            parts.append(formula(lw.f32(own), *loaded).regs)
        return lw.Tile(lw.vector(parts), values, lw.cluster)

    def of_held(self, formula: Callable[..., lw.Tile]) -> lw.Tile:
        """`formula(x, *weights)` of the tile in registers. An array that is None stays None."""
        return self._evaluate(formula, 0, self._weights.of_held_columns(), pinned(self._held))

    def of_reread(self, formula: Callable[..., lw.Tile], j: lw.Scalar) -> lw.Tile:
        """The same of a later tile."""
        return self._evaluate(formula, j, self._weights.load(j), self._load(j))

    @lw.device
    def store(self, formula: Callable[..., lw.Tile]) -> None:
        """Write the formula of the whole row."""
        self.of_held(formula).store(self.tile(self._args.y, 0))
        for j in self._config.reread_tiles(self._args.x.shape[-1]):
            self.of_reread(formula, j).store(self.tile(self._args.y, j))


def launch(
    kernel: lw.Kernel,
    x: lw.Array,
    y: lw.Array,
    weights: tuple[lw.Array | None, ...],
    settings: Mapping[str, object],
    *,
    residual: lw.Array | None = None,
    total: lw.Array | None = None,
) -> None:
    """Run `kernel(args: RowArgs, CONFIG: RowConfig, **settings)`."""
    if not x.size:
        return
    target = lw.target_of(x)
    config = forward_config(x.shape[-1], x.dtype, target, [weight for weight in weights if weight is not None])
    launch_with(config, kernel, x, y, weights, settings, residual=residual, total=total)


def launch_with(
    config: RowConfig,
    kernel: lw.Kernel,
    x: lw.Array,
    y: lw.Array,
    weights: tuple[lw.Array | None, ...],
    settings: Mapping[str, object],
    *,
    residual: lw.Array | None = None,
    total: lw.Array | None = None,
    **arrays: lw.Array | None,
) -> None:
    """The same with any config. The kernel also gets `arrays`, whose leading axes are merged like those of `x`."""
    x, y, [residual, total, *merged] = merged_rows(x, y, residual, total, *arrays.values())
    args = pack(RowArgs, x=x, y=y, weights=weights, residual=residual, total=total)
    config = config.for_arrays(x, y, *weights, residual, total, *merged)
    keywords = {"CONFIG": config, **dict(zip(arrays, merged, strict=True)), **settings}
    blocks = config.blocks_per_row

    def configured(clusters: int) -> lw.Launch:
        return pdl.launch(kernel, lw.target_of(x), clusters * blocks, config.threads, blocks)

    clusters = config.row_groups(x.shape)
    if config.is_persistent and clusters > 1:
        clusters = _persistent_clusters(
            clusters, configured(1).resident_blocks(args, target=None, **keywords) // blocks
        )
    if clusters:
        configured(clusters)(args, **keywords)


def _persistent_clusters(rows: int, resident: int) -> int:
    """A few waves of them, so that the SMs that get on faster take more rows. Each has enough to repay its weights."""
    resident = max(resident, 1)
    waves = min(max(rows // (_FEWEST_TURNS * resident), 1), _MOST_WAVES)
    turns = lw.cdiv(rows, waves * resident)
    return lw.cdiv(rows, turns)
