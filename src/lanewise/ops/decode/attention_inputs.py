"""What lies between a decoder's QKV projection and its attention: the norms of Q and K, RoPE, and the cache's append.

A few adjacent lanes take a head. Each holds the same four channels of both halves, which RoPE turns into each other.
"""

from __future__ import annotations

import math
from operator import add
from typing import NamedTuple

import lanewise as lw
from lanewise.ops.common import pdl
from lanewise.ops.common.checks import FLOATS, output, require_array, require_finite
from lanewise.ops.common.reduce import butterfly, total
from lanewise.ops.common.results import AnyArray, round_up, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.decode.state import require_writable
from lanewise.ops.registry import implementation, operator

HEAD_UNIT = 16  # channels
_LARGEST_HEAD = 256
_MOST_SLOTS = 2**29
_VECTOR = 4
_MOST_THREADS = 256


def lanes_of_head(head_dim: int) -> int:
    return 1 << (head_dim // (2 * _VECTOR) - 1).bit_length()


class Inputs(NamedTuple):
    q: lw.Tensor  # [batch, ..., head, channel]
    k: lw.Tensor
    v: lw.Tensor
    k_cache: lw.Tensor  # [batch, head, slot, channel]
    v_cache: lw.Tensor
    positions: lw.Tensor
    first_slots: lw.Tensor | None
    cos: lw.Tensor | None
    sin: lw.Tensor | None
    q_weight: lw.Tensor | None
    k_weight: lw.Tensor | None
    eps: float
    head_dim: lw.Const

    def position(self, batch: lw.Scalar) -> lw.Value:
        """Kept far enough from the ends of i32 that sums of slots do not wrap."""
        return lw.clamp(self.positions[batch], -_MOST_SLOTS, _MOST_SLOTS)

    def first_slot(self, batch: lw.Scalar) -> lw.Scalar:
        return 0 if self.first_slots is None else lw.clamp(self.first_slots[batch], 0, _MOST_SLOTS)

    def has_slot(self, slot: lw.Value) -> lw.Value:
        return (slot >= 0) & (slot < self.k_cache.shape[2])


class HeadShare:
    """A thread's channels of any head of one token. Making it loads their angles and weights."""

    def __init__(self, inputs: Inputs, batch: lw.Scalar, slot: lw.Value) -> None:
        self._inputs = inputs
        self._lanes = lanes_of_head(inputs.head_dim)
        self.heads_at_once = lw.block.size // self._lanes
        self.head, lane = divmod(lw.block.rank, self._lanes)
        self._starts = [half * inputs.head_dim // 2 + lane * _VECTOR for half in (0, 1)]
        self._has_channels = self._starts[1] < inputs.head_dim
        if inputs.cos is not None and inputs.sin is not None:
            row = lw.maximum(slot - inputs.first_slot(batch), 0)
            self._has_angles = row < inputs.cos.shape[0]
            self._cos = self.load(inputs.cos[row], self._has_angles)
            self._sin = self.load(inputs.sin[row], self._has_angles)
        if inputs.q_weight is not None and inputs.k_weight is not None:
            self._q_weight = self.load(inputs.q_weight)
            self._k_weight = self.load(inputs.k_weight)

    def load(self, head: lw.Tensor, mask: lw.Value | bool = True) -> lw.Vector:
        return lw.vector(head[start : start + _VECTOR].load(mask=self._has_channels & mask) for start in self._starts)

    def store(self, values: lw.Vector, head: lw.Tensor, mask: lw.Value) -> None:
        for start, half in zip(self._starts, (values[:_VECTOR], values[_VECTOR:]), strict=True):
            head[start : start + _VECTOR].store(half, mask=self._has_channels & mask)

    def rotated(self, head: lw.Vector, is_key: lw.Value) -> lw.Vector:
        """By whole warps: the norm and then RoPE, in f32 and rounded once."""
        inputs = self._inputs
        x = lw.f32(head)
        inverse_rms: lw.Scalar = 1.0
        if inputs.q_weight is not None:
            square_sum = butterfly(total(x * x), add, self._lanes)
            inverse_rms = lw.rsqrt(square_sum * (1 / inputs.head_dim) + inputs.eps, fast=True)
            x *= lw.where(is_key, lw.f32(self._k_weight), lw.f32(self._q_weight))
        if inputs.cos is not None:
            x = x * lw.f32(self._cos) + lw.vector([-x[_VECTOR:], x[:_VECTOR]]) * lw.f32(self._sin)
            inverse_rms = lw.where(self._has_angles, inverse_rms, math.nan)
        return head.dtype(x * inverse_rms)


def require_inputs(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    positions: AnyArray,
    first_slots: AnyArray | None,
    tables: tuple[AnyArray | None, AnyArray | None],
    weights: tuple[AnyArray | None, AnyArray | None],
    eps: float,
) -> None:
    """For a `q` whose rank is already checked."""
    require_array("q", q, (lw.f16, lw.bf16))
    *tokens, heads, head_dim = q.shape
    if surely(head_dim % HEAD_UNIT != 0) or surely(head_dim > _LARGEST_HEAD) or surely(head_dim == 0):
        raise ValueError(f"the head size must be a multiple of {HEAD_UNIT} up to {_LARGEST_HEAD}; found {head_dim}")
    if k_cache.ndim != 4:
        raise ValueError(f"k_cache must have shape (B, Hkv, capacity, D); found {k_cache.shape}")
    _, kv_heads, capacity, _ = k_cache.shape
    if surely(capacity > _MOST_SLOTS):
        raise ValueError(f"a cache may have at most 2^29 slots; found {capacity}")
    if surely(kv_heads == 0) or surely(heads == 0) or surely(heads % kv_heads != 0):
        raise ValueError(f"the heads of q must be a multiple of those of k_cache; found {heads} and {kv_heads}")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        require_array(f"{name}_cache", cache, [q.dtype], (tokens[0], kv_heads, capacity, head_dim))
        require_array(name, new, [q.dtype], (*tokens, kv_heads, head_dim))
    require_array("positions", positions, [lw.i32], tokens[:1])
    require_array("first_slots", first_slots, [lw.i32], tokens[:1])
    for names, (first, second) in (("cos and sin", tables), ("q_weight and k_weight", weights)):
        if (first is None) != (second is None):
            raise ValueError(f"{names} must be given together")
    for name, table in zip(("cos", "sin"), tables, strict=True):
        rows = tables[0].shape[:1] if tables[0] is not None else ()
        require_array(name, table, FLOATS, (*rows, head_dim))
    for name, weight in zip(("q_weight", "k_weight"), weights, strict=True):
        require_array(name, weight, FLOATS, (head_dim,))
    require_finite("eps", eps, lowest=0)


def packed_inputs(*arrays: lw.Array | None, eps: float) -> Inputs:
    """From the arrays in the order of its fields."""
    fields = dict(zip(Inputs._fields, arrays, strict=False))
    given = {name: array for name, array in fields.items() if array is not None}
    require_writable(given, ("k_cache", "v_cache"))
    return pack(Inputs, **fields, eps=eps, head_dim=given["q"].shape[-1])


@lw.kernel
def rope_and_cache_kernel(inputs: Inputs, out: lw.Tensor) -> None:
    """A block takes a token."""
    batch, token = divmod(lw.block_idx.x, out.shape[1])
    q, k, v = (tensor[batch, token] for tensor in (inputs.q, inputs.k, inputs.v))
    pdl.wait_and_launch_dependents()
    slot = inputs.position(batch) + lw.i32(token)
    share = HeadShare(inputs, batch, slot)
    for first in range(0, len(q) + len(k), share.heads_at_once):
        head = first + share.head
        kv_head = head - len(q)
        is_query = kv_head < 0
        is_key = (kv_head >= 0) & (kv_head < len(k))
        value = share.load(v[kv_head], is_key)
        rotated = share.rotated(lw.where(is_key, share.load(k[kv_head], is_key), share.load(q[head], is_query)), is_key)
        share.store(rotated, out[batch, token, head], is_query)
        share.store(rotated, inputs.k_cache[batch, kv_head, slot], is_key & inputs.has_slot(slot))
        share.store(value, inputs.v_cache[batch, kv_head, slot], is_key & inputs.has_slot(slot))


@operator(in_place="q", mutates=("k_cache", "v_cache"))
def rope_and_cache(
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
    out: AnyArray | None = None,
) -> AnyArray:
    """Normalise and rotate the queries and keys of T tokens, put the keys and values in a cache, and give the queries.

    `q` is [B, T, H, D], and `k` and `v` are [B, T, Hkv, D]. Token `t` of row `b` takes the slot `positions[b] + t`,
    and is dropped if the cache lacks it. The rest is as for `decode_attention`. `out` may be `q` itself.
    """
    if q.ndim != 4:
        raise ValueError(f"q must have shape (B, T, H, D); found {q.shape}")
    require_inputs(q, k, v, k_cache, v_cache, positions, first_slots, (cos, sin), (q_weight, k_weight), eps)
    return output(out, q.shape, q.dtype, like=q)


@implementation(rope_and_cache)
def _launch_rope_and_cache(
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
    result: lw.Array,
) -> None:
    batch, tokens, heads, head_dim = q.shape
    target = lw.target_of(q)
    inputs = packed_inputs(q, k, v, k_cache, v_cache, positions, first_slots, cos, sin, q_weight, k_weight, eps=eps)
    threads = min(round_up((heads + k.shape[2]) * lanes_of_head(head_dim), target.warp_size), _MOST_THREADS)
    pdl.launch(rope_and_cache_kernel, target, batch * tokens, threads)(inputs, result)
