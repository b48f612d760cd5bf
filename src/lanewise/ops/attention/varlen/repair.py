"""Keeps a NaN or an infinity within its own sequence, and lets unused tokens hold anything.

A tile may hold several sequences. The weights between them are zeros, but 0 × NaN is NaN, and so an MMA spoils all its
rows alike. A warp therefore looks at one row in 16 of a result. Only if that is not finite does it make those rows
again, slowly, from nothing but the pairs that they see.

The gradient of a single score can be spoilt too, by an infinite or NaN product of a value and dO. That spoils one row
of dQ and one of dK, in every channel, so there the warp also looks at each row's first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.common import pdl
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.reduce import warp_any

_ROWS = 16
_WARPS = 8


class Pairs(NamedTuple):
    """Each result's term for one query and one key, by a warp. The arrays start with [head, token]."""

    q: lw.Tensor
    k: lw.Tensor
    v: lw.Tensor
    out: lw.Tensor
    lse: lw.Unaligned
    group: Divisor
    scale: float
    width: lw.Const  # a multiple of 32 that holds the channels
    grad_out: lw.Tensor | None = None
    grad_lse: lw.Unaligned | None = None

    def row(self, x: lw.Tensor, head: lw.Scalar, token: lw.Scalar) -> lw.Tile:
        return lw.f32(lw.warp.load(x[head, token].tile(self.width, 0), blocked(self.width, lw.warp.size)))

    def _key_row(self, x: lw.Tensor, head: lw.Scalar, key: lw.Scalar) -> lw.Tile:
        return self.row(x, self.group.divmod(head)[0], key)

    def _grad_row(self, head: lw.Scalar, query: lw.Scalar) -> lw.Tile:
        if self.grad_out is None:
            return lw.warp.full(0, lw.f32, blocked(self.width, lw.warp.size))
        return self.row(self.grad_out, head, query)

    def _weight(self, head: lw.Scalar, query: lw.Scalar, key: lw.Scalar) -> lw.Value:
        score: lw.Value = (self.row(self.q, head, query) * self._key_row(self.k, head, key)).sum()
        return lw.exp(score * self.scale - lw.f32(self.lse[head, query]))

    def _grad_score(self, head: lw.Scalar, query: lw.Scalar, key: lw.Scalar) -> lw.Value:
        difference = self._key_row(self.v, head, key) - self.row(self.out, head, query)
        grad: lw.Value = (self._grad_row(head, query) * difference).sum()
        if self.grad_lse is not None:
            grad += self.grad_lse[head, query]
        return self._weight(head, query, key) * grad * self.scale

    def of_out(self, head: lw.Scalar, query: lw.Scalar, key: lw.Scalar) -> lw.Tile:
        return self._key_row(self.v, head, key) * self._weight(head, query, key)

    def of_grad_q(self, head: lw.Scalar, query: lw.Scalar, key: lw.Scalar) -> lw.Tile:
        return self._key_row(self.k, head, key) * self._grad_score(head, query, key)

    def of_grad_k(self, head: lw.Scalar, key: lw.Scalar, query: lw.Scalar) -> lw.Tile:
        return self.row(self.q, head, query) * self._grad_score(head, query, key)

    def of_grad_v(self, head: lw.Scalar, key: lw.Scalar, query: lw.Scalar) -> lw.Tile:
        return self._grad_row(head, query) * self._weight(head, query, key)


def _is_spoilt(pairs: Pairs, result: lw.Tensor, head: lw.Scalar, first: lw.Scalar, by_row: bool) -> lw.Value:
    probes = pairs.row(result, head, first).regs
    if by_row:
        token = lw.minimum(first + lw.lane_idx % _ROWS, result.shape[1] - 1)
        probes = lw.vector([probes, lw.f32(result[head, token, 0])])
    return warp_any(~(abs(probes) < math.inf))


@lw.device
def _repair(
    pairs: Pairs, result: lw.Tensor, ranges: lw.Tensor, term: Callable[..., lw.Tile], by_row: bool = False
) -> None:
    """`term` takes a head of the queries, the result's token, and one that it sees."""
    heads, tokens, channels = result.shape
    run, head = divmod(lw.block_idx.x * _WARPS + lw.warp_idx, heads)
    first = run * _ROWS
    if first < tokens and _is_spoilt(pairs, result, head, first, by_row):
        if by_row:
            lw.warp.sync()  # as other lanes have read what these overwrite
        group = len(pairs.q) // heads
        for token in range(first, lw.minimum(first + _ROWS, tokens)):
            total = lw.warp.full(0, lw.f32, blocked(pairs.width, lw.warp.size))
            for other in range(ranges[0, token], ranges[1, token]):
                for query_head in range(head * group, (head + 1) * group):
                    total += term(query_head, token, other)
                if not warp_any((~lw.isnan(total) & (total.coords(0) < channels)).regs):
                    break  # which keeps a step quick in which everything overflowed
            total.store(result[head, token].tile(pairs.width, 0))


@lw.kernel
def repair_result(pairs: Pairs, query_ranges: lw.Unaligned) -> None:
    pdl.wait_and_launch_dependents()
    _repair(pairs, pairs.out, query_ranges, pairs.of_out)


@lw.kernel
def repair_gradients(
    pairs: Pairs,
    query_ranges: lw.Unaligned,
    key_ranges: lw.Unaligned,
    grad_q: lw.Tensor,
    grad_k: lw.Tensor,
    grad_v: lw.Tensor,
) -> None:
    pdl.wait_and_launch_dependents()
    _repair(pairs, grad_q, query_ranges, pairs.of_grad_q, by_row=True)
    _repair(pairs, grad_k, key_ranges, pairs.of_grad_k, by_row=True)
    _repair(pairs, grad_v, key_ranges, pairs.of_grad_v)


def configured(kernel: lw.Kernel, *results: lw.Array) -> lw.Launch:
    warps = max(x.shape[0] * lw.cdiv(x.shape[1], _ROWS) for x in results)
    return pdl.launch(kernel, lw.target_of(results[0]), lw.cdiv(warps, _WARPS), 32 * _WARPS)
