"""Random scalar programs give in every lane what CPython gives. RANDOM_PROGRAMS and RANDOM_SEED make a longer run.

Assignments reduce integers modulo a small number and keep floats to small multiples of 1/4, so nothing overflows or
rounds, and the results must be equal. Python's own floats flow into an f64, where they must round as in Python.
"""

import linecache
import math
import os
import types

import numpy as np
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import lanewise as lw

LANES = 64
INTEGERS = ("a", "b", "c")
KERNEL = """
@lw.kernel
def kernel(integers, floats, doubles, factor):
    t = lw.thread_idx.x
    a, b, c, floats[t] = program(integers[t, 0], integers[t, 1], integers[t, 2], floats[t], doubles[t], factor)
    integers[t, 0], integers[t, 1], integers[t, 2] = a, b, c
"""


def indented(lines):
    return [f"    {line}" for line in lines]


class Writer:
    """Writes one program. An option that is a function is expanded only if it is picked."""

    def __init__(self, random):
        self.random = random
        self.helpers = []
        self.counters = 0

    def pick(self, *options):
        option = self.random.choice(options)
        return option() if callable(option) else option

    def integer(self, depth=2):
        if depth == 0:
            return self.pick(*INTEGERS, *INTEGERS, "pair[0]", "pair[1]", lambda: str(self.random.randint(-5, 9)))

        def part():
            return self.integer(self.random.randrange(depth))

        return self.pick(
            part,
            lambda: f"({part()} {self.pick('+', '-', '*', '&', '^')} {part()})",
            lambda: f"({part()} {self.pick('//', '%')} {self.pick('3', '-3', '4', lambda: f'({part()} or 2)')})",
            lambda: f"{self.pick('min', 'max')}({part()}, {part()})",
            lambda: f"{self.pick('abs', '-')}({part()})",
            lambda: f"({part()} {self.pick('and', 'or')} {part()})",
            lambda: f"({part()} if {self.condition(depth - 1)} else {part()})",
            lambda: f"({self.pick('1', '3', '-1')} << {part()} % 5)",
            lambda: f"sum(({part()}, {part()}, flag))",
        )

    def real(self):
        return self.pick(
            lambda: f"x {self.pick('+', '-', '*')} {self.integer(1)}",
            lambda: f"{self.pick('min', 'max')}(x, {self.pick('1.5', '-0.75')})",
            lambda: f"x {self.pick('//', '%')} {self.pick('1.5', '-2.0')}",
            lambda: f"(abs(x) if {self.condition(1)} else 0.25)",
        )

    def python_float(self):
        """One that no f32 holds."""
        return self.pick(
            lambda: f"0.1 if {self.condition(1)} else 1e-50",
            lambda: f"step / 3 + {self.integer(0)} * 0.01",
            lambda: f"1 / (abs({self.integer(1)}) + 3)",
            lambda: f"lw.sqrt(abs({self.integer(0)}) + 0.3)",
            "factor",
        )

    def condition(self, depth=2):
        def comparison():
            return f"{self.pick('<', '<=', '>', '>=', '==', '!=')} {self.integer(min(depth, 1))}"

        def simple():
            return f"{self.pick('x', lambda: self.integer(0), lambda: self.integer(depth))} {comparison()}"

        if depth == 0:
            return simple()
        return self.pick(
            simple,
            lambda: f"{simple()} {comparison()}",
            lambda: self.integer(depth),
            lambda: f"(flag {self.pick('is', 'is not')} {self.pick('True', 'False', 'None', '(a < b)')})",
            lambda: f"(not {self.condition(depth - 1)})",
            lambda: f"({self.condition(depth - 1)} {self.pick('and', 'or')} {self.condition(depth - 1)})",
        )

    def small(self):
        return f"{self.integer()} % 41 - 20"

    def assignment(self):
        name, other = self.random.sample(INTEGERS, 2)
        return self.pick(
            lambda: f"{name} = {self.small()}",
            lambda: f"{name} = ({name} + {self.integer(1)}) % 37",
            lambda: f"{name} = {self.random.randint(-3, 3)}",
            f"{name}, {other} = {other}, {name}",
            lambda: f"pair = pair[1], {self.small()}",
            lambda: f"{other} = ({name} := {self.small()}) // 2 if {self.condition(1)} else {other}",
            lambda: f"x = ({self.real()}) % 16 - 8",
            lambda: f"flag = {self.pick('True', 'False', lambda: f'not {self.condition(1)}')}",
            lambda: f"step = {self.python_float()}",
            lambda: f"wide[0] = (wide[0] {self.pick('+', '-')} step * {self.integer(0)}) % 8",
            lambda: f"a, b, c, x = {self.pick(*self.helpers)}(c, a, b, x, wide, step)" if self.helpers else "pass",
        )

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]
        return indented(lines)

    def jump(self, in_loop):
        return self.pick(*("break", "continue") * 2 * in_loop, lambda: f"return {self.small()}, b, pair[1], x")

    def statement(self, depth, in_loop):
        kind = self.pick("assign", "assign", "jump", *("if", "if", "for", "unroll", "while") * (depth > 0))
        if kind == "assign":
            return [self.assignment()]
        if kind == "jump":
            return [f"if {self.condition()}:", *indented([self.assignment(), self.jump(in_loop)])]
        if kind == "if":
            lines = [f"if {self.condition()}:", *self.block(depth - 1, in_loop)]
        else:
            lines = [*self.loop_head(kind), *self.block(depth - 1, True)]
        if self.random.random() < 0.1:
            lines += indented([self.jump(in_loop or kind != "if")])
        if self.random.random() < 0.35:
            lines += ["else:", *self.block(depth - 1, in_loop)]
            lines += indented([self.jump(in_loop)] if self.random.random() < 0.2 else [])
        return lines

    def loop_head(self, kind):
        if kind == "unroll":
            return [f"for {self.pick(*INTEGERS)} in lw.unroll({self.pick(0, 1, 2, 2)}):"]
        if kind == "for":
            start, stop = (self.pick("0", "3", lambda: f"{self.integer(1)} % 7 - 2") for _ in range(2))
            step = self.pick("1", "2", "-1", "-3", lambda: f"{self.integer(0)} % 5 - 2 or 1")
            bounds = self.pick("range({1})", "range({0}, {1}, {2})", "reversed(range({0}, {1}, {2}))")
            return [f"for {self.pick(*INTEGERS, '_')} in {bounds.format(start, stop, step)}:"]
        self.counters += 1
        n = f"n{self.counters}"
        return self.pick(
            [f"{n} = 0", f"while {n} < 2:", f"    {n} += 1"],
            lambda: [f"{n} = 0", f"while ({n} := {n} + 1) < 4 and {self.condition(1)}:"],
            [f"{n} = a % 4", "while True:", f"    {n} -= 1", f"    if {n} < 0:", "        break"],
        )

    def function(self, name, depth):
        body = [
            "    pair, flag = (1, c), False",
            "    step: lw.f64 = 0.7" if name == "helper" else "    step = 0.7",
            *self.block(depth, False),
            "    return a, (b + pair[0]) % 37, c, x",
        ]
        self.helpers.append(name)
        return ["@lw.device", f"def {name}(a, b, c, x, wide, factor):", *body]

    def program(self):
        return "\n".join([*self.function("helper", 1), *self.function("program", 3), ""])


