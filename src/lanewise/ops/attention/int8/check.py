"""Finds the heads whose error passes the tolerance. That is the root mean square of the rows' relative errors.

The exact kernel runs on a sample of the queries, and those rows are compared. A sample can miss a few rows whose errors
are huge, so a head is first charged for each query and each value that is quantised far too coarsely. That needs no
attention, so a head that fails by its charges alone never runs in INT8.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.attention.config import WARPGROUP_M
from lanewise.ops.attention.int8.operands import GROUP
from lanewise.ops.attention.masks import Sample
from lanewise.ops.attention.split_kv import Partials
from lanewise.ops.common import pdl
from lanewise.ops.common.reduce import total, warp_sum
from lanewise.ops.common.results import round_up

GROSS = 2.5  # times the tolerance: a smaller error of one query or value is left to the sample
_LONGEST_RUN = 128  # of queries, from which one is sampled
_ROW_WARPS = 4
_JUDGING_THREADS = 1024
_EARLY_MARGIN = 1.25  # on the tolerance, for the few samples among the early queries
_INTEGER_RMS = 56  # of a quantised query and of a key, added in squares
_NOT_COMPARED = -1.0


class Check(NamedTuple):
    """Where batch and head are one axis, it is the first."""

    tolerance: float
    sample: Sample
    q: lw.Tensor
    sampled_q: lw.Tensor
    exact: Partials  # of the sample
    out: lw.Tensor
    q_scales: lw.Tensor
    k_scales: lw.Tensor  # [K head, group]
    coarse_values: lw.Tensor  # [K head, ...], as `quantize` writes them
    keys: int
    charges: lw.Tensor  # [head, row]: a run's part of what the sample may miss of the mean squared error
    errors: lw.Tensor  # [head, row], squared
    is_exact: lw.Tensor  # [head]
    passing: lw.Tensor  # how many heads go on in INT8, and their numbers
    failing: lw.Tensor  # the same, of those that the exact kernel does


def sample_of(queries: int) -> tuple[Sample, int]:
    """It also gives the number of its rows."""
    rows = min(round_up(lw.cdiv(queries, _LONGEST_RUN), WARPGROUP_M), queries)
    return Sample(*divmod(queries, rows)), rows


def _own_row(check: Check) -> tuple[lw.Value, lw.Value, tuple[lw.Value, lw.Value]]:
    """This warp's head and row of the sample, and that head as a batch and a head."""
    head, row = divmod(lw.i32(lw.block_idx.x) * _ROW_WARPS + lw.warp_idx, lw.i32(check.errors.shape[1]))
    return head, row, divmod(head, lw.i32(check.out.shape[1]))


@lw.device
def _sum_of(values: lw.Tensor, power: int = 1) -> lw.Value:
    """By one warp."""
    partial = lw.f32(0)
    for i in range(lw.lane_idx, lw.cdiv(len(values), 8), lw.warp.size):
        partial += total(values.tile(8, i).load() ** power)
    return warp_sum(partial)


def _noisy_logits(check: Check, head: lw.Value, kv_head: lw.Value, row: lw.Value, head_dim: int) -> lw.Value:
    """The sum over a run of the squared noise of the queries' logits, where that is gross.

    A query is taken to attend to typical keys, or to those at its own place in the sequence if they are coarser.
    """
    k_scales = check.k_scales[kv_head]
    groups = lw.cdiv(check.keys, GROUP)
    queries = check.sample.start(row) + lw.vector(range(0, _LONGEST_RUN, lw.warp.size), lw.i32) + lw.lane_idx
    is_in_run = queries < check.sample.start(row + 1)
    own_groups = lw.minimum(lw.i32(lw.f32(queries) * (lw.f32(groups) / lw.f32(check.out.shape[2]))), groups - 1)
    own_k_scales = lw.vector(k_scales[group] for group in own_groups)
    q_scales = lw.vector(check.q_scales.at(head, x).load(mask=flag) for x, flag in zip(queries, is_in_run, strict=True))
    typical_scale = lw.sqrt(_sum_of(k_scales[:groups], power=2) / lw.f32(groups))
    noise = q_scales * lw.maximum(own_k_scales, typical_scale) * (_INTEGER_RMS * math.log(2) * math.sqrt(head_dim / 12))
    return warp_sum(total(lw.where(noise <= GROSS * check.tolerance, 0.0, lw.minimum(noise**2, 2.0))))


