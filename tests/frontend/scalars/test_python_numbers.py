"""A Python number keeps its value until it meets a type. Then it is exact or rounded once, or refused or found."""

import math

import ml_dtypes
import numpy as np
import pytest
from control_flow import INPUTS, Cases, in_lanes, refusal
from machines import findings

import lanewise as lw


@lw.kernel
def _apply(y, x, factor, n, function: lw.Const):
    y[0] = function(x[0], factor, n)


def computed(machine, function, x, factor=0.1, n=3, dtype=np.float64):
    y = np.zeros(1, dtype)
    machine.run(_apply[1, 1], y, np.array([x]), factor, n, lw.device(function))
    return y[0]


in_doubles = Cases()


@in_doubles
def an_argument(x, factor, n):
    return x * factor


@in_doubles
def arithmetic_on_arguments(x, factor, n):
    return x * (factor * 3 + 1 / n)


@in_doubles
def a_join(x, factor, n):
    return x * (0.1 if x > 0 else 0.2)


@in_doubles
def a_choice(x, factor, n):
    return x * lw.where(x > 0, 0.1, 0.2)


@in_doubles
def a_loop_index(x, factor, n):
    total = 0.0
    for i in range(n):
        total += i * 0.1
    return x * total


@in_doubles
def a_sum_that_starts_from_an_argument(x, factor, n):
    for _ in range(n):
        factor += x
    return factor


@in_doubles
def a_store(x, factor, n):
    return factor


@in_doubles
def a_number_beyond_f32(x, factor, n):
    least = 1e300
    for i in range(n):
        if i > 5:
            least = 0.0
    return least > 1e299 and least < 1e301


@pytest.mark.parametrize("function", in_doubles)
def test_a_python_float_reaches_an_f64_whole(machine, function):
    assert computed(machine, function, 1.5) == function(1.5, 0.1, 3)


def test_a_function_of_a_python_number_reaches_an_f64_whole(machine):
    def root(x, factor, n):
        return x * lw.sqrt(2.0)

    assert computed(machine, root, 1.0) == math.sqrt(2)


def test_a_float_argument_counts_as_f32_beside_narrower_types_also_where_it_meets_an_f64(machine):
    @lw.kernel
    def both(halves, singles, doubles, bits, factor):
        singles[0], singles[1] = halves[0] * factor, singles[1] * factor
        doubles[0] *= factor
        bits[0] = factor.view(lw.u32)

    halves, singles, doubles, bits = np.float16([3]), np.float32([0, 3]), np.float64([3]), np.uint32([0])
    machine.run(both[1, 1], halves, singles, doubles, bits, 0.1)
    assert singles.tolist() == [np.float32(3) * np.float32(0.1)] * 2
    assert (doubles[0], bits[0]) == (3 * 0.1, np.float32(0.1).view(np.uint32))


def test_a_kernel_with_no_f64_computes_in_none():
    def scaled(x, factor, n):
        print(factor, 1 / n)
        return x * (factor + 1 / n) * (0.1 if x > 0 else 0.2)

    ptx = _apply[1, 1].compile(np.float32([0]), np.float32([0]), 0.1, 3, lw.device(scaled), target="sm_80").ptx
    assert "mul.rn.f32" in ptx and not {"mul.rn.f64", "div.rn.f64", "add.rn.f64"} & set(ptx.split())


def test_a_carried_constant_is_rounded_once_to_f16(machine):
    just_above_a_tie = 1 + 2**-11 + 2**-40

    def chosen(x, factor, n):
        return x * (just_above_a_tie if n > 0 else 0.0)

    assert computed(machine, chosen, np.float16(1), dtype=np.float16) == 1 + 2**-10


beyond_f16 = Cases()


@beyond_f16
def by_an_argument(x, factor, n):
    return x / n


@beyond_f16
def by_a_literal(x, factor, n):
    return x / 70000


@beyond_f16
def by_a_join(x, factor, n):
    return x / (70000.0 if n else 1.0)


@beyond_f16
def by_a_tiny_factor(x, factor, n):
    return x * 2.0**-26 * 2**10 * (2**15 / 35008)


@pytest.mark.parametrize("function", beyond_f16)
def test_f16_arithmetic_keeps_a_number_that_f16_has_no_room_for(machine, function):
    assert computed(machine, function, np.float16(35000), n=70000, dtype=np.float16) == pytest.approx(0.5, abs=1e-3)


def test_a_number_that_would_become_infinite_is_refused_or_found():
    def literal(x, factor, n):
        return lw.where(n > 0, x, -1e9)

    def argument(x, factor, n):
        return lw.where(n > 0, n, x)

    def single(x, factor, n):
        return lw.f32(x) * 1e300

    given = np.zeros(1, np.float32), np.float16([1]), 0.1, 70000
    for function, words in ((literal, "-1000000000.0 does not fit in f16"), (single, "1e\\+300 does not fit in f32")):
        with pytest.raises(lw.CompileError, match=words):
            _apply[1, 1](*given, lw.device(function))
    (found,) = findings(_apply[1, 1], *given, lw.device(argument))
    assert found.kind == "overflow" and "70000 does not fit in f16" in found.message


@lw.kernel
def _each_bit(mask, y, n, function: lw.Const):
    for b in range(n):
        y[b] = function(mask[0], b)


