"""The checks that the attention operators share."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.masks import MASK_BLOCK
from lanewise.ops.common.checks import FLOATS, require_array
from lanewise.ops.common.results import round_up, surely

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

LONGEST = 2**30  # of the queries and of the keys
WIDEST = 256  # of a head


def require_head_size(name: str, x: lw.ArrayLike) -> None:
    if not 1 <= x.shape[-1] <= WIDEST:
        raise ValueError(f"{name} must have a head size from 1 to {WIDEST}; found {x.shape[-1]}")


def require_grouped_heads(names: str, heads: int, kv_heads: int) -> None:
    if surely(heads != 0) if surely(kv_heads == 0) else surely(heads % kv_heads != 0):
        q, k = names.split()
        raise ValueError(f"{q}'s {heads} heads must be a multiple of {k}'s {kv_heads}")


def require_queries_and_keys(q: lw.ArrayLike, k: lw.ArrayLike) -> None:
    """Of [B, H, L, D], in any of the three types."""
    require_array("q", q, FLOATS)
    for name, x in (("q", q), ("k", k)):
        if x.ndim != 4 or surely(x.shape[2] > LONGEST):
            raise ValueError(f"{name} must be [batch, heads, length up to 2^30, head size]; found {x.shape}")
    require_head_size("q", q)
    require_array("k", k, [q.dtype], (q.shape[0], *k.shape[1:3], q.shape[3]))
    require_grouped_heads("q k", q.shape[1], k.shape[1])


def require_operands(query: lw.ArrayLike, key: lw.ArrayLike, value: lw.ArrayLike) -> None:
    """Of exact attention, in their last two axes."""
    require_array("query", query, (lw.f16, lw.bf16))
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_array(name, x, [query.dtype])
        if x.ndim < 2 or surely(x.shape[-2] > LONGEST):
            raise ValueError(f"{name} must be [..., length up to 2^30, head size]; found {x.shape}")
        require_head_size(name, x)
    require_array("key", key, [query.dtype], (*key.shape[:-1], query.shape[-1]))
    require_array("value", value, [query.dtype], (*value.shape[:-2], key.shape[-2], value.shape[-1]))


def require_results(
    grad: lw.ArrayLike | None,
    grad_lse: lw.ArrayLike | None,
    output: lw.ArrayLike,
    lse: lw.ArrayLike,
    dtype: object,
    shape: Sequence[int],
    lse_shape: Sequence[int],
) -> None:
    """The results of a forward pass, and their gradients."""
    require_array("output", output, [dtype], shape)
    require_array("grad", grad, [dtype], shape)
    require_array("lse", lse, [lw.f32], lse_shape)
    require_array("grad_lse", grad_lse, [lw.f32], lse_shape)


def require_dropout(dropout_p: float, seeds: lw.ArrayLike | None, heads: Sequence[int]) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1; found {dropout_p}")
    if dropout_p and seeds is None:
        raise ValueError("dropout needs seeds")
    require_array("seeds", seeds, [lw.i64], heads)


def any_requires_grad(query: object, key: object, value: object) -> bool:
    return (
        getattr(query, "requires_grad", False)
        or getattr(key, "requires_grad", False)
        or getattr(value, "requires_grad", False)
    )


def _require_broadcasts(name: str, mask: lw.ArrayLike, full: Sequence[int]) -> None:
    pairs = zip(mask.shape[::-1], full[::-1], strict=False)
    if mask.ndim > len(full) or any(surely(n != 1) and surely(n != most) for n, most in pairs):
        raise ValueError(f"{name} must broadcast to {tuple(full)}; found {mask.shape}")


def require_masks(attn_mask: lw.ArrayLike | None, block_mask: lw.ArrayLike | None, scores: Sequence[int]) -> None:
    """`scores` is the shape [..., queries, keys]."""
    if attn_mask is not None:
        require_array("attn_mask", attn_mask, (lw.bool_, *FLOATS))
        _require_broadcasts("attn_mask", attn_mask, scores)
    if block_mask is not None:
        require_array("block_mask", block_mask, [lw.bool_])
        _require_broadcasts("block_mask", block_mask, (*scores[:-2], *map(mask_blocks, scores[-2:])))


def mask_blocks(length: int) -> int:
    return round_up(length, MASK_BLOCK) // MASK_BLOCK


def require_chip(operator: str, q: lw.Array) -> None:
    if not (target := lw.target_of(q)).supports(nv.cp_async):
        raise ValueError(f"the query is on an {target.name} GPU, and {operator} needs sm_80 or later")


def causal_diagonal(attn_mask: object, q: lw.ArrayLike, k: lw.ArrayLike) -> int | None:
    """If the mask is one of PyTorch's causal biases, the last key that the first query sees."""
    if attn_mask is None or type(attn_mask).__name__ != "CausalBias":
        return None
    bias = cast("CausalBias", attn_mask)
    queries = q.shape[-2]
    keys = k.shape[-2]
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        lengths = f"{bias.seq_len_q} queries and {bias.seq_len_kv} keys"
        raise ValueError(f"attn_mask is for {lengths}, but there are {queries} and {keys}")
    return keys - queries if bias.variant == type(bias.variant).LOWER_RIGHT else 0


def window_sides(name: str, window: object) -> tuple[int, int]:
    """-1 is no limit."""
    if not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise TypeError(f"{name} must be a pair (left, right); found {window!r}")
    left, right = (-1 if side is None else side for side in window)
    if not (isinstance(left, Integral) and isinstance(right, Integral) and min(int(left), int(right)) >= -1):
        raise ValueError(f"each side of {name} must be a number of keys, or -1 or None for no limit; found {window!r}")
    return int(left), int(right)
