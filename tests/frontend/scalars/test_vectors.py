import numpy as np
import pytest
from numerics import TYPES, assert_refused, from_bits, to_bits

import lanewise as lw

PICKS = [
    slice(None),
    slice(1, None),
    slice(None, None, -1),
    slice(None, None, 2),
    slice(8, 11),
    slice(0, 8),
    [3, 3, -1],
]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_slices_joins_and_selects(machine, dtype):
    def rearranged(v, flags):
        joined = lw.vector([v[2], v[:8], v[5:], v[0]])
        return lw.vector([*(v[pick] for pick in PICKS), joined, lw.where(flags, v, v[::-1]), lw.where(flags, v[1], v)])

    @lw.kernel
    def rearrange(x, y):
        codes = lw.vector(x[lw.thread_idx.x, 0:11])
        result = to_bits(rearranged(from_bits(codes, dtype), codes & 1), dtype)
        y[lw.thread_idx.x, 0 : len(result)] = result

    x = np.random.default_rng(0).integers(0, 2 if dtype is lw.bool_ else 2**dtype.bits, (8, 11), np.uint64)
    parts = [*(x[:, pick] for pick in PICKS), x[:, 2:3], x[:, :8], x[:, 5:], x[:, :1]]
    wanted = np.hstack([*parts, np.where(x & 1, x, x[:, ::-1]), np.where(x & 1, x[:, 1:2], x)])
    y = np.zeros_like(wanted)
    machine.run(rearrange[1, 8], x, y)
    np.testing.assert_array_equal(y, wanted)


def test_views_are_little_endian(machine):
    @lw.kernel
    def views(x, y):
        word = x[0]
        octets = word.view(lw.u8)
        nibbles = word.view(lw.e2m1)
        y[0, 0:8] = octets
        y[1, 0:3] = octets[1:7].view(lw.u16)
        y[1, 3:4] = octets[::2].view(lw.u32)
        y[2, 0:7] = nibbles[1:15].view(lw.u8)
        y[3, 0:8] = lw.f32(nibbles[:8]) * 2

    x, y = np.array([0xFEDCBA9876543210], np.uint64), np.zeros((4, 8), np.int64)
    machine.run(views[1, 1], x, y)
    assert y.tolist() == [
        [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE],
        [0x5432, 0x9876, 0xDCBA, 0xDC985410, 0, 0, 0, 0],
        [0x21, 0x43, 0x65, 0x87, 0xA9, 0xCB, 0xED, 0],
        [0, 1, 2, 3, 4, 6, 8, 12],
    ]


def test_vectors_are_carried_round_a_loop(machine):
    @lw.kernel
    def fibonacci(x, n):
        a, b = lw.vector(x[0:5]), lw.vector([1] * 5, lw.u8)
        for _ in range(n):
            a, b = b, a + b
        x[0:5] = a

    x = np.array([0, 1, 2, 100, 255], np.uint8)
    wanted = [(34 * int(first) + 55) % 256 for first in x]
    machine.run(fibonacci[1, 1], x, 10)
    assert x.tolist() == wanted


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: lw.vector(x[0:4]) + lw.vector(x[0:3]), "do not combine"),
        (lambda x: lw.vector(x[0:4])[4], "outside a vector"),
        (lambda x: lw.vector(x[0:4])[2:2], "no element"),
        (lambda x: lw.vector(x[0:4])[lw.thread_idx.x], "compile-time integer"),
        (lambda x: lw.vector(x[0:4]).__setitem__(0, 1), "cannot be changed"),
        (lambda x: lw.vector(x[0:3]).view(lw.f64), "cannot view"),
        (lambda x: lw.vector([]), "at least one"),
        (lambda x: lw.vector([x[0]], "f16"), "a type such as"),
    ],
)
def test_refusals(use, message):
    assert_refused(use, message)
