"""A grouped GEMM, as the experts of an MoE layer need it: each group of rows has its own weights. For Hopper.

The groups' sizes stay on the GPU. The kernel is persistent: a producer thread feeds two warpgroups by TMA, and the
blocks of a cluster share one operand by multicast. Stores must stop at the end of their group, so the producer also
makes a tensor map that ends there.

`python examples/gallery/grouped_gemm.py` checks it on the GPU, or else in the simulator.
"""

import numpy as np
import torch

import lanewise as lw
from lanewise import nv

BLOCK_M = 128
BLOCK_K = 64


@lw.kernel
def multiply(x, w, out_map, out, ends, descriptors, BLOCK_N: lw.Const, STAGES: lw.Const, CLUSTER_M: lw.Const):
    consumers = lw.warps(0, 8)
    pipeline = lw.TmaPipeline(STAGES, (x, w), readers=consumers, multicast=[w if CLUSTER_M > 1 else x])
    scratch = lw.shared(out.dtype, (2, *out_map.box_shape), swizzle=128)
    nv.griddepcontrol_wait()
    nv.griddepcontrol_launch_dependents()
    start, tile, steps, cluster_n = 0, lw.cluster.index, lw.cdiv(x.shape[1], BLOCK_K), lw.cluster.blocks // CLUSTER_M
    for group in range(len(ends)):
        end = min(max(ends[group], start), len(out))
        row_tiles = lw.cdiv(end - start, CLUSTER_M * BLOCK_M)
        while tile < (tiles := row_tiles * lw.cdiv(out.shape[1], cluster_n * BLOCK_N)):
            row = start + (tile % row_tiles * CLUSTER_M + lw.cluster_rank % CLUSTER_M) * BLOCK_M
            column = (tile // row_tiles * cluster_n + lw.cluster_rank // CLUSTER_M) * BLOCK_N
            if consumers.active:
                acc = lw.Accumulator(consumers, lw.f32, (BLOCK_M, BLOCK_N), using=nv.wgmma_mma_async, inputs=x.dtype)
                box = out_map.stored_at(descriptors[lw.block.index, group], out[:end]).at(row, column)
                lw.tma_store(lw.mainloop(acc, pipeline, steps), box, scratch)
            elif nv.elect_sync():
                for k in range(steps):
                    if tile < lw.cluster.count and k == min(STAGES, steps - 1):  # once a group, with the pipeline full
                        lw.retarget(out_map, descriptors[lw.block.index, group], out[:end])
                    pipeline.load(x.at(row, k * BLOCK_K), w.at(group, column, k * BLOCK_K))
            tile += lw.cluster.count
        start, tile = end, tile - tiles
    pipeline.close()


def cluster_shape(x, groups, tiles, sm_count):
    """The blocks along M and along N."""
    if tiles <= sm_count:
        return 1, 1  # one short wave would not repay a cluster's launch
    # Sharing `w` saves the most reads of L2, but pads each group to two tiles. L2 sets the pace if rows straddle lines.
    straddles_lines = x.strides[0] * x.dtype.itemsize % 128 != 0
    return (2, 1) if straddles_lines and x.shape[0] >= 4 * BLOCK_M * groups else (1, 2)


@lw.operator
def grouped_gemm(x, w, ends):
    """`x[start:end] @ w[group].T` for each group, whose rows run from the end of the one before to `ends[group]`.

    `x` is [rows, K] and `w` [groups, N, K], both f16 or bf16 with K and N multiples of 8. Rows that are in no group
    are left unwritten.
    """
    if (x.ndim, w.ndim) != (2, 3) or x.shape[1] != w.shape[2] or ends.shape != w.shape[:1]:
        raise ValueError(f"expected [rows, K], [groups, N, K] and [groups]; found {x.shape}, {w.shape}, {ends.shape}")
    if x.dtype not in (lw.f16, lw.bf16) or w.dtype is not x.dtype or ends.dtype is not lw.i32:
        raise TypeError(f"expected f16 or bf16 twice, and i32; found {x.dtype}, {w.dtype} and {ends.dtype}")
    groups, columns, _ = w.shape
    if not x.size or not w.size:
        return lw.zeros((x.shape[0], columns), x.dtype, like=x)
    out = lw.empty((x.shape[0], columns), x.dtype, like=x)
    sm_count = lw.target_of(x).sm_count
    most_row_tiles = x.shape[0] // BLOCK_M + groups
    block_n, stages = (256, 4) if most_row_tiles * lw.cdiv(columns, 256) > 2 * sm_count else (128, 6)
    most_tiles = most_row_tiles * lw.cdiv(columns, block_n)
    cluster_m, cluster_n = cluster_shape(x, groups, most_tiles, sm_count)
    cluster = cluster_m * cluster_n
    blocks = min(most_tiles, sm_count // cluster * cluster)
    x_map = lw.TensorMap(x, (BLOCK_M // cluster_n, BLOCK_K), swizzle=128)
    w_map = lw.TensorMap(w, (1, block_n // cluster_m, BLOCK_K), swizzle=128)
    out_map = lw.TensorMap(out, (BLOCK_M, 64), swizzle=128)
    descriptors = lw.descriptors((blocks, groups), like=x)
    launch = multiply.configure(blocks, 288, cluster=cluster, pdl=True)
    launch(x_map, w_map, out_map, out, ends, descriptors, block_n, stages, cluster_m)
    return out


def main():
    random = np.random.default_rng(0)
    x = random.integers(-2, 3, (300, 136)).astype(np.float16)
    w = random.integers(-2, 3, (4, 200, 136)).astype(np.float16)
    ends = np.array([5, 5, 200, 300], np.int32)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    found = grouped_gemm(*(torch.from_numpy(array).to(device) for array in (x, w, ends)))
    expected = [rows.astype(float) @ weights.T for rows, weights in zip(np.split(x, ends[:-1]), w, strict=True)]
    np.testing.assert_array_equal(found.cpu(), np.concatenate(expected))
    print(f"the grouped GEMM agrees with NumPy's on {device}")


if __name__ == "__main__":
    main()
