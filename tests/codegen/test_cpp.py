import re

import numpy as np
import pytest
from numerics import TARGETS, needs_disassembler

import lanewise as lw
from lanewise.codegen import spelling


def test_names_that_mean_something_in_cpp(machine):
    @lw.kernel
    def main(int, __global__, größe):
        threadIdx = int[0] + größe
        NULL = threadIdx * 2
        i = lw.vector([NULL, threadIdx]) + 1
        x_1, x = i[0], i[1]
        __global__[0] = x_1 * x

    y = np.zeros(1, np.int32)
    machine.run(main[1, 1], np.array([3], np.int32), y, 4)
    assert y[0] == 15 * 8


def test_source_has_the_authors_names_and_lines():
    def double(x):
        twice = x[0] * 2
        x[1] = twice

    source = lw.kernel(double)[1, 1].compile(np.zeros(2, np.float32)).source
    assert "#include" not in source
    assert __file__ in source
    assert re.search(rf"#line {double.__code__.co_firstlineno + 1}.*\n *f32 twice_\d+ =", source)


def test_views_of_other_types_alias(machine):
    @lw.kernel
    def pun(x, y, i):
        x[0] = 1.0
        x.view(lw.u16)[i] = 0x4000
        y[0] = x[0]

    x, y = np.zeros((2, 4), np.float32)
    machine.run(pun[1, 1], x, y, 1)
    assert y[0] == 2
    assert "ld.global" in pun[1, 1].compile(x, y, 1).ptx


@needs_disassembler
def test_the_toolchain_fuses_nothing():
    @lw.kernel
    def product(x, y):
        x[1] = kept = x[0] * x[1]
        x[2] += kept
        y[2] += y[0] * y[1]

    assembly = product[1, 1].compile(np.zeros(3, np.float32), np.zeros(3)).assembly
    assert {"FMUL", "FADD", "DMUL", "DADD"} <= set(assembly.split())


def test_the_toolchain_assumes_nothing_about_signed_wrap():
    @lw.kernel
    def grows(x):
        x[1] = x[0] + 1 > x[0]

    assert "ld.global" in grows[1, 1].compile(np.zeros(2, np.int32)).ptx


def test_continue_from_the_else_of_an_inner_loop(machine):
    @lw.kernel
    def primes(y, n):
        for i in range(2, n):
            for j in range(2, i):
                if i % j == 0:
                    break
            else:
                continue
            y[i] = 0

    y = np.ones(12, np.int32)
    machine.run(primes[1, 1], y, 12)
    assert np.flatnonzero(y).tolist() == [0, 1, 2, 3, 5, 7, 11]


@pytest.mark.parametrize("target", TARGETS)
def test_per_target_forms_assemble(target):
    @lw.kernel
    def forms(x):
        v = lw.vector(x[0:4])
        for dtype in (lw.f16, lw.bf16, lw.e4m3, lw.e5m2):
            v = lw.maximum(lw.f32(dtype(v)), lw.f32(dtype(x[4])))
        x[0:4] = v

    ptx = forms[1, 1].compile(np.zeros(8, np.float32), target=target).ptx
    assert ("max.NaN" in ptx, "e4m3x2" in ptx) == (target != "sm_75", target not in ("sm_75", "sm_80", "sm_86"))


def test_short_loops_are_written_out_only_where_there_are_very_many():
    short, long = spelling.unrolled(4, "y.e[i] = x.e[i];", step=2), spelling.unrolled(64, "y.e[i] = 0;")
    assert spelling.with_fewer_loops(few := f"{short}\n{long}\n" * 10) == few
    written = "{ constexpr int i = 0; y.e[i] = x.e[i]; } { constexpr int i = 2; y.e[i] = x.e[i]; }"
    assert spelling.with_fewer_loops(few * 30) == f"{written}\n{long}\n" * 300
