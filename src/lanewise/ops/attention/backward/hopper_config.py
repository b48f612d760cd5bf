"""Chooses the Hopper backward kernel's tiles, and the order and the splits of its work."""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.ops.attention.config import WARPGROUP_M, padded

PIECE = 64  # queries and channels of dQ that one MMA gives
SCORE_STAGES = 2  # of dS
_RESERVED_BYTES = 640  # for barriers and records
# By how many steps a block of keys should trail the one before. With fewer it waits for its turns, and with more the
# sums leave L2 between visits. Those of wide heads take more room there.
_LAG = 1.5
_WIDE_LAG = 1.1
_UNEVEN_HEADS = 6  # more in a band, since uneven work starts in bursts
_FEWEST_STEPS = 4  # in a split


class BackwardConfig(NamedTuple):
    qk_dim: int
    v_dim: int
    block_m: int  # queries of a step
    block_n: int  # keys of a piece of work
    stages: int = 2  # of Q and dO
    k_stages: int = 1
    v_stages: int = 1
    sum_stages: int = 1  # of the pieces of dQ that a last visitor fetches

    @property
    def shares_keys(self) -> bool:
        """Whether one consumer makes dV and the other dK, as wide heads need."""
        return self.block_n == WARPGROUP_M

    @property
    def pieces(self) -> int:
        """Of a step's dQ."""
        return self.block_m * self.qk_dim // (PIECE * PIECE)

    def place_of(self, piece: lw.Scalar) -> tuple[lw.Scalar, lw.Scalar]:
        """Along the queries and along the channels. They form one row or one column."""
        return (0, piece) if self.block_m == PIECE else (piece, 0)

    @property
    def shared_bytes(self) -> int:
        streamed = self.stages * self.block_m * (2 * self.qk_dim + 2 * self.v_dim + 8)
        owned = 2 * self.block_n * (self.k_stages * self.qk_dim + self.v_stages * self.v_dim)
        grad_scores = SCORE_STAGES * 2 * self.block_n * self.block_m
        return streamed + owned + grad_scores + self.sum_stages * 4 * PIECE**2 + _RESERVED_BYTES


def choose(qk_dim: int, v_dim: int, target: lw.Target) -> BackwardConfig:
    qk_dim, v_dim = padded(qk_dim), padded(v_dim)
    widest = max(qk_dim, v_dim)
    config = BackwardConfig(qk_dim, v_dim, block_m=128 if widest == 64 else 64, block_n=128 if widest <= 128 else 64)
    for more in ({"k_stages": 2}, {"sum_stages": 2}, {"stages": 3}, {"v_stages": 2}):
        if (deeper := config._replace(**more)).shared_bytes <= target.shared_bytes:
            config = deeper
    return config


class Workload(NamedTuple):
    works: int  # blocks of keys, in all heads of K and V
    longest: int  # steps of one
    mean: float

    @property
    def is_even(self) -> bool:
        return self.mean == self.longest

    def splits(self, target: lw.Target) -> int:
        """Into how many parts to deal each one's steps, where the longest would leave the other SMs idle."""

        def time(count: int) -> float:
            """In steps. Each piece of work costs about one more, and so does adding each part's results."""
            shares = self.works * count / target.sm_count
            busy = (math.ceil(shares) if self.is_even else shares) * (self.mean / count + 1)
            return max(busy, self.longest / count + 1) + (3 + shares if count > 1 else 0)

        most = min(self.longest // _FEWEST_STEPS, target.sm_count)
        return min(range(1, max(most, 1) + 1), key=time)

    def band(self, config: BackwardConfig, splits: int, target: lw.Target) -> int:
        """How many heads go together, block of keys by block of keys."""
        lag = _WIDE_LAG if config.shares_keys else _LAG
        return math.ceil(lag * target.sm_count * splits / self.mean) + (0 if self.is_even else _UNEVEN_HEADS)
