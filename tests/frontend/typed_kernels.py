"""Kernel code for mypy to check; test_annotations_for_editors.py runs it. Nothing here is traced."""

from typing import Any

from typing_extensions import assert_type

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout, Swizzled, coalesce, composition, shared_layout, zipped_divide


def operators(value: lw.Value, vector: lw.Vector, tile: lw.Tile) -> None:
    assert_type(value + 1, lw.Value)
    assert_type(2 * value, lw.Value)
    assert_type(value == 0, lw.Value)
    assert_type(divmod(value, 4), tuple[lw.Value, lw.Value])
    assert_type(value * vector, lw.Vector)
    assert_type(1 - vector, lw.Vector)
    assert_type(-abs(vector) < value, lw.Vector)
    assert_type(vector[0], lw.Value)
    assert_type(vector[::2].view(lw.u32), lw.Vector)
    assert_type(tile + 1, lw.Tile)
    assert_type(value * tile, lw.Tile)
    assert_type(value == tile, lw.Tile)


def functions(value: lw.Value, vector: lw.Vector, tile: lw.Tile, scalar: lw.Scalar, n: int) -> None:
    assert_type(lw.f32(1), lw.Value)
    assert_type(lw.f32(scalar), lw.Value)
    assert_type(lw.f32(vector), lw.Vector)
    assert_type(lw.exp(tile, fast=True), lw.Tile)
    assert_type(lw.where(value, 1, 0), lw.Value)
    assert_type(lw.where(value, 0, vector), lw.Vector)
    assert_type(lw.fma(2.0, value, tile), lw.Tile)
    assert_type(lw.maximum(value, 0), lw.Value)
    assert_type(lw.minimum(n, 4), int)
    assert_type(lw.cdiv(n, 4), int)
    assert_type(lw.cdiv(value, n), lw.Value)
    assert_type(lw.shuffle_xor(vector, 1), lw.Vector)
    assert_type(lw.round_to_bytes(tile), lw.Tile)
    assert_type(lw.raster(value, (n, n), 8), tuple[lw.Value, lw.Value])


def threads_and_memory(x: lw.Tensor, i: lw.Scalar) -> None:
    assert_type(lw.thread_idx.x, lw.Value)
    assert_type(lw.block_dim.x, int)
    assert_type(lw.block.leader, lw.Value)
    assert_type(x[i:], lw.Tensor)
    assert_type(x[:, i], lw.Tensor)
    assert_type(x[i], Any)
    assert_type(lw.atomic_add(x, i, 1), lw.Value)
    tile = lw.block.load(x.tile((8, 8), (i, 0)).T)
    assert_type(tile.sum(), lw.Value)
    assert_type(tile.max(axis=1, keepdims=True), lw.Tile)


def layouts(layout: Layout) -> None:
    assert_type(composition(layout, (2, 4)), Layout)
    assert_type(zipped_divide(layout, 4), Layout)
    assert_type(coalesce(shared_layout((8, 64), 16)), Swizzled)


@lw.kernel
def ordinary_python(x: lw.Tensor, n: int) -> None:
    i = lw.thread_idx.x
    total = 0
    for j in range(i, n, lw.grid_dim.x):
        total += i * j
    best: lw.Scalar = 0
    if i < n and not lw.warp.leader:
        best = lw.maximum(best, i)
    vector = lw.vector([i, 0, best])
    x[min(i, lw.lane_idx)] = sum(vector) + max(vector) + total


@lw.kernel
def pipelined(x: lw.Tensor, stages: lw.Tensor) -> None:
    pipeline = lw.Pipeline(2, lw.block)
    stage, full = pipeline.acquire(x.nbytes)
    lw.copy(x, stages[stage], using=nv.cp_async_bulk, barrier=full)
    nv.mbarrier_arrive(full)
    acc = lw.Accumulator(lw.block, lw.f32, (64, 64), using=nv.mma_sync, inputs=lw.f16, warps=(2, 2))
    lw.mma(acc, x, x.T, accumulate=pipeline.wait() > 0)
    acc.load().store(x)


def mistakes(x: lw.Tensor, tile: lw.Tile) -> None:
    """Strict mypy reports an ignore that is not needed, so each of these must be an error."""
    lw.exp(x)  # type: ignore[call-overload]
    lw.block.load(tile)  # type: ignore[arg-type]
    lw.unroll(lw.thread_idx.x)  # type: ignore[arg-type]
    nv.ldmatrix(tile)  # type: ignore[arg-type]
    tile.stroe(x)  # type: ignore[attr-defined]
