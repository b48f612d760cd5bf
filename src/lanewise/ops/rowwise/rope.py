"""The RMSNorm of queries or keys, fused with their rotary embedding.

A block takes one token. Each thread keeps to the same channels in all its heads, so it loads their angles once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import Layout, axes
from lanewise.ops.common import pdl
from lanewise.ops.common.checks import FLOATS, output, require_array, require_broadcast, require_finite
from lanewise.ops.common.results import AnyArray, round_up, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.registry import implementation, operator
from lanewise.ops.rowwise.config import next_power_of_two

HEAD, CHANNEL = axes(2)
_VECTOR = 8
_LARGEST_HEAD = 1024
_MOST_LANES = 32  # along a head
_MOST_THREADS = 512
_VECTORS_PER_THREAD = 4


class RopeArgs(NamedTuple):
    x: lw.Tensor  # [..., head, channel]
    weight: lw.Tensor | None  # [channel], or [head, channel]
    cos: lw.Tensor  # [..., channel]
    sin: lw.Tensor
    y: lw.Tensor
    eps: float


def _layout(heads: int, channels: int, target: lw.Target) -> Layout:
    lanes = min(next_power_of_two(lw.cdiv(channels, _VECTOR)), _MOST_LANES)
    vectors = lw.cdiv(channels, lanes * _VECTOR)  # of a thread, in each of its heads
    most_heads = _VECTORS_PER_THREAD // vectors
    groups = min(round_up(lanes * lw.cdiv(heads, most_heads), target.warp_size), _MOST_THREADS) // lanes
    own_heads = min(lw.cdiv(heads, groups), most_heads)
    return Layout(
        ((lanes, groups), (_VECTOR, vectors, own_heads)),
        ((_VECTOR * CHANNEL, HEAD), (CHANNEL, lanes * _VECTOR * CHANNEL, groups * HEAD)),
    )


def _of_token(tensor: lw.Tensor, token_axes: int) -> lw.Tensor:
    token = lw.block_idx.x
    index = []
    for extent in reversed(tensor.shape[1:token_axes]):
        token, place = divmod(token, extent)
        index.append(place)
    return tensor[(token, *reversed(index))]


def _quarter_turn(pairs: lw.Vector) -> lw.Vector:
    return lw.vector(pairs[i - 1] if i % 2 else -pairs[i + 1] for i in range(len(pairs)))


@lw.kernel
def rms_norm_rope_kernel(args: RopeArgs, *, LAYOUT: lw.Const, ACROSS_HEADS: lw.Const, HAS_MORE_TILES: lw.Const) -> None:
    x, cos, sin, y = (_of_token(tensor, args.x.ndim - 2) for tensor in (args.x, args.cos, args.sin, args.y))
    later_tiles = range(1, lw.cdiv(x.shape[0], LAYOUT.extents[0])) if HAS_MORE_TILES else ()
    inverse_count = lw.divide(1.0, lw.f32(x.shape[0] * x.shape[1] if ACROSS_HEADS else x.shape[1]), fast=True)

    def load(tensor: lw.Tensor, i: lw.Scalar = 0) -> lw.Tile:
        return lw.f32(lw.block.load(tensor.tile(LAYOUT.extents[-tensor.ndim :], (i, 0)[-tensor.ndim :]), LAYOUT))

    pdl.wait_and_launch_dependents()
    held = load(x)
    cosines = load(cos)
    sines = load(sin)
    if ACROSS_HEADS:
        squares = held**2
        for i in later_tiles:
            squares += load(x, i) ** 2
        token_sum = squares.sum(scratch=lw.Mailbox(lw.f32, lw.warp.count))

    def write(values: lw.Tile, i: lw.Scalar) -> None:
        square_sum = token_sum if ACROSS_HEADS else (values**2).sum(axis=1, keepdims=True)
        normalized = values * lw.rsqrt(square_sum * inverse_count + args.eps)
        weighted = normalized if args.weight is None else normalized * load(args.weight, i)
        (weighted * cosines + weighted.map(_quarter_turn) * sines).store(y.tile(LAYOUT.extents, (i, 0)))

    write(held, 0)
    for i in later_tiles:
        write(load(x, i), i)


@operator(in_place="x")
def rms_norm_rope(
    x: AnyArray,
    weight: AnyArray | None,
    cos: AnyArray,
    sin: AnyArray,
    eps: float = 1e-6,
    *,
    across_heads: bool = False,
    out: AnyArray | None = None,
) -> AnyArray:
    """The RMSNorm of queries or keys of [..., H, D], and then their interleaved RoPE, in f32 and rounded once.

    Each head is normalised by itself, with a `weight` of [D], or `across_heads` all together, with one of [H * D].
    Each pair of channels `(a, b)` then becomes `(a, b) * cos + (-b, a) * sin`. The two tables broadcast to [..., D],
    so they hold each angle twice. `out` may be `x` itself.
    """
    require_array("x", x, FLOATS)
    if x.ndim < 2 or surely(x.shape[-1] % 2 != 0) or surely(x.shape[-1] > _LARGEST_HEAD):
        raise ValueError(f"x must have shape (..., H, D), with D even and at most {_LARGEST_HEAD}; found {x.shape}")
    *tokens, heads, channels = x.shape
    require_array("weight", weight, FLOATS, (heads * channels if across_heads else channels,))
    require_broadcast("cos", cos, (*tokens, channels))
    require_broadcast("sin", sin, (*tokens, channels))
    require_finite("eps", eps, lowest=0)
    return output(out, x.shape, x.dtype, like=x)


@implementation(rms_norm_rope)
def _launch_rms_norm_rope(
    x: lw.Array, weight: lw.Array | None, cos: lw.Array, sin: lw.Array, eps: float, across_heads: bool, result: lw.Array
) -> None:
    if not x.size:
        return
    if x.ndim == 2:
        x, result = x.unsqueeze(0), result.unsqueeze(0)
    *tokens, heads, channels = x.shape
    target = lw.target_of(x)
    layout = _layout(heads, channels, target)
    if weight is not None and across_heads:
        weight = weight.reshape(heads, channels)
    cos, sin = (table.broadcast_to((*tokens, channels)) for table in (cos, sin))
    args = pack(RopeArgs, x=x, weight=weight, cos=cos, sin=sin, y=result, eps=eps)
    launch = pdl.launch(rms_norm_rope_kernel, target, math.prod(tokens), layout[0].size)
    launch(args, LAYOUT=layout, ACROSS_HEADS=across_heads, HAS_MORE_TILES=heads > layout.extents[0])
