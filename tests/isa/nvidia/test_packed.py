import itertools
import math
import re
from fractions import Fraction

import numpy as np
import pytest
from numerics import FORMATS, assert_same, decode, edge_values, encode, evaluate, needs_disassembler, rounded

import lanewise as lw
from lanewise import nv

PAIRS = [lw.f16, lw.bf16, lw.e4m3, lw.e5m2]
WORDS = list(np.random.default_rng(0).integers(0, 2**32, (3, 256), np.uint64))


def fields(word, dtype, count):
    return [dtype.wrap(word >> dtype.bits * i) for i in range(count)]


def check_words(machine, recorded, cases, types, words=WORDS, form="scalar"):
    """Each case is an instruction, the type of its result, and what it computes on Python's integers."""
    results = evaluate(machine, [case[:2] for case in cases], types, words, form=form)
    rows = list(zip(*(decode(row, dtype).tolist() for row, dtype in zip(words, types, strict=True)), strict=True))
    for k, (found, (_, dtype, reference)) in enumerate(zip(results, cases, strict=True)):
        assert found.tolist() == [dtype.wrap(reference(*row)) for row in rows], f"case {k}"
    recorded(np.array([found.view(np.uint32) for found in results]))


@pytest.mark.parametrize(("left", "right"), list(itertools.product([lw.i32, lw.u32], repeat=2)), ids=str)
def test_dot_products(machine, recorded, left, right):
    def dot(count, first):
        narrow = {(lw.i32, 4): lw.i8, (lw.u32, 4): lw.u8, (lw.i32, 2): lw.i16, (lw.u32, 2): lw.u16}
        return lambda a, b, c: (
            c
            + int(np.dot(fields(a, narrow[left, count], count), fields(b, narrow[right, 4], 4)[first : first + count]))
        )

    cases = [
        (nv.dp4a, lw.i32, dot(4, 0)),
        (nv.dp2a, lw.i32, dot(2, 0)),
        (lambda a, b, c: nv.dp2a(a, b, c, half="hi"), lw.i32, dot(2, 2)),
        (lambda a, b, c: nv.dp4a(a, 0x01010101, 0), left, lambda a, b, c: dot(4, 0)(a, 0x01010101, 0)),
    ]
    check_words(machine, recorded, cases, [left, right, lw.i32])


