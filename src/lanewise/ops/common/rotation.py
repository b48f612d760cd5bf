"""The rotation of INT8 rows, as in ConvRot (arXiv 2512.03673). Each 64 channels are multiplied by

    [ 1  1  1 -1]
    [ 1  1 -1  1] / 2
    [ 1 -1  1  1]
    [-1  1  1  1]

three times: on the quartets of channels whose indices differ in bits 0 and 3, in bits 1 and 4, and in bits 2 and 5. So
each quartet lies in two registers of two lanes, and takes one shuffle in each. The whole is its own transpose and
inverse, so rotating both operands keeps their product, while one large channel is spread over 64. Sylvester's Hadamard
matrix would pile the channels' mean into one.
"""

from __future__ import annotations

import lanewise as lw

GROUP = 64  # channels that are rotated together
GAIN = 8  # of `rotate`, which leaves its division to the scale


def rotate(x: lw.Tile) -> lw.Tile:
    """`GAIN` times the rotation, of a tile in which eight adjacent lanes hold eight adjacent channels each."""
    regs = list(x.regs)
    for bit in (1, 2, 4):
        for i in range(len(regs)):
            if not i & bit:
                own_sum = regs[i] + regs[i + bit]
                other_difference = lw.shuffle_xor(regs[i] - regs[i + bit], bit)
                regs[i] = own_sum + other_difference
                regs[i + bit] = own_sum - other_difference
    return lw.Tile(lw.vector(regs), x, x.group)
