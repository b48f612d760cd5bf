"""Triton kernels that the benchmarks compare with.

They are plain functions until `jit` wraps them, so that a benchmark of compile times can ask for a fresh kernel. Their
run-time parameters have no annotations, since Triton would take those as types to specialize on.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LONGEST_ROW = 65536  # that one program holds


def jit(function: Callable[..., None]) -> triton.JITFunction:
    return triton.jit(function)


def add_kernel(x, y, z, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(z + i, tl.load(x + i) + tl.load(y + i))


def rms_norm_kernel(x, weight, y, n, eps, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    start = tl.program_id(0).to(tl.int64) * n
    column = tl.arange(0, BLOCK)
    row = tl.load(x + start + column, column < n, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / n + eps)
    if weight is not None:
        row *= tl.load(weight + column, column < n).to(tl.float32)
    tl.store(y + start + column, row, column < n)


def rms_norm(kernel: triton.JITFunction, x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    m, n = x.shape
    y = x.new_empty(x.shape)
    block = triton.next_power_of_2(n)
    warps = min(max(block // 1024, 1), 32)
    kernel[(m,)](x, weight, y, n, eps, block, num_warps=warps)
    return y


def persistent_matmul_kernel(a, b, c, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):  # type: ignore[no-untyped-def]
    """`a @ b.T`, on tensor descriptors."""
    tiles_m = tl.cdiv(m, BLOCK_M)
    for tile in tl.range(tl.program_id(0), tiles_m * tl.cdiv(n, BLOCK_N), tl.num_programs(0), flatten=True):
        row = tile % tiles_m * BLOCK_M
        column = tile // tiles_m * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            acc = tl.dot(a.load([row, step * BLOCK_K]), b.load([column, step * BLOCK_K]).T, acc)
        c.store([row, column], acc.to(c.dtype))


def persistent_matmul(kernel: triton.JITFunction, a: torch.Tensor, b: torch.Tensor, programs: int) -> torch.Tensor:
    m, k = a.shape
    n = b.shape[1]
    block_m = 128
    block_n = 256
    block_k = 64
    c = a.new_empty((m, n))
    a_desc = TensorDescriptor.from_tensor(a, [block_m, block_k])
    b_desc = TensorDescriptor.from_tensor(b.T, [block_n, block_k])
    c_desc = TensorDescriptor.from_tensor(c, [block_m, block_n])
    kernel[(programs,)](a_desc, b_desc, c_desc, m, n, k, block_m, block_n, block_k, num_warps=8, num_stages=3)
    return c


def square_matmul_kernel(a, b, c, N: tl.constexpr):  # type: ignore[no-untyped-def]
    """`a @ b.T`, in the plain form that the interpreter runs fastest."""
    row = tl.program_id(0) * 128 + tl.arange(0, 128)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)
    acc = tl.zeros((128, 128), tl.float32)
    k = tl.arange(0, 64)
    for first in range(0, N, 64):
        acc = tl.dot(tl.load(a + row[:, None] * N + first + k), tl.load(b + column * N + first + k[:, None]), acc)
    tl.store(c + row[:, None] * N + column, acc)


def square_matmul(kernel: triton.JITFunction, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    n = len(a)
    c = a.new_empty(a.shape)
    kernel[n // 128, n // 128](a, b.T, c, n)
    return c
