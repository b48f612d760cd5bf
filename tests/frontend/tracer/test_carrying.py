import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from control_flow import INPUTS, Cases, in_lanes, refusal, simulated

import lanewise as lw

like_python, refused = Cases(), Cases()


class Span(NamedTuple):
    low: int
    high: int


@dataclasses.dataclass(frozen=True)
class Ring:
    slots: tuple
    position: int = 0
    seen: Span = dataclasses.field(default_factory=lambda: Span(0, 0))

    @lw.device
    def advanced(self, v):
        seen = Span(min(self.seen.low, v), max(self.seen.high, v))
        if self.position + 1 == len(self.slots):
            return Ring(self.slots, 0, seen)
        return dataclasses.replace(self, position=self.position + 1, seen=seen)


@like_python
def frozen_dataclasses_and_named_tuples(v):
    ring = Ring(("a", "b", "c"))
    for i in range(v):
        ring = ring.advanced(i - 3)
    return ring.position + 10 * ring.seen.low + 100 * ring.seen.high


@like_python
def an_item_that_never_changes_stays_compile_time(v):
    state = 1, 0
    for i in range(v):
        state = state[0], state[1] + (10, 20)[state[0]]
    return state[1]


@like_python
def items_become_run_time_one_after_another(v):
    queue = 0, 0, 0, 0
    for i in range(v % 7):
        queue = *queue[1:], i + 1
    return queue[0] * 10 + queue[3]


@like_python
def variables_swap_at_once(v):
    a, b = 0, 1
    for _ in range(v):
        a, b = b, a + b
    return a


@like_python
def an_integer_becomes_a_float(v):
    total = 0
    for i in range(v):
        total += i * 0.5
    return total * 2


@like_python
def names_that_are_not_read_again_may_differ(v):
    if v > 0:
        scratch = [v]
        v = scratch[0] + 1
    else:
        scratch = "text"
    scratch = 3
    return v + scratch


@like_python
def an_object_made_anew_in_each_trip(v):
    total = 0
    for i in range(v):
        parts = [i, v]
        total += sum(parts[k] for k in (0, 1))
    return total


@like_python
def a_name_bound_on_one_path_and_read_on_the_same(v):
    if v > 3:
        double = v * 2
    for i in range(v):
        last = i, 5
    return double + last[0] + last[1] if v > 5 else 0


@pytest.mark.parametrize("function", like_python)
def test_carried_values_are_those_of_python(machine, function):
    assert in_lanes(machine, function) == [function(v) for v in INPUTS]


def test_integers_of_one_signedness_widen(machine):
    def widen(v):
        total = lw.i16(v)
        for _ in range(3):
            total = total * lw.i64(10_000)
        return total // 10**9

    assert in_lanes(machine, widen) == [v * 1000 for v in INPUTS]


def test_tensors_and_vectors_are_carried(machine):
    @lw.kernel
    def pick(x, y, out):
        t = lw.thread_idx.x
        rest = x if t % 2 else y
        total = lw.vector([0, 0], lw.i32)
        for _ in range(t):
            total += rest[:2].load()
            rest = rest[1:]
        out[t, :2] = total
        out[t, 2] = len(rest)

    x, y, out = np.arange(8, dtype=np.int32), np.arange(100, 109, dtype=np.int32), np.zeros((6, 3), np.int32)
    machine.run(pick[1, 6], x, y, out)
    sources = [x if t % 2 else y for t in range(6)]
    assert out.tolist() == [[a[:t].sum(), a[1 : t + 1].sum(), len(a) - t] for t, a in enumerate(sources)]


def test_local_buffers_swap_in_a_loop(machine):
    def ping_pong(v):
        front, back = lw.local(lw.i32, 1), lw.local(lw.i32, 1)
        front[0] = 1
        for i in range(v):
            back[0] = front[0] + i
            front, back = back, front
        return front[0]

    assert in_lanes(machine, ping_pong) == [1 + sum(range(v)) for v in INPUTS]


def unbound_after_a_branch(v):
    if v > 0:
        found = v
    return found


def unbound_after_no_trips(v):
    for found in range(v):
        pass
    return found


def deleted_in_a_branch(v):
    found = v
    if v <= 0:
        del found
    return found


@pytest.mark.parametrize("function", [unbound_after_a_branch, unbound_after_no_trips, deleted_in_a_branch])
def test_reading_a_name_that_the_path_left_unbound_is_a_finding(function):
    assert simulated(function, [1, 2]) == [function(1), function(2)]
    with pytest.raises(lw.HazardError, match="found was not assigned on the path taken") as caught:
        simulated(function, [1, 0])
    (finding,) = caught.value.findings
    assert finding.kind == "uninitialized"
    assert finding.lines[0] == (__file__, max(line for *_, line in function.__code__.co_lines() if line))


@refused.saying("lw.f32(0)")
def python_number_joins_a_narrow_type(v):
    total = 0
    for _ in range(v):
        total += lw.bf16(1)  # refused
    return total


@refused.saying("is f32 on one run-time path and i32 on another")
def integer_joins_a_float(v):
    if v > 0:
        v = lw.f32(v)  # refused
    return v


@refused.saying("is u32 on one run-time path and i32 on another")
def signedness_differs(v):
    if v > 0:
        v = lw.u32(v)  # refused
    return v


@refused.saying("a tuple of 1 on one run-time path and a tuple of 2")
def tuple_grows(v):
    items = (v,)
    for i in range(v):
        items = (*items, i)  # refused
    return items[0]


@refused.saying("lw.vector")
def scalar_joins_a_vector(v):
    if v > 0:
        v = lw.vector([v, v])  # refused
    return v


@refused.saying("only numbers, tuples")
def functions_differ(v):
    choose = min
    if v > 0:
        choose = max  # refused
    return choose(v, 1)


@refused.saying("only numbers, tuples")
def list_escapes_from_a_loop(v):
    state = (0,)
    for _ in range(3):
        latest = [state[0]]  # refused
        state = (state[0] + 1,)
    return latest[0]


@refused.saying("before it is assigned")
def read_in_a_trip_ahead_of_its_first_assignment(v):
    for i in range(v):
        if i:
            v += previous  # noqa: F821  # refused
        previous = i


@pytest.mark.parametrize(("function", "words"), refused)
def test_a_refusal_shows_the_line_and_a_fix(function, words):
    assert words in str(refusal(function))
