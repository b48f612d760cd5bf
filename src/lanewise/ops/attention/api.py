"""`ops.int8_attention`, and its two steps as operators of their own."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import lanewise as lw
from lanewise.ops.attention import config as attention_config
from lanewise.ops.attention import selection
from lanewise.ops.attention.config import BLOCK_N, AttentionConfig
from lanewise.ops.attention.int8 import ampere, hopper, quantize
from lanewise.ops.attention.int8.keys import KV
from lanewise.ops.attention.int8.operands import GROUP, GROUPS, HEAD_DIMS, AttentionArgs, QuantizedQKV
from lanewise.ops.attention.masks import MaskArgs
from lanewise.ops.common.checks import FLOATS, require_array, require_finite
from lanewise.ops.common.results import AnyArray, at_least, empty, round_up, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.registry import implementation, operator

LONGEST = 2**30  # of the queries and of the keys
_QKV = ("q", "k", "v")


class PrequantizedInt8Attention(NamedTuple):
    """What `prequantize_int8_attention` gives. Its fields are private, and may change with any version."""

    arrays: tuple[lw.ArrayLike | None, ...]  # as `_quantize` returns them
    attn_mask: lw.ArrayLike | None  # the caller's, unless it has been applied already
    shape: tuple[int, ...]  # of the queries
    keys: int
    is_causal: bool


def _require_attention(
    q: lw.ArrayLike, k: lw.ArrayLike, v: lw.ArrayLike, scale: float | None, mask: lw.ArrayLike | None
) -> None:
    require_array("q", q, FLOATS)
    for name, x in zip(_QKV, (q, k, v), strict=True):
        require_array(name, x, [q.dtype])
        if x.ndim != 4 or surely(x.shape[2] > LONGEST):
            raise ValueError(f"{name} must be [batch, heads, length up to 2^30, head size]; found {x.shape}")
    batch, heads, queries, head_size = q.shape
    _, kv_heads, keys, _ = k.shape
    if not 1 <= head_size <= HEAD_DIMS[-1]:
        raise ValueError(f"q must have a head size from 1 to {HEAD_DIMS[-1]}; found {head_size}")
    require_array("k", k, [q.dtype], (batch, kv_heads, keys, head_size))
    require_array("v", v, [q.dtype], k.shape)
    if surely(heads != 0) if surely(kv_heads == 0) else surely(heads % kv_heads != 0):
        raise ValueError(f"q's {heads} heads must be a multiple of k's {kv_heads}")
    require_finite("scale", scale)
    if mask is not None:
        require_array("attn_mask", mask, (lw.bool_, *FLOATS))
        full = batch, heads, queries, keys
        pairs = zip(mask.shape[::-1], full[::-1], strict=False)
        if mask.ndim > 4 or any(surely(n != 1) and surely(n != most) for n, most in pairs):
            raise ValueError(f"attn_mask must broadcast to {full}; found {mask.shape}")


def _own_extents(mask: lw.Array) -> list[int]:
    """Of its batch, head and query axes: 1 where it lacks the axis or repeats along it."""
    extents = [1 if stride == 0 else n for n, stride in zip(mask.shape[:-1], mask.strides, strict=False)]
    return [1] * (3 - len(extents)) + extents


def _selection_arrays(
    k: AnyArray, mask: AnyArray | None, is_causal: bool, blocks: int
) -> tuple[AnyArray | None, AnyArray | None, AnyArray | None]:
    """The lists, counts and biases of `MaskArgs`, some of which there are for a key mask."""
    if mask is None:
        return None, None, None
    batch, heads, queries = _own_extents(cast(lw.Array, mask))
    if queries != 1:
        return None, None, None
    if is_causal or heads > k.shape[1]:
        return empty((batch, heads, 2, 2, blocks + 1), lw.i32, like=k), None, None
    biases = None if mask.dtype is lw.bool_ else empty((batch, heads, 1, k.shape[2]), lw.f32, like=k)
    return None, empty((batch, heads, 2), lw.i32, like=k), biases


@operator(name="prequantize_int8_attention", autocast=_QKV)
def _quantize(
    q: AnyArray, k: AnyArray, v: AnyArray, scale: float | None, attn_mask: AnyArray | None, is_causal: bool
) -> tuple[
    AnyArray,
    AnyArray,
    AnyArray,
    AnyArray,
    AnyArray,
    AnyArray,
    AnyArray,
    AnyArray,
    AnyArray | None,
    AnyArray | None,
    AnyArray | None,
]:
    """The fields of `QuantizedQKV`, an empty array that has the result's type, and the `_selection_arrays`."""
    _require_attention(q, k, v, scale, attn_mask)
    heads = q.shape[0] * q.shape[1]
    kv_heads = k.shape[0] * k.shape[1]
    queries = round_up(q.shape[2], GROUP)
    blocks = at_least(round_up(k.shape[2], BLOCK_N) // BLOCK_N, 1)
    head_dim = next(n for n in HEAD_DIMS if n >= q.shape[3])
    return (
        empty((heads, queries, head_dim), lw.i8, like=q),
        empty((kv_heads, blocks * BLOCK_N, head_dim), lw.i8, like=q),
        empty((kv_heads, blocks * head_dim, BLOCK_N), lw.u8, like=q),
        empty((heads, queries), lw.f32, like=q),
        empty((kv_heads, blocks, 2, GROUPS), lw.f32, like=q),
        empty((kv_heads, 2, head_dim), lw.f32, like=q),
        empty((kv_heads, blocks, GROUPS, head_dim), lw.i8, like=q),
        empty((0,), q.dtype, like=q),
        *_selection_arrays(k, attn_mask, is_causal, blocks),
    )


@implementation(_quantize)
def _launch_quantize(
    q: lw.Array,
    k: lw.Array,
    v: lw.Array,
    scale: float | None,
    attn_mask: lw.Array | None,
    is_causal: bool,
    result: tuple[lw.Array | None, ...],
) -> None:
    if not (target := lw.target_of(q)).matches("sm_80+"):
        raise ValueError(f"q is on an {target.name} GPU, and int8_attention needs sm_80 or later")
    if not q.size:
        return
    *operands, _, lists, counts, biases = result
    batch, kv_heads, keys, head_size = k.shape
    order = None
    if attn_mask is not None and (chosen := lists or counts):
        key_mask = attn_mask.broadcast_to((*q.shape[:3], keys))[: chosen.shape[0], : chosen.shape[1], 0]
        if lists:
            order = selection.list_in_place(key_mask, lists, kv_heads, is_causal)
        else:
            order = selection.compact(key_mask, chosen, biases)
    order, counts = (x and x.broadcast_to((batch, kv_heads, x.shape[2])) for x in (order, counts))
    kv = pack(KV, k=k, v=v, order=order, counts=counts)
    quantize.launch(q, kv, head_size**-0.5 if scale is None else scale, QuantizedQKV._make(operands))


@operator(name="int8_attention_from_prequantized")
def _attend(
    arrays: tuple[AnyArray | None, ...], attn_mask: AnyArray | None, shape: tuple[int, ...], keys: int, is_causal: bool
) -> AnyArray:
    """It takes the fields of a `PrequantizedInt8Attention`."""
    like_result = cast(AnyArray, arrays[len(QuantizedQKV._fields)])
    return empty(shape, like_result.dtype, like=like_result)


@implementation(_attend)
def launch_attention(
    arrays: tuple[lw.Array | None, ...],
    attn_mask: lw.Array | None,
    keys: int,
    is_causal: bool,
    result: lw.Array,
    config: AttentionConfig | None = None,
) -> None:
    if not result.size:
        return
    *operands, _, lists, counts, biases = arrays
    qkv = QuantizedQKV._make(operands)
    heads, _, head_dim = qkv.q.shape
    lists, counts = (x and x.broadcast_to((*result.shape[:2], *x.shape[2:])) for x in (lists, counts))
    mask = biases or attn_mask
    mask = mask and mask.broadcast_to((*result.shape[:3], keys))
    mask_args = pack(MaskArgs, lists=lists, counts=counts, mask=mask, keys=keys, is_causal=is_causal)
    out = result.reshape(heads, *result.shape[2:])
    args = pack(AttentionArgs, qkv=qkv, mask=mask_args, out=out, heads_per_kv_head=heads // qkv.k.shape[0])
    target = lw.target_of(result)
    config = config or attention_config.choose(head_dim, heads, out.shape[1], mask is not None, is_causal, target)
    if config.uses_wgmma:
        hopper.launch(args, config, target)
    else:
        ampere.launch(args)


@lw.operator
def attend_with(quantized: PrequantizedInt8Attention, config: AttentionConfig) -> lw.Array:
    """`int8_attention_from_prequantized` with a given configuration, for tests and benchmarks."""
    arrays = cast("tuple[lw.Array, ...]", quantized.arrays)
    result = lw.empty(quantized.shape, arrays[len(QuantizedQKV._fields)].dtype, like=arrays[0])
    launch_attention(arrays, cast(lw.Array, quantized.attn_mask), quantized.keys, quantized.is_causal, result, config)
    return result


def prequantize_int8_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    *,
    scale: float | None = None,
    attn_mask: AnyArray | None = None,
    is_causal: bool = False,
) -> PrequantizedInt8Attention:
    """The first step of `int8_attention`. Its result holds nothing of `q`, `k` and `v`, which may then be freed.

    It may hold `attn_mask`, which must stay as it is until `int8_attention_from_prequantized` has run.
    """
    arrays = _quantize(q, k, v, scale, attn_mask, is_causal)
    *_, counts, _ = arrays
    kept_mask = attn_mask if counts is None else None
    return PrequantizedInt8Attention(arrays, kept_mask, tuple(q.shape), k.shape[2], bool(is_causal))


def int8_attention_from_prequantized(quantized: PrequantizedInt8Attention) -> Any:
    """The second step of `int8_attention`, on the result of `prequantize_int8_attention`. It gives the same bits."""
    if not isinstance(quantized, PrequantizedInt8Attention):
        raise TypeError(f"quantized must come from prequantize_int8_attention; found a {type(quantized).__name__}")
    return _attend(*quantized)


for _step in (prequantize_int8_attention, int8_attention_from_prequantized):
    _step.__module__ = "lanewise.ops"  # where pickle finds it, in every release


@operator(autocast=_QKV)
def int8_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    *,
    scale: float | None = None,
    attn_mask: AnyArray | None = None,
    is_causal: bool = False,
) -> AnyArray:
    """`softmax(q @ k.T * scale + attn_mask) @ v` with both MMAs in 8-bit integers, for arrays of [B, H, L, D].

    `k` and `v` may have fewer heads, which groups of adjacent query heads share. `scale` is by default D^-0.5, and D at
    most 256. `attn_mask` broadcasts to [B, H, Lq, Lk]: a boolean one is true where a query sees a key. With `is_causal`
    query i sees no key after i. A query that sees none gives zeros. The error is about 1.6% on normal inputs.
    """
    _require_attention(q, k, v, scale, attn_mask)
    return empty(q.shape, q.dtype, like=q)


@implementation(int8_attention)
def _launch_int8_attention(
    q: lw.Array,
    k: lw.Array,
    v: lw.Array,
    scale: float | None,
    attn_mask: lw.Array | None,
    is_causal: bool,
    result: lw.Array,
) -> None:
    arrays = _quantize(q, k, v, scale, attn_mask, is_causal)
    *_, counts, _ = arrays
    launch_attention(arrays, attn_mask if counts is None else None, k.shape[2], is_causal, result)
