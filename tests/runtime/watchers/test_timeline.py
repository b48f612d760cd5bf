import contextlib
import ctypes
import itertools
import json
import re
import runpy
import threading
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import nv, ops
from lanewise.frontend.tracer.spans import LogShape
from lanewise.isa.nvidia import scheduling
from lanewise.runtime.kernel import specialization_of
from lanewise.runtime.watchers import span_logs
from lanewise.runtime.watchers import timeline as timelines
from lanewise.runtime.watchers.dry_run import DryRun


@lw.kernel
def count(y, trips):
    with lw.span("all", role="counter"):
        total = 0
        for i in range(trips):
            with lw.span("trip"):
                total += i
        y[lw.block_idx.x, lw.thread_idx.x] = total


def counted(machine, blocks, threads, trips):
    machine.call(count[blocks, threads], y := np.zeros((blocks, threads), np.int32), trips)
    assert (y == sum(range(trips))).all()


def names(timeline):
    return [span.name for span in timeline.spans]


def test_each_warp_records_its_nested_spans_in_order(machine):
    with lw.timeline() as timeline:
        counted(machine, 2, 40, 70)
    assert (timeline.dropped, timeline.unit) == (0, "microseconds" if machine.is_gpu else "steps")
    tracks = {key: list(spans) for key, spans in itertools.groupby(timeline.spans, lambda x: (x.block, x.warp, x.lane))}
    assert list(tracks) == [(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0)]
    for outer, *inner in tracks.values():
        assert outer[:4] == ("all", "counter", "count", 0) and [span.name for span in inner] == ["trip"] * 70
        times = [
            outer.start,
            *(t for x in inner for t in (x.start, x.start + x.duration)),
            outer.start + outer.duration,
        ]
        assert min(np.diff(times)) > -1e-6 and outer.duration > 0
    assert min(span.start for span in timeline.spans) == 0


@lw.device
def search(limit):
    with lw.span("search"):
        for i in range(9):
            with lw.span("trip"):
                if i == 0:
                    continue
                if i == limit:
                    return i
                if i == 3:
                    break
    return -1


def test_every_way_out_ends_a_span(machine):
    @lw.kernel
    def leave(y):
        with lw.span("kernel"):
            y[lw.thread_idx.x] = found = search(2 + 5 * lw.warp_idx)
            if found > 0:
                return
        with lw.span("after"):
            pass

    with lw.timeline() as timeline:
        machine.run(leave[1, 64], y := np.zeros(64, np.int32))
    assert y.tolist() == [2] * 32 + [-1] * 32
    assert names(timeline) == ["kernel", "search", *["trip"] * 3, "kernel", "search", *["trip"] * 4, "after"]


def test_lanes_that_diverge_lose_no_spans_and_have_their_own_tracks(machine, tmp_path):
    @lw.kernel
    def diverge(y):
        for lane in range(32):
            if lw.lane_idx == lane:
                for _ in range(70 if lane == 5 else 1):
                    with lw.span("alone", role="soloist"):
                        y[lane] += 1
        lw.sync_warp()
        if nv.elect_sync():
            with lw.span("elected"):
                y[32] = lw.lane_idx

    with lw.timeline(tmp_path / "trace.json", capacity=102) as timeline:
        machine.run(diverge[1, 32], y := np.zeros(33, np.int32))
    expected = {("alone", lane): 70 if lane == 5 else 1 for lane in range(32)} | {("elected", y[32]): 1}
    assert Counter((span.name, span.lane) for span in timeline.spans) == expected
    tracks = [e["args"]["name"] for e in read(tmp_path / "trace.json")["traceEvents"] if e["name"] == "thread_name"]
    assert tracks == ["soloist, warp 0", *(f"soloist, warp 0, lane {lane}" for lane in range(1, 32))]


@pytest.mark.parametrize("trips", [12, 2200])
def test_spans_past_the_capacity_are_counted_and_reported(machine, trips, tmp_path):
    dropped = 2 * (trips + 1 - 10)
    with pytest.warns(RuntimeWarning, match=f"dropped {dropped:,} spans") as caught:
        with lw.timeline(tmp_path / "trace.json", capacity=10) as timeline, quickly(machine):
            counted(machine, 1, 64, trips)
    assert caught[0].filename == __file__
    assert names(timeline) == ["trip"] * 20
    assert timeline.dropped == read(tmp_path / "trace.json")["otherData"]["dropped"] == dropped


