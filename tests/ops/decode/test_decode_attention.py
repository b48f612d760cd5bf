import dataclasses

import ml_dtypes
import numpy as np
import pytest
from machines import Gpu, aligned, built

import lanewise as lw
from lanewise.ir.targets import TARGETS
from lanewise.ops import decode_attention, rope_and_cache

F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)


def normal(shape, dtype, seed):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def problem(slots, kv_heads, group, dim, dtype=BF16, first_slots=None, tokens=(), norm=True, rope=True):
    """q, k and v are views of one projection. Slots that the new tokens must not see hold NaN."""
    batch, capacity = len(slots), max(slots) + sum(tokens) + 3
    qkv = normal((batch, *tokens, (group + 2) * kv_heads, dim), dtype, 0)
    q, k, v = np.split(qkv, [group * kv_heads, (group + 1) * kv_heads], axis=-2)
    k_cache, v_cache = normal((2, batch, kv_heads, capacity, dim), dtype, 1)
    for row, slot in enumerate(slots):
        for cache in (k_cache, v_cache):
            cache[row, :, slot:] = cache[row, :, : first_slots[row] if first_slots else 0] = np.nan
    inputs = {"q": 2 * q if not norm else q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}
    inputs["q"] = inputs["q"].astype(dtype, copy=False)
    inputs["positions"] = np.array(slots, np.int32)
    if first_slots:
        inputs["first_slots"] = np.array(first_slots, np.int32)
    if rope:
        angles = np.tile(np.arange(capacity)[:, None] * 1e4 ** -np.linspace(0, 1, dim // 2), 2)
        inputs |= {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    if norm:
        inputs |= {"q_weight": 2 * normal(dim, F32, 2), "k_weight": normal(dim, dtype, 3)}
    return inputs


def rotated(inputs, name, row, slot, token=()):
    x = inputs[name][row][token].astype(float)
    if "q_weight" in inputs:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * inputs[f"{name}_weight"].astype(float)
    if "cos" in inputs:
        position = max(slot - first_slot(inputs, row), 0)
        a, b = np.split(x, 2, -1)
        x = x * inputs["cos"][position].astype(float) + np.hstack([-b, a]) * inputs["sin"][position].astype(float)
    return x


def first_slot(inputs, row):
    return inputs["first_slots"][row] if "first_slots" in inputs else 0


def assert_rounded(found, wanted):
    eps = float(ml_dtypes.finfo(found.dtype).eps)
    np.testing.assert_allclose(found.astype(float), wanted, rtol=eps / 2 + 1e-6, atol=1e-5)


def check(call, inputs, window=None, scale=None, **options):
    k_cache, v_cache = (inputs[name].astype(float) for name in ("k_cache", "v_cache"))
    found = call(decode_attention, **inputs, window=window, scale=scale, **options)
    dtype = inputs["q"].dtype
    assert (found.dtype, found.shape) == (dtype, inputs["q"].shape)
    for row, slot in enumerate(inputs["positions"]):
        k_cache[row, :, slot] = rotated(inputs, "k", row, slot)
        v_cache[row, :, slot] = inputs["v"][row]
        seen = slice(max(first_slot(inputs, row), slot + 1 - (window or slot + 1)), slot + 1)
        keys, values = k_cache[row, :, seen].astype(dtype).astype(float), v_cache[row, :, seen]
        q = rotated(inputs, "q", row, slot).astype(dtype).astype(float).reshape(len(keys), -1, keys.shape[-1])
        logits = q @ keys.swapaxes(1, 2) * (q.shape[-1] ** -0.5 if scale is None else scale)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        error = np.abs(found[row].astype(float).reshape(q.shape) - weights @ values)
        # The weights and the result are each rounded once, and a query's own rounding may go the other way.
        assert (error <= 1.5 * float(ml_dtypes.finfo(dtype).eps) * (weights @ np.abs(values)) + 1e-6).all()
    assert_rounded(inputs["k_cache"], k_cache)
    np.testing.assert_array_equal(inputs["v_cache"].astype(float), v_cache)
    return found


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def small(name, sm_count):
    return dataclasses.replace(TARGETS[name], sm_count=sm_count)


@pytest.mark.parametrize(
    ("group", "dim", "dtype"),
    [(4, 64, BF16), (2, 128, F16), (1, 16, F16), (3, 32, BF16), (7, 80, BF16), (8, 96, F16), (16, 256, BF16)],
)
def test_groups_and_head_sizes(machine, group, dim, dtype):
    check(machine.call, problem([150], 1, group, dim, dtype))


@pytest.mark.parametrize("window", [None, 1, 17])
def test_each_row_has_its_own_padding_and_position(machine, window):
    inputs = problem([0, 16, 45], 2, 2, 32, first_slots=[0, 1, 20])
    check(machine.call, inputs, window, constant_cache=True)


def test_a_prompt_is_rotated_and_cached(machine):
    inputs = problem([0, 2], 2, 3, 80, F16, first_slots=[2, 0], tokens=(3,))
    k_cache, v_cache = (inputs[name].astype(float) for name in ("k_cache", "v_cache"))
    q = np.empty(inputs["q"].shape)
    for row, token in np.ndindex(2, 3):
        slot = inputs["positions"][row] + token
        q[row, token] = rotated(inputs, "q", row, slot, token)
        k_cache[row, :, slot] = rotated(inputs, "k", row, slot, token)
        v_cache[row, :, slot] = inputs["v"][row, token]
    assert_rounded(machine.call(rope_and_cache, **inputs), q)
    assert_rounded(inputs["k_cache"], k_cache)
    assert_rounded(inputs["v_cache"], v_cache)
    machine.call(rope_and_cache, **inputs, out=inputs["q"])
    assert_rounded(inputs["q"], q)


@pytest.mark.parametrize("target", [small("sm_80", 1), small("sm_86", 4), small("sm_90a", 2)], ids=lambda t: t.name)
def test_other_chips_and_many_laps_of_the_pipeline(target):
    with lw.simulate(target):
        check(directly, problem([1100], 1, 4, 64, norm=False), constant_cache=True)


def test_neither_norm_nor_rope_and_a_group_of_two_blocks(machine):
    check(machine.call, problem([20, 3], 1, 12, 48, F16, norm=False, rope=False), scale=0.05)


def test_logits_far_beyond_the_range_of_exp(machine):
    check(machine.call, problem([40], 1, 2, 16, norm=False, rope=False), scale=-1e12)


def test_any_strides(machine):
    inputs = problem([19, 4], 2, 2, 16, F16, first_slots=[2, 0])
    for name, array in inputs.items():
        inputs[name] = np.zeros((*array.shape, 3), array.dtype)[..., ::-1, 1]
        inputs[name][...] = array
    check(machine.call, inputs)


def test_an_axis_of_one_element_may_have_any_stride(machine):
    inputs = problem([19, 4], 1, 2, 16, F16)
    for name in ("k_cache", "v_cache"):
        cache = aligned(inputs[name])
        inputs[name] = np.lib.stride_tricks.as_strided(cache, strides=(cache.strides[0], 6, *cache.strides[2:]))
    check(machine.call, inputs)


def test_a_position_out_of_range_gives_nan_and_harms_nothing(machine):
    inputs = problem([5, 5, 5, 5], 1, 2, 16, F16)
    inputs["positions"][:] = -1, 8, 2**31 - 1, 4
    before = inputs["v_cache"].copy()
    found = machine.call(decode_attention, **inputs)
    assert np.isnan(found[:3]).all() and np.isfinite(found[3]).all()
    np.testing.assert_array_equal(inputs["v_cache"][:3], before[:3])
    inputs["cos"], inputs["sin"] = inputs["cos"][:4], inputs["sin"][:4]
    assert np.isnan(machine.call(decode_attention, **inputs)).all()


def test_an_empty_batch_or_prompt(machine):
    inputs = problem([3], 1, 2, 16, F16, norm=False, rope=False)
    assert machine.call(decode_attention, **{name: x[:0] for name, x in inputs.items()}).shape == (0, 2, 16)
    no_tokens = {name: inputs[name][:, None][:, :0] for name in "qkv"}
    assert machine.call(rope_and_cache, **inputs | no_tokens).shape == (1, 0, 2, 16)


def test_no_length_is_compiled_in():
    def source(function, slot, **options):
        inputs = {name: aligned(array) for name, array in problem([slot], 2, 2, 16, **options).items()}
        return [kernel.source for kernel in built(lambda: function(**inputs))]

    assert source(decode_attention, 0) == source(decode_attention, 5000)
    assert source(rope_and_cache, 0, tokens=(2,)) == source(rope_and_cache, 10, tokens=(333,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"q": x["q"][..., :8]}, "head size must be a multiple of 16"),
        (lambda x: {"q": x["q"][:, :3]}, "heads of q must be a multiple"),
        (lambda x: {"q": x["q"][0]}, r"q must have shape \(B, H, D\)"),
        (lambda x: {"v": x["v"].astype(F16)}, "v must be bf16"),
        (lambda x: {"v_cache": x["v_cache"][:, :, 1:]}, "v_cache must have shape"),
        (lambda x: {"v_cache": x["k_cache"]}, "k_cache is written, but overlaps v_cache"),
        (lambda x: {"positions": x["positions"].astype(np.int64)}, "positions must be i32"),
        (lambda x: {"sin": None}, "cos and sin must be given together"),
        (lambda x: {"sin": x["sin"][1:]}, "sin must have shape"),
        (lambda x: {"k_weight": None}, "q_weight and k_weight must be given together"),
        (lambda x: {"window": 0}, "window must be at least 1"),
    ],
)
def test_bad_input_is_named(change, message):
    inputs = problem([3], 2, 2, 16)
    with pytest.raises((TypeError, ValueError), match=message):
        decode_attention(**inputs | change(inputs))


def test_a_chip_that_is_too_old_is_named():
    with lw.simulate("sm_75"), pytest.raises(lw.UnavailableError, match="from sm_80 on; found sm_75"):
        decode_attention(**problem([3], 1, 2, 16, F16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("slots", "kv_heads", "group", "dim"),
    [([8200], 8, 4, 64), ([3000], 4, 7, 128), ([37 * i for i in range(16)], 8, 2, 128), ([700, 2100, 9], 3, 3, 64)],
)
def test_the_shapes_of_real_models(slots, kv_heads, group, dim):
    check(Gpu().call, problem(slots, kv_heads, group, dim), constant_cache=True)
    check(Gpu().call, problem(slots, kv_heads, group, dim), window=500, constant_cache=True)


@pytest.mark.parametrize(("target", "dim"), [("sm_86", 256), ("sm_120", 128), ("sm_100a", 128)])
def test_it_builds_for_other_chips(target, dim):
    inputs = {name: aligned(array) for name, array in problem([3], 1, 8, dim).items()}
    assert not any(kernel.spill_bytes for kernel in built(lambda: decode_attention(**inputs), target))
