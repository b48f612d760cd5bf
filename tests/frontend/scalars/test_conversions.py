import math
from fractions import Fraction

import numpy as np
import pytest
from numerics import FORMATS, TO_WHOLE, TYPES, assert_same, decode, edge_values, encode, evaluate, rounded

import lanewise as lw
from lanewise.frontend.scalars import conversions

NARROW = [dtype for dtype in FORMATS if dtype.bits < 32]


def boundaries():
    """Values of every narrow float and the midpoints between them, whole and half numbers, and integer limits."""
    points = [np.arange(-600, 600) / 2, [sign * 2.0**n - k for sign in (1, -1) for n in range(66) for k in (0, 0.5, 1)]]
    for dtype in NARROW:
        values = decode(np.arange(2**dtype.bits), dtype)
        values = np.unique(values[np.isfinite(values)])
        beyond = values[-1] + (values[-1] - values[-2]) / 2
        points += [values, (values[1:] + values[:-1]) / 2, [beyond, -beyond]]
    return np.unique(np.concatenate(points))


@np.errstate(all="ignore")
def samples(dtype):
    """Every code of a type of up to 16 bits. Of a wider one, each rounding boundary and its two neighbours."""
    if dtype.bits <= 16:
        return np.arange(2 if dtype is lw.bool_ else 2**dtype.bits, dtype=np.uint64)
    if dtype.is_float:
        points = np.concatenate([boundaries(), edge_values(dtype), edge_values(lw.f32)])
        if dtype is lw.f64:
            singles = np.unique(points.astype(np.float32))[::16]
            points = np.concatenate([points, (singles.astype(float) + np.nextafter(singles, np.inf)) / 2])
    else:
        digits = [format.mantissa + 1 for format in FORMATS.values()]
        points = [2**n + (k << n >> d) for n in range(dtype.bits) for d in digits for k in (0, 1, 3)]
        points = [n for n in {*points, *(-n for n in points), 65520} if dtype.lowest <= n <= dtype.highest]
    codes = encode(points, dtype)
    return np.unique(np.concatenate([codes - 1, codes, codes + 1]) & 2**dtype.bits - 1)


def to_integer(x, dtype, mode, saturate):
    if x.dtype.kind != "f" and not saturate:
        return x.astype(dtype.numpy)
    whole = np.nan_to_num(TO_WHOLE[mode](x), nan=0) if x.dtype.kind == "f" else x
    numbers, places = np.unique(whole, return_inverse=True)
    return np.array([int(min(max(n, dtype.lowest), dtype.highest)) for n in numbers.tolist()], dtype.numpy)[places]


def to_digits(number, digits, mode):
    """An integer rounded to so many significant bits, exactly."""
    unit = 2 ** max(abs(number).bit_length() - digits, 0)
    to_whole = {"nearest": round, "zero": math.trunc, "down": math.floor, "up": math.ceil}[mode]
    return float(to_whole(Fraction(number, unit)) * unit)


@np.errstate(all="ignore")
def converted(x, dtype, mode, saturate):
    if dtype is lw.bool_:
        return x != 0
    if dtype.is_integer:
        return to_integer(x, dtype, mode or "zero", saturate)
    mode, (mantissa, _, largest) = mode or "nearest", FORMATS[dtype]
    if x.dtype in (np.int64, np.uint64):
        numbers = [abs(n) if dtype is lw.e8m0 else n for n in x.tolist()]
        x = np.array([to_digits(n, mantissa + 1, mode) for n in numbers])
    x = x.astype(np.float64)
    if dtype is lw.e8m0:
        fraction, exponent = np.frexp(np.clip(np.abs(x), 2.0**-127, largest))
        goes_up = {"nearest": fraction >= 0.75, "up": fraction > 0.5}.get(mode, False)
        return np.where(np.isnan(x), np.nan, 2.0 ** (exponent - 1 + goes_up))
    result = rounded(np.clip(x, -largest, largest) if saturate or dtype.bits <= 8 else x, dtype, mode)
    return np.where(np.isnan(x), largest, result) if dtype is lw.e2m1 else result