def quickly(machine):
    return contextlib.nullcontext() if machine.is_gpu else lw.simulate(races=False)


def test_a_timeline_is_bounded_over_all_its_launches(machine, monkeypatch):
    monkeypatch.setattr(timelines, "MOST_SPANS", 6)
    with pytest.warns(RuntimeWarning, match="dropped 6 spans"), lw.timeline(capacity=6) as timeline:
        for _ in range(3):
            counted(machine, 1, 32, 3)
    assert [span.launch for span in timeline.spans] == [0, 0, 0, 0, 1, 1]
    assert timeline.spans[4].start > timeline.spans[0].start + timeline.spans[0].duration


def test_only_the_chosen_blocks_are_timed(machine):
    @lw.kernel
    def place(y):
        own = lw.block_idx.x + 3 * lw.block_idx.y + 6 * lw.block_idx.z
        for _ in range(own):
            with lw.span("once for each block before"):
                y[own, lw.thread_idx.y, lw.thread_idx.x] = 1

    y = np.zeros((12, 5, 8), np.int32)
    with lw.timeline(blocks=range(2, 100, 4)) as timeline:
        machine.run(place[(3, 2, 2), (8, 5)], y)
    assert Counter((x.block, x.warp) for x in timeline.spans) == {(b, w): b for b in (2, 6, 10) for w in (0, 1)}
    assert y[1:].all()
    with pytest.warns(RuntimeWarning, match=r"no block of range\(12, 13\)"), lw.timeline(blocks=range(12, 13)):
        machine.run(place[(3, 2, 2), (8, 5)], y)


def read(path):
    return json.loads(path.read_text("utf-8"))


def test_the_trace_has_a_version_and_any_name_stays_text(machine, tmp_path):
    texts = ['say "when"', "back\\slash\n*/", "größe 大小 \ud800", "class", "%d $x {0}", ""]

    @lw.kernel
    def größe(y):
        for text in texts:
            with lw.span(text, role=texts[0]):
                y[lw.thread_idx.x] += 1

    with lw.timeline(path := tmp_path / 'a "trace".json') as timeline:
        machine.run(größe[1, 32], np.zeros(32, np.int32))
    trace = read(path)
    assert trace["otherData"].items() >= {"format": "lanewise-timeline", "version": 1, "unit": timeline.unit}.items()
    slices = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert [(x["name"], x["ts"], x["dur"]) for x in slices] == [(x.name, x.start, x.duration) for x in timeline.spans]
    assert names(timeline) == texts and "大小".encode() in path.read_bytes()
    named = {event["name"]: event for event in trace["traceEvents"] if event["ph"] == "M"}
    remark = "" if machine.is_gpu else " (simulated: steps, not time)"
    assert named["process_name"]["args"]["name"] == f"größe, launch 0, block 0{remark}"
    assert named["thread_name"]["args"]["name"] == 'say "when", warp 0'
    assert {(x["pid"], x["tid"]) for x in slices} == {(named["process_name"]["pid"], named["thread_name"]["tid"])}
    assert list(tmp_path.iterdir()) == [path]


def without_lines(source):
    return re.sub(r"#line.*\n", "", source)


@pytest.mark.parametrize("target", ["sm_75", "sm_90a", "gfx942"])
def test_outside_a_timeline_spans_leave_no_trace_in_the_code(target):
    def plain():
        @lw.kernel
        def count(y, trips):
            total = 0
            for i in range(trips):
                total += i
            y[lw.block_idx.x, lw.thread_idx.x] = total

        return count

    def source(kernel):
        with lw.simulate(target):
            (pending,) = DryRun(lambda: kernel[1, 64](np.zeros((1, 64), np.int32), 3)).launches
        return without_lines(pending.specialization.source)

    assert source(count) == source(plain())


