from dataclasses import replace

import numpy as np
import pytest
from ops.layers.references import BF16, F16, F32, assert_rounded, int4_values, normal, unpacked_int4, wide

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS


def round_trip(weight, group_size=None):
    found = ops.quantize_weight(weight, "int4", group_size=group_size)
    assert (found.rows, found.columns, found.format) == (*weight.shape, "int4")
    return found.codes, found.scales, found.dequantize()


def assert_int4(weight, group_size, codes, scales, back):
    """Each code is the nearest of its group's 16 values, which span the group, and the padding stands for zeros."""
    rows, columns = weight.shape
    code, zero, scale = unpacked_int4(codes, scales)
    values = (code - zero) * scale
    assert back.dtype == weight.dtype
    assert_rounded(back, values[:rows, :columns], slack=1e-7)
    assert not values[rows:].any() and not values[:, columns:].any()
    for first in range(0, columns, group_size):
        group = np.s_[:rows, first : min(first + group_size, columns)]
        exact, step = wide(weight[group]), scale[group]
        assert (step == step[:, :1]).all() and (zero[group] == zero[group][:, :1]).all()
        assert (abs(code[group] - np.clip(exact / step + zero[group], 0, 15)) <= 0.501).all()
        span = exact.max(1, initial=0) - exact.min(1, initial=0)
        assert (abs(values[group] - exact) <= 0.501 * span[:, None] / 15).all()


@pytest.mark.parametrize(
    ("group_size", "columns"), [(128, 256), (64, 320), (32, 200), (96, 200), (256, 600), (-1, 200)]
)
def test_codes_are_the_nearest_in_each_group(machine, group_size, columns):
    weight = normal(27, columns)
    assert_int4(weight, columns if group_size < 0 else group_size, *machine.call(round_trip, weight, group_size))


@pytest.mark.parametrize(
    "weight",
    [normal(3, 7, dtype=F32), normal(300, 20, dtype=F16).T[::-1, 3::2], normal(0, 64), normal(3, 0)],
    ids=lambda x: str(x.shape),
)
def test_any_weight(weight):
    assert_int4(weight, 128, *round_trip(weight))


def test_a_group_size_of_the_row_is_a_whole_row():
    weight = normal(2, 200)
    assert all(map(np.array_equal, round_trip(weight, np.int64(200)), round_trip(weight, -1)))


def test_zero_and_constant_groups_are_exact(machine):
    weight = normal(5, 200)
    weight[:, 128:] = np.array([[0], [0.3], [-7.1], [3e38], [1e-37]], BF16)
    codes, scales, _ = machine.call(round_trip, weight)
    assert (int4_values(codes, scales, 5, 200)[:, 128:] == wide(weight[:, 128:])).all()


@pytest.mark.parametrize(("dtype", "largest"), [(F16, 65504), (BF16, 3.38e38), (F32, 3.4e38)])
def test_the_largest_numbers_stay_finite(machine, dtype, largest):
    weight = (np.array([[1, -1, 0], [1, -0.1, 0], [-1, 0.1, 0]]) * largest).astype(dtype)
    back = machine.call(round_trip, weight)[2]
    assert (abs(wide(back) - wide(weight)) <= np.ptp(wide(weight), axis=1, keepdims=True) / 15).all()


def test_a_value_that_is_not_finite_makes_its_group_nan(machine):
    weight = normal(3, 256)
    weight[:, 5] = np.nan, np.inf, -np.inf
    back = wide(machine.call(round_trip, weight)[2])
    assert np.isnan(back[:, :128]).all() and np.isfinite(back[:, 128:]).all()


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_chips(target):
    weight = normal(17, 130)
    with lw.simulate(replace(TARGETS[target], sm_count=2)):
        assert_int4(weight, 128, *round_trip(weight))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: round_trip(normal(4, 64), 48), ValueError, "group_size must be a multiple of 32"),
        (lambda: round_trip(normal(4, 64), 0), ValueError, "group_size must be a multiple of 32"),
        (lambda: round_trip(normal(4, 64), 32.0), TypeError, "group_size must be an integer"),
        (lambda: ops.quantize_weight(normal(4, 64), group_size=32), ValueError, "group_size is for 'int4'"),
        (lambda: ops.quantize_activations(normal(4, 64), "int4"), ValueError, "format must be one of"),
        (lambda: ops.quantize_weight(normal(4, 64), "int4")._replace(rows=17).dequantize(), ValueError, "codes must"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
