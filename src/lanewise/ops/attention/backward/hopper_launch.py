"""Launches the Hopper backward kernel, and the small ones that some problems need around it."""

from __future__ import annotations

import math
from typing import cast

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.attention.backward import hopper, hopper_config, prepare
from lanewise.ops.attention.backward.arguments import BackwardArgs
from lanewise.ops.attention.backward.hopper_config import PIECE, BackwardConfig, Workload
from lanewise.ops.attention.backward.hopper_steps import visitors
from lanewise.ops.attention.backward.hopper_sums import Sums
from lanewise.ops.attention.masks import MASK_BLOCK
from lanewise.ops.attention.schedule import Schedule
from lanewise.ops.common import copies, pdl
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.structs import on_host, pack

_THREADS = 256  # of the small kernels
_PACKED_QUERIES = 1536  # a guess at a sequence's; one too high costs far more than one too low
_ADDED_TILE = (32, 64)


@lw.kernel
def clear_unvisited(args: BackwardArgs, *, CONFIG: lw.Const) -> None:
    """dQ of the blocks of queries that see no key."""
    rest, query_block = divmod(lw.block_idx.x, lw.cdiv(args.grad_q.shape[2], CONFIG.block_m))
    batch, head = divmod(rest, args.grad_q.shape[1])
    shape = CONFIG.block_m, CONFIG.qk_dim
    pdl.wait_and_launch_dependents()
    if visitors(args, CONFIG, batch, head, lw.i32(query_block)) == 0:
        own = cast(lw.Tensor, args.grad_q)[batch, head].tile(shape, (query_block, 0))
        lw.block.full(0, own.dtype, shape).store(own)


@lw.kernel
def add_splits(parts: lw.Tensor, gradient: lw.Tensor) -> None:
    """`parts` is [batch, head, split, key, channel]."""
    rest, j = divmod(lw.block_idx.x, lw.cdiv(gradient.shape[3], _ADDED_TILE[1]))
    rest, i = divmod(rest, lw.cdiv(gradient.shape[2], _ADDED_TILE[0]))
    own = divmod(rest, gradient.shape[1])
    total = lw.block.full(0, lw.f32, blocked(_ADDED_TILE, lw.block.size, vector=8))
    pdl.wait_and_launch_dependents()
    for split in range(parts.shape[2]):
        total += lw.block.load(parts[own][split].tile(_ADDED_TILE, (i, j)), total)
    total.store(gradient[own].tile(_ADDED_TILE, (i, j)))


def _new_parts(gradient: lw.Array, splits: int) -> lw.Array:
    batch, heads, keys, channels = gradient.shape
    return copies.padded_empty((batch, heads * splits, keys, channels), lw.f32, like=gradient)


def _add_splits(parts: lw.Array, gradient: lw.Array, target: lw.Target) -> None:
    batch, heads, keys, channels = gradient.shape
    grid = batch * heads * lw.cdiv(keys, _ADDED_TILE[0]) * lw.cdiv(channels, _ADDED_TILE[1])
    pdl.launch(add_splits, target, grid, _THREADS)(parts.reshape(batch, heads, -1, keys, channels), gradient)


def _may_leave_queries(args: BackwardArgs) -> bool:
    mask = args.query_mask
    if mask.lists is not None or mask.ranges is not None:
        return True
    return (mask.highest or 0) < 0 or (mask.lowest is not None and mask.queries + mask.lowest > mask.keys)


