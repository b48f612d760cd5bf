"""`ops.int8_attention`, and its two steps as operators of their own."""

from __future__ import annotations

from typing import Literal, NamedTuple, cast, overload

import lanewise as lw
from lanewise.ops.attention import checks
from lanewise.ops.attention.int8 import config as int8_config
from lanewise.ops.attention.int8 import launch
from lanewise.ops.attention.int8.operands import QuantizedQKV, new_operands
from lanewise.ops.attention.launch import Inputs, attend, masks_for
from lanewise.ops.common import copies
from lanewise.ops.common.checks import require_array, require_finite
from lanewise.ops.common.results import AnyArray, axis_order, empty
from lanewise.ops.registry import implementation, operator

TOLERANCE = 0.04
_HIDING_BIAS = -9000.0  # as -10000 means to
_QKV = ("q", "k", "v")


class PrequantizedInt8Attention(NamedTuple):
    """What `prequantize_int8_attention` gives. Its fields are private, and may change with any version."""

    arrays: tuple[lw.ArrayLike, ...]  # as `_prequantize` returns them
    attn_mask: lw.ArrayLike | None
    block_mask: lw.ArrayLike | None
    shape: tuple[int, ...]  # of the queries
    keys: int
    is_causal: bool


def _require_attention(
    q: lw.ArrayLike,
    k: lw.ArrayLike,
    v: lw.ArrayLike,
    scale: float | None,
    masks: tuple[lw.ArrayLike | None, lw.ArrayLike | None],
    tolerance: float | None,
) -> None:
    checks.require_queries_and_keys(q, k)
    require_array("v", v, [q.dtype], k.shape)
    require_finite("scale", scale)
    require_finite("tolerance", tolerance, lowest=0)
    checks.require_masks(*masks, (*q.shape[:3], k.shape[2]))


def _uses_int8(
    q: lw.ArrayLike, k: lw.ArrayLike, attn_mask: lw.ArrayLike | None, is_causal: bool, block_mask: lw.ArrayLike | None
) -> int:
    """1 or 0. A mask that differs from query to query goes to the exact kernel, which skips more and masks faster."""
    mask = cast(lw.Array | None, attn_mask)
    if mask is not None and mask.ndim > 1 and mask.strides[-2] != 0 and mask.shape[-2] != 1:
        return 0
    return int8_config.pays(q.shape, k.shape, is_causal, block_mask is not None)


@lw.kernel
def mark_heads(is_exact: lw.Tensor, value: bool) -> None:
    for i in range(lw.thread_idx.x, is_exact.size, lw.block.size):
        is_exact[i] = value


def _new_result(q: AnyArray, keep_layout: bool) -> AnyArray:
    return empty(q.shape, q.dtype, like=q, order=axis_order(q) if keep_layout else None)


@operator(name="int8_attention", autocast=_QKV, later=("tolerance", "block_mask", "keep_layout"))
def _attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    scale: float | None,
    attn_mask: AnyArray | None,
    is_causal: bool,
    tolerance: float | None = TOLERANCE,
    block_mask: AnyArray | None = None,
    keep_layout: bool = False,
) -> AnyArray:
    _require_attention(q, k, v, scale, (attn_mask, block_mask), tolerance)
    return _new_result(q, keep_layout)


@operator(name="int8_attention_and_exact_heads", autocast=_QKV)
def _attention_and_exact_heads(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    scale: float | None,
    attn_mask: AnyArray | None,
    is_causal: bool,
    tolerance: float | None,
    block_mask: AnyArray | None,
    keep_layout: bool,
) -> tuple[AnyArray, AnyArray]:
    _require_attention(q, k, v, scale, (attn_mask, block_mask), tolerance)
    return _new_result(q, keep_layout), empty(q.shape[:2], lw.bool_, like=q)


