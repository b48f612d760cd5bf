import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from machines import findings
from numerics import FORMATS, INTEGERS, assert_refused, assert_same, decode, edge_values, encode, evaluate, rounded

import lanewise as lw

FLOATS = (lw.f16, lw.bf16, lw.f32, lw.f64)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def wrapped(number, dtype):
    return (number - dtype.lowest) % 2**dtype.bits + dtype.lowest


def check_pairs(machine, dtype, rules, form):
    """Each rule is a name, an expression, its reference and its type. A kernel folds only a sample of the pairs."""
    pairs = list(itertools.product(edge_values(dtype), repeat=2))
    codes = [
        encode(column, dtype) for column in zip(*pairs[:: len(pairs) // 12 if form == "folded" else 1], strict=True)
    ]
    a, b = (decode(column, dtype).tolist() for column in codes)
    cases = [(function, result) for _, function, _, result in rules]
    results = evaluate(machine, cases, [dtype] * 2, codes, form=form, wraps=dtype.kind == "int")
    for (name, _, reference, result), found in zip(rules, results, strict=True):
        wanted = list(map(reference, a, b))
        if result.is_integer:
            wanted = [wrapped(number, result) for number in wanted]
        assert_same(found, rounded(np.array(wanted), result) if result.is_float else wanted, name, a, b)


@pytest.mark.parametrize("form", ["scalar", "vector", "folded"])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic(machine, dtype, form):
    bits = dtype.bits
    as_in_python = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]
    as_in_python += [lambda a, b: -a, lambda a, b: ~a, lambda a, b: abs(a), lambda a, b: a**3, lambda a, b: a & ~7]
    as_in_python += [lambda a, b: a // 8, lambda a, b: a % 8, lambda a, b: a // 7, lambda a, b: a % 7]
    rules = [(f"rule {i}", function, function, dtype) for i, function in enumerate(as_in_python)]
    rules += [(function.__name__, function, function, lw.bool_) for function in COMPARISONS]
    rules += [
        ("//", operator.floordiv, lambda a, b: a // b if b else 0, dtype),
        ("%", operator.mod, lambda a, b: a % b if b else 0, dtype),
        ("cdiv", lambda a, b: lw.cdiv(a, 6), lambda a, b: -(-a // 6), dtype),
        ("<<", operator.lshift, lambda a, b: a << (b if 0 <= b < bits else bits), dtype),
        (">>", operator.rshift, lambda a, b: a >> (b if 0 <= b < bits else bits), dtype),
        ("min", lw.minimum, min, dtype),
        ("max", lw.maximum, max, dtype),
        ("popcount", lambda a, b: lw.popcount(a), lambda a, b: (a % 2**bits).bit_count(), dtype),
        ("clz", lambda a, b: lw.clz(a), lambda a, b: bits - (a % 2**bits).bit_length(), dtype),
        ("where", lambda a, b: lw.where(a, b, 5), lambda a, b: b if a else 5, dtype),
        ("isinf", lambda a, b: lw.isinf(a), lambda a, b: False, lw.bool_),
    ]
    check_pairs(machine, dtype, rules, form)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_python_integers_compare_by_value(machine, dtype):
    numbers = [-(2**63), -129, -1, 0, 256, 2**31, 2**63, 2**64 - 1]
    functions = [lambda a, b, f=f, n=n: f(a, n) for f in COMPARISONS for n in numbers]
    check_pairs(machine, dtype, [(str(f.__defaults__), f, f, lw.bool_) for f in functions], "scalar")


def quotient(a, b):
    return a / b if b else math.copysign(math.inf, b) * a


def extreme(choose):
    return lambda a, b: math.nan if a != a or b != b else choose(a, b, key=lambda x: (x, math.copysign(1, x)))


def whole(function):
    return lambda a, b: math.copysign(function(a), a) if math.isfinite(a) else a


@pytest.mark.parametrize("form", ["scalar", "vector", "folded"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_arithmetic(machine, dtype, form):
    """float64 has over twice the digits of the narrower types, so rounding its result again is exact rounding."""
    working = np.float64 if dtype is lw.f64 else np.float32
    as_in_python = [operator.add, operator.sub, operator.mul, lambda a, b: -a, lambda a, b: abs(a)]
    rules = [(f"rule {i}", function, function, dtype) for i, function in enumerate(as_in_python)]
    rules += [(function.__name__, function, function, lw.bool_) for function in COMPARISONS]
    rules += [
        ("/", operator.truediv, quotient, dtype),
        ("%", operator.mod, lambda a, b: a % b if b else math.nan, dtype),
        ("//", operator.floordiv, np.errstate(all="ignore")(lambda a, b: float(working(a) // working(b))), dtype),
        ("min", lw.minimum, extreme(min), dtype),
        ("max", lw.maximum, extreme(max), dtype),
        (
            "copysign",
            lambda a, b: lw.copysign(a, lw.where(b == b, b, 1)),
            lambda a, b: math.copysign(a, b if b == b else 1),
            dtype,
        ),
        ("sqrt", lambda a, b: lw.sqrt(a), lambda a, b: math.sqrt(a) if a >= 0 else math.nan, dtype),
        ("floor", lambda a, b: lw.floor(a), whole(math.floor), dtype),
        ("ceil", lambda a, b: lw.ceil(a), whole(math.ceil), dtype),
        ("trunc", lambda a, b: lw.trunc(a), whole(math.trunc), dtype),
        ("rint", lambda a, b: lw.rint(a), whole(round), dtype),
        ("isnan", lambda a, b: lw.isnan(a), lambda a, b: math.isnan(a), lw.bool_),
        ("isinf", lambda a, b: lw.isinf(a), lambda a, b: math.isinf(a), lw.bool_),
    ]
    check_pairs(machine, dtype, rules, form)


def nearest(exact, dtype):
    mantissa, bias, _ = FORMATS[dtype]
    spacing = Fraction(2) ** (max(math.frexp(exact)[1] - 1, 1 - bias) - mantissa)
    return math.copysign(round(exact / spacing) * spacing, exact)


@pytest.mark.parametrize("dtype", [lw.f32, lw.f64], ids=str)
def test_fma_rounds_once(machine, dtype):
    mantissa, bias, _ = FORMATS[dtype]
    # Products midway between two numbers, normal and subnormal, which a tiny addend must tip over.
    factors = [(3.0, 1 + k * 2.0**-mantissa) for k in (1, 3, 5, -1)] + [(2.0**-bias, 1 + 2.0 ** (1 - mantissa))]
    addends = [sign * 2.0**power for sign in (1, -1) for power in (0, -30, -100, 1 - bias - mantissa)]
    triples = [(*pair, c) for pair in factors for c in addends] + np.random.default_rng(0).normal(
        size=(500, 3)
    ).tolist()
    codes = [encode(column, dtype) for column in zip(*triples, strict=True)]
    a, b, c = (decode(column, dtype).tolist() for column in codes)
    wanted = [nearest(Fraction(x) * Fraction(y) + Fraction(z), dtype) for x, y, z in zip(a, b, c, strict=True)]
    assert_same(evaluate(machine, [(lw.fma, dtype)], [dtype] * 3, codes)[0], wanted, "fma", a, b, c)


@pytest.mark.parametrize("form", ["scalar", "vector", "folded"])
def test_an_f32_product_is_fused_into_its_only_use(machine, form):
    near_one = 1 + 2.0**-12  # its square rounds to 1 + 2**-11, and loses 2**-24
    codes = [encode([x], lw.f32) for x in (near_one, near_one, 1 + 2.0**-11)]

    def run(*functions):
        results = evaluate(machine, [(function, lw.f32) for function in functions], [lw.f32] * 3, codes, form=form)
        return [result[0] for result in results]

    assert run(lambda a, b, c: a * b - c) == [2.0**-24]
    assert run(lambda a, b, c: c - a * b) == [-(2.0**-24)]
    assert run(lambda a, b, c: a * b - c, lambda a, b, c: a * b) == [0, 1 + 2.0**-11]


def test_promotion(machine):
    cases = [
        (lambda n, x: lw.i8(n) + lw.i16(n), lw.i16, 14),
        (lambda n, x: lw.u64(n) * lw.u8(n), lw.u64, 49),
        (lambda n, x: lw.i8(n) + 1, lw.i8, 8),
        (lambda n, x: np.int64(1) + lw.i8(n), lw.i8, 8),
        (lambda n, x: lw.i64(n) * lw.f16(x), lw.f16, 3.5),
        (lambda n, x: lw.f16(x) + lw.bf16(x), lw.f32, 1),
        (lambda n, x: lw.f64(x) * 0.1, lw.f64, 0.05),
        (lambda n, x: lw.maximum(lw.f16(x), 0.0), lw.f16, 0.5),
        (lambda n, x: lw.e4m3(x) * x, lw.f32, 0.25),
        (lambda n, x: n / 2, lw.f32, 3.5),
        (lambda n, x: n * 0.5, lw.f32, 3.5),
        (lambda n, x: (n > 0) + (x > 0), lw.i32, 2),
        (lambda n, x: (n > 0) + lw.u8(n), lw.u8, 8),
        (lambda n, x: (n > 0) & ~(x > 0), lw.bool_, False),
        (lambda n, x: lw.where(n, 1, 2) + lw.u8(n), lw.u8, 8),
        (lambda n, x: lw.where(n, 1.5, 2) * lw.bf16(x), lw.bf16, 0.75),
        (lambda n, x: lw.u8(n) << lw.i64(n), lw.u8, 128),
        (lambda n, x: 1 << lw.u16(n), lw.u16, 128),
        (lambda n, x: lw.u32(-n) & ~0x80000000, lw.u32, 2**31 - 7),
        (lambda n, x: n | 0x80000000, lw.i32, 7 - 2**31),
    ]
    codes = [encode([7], lw.i32), encode([0.5], lw.f32)]
    results = evaluate(machine, [case[:2] for case in cases], [lw.i32, lw.f32], codes)
    assert [result[0] for result in results] == [case[2] for case in cases]


def test_loop_indices_are_weak(machine):
    @lw.kernel
    def count(x, n):
        for i in range(n):
            x[i] = (x[i] + i) // 2

    x = np.full(4, 254, np.uint8)
    machine.run(count[1, 1], x, 4)
    assert x.tolist() == [127, 127, 0, 0]


@pytest.mark.parametrize("dtype", [lw.i8, lw.i32, lw.i64, lw.u32], ids=str)
@pytest.mark.parametrize("function", [operator.add, operator.mul, lambda a, b: b - a, lambda a, b: -a])
def test_only_signed_wrap_is_a_finding(dtype, function):
    @lw.kernel
    def wrap(x):
        x[2] = function(x[0], x[1])

    for a, b in itertools.product([dtype.lowest, dtype.highest, dtype.highest // 2], [0, 1, 2]):
        kinds = [finding.kind for finding in findings(wrap[1, 1], np.array([a, b, 0], dtype.numpy))]
        assert kinds == ["overflow"] * (dtype.kind == "int" and wrapped(function(a, b), dtype) != function(a, b))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: lw.i32(x[0]) + lw.u32(x[0]), "signedness"),
        (lambda x: lw.i32(x[0]) < lw.u32(x[0]), "signedness"),
        (lambda x: lw.u8(x[0]) + 256, "does not fit in u8"),
        (lambda x: lw.e4m3(x[0]) + 1, "no arithmetic"),
        (lambda x: x[0] & 1, "needs integers"),
        (lambda x: lw.i32(x[0]) << -1, "negative"),
        (lambda x: lw.i32(x[0]) ** -1, "exponent"),
        (lambda x: math.sqrt(x[0]), "compile-time number"),
        (lambda x: lw.popcount(x[0]), "needs an integer"),
        (lambda x: lw.exp(x), "expected a number"),
        (lambda x: lw.i32(x[0], round="even"), "round must be"),
        (lambda x: lw.i32(x[0], saturate=x[1] > 0), "saturate must be"),
    ],
)
def test_refusals(use, message):
    assert_refused(use, message)