@lw.kernel
def screen_runs(check: Check, *, HEAD_DIM: lw.Const) -> None:
    """A warp takes a run of queries: it copies the sampled one, and finds the run's charges."""
    head, row, place = _own_row(check)
    pdl.wait_and_launch_dependents()
    if head < len(check.errors):
        source = check.q[(*place, check.sample.query(row, *place))]
        query = lw.warp.load(source.tile(HEAD_DIM, 0), blocked(HEAD_DIM, lw.warp.size, vector=HEAD_DIM // lw.warp.size))
        kv_head = head // lw.i32(len(check.q_scales) // len(check.k_scales))
        share = lw.cdiv(check.coarse_values.shape[1], check.errors.shape[1])
        coarse = _sum_of(check.coarse_values[kv_head, row * share : (row + 1) * share]) / lw.f32(check.keys)
        charge = coarse + _noisy_logits(check, head, kv_head, row, HEAD_DIM) / lw.f32(check.out.shape[2])
        query.store(check.sampled_q[(*place, row)].tile(HEAD_DIM, 0))
        if lw.warp.leader:
            check.charges[head, row] = charge
            check.errors[head, row] = _NOT_COMPARED


@lw.kernel
def compare_rows(check: Check, first_query: int, end_query: int) -> None:
    """A warp takes a row of the sample, if it is among these queries."""
    head, row, place = _own_row(check)
    query = check.sample.query(row, *place)
    pdl.wait_and_launch_dependents()
    if head < len(check.errors) and first_query <= query < end_query and not check.is_exact[head]:
        exact, _ = check.exact.merged(*place, row)
        found = lw.f32(lw.warp.load(check.out[(*place, query)].tile(exact.shape, 0), exact))
        unit = 1 / lw.maximum(abs(exact).max(), 2.0**-120)  # or the squares could overflow
        difference = (((found - exact) * unit) ** 2).sum()
        error = lw.where(difference == 0, 0.0, difference / ((exact * unit) ** 2).sum())
        check.errors.at(head, row).store(error, mask=lw.warp.leader)


@lw.kernel
def judge_heads(check: Check, margin: float, is_first: bool) -> None:
    """One block, in which a warp takes a head. It lists them all anew."""
    counts = lw.shared(lw.i32, 2)
    counts.store(0, mask=lw.block.leader)
    lw.block.sync()
    pdl.wait_and_launch_dependents()
    for head in range(lw.warp_idx, len(check.errors), lw.warp.count):
        sums = lw.vector([0.0] * 3, lw.f32)
        for i in range(lw.lane_idx, lw.cdiv(check.errors.shape[1], 4), lw.warp.size):
            errors = check.errors[head].tile(4, i).load(fill=_NOT_COMPARED)
            is_compared = errors != _NOT_COMPARED
            terms = check.charges[head].tile(4, i).load(), lw.where(is_compared, errors, 0.0), lw.f32(is_compared)
            sums += lw.vector(total(term) for term in terms)
        charge, sampled, compared = warp_sum(sums)
        if lw.warp.leader:
            passes = charge + sampled / (lw.maximum(compared, 1.0) * margin**2) <= check.tolerance**2  # a NaN does not
            passes &= is_first or not check.is_exact[head]
            check.is_exact[head] = ~passes
            place = 1 + lw.atomic_add(counts, lw.i32(passes), 1)
            check.passing.at(place).store(head, mask=passes)
            check.failing.at(place).store(head, mask=~passes)
    lw.block.sync()
    if lw.block.leader:
        check.failing[0] = counts[0]
        check.passing[0] = counts[1]


def _by_row(kernel: lw.Kernel, check: Check, target: lw.Target) -> lw.Launch:
    return pdl.launch(kernel, target, lw.cdiv(check.errors.size, _ROW_WARPS), 32 * _ROW_WARPS)


def screen(check: Check, head_dim: int, target: lw.Target) -> None:
    _by_row(screen_runs, check, target)(check, HEAD_DIM=head_dim)
    pdl.launch(judge_heads, target, 1, _JUDGING_THREADS)(check, 1.0, True)


def compare(check: Check, queries: range, target: lw.Target) -> None:
    """The results for these queries are there now, and those for later ones were compared before."""
    _by_row(compare_rows, check, target)(check, queries.start, queries.stop)
    pdl.launch(judge_heads, target, 1, _JUDGING_THREADS)(check, _EARLY_MARGIN if queries.start else 1.0, False)
