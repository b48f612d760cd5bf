import ctypes

import numpy as np
import pytest
from control_flow import in_lanes, refusal, simulated

import lanewise as lw

AWKWARD = "100% %s %n \"double\" 'single' \\n ??/ {} größe 变量\t*/"


@pytest.fixture
def printed(machine, capfd):
    """What a function prints in lanes that hold the inputs."""

    def run(function, inputs=(-3,)):
        in_lanes(machine, function, inputs)
        ctypes.CDLL(None).fflush(None)  # the driver prints through C's buffer
        return capfd.readouterr().out

    return run


def test_text_stays_text(printed):
    def show(v):
        print(AWKWARD, v, AWKWARD)
        return v

    assert printed(show) == f"{AWKWARD} -3 {AWKWARD}\n"


def test_formats_and_containers_print_as_in_python(printed, capfd):
    def show(v):
        x, pair = v * 0.5, (v, "a")
        print(v, x, v < 0, None, sep="|", end=";")
        print(f"{v:5d} {v:+04} {-v * 85:04x} {x:8.3f} {x:.2e}")
        print(f"{v=} {x = :.1f} {pair} {pair!r} {'text'!r:>8}", [v, (x,)], {"key": v}, sep=None)
        print()
        return v

    show(-3)
    expected = capfd.readouterr().out
    assert printed(show) == expected


def test_every_width_and_long_vectors_print_whole(printed):
    def show(v):
        print(lw.i64(v) << 40, lw.u64(v), lw.u8(v), lw.bf16(v), lw.f64(v) / 10)
        print(lw.vector([v + i for i in lw.unroll(40)]))
        return v

    assert printed(show) == f"{-3 << 40} {2**64 - 3} 253 -3 {-0.3:.17g}\n{list(range(-3, 37))}\n"


def test_each_lane_prints_each_time_it_gets_there(printed):
    def show(v):
        for i in range(v):
            print(f"{v}.{i}")
        return v

    assert sorted(printed(show, [0, 1, 2]).split()) == ["1.0", "2.0", "2.1"]


def test_an_unknown_format_is_refused():
    def show(v):
        print(f"{v:^8}")  # refused

    assert "'^8'" in refusal(show).message


def test_an_assertion_that_holds_does_not_evaluate_its_message(machine):
    @lw.kernel
    def checked(x):
        assert x[0] == 0, f"{AWKWARD} {lw.atomic_add(x, 1, 1)}"
        if x[0] > 0:
            assert False, "never reached"  # noqa: B011
        x[0] = 7

    x = np.zeros(2, np.int32)
    machine.run(checked[1, 1], x)
    assert x.tolist() == [7, 0]


def test_a_failed_assertion_shows_its_message_and_its_line():
    def check(v):
        assert v != 5, f"{AWKWARD} {v}"
        return v

    with pytest.raises(AssertionError) as caught:
        simulated(check)
    assert str(caught.value).startswith(f"{AWKWARD} 5")
    assert f"{__file__}:{check.__code__.co_firstlineno + 1}" in str(caught.value)


def test_without_a_message_the_condition_is_shown():
    def check(v):
        assert v % 7 < 6 or not v
        return v

    with pytest.raises(AssertionError, match=r"^v % 7 < 6 or not v"):
        simulated(check)


def test_assert_false_after_a_conditional_return_is_for_the_lanes_that_get_there():
    @lw.kernel
    def positive(v):
        if v > 0:
            return
        assert False, "not positive"  # noqa: B011

    positive[1, 1](1)
    with pytest.raises(AssertionError, match="not positive"):
        positive[1, 1](0)


def test_a_python_condition_fails_while_compiling():
    def check(v):
        assert v.dtype is lw.f32, f"{v} is no float"

    with pytest.raises(lw.CompileError, match="assertion failed while compiling: <a run-time i32> is no float"):
        simulated(check)
