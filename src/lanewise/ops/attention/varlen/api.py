"""`ops.varlen_attention`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import lanewise as lw
from lanewise.ops.attention import checks
from lanewise.ops.attention.backward.clearing import clear
from lanewise.ops.attention.backward.launch import Results, differentiate
from lanewise.ops.attention.config import padded
from lanewise.ops.attention.launch import Inputs, attend
from lanewise.ops.attention.shapes import HIDING_BIAS, empty_as
from lanewise.ops.attention.varlen import repair
from lanewise.ops.attention.varlen.ranges import ranges_of
from lanewise.ops.common.checks import require_array, require_finite
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.results import AnyArray, empty, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.registry import backward, implementation, operator

if TYPE_CHECKING:
    import torch

_NAMES = ("query", "key", "value")
_INTEGERS = (lw.i32, lw.i64)


class AuxRequest(Protocol):
    """As `torch.nn.attention.varlen.AuxRequest`."""

    @property
    def lse(self) -> bool: ...


def _require_sequences(
    query: AnyArray, key: AnyArray, value: AnyArray, cu_seq_q: AnyArray, cu_seq_k: AnyArray, scale: float | None
) -> None:
    for name, x in zip(_NAMES, (query, key, value), strict=True):
        if x.ndim != 3 or surely(x.shape[0] > checks.LONGEST):
            raise ValueError(f"{name} must be [tokens up to 2^30, heads, head size]; found {x.shape}")
    checks.require_operands(query, key, value)
    require_array("value", value, [query.dtype], (*key.shape[:2], value.shape[2]))
    checks.require_grouped_heads("query key", query.shape[1], key.shape[1])
    if cu_seq_q.ndim != 1 or surely(cu_seq_q.shape[0] < 1):
        raise ValueError(f"cu_seq_q must be [sequences + 1]; found {cu_seq_q.shape}")
    require_array("cu_seq_q", cu_seq_q, _INTEGERS)
    require_array("cu_seq_k", cu_seq_k, _INTEGERS, cu_seq_q.shape)
    require_finite("scale", scale)


def _by_head(x: lw.Array) -> lw.Array:
    return x.permute(1, 0, 2)


def _as_one_sequence(query: lw.Array, key: lw.Array, value: lw.Array, scale: float | None) -> Inputs:
    q, k, v = (_by_head(x)[None] for x in (query, key, value))
    return Inputs.of((q, k, v), scale, (None, None), None, None, HIDING_BIAS)


def _pairs(inputs: Inputs, out: lw.Array, lse: lw.Array, **gradients: lw.Array | None) -> repair.Pairs:
    q, k, v = (x[0] for x in inputs[:3])
    sizes = {"group": Divisor.of(q.shape[0] // k.shape[0]), "width": padded(max(q.shape[2], v.shape[2]))}
    return pack(repair.Pairs, q=q, k=k, v=v, out=out, lse=lse, scale=inputs.scale, **sizes, **gradients)


@operator(name="varlen_attention", autocast=_NAMES)
def packed_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    cu_seq_q: AnyArray,
    cu_seq_k: AnyArray,
    scale: float | None,
    window_left: int,
    window_right: int,
    seqused_k: AnyArray | None,
) -> tuple[AnyArray, AnyArray]:
    _require_sequences(query, key, value, cu_seq_q, cu_seq_k, scale)
    require_array("seqused_k", seqused_k, _INTEGERS, (cu_seq_q.shape[0] - 1,))
    tokens, heads, _ = query.shape
    return empty_as(query, (tokens, heads, value.shape[2])), empty((heads, tokens), lw.f32, like=query)


@implementation(packed_attention)
def _launch_packed_attention(
    query: lw.Array,
    key: lw.Array,
    value: lw.Array,
    cu_seq_q: lw.Array,
    cu_seq_k: lw.Array,
    scale: float | None,
    window_left: int,
    window_right: int,
    seqused_k: lw.Array | None,
    result: tuple[lw.Array, lw.Array],
) -> None:
    checks.require_chip("varlen_attention", query)
    out, lse = _by_head(result[0]), result[1]
    if not out.size:
        return
    if cu_seq_q.size == 1 or not key.size:
        attend(_as_one_sequence(query, key[:0], value[:0], scale), out[None], lse[None])
        return
    tokens = query.shape[0], key.shape[0]
    ranges, _ = ranges_of((cu_seq_q, cu_seq_k), tokens, (window_left, window_right), seqused_k)
    inputs = _as_one_sequence(query, key, value, scale)
    attend(inputs._replace(mask=pack(inputs.mask._replace, ranges=ranges)), out[None], lse[None])
    repair.configured(repair.repair_result, out)(_pairs(inputs, out, lse), ranges)


@operator(name="varlen_attention_backward")
def packed_attention_backward(
    grad: AnyArray | None,
    grad_lse: AnyArray | None,
    output: AnyArray,
    lse: AnyArray,
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    cu_seq_q: AnyArray,
    cu_seq_k: AnyArray,
    scale: float | None,
    window_left: int,
    window_right: int,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    _require_sequences(query, key, value, cu_seq_q, cu_seq_k, scale)
    tokens, heads, _ = query.shape
    checks.require_results(grad, grad_lse, output, lse, query.dtype, (tokens, heads, value.shape[2]), (heads, tokens))
    return empty_as(query, query.shape), empty_as(key, key.shape), empty_as(value, value.shape)


@implementation(packed_attention_backward)
def _launch_packed_attention_backward(
    grad: lw.Array | None,
    grad_lse: lw.Array | None,
    output: lw.Array,
    lse: lw.Array,
    query: lw.Array,
    key: lw.Array,
    value: lw.Array,
    cu_seq_q: lw.Array,
    cu_seq_k: lw.Array,
    scale: float | None,
    window_left: int,
    window_right: int,
    result: tuple[lw.Array, lw.Array, lw.Array],
) -> None:
    checks.require_chip("varlen_attention", query)
    if cu_seq_q.size == 1 or not query.size or not key.size:
        clear(*result)
        return
    tokens = query.shape[0], key.shape[0]
    ranges, key_ranges = ranges_of((cu_seq_q, cu_seq_k), tokens, (window_left, window_right), wants_keys=True)
    inputs = _as_one_sequence(query, key, value, scale)
    out, grad_out = _by_head(output), grad and _by_head(grad)
    grad_q, grad_k, grad_v = map(_by_head, result)
    results = Results(out[None], lse[None], grad_out and grad_out[None], grad_lse and grad_lse[None])
    masked = inputs._replace(mask=pack(inputs.mask._replace, ranges=ranges))
    differentiate(masked, results, grad_q[None], grad_k[None], grad_v[None], key_ranges)
    pairs = _pairs(inputs, out, lse, grad_out=grad_out, grad_lse=grad_lse)
    repair.configured(repair.repair_gradients, grad_q, grad_k)(pairs, ranges, key_ranges, grad_q, grad_k, grad_v)


def _saved(seqused_k: torch.Tensor | None, result: tuple[torch.Tensor, torch.Tensor]) -> dict[str, object]:
    if seqused_k is not None:
        raise ValueError("seqused_k is for inference, as in PyTorch; call varlen_attention under torch.no_grad()")
    return {"out": result[0], "lse": result[1]}


@backward(packed_attention, saves=_saved)
def _packed_attention_gradients(
    grad: tuple[AnyArray | None, AnyArray | None],
    out: AnyArray,
    lse: AnyArray,
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    cu_seq_q: AnyArray,
    cu_seq_k: AnyArray,
    scale: float | None,
    window_left: int,
    window_right: int,
) -> dict[str, AnyArray]:
    window = window_left, window_right
    found = packed_attention_backward(*grad, out, lse, query, key, value, cu_seq_q, cu_seq_k, scale, *window)
    return dict(zip(_NAMES, found, strict=True))


def varlen_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    cu_seq_q: AnyArray,
    cu_seq_k: AnyArray,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: AnyArray | None = None,
    block_table: None = None,
    num_splits: None = None,
) -> AnyArray | tuple[AnyArray, AnyArray]:
    """Attention within each of some packed sequences, with the arguments of PyTorch's `varlen_attn`.

    `query`, `key` and `value` are f16 or bf16, shaped [tokens, heads, head size]. Sequence i has the queries from
    `cu_seq_q[i]` up to `cu_seq_q[i + 1]`, and the keys likewise. `window_size=(-1, 0)` is causal. With `return_aux.lse`
    the result is a pair, whose second is the log-sum-exp, [heads, tokens]. `max_q` and `max_k` are not
    needed. There is no `block_table` and no `num_splits`.
    """
    if block_table is not None:
        raise ValueError("varlen_attention takes no block_table; gather the pages into [tokens, heads, head size]")
    if num_splits is not None:
        raise ValueError("varlen_attention takes no num_splits: a sequence's last bits depend on its place in the pack")
    left, right = checks.window_sides("window_size", window_size)
    if not enable_gqa and query.ndim == key.ndim == 3 and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}; for groups, pass enable_gqa=True")
    out, lse = packed_attention(query, key, value, cu_seq_q, cu_seq_k, scale, left, right, seqused_k)
    return (out, lse) if return_aux is not None and return_aux.lse else out
