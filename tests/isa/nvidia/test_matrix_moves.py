import numpy as np
import pytest
from sim.expectations import flagged

import lanewise as lw
from lanewise import nv

FORMS = [(count, trans) for count in (1, 2, 4) for trans in (False, True)]
WARPS = 2
MATRICES = np.random.default_rng(0).permutation(WARPS * 256).astype(np.uint16).reshape(WARPS, 4, 8, 8) + 1


def in_registers(matrices, trans):
    """[warp, matrix, row, column] as [thread, matrix, half]: four lanes in turn hold a row."""
    return (matrices.mT if trans else matrices).reshape(WARPS, 4, 32, 2).swapaxes(1, 2).reshape(-1, 4, 2)


def own_row(stage):
    """Rows lie 48 bytes apart, in a scrambled order."""
    return stage[lw.thread_idx.x * 5 % (32 * WARPS), 8:16]


@lw.kernel
def load(x, y, COUNT: lw.Const, TRANS: lw.Const):
    t, row = lw.thread_idx.x, own_row(lw.shared(lw.u16, (32 * WARPS, 24)))
    if lw.lane_idx < 8 * COUNT:  # the other lanes' rows stay uninitialised
        row.store(x[t, 0:8])
    lw.sync_warp()
    y[t, 0 : 2 * COUNT] = nv.ldmatrix(row, COUNT, trans=TRANS).view(lw.u16)


@lw.kernel
def store(x, y, COUNT: lw.Const, TRANS: lw.Const):
    t, row = lw.thread_idx.x, own_row(lw.shared(lw.u16, (32 * WARPS, 24)))
    row.store(0)
    lw.sync_warp()
    scattered = lw.vector(x[t, 0:16]).view(lw.u32)[::-2]
    nv.stmatrix(row, scattered[:COUNT], trans=TRANS)
    lw.sync_warp()
    y[t, 0:8] = row


@pytest.mark.parametrize(("count", "trans"), FORMS)
def test_ldmatrix(machine, recorded, count, trans):
    y = np.zeros((32 * WARPS, 8), np.uint16)
    machine.run(load[1, 32 * WARPS], MATRICES.reshape(-1, 8), y, count, trans)
    np.testing.assert_array_equal(y.reshape(-1, 4, 2)[:, :count], in_registers(MATRICES, trans)[:, :count])
    recorded(y)


@pytest.mark.parametrize(("count", "trans"), FORMS)
def test_stmatrix_from_registers_that_are_not_adjacent(machine, recorded, count, trans):
    x, y = np.zeros((32 * WARPS, 8, 2), np.uint16), np.ones_like(MATRICES)
    x[:, ::-2] = in_registers(MATRICES, trans)
    machine.run(store[1, 32 * WARPS], x.reshape(-1, 16), y.reshape(-1, 8), count, trans)
    np.testing.assert_array_equal(y, np.where(np.arange(4)[:, None, None] < count, MATRICES, 0))
    recorded(y)


@pytest.mark.parametrize("move", ["ldmatrix", "stmatrix"])
def test_the_other_lanes_addresses_are_ignored(machine, recorded, move):
    @lw.kernel
    def copy(x, y):
        t, stage = lw.thread_idx.x, lw.shared(lw.u32, 128)[:32]
        row = stage.at(4 * t)  # out of bounds from lane 8 on
        if move == "ldmatrix":
            stage[t] = x[t]
            lw.sync_warp()
            y[t] = nv.ldmatrix(row)[0]
        else:
            nv.stmatrix(row, x[t])
            lw.sync_warp()
            y[t] = stage[t]

    x, y = np.arange(1, 33, dtype=np.uint32), np.zeros(32, np.uint32)
    machine.run(copy[1, 32], x, y)
    np.testing.assert_array_equal(y, x)
    recorded(y)


def test_a_misaligned_row_is_a_finding():
    @lw.kernel
    def crooked(step):
        nv.stmatrix(lw.shared(lw.u32, 64).at(lw.lane_idx * step), lw.u32(0))  # <-

    assert "aligned to 16 bytes" in flagged("misaligned", crooked, crooked[1, 32], 2)
