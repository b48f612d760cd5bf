"""The choice of a token from one row of logits, by one cluster, with no sort.

Greedy choice is an argmax. So is a draw, of the scores plus Gumbel noise, over the tokens that are kept. Top-k finds
its threshold by a radix select. Top-p needs none: if the winner lies outside the nucleus, so does all that ranks below
it, and the tokens above it race again with the same noise. That takes about `1 + ln(1 / p)` races on average.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.common.cluster import cluster_sync_relaxed
from lanewise.ops.common.reduce import total
from lanewise.ops.decode.sampling_reduce import AllReduce
from lanewise.ops.decode.sampling_select import RadixSelect, ordered, unordered

VECTOR = 8
_ALL_BITS = 2**32 - 1
_STEP_SHIFT = 40  # in a random number's offset, above the row and the token

State = TypeVar("State")


class Settings(NamedTuple):
    """What is None is not applied, and costs nothing."""

    logits: lw.Tensor
    steps: lw.Tensor | None
    seen: lw.Tensor | None
    penalty: float
    suppressed: lw.Tensor | None
    suppress_until: lw.Tensor | None
    seed: lw.Tensor | None
    noise: lw.Tensor | None
    inverse_temperature: float
    top_k: int | None
    top_p: float | None
    chunk: lw.Const  # tokens that a cluster's registers hold
    has_more_chunks: lw.Const


class Chunk(NamedTuple):
    """A thread's tokens. Those past the vocabulary score -inf."""

    tokens: lw.Vector
    scores: lw.Vector  # before the temperature, which keeps their order
    raced: lw.Vector  # what the winner has most of


