import logging

import numpy as np
import pytest
from control_flow import INPUTS, Cases, in_lanes, refusal, simulated

import lanewise as lw
from lanewise.frontend.tracer import loops

like_python, refused = Cases(), Cases()


@like_python
def target_reuses_a_name_and_may_make_no_trip(v):
    i, total = 70, 5
    for i in range(v):
        total += i
    return total * 100 + i


@like_python
def closures_see_what_a_loop_carries(v):
    a, b, c, d, e = 1, 2, 3, 4, 5
    lazy, (inner,) = (a + i for i in (1, 2)), tuple(lambda i=i: b + i for i in (1,))

    def outer(a):
        return lambda: a + c

    for i in range(v):
        a, b, c, d, e = i, 2 * i, 3 * i, 4 * i, 5 * i
    return sum(lazy) + 3 * inner() + 5 * outer(1)() + sum(d for d in (d, 1)) + (lambda e=e: e)()


@like_python
def loop_of_no_trips(v):
    for v in range(0):
        v += 1
    for v in ():
        v += 1
    while False:
        v += 1
    return v


@like_python
def assigning_the_target_or_the_bound_does_not_steer_the_loop(v):
    total = 0
    for i in range(v):
        total += i
        i, v = i + 5, v - 1
    return total + v


@like_python
def run_time_step_of_either_sign(v):
    total = 0
    for i in range(v, 4, (v % 7 - 3) or 1):
        total = total * 3 % 1009 + i
    return total


@like_python
def reversed_range(v):
    total = 0
    for i in reversed(range(2, v, 3)):
        total = total * 3 + i
    return total


@like_python
def index_near_the_ends_of_i32(v):
    trips = 0
    for _ in range(2**31 - 40 + v, 2**31 - 1, 7):
        trips += 1
    for _ in range(-(2**31) + 40 + v, -(2**31), -7):
        trips += 100
    return trips


@like_python
def index_beyond_i32(v):
    total = 0
    for i in range(0, 2**34, 2**32):
        total += i >> 31
    return total + v


@like_python
def for_else(v):
    for factor in range(2, v):
        if v % factor == 0:
            break
    else:
        factor = -1
    return factor


@like_python
def while_else_with_continue(v):
    steps = 0
    while v > 1:
        steps += 1
        if v % 2 == 0:
            v //= 2
            continue
        if steps > 9:
            break
        v = 3 * v + 1
    else:
        steps += 1000
    return steps


@like_python
def jumps_in_an_else_belong_to_the_outer_loop(v):
    total = 0
    for i in range(5):
        for j in lw.unroll(3):
            if i + j == v:
                break
        else:
            if i * 4 == v:
                break
            total += 100
            continue
        total += j + 1
    return total


@like_python
def return_from_unrolled_and_run_time_loops(v):
    for scale in (1, 2, 5):
        for i in range(4):
            if i == 2:
                continue
            if i * scale == v:
                return scale * 10 + i
    return -1


@like_python
def unrolled_over_zip_with_a_break(v):
    total = 0
    for position, (limit, weight) in enumerate(zip((0, 5, 9), [v, 2, 3], strict=True)):
        if v < limit:
            break
        total += position * weight + 1
    return total


