"""The GEMV of up to 16 rows.

A block normalises the rows of x into shared memory. Then it takes tiles of a few rows of the weight, each in blocks of
K that its warps divide. It asks for its weights before anything else, so that the memory stays busy while one kernel
ends and the next waits for its input.
"""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl, rotation
from lanewise.ops.common.reduce import total
from lanewise.ops.gemv.accumulators import new_accumulator
from lanewise.ops.gemv.config import MMA_ROWS, QUAD, GemvConfig
from lanewise.ops.gemv.loaders import InPipeline, k_blocks, loader
from lanewise.ops.gemv.operands import GemvArgs
from lanewise.ops.gemv.sources import Activations, Weights
from lanewise.ops.gemv.staging import StagedRows
from lanewise.ops.rowwise.rows import row_tile


class Output:
    """One element of a tile's result. Making it loads what its epilogue will need."""

    def __init__(self, args: GemvArgs, tile: lw.Scalar, index: lw.Value, config: GemvConfig) -> None:
        self.epilogue = args.epilogue
        self.config = config
        self.row, self.column = divmod(index, config.block_n)
        self.exists = self.row < config.block_m
        part, tile = args.locate(tile, config.block_n)

        def own_element(tensor: lw.Tensor) -> lw.Tensor:
            return row_tile(tensor, (config.block_m, config.block_n), lw.block_idx.x, tile).at(self.row, self.column)

        def of_own_column(vector: lw.Tensor | None) -> lw.Value | None:
            return None if vector is None else vector.tile(config.block_n, tile).at(self.column).load(mask=self.exists)

        self.y = own_element(part.y)
        self.residual = None if part.residual is None else own_element(part.residual).load(mask=self.exists)
        self.biases = [of_own_column(matrix.bias) for matrix in part.projections]
        self.scales = [of_own_column(matrix.scales) for matrix in part.projections]

    def _head(self, partials: lw.Tensor, projection: int) -> lw.Value:
        acc = total(partials[:, self.row, projection * self.config.block_n + self.column].load())
        scale = self.scales[projection]
        scale = None if scale is None else scale * rotation.GAIN
        return self.epilogue.head(self.y.dtype, acc, self.biases[projection], scale)

    @lw.device
    def store(self, partials: lw.Tensor) -> None:
        if self.exists:
            heads = [self._head(partials, i) for i in lw.unroll(self.config.projections)]
            self.y.store(self.epilogue.tail(self.y.dtype, *heads, residual=self.residual))


def produce_weights(weights: InPipeline, args: GemvArgs, config: GemvConfig) -> None:
    if config.prefetch_bytes:  # L2 is never stale, so this needs no promise
        weights.prefetch(config.prefetch_bytes)
    if not config.loads_early:
        pdl.wait()
    weights.produce(args.own_tiles(config.block_n), config.in_flight, "evict_first")


def norm_gemv(args: GemvArgs, *, CONFIG: lw.Const) -> None:
    """The grid's x counts groups of rows of `x`, and its y shares out the weight's tiles."""
    consumers = lw.warps(0, CONFIG.warps) if CONFIG.stages else lw.block
    weights = loader(Weights(args, CONFIG), consumers, CONFIG.stages)
    unstaged = loader(Activations(args, CONFIG), consumers, CONFIG.x_stages)
    if CONFIG.stages:
        lw.block.sync()
    pdl.launch_dependents()
    warp = lw.shuffle(lw.warp_idx, 0)
    if isinstance(weights, InPipeline) and warp >= CONFIG.warps:
        if nv.elect_sync():
            if isinstance(unstaged, InPipeline) and warp > CONFIG.warps:
                pdl.wait()
                unstaged.produce(args.own_tiles(CONFIG.block_n))
            else:
                produce_weights(weights, args, CONFIG)
        return

    if not CONFIG.loads_early:
        pdl.wait()
    rows = StagedRows(args, consumers, CONFIG) if CONFIG.staged_k else unstaged
    weights.start()
    if CONFIG.loads_early:
        pdl.wait()
    rows.start()

    partials = lw.shared(lw.f32, CONFIG.partials_shape)
    for tile in args.own_tiles(CONFIG.block_n):
        firsts = lw.unroll(0, CONFIG.block_m * CONFIG.block_n, consumers.size)
        outputs = [Output(args, tile, first + consumers.rank, CONFIG) for first in firsts]
        acc = new_accumulator(CONFIG, args.x.dtype)
        for k_block in range(k_blocks(weights.source)):
            acc.add(*rows.take(k_block), *weights.take(k_block))
            rows.release(tile, k_block)
            weights.release(tile, k_block)
        consumers.sync()  # the last tile's partial sums have been read
        acc.store(partials[consumers.rank // (MMA_ROWS * QUAD)])
        consumers.sync()
        for output in outputs:
            output.store(partials)


# By the blocks that an SM must hold. With no such bound, the assembler saves registers by loading one row at a time.
KERNELS = {blocks: lw.kernel(min_blocks=blocks)(norm_gemv) for blocks in (1, 2)}
