"""Seeded random tiles, and a check of what an operation gives in every thread that holds a copy."""

import math

import numpy as np
from tiles.dealing import random_layout

import lanewise as lw

EXTENTS = [(256,), (384,), (16, 24), (12, 20), (4, 8, 6), (8, 64), (5, 96)]
# The threads of a block, the blocks of a cluster, and the target that the simulator plays.
GROUPS = [
    (32, 1, "sm_90a"),
    (48, 1, "sm_75"),
    (128, 1, "sm_90a"),
    (96, 1, "sm_80"),
    (32, 3, "sm_90a"),
    (128, 1, "gfx942"),
]


def random_cases(seed, threads, count, most_values=12):
    """Each is a shape, a layout that may overhang it, and an axis."""
    rng, cases = np.random.default_rng(seed), []
    while len(cases) < count:
        extents = EXTENTS[rng.integers(len(EXTENTS))]
        shape = tuple(int(rng.integers(2, n + 1)) if rng.random() < 0.4 else n for n in extents)
        layout = random_layout(rng, extents, threads)
        if layout[1].size <= most_values:
            cases.append((shape, layout, int(rng.integers(len(shape)))))
    return cases


@lw.kernel
def _apply(x, tables, places, OPERATION: lw.Const, SHAPE: lw.Const, LAYOUT: lw.Const, SHAPES: lw.Const):
    group = lw.cluster
    results = OPERATION(group.load(x[: math.prod(SHAPE)].reshape(SHAPE), LAYOUT), lw.shared(lw.u64, 6144))
    for i, tile in enumerate(results if isinstance(results, tuple) else [results]):
        assert tile.dtype is tables.dtype if i == 0 else tile.dtype.bits <= 32
        assert getattr(tile, "shape", ()) == SHAPES[i]
        if not isinstance(tile, lw.Tile):
            tile = group.full(tile, tile.dtype, 1)
        place = sum(tile.coords(axis) * math.prod(tile.shape[axis + 1 :]) for axis in lw.unroll(tile.ndim))
        for axis in lw.unroll(tile.ndim):
            place = lw.where(tile.coords(axis) < tile.shape[axis], place, -1)
        (places[2] if i else tables)[group.rank, : len(tile.regs)] = tile.regs
        places[i, group.rank, : len(tile.regs)] = place.regs


def assert_gives(machine, operation, x, expected, layout=None, group=(128, 1, "sm_90a"), compiles=False):
    """`operation(tile, scratch)` gives `expected`: an array, or values and then their indices."""
    threads, blocks, target = group
    expected = [np.asarray(part) for part in (expected if isinstance(expected, tuple) else [expected])]
    table = np.zeros((threads * blocks, 64), expected[0].dtype)
    places = np.full((3, *table.shape), -1, np.int32)
    launch = _apply.configure(blocks, threads, cluster=blocks)
    arguments = x.ravel(), table, places, operation, x.shape, layout, tuple(part.shape for part in expected)
    if machine.is_gpu:
        machine.run(launch, *arguments)
    else:
        with lw.simulate(target):
            machine.run(launch, *arguments) if compiles else launch(*arguments)
    for found, place, wanted in zip((table, places[2]), places, expected, strict=False):
        assert set(place[place >= 0]) == set(range(wanted.size))
        found, wanted = found[place >= 0], wanted.ravel()[place[place >= 0]]
        if wanted.dtype.kind not in "iub":
            found, wanted = found.astype(float), wanted.astype(float)
            np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))
        np.testing.assert_array_equal(found, wanted)


def integers(shape, dtype=np.int32, seed=0, limit=20):
    """With many ties."""
    return np.random.default_rng(seed).integers(-limit, limit, shape).astype(dtype)