def test_timing_adds_no_barrier_or_shared_memory_and_bounds_no_loop():
    @lw.kernel(wait_limit=1)
    def halve(y):
        while y[lw.thread_idx.x] > 0:
            with lw.span("halve"):
                y[lw.thread_idx.x] //= 2

    with pytest.warns(RuntimeWarning, match="launched no kernel"), lw.timeline():
        built = halve[1, 64].compile(np.zeros(64, np.int32), target="sm_75")
    assert "%clock64" in built.ptx and not re.search(r"bar\.|barrier|fence|trap", built.ptx) and not built.shared_bytes


def test_a_race_is_still_found_and_a_failed_block_leaves_the_file_alone(tmp_path):
    @lw.kernel
    def clash(y):
        with lw.span("write"):
            y[0] = lw.thread_idx.x

    (path := tmp_path / "trace.json").write_text("earlier")
    with pytest.raises(lw.HazardError, match="race"), lw.timeline(path):
        clash[1, 64](np.zeros(1, np.int32))
    assert path.read_text() == "earlier"


def test_the_product_shows_its_producer_and_consumers(machine):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 192)).astype(np.float16)
    with lw.timeline(blocks=range(1)) as timeline:
        product = machine.call(ops.matmul, a, b.T)
    np.testing.assert_array_equal(product, a.astype(np.float64) @ b.T)
    consumer = ["wait for a full stage", "MMA"] * 3 + ["epilogue"]
    assert names(timeline) == consumer * 4 + ["wait for an empty stage", "TMA load"] * 3
    assert {x.warp: x.role for x in timeline.spans if x.role} == dict(enumerate(["consumer"] * 4 + ["producer"]))


def test_the_timed_product_neither_spills_nor_serialises():
    a = np.zeros((4096, 4096), ml_dtypes.bfloat16)
    (pending,) = DryRun(lambda: ops.matmul(a, a.T)).launches
    timed = span_logs.with_log(pending.arguments, LogShape(range(8), 4096))
    built = specialization_of(pending.launch, timed, pending.specialization.function.target).build(warn=False)
    assert "%clock64" in built.ptx and (built.spill_bytes, built.why_wgmma_is_serialised) == (0, None)


@pytest.fixture
def clearing(request):
    """The fake GPU learns to clear memory and to tell its clock."""
    if "gpu" not in request.keywords:
        fake = request.getfixturevalue("fake")
        fake.attributes["CLOCK_RATE"] = 2_000_000
        fake.cuMemsetD8Async = lambda address, value, nbytes, stream: (ctypes.memset(address, value, nbytes) and 0,)


def test_remembered_calls_are_timed_inside_a_timeline_and_only_there(tensor, clearing):
    kernel = lw.kernel(count.__wrapped__)

    @lw.operator
    def twice(y, trips):
        kernel[1, 32](y, trips)
        kernel[1, 32](y, trips)

    y = tensor([[0] * 32], torch.int32)
    for _ in range(2):
        for _ in range(3):
            kernel[1, 32](y, 2), twice(y, 2)
        with lw.timeline(capacity=8) as timeline:
            for _ in range(2):
                kernel[1, 32](y, 2), twice(y, 3)
        kernel[1, 32](y, 2), twice(y, 3)
        assert Counter(span.launch for span in timeline.spans) == dict(enumerate([3, 4, 4] * 2))
        assert timeline.unit == "microseconds" and y.tolist() == [[3] * 32]


def test_what_cannot_be_timed_is_refused_before_its_launch(fake, clearing):
    kernel, y = lw.kernel(count.__wrapped__), torch.zeros(99, 32, dtype=torch.int32)
    with pytest.raises(ValueError, match="a smaller capacity"), lw.timeline(blocks=range(99), capacity=10**6):
        kernel[99, 32](y, 2)
    with pytest.raises(ValueError, match="only NVIDIA's chips; count is for gfx942"), lw.timeline():
        with lw.simulate("gfx942"):
            kernel[1, 32](y, 2)
    fake.is_capturing = True
    with pytest.raises(RuntimeError, match="cannot be captured"), lw.timeline():
        kernel[1, 32](y, 2)
    fake.is_capturing = False
    assert not y.any()
    with pytest.raises(ValueError, match="both simulated launches and real ones"), lw.timeline() as timeline:
        with lw.simulate():
            kernel[1, 32](y, 2)
        kernel[1, 32](y, 3)
    assert names(timeline) == ["all", "trip", "trip"] and y.max() == 1 and not fake.launches and not fake.allocations


