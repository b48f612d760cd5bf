import functools
import operator

import numpy as np
import pytest

import lanewise as lw
from lanewise import nv


def test_votes(machine, recorded):
    @lw.kernel
    def vote(flags, y):
        t = lw.thread_idx.x
        for k, mode in enumerate(["ballot", "any", "all"]):
            y[k, t] = nv.vote_sync(flags[t], mode=mode)
        if lw.lane_idx < 4:
            y[3, t] = nv.vote_sync(flags[t], members=0xF)

    flags = np.concatenate([np.arange(32) % 3 == 1, np.ones(32, bool), np.zeros(32, bool)])
    y = np.zeros((4, 3, 32), np.int64)
    machine.run(vote[1, 96], flags, y.reshape(4, 96))
    assert (y[:3] == np.array([[0x92492492, 0xFFFFFFFF, 0], [1, 1, 0], [0, 1, 0]])[..., None]).all()
    assert (y[3, :, :4].T == [2, 15, 0]).all()
    recorded(y)


MASKS = (0xFFFFFFFF, 0x00F0F00C)


def lanes_of(mask):
    return [lane for lane in range(32) if mask >> lane & 1]


def among_members(machine, functions, x):
    """Apply each `function(value, members)` in the lanes of each mask. The result is [masks, functions, lanes]."""

    @lw.kernel
    def apply(x, y):
        for m, members in enumerate(MASKS):
            if lw.u32(members) >> lw.lane_idx & 1:
                for k, function in enumerate(functions):
                    y[m, k, lw.lane_idx] = function(x[lw.lane_idx], members)

    y = np.zeros((len(MASKS), len(functions), 32), np.int64)
    machine.run(apply[1, 32], x, y)
    return y


def test_shuffles(machine, recorded):
    sources = {
        ("idx", 32): lambda lane: 5,
        ("idx", 8): lambda lane: lane // 8 * 8 + 5,
        ("up", 16): lambda lane: lane - 5 if lane % 16 >= 5 else lane,
        ("down", 8): lambda lane: lane + 5 if lane % 8 < 3 else lane,
        ("bfly", 32): lambda lane: lane ^ 5,
    }

    @lw.kernel
    def shuffle(y):
        for k, (mode, width) in enumerate(sources):
            y[k, lw.lane_idx] = nv.shfl_sync(lw.thread_idx.x, 5, mode=mode, width=width)

    y = np.zeros((len(sources), 32), np.int32)
    machine.run(shuffle[1, 32], y)
    assert y.tolist() == [list(map(source, range(32))) for source in sources.values()]
    recorded(y)


def test_elect_picks_the_lowest_member(machine, recorded):
    y = among_members(machine, [lambda x, members: nv.elect_sync(members)], np.zeros(32, np.int32))
    assert [np.flatnonzero(row).tolist() for row in y[:, 0]] == [[0], [2]]
    recorded(y)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_match(machine, recorded, dtype):
    x = (np.random.default_rng(0).integers(0, 5, 32) << 33).astype(dtype)
    x[lanes_of(MASKS[1])] = x[0]
    y = among_members(
        machine, [lambda x, m, mode=mode: nv.match_sync(x, mode=mode, members=m) for mode in ("any", "all")], x
    )
    for mask, (any_match, all_match) in zip(MASKS, y, strict=True):
        lanes = lanes_of(mask)
        assert any_match[lanes].tolist() == [sum(1 << k for k in lanes if x[k] == x[lane]) for lane in lanes]
        assert set(all_match[lanes]) == {mask if mask == MASKS[1] else 0}
    recorded(y)


@pytest.mark.parametrize("dtype", [lw.i32, lw.u32], ids=str)
def test_redux(machine, recorded, dtype):
    ops = {"add": operator.add, "min": min, "max": max, "and": operator.and_, "or": operator.or_, "xor": operator.xor}
    x = (np.random.default_rng(0).integers(0, 2**32, 32, np.uint32) & 0xFFF0FFFF | 0x0F00).view(dtype.numpy)
    y = among_members(machine, [lambda x, m, op=op: nv.redux_sync(x, op=op, members=m) for op in ops], x)
    for mask, results in zip(MASKS, y, strict=True):
        lanes = lanes_of(mask)
        wanted = [{dtype.wrap(functools.reduce(combine, x[lanes].tolist()))} for combine in ops.values()]
        assert [set(row[lanes].tolist()) for row in results] == wanted
    recorded(y)