@implementation(_attention)
@implementation(_attention_and_exact_heads)
def _launch_attention(
    q: lw.Array,
    k: lw.Array,
    v: lw.Array,
    scale: float | None,
    attn_mask: lw.Array | None,
    is_causal: bool,
    tolerance: float | None,
    block_mask: lw.Array | None,
    result: lw.Array | tuple[lw.Array, lw.Array],
) -> None:
    checks.require_chip("int8_attention", q)
    out, is_exact = result if isinstance(result, tuple) else (result, None)
    uses_int8 = bool(_uses_int8(q, k, attn_mask, is_causal, block_mask))
    if is_exact is not None and not (uses_int8 and tolerance is not None):
        mark_heads[1, 256](is_exact.reshape(-1), not uses_int8)
    if not out.size:
        return
    inputs = Inputs.of((q, k, v), scale, (None, 0 if is_causal else None), attn_mask, block_mask, _HIDING_BIAS)
    if not uses_int8:
        attend(inputs, out)
        return
    qkv = QuantizedQKV._make(new_operands(q, k))
    if tolerance is None:
        launch.quantize_inputs(inputs, qkv)
        launch.attend_unchecked(qkv, inputs.mask, inputs.block_mask, out)
    else:
        launch.attend_checked(inputs, qkv, tolerance, out, is_exact or lw.empty(q.shape[:2], lw.bool_, like=q))


def _without_causal_bias(
    attn_mask: AnyArray | None, is_causal: bool, q: AnyArray, k: AnyArray
) -> tuple[AnyArray | None, bool]:
    """The mask and `is_causal` that stand for one of PyTorch's causal biases."""
    diagonal = checks.causal_diagonal(attn_mask, q, k)
    if diagonal is None:
        return attn_mask, is_causal
    if diagonal == 0:
        return None, True
    import torch

    return torch.Tensor.new_ones(q, (q.shape[-2], k.shape[-2]), dtype=torch.bool).tril(diagonal), is_causal


@overload
def int8_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    *,
    scale: float | None = None,
    attn_mask: AnyArray | None = None,
    is_causal: bool = False,
    tolerance: float | None = TOLERANCE,
    block_mask: AnyArray | None = None,
    keep_layout: bool = False,
    return_exact_heads: Literal[False] = False,
) -> AnyArray: ...


@overload
def int8_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    *,
    scale: float | None = None,
    attn_mask: AnyArray | None = None,
    is_causal: bool = False,
    tolerance: float | None = TOLERANCE,
    block_mask: AnyArray | None = None,
    keep_layout: bool = False,
    return_exact_heads: Literal[True],
) -> tuple[AnyArray, AnyArray]: ...


def int8_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    *,
    scale: float | None = None,
    attn_mask: AnyArray | None = None,
    is_causal: bool = False,
    tolerance: float | None = TOLERANCE,
    block_mask: AnyArray | None = None,
    keep_layout: bool = False,
    return_exact_heads: bool = False,
) -> AnyArray | tuple[AnyArray, AnyArray]:
    """`softmax(q @ k.T * scale + attn_mask) @ v` for arrays of [B, H, L, D], in INT8 where that is good enough.

    Each head's error is checked on the GPU, and one that would pass `tolerance` gets the exact kernel's result; None
    skips the check. So do all heads where INT8 would be no faster. With `return_exact_heads` the result is a pair,
    whose second is a boolean [B, H] that says which heads those were.

    `k` and `v` may have fewer heads, which groups of adjacent query heads share. `scale` is by default D^-0.5, and D at
    most 256. `attn_mask` broadcasts to [B, H, Lq, Lk]: a boolean one is true where a query sees a key. With `is_causal`
    query i sees no key after i. `block_mask` keeps blocks of 128 queries by 128 keys. One that sees none gives zeros.
    The result is row-major, or with `keep_layout` has the order of axes that `q` has in memory.
    """
    attn_mask, is_causal = _without_causal_bias(attn_mask, is_causal, q, k)
    attention = _attention_and_exact_heads if return_exact_heads else _attention
    return attention(q, k, v, scale, attn_mask, is_causal, tolerance, block_mask, keep_layout)


