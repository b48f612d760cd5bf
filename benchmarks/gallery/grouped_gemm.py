"""The grouped GEMM's contenders. The twin is persistent too, and loads by TMA."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from examples.gallery.grouped_gemm import grouped_gemm

# Rows in all, groups, N and K.
SIZES = {"small": (1024, 8, 1024, 512), "large": (32768, 16, 4096, 4096), "odd": (9001, 13, 1416, 2056)}


def inputs(rows, groups, columns, depth):
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(groups, generator=generator) + 0.2
    ends = (shares.cumsum(0) / shares.sum() * rows).round().int()
    torch.manual_seed(0)
    x = torch.randn(rows, depth, device="cuda", dtype=torch.bfloat16)
    w = torch.randn(groups, columns, depth, device="cuda", dtype=torch.bfloat16) / depth**0.5
    return x, w, ends.cuda()


def ours(x, w, ends):
    return grouped_gemm(x, w, ends)


def set_boxes(arguments):
    arguments["x"].block_shape = [arguments["BLOCK_M"], arguments["BLOCK_K"]]
    arguments["w"].block_shape = [1, arguments["BLOCK_N"], arguments["BLOCK_K"]]


CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": 64}, num_warps=warps, num_stages=stages, pre_hook=set_boxes)
    for m, n, warps, stages in [(128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 8, 5), (64, 128, 4, 6)]
]


@triton.autotune(CONFIGS, key=["rows", "groups", "columns", "depth"])
@triton.jit
def multiply(
    x, w, out, ends, rows, groups, columns: tl.constexpr, depth,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    start, first_tile = 0, 0
    for group in range(groups):
        end = tl.minimum(tl.maximum(tl.load(ends + group), start), rows)
        row_tiles = tl.cdiv(end - start, BLOCK_M)
        end_tile = first_tile + row_tiles * tl.cdiv(columns, BLOCK_N)
        while tile < end_tile:
            row = start + (tile - first_tile) % row_tiles * BLOCK_M
            column = (tile - first_tile) // row_tiles * BLOCK_N
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in range(0, depth, BLOCK_K):
                a = x.load([row, k])
                b = w.load([group, column, k]).reshape(BLOCK_N, BLOCK_K)
                acc = tl.dot(a, b.T, acc)
            out_rows = row + tl.arange(0, BLOCK_M)[:, None]
            out_columns = column + tl.arange(0, BLOCK_N)[None, :]
            is_inside = (out_rows < end) & (out_columns < columns)
            tl.store(out + out_rows.to(tl.int64) * columns + out_columns, acc.to(out.dtype.element_ty), is_inside)
            tile += tl.num_programs(0)
        start, first_tile = end, end_tile


def twin(x, w, ends):
    groups, columns, depth = w.shape
    out = x.new_empty(len(x), columns)
    maps = TensorDescriptor.from_tensor(x, [1, 64]), TensorDescriptor.from_tensor(w, [1, 1, 64])
    sm_count = torch.cuda.get_device_properties(x.device).multi_processor_count
    multiply[(sm_count,)](*maps, out, ends, len(x), groups, columns, depth)
    return out


def eager(x, w, ends):
    return torch._grouped_mm(x, w.mT, ends)


def check(result, x, w, ends):
    bounds = [0, *ends.tolist()]
    for weights, start, end in zip(w, bounds, bounds[1:], strict=False):
        expected = x[start:end].float() @ weights.float().T
        torch.testing.assert_close(result[start:end].float(), expected, rtol=2**-7, atol=1e-3)