@like_python
def while_on_python_numbers_is_unrolled(v):
    step, parts = 8, []
    while step:
        parts.append(v // step)
        step //= 2
    return sum(parts)


@like_python
def while_that_becomes_run_time(v):
    n = 0
    while n < 10:
        n += abs(v) + 1
    return n


@like_python
def walrus_in_the_condition(v):
    trips = 0
    while (v := v - 3) > 0:
        trips += 1
    return trips * 100 + v


@like_python
def a_name_bound_only_in_the_else_stays_compile_time(v):
    k = 1
    for _ in range(2):
        v += (10, 20)[k]
    else:
        k = 0
    return v + k


@pytest.mark.parametrize("function", like_python)
def test_loops_mean_what_they_mean_in_python(machine, function):
    assert in_lanes(machine, function) == [function(v) for v in INPUTS]


def test_the_first_negative_by_break_and_by_return(machine):
    @lw.device
    def first_negative(x):
        for i in range(len(x)):
            if x[i] < 0:
                return i
        return -1

    @lw.kernel
    def search(x, out):
        for i in range(len(x)):
            if x[i] < 0:
                out[0] = i
                break
        out[1] = first_negative(x)

    out = np.zeros(2, np.int32)
    machine.run(search[1, 1], np.array([3, 1, -2, -5], np.int32), out)
    assert out.tolist() == [2, 2]


def test_a_run_time_step_of_zero_fails_an_assertion():
    def stuck(v):
        for _ in range(0, 5, v):
            pass
        return 0

    with pytest.raises(AssertionError, match="step is zero"):
        simulated(stuck)


@refused.saying("range(n)")
def loop_over_a_number(v):
    for _ in v:  # refused
        pass


@refused.saying("run-time bounds")
def comprehension_over_a_run_time_range(v):
    return sum([i for i in range(v)])  # noqa: C416  # refused


@refused.saying("compile-time integer")
def unroll_of_a_run_time_count(v):
    for _ in lw.unroll(v):  # refused
        pass


@refused.saying("lw.unroll")
def tuple_indexed_by_a_run_time_index(v):
    for i in range(2):
        v += (1, 2)[i]  # refused


@refused.saying("integers")
def range_of_floats(v):
    for _ in range(v * 0.5):  # refused
        pass


@refused.saying("cannot be zero")
def step_of_zero(v):
    for _ in range(0, v, 0):  # refused
        pass


@refused.saying("never returns")
def helper_that_never_returns(v):
    def spin():
        while True:
            pass

    spin()  # refused


@pytest.mark.parametrize(("function", "words"), refused)
def test_a_refusal_shows_the_line_and_a_fix(function, words):
    assert words in str(refusal(function))


def test_an_unpacked_generator_and_a_tuple_of_floats_do_not_make_a_loop_trace_again(monkeypatch):
    traces, emit = [], loops._emit_loop
    monkeypatch.setattr(loops, "_emit_loop", lambda *args: traces.append(1) or emit(*args))

    @lw.kernel
    def kernel(x):
        state = x[0], x[1]
        for i in range(4):
            value = x[i]
            first, second = (value * factor for factor in (1, 2))
            state = state[0] + first + second, state[1]
        x[0], x[1] = state

    x = np.arange(1, 5, dtype=np.float32)
    kernel[1, 1](x)
    assert (len(traces), x.tolist()) == (1, [31, 2, 3, 4])


def test_names_that_only_look_like_a_closures_do_not_make_a_loop_trace_again(monkeypatch):
    traces, emit = [], loops._emit_loop
    monkeypatch.setattr(loops, "_emit_loop", lambda *args: traces.append(1) or emit(*args))

    @lw.kernel
    def kernel(x):
        def double(i):
            v = 2 * i
            return v

        for i in range(4):
            v, w = double(i), x[i]
            for j in lw.unroll(2):
                x[i] = v + sum(w + j for j in (j, 1))

    x = np.arange(4, dtype=np.int32)
    kernel[1, 1](x)
    assert (len(traces), x.tolist()) == (1, [2, 6, 10, 14])


def test_nested_loops_that_change_a_type_are_not_traced_twice_for_each_level(caplog):
    caplog.set_level(logging.INFO)

    @lw.device
    def level(x, depth):
        if depth == 0:
            logging.info("traced")
            return sum(x[i] for i in lw.unroll(1000))
        total = 0.0
        for i in range(1):
            total += level(x, depth - 1)
        return total

    @lw.kernel
    def add(x, y):
        y[0] = level(x, 12)

    add[1, 1](np.ones(1000, np.float32), y := np.zeros(1, np.float32))
    assert y[0] == 1000
    assert len(caplog.records) == 13
