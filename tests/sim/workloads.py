"""Small calls that between them reach every barrier, fence and wait in the library.

To bring a new kernel under `test_library.py`, add calls here that launch it. Its loops should go round often enough to
use each buffer again, which a target with few SMs makes cheap.
"""

from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
from machines import aligned
from ops.attention.cases import configured

import lanewise as lw
from lanewise import nv, ops
from lanewise.ir.targets import TARGETS
from lanewise.layout import blocked
from lanewise.ops.attention.api import exact_attention
from lanewise.ops.attention.backward.api import exact_attention_backward
from lanewise.ops.attention.int8 import config as int8_config
from lanewise.ops.attention.varlen.api import packed_attention, packed_attention_backward
from lanewise.ops.gemm import hopper, hopper_config
from lanewise.ops.rowwise.layer_norm import layer_norm_backward

HOPPER, AMPERE, BLACKWELL, CDNA = (replace(TARGETS[x], sm_count=2) for x in ("sm_90a", "sm_80", "sm_100a", "gfx950"))


def normal(*shape, dtype=np.float16):
    return aligned(np.random.default_rng(0).standard_normal(shape).astype(dtype))


def tiled(tile, cluster=(1, 1), splits=1):
    def choose(problem, target):
        config = hopper_config.config_for(problem, target, tile, cluster, splits)
        return config._replace(tile=config.tile._replace(stages=2))

    return mock.patch.object(hopper, "choose", choose)


def gemm(m, n, k, tile, cluster=(1, 1), splits=1, dtype=np.float16, **options):
    with tiled(tile, cluster, splits):
        ops.matmul(normal(m, k, dtype=dtype), normal(n, k, dtype=dtype).T, **options)


def linear(m, n, k, tile, **options):
    with tiled(tile):
        ops.linear(normal(m, k), ops.quantize_weight(normal(n, k)), normal(n), **options)


def linear_in_place():
    residual = normal(192, 64)
    linear(192, 64, 256, (64, 64), gate=normal(64), residual=residual, out=residual)


def decode_attention(slot, **options):
    new = normal(1, 2, 16), normal(1, 1, 16), normal(1, 1, 16)
    ops.decode_attention(*new, *normal(2, 1, 1, slot + 1, 16), np.int32([slot]), **options)


def rope_and_cache():
    new = normal(1, 2, 2, 16), normal(1, 2, 1, 16), normal(1, 2, 1, 16)
    ops.rope_and_cache(*new, *normal(2, 1, 1, 2, 16), np.int32([0]))


def sample_and_append():
    ops.sample_and_append(normal(1, 8192), np.int64([[0, 0]]), np.int32([0]), np.uint8([0]))


def qkv(heads, queries, keys, size=64, dtype=np.float16):
    return normal(1, heads, queries, size, dtype=dtype), *[normal(1, 1, keys, size, dtype=dtype)] * 2


def attention(*sizes, **options):
    ops.scaled_dot_product_attention(*qkv(*sizes), enable_gqa=True, **options)


def attention_gradients(*sizes, attn_mask=None, window=(-1, -1)):
    operands = qkv(*sizes)
    out, lse = exact_attention(*operands, attn_mask, False, None, True, *window, None, True)
    exact_attention_backward(out, None, out, lse, *operands, attn_mask, False, None, *window, None, 0.0, None)


def packed_attention_gradients():
    x, offsets = normal(8, 1, 64), np.int32([0, 3, 8])
    x[0] = np.nan  # so that the other sequence needs repair
    inputs = x, x, x, offsets, offsets, None, -1, -1
    out, lse = packed_attention(*inputs, None)
    packed_attention_backward(out, None, out, lse, *inputs)


def int8_attention(*sizes, tolerance=None, **options):
    is_hopper = lw.target_of(normal(1)).name == "sm_90a"
    config = int8_config.TWO._replace(cluster_size=1 if "attn_mask" in options else 2)
    with configured(int8=config if is_hopper else None):
        ops.int8_attention(*qkv(*sizes), tolerance=tolerance, **options)


# Two callers of the tile library, which rely on more of what it promises than the operators do.


@lw.kernel
def transpose_tiles(x, y):
    """Each trip fills the scratch that the one before has read."""
    scratch = lw.shared(x.dtype, (32, 32))
    for i in range(x.shape[0]):
        tile = lw.block.load(x[i].tile((32, 32)))
        lw.convert_layout(tile.T, blocked((32, 32), lw.block.size), scratch=scratch).store(y[i].tile((32, 32)))


