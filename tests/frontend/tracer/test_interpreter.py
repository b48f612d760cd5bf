import dataclasses
import traceback

import numpy as np
import pytest
from control_flow import INPUTS, Cases, in_lanes, refusal, simulated

import lanewise as lw

like_python, refused, runaway = Cases(), Cases(), Cases()


@like_python
def elif_chain_with_early_returns(v):
    if v < 0:
        return -1
    elif v == 0:
        v = 50
    elif v % 2:
        if v > 9:
            return 2
    else:
        return 3
    return v


@like_python
def python_condition_skips_the_other_branch(v):
    table = None
    if table is not None:
        return table[v]
    return v


@like_python
def simple_statements(v):
    """A docstring."""
    a: int
    a: int = v
    b = c = a + 1
    first, *rest = a, b * 2, c * 3
    del a
    first -= 4
    return first + sum(rest)


@like_python
def closure_sees_the_latest_value(v):
    def shifted(k, scale=2, *, extra=v):
        if k > offset:
            return k * scale
        return offset + extra

    offset = 1
    for i in range(v % 4):
        offset += shifted(i)
    return shifted(v, extra=7)


@lw.device
def _make_adder(v):
    def add(k):
        return k + amount

    amount = 1
    if v > 3:
        return add
    amount = 100
    return add


@like_python
def closure_outlives_a_helper_with_two_returns(v):
    return _make_adder(v)(v)


@lw.device
def _power(v, n):
    return 1 if n == 0 else v * _power(v, n - 1)


@like_python
def recursion_that_ends_while_compiling(v):
    return _power(v, 3)


@lw.device
def _gather(*items, **named):
    return max(items) - named["less"]


@like_python
def variadic_helper(v):
    return _gather(*(v, 3), -v, less=v // 2)


class Clamp:
    def __init__(self, low):
        self.__low = low

    @lw.device
    def __call__(self, v, __margin=0):
        if v < self.__low:
            return self.__low + __margin
        return v

    @staticmethod
    @lw.device
    def sign(v):
        return -1 if v < 0 else 1

    @classmethod
    @lw.device
    def around(cls, v):
        return cls(v if v % 2 else 4)


class ClampTwice(Clamp):
    @lw.device
    def __call__(self, v):
        return min(super().__call__(v), 9)

    @property
    @lw.device
    def at_zero(self):
        return self(0) or 77


@like_python
def classes_and_methods(v):
    clamp = ClampTwice.around(v - 3)
    return clamp(5) * Clamp.sign(v) + clamp.at_zero


@like_python
def names_that_cpp_reserves(v):
    int, template, threadIdx, größe, 变量, __global__ = v + 1, v * 2, v - 3, v * v, v // 2, v % 3
    for switch in range(3):
        if template > switch:
            int += größe - 变量
    return int + template + threadIdx + __global__


@pytest.mark.parametrize("function", like_python)
def test_statements_mean_what_they_mean_in_python(machine, function):
    assert in_lanes(machine, function) == [function(v) for v in INPUTS]


def test_a_kernel_and_its_parameters_may_have_any_name(machine):
    @lw.kernel
    def größe(double, new):
        double[0] = new

    @lw.kernel
    def main(this, 数):
        this[1] = 数

    out = np.zeros(2, np.int32)
    machine.run(größe[1, 1], out, 3)
    machine.run(main[1, 1], out, 4)
    assert out.tolist() == [3, 4]


def test_lanes_that_return_from_a_kernel_do_nothing_more(machine):
    @lw.kernel
    def count_until(out):
        t = lw.thread_idx.x
        for i in range(5):
            if i == t:
                return
            out[t] += 1
        out[t] += 100

    out = np.zeros(7, np.int32)
    machine.run(count_until[1, 7], out)
    assert out.tolist() == [0, 1, 2, 3, 4, 105, 105]


@dataclasses.dataclass
class Logged:
    log: object
    digit: int

    def __enter__(self):
        self.log[0] = self.log[0] * 10 + self.digit
        return self.digit

    def __exit__(self, *exception):
        self.log[0] = self.log[0] * 10 + self.digit + 1


def test_every_way_out_of_a_with_block_runs_its_exit(machine):
    @lw.device
    def leave(v, log):
        with Logged(log, 1):
            for _ in range(1):
                with Logged(log, 3) as three, Logged(log, 5):
                    if v == 0:
                        break
                    if v == 1:
                        continue
                    if v == three:
                        return
                log[0] = log[0] * 10 + 7
            else:
                log[0] = log[0] * 10 + 8

    def logged(v):
        log = lw.local(lw.i32, 1)
        log[0] = 0
        leave(v, log)
        return log[0]

    assert in_lanes(machine, logged, range(4)) == [135642, 1356482, 13564782, 135642]


def test_a_raise_that_python_decides_reaches_the_caller():
    def validate(v):
        if v.dtype is not lw.f32:
            raise ValueError("needs f32")

    with pytest.raises(ValueError, match="needs f32") as caught:
        simulated(validate)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.line) == ("validate", 'raise ValueError("needs f32")')


