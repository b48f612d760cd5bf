import numpy as np
import pytest
import torch
from machines import ran_apart
from sim.expectations import marked_lines

import lanewise as lw
from lanewise import nv


def relay(flag, arrivals):
    """Warp 0 awaits the flag and then arrives; warp 1 awaits the barrier."""
    barrier = lw.shared(lw.u64, 1)
    if lw.thread_idx.x == 0:
        nv.mbarrier_init(barrier, arrivals)
    lw.sync_threads()
    if lw.thread_idx.x == 0:
        while nv.ld(flag.at(0)) == 0:  # <-
            continue
        nv.mbarrier_arrive(barrier)
    elif lw.thread_idx.x == 32:
        while not nv.mbarrier_try_wait(barrier, 0):  # <-
            pass
        flag[1] = 1


def place(number):
    return "{}:{}".format(*marked_lines(relay)[number])


def source(**options):
    return lw.kernel(**options)(relay)[1, 64].compile(np.zeros(2, np.int32), 1).source


def test_the_option_overrides_the_environment_and_off_adds_nothing(monkeypatch):
    monkeypatch.delenv("LANEWISE_WAIT_LIMIT", raising=False)
    plain, bounded = source(), source(wait_limit=1.5)
    monkeypatch.setenv("LANEWISE_WAIT_LIMIT", "1.5")
    assert (source(), source(wait_limit=0)) == (bounded, plain)
    assert "waiting" not in plain and "trap" not in plain
    assert all(f"overdue_waits + {offset})" in bounded for offset in (0, 16))


def test_loops_that_do_not_poll_are_left_alone():
    @lw.kernel(wait_limit=1)
    def count(x):
        while x[0] < 10:
            x[0] += 1
        for _ in range(10):
            nv.ld(x.at(0))

    assert "trap" not in count[1, 1].compile(np.zeros(1, np.int32)).ptx


@pytest.mark.parametrize("limit", [-1, "soon", float("inf"), float("nan")])
def test_a_bad_limit_is_refused(monkeypatch, limit):
    with pytest.raises(ValueError, match="wait_limit must be a number of seconds"):
        lw.kernel(wait_limit=limit)(relay)
    monkeypatch.setenv("LANEWISE_WAIT_LIMIT", str(limit))
    with pytest.raises(ValueError, match="LANEWISE_WAIT_LIMIT must be a number of seconds"):
        source()


def test_waits_that_end_are_unharmed(tensor):
    kernel = lw.kernel(wait_limit=5)(relay)
    for _ in range(3):
        flag = tensor([1, 0], torch.int32)
        kernel[1, 64](flag, 1)
        assert flag.tolist() == [1, 1]


def test_a_report_becomes_an_error_with_the_line(fake):
    fake.overdue = (33, 4, 0, 0)
    with pytest.raises(lw.DriverError, match=r"relay has waited for more than its limit of 0\.5 seconds") as caught:
        lw.kernel(wait_limit=0.5)(relay)[5, 64](torch.zeros(2, dtype=torch.int32), 1)
    assert f"thread 32 of block (4, 0, 0) waits at {place(1)}" in str(caught.value) and place(0) not in str(
        caught.value
    )


def test_a_captured_launch_reports_when_the_process_ends(fake, monkeypatch, capsys):
    at_exit, kernel = [], lw.kernel(wait_limit=0.5)(relay)
    monkeypatch.setattr("atexit.register", at_exit.append)
    fake.overdue, fake.is_capturing = (1, 0, 0, 0), True
    for _ in range(2):
        kernel[1, 64](torch.zeros(2, dtype=torch.int32), 1)
    at_exit[-1]()
    assert place(1) in capsys.readouterr().err and at_exit.count(at_exit[-1]) == 1


@pytest.mark.gpu
def test_a_hang_traps_and_names_every_waiting_line(request):
    if ran_apart(request):
        return
    with pytest.raises(lw.DriverError, match="has waited for more than its limit") as caught:
        lw.kernel(wait_limit=0.2)(relay)[1, 64](torch.zeros(2, dtype=torch.int32, device="cuda"), 1)
    for number, thread in enumerate((0, 32)):
        assert f"thread {thread} of block (0, 0, 0) waits at {place(number)}" in str(caught.value)
