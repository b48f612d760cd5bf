"""A warp's sums for one tile, over its share of K, for each kind of weight.

`add` takes the thread's part of x and of the weights, and `store` leaves [block_m, tile_rows] sums.
Any order of K will do for an MMA if both operands have it, so vectors go into `mma_sync` as they were loaded.
"""

from __future__ import annotations

import operator

import lanewise as lw
from lanewise import nv
from lanewise.ops.common.reduce import butterfly
from lanewise.ops.gemv.config import INT4_ROWS, MMA_ROWS, QUAD, GemvConfig

_MMA = (16, 8, 16)
_AND_THEN_XOR = (0xF0 & 0xCC) ^ 0xAA
_HALVES = 0x00010001
_BASE_BITS = {lw.f16: 0x6400, lw.bf16: 0x4300}  # 1024 and 128: the floats whose last place is worth 1


def _masked_onto(words: lw.Vector, mask: int, base: int, dtype: lw.DType) -> lw.Vector:
    """Some bits of each half of the words, flipped into a float."""
    return nv.lop3(words, mask * _HALVES, base * _HALVES, _AND_THEN_XOR).view(dtype)


def _widened_bytes(codes: lw.Vector, dtype: lw.DType) -> lw.Vector:
    """The conversion instruction would be too slow for the memory."""
    pairs = lw.vector(nv.prmt(word, 0, selector) for word in codes.view(lw.u32) for selector in (0x4140, 0x4342))
    base = _BASE_BITS[dtype]
    if dtype is lw.f16:
        return _masked_onto(pairs, 0xFF, base | 0x80, dtype) - (1024 + 128)
    return _masked_onto(pairs, 0x7F, base, dtype) - _masked_onto(pairs, 0x80, base, dtype)  # the sign makes that 256


class Accumulator:
    def __init__(self, config: GemvConfig, dtype: lw.DType, size: int) -> None:
        self.config = config
        self.dtype = dtype
        self.acc = lw.local(lw.f32, size)
        self.acc[:] = 0
        self.quad, self.member = divmod(lw.lane_idx % (MMA_ROWS * QUAD), QUAD)

    def _words(self, floats: lw.Vector) -> list[lw.Vector]:
        """Of 16-bit floats, for each eight rows."""
        words = floats.view(lw.u32)
        length = self.config.vectors_per_thread * self.config.vector // 2
        return [words[i : i + length] for i in range(0, len(words), length)]


class MmaAccumulator(Accumulator):
    """x is the MMA's first operand, and 16-bit or INT8 weights its second. Two chains of MMAs take turns."""

    def __init__(self, config: GemvConfig, dtype: lw.DType) -> None:
        self.fragments = config.runs // MMA_ROWS
        super().__init__(config, dtype, self.fragments * 2 * 4)

    def _chain(self, fragment: int, turn: int) -> lw.Tensor:
        return self.acc.tile(4, 2 * fragment + turn)

    def add(self, x: lw.Vector, weights: lw.Vector) -> None:
        halves = self._words(x)
        top, bottom = halves[0], halves[-1]
        floats = weights if weights.dtype.is_float else _widened_bytes(weights, self.dtype)
        for fragment, b in enumerate(self._words(floats)):
            for i in range(0, len(b), 2):
                chain = self._chain(fragment, i // 2 % 2)
                a = lw.vector([top[i], bottom[i], top[i + 1], bottom[i + 1]])
                chain.store(nv.mma_sync(a, b[i : i + 2], chain.load(), shape=_MMA, atype=self.dtype))

    def store(self, partials: lw.Tensor) -> None:
        for fragment in range(self.fragments):
            sums = self._chain(fragment, 0).load() + self._chain(fragment, 1).load()
            for half in range(lw.cdiv(self.config.block_m, MMA_ROWS)):
                row = half * MMA_ROWS + self.quad
                pair = partials[row].tile(2, fragment * QUAD + self.member)
                pair.store(sums[2 * half : 2 * half + 2], mask=row < self.config.block_m)


class Int4Accumulator(Accumulator):
    """The weights are the MMA's first operand, as whole numbers. Each group's sums are then scaled in f32."""

    def __init__(self, config: GemvConfig, dtype: lw.DType) -> None:
        self.halves = lw.cdiv(config.block_m, MMA_ROWS)
        super().__init__(config, dtype, config.runs * self.halves * 4)

    def _sums(self, run: int, half: int) -> lw.Tensor:
        return self.acc.tile(4, run * self.halves + half)

    def _fragments(self, words: lw.Vector, entries: lw.Vector) -> list[lw.Vector]:
        """`code - zero`, as an operand for each 16 columns. Words and entries alternate between a lane's two rows."""
        base = _BASE_BITS[self.dtype]
        zeros = nv.prmt(entries, base, 0x5050).view(self.dtype)
        pairs = [
            _masked_onto(words[i : i + 2] >> shift, 0xF, base, self.dtype) - zeros
            for i in range(0, len(words), 2)
            for shift in (0, 4, 8, 12)
        ]
        return [lw.vector(pairs[i : i + 2]).view(lw.u32) for i in range(0, len(pairs), 2)]

    def add(self, x: lw.Vector, codes: lw.Vector, groups: lw.Vector) -> None:
        steps = self.config.group_size // 16  # MMAs, and words of codes, in a group
        for i in range(len(groups) // 2):
            run, group = divmod(i, self.config.warp_k // self.config.group_size)
            entries = groups[2 * i : 2 * i + 2].view(lw.u32)
            fragments = self._fragments(codes[steps * i : steps * (i + 1)].view(lw.u32), entries)
            scales = (entries & 0xFFFFFF00).view(lw.f32)[[0, 0, 1, 1]]
            for half, b in enumerate(self._words(x)):
                product = lw.f32(lw.vector([0.0] * 4))
                for step, a in enumerate(fragments, group * steps):
                    product = nv.mma_sync(a, b[2 * step : 2 * step + 2], product, shape=_MMA, atype=self.dtype)
                sums = self._sums(run, half)
                sums.store(lw.fma(product, scales, sums.load()))

    def store(self, partials: lw.Tensor) -> None:
        for run in range(self.config.runs):
            for half in range(self.halves):
                for i, value in enumerate(self._sums(run, half).load()):
                    row = half * MMA_ROWS + 2 * self.member + i % 2
                    column = run * INT4_ROWS + i // 2 * MMA_ROWS + self.quad
                    if i % 2 < self.config.block_m:
                        partials.at(row, column).store(value, mask=row < self.config.block_m)


class FmaAccumulator(Accumulator):
    """By multiply-adds, for any types. Every quad has every row of x."""

    def __init__(self, config: GemvConfig, dtype: lw.DType) -> None:
        super().__init__(config, dtype, config.block_m)

    def add(self, x: lw.Vector, weights: lw.Vector) -> None:
        length = len(weights)
        for i in range(self.config.block_m):
            self.acc[i] += sum(lw.f32(x[i * length : (i + 1) * length]) * lw.f32(weights))

    def store(self, partials: lw.Tensor) -> None:
        acc = butterfly(self.acc.load(), operator.add, QUAD)
        partials[:, self.quad].store(acc, mask=self.member == 0)


def new_accumulator(config: GemvConfig, dtype: lw.DType) -> MmaAccumulator | Int4Accumulator | FmaAccumulator:
    if config.format == "int4":
        return Int4Accumulator(config, dtype)
    return MmaAccumulator(config, dtype) if config.uses_mma else FmaAccumulator(config, dtype)