def _exponential(bits: lw.Vector) -> lw.Vector:
    """Winners have small numbers, where a fast logarithm is too coarse and the series is not."""
    u = lw.minimum((lw.f32(bits) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return lw.where(u < 1 / 64, u * (1 + u * (0.5 + u * (1 / 3))), -lw.log(1 - u, fast=True))


@lw.device
def _penalised(score: lw.Value, is_seen: lw.Value, penalty: lw.Scalar) -> lw.Value:
    if is_seen:  # seldom, and an exact division is long
        return lw.where(score < 0, score * penalty, score / penalty)
    return score


class Row:
    """A row's scores. One chunk stays in registers. If there are more, each pass over the row makes them anew."""

    def __init__(self, settings: Settings, row: lw.Scalar) -> None:
        self._settings = settings
        self._row = row
        if settings.suppressed is not None and lw.target_of().supports(nv.prefetch):
            nv.prefetch(settings.suppressed, level="L1")
        self.step = lw.i32(0) if settings.steps is None else settings.steps[row]
        self._until = None if settings.suppress_until is None else settings.suppress_until[row]
        self._seed = None if settings.seed is None else settings.seed[0]
        self._held = None if settings.has_more_chunks else self._chunk(0)

    @lw.device
    def _chunk(self, i: lw.Scalar) -> Chunk:
        settings = self._settings
        layout = blocked(settings.chunk, lw.cluster.size, vector=VECTOR)

        def load(tensor: lw.Tensor, fill: float) -> lw.Tile:
            return lw.cluster.load(tensor[self._row].tile(settings.chunk, i), layout, fill=fill)

        logits = load(settings.logits, -math.inf)
        seen = None if settings.seen is None else load(settings.seen, 0).regs
        noise = None if settings.noise is None else load(settings.noise, 1).regs
        tokens = logits.coords(0).regs + i * settings.chunk
        if self._seed is not None:
            row_start = lw.u64(self._row) * lw.u64(lw.cdiv(settings.logits.shape[1], VECTOR)) * VECTOR
            offsets = (lw.u64(self.step) << _STEP_SHIFT) + row_start + lw.u64(tokens)
            noise = _exponential(lw.random.bits(self._seed, offsets))
        scores = lw.f32(logits.regs)
        if seen is not None:
            pairs = zip(scores, seen, strict=True)
            scores = lw.vector(_penalised(score, is_seen != 0, settings.penalty) for score, is_seen in pairs)
        if settings.suppressed is not None and (self._until is None or self.step < self._until):
            for j in range(len(settings.suppressed)):
                token = lw.i32(lw.clamp(settings.suppressed[j], -1, lw.i32.highest))
                scores = lw.where(tokens == token, -math.inf, scores)
        raced = scores if noise is None else scores * settings.inverse_temperature - lw.log(noise, fast=True)
        return Chunk(tokens, scores, raced)

    @lw.device
    def fold(self, take: Callable[[State, Chunk], State], state: State) -> State:
        if self._held is not None:
            return take(state, self._held)
        for i in range(lw.cdiv(self._settings.logits.shape[1], self._settings.chunk)):
            state = take(state, self._chunk(i))
        return state

    def visit_scores(self, visit: Callable[[lw.Vector], None]) -> None:
        self.fold(lambda _, chunk: visit(chunk.scores), None)


def _better(a: lw.Vector, b: lw.Vector) -> lw.Vector:
    """Of two entrants: u32 words that hold the token's complement, its ordered `raced`, and perhaps its score."""
    return lw.where(a[:2].view(lw.u64)[0] > b[:2].view(lw.u64)[0], a, b)


@lw.device
def _entrant(chunk: Chunk) -> lw.Vector:
    """The thread's best. NaN is above all, as in `torch.argmax`."""
    raced = chunk.raced
    best = max(raced)
    token, score = chunk.tokens[0], chunk.scores[0]
    for i in reversed(lw.unroll(len(raced))):
        is_best = (raced[i] == best) | lw.isnan(raced[i])
        token = lw.where(is_best, chunk.tokens[i], token)
        score = lw.where(is_best, chunk.scores[i], score)
    key = lw.where(lw.isnan(best), _ALL_BITS, ordered(lw.where(best == 0, 0.0, best)))
    return lw.vector([~lw.u32(token), key, score.view(lw.u32)])


class Winner(NamedTuple):
    token: lw.Value
    raced: lw.Value
    score: lw.Value

    def is_below(self, chunk: Chunk) -> lw.Vector:
        """Transformers drops tokens in the order of a stable ascending sort, so among equals the lowest first."""
        return (chunk.scores > self.score) | (chunk.scores == self.score) & (chunk.tokens > self.token)


class Races:
    """Among a row's tokens that score at least `lowest`."""

    def __init__(self, settings: Settings, row: Row, lowest: lw.Value | None, all_reduce: AllReduce) -> None:
        self._settings = settings
        self._row = row
        self._lowest = lowest
        self._all_reduce = all_reduce

    def _kept(self, chunk: Chunk, values: lw.Vector, otherwise: float) -> lw.Vector:
        return values if self._lowest is None else lw.where(chunk.scores < self._lowest, otherwise, values)

    def run(self, last: Winner | None = None) -> Winner:
        """Among them all, or those that rank above the `last` winner."""
        words = 2 if self._settings.top_p is None else 3

        def enter(best: lw.Vector, chunk: Chunk) -> lw.Vector:
            if last is None:
                raced = self._kept(chunk, chunk.raced, -math.inf)
            else:
                raced = lw.where(last.is_below(chunk), chunk.raced, -math.inf)
            return _better(best, _entrant(chunk._replace(raced=raced))[:words])

        best = self._all_reduce(self._row.fold(enter, lw.vector([0] * words, lw.u32)), _better)
        return Winner(lw.i32(~best[0]), unordered(best[1]), best[-1].view(lw.f32))

    def is_outside(self, winner: Winner, top_p: float) -> lw.Value:
        """Of the nucleus. With `raced` of -inf nobody won, and a new race would be no smaller."""

        def weigh(masses: lw.Vector, chunk: Chunk) -> lw.Vector:
            weights = lw.exp((chunk.scores - winner.score) * self._settings.inverse_temperature, fast=True)
            above = lw.where(winner.is_below(chunk), weights, 0)
            return masses + lw.vector([total(above), total(self._kept(chunk, weights, 0))])

        above, whole = self._all_reduce(self._row.fold(weigh, lw.vector([0, 0], lw.f32)), operator.add)
        return (above > 0) & (above >= top_p * whole) & (winner.raced > -math.inf)


class Chooser:
    """All threads make it, before they wait for the logits."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._select = None if settings.top_k is None else RadixSelect()
        self._all_reduce = AllReduce()
        cluster_sync_relaxed()

    @lw.device
    def choose(self, row: Row) -> lw.Value:
        settings = self._settings
        lowest = None
        if self._select is not None and settings.top_k is not None:
            lowest = self._select.kth_largest(row.visit_scores, settings.top_k)
        races = Races(settings, row, lowest, self._all_reduce)
        winner = races.run()
        if settings.top_p is not None:
            while races.is_outside(winner, settings.top_p):
                winner = races.run(winner)
        return winner.token
