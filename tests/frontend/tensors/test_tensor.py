import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import findings

import lanewise as lw
from lanewise import nv

BASE = np.arange(6 * 7 * 8, dtype=np.int32).reshape(6, 7, 8)
VIEWS = {
    "plain": BASE,
    "offset": BASE[1:, 2:, 1:],
    "transposed": BASE.transpose(2, 0, 1),
    "reversed": BASE[::-1, :, ::-2],
    "broadcast": np.broadcast_to(BASE[0, 0], (3, 2, 8)),
}


@lw.device
def flatten(t, out, position=0):
    if t.ndim == 1:
        for i in range(t.shape[0]):
            out[position + i] = t[i]
    else:
        for i in range(t.shape[0]):
            flatten(t[i], out, position + i * t[i].size)


@lw.kernel
def pick(x, out, shape, INDEX: lw.Const):
    view = x[INDEX]
    for axis, extent in enumerate(view.shape):
        shape[axis] = extent
    flatten(view, out)


def assert_picks_like_numpy(run, x, index):
    expected = x[index]
    out, shape = np.full(expected.size + 1, -1, np.int32), np.zeros(expected.ndim, np.int32)
    run(pick[1, 1], x, out, shape, index)
    assert tuple(shape) == expected.shape
    assert out.tolist() == [*expected.ravel().tolist(), -1]


@pytest.mark.parametrize("x", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(
    "index", [np.s_[...], np.s_[-1, 1:, ::-2], np.s_[None, :-1, ..., 1], np.s_[1:3, :2, -3:]], ids=str
)
def test_indexing_is_numpys(machine, x, index):
    assert_picks_like_numpy(machine.run, x, index)


ends = st.none() | st.integers(-9, 9)
slices = st.builds(slice, ends, ends, st.sampled_from([None, 1, 2, 3, -1, -2]))


@settings(max_examples=150)
@given(slices)
def test_a_slice_is_numpys_or_a_window_that_does_not_fit(piece):
    x = BASE[0, 0, :6]
    with lw.simulate(strict=False) as run:
        out, shape = np.zeros(12, np.int32), np.zeros(1, np.int32)
        pick[1, 1](x, out, shape, piece)
    if run.findings:
        assert {finding.kind for finding in run.findings} == {"out-of-bounds"}
        assert max(piece.start or 0, piece.stop) >= len(x)
    else:
        assert out[: shape[0]].tolist() == x[piece].tolist()


def test_run_time_slices(machine):
    @lw.kernel
    def windows(x, out):
        i = lw.thread_idx.x
        out[i, :4] = lw.vector(x[i : i + 4])
        out[i, 4:8] = x[4 * i : 4 * (i + 1)]
        out[i, 8] = len(x[i:])
        out[i, 9] = len(x[i : 3 * i * i])

    x, out = np.arange(16, dtype=np.int32), np.zeros((4, 10), np.int32)
    machine.run(windows[1, 4], x, out)
    assert out.tolist() == [[*x[i : i + 4], *x[4 * i : 4 * i + 4], len(x[i:]), len(x[i : 3 * i * i])] for i in range(4)]


def test_masked_lanes_touch_nothing(machine):
    @lw.kernel
    def masked(x, y, filled):
        i = 4 * lw.thread_idx.x
        values = x[i : i + 4].load(mask=i < len(x), fill=9)
        y[i : i + 4].store(values + 1, mask=i < len(x))
        filled[lw.thread_idx.x, :4] = values

    x, y, filled = np.arange(8, dtype=np.float16), np.zeros(16, np.float16), np.zeros((4, 4), np.float16)
    machine.run(masked[1, 4], x, y, filled)
    assert y.tolist() == [*range(1, 9), *[0] * 8]
    assert filled.ravel().tolist() == [*range(8), *[9] * 8]


def test_views_of_another_width(machine):
    @lw.kernel
    def reinterpret(x, words, octets):
        i = lw.thread_idx.x
        words[i] = x.view(lw.u32)[1, i]
        octets[i] = x.view(lw.u8).T[i, 2]

    x = np.arange(1000, 1024, dtype=np.uint16).reshape(3, 8)
    words, octets = np.zeros(4, np.uint32), np.zeros(4, np.uint8)
    machine.run(reinterpret[1, 4], x, words, octets)
    assert (words.tolist(), octets.tolist()) == (x.view(np.uint32)[1].tolist(), x.view(np.uint8)[2, :4].tolist())
    assert {finding.kind for finding in findings(reinterpret[1, 2], x[:, 1:7], words, octets)} == {"misaligned"}


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int32, np.float32, np.float64])
@pytest.mark.parametrize("target", ["sm_75", "sm_90a"])
def test_masked_accesses_of_computed_values_stay_wide(dtype, target):
    @lw.kernel
    def twice(x, y):
        n = 16 // x.dtype.itemsize
        starts = [n * lw.thread_idx.x + step for step in (0, 512)]
        for i, values in [(i, x[i : i + n].load(mask=i < len(x))) for i in starts]:
            y[i : i + n].store(values * x.dtype(3), mask=i < len(x))

    x = np.zeros(1024, dtype)
    accesses = re.findall(r"\b(?:LDG|STG)\S*", twice[1, 32].compile(x, x, target=target).assembly)
    assert len(accesses) == 4 and all(".128" in access for access in accesses)


