import re

import numpy as np
import pytest
from numerics import needs_disassembler

import lanewise as lw
from lanewise import nv


@lw.kernel
def stages(x, y, n, PINS: lw.Const, BARRIERS: lw.Const):
    """Three independent pieces of arithmetic, each for another unit, which the assembler likes to interleave."""
    t, hold = lw.thread_idx.x, nv.pin if PINS else lambda value: value
    i = 0
    while i < n:  # with no count of trips, so that the assembler keeps one copy of it
        a, b = lw.vector(x[t + i, 0:8]), lw.vector(x[t + i, 8:16])
        results = []
        for work, operand in [(lambda v: v * 3 + 1, a), (lambda v: lw.exp2(v, fast=True), b), (lambda v: max(v, 2), a)]:
            results.append(hold(work(hold(operand))))
            if BARRIERS:
                nv.schedule_barrier()
        y[t + i, 0:24] = lw.vector(results)
        i = 2 * i + 1


def order_of_work(target, pins, barriers):
    x = np.zeros((64, 24), np.float32)
    assembly = stages[1, 32].compile(x, x, 3, pins, barriers, target=target).assembly
    letters = {"FFMA": "f", "MUFU": "e", "FMNMX": "m", "STG": "s", "PMTRIG": "|"}
    return "".join(letters[name] for name in re.findall(rf"\b({'|'.join(letters)})\b", assembly))


@needs_disassembler
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_120"])
def test_pins_and_barriers_hold_the_order(target):
    assert order_of_work(target, pins=True, barriers=True) == "ffffffff|eeeeeeee|mmmmmmmm|ssssss"


@needs_disassembler
def test_pins_alone_do_not_bind_the_assembler():
    assert not re.match("f{8}e{8}m{8}", order_of_work("sm_90a", pins=True, barriers=False))


@needs_disassembler
@pytest.mark.parametrize("barriers", [False, True])
def test_barriers_keep_work_between_products_and_their_wait(barriers):
    @lw.kernel
    def overlap(x, descriptor, n):
        d, values = lw.local(lw.f32, 32), lw.vector(x[lw.thread_idx.x, 0:32])
        i = 0
        while i < n:
            nv.wgmma_fence()
            for k in lw.unroll(4):
                nv.wgmma_mma_async(d, descriptor[0], descriptor[0] + k, k > 0, shape=(64, 64, 16), atype=lw.f16)
            nv.wgmma_commit_group()
            if barriers:
                nv.schedule_barrier()
            values = nv.pin(lw.exp2(nv.pin(values), fast=True))
            if barriers:
                nv.schedule_barrier()
            nv.wgmma_wait_group(0)
            values += d.load()
            i = 2 * i + 1
        x[lw.thread_idx.x, 0:32] = values

    assembly = overlap[1, 128].compile(np.zeros((128, 32), np.float32), np.zeros(1, np.uint64), 3).assembly
    order = re.findall(r"HGMMA|MUFU|WARPGROUP.DEPBAR", assembly)
    assert (order == ["HGMMA"] * 4 + ["MUFU"] * 32 + ["WARPGROUP.DEPBAR"]) == barriers


def test_the_controls_change_no_result(machine, recorded):
    x = np.random.default_rng(0).integers(-8, 8, (32, 24)).astype(np.float32)
    y = np.zeros_like(x)
    machine.run(stages[1, 32], x, y, 1, True, True)
    np.testing.assert_array_equal(y[:, :8], x[:, :8] * 3 + 1)
    np.testing.assert_allclose(y[:, 8:16], np.exp2(x[:, 8:16]), rtol=2.0**-21)
    np.testing.assert_array_equal(y[:, 16:], np.maximum(x[:, :8], 2))
    recorded(y, rtol=2.0**-21)


def test_pin_gives_back_values_of_every_width(machine, recorded):
    types = [lw.bool_, lw.i8, lw.e2m1, lw.e4m3, lw.bf16, lw.u16, lw.f32, lw.i64, lw.f64]
    picks = [0, slice(1), slice(3), slice(8)]

    @lw.kernel
    def keep(x, y):
        for k, dtype in enumerate(types):
            for j, pick in enumerate(picks):
                value = dtype(lw.vector(x[0:8])[pick])
                pinned = nv.pin(value)
                assert (pinned.dtype, pinned.length) == (dtype, value.length)
                y[k, j, pick] = lw.f32(pinned)

    x, y = np.array([3, 0, 1, 2, 6, 4, 0, 1], np.float32), np.zeros((len(types), len(picks), 8), np.float32)
    machine.run(keep[1, 1], x, y)
    wanted = np.where(np.arange(8) < np.array([1, 1, 3, 8])[:, None], x, 0)
    np.testing.assert_array_equal(y, [wanted != 0] + [wanted] * (len(types) - 1))
    recorded(y)


def test_a_pinned_index_keeps_its_alignment():
    @lw.kernel
    def copy(x, y):
        i = nv.pin(4 * lw.thread_idx.x)
        y[i : i + 4] = x[i : i + 4]

    assert "st.global.v4" in copy[1, 32].compile(np.zeros(128, np.float32), np.zeros(128, np.float32)).ptx


def test_clocks_go_on_while_a_thread_sleeps(machine):
    @lw.kernel
    def pause(times):
        times[0] = nv.clock64()
        now = start = nv.globaltimer()
        while now - start < 20_000:
            nv.nanosleep(1000)
            now = nv.globaltimer()
        times[1], times[2] = nv.clock64(), now - start

    times = np.zeros(3, np.uint64)
    machine.run(pause[1, 1], times)
    assert times[1] > times[0] and times[2] >= 20_000


def test_setmaxnreg_hands_registers_from_one_warpgroup_to_two(machine, recorded):
    @lw.kernel(max_registers=168)
    def specialised(x, y):
        t = lw.thread_idx.x
        if t < 128:
            nv.setmaxnreg(40, action="dec")
        else:
            nv.setmaxnreg(232, action="inc")
            held = nv.pin(lw.vector(x[t - 128, 0:200]))  # more than a thread starts with
            nv.bar_sync(1, 256)
            y[t - 128, 0:200] = held[::-1]

    x = np.random.default_rng(0).integers(0, 1000, (256, 200), np.int32)
    y = np.zeros_like(x)
    built = specialised[1, 384].compile(x, y)
    assert (built.registers, built.spill_bytes) == (168, 0)  # with fewer to start with, "inc" would wait for ever
    machine.run(specialised[1, 384], x, y)
    np.testing.assert_array_equal(y, x[:, ::-1])
    recorded(y)


@pytest.mark.parametrize(
    ("limit", "threads", "count", "action", "target", "message"),
    [
        (None, 128, 40, "dec", "sm_90a", "needs a limit on the kernel's registers"),
        (168, 160, 40, "dec", "sm_90a", "whole warpgroups"),
        (168, 128, 44, "dec", "sm_90a", "multiple of 8 from 24 to 256"),
        (168, 128, 40, "down", "sm_90a", "action must be"),
        (255, 384, 176, "dec", "sm_90a", "start with 168 registers"),
        (96, 256, 176, "inc", "sm_90a", "can reach 168"),
        (168, 128, 40, "dec", "sm_120", "needs sm_90a or sm_100a"),
    ],
)
def test_an_illegal_setmaxnreg_is_refused(limit, threads, count, action, target, message):
    @lw.kernel(max_registers=limit)
    def refused():
        nv.setmaxnreg(count, action=action)

    with pytest.raises(lw.CompileError, match=message) as caught:
        refused[1, threads].compile(target=target)
    assert "nv.setmaxnreg(count, action=action)" in str(caught.value)
