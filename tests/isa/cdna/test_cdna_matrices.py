"""MFMA. The operands are dealt to the lanes by Triton's layouts, so that those check our models."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from cdna import CDNA, Simulated, needs_clang
from numerics import assert_refused

import lanewise as lw
from lanewise import amd
from lanewise.layout import mfma_layout

pytestmark = needs_clang
RECORDED = map(json.loads, Path(__file__).with_name("triton_mfma.jsonl").read_text().splitlines())
TRITON = {tuple(shape): operands for shape, operands in RECORDED}
# The types, the elements of each that a lane holds, and the end of the instruction's name.
COMMON = [
    (lw.f32, lw.f32, 1, "f32"),
    (lw.f16, lw.f16, 4, "f16"),
    (lw.bf16, lw.bf16, 4, "bf16"),
    (lw.i8, lw.i8, 8, "i8"),
]
FORMS = {
    "gfx942": [*COMMON, (lw.e4m3fnuz, lw.e5m2fnuz, 8, "fp8_bf8"), (lw.e5m2fnuz, lw.e4m3fnuz, 8, "bf8_fp8")],
    "gfx950": [
        *COMMON,
        *((lw.f16, lw.f16, 8, "f16"), (lw.bf16, lw.bf16, 8, "bf16"), (lw.i8, lw.i8, 16, "i8")),
        *((lw.e4m3, lw.e4m3, 8, "fp8_fp8"), (lw.e5m2, lw.e5m2, 8, "bf8_bf8")),
    ],
}


def places(shape, operand):
    """The row and the column of each [lane, register]."""

    def span(bases):
        found = np.zeros((1, 2), int)
        for basis in bases:
            found = np.concatenate([found, found ^ basis])
        return found

    bases = TRITON[shape][operand]
    return tuple(np.moveaxis(span(bases["lane"])[:, None] ^ span(bases["register"]), 2, 0))


def small(shape, seed):
    """Numbers that every type holds, and whose sums are exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float64)


def held(t, count):
    return t[lw.lane_idx, :count].load()