@pytest.mark.parametrize(("dtype", "form"), [(lw.i32, "scalar"), (lw.u32, "vector")], ids=str)
def test_three_operand_integers(machine, recorded, dtype, form):
    def permuted(a, b, selector):
        octets = fields(a, lw.i8, 4) + fields(b, lw.i8, 4)
        digits = [selector >> 4 * i & 15 for i in range(4)]
        return sum((octets[n % 8] >> 7 * (n // 8) & 255) << 8 * i for i, n in enumerate(digits))

    cases = [
        (nv.max3, dtype, max),
        (nv.min3, dtype, min),
        (lambda a, b, c: nv.max3(a, 7, c), dtype, lambda a, b, c: max(a, 7, c)),
        (nv.prmt, lw.u32, permuted),
        (lambda a, b, c: nv.prmt(a, -2, 0x9404), lw.u32, lambda a, b, c: permuted(a, -2, 0x9404)),
    ]
    for logic in (lambda a, b, c: a & b | c, lambda a, b, c: a ^ b & ~c, lambda a, b, c: ~(a | b) ^ c):
        cases.append((lambda *words, f=logic: nv.lop3(*words, f(0xF0, 0xCC, 0xAA) & 0xFF), lw.u32, logic))
    check_words(machine, recorded, cases, [dtype] * 3, form=form)


def test_cvt_pack(machine, recorded):
    def case(dtype):
        def packed(high, low, rest):
            upper, lower = (min(max(x, dtype.lowest), dtype.highest) % 2**dtype.bits for x in (high, low))
            return (rest << 2 * dtype.bits) + (upper << dtype.bits) + lower

        return lambda a, b, c: nv.cvt_pack(a, b, c if dtype.bits == 8 else None, dtype=dtype), lw.u32, packed

    words = [encode(decode(row, lw.i32) >> np.arange(256) % 32, lw.i32) for row in WORDS]
    check_words(machine, recorded, [case(dtype) for dtype in (lw.u8, lw.i8, lw.u16, lw.i16)], [lw.i32] * 3, words)


def halves(words, dtype):
    return [decode(words.astype(np.uint64) >> shift & 2**dtype.bits - 1, dtype) for shift in (dtype.bits, 0)]


def convert_pairs(machine, dtype, x, variants):
    cases = [
        (lambda a, b, modifiers=modifiers: nv.cvt_x2(a, b, dtype=dtype, **modifiers), lw.u32) for modifiers in variants
    ]
    return np.array(evaluate(machine, cases, [lw.f32] * 2, [encode(x, lw.f32), encode(x[::-1], lw.f32)]))


@pytest.mark.parametrize("dtype", PAIRS, ids=str)
def test_cvt_x2(machine, recorded, dtype):
    mantissa, bias, largest = FORMATS[dtype]
    rng, smallest = np.random.default_rng(0), 2.0 ** (1 - bias - mantissa)
    # Two more bits than the type has, so that a quarter of them are ties.
    sizes = np.ldexp(
        rng.integers(4 << mantissa, 8 << mantissa, 200), rng.integers(-bias - mantissa, bias, 200) - mantissa - 2
    )
    sizes = np.concatenate(
        [sizes, rng.random(50), [0, smallest / 2, smallest, largest, largest * 1.003, 3.4e38, np.inf]]
    )
    x = np.concatenate([sizes, -sizes[sizes >= smallest]]).astype(np.float32).astype(np.float64)
    options = itertools.product(["nearest", "zero"], [False, True], [False, True])
    variants = [
        {"round": round, "relu": relu, "satfinite": clamps}
        for round, relu, clamps in options
        if dtype.bits == 16 or (round == "nearest" and clamps)
    ]
    results = convert_pairs(machine, dtype, x, variants)
    for words, modifiers in zip(results, variants, strict=True):
        wanted = rounded(x, dtype, modifiers["round"])
        wanted = np.clip(wanted, -largest, largest) if modifiers["satfinite"] else wanted
        wanted = np.maximum(wanted, 0) if modifiers["relu"] else wanted
        high, low = halves(words, dtype)
        assert_same(high, wanted, f"the high half with {modifiers}", x)
        assert_same(low[::-1], wanted, f"the low half with {modifiers}", x)
    recorded(results)


@pytest.mark.parametrize("dtype", PAIRS, ids=str)
@pytest.mark.parametrize("claim", ["nan_is_all_ones", "relu_gives_positive_zero"])
def test_cvt_x2_of_special_values(machine, recorded, dtype, claim):
    x = np.array([math.nan, -math.nan] if claim == "nan_is_all_ones" else [-0.0, -1e-45])
    results = convert_pairs(machine, dtype, x, [{"relu": False}, {"relu": True}])
    sign, both = 1 << dtype.bits - 1, (1 << dtype.bits) + 1
    wanted = [sign - 1, sign - 1] if claim == "nan_is_all_ones" else [sign, 0]
    assert [hex(word) for word in results[:, 0]] == [hex(code * both) for code in wanted]
    recorded(results)


def to_tf32(machine, codes, round):
    return evaluate(machine, [(lambda x: nv.cvt_tf32(x, round=round).view(lw.u32), lw.u32)], [lw.f32], [codes])[0]


@pytest.mark.parametrize("round", ["away", "nearest", "zero"])
def test_cvt_tf32(machine, recorded, round):
    ties = WORDS[1] >> 13 << 13 | 0x1000
    codes = np.concatenate([WORDS[0], ties, ties & 0x807FFFFF, encode(edge_values(lw.f32), lw.f32)])
    codes = codes[~np.isnan(decode(codes, lw.f32))]
    x = decode(codes, lw.f32)
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, -126) - 10)
    whole = {"away": lambda n: np.floor(n + 0.5), "nearest": np.rint, "zero": np.floor}[round](abs(x) / step)
    found = to_tf32(machine, codes, round)
    assert_same(decode(found, lw.f32), decode(encode(np.copysign(whole * step, x), lw.f32), lw.f32), "tf32", x)
    recorded(found)


@pytest.mark.parametrize(
    ("round", "wanted"), [("away", [0xFFC00000, 0x7F800000]), ("nearest", [0x7FFFE000] * 2)], ids=["away", "nearest"]
)
def test_cvt_tf32_of_nan(machine, recorded, round, wanted):
    found = to_tf32(machine, np.array([0xFFC00000, 0x7F800001], np.uint64), round)
    assert list(map(hex, found)) == list(map(hex, wanted))
    recorded(found)


@pytest.mark.parametrize("dtype", [lw.f16, lw.bf16], ids=str)
def test_fma_x2_rounds_once(machine, recorded, dtype):
    mantissa, bias, _ = FORMATS[dtype]
    x = rounded(np.random.default_rng(0).standard_normal((3, 128)), dtype)
    tie, tiny = 1 + 2.0**-mantissa, 2.0 ** (1 - bias - mantissa)
    x[:, :4] = np.array([[1.5, tie, -tiny], [1.5, tie, tiny], [tiny, 3, tiny], [2.0**bias, 4, 1]]).T
    codes = [encode(row, dtype) for row in x]
    cases = [(lambda a, b, c, relu=relu: nv.fma_x2(a, b, c, dtype=dtype, relu=relu), lw.u32) for relu in (False, True)]
    results = evaluate(machine, cases, [lw.u32] * 3, [row[::2] << 16 | row[1::2] for row in codes])

    def fused(a, b, c):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        step = Fraction(2) ** (max(math.frexp(exact)[1] - 1, 1 - bias) - mantissa)
        return float(round(exact / step) * step)

    wanted = rounded(np.array([fused(*row) for row in x.T]), dtype)
    for words, expected in zip(results, (wanted, np.maximum(wanted, 0)), strict=True):
        assert_same(np.stack(halves(words, dtype), axis=1).ravel(), expected, "fma", *x)
    recorded(np.array(results))


@needs_disassembler
def test_the_forms_that_the_assembler_fuses():
    @lw.kernel
    def fused(x, n):
        t = lw.thread_idx.x
        a, b, c, d = lw.i32(lw.vector(x[t, 0:4]), round="nearest")
        n[t, 0] = nv.cvt_pack(b, a, nv.cvt_pack(d, c, dtype=lw.u8), dtype=lw.u8)
        n[t, 1] = nv.max3(n[t, 2], n[t, 3], n[t, 4])
        n[t, 5] = nv.min3(*lw.vector(n[t, 5:8]).view(lw.u32))

    assembly = fused[1, 32].compile(np.zeros((32, 4), np.float32), np.zeros((32, 8), np.int32)).assembly
    assert sorted(re.findall(r"\b(F2I\w*|I2I\w*|V?IMNMX\w*)", assembly)) == ["F2IP", "F2IP", "VIMNMX3", "VIMNMX3"]
