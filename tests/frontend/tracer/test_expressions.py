import numpy as np
import pytest
from control_flow import INPUTS, Cases, in_lanes, refusal

import lanewise as lw

like_python, refused = Cases(), Cases()


@like_python
def chained_comparisons(v):
    return (1 < v < 3) + 2 * (0 <= v != 4 < 2 * v) + 4 * (3 < 2 < v)


@like_python
def and_and_or_give_an_operand(v):
    return (v % 3 and v) * 100 + (v % 2 or v % 4 or 9) + (None or v) + (() and v or 5)  # noqa: RUF021


@like_python
def operands_of_a_condition_may_differ_in_type(v):
    return 1 if (v > 2 and v % 3 and v * 0.5 - 2) or not v else 0


@like_python
def conditional_expression_of_tuples(v):
    low, high = (v, 5) if v < 5 else (5, v)
    return low * 100 + high


@like_python
def walrus_in_a_skipped_operand(v):
    k = 7
    if v > 3 and (k := v * 2) > 20:
        return -k
    return k


@like_python
def comprehensions_and_lambdas(v):
    magnitude = lambda k: k if k > 0 else -k  # noqa: E731
    table = {n: magnitude(v - n) for n in range(4) if n != 2}
    running = 0
    sums = [running := running + (x or 50) for x in table.values()]
    return max(sums) + min(x for x in sums) + running


@pytest.mark.parametrize("function", like_python)
def test_expressions_mean_what_they_mean_in_python(machine, function):
    assert in_lanes(machine, function) == [function(v) for v in INPUTS]


def test_a_skipped_operand_loads_nothing(machine):
    @lw.kernel
    def flags(x, out):
        i, n = lw.thread_idx.x, len(x)
        out[i, 0] = i < n and x[i] > 0
        out[i, 1] = i >= n or not x[i]
        out[i, 2] = x[i] if i < n else 9
        out[i, 3] = i < n > x[i]

    out = np.zeros((4, 4), np.int32)
    machine.run(flags[1, 4], np.array([5, 0, -2], np.int32), out)
    assert out.tolist() == [[1, 0, 5, 0], [0, 1, 0, 1], [0, 0, -2, 1], [0, 1, 9, 0]]


def test_the_middle_of_a_chain_is_evaluated_once(machine):
    @lw.kernel
    def chain(counter, out):
        out[0] = -1 < lw.atomic_add(counter, 0, 1) < 1

    counter, out = np.zeros(1, np.int32), np.zeros(1, np.int32)
    machine.run(chain[1, 1], counter, out)
    assert (counter[0], out[0]) == (1, 1)


@refused.saying("neither true nor false")
def vector_as_a_condition(v):
    if lw.vector([v, v]) > 0:  # refused
        pass


@refused.saying("cannot tell")
def run_time_filter_in_a_comprehension(v):
    return len([k for k in (1, 2) if k < v])  # refused


@refused.saying("on one run-time path")
def operands_of_different_types_as_a_value(v):
    return v > 0 and v  # refused


@refused.saying("nested function")
def walrus_in_a_lambda(v):
    return (lambda: (k := v))()  # refused


@pytest.mark.parametrize(("function", "words"), refused)
def test_a_refusal_shows_the_line_and_a_fix(function, words):
    assert words in str(refusal(function))