@pytest.mark.parametrize("target", CDNA)
def test_every_form(target):
    cases = [(*form, (side, side, form[2] * 64 // side)) for form in FORMS[target] for side in (32, 16)]
    given, wanted = np.zeros((len(cases), 3, 64, 16), np.float32), np.zeros((len(cases), 64, 16))
    for i, (*_, (side, _, depth)) in enumerate(cases):
        a, b, c = small((side, depth), i), small((depth, side), 50 + i), small((side, side), 100 + i)
        for into, matrix, name in zip((*given[i], wanted[i]), (a, b, c, a @ b + c), "abcc", strict=True):
            values = matrix[places((side, side, depth), name)]
            into[:, : values.shape[1]] = values

    @lw.kernel
    def multiply(given, results):
        for i, (atype, btype, items, _, shape) in enumerate(cases):
            a, b, count = atype(held(given[i, 0], items)), btype(held(given[i, 1], items)), shape[0] ** 2 // 64
            c = (lw.f32 if atype.is_float else lw.i32)(held(given[i, 2], count))
            results[i, lw.lane_idx, :count] = amd.mfma(a, b, c, shape=shape, atype=atype, btype=btype)

    (machine := Simulated(target)).run(multiply[1, 64], given, results := np.zeros(wanted.shape, np.float32))
    assert (results == wanted).all()
    assert all(machine.has(f"v_mfma_[fi]32_{m}x{n}x{k}_{name} ") for *_, name, (m, n, k) in cases)


def as_bytes(matrix, dtype, shape, name):
    """What each lane holds of an operand. Two e2m1 along K share a byte, the first in its low half."""
    codes = matrix.astype(dtype.numpy).view(np.uint8)
    if dtype is not lw.e2m1:
        return codes[places(shape, name)]
    pairs = codes[:, ::2] | codes[:, 1::2] << 4 if name == "a" else codes[::2] | codes[1::2] << 4
    return np.pad(pairs[places(shape, f"{name}_pairs")], ((0, 0), (0, 16)))


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize(
    ("atype", "btype", "scaled"),
    [(lw.e2m1, lw.e4m3, "a"), (lw.e2m1, lw.e5m2, "b"), (lw.e4m3, lw.e2m1, "ab"), (lw.e5m2, lw.e4m3, "")],
    ids=str,
)
def test_a_scaled_product_of_32_by_32_by_128(side, atype, btype, scaled):
    shape, count = (side, side, depth := 2048 // side), 32 // side
    a, b, codes = small((32, 128), 0), small((128, 32), 1), np.random.default_rng(2).integers(124, 131, (2, 32, 4))
    a_scale, b_scale = (
        2.0 ** (x - 127).repeat(32, axis=1) if n in scaled else 1 for x, n in zip(codes, "ab", strict=True)
    )
    data, scales = (
        np.zeros((2, count, 128 // depth, 64, 32), np.uint8),
        np.zeros((2, count, 128 // depth, 64), np.uint8),
    )
    for i, k in itertools.product(range(count), range(128 // depth)):
        outer, inner = slice(i * side, i * side + side), slice(k * depth, k * depth + depth)
        data[:, i, k] = as_bytes(a[outer, inner], atype, shape, "a"), as_bytes(b[inner, outer], btype, shape, "b")
        for which, name in enumerate("ab"):
            scales[which, i, k] = codes[which, outer, k * depth // 32 :][places(shape, f"{name}_scale")][:, 0]

    @lw.kernel
    def multiply(data, scales, c):
        for i, j in itertools.product(range(count), repeat=2):
            sums = 0.0
            for k in lw.unroll(128 // depth):
                a, b = held(data[0, i, k], 4 * atype.bits).view(atype), held(data[1, j, k], 4 * btype.bits).view(btype)
                a_scale = scales[0, i, k, lw.lane_idx] if "a" in scaled else None
                b_scale = scales[1, j, k, lw.lane_idx] if "b" in scaled else None
                sums = amd.mfma_scale(a, b, sums, a_scale, b_scale, shape=shape, atype=atype, btype=btype)
            lw.Tile(sums, mfma_layout("c", (side, side), shape), lw.warp).store(c.tile((side, side), (i, j)))

    c = np.zeros((32, 32), np.float32)
    (machine := Simulated("gfx950")).run(multiply[1, 64], data, scales.view(lw.e8m0.numpy), c)
    assert (c == (a * a_scale) @ (b.T * b_scale).T).all()
    codes = {lw.e4m3: 0, lw.e5m2: 1, lw.e2m1: 4}
    formats = "".join(f" {field}:{codes[x]}" for field, x in (("cbsz", atype), ("blgp", btype)) if codes[x])
    name = f"v_mfma_{'scale_' * bool(scaled)}f32_{side}x{side}x{depth}_f8f6f4"
    assert machine.has(rf"{name} (?:(?!cbsz|blgp).)*{formats}$")


def test_the_least_scale_is_not_taken_for_none_and_nan_spreads():
    @lw.kernel
    def multiply(c):
        ones, least = lw.vector([1] * 32, lw.e4m3), lw.e8m0(2.0**-127)
        for i, scales in enumerate([(least, least), (lw.e8m0(lw.where(lw.lane_idx == 16, np.nan, 2.0)), None)]):
            c[i, lw.lane_idx, :4] = amd.mfma_scale(ones, ones, 0.0, *scales, shape=(16, 16, 128), atype=lw.e4m3)

    (machine := Simulated("gfx950")).run(multiply[1, 64], c := np.ones((2, 64, 4), np.float32))
    assert not c[0].any() and not machine.has("v_mfma_f32")
    np.testing.assert_array_equal(c[1], np.where(places((16, 16, 128), "c")[0] == 0, np.nan, 256))


@pytest.mark.parametrize("shape", TRITON)
def test_our_layouts_are_triton_s(shape):
    (side, _, depth), items = shape, shape[0] * shape[2] // 64
    for name, extents in (("a", (side, depth)), ("b", (depth, side)), ("c", (side, side))):
        layout, theirs = (
            mfma_layout(name, extents, shape, 8 if items > 8 else 16),
            np.stack(places(shape, name), axis=2),
        )
        assert [[list(layout((t, v))) for v in range(theirs.shape[1])] for t in range(64)] == theirs.tolist()


@pytest.mark.parametrize("name", ["CDNA3_32x32x8_F32F16F16_MFMA", "CDNA3P_16x16x32_F32BF16BF16_MFMA"])
def test_our_sums_lie_as_in_tensor_layouts(name):
    """It lists each mode's slower part first. Its layouts of the inputs lack a lane's place along K."""
    atom = getattr(pytest.importorskip("tensor_layouts.atoms_amd"), name)
    side, ours = atom.shape_mnk[0], mfma_layout("c", atom.shape_mnk[:2], atom.shape_mnk)
    for lane, register in itertools.product(range(64), range(side * side // 64)):
        row, column = ours((lane, register))
        assert atom.c_layout((divmod(lane, side), divmod(register, 4))) == row + side * column


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: amd.mfma(x[0], x[0], 0.0, shape=(32, 32, 4), atype=lw.f32), "shape must be one of"),
        (lambda x: amd.mfma(x[0], x[0], 0.0, shape=(32, 32, 8), atype=lw.f16), "a must be 4 f16 or 2 u32"),
        (lambda x: amd.mfma(x[0], x[0], x[:4].load(), shape=(32, 32, 2), atype=lw.f32), "c must be 16 f32"),
        (lambda x: amd.mfma(*[lw.e4m3(x[:8].load())] * 2, 0.0, shape=(16, 16, 32), atype=lw.e4m3), "needs gfx950"),
        (lambda x: amd.mfma(x[0], x[0], 0, shape=(16, 16, 32), atype=lw.u8), "atype must be"),
    ],
)
def test_refusals(use, message):
    assert_refused(use, message, "gfx942", threads=64)
