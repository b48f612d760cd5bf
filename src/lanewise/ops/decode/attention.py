"""`ops.decode_attention`: all that a decoder's layer does for a new token between two projections."""

from __future__ import annotations

import math

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl
from lanewise.ops.common.checks import output, require_finite
from lanewise.ops.common.copies import addressable
from lanewise.ops.common.results import AnyArray, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.decode import attention_config
from lanewise.ops.decode.attention_inputs import packed_inputs, require_inputs
from lanewise.ops.decode.attention_kernel import DecodeAttentionArgs, decode_attention_kernel
from lanewise.ops.decode.attention_merge import PAIR, PART, launch_merge
from lanewise.ops.registry import implementation, operator

_CONSTANTS = ("k_cache", "v_cache", "positions", "first_slots", "cos", "sin", "q_weight", "k_weight")


@operator(mutates=("k_cache", "v_cache"))
def decode_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    positions: AnyArray,
    cos: AnyArray | None = None,
    sin: AnyArray | None = None,
    *,
    q_weight: AnyArray | None = None,
    k_weight: AnyArray | None = None,
    eps: float = 1e-6,
    first_slots: AnyArray | None = None,
    window: int | None = None,
    scale: float | None = None,
    constant_cache: bool = False,
    out: AnyArray | None = None,
) -> AnyArray:
    """Append one token's key and value to each row of a cache, and attend to that row with its queries.

    `q` is [B, H, D], `k` and `v` are [B, Hkv, D], and the caches are [B, Hkv, capacity, D]. The token takes the slot
    `positions[b]`, and sees the slots from `first_slots[b]` to its own, or the last `window` of them. Both arrays are
    i32. A slot that the cache lacks writes nothing, and gives NaN.

    First each head of `q` and `k` gets an RMSNorm, if their weights of [D] are given. Then, if `cos` and `sin` of
    [positions, D] are, its halves `(a, b)` become `(a, b) * cos + (-b, a) * sin`, by the row `slot - first_slot`.

    `constant_cache` promises that no kernel that may still be running writes any input but `q`, `k` and `v`. The others
    are then loaded while the kernels ahead in the stream finish.
    """
    if q.ndim != 3:
        raise ValueError(f"q must have shape (B, H, D); found {q.shape}")
    require_inputs(q, k, v, k_cache, v_cache, positions, first_slots, (cos, sin), (q_weight, k_weight), eps)
    if window is not None and surely(window < 1):
        raise ValueError(f"window must be at least 1; found {window}")
    require_finite("scale", scale)
    return output(out, q.shape, q.dtype, like=q)


@implementation(decode_attention)
def _launch_decode_attention(
    q: lw.Array,
    k: lw.Array,
    v: lw.Array,
    k_cache: lw.Array,
    v_cache: lw.Array,
    positions: lw.Array,
    cos: lw.Array | None,
    sin: lw.Array | None,
    q_weight: lw.Array | None,
    k_weight: lw.Array | None,
    eps: float,
    first_slots: lw.Array | None,
    window: int | None,
    scale: float | None,
    constant_cache: bool,
    result: lw.Array,
) -> None:
    if not q.size:
        return
    target = lw.target_of(q)
    if not target.supports(nv.cp_async):
        raise lw.UnavailableError(f"decode_attention needs an NVIDIA chip from sm_80 on; found {target.name}")
    batch, heads, head_dim = q.shape
    k_cache, v_cache = (addressable(cache) or cache for cache in (k_cache, v_cache))
    inputs = packed_inputs(q, k, v, k_cache, v_cache, positions, first_slots, cos, sin, q_weight, k_weight, eps=eps)
    config = attention_config.choose(q, (k_cache, v_cache), constant_cache, target)
    cluster = config.splits if config.splits <= target.max_cluster else 1
    parts = None
    if cluster < config.splits:
        parts = lw.empty((batch, heads, config.splits, head_dim // PAIR, PART), lw.f32, like=q)
    args = pack(
        DecodeAttentionArgs,
        inputs=inputs,
        out=result,
        parts=parts,
        window=min(window or lw.i32.highest, lw.i32.highest),
        scale=math.log2(math.e) * (head_dim**-0.5 if scale is None else scale),
    )
    constant_args = [f"args.inputs.{name}" for name in _CONSTANTS if constant_cache]
    grid = batch * heads // config.rows * config.splits
    pdl.launch(decode_attention_kernel, target, grid, 32 * config.warps, cluster, constant_args)(args, CONFIG=config)
    if parts is not None:
        launch_merge(parts, result)