@pytest.mark.parametrize(
    ("mask", "n", "function"),
    [
        (np.int64(1 << 40), 64, lambda mask, b: mask & (1 << b) != 0),
        (np.int64(1 << 40), 32, lambda mask, b: mask & (1 << b) != 0),
        (np.int64(1 << 40), 32, lambda mask, b: mask & ~(1 << lw.i32(b)) != 0),
        (np.uint64(1 << 40), 64, lambda mask, b: mask & (1 << lw.u32(b)) != 0),
        (np.int32(1), 33, lambda mask, b: mask & (1 << b) != 0),
        (np.int32(1), 32, lambda mask, b: (1 << b) > mask),
    ],
)
def test_a_python_integer_that_a_shift_loses_is_found(mask, n, function):
    found = findings(_each_bit[1, 1], np.array([mask]), np.zeros(64, np.int32), n, function)
    assert [(x.kind, "lw.u64(1) << n" in x.message) for x in found] == [("overflow", True)]


@pytest.mark.parametrize(
    ("mask", "n", "function"),
    [
        (np.int32(-(1 << 31) + 5), 32, lambda mask, b: mask & (1 << b) != 0),
        (np.uint32((1 << 31) + 5), 32, lambda mask, b: mask & ((2 << lw.u32(b)) - (1 << lw.u32(b))) != 0),
        (np.int64(1 << 40 | 1 << 50), 63, lambda mask, b: mask & (lw.i64(1) << b) != 0),
    ],
)
def test_a_mask_may_use_every_bit_of_its_type(machine, mask, n, function):
    y = np.zeros(n, np.int32)
    machine.run(_each_bit[1, 1], np.array([mask]), y, n, function)
    assert y.tolist() == [(int(mask) % (1 << 8 * mask.itemsize)) >> b & 1 for b in range(n)]


@pytest.mark.parametrize(
    ("terms", "total"),
    [(np.uint8([200, 100]), 300), (np.int8([-100] * 4), -400), (np.ones(512, ml_dtypes.bfloat16), 512)],
)
def test_a_sum_of_narrow_numbers_is_that_of_a_tile(machine, terms, total):
    @lw.kernel
    def add(x, y, N: lw.Const):
        y[0], y[1] = sum(x[:N].load()), sum(x[i] for i in lw.unroll(N))

    machine.run(add[1, 1], terms, y := np.zeros(2, np.float32), len(terms))
    assert y.tolist() == [total, total]


def _plain_sum(terms):
    return sum(terms)  # refused


def test_a_narrow_sum_is_refused_where_python_would_make_it(machine):
    def narrow(v):
        return _plain_sum(lw.u8(lw.vector([v, v])))

    def from_zero(v):
        return 0 + lw.u8(sum([v, 1]) & 1)

    assert "@lw.device" in refusal(narrow).fix
    assert in_lanes(machine, from_zero) == [(v + 1) & 1 for v in INPUTS]


def test_the_products_of_a_sum_are_fused():
    @lw.kernel
    def dot(a, b, y):
        y[0] = sum(a[:8].load() * b[:8].load())

    ptx = dot[1, 1].compile(*[np.ones(8, np.float32)] * 3, target="sm_80").ptx
    assert (ptx.count("fma.rn.f32"), ptx.count("mul.rn.f32"), ptx.count("add.rn.f32")) == (8, 0, 0)


as_in_python, undecidable = Cases(), Cases()


@as_in_python
def identity_of_flags(v):
    found = False
    for i in range(v):
        if i == 3:
            found = True
    return (
        (found is True)
        + 2 * (found is not False)
        + 4 * (found is None)
        + 8 * (v is True)
        + 16 * (False is found is (v > 9))
    )


@as_in_python
def classes_that_are_known(v):
    n = 0 if v > 0 else 1
    return isinstance(n, int | lw.Value) + 2 * isinstance(n, tuple) + 4 * (type(()) is tuple)


@pytest.mark.parametrize("function", as_in_python)
def test_identity_and_classes_mean_what_they_mean_in_python(machine, function):
    assert in_lanes(machine, function) == [function(v) for v in INPUTS]


@undecidable
def class_of_a_carried_number(v):
    n = 0 if v > 0 else 1
    return isinstance(n, int)  # refused


@undecidable
def type_of_a_flag(v):
    return type(v > 0) is bool  # refused


@undecidable
def identity_of_numbers(v):
    n = v + 1
    return v is n  # refused


@undecidable
def text_that_is_compared(v):
    return f"{v}" == "2"  # refused


@undecidable
def text_that_is_searched(v):
    return "2" in "v is " + str(v)  # refused


@undecidable
def text_that_is_measured(v):
    return len("{}, {}".format(v, 1))  # noqa: UP032  # refused


@undecidable
def text_that_is_looked_up(v):
    return {"v=2": 1}.get(f"v={v}", 0)  # refused


@pytest.mark.parametrize("function", undecidable)
def test_what_is_not_known_while_compiling_is_refused(function):
    assert refusal(function).fix


def test_a_vector_takes_no_run_time_index():
    def pick(v):
        return lw.vector([v, 1])[v & 1]  # refused

    assert "lw.local" in refusal(pick).fix