@operator(name="prequantize_int8_attention", autocast=_QKV)
def _prequantize(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    scale: float | None,
    attn_mask: AnyArray | None,
    is_causal: bool,
    tolerance: float | None,
    block_mask: AnyArray | None,
) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray, AnyArray, AnyArray, AnyArray]:
    """The fields of `QuantizedQKV`, and the whole result. One or the other is empty."""
    _require_attention(q, k, v, scale, (attn_mask, block_mask), tolerance)
    is_put_off = _uses_int8(q, k, attn_mask, is_causal, block_mask) if tolerance is None else 0
    batch, *rest = q.shape
    return *new_operands(q, k, batch * is_put_off), empty((batch * (1 - is_put_off), *rest), q.dtype, like=q)


@implementation(_prequantize)
def _launch_prequantize(
    q: lw.Array,
    k: lw.Array,
    v: lw.Array,
    scale: float | None,
    attn_mask: lw.Array | None,
    is_causal: bool,
    tolerance: float | None,
    block_mask: lw.Array | None,
    result: tuple[lw.Array, ...],
) -> None:
    *operands, out = result
    if out.shape == q.shape:
        _launch_attention(q, k, v, scale, attn_mask, is_causal, tolerance, block_mask, out)
        return
    checks.require_chip("int8_attention", q)
    inputs = Inputs.of((q, k, v), scale, (None, 0 if is_causal else None), attn_mask, block_mask, _HIDING_BIAS)
    launch.quantize_inputs(inputs, QuantizedQKV._make(operands))


@operator(name="int8_attention_from_prequantized")
def _from_prequantized(
    arrays: tuple[AnyArray, ...],
    attn_mask: AnyArray | None,
    block_mask: AnyArray | None,
    shape: tuple[int, ...],
    keys: int,
    is_causal: bool,
) -> AnyArray:
    return empty(shape, arrays[-1].dtype, like=arrays[-1])


@implementation(_from_prequantized)
def _launch_from_prequantized(
    arrays: tuple[lw.Array, ...],
    attn_mask: lw.Array | None,
    block_mask: lw.Array | None,
    keys: int,
    is_causal: bool,
    result: lw.Array,
) -> None:
    *operands, finished = arrays
    if finished.shape == result.shape:
        copies.copy(finished, result)
    else:
        band = None, 0 if is_causal else None
        masks = masks_for((*result.shape[:3], keys), band, attn_mask, block_mask, _HIDING_BIAS)
        launch.attend_unchecked(QuantizedQKV._make(operands), *masks, result)


def prequantize_int8_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    *,
    scale: float | None = None,
    attn_mask: AnyArray | None = None,
    is_causal: bool = False,
    tolerance: float | None = TOLERANCE,
    block_mask: AnyArray | None = None,
) -> PrequantizedInt8Attention:
    """The first step of `int8_attention`. Its result holds nothing of `q`, `k` and `v`, which may then be freed.

    The check and the exact kernel need those, so this step does all the work unless `tolerance` is None and INT8 pays.
    Its result may hold the masks, which must stay as they are until `int8_attention_from_prequantized` has run.
    """
    attn_mask, is_causal = _without_causal_bias(attn_mask, is_causal, q, k)
    arrays = _prequantize(q, k, v, scale, attn_mask, is_causal, tolerance, block_mask)
    return PrequantizedInt8Attention(arrays, attn_mask, block_mask, tuple(q.shape), k.shape[2], bool(is_causal))


def int8_attention_from_prequantized(quantized: PrequantizedInt8Attention) -> lw.ArrayLike:
    """The second step of `int8_attention`, on the result of `prequantize_int8_attention`. It gives the same bits."""
    if not isinstance(quantized, PrequantizedInt8Attention):
        raise TypeError(f"quantized must come from prequantize_int8_attention; found a {type(quantized).__name__}")
    return _from_prequantized(*quantized)