def _key_blocks(args: BackwardArgs, config: BackwardConfig) -> int:
    """Lists count every part of their blocks as a visitor."""
    unit = config.block_n if args.key_mask.lists is None else MASK_BLOCK
    return lw.cdiv(args.query_mask.keys, unit) * (unit // config.block_n)


def _workload(args: BackwardArgs, config: BackwardConfig) -> Workload:
    """As far as the band shows it. Where arrays on the device decide, it is taken to be like a causal mask's."""
    mask = args.query_mask
    key_blocks = _key_blocks(args, config)

    def steps(key_block: int) -> int:
        first_key = key_block * config.block_n
        first = 0 if mask.highest is None else max(first_key - mask.highest, 0)
        end = mask.queries if mask.lowest is None else min(first_key + config.block_n - mask.lowest, mask.queries)
        return max((lw.cdiv(end, config.block_m) - first // config.block_m) * args.group.value, 1)

    samples = [steps(key_block) for key_block in (0, key_blocks // 2, key_blocks - 1)]
    longest, mean = max(samples), sum(samples) / len(samples)
    if mask.ranges is not None:
        longest = min(longest, lw.cdiv(_PACKED_QUERIES, config.block_m) * args.group.value)
    if mask.ranges is not None or (mask.lists is not None and mask.lists.entries.strides[2]):
        mean = min(mean, longest / 2)
    return Workload(math.prod(args.k.shape[:2]) * key_blocks, longest, mean)


def _lists_vary_in_group(args: BackwardArgs) -> bool:
    lists = args.key_mask.lists
    return args.group.value > 1 and lists is not None and lists.entries.strides[1] != 0


def _with_maps(args: BackwardArgs, config: BackwardConfig) -> BackwardArgs:
    def mapped(x: lw.Tensor | lw.TensorMap, rows: int, channels: int) -> lw.TensorMap:
        return lw.TensorMap(on_host(x), (1, 1, rows, channels), swizzle=128)

    return args._replace(
        q=mapped(args.q, config.block_m, config.qk_dim),
        k=mapped(args.k, config.block_n, config.qk_dim),
        v=mapped(args.v, config.block_n, config.v_dim),
        grad_out=mapped(args.grad_out, config.block_m, config.v_dim),
    )


def _schedule(batch: int, split_heads: int, key_blocks: int, band: int, counter: lw.Array) -> Schedule:
    """The forward kernel's order for causal queries, whose last block stands here for the first block of keys."""
    return pack(
        Schedule,
        heads=batch * split_heads,
        heads_per_batch=Divisor.of(split_heads),
        first_q_block=0,
        q_blocks=Divisor.of(key_blocks),
        splits=None,
        band=min(band, batch * split_heads),
        chosen=None,
        counter=counter,
    )


def launch(args: BackwardArgs, target: lw.Target) -> None:
    q = on_host(args.q)
    batch, heads, queries, qk_dim = q.shape
    config = hopper_config.choose(qk_dim, args.v.shape[3], target)
    workload = _workload(args, config)
    splits = args.group.value if _lists_vary_in_group(args) else workload.splits(target)
    key_blocks = _key_blocks(args, config)

    query_blocks = batch, heads, lw.cdiv(queries, config.block_m)
    counters = lw.empty(math.prod(query_blocks) + 1, lw.i32, like=q)
    summed = query_blocks if key_blocks > 1 else (1, 1, 1)
    partial = lw.empty((*summed, config.pieces, PIECE * PIECE), lw.f32, like=q)
    band = workload.band(config, splits, target)
    schedule = _schedule(batch, args.k.shape[1] * splits, key_blocks, band, counters[-1:])
    gradients = {"grad_k": on_host(args.grad_k), "grad_v": on_host(args.grad_v)}
    parts = {name: _new_parts(x, splits) for name, x in gradients.items()} if splits > 1 else {}

    if _may_leave_queries(args):
        pdl.launch(clear_unvisited, target, math.prod(query_blocks), _THREADS)(args, CONFIG=config)
    prepare.launch(args, zeroed=counters)
    blocks = min(workload.works * splits, target.sm_count)
    pdl.launch(hopper.attention_backward_hopper, target, blocks, hopper.THREADS)(
        pack(_with_maps(args, config)._replace, **parts),
        schedule,
        Divisor.of(splits),
        pack(Sums, partial=partial, turns=counters[:-1].reshape(query_blocks)),
        CONFIG=config,
    )
    for name, x in parts.items():
        _add_splits(x, gradients[name], target)