def _undecorated(v):
    if v > 0:  # refused
        return v
    return 0


@refused.saying("@lw.device")
def run_time_test_in_an_undecorated_function(v):
    return _undecorated(v)


@refused.saying("nothing raises at run time")
def try_statement(v):
    try:  # refused
        return 1 // v
    except ZeroDivisionError:
        return 0


@refused.saying("`if` and `elif`")
def match_statement(v):
    match v:  # refused
        case 1:
            return 0


@refused.saying("lw.local")
def nonlocal_statement(v):
    def bump():
        nonlocal v  # refused
        v += 1

    bump()


@refused.saying("module level")
def import_statement(v):
    import math  # refused

    return math.floor(1.5)


@refused.saying("cannot yield")
def generator(v):
    yield v  # refused


@refused.saying("use assert")
def raise_in_a_branch(v):
    if v < 0:
        raise ValueError  # refused


@refused.saying("use assert")
def raise_after_a_conditional_return(v):
    if v < 0:
        return 0
    raise ValueError  # refused


@refused.saying("missing a required argument: 'n'")
def wrong_arguments(v):
    return _power(v)  # refused


@refused.saying("not a context manager")
def with_a_number(v):
    with v:  # refused
        pass


@refused.saying("nowhere is not defined")
def undefined_name(v):
    return nowhere  # noqa: F821  # refused


@lw.device
def _forgets_a_return(v):  # refused
    if v:
        return 1


@refused.saying("None on another")
def helper_that_returns_on_one_path(v):
    return _forgets_a_return(v)


@pytest.mark.parametrize(("function", "words"), refused)
def test_a_refusal_shows_the_line_and_a_fix(function, words):
    assert words in str(refusal(function))


def test_a_kernel_cannot_return_a_value():
    @lw.kernel
    def answer():
        return 42

    with pytest.raises(lw.CompileError, match=r"(?s)cannot return a value.*return 42.*fix: store it"):
        answer[1, 1]()


def test_a_python_error_shows_its_line_and_the_calls_that_led_there():
    def lookup(key):
        return {}[key]

    def outer(v):
        return lookup("absent")

    with pytest.raises(lw.CompileError) as caught:
        simulated(outer)
    message, *_ = lines = [line.strip() for line in str(caught.value).splitlines()]
    assert message == "KeyError: 'absent'"
    assert lines[2:5:2] == ["return {}[key]", 'return lookup("absent")']


def test_a_function_without_source_is_refused():
    namespace = {}
    exec("def hidden(v):\n    return v", namespace)
    with pytest.raises(lw.CompileError, match="cannot read the source of hidden"):
        simulated(namespace["hidden"])


@lw.device
def _factorial(v):
    return 1 if v < 2 else v * _factorial(v - 1)  # refused


@runaway.saying("64 helpers deep")
def recursion_on_a_run_time_value(v):
    return _factorial(v)


@lw.device
def _fibonacci(n):
    return n if n < 2 else _fibonacci(n - 1) + _fibonacci(n - 2)  # refused


@runaway.saying("100,000 statements")
def recursion_that_branches(v):
    return _fibonacci(50)


@runaway.saying("20,000 trips")
def huge_unroll(v):
    for _ in lw.unroll(10**12):  # refused
        pass


@runaway.saying("20,000 trips")
def endless_iterable(v):
    for _ in iter(int, 1):  # refused
        v += v


@runaway.saying("20,000 trips")
def endless_python_while(v):
    n = 0
    while n >= 0:  # refused
        n += 1


@runaway.saying("limit")
def nested_unrolls_with_breaks(v):
    for i in lw.unroll(10_000):  # refused
        for j in lw.unroll(10_000):  # refused
            if v == i * 10_000 + j:  # refused
                return 1  # refused


@pytest.mark.parametrize(("function", "limit"), runaway)
def test_runaway_compilation_is_refused_at_its_limit(function, limit):
    assert limit in str(refusal(function))
