"""Where matrix instructions keep their operands, in registers and in shared memory.

For `d = a @ b + c`, the operand "a" is (M, K), "b" is (K, N), and "c", the accumulator, is (M, N). The values of a
thread begin with one instruction's, in the order of its registers, low half or byte first. Further instructions follow
along K, then N, then M. Neighbouring warps take neighbouring instructions, and share the operand that both need.
"""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.layout.core import Layout, Leaf, concat, from_leaves
from lanewise.layout.distributed import MOST_THREADS, Dealer, Shape, counts_of, order_of
from lanewise.layout.errors import LayoutError, operation
from lanewise.layout.scalars import is_static, log2, plain, show
from lanewise.layout.swizzles import Swizzle, Swizzled

_AXES = {"a": "mk", "b": "kn", "c": "mn"}


class _Operand:
    """A dealer whose axes are named m, n and k."""

    def __init__(self, operand: str, shape: Shape) -> None:
        if not isinstance(operand, str) or operand not in _AXES:
            raise LayoutError(f"there is no operand {operand!r}", 'give "a", "b", or "c" for the accumulator')
        self.names = _AXES[operand]
        self.dealer = Dealer(counts_of("shape", shape, 2))

    def take(self, name: str, count: int) -> list[Leaf]:
        return self.dealer.take(self.names.index(name), count)

    def warps(self, counts: Shape, order: str) -> list[Leaf]:
        along = dict(zip("mn", counts_of("the warps along M and N", counts, 2, MOST_THREADS), strict=True))
        leaves: list[Leaf] = []
        for name in order:
            if name in self.names:
                leaves += self.dealer.share([along[name]] * 2, [self.names.index(name)])
            else:
                leaves.append((along[name], 0))
        return leaves

    def finish(self, threads: list[Leaf], values: list[Leaf]) -> Layout:
        shape = self.dealer.shape
        unit = tuple(self.dealer.covered)
        if any(extent % size for extent, size in zip(shape, unit, strict=True)):
            raise LayoutError(
                f"the warps' instructions cover {show(unit)} at a time, which does not divide {show(shape)}",
                f"use a multiple of {show(unit)}",
            )
        repeats = self.dealer.finish(self.names.index(name) for name in "knm" if name in self.names)
        return self.dealer.layout(threads, values + repeats)


def _one_of(name: str, given: object, allowed: Sequence[int]) -> int:
    given = plain(given)
    if not isinstance(given, int) or given not in allowed:
        raise LayoutError(f"{name} cannot be {show(given)}", f"give one of {', '.join(map(str, allowed))}")
    return given