@pytest.mark.parametrize(("start", "width"), [(0, "128"), (1, "U16")])
def test_accesses_are_as_wide_as_is_proven_safe(start, width):
    @lw.kernel
    def move(x, y):
        i = 8 * lw.thread_idx.x
        y[i : i + 8] = x[i : i + 8]

    x = np.zeros(300, np.float16)[start:][:256]
    assert set(re.findall(r"(?:LDG|STG)\.E\.(\w+)", move[1, 32].compile(x, x).assembly)) == {width}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x[0, 0], "too many indices"),
        (lambda x: x[0.5], "must be an integer"),
        (lambda x: x[x[0] > 0], "must be an integer"),
        (lambda x: x[::0], "step cannot be zero"),
        (lambda x: x[:: lw.thread_idx.x], "compile-time integer"),
        (lambda x: x + 1, "unsupported operand"),
        (lambda x: x == 0, "cannot be compared"),
        (lambda x: list(x), "cannot unroll"),
        (lambda x: x[::2].view(lw.u8), "adjacent elements"),
        (lambda x: x.load(), "known while compiling"),
        (lambda x: x[:4].store(lw.vector([1, 2])), "a vector of 4"),
        (lambda x: lw.shared(lw.f32, 4)[4], "outside axis 0"),
        (lambda x: lw.shared(lw.f32, x.shape[0]), "compile-time integer"),
        (lambda x: lw.shared(float, 4), "such as lw.f32"),
        (lambda x: lw.shared(lw.f32, 0), "must be positive"),
        (lambda x: lw.shared(lw.f32, 4, align=48), "power of two"),
        (lambda x: lw.shared(lw.e2m1, 4), "packed"),
        (lambda x: lw.local(lw.f32, 4).address, "no address"),
    ],
)
def test_misuse_is_refused_at_its_line(misuse, message):
    @lw.kernel
    def caller(x):
        misuse(x)

    with pytest.raises(lw.CompileError, match=message) as caught:
        caller[1, 32](np.zeros(8, np.float32))
    assert (caught.value.file, caught.value.line) == (__file__, misuse.__code__.co_firstlineno)


@pytest.mark.parametrize("library", ["numpy", "numpy.dtype", "torch"])
def test_a_type_may_be_named_as_the_host_libraries_name_it(library):
    import ml_dtypes
    import torch

    wide, narrow, flag = {
        "numpy": (np.float32, ml_dtypes.bfloat16, np.bool_),
        "numpy.dtype": map(np.dtype, (np.float32, ml_dtypes.bfloat16, bool)),
        "torch": (torch.float32, torch.bfloat16, torch.bool),
    }[library]

    @lw.kernel
    def kernel(x):
        assert (lw.shared(narrow, 4).dtype, lw.local(flag, 4).dtype) == (lw.bf16, lw.bool_)
        assert x.view(narrow).dtype is lw.f32(0).view(narrow).dtype is lw.vector([1], narrow).dtype is lw.bf16
        acc = lw.Accumulator(lw.warp, wide, (16, 8), using=nv.mma_sync, inputs=narrow)
        assert (acc.dtype, acc.inputs) == (lw.f32, (lw.bf16, lw.bf16))
        lw.warp.full(1.01, narrow, 32).store(x)

    x = np.zeros(32, np.float32)
    kernel[1, 32](x)
    assert set(x) == {1 + 2**-7}
