import dataclasses

import numpy as np
import pytest
from machines import findings
from sim.expectations import marked_lines

import lanewise as lw
from lanewise import nv


@lw.kernel
def rotate(x, y, rounds, SYNCS: lw.Const = (True, True), SHARED: lw.Const = 1):
    """Each round moves every element one block down, and adds 1."""
    lw.shared(lw.u8, SHARED)[0:1].store(0, mask=lw.block.leader)
    for _ in range(rounds):
        y[lw.grid.rank] = x[(lw.grid.rank + lw.block.size) % lw.grid.size] + 1
        if SYNCS[0]:
            lw.grid.sync()
        x[lw.grid.rank] = y[(lw.grid.rank + 1) % lw.grid.size]
        if SYNCS[1]:
            lw.grid.sync()


def arrays(count):
    return np.arange(count, dtype=np.int32), np.zeros(count, np.int32)


@pytest.mark.parametrize(
    ("grid", "block", "options"),
    [(1, 32, {}), ((3, 2, 2), (5, 8), {}), (70, 33, {}), (8, 64, {"cluster": 2})],
)
def test_a_grid_sync_orders_all_blocks(machine, grid, block, options):
    threads = np.prod(block)
    x, y = arrays(np.prod(grid) * threads)
    expected = np.roll(x, -3 * (threads + 1)) + 3
    machine.run(rotate.configure(grid, block, cooperative=True, **options), x, y, 3)
    np.testing.assert_array_equal(x, expected)


def test_it_goes_with_a_dependent_launch(machine):
    @lw.kernel
    def mirror(x, y):
        nv.griddepcontrol_wait()
        x[lw.grid.rank] = lw.grid.rank
        lw.grid.sync()
        y[lw.grid.rank] = x[lw.grid.size - 1 - lw.grid.rank]

    x, y = arrays(128)
    machine.run(mirror.configure(4, 32, cooperative=True, pdl=True), x, y)
    np.testing.assert_array_equal(y, np.arange(128)[::-1])


@pytest.mark.parametrize("syncs", [(True, False), (False, True)])
def test_each_sync_is_needed(syncs):
    found = findings(rotate.configure(3, 32, cooperative=True), *arrays(96), 2, syncs)
    assert found and {finding.kind for finding in found} == {"race"}


def test_the_largest_grid_runs_and_one_more_block_is_refused(machine):
    @lw.operator
    def fill_the_chip(x, y, extra):
        blocks = rotate[1, 32].resident_blocks(x, y, 1, SHARED=100_000) + extra
        rotate.configure(blocks, 32, cooperative=True)(x, y, 1, SHARED=100_000)
        return blocks, lw.target_of(x).sm_count

    x, y = arrays(20_000)
    blocks, sm_count = machine.call(fill_the_chip, x, y, 0)
    assert blocks == 2 * sm_count
    np.testing.assert_array_equal(x[: 32 * blocks], np.roll(np.arange(32 * blocks), -33) + 1)
    with pytest.raises(ValueError, match=f"all its {blocks + 1} blocks at once, but sm_.* holds {blocks} of rotate"):
        machine.call(fill_the_chip, x, y, 1)


@pytest.mark.parametrize(("threads", "shared", "each"), [(32, 1, 32), (1024, 1, 2), (64, 45_569, 4), (64, 45_568, 5)])
def test_occupancy_follows_threads_and_shared_memory(machine, threads, shared, each):
    @lw.operator
    def ask(x, y):
        return rotate[1, threads].resident_blocks(x, y, 1, SHARED=shared) / lw.target_of(x).sm_count

    assert machine.call(ask, *arrays(1)) == each


def test_occupancy_follows_the_target():
    small = dataclasses.replace(lw.target_of(np.zeros(1)), sm_count=3)
    assert rotate[1, 512].resident_blocks(*arrays(1), 1, target="sm_86") == 84 * 3
    assert rotate.configure(4, 1024, cluster=4).resident_blocks(*arrays(1), 1, target=small) == 4


def test_a_sync_needs_a_cooperative_launch(machine):
    with pytest.raises(ValueError, match=r"calls lw.grid.sync\(\).*cooperative=True"):
        machine.run(rotate[2, 32], *arrays(64), 1)


def test_a_block_that_skips_the_sync_is_a_deadlock():
    @lw.kernel
    def early(count):
        if lw.block.index >= count:
            return
        lw.grid.sync()  # <-

    (found,) = findings(early.configure(5, 64, cooperative=True), 3)
    assert (found.kind, set(found.lines)) == ("deadlock", set(marked_lines(early)))
    assert "the grid's barrier, which 3 of its 5 blocks have reached" in found.message


def test_half_a_block_at_the_sync_is_divergence():
    @lw.kernel
    def half():
        if lw.warp_idx == 0:
            lw.grid.sync()  # <-

    found = findings(half.configure(2, 64, cooperative=True))
    assert [(finding.kind, finding.lines) for finding in found] == [("divergence", marked_lines(half))]


def test_it_assembles_for_the_oldest_chip_and_is_refused_on_amd():
    assert rotate.configure(2, 64, cooperative=True).compile(*arrays(128), 1, target="sm_75").registers
    with pytest.raises(ValueError, match="ROCm's device library"):
        rotate.configure(2, 64, cooperative=True).compile(*arrays(128), 1, target="gfx942")
    with pytest.raises(lw.CompileError, match="two launches"):
        rotate[2, 64].compile(*arrays(128), 1, target="gfx942")