def _nvidia_fragment(matrix: _Operand, bits: int) -> tuple[list[Leaf], list[Leaf]]:
    """Every NVIDIA fragment is made of eight rows of 16 bytes, or of 8 accumulators, with four lanes to a row."""
    inner, outer = {"mk": ("k", "m"), "kn": ("k", "n"), "mn": ("n", "m")}[matrix.names]
    values = matrix.take(inner, 2 if inner == "n" else 32 // _one_of("bits", bits, (4, 8, 16, 32)))
    lanes = matrix.take(inner, 4) + matrix.take(outer, 8)
    return lanes, values + (matrix.take("m", 2) if outer == "m" else [])


@operation
def mma_layout(operand: str, shape: Shape, bits: int = 16, warps: Shape = (1, 1)) -> Layout:
    """An operand of `mma.sync` m16n8, for `warps` along (M, N), N fastest. `bits` is the width of a and b."""
    matrix = _Operand(operand, shape)
    lanes, values = _nvidia_fragment(matrix, bits)
    return matrix.finish(lanes + matrix.warps(warps, "nm"), values)


@operation
def wgmma_layout(
    operand: str, shape: Shape, bits: int = 16, warpgroups: Shape = (1, 1), *, n: int | None = None
) -> Layout:
    """Operand "a" or "c" of `wgmma`, for `warpgroups` along (M, N), M fastest.

    `n` is the N of one instruction; by default the widest that divides a warpgroup's share.
    """
    matrix = _Operand(operand, shape)
    if operand == "b":
        raise LayoutError("wgmma reads b only from shared memory", "use shared_layout")
    lanes, values = _nvidia_fragment(matrix, _one_of("bits", bits, (8, 16, 32)))
    threads = lanes + matrix.take("m", 4)
    if operand == "a":
        values += matrix.take("k", 2)
    else:
        across = counts_of("warpgroups", warpgroups, 2)[1]
        if n is None:
            n = next((x for x in range(256, 8, -8) if matrix.dealer.shape[1] % (x * across) == 0), 8)
        if not is_static(n := plain(n)) or n not in range(8, 257, 8):
            raise LayoutError(f"n cannot be {show(n)}", "give a multiple of 8 up to 256")
        values += matrix.take("n", n // 8)
    return matrix.finish(threads + matrix.warps(warpgroups, "mn"), values)


@operation
def mfma_layout(operand: str, shape: Shape, atom: Shape, bits: int = 16, warps: Shape = (1, 1)) -> Layout:
    """An operand of AMD's MFMA instruction of the shape `atom`, (M, N, K), for 64-lane `warps`, N fastest."""
    matrix = _Operand(operand, shape)
    side, other, depth = counts_of("atom", atom, 3)
    if side != other or side not in (16, 32) or side * depth not in (64, 128, 256, 512, 1024, 2048):
        raise LayoutError(f"there is no MFMA of the shape {show(atom)}", "give one such as (32, 32, 8) or (16, 16, 32)")
    bits = _one_of("bits", bits, (4, 6, 8, 16, 32))
    if operand == "c":
        values = matrix.take("m", 4)
        lanes = matrix.take("n", side) + matrix.take("m", 64 // side)
        values += matrix.take("m", side * side // 256)
    else:
        items = side * depth // 64
        halves = 2 if (items, bits) == (32, 8) else 1  # a lane's 32 bytes are two runs of 16, half of K apart
        values = matrix.take("k", items // halves)
        lanes = matrix.take("m" if operand == "a" else "n", side) + matrix.take("k", 64 // side)
        values += matrix.take("k", halves)
    return matrix.finish(lanes + matrix.warps(warps, "nm"), values)


@operation
def shared_layout(shape: Shape, bits: int, swizzle: int = 128, order: Sequence[int] | None = None) -> Swizzled:
    """Shared memory as TMA writes it and wgmma reads it, in elements of `bits` bits. `order` is fastest first.

    The fastest axis is cut into boxes of `swizzle` bytes. Each holds all the rows, which are the next axis, and the
    boxes follow one another. Further axes count whole tiles, such as a pipeline's stages.
    """
    shape = counts_of("shape", shape)
    order = order_of(order, len(shape))
    bits = _one_of("bits", bits, (4, 8, 16, 32, 64))
    swizzle = _one_of("swizzle", swizzle, (32, 64, 128))
    width = swizzle * 8 // bits
    if not shape or shape[order[0]] % width:
        raise LayoutError(
            f"the rows of {show(shape)} are not a whole number of {swizzle}-byte boxes",
            f"make them a multiple of {width} elements, or use a narrower swizzle",
        )
    rows = shape[order[1]] if len(shape) > 1 else 1
    modes = {order[0]: from_leaves([(width, 1), (shape[order[0]] // width, rows * width)])}
    filled = shape[order[0]]
    for position, axis in enumerate(order[1:]):
        modes[axis] = Layout(shape[axis], filled if position else width)
        filled *= shape[axis]
    pattern = Swizzle(log2(swizzle // 16), log2(128 // bits), 3)  # 16-byte pieces move, by their 128-byte line
    return Swizzled(pattern, 0, concat(*(modes[axis] for axis in range(len(shape)))))
