"""The k-th largest of the f32 that a cluster holds, by a radix select: a histogram of one byte in each turn."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.common.reduce import total

_DIGIT_BITS = 8
_BINS = 1 << _DIGIT_BITS
_TURNS = 32 // _DIGIT_BITS
_SIGN = 1 << 31
_HAS_LOW_BITS = 1 << 31  # in a bin's count: its numbers may differ
_MESSAGE = 4  # bins in one `st.async`

Visitor = Callable[[lw.Vector], None]


def ordered(value: lw.Value) -> lw.Value:
    """A u32 in the order of the floats."""
    bits = value.view(lw.u32)
    return bits ^ ((bits.view(lw.i32) >> 31).view(lw.u32) | _SIGN)


def unordered(key: lw.Value) -> lw.Value:
    return lw.where(key >= _SIGN, key ^ _SIGN, ~key).view(lw.f32)


@lw.device
def _count_digits(bins: lw.Tensor, prefix: lw.Value, shift: lw.Value, values: lw.Vector) -> None:
    """Of the values that start with the prefix. Hardly any end with their first digit, so that is not looked at."""
    low_bits = lw.where(shift < 32 - _DIGIT_BITS, (lw.u32(1) << shift) - 1, 0)
    digits = lw.vector(lw.minimum((ordered(value) - prefix) >> shift, _BINS) for value in values)
    for digit in digits:
        lw.atomic_add(bins, digit, 1, scope="cta")  # the bin past the last is faster than a branch
    if functools.reduce(operator.or_, values.view(lw.u32)) & low_bits != 0:
        for digit, bits in zip(digits, values.view(lw.u32), strict=True):
            lw.atomic_or(bins, digit, _HAS_LOW_BITS, mask=digit < _BINS and bits & low_bits != 0, scope="cta")


class RadixSelect:
    """For one use. The cluster syncs after making it. Its two inboxes alternate, as those of `AllReduce` do."""

    def __init__(self) -> None:
        self._bins = lw.shared(lw.u32, (_TURNS, _BINS + _MESSAGE))
        lw.block.full(0, lw.u32, self._bins.shape).store(self._bins)
        lw.block.sync()
        if lw.cluster.blocks > 1:
            self._inboxes = lw.shared(lw.u32, (2, lw.cluster.blocks, _BINS))
            self._full = lw.Barrier(1, _TURNS)

    @lw.device
    def _send(self, turn: lw.Scalar) -> None:
        """This block's bins, to every block."""
        if lw.block.leader:
            self._full[turn].arrive(expect_tx=self._inboxes[0].nbytes)
        for i in range(lw.block.rank, lw.cluster.blocks * _BINS // _MESSAGE, lw.block.size):
            block, message = divmod(i, _BINS // _MESSAGE)
            place = self._inboxes[turn % 2, lw.cluster_rank].tile(_MESSAGE, message)
            counts = self._bins[turn].tile(_MESSAGE, message).load()
            nv.st_async(nv.mapa(place, block), counts, nv.mapa(self._full[turn].cell, block))

    @lw.device
    def kth_largest(self, visit: Callable[[Visitor], None], k: lw.Scalar) -> lw.Value:
        """Or a lower number with no value in between, or NaN for -inf. `visit` shows a thread's values to a visitor."""
        scanners = lw.block if lw.target_of().is_amd else lw.warps(0, _BINS // lw.warp.size)  # which must sync
        scratch = lw.shared(lw.i32, scanners.size // lw.warp.size)
        found = lw.shared(lw.i32, 2)  # the digit, and the rank to look for within its bin, or 0 if there is no need
        prefix = lw.u32(0)
        for turn in range(_TURNS):
            shift = lw.u32(32 - _DIGIT_BITS * (turn + 1))
            visit(functools.partial(_count_digits, self._bins[turn], prefix, shift))
            lw.block.sync()
            of_blocks = self._bins[turn, None]
            if lw.cluster.blocks > 1:
                self._send(turn)
                of_blocks = self._inboxes[turn % 2]
            if scanners.active:
                if lw.cluster.blocks > 1:
                    self._full[turn].wait(0)
                words = of_blocks[:, scanners.rank].load(mask=scanners.size == _BINS or scanners.rank < _BINS)
                count = lw.i32(total(words % _HAS_LOW_BITS))
                counts = lw.Tile(lw.vector([count]), blocked(scanners.size, scanners.size), scanners)
                rank = k - (counts.cumsum(reverse=True, scratch=scratch).regs[0] - count)
                if 0 < rank <= count:
                    goes_on = rank < count and (turn == 0 or max(words) >= _HAS_LOW_BITS)
                    found.store(lw.vector([scanners.rank, lw.where(goes_on, rank, 0)]))
            lw.block.sync()
            digit, k = found.load()
            prefix += lw.u32(digit) << shift
            if k == 0:
                break
        return unordered(prefix)
