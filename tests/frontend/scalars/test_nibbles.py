import re

import ml_dtypes
import numpy as np
import pytest
from numerics import assert_refused, needs_disassembler

import lanewise as lw

WIDER = (lw.f16, lw.bf16, lw.f32, lw.e4m3, lw.i8, lw.u8, lw.i32, lw.i64, lw.bool_)


def unpacked(octets, dtype):
    codes = np.stack([octets & 15, octets >> 4], axis=-1).reshape(*octets.shape[:-1], -1).astype(int)
    return codes - 16 * (codes > 7) if dtype is lw.i4 else codes


@lw.kernel
def widen(x, y, FROM: lw.Const, TO: lw.Const, BYTES: lw.Const):
    nibbles = x.tile(BYTES, lw.thread_idx.x).load().view(FROM)
    for row, dtype in enumerate(TO):
        y[row].tile(2 * BYTES, lw.thread_idx.x).store(dtype(nibbles))


@pytest.mark.parametrize("source", [lw.i4, lw.u4])
@pytest.mark.parametrize("nbytes", [1, 8])
def test_every_code_widens_exactly_in_every_place(machine, source, nbytes):
    x = np.random.default_rng(0).integers(0, 256, 256 * nbytes).astype(np.uint8)
    y = np.zeros((len(WIDER), 2 * len(x)), np.float32)
    machine.run(widen[1, 256], x, y, source, WIDER, nbytes)
    for dtype, row in zip(WIDER, y, strict=True):
        expected = unpacked(x, source).astype(np.int8).astype(dtype.numpy).astype(np.float32)
        assert row.tobytes() == expected.tobytes(), dtype


@pytest.mark.parametrize("target", ["sm_75", "gfx942"])
def test_other_targets_widen_alike(target):
    x, y = np.arange(256, dtype=np.uint8), np.zeros((3, 512), np.float32)
    arguments = x, y, lw.i4, (lw.f16, lw.bf16, lw.i8), 4
    with lw.simulate(target):
        widen[1, 64].compile(*arguments)
        widen[1, 64](*arguments)
    assert (y == unpacked(x, lw.i4)).all()


@pytest.mark.parametrize("dtype", [lw.i4, lw.u4])
def test_narrowing_wraps_or_clamps(machine, dtype):
    @lw.kernel
    def narrow(x, y):
        numbers = x.tile(2, lw.thread_idx.x).load()
        results = dtype(numbers), dtype(numbers, saturate=True), dtype(numbers / 2, round="nearest")
        for row, result in enumerate((*results, lw.where(numbers > 0, lw.shuffle_xor(results[0], 0), dtype(-3)))):
            y[row, lw.thread_idx.x] = result.view(lw.u8)[0]

    x = np.array([*range(-30, 30), 200, -200, 2**31 - 1, -(2**31)], np.int32)
    y = np.zeros((4, 32), np.uint8)
    machine.run(narrow[1, 32], x, y)
    lowest = -8 if dtype is lw.i4 else 0
    wrapped = (x.astype(int) - lowest) % 16 + lowest
    clamped = [np.clip(numbers, lowest, lowest + 15) for numbers in (x, np.rint(x / 2))]
    np.testing.assert_array_equal(
        unpacked(y, dtype), [wrapped, *clamped, np.where(x > 0, wrapped, -3 if lowest else 13)]
    )


def test_a_tile_of_bytes_is_viewed_as_nibbles(machine):
    @lw.kernel
    def dequantise(x, y):
        nibbles = lw.block.load(x.tile((12, 32), 0)).view(lw.i4)
        moved = lw.convert_layout(nibbles, lw.block.full(0, lw.f32, (12, 64)), scratch=lw.shared(lw.u8, 768))
        lw.bf16(moved).store(y.tile((12, 64), 0))

    x = np.random.default_rng(0).integers(0, 256, (12, 32)).astype(np.uint8)
    y = np.zeros((12, 64), ml_dtypes.bfloat16)
    machine.run(dequantise[1, 64], x, y)
    np.testing.assert_array_equal(y.astype(int), unpacked(x, lw.i4))


@needs_disassembler
@pytest.mark.parametrize(("dtype", "most"), [(lw.f16, 13), (lw.bf16, 13), (lw.i8, 9)])
def test_a_word_widens_in_a_few_instructions(dtype, most):
    @lw.kernel
    def words(x, y, COUNT: lw.Const):
        y[: 8 * COUNT].store(dtype(x[lw.lane_idx, :COUNT].load().view(lw.i4)))

    def arithmetic(count):
        code = words[1, 32].compile(np.zeros((32, 8), np.uint32), np.zeros(64, dtype.numpy), count).assembly
        assert not re.search("I2F|F2F", code)
        return len(re.findall(r"\b(LOP3|PRMT|SHF|HADD2|HFMA2|V?IADD3?|LEA|IMAD\.U32)\b", code))

    assert arithmetic(8) - arithmetic(4) <= 4 * most


@pytest.mark.parametrize(
    "use", [lambda x: lw.i4(x[0]) + 1, lambda x: lw.u4(x[0]) & 1, lambda x: lw.i4(x[0]) < 100, lambda x: -lw.i4(x[0])]
)
def test_they_are_for_storage(use):
    assert_refused(use, "for storage")