def load(source, language):
    file = f"random_program_{hash(source):x}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"lw": language, "__name__": "random_program"}
    exec(compile(source, file, "exec"), namespace)
    return namespace


@seed(int(os.environ.get("RANDOM_SEED", "0")))
@settings(max_examples=int(os.environ.get("RANDOM_PROGRAMS", "60")), phases=[Phase.generate])
@given(st.randoms(use_true_random=True).map(lambda random: Writer(random).program()))
def test_a_program_means_what_it_means_in_python(machine, source):
    random = np.random.default_rng(0)
    integers = random.integers(-9, 10, (LANES, 3)).astype(np.int32)
    floats = (random.integers(-32, 32, LANES) / 4).astype(np.float32)
    doubles = random.random((LANES, 1))
    language = types.SimpleNamespace(device=lambda function: function, unroll=range, sqrt=math.sqrt, f64=float)
    in_python, wide = load(source, language)["program"], doubles.tolist()
    expected = [in_python(*row, x, w, 0.3) for row, x, w in zip(integers.tolist(), floats.tolist(), wide, strict=True)]

    machine.run(load(source + KERNEL, lw)["kernel"][1, LANES], integers, floats, doubles, 0.3)

    assert doubles.tolist() == wide, source
    assert [(*row, x) for row, x in zip(integers.tolist(), floats.tolist(), strict=True)] == expected, source