@lw.kernel
def mma_from_tensor_memory(a, b, c):
    """Only the second allocation comes between every warp's stores of `a` and the one thread that multiplies it."""
    team, done, stage = lw.block, lw.Barrier(1), lw.shared(b.dtype, (32, 64), swizzle=128)
    team.load(b.tile(stage.shape)).store(stage)
    nv.fence_proxy_async("shared")
    with lw.tensor_memory(team, 32, last=False) as first:
        left = first.view(a.dtype)
        team.load(a.tile(left.shape), left.layout_for(team)).store(left)
        with lw.tensor_memory(team, 32) as second:
            acc = lw.Accumulator(team, lw.f32, (128, 32), using=nv.tcgen05_mma, inputs=a.dtype, at=second)
            if team.leader:
                lw.mma(acc, left, stage.T, accumulate=False)
                nv.tcgen05_commit(done)
            done.wait(0)
            nv.tcgen05_fence("after_thread_sync")
            acc.load().store(c.tile((128, 32)))


# The target, the call, and any parameters that a dependent launch may read before its wait (or kernels: all theirs).
WORKLOADS = {
    "norm in a block": (HOPPER, lambda: ops.add_rms_norm(normal(2, 2048), normal(2, 2048), normal(2048))),
    "norm in a cluster": (HOPPER, lambda: ops.rms_norm(normal(1, 32768))),
    "norm with staged weights": (replace(HOPPER, max_cluster=2), lambda: ops.rms_norm(normal(1, 32768), normal(32768))),
    "layer norm in a cluster": (HOPPER, lambda: ops.layer_norm(normal(1, 16384))),
    "backward of a layer norm": (HOPPER, lambda: layer_norm_backward(*[normal(4, 16384)] * 2, None, None, 0.1, False)),
    "backward with two weights": (
        HOPPER,
        lambda: layer_norm_backward(*[normal(20, 256)] * 2, *[normal(256)] * 2, 0.1, False),
    ),
    "persistent layer norm": (HOPPER, lambda: ops.layer_norm(normal(7, 8200), normal(8200), normal(8200))),
    "backward of short rows": (HOPPER, lambda: ops.rms_norm_backward(normal(40, 64), normal(40, 64), normal(64))),
    "backward in a block": (HOPPER, lambda: ops.rms_norm_backward(normal(9, 4096), normal(9, 4096))),
    "backward in a cluster": (HOPPER, lambda: ops.rms_norm_backward(normal(4, 16384), normal(4, 16384))),
    "GEMM in a cluster": (HOPPER, lambda: gemm(256, 128, 192, (64, 128), (2, 1), bias=normal(128))),
    "GEMM of one subtile a tile": (HOPPER, lambda: gemm(192, 64, 64, (64, 64))),
    "GEMM of wide results": (HOPPER, lambda: gemm(64, 128, 128, (64, 128), out_dtype=np.float32)),
    "GEMM of fp8, split": (HOPPER, lambda: gemm(64, 64, 768, (64, 64), splits=2, dtype=ml_dtypes.float8_e4m3fn)),
    "GEMM by tcgen05": (BLACKWELL, lambda: ops.matmul(normal(768, 192), normal(192, 256))),
    "GEMM by MFMA": (CDNA, lambda: ops.matmul(normal(64, 384), normal(384, 64))),
    "GEMM by mma.sync": (AMPERE, lambda: ops.matmul(normal(64, 384), normal(384, 64))),
    "GEMM of a strided array": (
        AMPERE,
        lambda: ops.matmul(normal(16, 64, dtype=np.int8).T, normal(16, 16, dtype=np.int8)),
    ),
    "linear layer": (HOPPER, linear_in_place),
    "dequantisation": (HOPPER, lambda: ops.quantize_weight(normal(1, 2048)).dequantize()),
    "int4 and back": (HOPPER, lambda: ops.quantize_weight(normal(16, 256), "int4").dequantize()),
    "modulated norm": (HOPPER, lambda: ops.modulated_norm(normal(1, 2048), normal(2048), quantize="int8")),
    "norm with RoPE": (
        HOPPER,
        lambda: ops.rms_norm_rope(normal(1, 16, 128), None, normal(128), normal(128), across_heads=True),
    ),
    "projection": (HOPPER, lambda: ops.rms_norm_linear(normal(2, 4096), normal(4096), normal(64, 4096))),
    "projection of constant weights": (
        HOPPER,
        lambda: ops.rms_norm_linear(normal(1, 4096), None, normal(64, 4096), constant_weights=True),
        ("args.parts[0].projections[0].values",),
    ),
    "projection of long rows by INT8": (
        HOPPER,
        lambda: ops.rms_norm_linear(normal(16, 4500), None, ops.quantize_weight(normal(8, 4500))),
    ),
    "projection from registers": (AMPERE, lambda: ops.rms_norm_linear(normal(2, 256), normal(256), normal(96, 256))),
    "projection of many rows": (
        HOPPER,
        lambda: ops.rms_norm_linear(normal(17, 64), None, normal(64, 64), residual=normal(17, 64)),
    ),
    "decode attention": (HOPPER, lambda: decode_attention(1100)),
    "decode attention without clusters": (replace(HOPPER, max_cluster=1), lambda: decode_attention(40)),
    "decode attention that loads early": (
        HOPPER,
        lambda: decode_attention(40, constant_cache=True),
        ("args.inputs.k_cache", "args.inputs.v_cache", "args.inputs.positions"),
    ),
    "a prompt's append": (HOPPER, rope_and_cache),
    "top-k and top-p": (
        HOPPER,
        lambda: ops.sample(normal(1, 8192), np.int64([1]), np.int32([0]), top_k=50, top_p=0.2),
    ),
    "the end of a step": (HOPPER, sample_and_append),
    "conversions on one scratch": (AMPERE, lambda: transpose_tiles[1, 128](normal(2, 32, 32), normal(2, 32, 32))),
    "two allocations": (
        BLACKWELL,
        lambda: mma_from_tensor_memory[1, 128](normal(128, 64), normal(32, 64), normal(128, 32)),
    ),
    "attention": (HOPPER, lambda: attention(6, 128, 256, 128)),
    "attention of narrow heads": (HOPPER, lambda: attention(2, 192, 256)),
    "attention, causal": (HOPPER, lambda: attention(5, 256, 256, is_causal=True, attn_mask=normal(256) > 0)),
    "attention with a dense bias": (HOPPER, lambda: attention(1, 70, 256, attn_mask=normal(70, 256))),
    "attention, split": (HOPPER, lambda: attention(1, 1, 1100, 60)),
    "attention by mma.sync": (AMPERE, lambda: attention(1, 64, 200, attn_mask=normal(200) > 0)),
    "attention's gradients": (HOPPER, lambda: attention_gradients(1, 192, 384, 128)),
    "gradients in one block": (replace(HOPPER, sm_count=1), lambda: attention_gradients(1, 64, 384, 128)),
    "gradients, split": (HOPPER, lambda: attention_gradients(2, 800, 20)),
    "gradients of unseen queries": (HOPPER, lambda: attention_gradients(1, 200, 20, window=(-1, 0))),
    "gradients of wide heads": (HOPPER, lambda: attention_gradients(1, 192, 64, 192)),
    "attention's gradients by mma.sync": (AMPERE, lambda: attention_gradients(1, 130, 130, attn_mask=normal(130))),
    "packed attention's gradients": (AMPERE, packed_attention_gradients),
    "INT8 attention": (HOPPER, lambda: int8_attention(2, 64, 768)),
    "INT8, causal": (HOPPER, lambda: int8_attention(4, 256, 256, is_causal=True, attn_mask=normal(256) > 0)),
    "INT8 with blocks to skip": (HOPPER, lambda: int8_attention(4, 256, 256, is_causal=True)),
    "INT8 by mma.sync": (AMPERE, lambda: int8_attention(1, 64, 400, return_exact_heads=True)),
    "INT8 with a key bias": (HOPPER, lambda: int8_attention(1, 16, 128, attn_mask=normal(128))),
    "INT8, checked": (HOPPER, lambda: int8_attention(2, 128, 128, tolerance=0.04), ("attention_hopper",)),
    "attention in f32": (HOPPER, lambda: ops.int8_attention(*qkv(1, 16, 64, 64, np.float32))),
    "choice of blocks": (HOPPER, lambda: ops.select_blocks(*qkv(1, 128, 300)[:2])),
}