def check(machine, source, destinations, codes, form="scalar", modes=(None, *TO_WHOLE)):
    settings = [(dtype, mode, saturate) for dtype in destinations for mode in modes for saturate in (False, True)]
    settings = [s for s in settings if not s[2] or s[1] in (None, "up")]
    cases = [(lambda x, s=s: s[0](x, round=s[1], saturate=s[2]), s[0]) for s in settings]
    x = decode(codes, source)
    for setting, found in zip(settings, evaluate(machine, cases, [source], [codes], form=form), strict=True):
        unchanged = setting[0] is source and not setting[2]
        assert_same(found, x if unchanged else converted(x, *setting), f"{source} to {setting}", x)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_pair(machine, source):
    codes = samples(source)
    if len(codes) <= 2**16:
        check(machine, source, TYPES, codes)
    else:  # most of the boundaries matter only to the 16-bit floats
        check(machine, source, [lw.f16, lw.bf16], codes, modes=(None, "zero", "up"))
        x = np.abs(decode(codes, source))
        sparse = decode(codes >> 2 << 2, source), decode((codes >> 2) + 1 << 2, source)
        is_near_short = [np.frexp(np.nan_to_num(y))[0] * 64 % 1 == 0 for y in sparse]
        keep = is_near_short[0] | is_near_short[1] | ~np.isfinite(x) | (np.arange(len(x)) % 50 == 0)
        check(machine, source, TYPES, codes[keep])


@pytest.mark.parametrize("form", ["vector", "folded"])
@pytest.mark.parametrize("source", [lw.i8, lw.u64, lw.bf16, lw.f32, lw.f64, lw.e4m3, lw.e2m1], ids=str)
def test_vectors_and_constants(machine, source, form):
    codes = np.random.default_rng(0).choice(samples(source), 7 if form == "folded" else 2000)
    check(machine, source, TYPES, codes, form, modes=[None])


@pytest.mark.parametrize("source", [lw.f32, lw.bf16, lw.e4m3, lw.e5m2], ids=str)
def test_software_forms(machine, source, monkeypatch):
    """What sm_75 does, on whichever machine this is."""
    lacking = [lw.bf16, lw.e4m3, lw.e5m2]
    for dtype in lacking:
        monkeypatch.setitem(conversions.NATIVE_TARGETS, dtype, "")
    check(machine, source, [lw.f32, *lacking], samples(source), modes=(None, "down"))


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89"])
def test_older_targets_give_the_same_bits(target):
    @lw.kernel
    def there_and_back(x, y):
        i = lw.block_idx.x * 2
        for k, dtype in enumerate(NARROW):
            y[k, i : i + 2] = dtype(lw.vector(x[i : i + 2]))

    x = np.array([*edge_values(lw.f32), 0.3, 449, 1e-3, 65519, 65520], np.float32)
    y = np.zeros((len(NARROW), len(x)))
    there_and_back[len(x) // 2, 1].compile(x, y, target=target)
    with lw.simulate(target):
        there_and_back[len(x) // 2, 1](x, y)
    for dtype, found in zip(NARROW, y, strict=True):
        assert_same(found, converted(x, dtype, None, False), dtype, x)


def test_python_numbers_round_once(machine):
    cases = [
        (lambda _: lw.f16(1 + 2.0**-11 + 2.0**-40), lw.f16, 1 + 2.0**-10),
        (lambda _: lw.f32(2**60 + 2**36 + 1), lw.f32, 2**60 + 2**37),
        (lambda _: lw.f32(2**63 + 2**39 + 1), lw.f32, 2**63 + 2**40),
        (lambda _: lw.f32(2**70), lw.f32, 2**70),
        (lambda _: lw.f32(0.1, round="zero"), lw.f32, 13421772 / 2**27),
        (lambda _: lw.f32(1e-45), lw.f32, 2.0**-149),
        (lambda _: lw.f32(1e39), lw.f32, math.inf),
        (lambda _: lw.u8(-1), lw.u8, 255),
        (lambda _: lw.u8(-1, saturate=True), lw.u8, 0),
        (lambda _: lw.i8(-2.7), lw.i8, -2),
        (lambda _: lw.i32(math.nan), lw.i32, 0),
        (lambda _: lw.bool_(1e-300), lw.bool_, True),
    ]
    results = evaluate(machine, [case[:2] for case in cases], [lw.i32], [encode([0], lw.i32)])
    assert [result[0] for result in results] == [case[2] for case in cases]
