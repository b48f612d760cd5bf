import dataclasses
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from machines import aligned, built

import lanewise as lw

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "grouped_gemm.py"))
grouped_gemm = EXAMPLE["grouped_gemm"]


def problem(sizes, columns, depth, dtype):
    random = np.random.default_rng(0)
    x = aligned(random.integers(-1, 2, (sum(sizes), depth)).astype(dtype))
    w = aligned(random.integers(-1, 2, (len(sizes), columns, depth)).astype(dtype))
    ends = np.cumsum(sizes, dtype=np.int32)
    products = [rows.astype(float) @ w[i].astype(float).T for i, rows in enumerate(np.split(x, ends[:-1]))]
    return (x, w, ends), np.concatenate(products)


@pytest.mark.parametrize(
    ("sizes", "columns", "depth", "dtype"),
    [([0, 3, 0, 130, 1], 72, 200, ml_dtypes.bfloat16), ([128], 264, 8, np.float16), ([0, 0], 8, 8, np.float16)],
)
def test_each_group_has_its_own_weights(machine, sizes, columns, depth, dtype):
    arrays, expected = problem(sizes, columns, depth, dtype)
    np.testing.assert_array_equal(machine.call(grouped_gemm, *arrays).astype(float), expected)


@pytest.mark.parametrize(("sizes", "depth"), [([140, 1, 0, 270], 328), ([1, 1030], 72)], ids=["shares x", "shares w"])
def test_clusters_take_many_wide_tiles_in_turn(machine, sizes, depth):
    arrays, expected = problem(
        sizes * (16 if machine.is_gpu else 1), 1032 if machine.is_gpu else 264, depth, np.float16
    )
    if machine.is_gpu:
        found = machine.call(grouped_gemm, *arrays)
    else:
        with lw.simulate(dataclasses.replace(lw.target_of(arrays[0]), sm_count=4)):
            found = grouped_gemm(*arrays)
    np.testing.assert_array_equal(found, expected)


def test_the_widest_tile_keeps_to_its_registers():
    x, w = np.zeros((40000, 64), np.float16), np.zeros((2, 512, 64), np.float16)
    (kernel,) = built(lambda: grouped_gemm(x, w, np.zeros(2, np.int32)))
    assert kernel.spill_bytes == 0 and "m64n256k16" in kernel.ptx


def test_shapes_that_do_not_fit_are_refused():
    (x, w, ends), _ = problem([4, 4], 8, 8, np.float16)
    with pytest.raises(ValueError, match="groups"):
        grouped_gemm(x, w, ends[:1])


def test_main(capsys):
    EXAMPLE["main"]()
    assert "agrees" in capsys.readouterr().out
