import array
import contextlib
import functools
import itertools
import logging
import random
import types

import numpy as np
import pytest
from control_flow import INPUTS, Cases, in_lanes, refusal

import lanewise as lw

allowed, refused = Cases(), Cases()
CALLS = 0
LOGGER = logging.getLogger(__name__)
SETTINGS = types.ModuleType("settings")


class Counter:
    __slots__ = "count"

    def __init__(self):
        self.count = 0

    def bump(self):
        self.count += 1

    @lw.device
    def bump_if(self, condition):
        if condition:
            self.count += 1  # refused


class Shape:
    @functools.cached_property
    def size(self):
        return 12


@allowed
def in_the_region_that_made_the_object(v):
    outer = [1]
    for i in range(v):
        inner = [i]
        inner.append(v)
        counter = Counter()
        counter.bump()
        v += sum(inner) % 3 + counter.count + outer[0]
    outer.append(v)
    return sum(outer)


@allowed
def in_an_unrolled_loop(v):
    parts = []
    for i in lw.unroll(3):
        parts.append(v if v > i else i)
    return sum(parts)


@lw.device
def _pair(v):
    items = []
    for k in (1, 2):
        items += [v * k]
    return items


@allowed
def in_a_helper_called_from_a_branch(v):
    if v > 0:
        items = _pair(v)
        items.append(1)
        v = sum(items)
    return v


@allowed
def logging_while_compiling(v):
    if v > 0:
        LOGGER.debug("in the branch")
    return v


@allowed
def a_cached_property(v):
    shape = Shape()
    if v > 0:
        v += shape.size
    return v


@allowed
def rebinding_a_name_that_a_lambda_reads(v):
    doubled = lambda: v * 2  # noqa: E731
    if v > 0:
        v = doubled()
    return doubled()


@pytest.mark.parametrize("function", allowed)
def test_harmless_changes_are_allowed(machine, function):
    assert in_lanes(machine, function) == [function(v) for v in INPUTS]


@refused
def append_in_a_branch(v):
    items = []
    if v > 0:
        items.append(v)  # refused


@refused
def item_of_a_nested_container_in_a_loop(v):
    state = ({"total": 0},)
    for i in range(v):
        state[0]["total"] += i  # refused


@refused
def after_a_conditional_break(v):
    items = []
    for i in lw.unroll(3):
        if v == i:
            break
        items.append(i)  # refused


@refused
def after_a_conditional_return(v):
    seen = set()
    if v > 0:
        return 0
    seen.add(1)  # refused


@refused
def in_a_skipped_operand(v):
    items = [1, 2]
    return v and items.pop()  # refused


@refused
def by_a_plain_method(v):
    counter = Counter()
    if v > 0:
        counter.bump()  # refused


@refused
def by_a_helper(v):
    Counter().bump_if(v > 0)


@refused
def by_a_bound_method(v):
    push = [].append
    if v > 0:
        push(1)  # refused


@refused
def by_a_lambda(v):
    items = []
    push = lambda: items.append(1)  # noqa: E731
    if v > 0:
        push()  # refused


def _count_call():
    global CALLS
    CALLS += 1


@refused
def of_a_global(v):
    if v > 0:
        _count_call()  # refused


@refused
def of_a_module(v):
    if v > 0:
        SETTINGS.seen = object()  # refused


@refused
def of_a_numpy_array(v):
    table = np.zeros(2)
    if v > 0:
        table[0] = 1  # refused


@refused
def by_next(v):
    tickets = (k for k in (1, 2))
    if v > 0:
        v = next(tickets)  # refused


@refused
def by_next_of_a_product(v):
    pairs = itertools.product((0, 1), (0, 1))
    for _ in range(v):
        v += next(pairs)[0]  # refused


@refused
def by_next_of_a_cycle_after_its_first_lap(v):
    turns = itertools.cycle((0, 1))
    next(turns), next(turns), next(turns)
    for _ in range(v):
        v += next(turns)  # refused


@refused
def by_next_of_a_wrapped_iterator(v):
    tickets = map(abs, enumerate({1: 2, 3: 4}.values()).__next__())
    more = zip(tickets, iter({1, 2}), strict=False)
    if v > 0:
        next(more)  # refused


@refused
def of_a_standard_array(v):
    table = array.array("i", [0])
    for _ in range(v):
        table[0] += 1  # refused


@refused
def of_a_functions_attribute(v):
    _count_call.n = 0
    for _ in range(v):
        _count_call.n += 1  # refused


@refused
def of_a_random_generator(v):
    generator = np.random.default_rng(0)
    for _ in range(v):
        v += int(generator.integers(9))  # refused


@refused
def of_pythons_own_generator(v):
    for _ in range(v):
        v += random.randrange(9)  # refused


@refused
def of_an_object_far_from_the_name(v):
    rows = [[i] for i in lw.unroll(3000)]
    if v > 0:
        rows[-1].append(0)  # refused


@refused
def by_looping_over_an_iterator(v):
    tickets = iter((1, 2))
    if v > 0:
        for _, ticket in enumerate(tickets):  # refused
            v += ticket


@refused
def by_a_loop_that_some_lanes_have_left(v):
    tickets = iter((1, 2, 3))
    for ticket in tickets:  # refused
        if v == ticket:
            break
    return sum(tickets)


@refused
def by_a_later_link_of_a_chain(v):
    stacks = [1], [2]
    return [0 < v < 9 < stack.pop() for stack in stacks]  # refused


@contextlib.contextmanager
def _once():
    yield


@refused
def by_leaving_a_generator_context_twice(v):
    with _once():
        if v > 0:
            return 1  # refused


@refused
def in_an_inner_branch_of_the_region_that_made_it(v):
    for i in range(v):
        items = []
        if i > 2:
            items.append(i)  # refused


@pytest.mark.parametrize("function", refused)
def test_a_change_under_run_time_control_is_refused_at_its_line(function):
    assert "under run-time control" in refusal(function).message
