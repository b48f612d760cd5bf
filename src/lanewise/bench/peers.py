"""Triton kernels that the benchmarks compare with. They are plain functions until `jit` is asked for one."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LONGEST_ROW = 65536  # that one program holds


def add(x, y, z, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(z + i, tl.load(x + i) + tl.load(y + i))


def normalise(x, weight, y, n, eps, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    start = tl.program_id(0).to(tl.int64) * n
    column = tl.arange(0, BLOCK)
    row = tl.load(x + start + column, column < n, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / n + eps)
    if weight is not None:
        row *= tl.load(weight + column, column < n).to(tl.float32)
    tl.store(y + start + column, row, column < n)


def jit(function: Any) -> Any:
    return triton.jit(function)


def rms_norm(kernel: Any, x: Any, weight: Any, eps: float) -> Any:
    y = x.new_empty(x.shape)
    block = triton.next_power_of_2(x.shape[1])
    kernel[(x.shape[0],)](x, weight, y, x.shape[1], eps, block, num_warps=min(max(block // 1024, 1), 32))
    return y


def multiply(a, b, c, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Persistent, on tensor descriptors."""
    down = tl.cdiv(m, ROWS)
    for t in tl.range(tl.program_id(0), down * tl.cdiv(n, COLUMNS), tl.num_programs(0), flatten=True):
        row = t % down * ROWS
        column = t // down * COLUMNS
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(k, DEPTH)):
            sums = tl.dot(a.load([row, step * DEPTH]), b.load([column, step * DEPTH]).T, sums)
        c.store([row, column], sums.to(c.dtype))


def matmul(kernel: Any, a: Any, b: Any, blocks: int) -> Any:
    m, k = a.shape
    n, _ = b.T.shape
    rows, columns, depth = (128, 256, 64)
    c = a.new_empty((m, n))
    maps = map(TensorDescriptor.from_tensor, (a, b.T, c), ([rows, depth], [columns, depth], [rows, columns]))
    kernel[(blocks,)](*maps, m, n, k, rows, columns, depth, num_warps=8, num_stages=3)
    return c


def multiply_squares(a, b, c, N: tl.constexpr):  # type: ignore[no-untyped-def]
    """`a @ b.T`, in the plain form that the interpreter runs fastest."""
    row = tl.program_id(0) * 128 + tl.arange(0, 128)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)
    sums = tl.zeros((128, 128), tl.float32)
    k = tl.arange(0, 64)
    for first in range(0, N, 64):
        sums = tl.dot(tl.load(a + row[:, None] * N + first + k), tl.load(b + column * N + first + k[:, None]), sums)
    tl.store(c + row[:, None] * N + column, sums)


def square_matmul(kernel: Any, a: Any, b: Any) -> Any:
    kernel[len(a) // 128, len(a) // 128](a, b.T, c := a.new_empty(a.shape), len(a))
    return c
