import math

import numpy as np
import pytest
from machines import built
from philox import philox_bits

import lanewise as lw
from lanewise.layout import blocked


@lw.kernel
def scalars(y, seed: lw.u64, start: lw.u64, draw: lw.Const):
    i = lw.block.index * lw.block.size + lw.block.rank
    y[i] = draw(seed, start + lw.u64(i))


@lw.kernel
def tiles(y, seed: lw.u64, start: lw.i64, draw: lw.Const, LAYOUT: lw.Const, STEP: lw.Const = 1):
    draw(seed, start * STEP + lw.block.arange(256, LAYOUT)).store(y)


def test_the_known_answer_and_python_numbers(machine):
    @lw.kernel
    def kernel(y):
        y[:4] = lw.random.bits(0, lw.vector(range(4)))
        y[4] = lw.random.bits(2**64 - 1, 2**40 + 3)
        y[5] = lw.random.bits(-1, lw.block.index - 1)

    y = np.zeros(6, np.uint32)
    machine.run(kernel[1, 1], y)
    assert y[:4].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8] == philox_bits(0, range(4)).tolist()
    assert y[4:].tolist() == philox_bits(2**64 - 1, [2**40 + 3, 2**64 - 1]).tolist()


def test_seeds_and_offsets_have_64_bits(machine):
    streams = np.zeros((4, 64), np.uint32)
    for y, (seed, start) in zip(streams, [(5, 7), (5 + 2**32, 7), (5, 7 + 2**32), (5, 7 + 2**34)], strict=True):
        machine.run(scalars[2, 32], y, seed, start, lw.random.bits)
        np.testing.assert_array_equal(y, philox_bits(seed, range(start, start + 64)))
    assert len(set(streams.ravel())) == streams.size


@pytest.mark.parametrize("draw", ["bits", "uniform", "normal"])
@pytest.mark.parametrize(("threads", "vector", "step"), [(32, 8, 4), (32, 8, 1), (64, 4, 2), (128, 2, 2), (96, 3, 1)])
def test_a_number_depends_on_no_layout(machine, draw, threads, vector, step):
    for start in (0, 1, 2, 2**34 - 5):
        one_by_one, together = np.zeros((2, 256), np.uint32 if draw == "bits" else np.float32)
        machine.run(scalars[4, 64], one_by_one, 9, start * step, getattr(lw.random, draw))
        machine.run(
            tiles[1, threads], together, 9, start, getattr(lw.random, draw), blocked(256, threads, vector), step
        )
        np.testing.assert_array_equal(together, one_by_one)


def test_a_seed_for_each_row(machine):
    @lw.kernel
    def kernel(y):
        tile = lw.block.full(0, lw.u32, (4, 64))
        lw.random.bits(tile.coords(0) * 77, tile.coords(1) + 2).store(y)

    y = np.zeros((4, 64), np.uint32)
    machine.run(kernel[1, 32], y)
    np.testing.assert_array_equal(y, [philox_bits(77 * row, range(2, 66)) for row in range(4)])


@pytest.mark.parametrize(("step", "counters"), [(4, 2), (1, 3)])
def test_adjacent_offsets_share_a_counter(step, counters):
    arguments = np.zeros(256, np.uint32), 1, 0, lw.random.bits, blocked(256, 32, 8), step
    products = built(lambda: tiles[1, 32](*arguments))[0].assembly.count("IMAD.WIDE.U32")
    assert 10 * counters < products <= 20 * counters + 2


def test_uniform_and_normal(machine):
    n = 8192
    uniform, normal = np.zeros((2, n), np.float32)
    machine.run(scalars[n // 256, 256], uniform, 3, 0, lw.random.uniform)
    machine.run(scalars[n // 256, 256], normal, 3, 0, lw.random.normal)
    bits = philox_bits(3, range(n))
    np.testing.assert_array_equal(uniform, (bits >> 8) / 2**24)
    quantiles = np.sort([(1 + math.erf(x / math.sqrt(2))) / 2 for x in normal])
    assert abs(quantiles - np.arange(n) / n).max() < 1.63 / math.sqrt(n)  # Kolmogorov's test, at 1%
    assert abs(np.corrcoef(normal[::2], normal[1::2])[0, 1]) < 0.05


def test_a_float_is_no_seed():
    with pytest.raises(lw.CompileError, match="the seed must be an integer"):
        scalars[1, 1](np.zeros(1), 0, 0, lambda seed, offset: lw.random.bits(0.5, offset))
