import sys
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise import nv


def tile(x):
    return lw.warp.load(x.tile((32, 32)))


def accumulator():
    return lw.Accumulator(lw.warp, lw.f32, (32, 32), using=nv.mma_sync, inputs=lw.bf16)


@lw.kernel
def attempt(x, SLIP: lw.Const):
    SLIP(x)


@pytest.mark.parametrize(
    ("slip", "fix"),
    [
        (lambda x: np.exp(x[0, 0]), "use lw.exp"),
        (lambda x: np.exp(tile(x)), "use lw.exp"),
        (lambda x: tile(x).astype(lw.f16), "call the type"),
        (lambda x: x[0, 0].to(lw.f16), "call the type"),
        (lambda x: tile(x) @ tile(x), "lw.mma"),
        (lambda x: x @ x, "lw.mma"),
        (lambda x: x[0] * 2, "a view of memory"),
        (lambda x: x[0] > 0, "a view of memory"),
        (lambda x: accumulator() * 2, "acc.load()"),
        (lambda x: accumulator().store(x.tile((32, 32))), "acc.load().store(view)"),
        (lambda x: accumulator().store(x[0].tile(32)), "acc.load().store(view)"),  # as long as its registers
        (lambda x: tile(x) - tile(x).max(1), "keepdims=True"),
        (lambda x: tile(x).max(1) - tile(x).max(1, keepdims=True), "keepdims=True"),
        (lambda x: tile(x).transpose(), ".permute"),
        (lambda x: lw.block.store(tile(x), x), "tile.store(view)"),
        (lambda x: lw.warp.zeros((4, 4)), ".full("),
        (lambda x: lw.shared(lw.f32, 64, 64), "one tuple"),
        (lambda x: lw.shared((64, 64), lw.f32), "the type comes first"),
        (lambda x: lw.thread_idx(), ".x, .y or .z"),
    ],
)
def test_a_habit_from_elsewhere_gets_its_fix(slip, fix):
    with pytest.raises(lw.CompileError) as caught:
        attempt[1, 32](np.ones((32, 32), np.float32), slip)
    assert fix in caught.value.fix


@pytest.mark.parametrize("slip", [lambda x: None + 1, lambda x: x[lw.thread_idx]])
def test_no_fix_is_offered_that_would_not_help(slip):
    with pytest.raises(lw.CompileError) as caught:
        attempt[1, 32](np.ones((32, 32), np.float32), slip)
    assert not caught.value.fix


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise puts the frames back")
def test_an_error_shows_only_the_callers_frames():
    @lw.kernel
    def wrong(y):
        y[0] = "text"

    @lw.operator
    def host(y):
        wrong[1, 1](y)

    for call, frames in ((wrong[1, 1], 1), (wrong[1, 1].compile, 1), (host, 2)):
        with pytest.raises(lw.CompileError) as caught:
            call(np.zeros(1))
        assert [Path(entry.path).name for entry in caught.traceback] == ["test_advice.py"] * frames


def test_a_tiles_window_that_could_be_a_shape_shows_both_spellings():
    @lw.kernel
    def cut(y):
        lw.block.full(0, lw.f32, (128, 128)).tile(64, 64).store(y)

    with pytest.raises(lw.CompileError, match=r"\.tile\(\(64, 64\), \(i, j\)\).*\.tile\(\(64,\), 64\)"):
        cut[1, 128](np.zeros((64, 64)))