def test_another_thread_is_not_timed():
    y = np.zeros((1, 32), np.int32)
    with pytest.warns(RuntimeWarning, match="this thread launched no kernel"), lw.timeline():
        (thread := threading.Thread(target=count[1, 32], args=(y, 3))).start()
        thread.join()
    assert (y == 3).all()


@pytest.mark.parametrize("tick", [32, 1000])
def test_cycles_of_separate_clocks_become_one_time(tick):
    """Two SMs at 1.5 GHz that begin 50 µs apart, and a shared clock that moves in ticks."""
    epoch, began = 1_700_000_000 * 10**9, np.c_[[0, 50_000]]
    ends = np.sort(np.random.default_rng(0).integers(1000, 200_000, (2, 300)) * 2, axis=1)
    cycles, true = ends * 3 // 2, epoch + began + ends
    readings = list(map(span_logs.Readings, cycles, true // tick * tick))
    gigahertz = span_logs.measured_gigahertz(readings)
    assert gigahertz == pytest.approx(1.5, rel=tick / 390_000)
    records = span_logs.Records(np.repeat([0, 1], 300), None, None, None, cycles.ravel() - 300, cycles.ravel())
    starts, found = span_logs.in_nanoseconds(records, readings, gigahertz)
    assert np.ptp(found - true.ravel()) <= tick and abs(found - starts - 200).max() <= 1
    assert span_logs.measured_gigahertz([span_logs.Readings(cycles[0, :3], true[0, :3])]) is None


@pytest.mark.parametrize("first", [2**46 - 5000, 2**63 + 2**47 - 5000])
def test_the_count_of_cycles_may_outgrow_its_bits(first, monkeypatch):
    monkeypatch.setattr(scheduling, "_TIME", itertools.count(first, 1000))
    with lw.timeline() as timeline:
        count[1, 32](np.zeros((1, 32), np.int32), 3)
    assert [(x.start, x.duration) for x in timeline.spans] == [(0, 7), (1, 1), (3, 1), (5, 1)]


def misuse_number():
    with lw.span(3):
        pass


def misuse_value():
    with lw.span(f"lane {lw.lane_idx}"):
        pass


def misuse_twice():
    with (again := lw.span("again")), again:
        pass


OUTSIDE = lw.span("outside")


def misuse_outside():
    with OUTSIDE:
        pass


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (misuse_number, "name must be a string"),
        (misuse_value, "name must be known while compiling"),
        (misuse_twice, "entered only once"),
        (misuse_outside, "made outside the kernel"),
    ],
)
def test_a_misused_span_is_refused_even_with_no_timeline(body, message):
    with pytest.raises(lw.CompileError, match=message) as caught:
        lw.kernel(body)[1, 32]()
    assert caught.value.line == body.__code__.co_firstlineno + 1


def test_a_helper_with_spans_is_still_plain_python_on_the_host():
    assert (search(2), search(7)) == (2, -1)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"blocks": 4}, TypeError, "must be a range"),
        ({"blocks": range(0)}, ValueError, "not be empty"),
        ({"blocks": range(4, 0, -1)}, ValueError, "count up"),
        ({"capacity": 0}, ValueError, "capacity must be"),
        ({"path": "no such folder/trace.json"}, FileNotFoundError, "there is no folder"),
        ({"path": "."}, ValueError, "not an ordinary file"),
    ],
)
def test_bad_settings_are_refused_before_the_block(settings, error, message):
    with pytest.raises(error, match=message), lw.timeline(**settings):
        pytest.fail("the block ran")


def test_the_example_writes_a_trace_and_sums_it_up(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path / "trace.json")])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "matmul_timeline.py"), run_name="__main__")
    counts = Counter(event["name"] for event in read(tmp_path / "trace.json")["traceEvents"] if event["ph"] == "X")
    rows = re.findall(r"(?m)^(?:producer|consumer) +(\D+?) +(\d+) ", capsys.readouterr().out)
    assert {name: int(count) for name, count in rows} == counts and "MMA" in counts


def test_the_manuals_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "inspecting.md").read_text("utf-8")
    (tmp_path / "manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    runpy.run_path("manual.py")
    assert read(tmp_path / "trace.json")["otherData"]["launches"][0]["kernel"] == "hand_over"
