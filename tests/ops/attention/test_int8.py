"""The INT8 kernels, with no check to make up for them."""

import functools
import gc
import math
import re
import weakref

import machines
import numpy as np
import pytest
import torch
from ops.attention.cases import BF16, F16, F32, blank, configured, error, exact, inputs, poisoned, runner
from sim.expectations import how_many

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.attention.int8 import config as configs
from lanewise.ops.attention.int8 import probabilities
from lanewise.runtime.watchers.dry_run import DryRun

NORMAL, ELSEWHERE = 0.02, 0.03  # the most error
unchecked = functools.partial(ops.int8_attention, tolerance=None)


@pytest.fixture
def attention(machine):
    return runner(machine, unchecked)


@pytest.fixture(params=["wgmma", "mma.sync"])
def either(request, machine):
    return runner(machine, unchecked, request.param)


def check(attention, qkv, most=NORMAL, **options):
    found = attention(*qkv, **options)
    assert found.dtype == qkv[0].dtype
    assert error(found, exact(*qkv, **options)) < most
    return found


# Shapes


@pytest.mark.parametrize(("size", "dtype", "heads"), [(1, F32, 16), (250, F16, 1)])
def test_head_sizes_and_types(either, size, dtype, heads):
    """The results of one channel of one head are nearly one number, so that size needs more heads for a fair error."""
    check(either, inputs(20, 260, size, heads, dtype=dtype))


@pytest.mark.parametrize(("queries", "keys"), [(1, 257), (63, 1), (64, 65), (65, 63), (129, 64), (257, 129), (9, 512)])
def test_lengths_with_nan_just_beyond(either, queries, keys):
    views = []
    for x in inputs(queries, keys):
        padded = np.full((1, 1, x.shape[2] + 2, 144), np.nan, BF16)
        padded[:, :, 1:-1, 8:-8] = x
        views.append(padded[:, :, 1:-1, 8:-8])
    check(either, views)


@pytest.mark.parametrize(("queries", "keys"), [(8193, 63), (9, 8193)])
def test_long(attention, queries, keys):
    check(attention, inputs(queries, keys))


def test_grouped_heads_in_a_fused_buffer(either):
    fused = inputs(70, 1, heads=24, batch=2)[0].transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3)
    check(either, np.split(fused, [16, 20], axis=1))


def test_any_strides(attention):
    q, k, v = inputs(40, 140, 2 * 128 + 1)
    check(attention, [q[..., 1::2], k[:, :, ::-1, 1:129], np.asfortranarray(v[..., :128])])


def test_offsets_past_2_to_the_31(machine):
    values = [torch.from_numpy(x.astype(F16)) for x in inputs(65, 65)]
    fused = torch.empty(1, 65, 2**25 + 2**20, 1, dtype=torch.float16, device="cuda" if machine.is_gpu else "cpu")
    views = [fused[:, :, i : i + 128].permute(0, 3, 1, 2).copy_(x) for i, x in zip((0, 128, 256), values, strict=True)]
    mask = fused[0, :, 384, 0].copy_(values[0][0, 0, :, 0])
    wanted = exact(*(x.numpy() for x in values), attn_mask=mask.cpu().numpy())
    with configured():
        assert 0.005 < error(ops.int8_attention(*views, attn_mask=mask).cpu().numpy(), wanted) < NORMAL


@pytest.mark.parametrize("shape", [{"queries": 0}, {"batch": 0}, {"heads": 0}, {"keys": 0}])
def test_nothing_to_attend(machine, shape):
    q, k, v = inputs(**shape)
    np.testing.assert_array_equal(machine.call(ops.int8_attention, q, k, v), np.zeros(q.shape, BF16), strict=True)


@pytest.mark.parametrize(
    ("config", "size", "is_causal"), [(configs.TWO, 128, True), (configs.THREE, 128, True), (configs.FOUR, 64, False)]
)
def test_each_config_over_several_turns(machine, config, size, is_causal):
    qkv = inputs(390, 390, size, heads=140 if machine.is_gpu else 2)
    check(runner(machine, unchecked, sm_count=4, int8=config), qkv, is_causal=is_causal)


def chosen(size, queries, has_lists=False, lists_vary=False, is_causal=False):
    masks = {"has_lists": has_lists, "lists_vary": lists_vary, "is_causal": is_causal}
    return configs.choose(size, 32, queries, **masks, target=TARGETS["sm_90a"])


def test_long_inputs_take_more_consumers():
    found = chosen(128, 1024), chosen(128, 30000), chosen(64, 30000), chosen(128, 30000, has_lists=True)
    assert [config.consumers for config in found] == [2, 3, 4, 2]


# Masks


@pytest.mark.parametrize(("queries", "keys"), [(260, 390), (390, 130)])
def test_causal_is_aligned_top_left(either, queries, keys):
    check(either, inputs(queries, keys), is_causal=True)


def test_hidden_keys_may_hold_anything(either):
    qkv = inputs(40, 1100, batch=3)
    mask = np.random.default_rng(1).random((3, 1, 1, 1100)) < np.array([0.3, 0.05, 0])[:, None, None, None]
    found = either(*poisoned(qkv, ~mask[:, :, 0]), attn_mask=mask)
    assert error(found, exact(*qkv, attn_mask=mask)) < NORMAL and not found[2].any()


def test_an_additive_key_mask(attention):
    qkv, kinds = inputs(40, 600, heads=2), [7, 7, 7, 7, 6, 4.5, -np.inf, -1e4, -3e38]
    mask = np.random.default_rng(1).choice(kinds, (2, 1, 600)).astype(BF16)
    found = attention(*poisoned(qkv, mask[:, 0] < 0), attn_mask=mask)
    assert error(found, exact(*qkv, attn_mask=mask)) < NORMAL


@pytest.mark.parametrize("is_causal", [False, True])
def test_key_masks_that_differ_within_a_group(attention, is_causal):
    qkv = inputs(144, 144, heads=4, k_heads=2)
    mask = np.random.default_rng(1).random((4, 1, 144)) < 0.5
    found = attention(*poisoned(qkv, ~mask.reshape(2, 2, 144).any(axis=1)), attn_mask=mask, is_causal=is_causal)
    assert error(found, exact(*qkv, attn_mask=mask, is_causal=is_causal)) < NORMAL


def padded_rows(keys):
    """For four heads: padding on the right, on the left, in the middle, and nothing else."""
    key = np.arange(keys)
    return np.stack([key < 200, key >= 140, (key < 120) | (key >= 400), key < 0])[:, None]


@pytest.mark.parametrize(("is_causal", "hidden"), [(True, False), (False, -1e4), (True, np.finfo(F32).min)])
def test_key_masks_that_leave_tiles_empty(either, is_causal, hidden):
    """Under `is_causal`, a query that sees only padding of a finite bias attends to that."""
    seen = padded_rows(410)[: 4 if hidden is False else 3]
    qkv = inputs(410 if is_causal else 20, 410, 64, heads=len(seen), k_heads=1)
    mask = seen if hidden is False else np.where(seen, 0, hidden).astype(F32)
    check(either, qkv, attn_mask=mask, is_causal=is_causal)


# Numbers


@lw.kernel
def follow_curve(drops, octets, CURVE: lw.Const):
    own = lw.block_idx.x * lw.block_dim.x + lw.thread_idx.x
    octets[own, :4] = CURVE.function(lw.fma(drops[own, :4].load(), CURVE.slope, CURVE.top))


@pytest.mark.parametrize(
    ("curve", "most"), [(probabilities.HARDWARE, 0.501), (probabilities.CUBIC, 1.6)], ids=["exp", "cubic"]
)
def test_curves_fall_from_255_to_0(machine, curve, most):
    drops = np.append(-np.arange(2**15 - 2) / 2048, [-1e30, -np.inf]).astype(F32)  # every f16 near the top is reached
    machine.run(follow_curve[32, 256], drops.reshape(-1, 4), octets := np.empty((2**13, 4), np.uint8), curve)
    found = octets.ravel().astype(int)
    errors = found - 255 * np.exp2(drops.astype(float))
    assert found[0] == 255 and (np.diff(found) <= 0).all() and not found[drops < -9.01].any()
    assert abs(errors).max() < most and np.sqrt((errors[drops > -9] ** 2).mean()) < 0.34
    assert found[drops > math.log2(0.56 / 255)].all()  # or peaked rows would lose the weight of their tails


def test_scale_zero_gives_the_mean(either):
    q, k, v = inputs()
    assert error(either(q, k, v, scale=0), np.broadcast_to(v.astype(F32).mean(2, keepdims=True), q.shape)) < NORMAL


def test_a_negative_scale_negates_q(attention):
    q, k, v = inputs()
    np.testing.assert_array_equal(attention(q, k, v, scale=-0.1), attention(-q, k, v, scale=0.1))


@pytest.mark.parametrize("scale", [30, 3e38])
def test_huge_scales_pick_the_best_key(either, scale):
    _, k, v = inputs()
    check(either, [k[:, :, ::3].copy(), k, v], scale=scale)


def test_constant_channels(either):
    q, k, v = inputs()
    v[..., 0], v[..., 1], v[..., 2] = 0, -3.25, 1e-20
    np.testing.assert_array_equal(either(q, k, v)[..., :3], v[:, :, :130, :3])
    assert not either(0 * q, 0 * k, 0 * v).any()


def test_channels_whose_range_is_a_few_roundings():
    q, k, v = inputs(20, 260, 1, 16, dtype=F32)
    v = 1000 + v * np.float32(2**-14)
    with configured():
        np.testing.assert_allclose(unchecked(q, k, v), exact(q, k, v), rtol=2**-23)


def hard(case, keys=2048):
    q, k, v = (x.astype(F32) for x in inputs(32, keys, heads=2))
    if case == "offset keys":
        k += 40 * np.random.default_rng(1).standard_normal(128)
    elif case == "large channel":
        q[..., 5], k[..., 5] = 12 * q[..., 5], 12 * k[..., 5]
    elif case == "doubled logits":
        q *= 2
    elif case == "dominant key":  # its logit is raised by 8
        q[..., 0], k[..., 0] = 4, 0
        k[:, :, keys // 5, 0] = 2 * math.sqrt(128)
    elif case == "rising logits":  # by 8 every 64 keys
        q[..., 0], k[..., 0] = 16, np.arange(keys) * math.sqrt(128) / 128
    elif case == "small and large":
        q, k, v = q * 1e12, k * 1e-12, v * 1e30
    return [x.astype(BF16) for x in (q, k, v)]


def test_hard_inputs(attention):
    """They are the batch of one call, which the simulator runs side by side."""
    cases = ["offset keys", "large channel", "doubled logits", "dominant key", "small and large"]
    qkv = [np.concatenate(parts) for parts in zip(*map(hard, cases), strict=True)]
    for case, found, wanted in zip(cases, attention(*qkv), exact(*qkv), strict=True):
        assert error(found, wanted) < ELSEWHERE, case


def test_logits_that_rise_past_the_range_of_f32(either):
    """Each block's bias is 50 above the last's, which moves the reference."""
    check(either, inputs(32, 1000), attn_mask=(np.arange(1000) // 128 * 50).astype(F32))


@pytest.mark.parametrize("kernel", ["wgmma", "mma.sync"])
@pytest.mark.parametrize(("case", "keys"), [("rising logits", 4200), ("dominant key", 100), ("dominant key", 300)])
def test_what_bytes_cannot_hold_is_left_to_the_check(machine, kernel, case, keys):
    check(runner(machine, ops.int8_attention, kernel), hard(case, keys), 0.04)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_the_result(either, bad):
    q, k, v = inputs(40, 260, heads=4)
    q[0, 0, 7, 1], k[0, 1, 7, 1], v[0, 2, 7, 1] = bad, bad, bad
    wanted = np.ones(q.shape, bool)
    wanted[0, 0, 7], wanted[0, 1], wanted[0, 2, :, 1] = False, False, False
    np.testing.assert_array_equal(np.isfinite(either(q, k, v)), wanted)


# The two steps


@pytest.mark.parametrize("options", [{}, {"tolerance": None}, {"tolerance": None, "is_causal": True}], ids=str)
@configured()
def test_two_steps_give_the_same_bits_and_keep_no_input(machine, options):
    qkv = [torch.from_numpy(x.astype(F32)).to("cuda" if machine.is_gpu else "cpu", torch.bfloat16) for x in inputs()]
    before, whole = [x.clone() for x in qkv], ops.int8_attention(*qkv, **options)
    quantised = ops.prequantize_int8_attention(*qkv, **options)
    assert torch.equal(whole, ops.int8_attention(*qkv, **options)) and all(map(torch.equal, qkv, before))
    references = [weakref.ref(x.fill_(math.nan)) for x in qkv]
    del qkv
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert torch.equal(whole, ops.int8_attention_from_prequantized(quantised))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("length", "size"), [(128, 64), (4096, 64), (4096, 256)])
@configured()
def test_scratch_is_under_six_tenths_of_the_inputs(monkeypatch, length, size, is_causal):
    sizes, empty = [], lw.empty
    monkeypatch.setattr(lw, "empty", lambda *args, **like: sizes.append(x := empty(*args, **like)) or x)
    q = np.empty((2, 3, length, size), BF16)
    mask = np.empty((2, 3, 1, length), F32)
    DryRun(lambda: ops.prequantize_int8_attention(q, q, q, attn_mask=mask, is_causal=is_causal, tolerance=None))
    assert 0.5 < sum(x.size * x.dtype.itemsize for x in sizes) / (3 * q.nbytes) < 0.6


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        (dict.fromkeys("qkv", blank(1, 4, 8, 257)), ValueError, "head size from 1 to 256; found 257"),
        (dict.fromkeys("qkv", blank(1, 4, 8, 0)), ValueError, "head size from 1 to 256; found 0"),
        ({"q": blank(1, 6, 8, 16)}, ValueError, "q's 6 heads must be a multiple of k's 4"),
        ({"q": blank(4, 8, 16)}, ValueError, r"q must be \[batch, heads"),
        ({"q": blank(1, 4, 8, 16, dtype=np.float64)}, TypeError, "q must be f16 or bf16 or f32"),
        ({"k": blank(1, 4, 8, 16, dtype=F16)}, TypeError, "k must be bf16"),
        ({"k": blank(2, 4, 8, 16)}, ValueError, "k must have shape"),
        ({"v": blank(1, 4, 9, 16)}, ValueError, "v must have shape"),
        ({"v": None}, TypeError, "v must be an array"),
        ({"scale": math.inf}, ValueError, "scale must be finite"),
        ({"tolerance": -1}, ValueError, "tolerance must be"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"is_causal": "no"}, TypeError, "is_causal must be True or False"),
        ({"attn_mask": blank(8, 7)}, ValueError, r"attn_mask must broadcast to \(1, 4, 8, 8\)"),
        ({"attn_mask": blank(1, 1, 1, 1, 8)}, ValueError, "attn_mask must broadcast"),
        ({"attn_mask": blank(8, dtype=np.int32)}, TypeError, "attn_mask must be bool_ or"),
    ],
)
def test_refusals(changes, kind, message):
    with pytest.raises(kind, match=message):
        ops.int8_attention(**dict.fromkeys("qkv", blank(1, 4, 8, 16)) | changes)


def test_other_refusals():
    q = blank(1, 1, 8, 128)
    with lw.simulate("sm_75"), pytest.raises(ValueError, match="needs sm_80 or later"):
        ops.int8_attention(q, q, q)
    with pytest.raises(TypeError, match="quantized must come from prequantize_int8_attention"):
        ops.int8_attention_from_prequantized((q, q, q))


# Machine code


def built(monkeypatch, target, size=128, config=None, **options):
    """The attention kernel. A spill or a serialised wgmma would be a warning, which the tests make an error."""
    monkeypatch.delenv("LANEWISE_WAIT_LIMIT", raising=False)
    q = blank(1, 2, 512, size)
    with configured(int8=config):
        return machines.built(lambda: unchecked(q, q, q, **options), target)[-1]


@pytest.mark.parametrize(
    ("target", "size", "options", "wanted"),
    [
        ("sm_90a", 128, {"is_causal": True, "config": configs.THREE}, {"IGMMA", "F2IP"}),
        ("sm_80", 64, {}, {"IMMA"}),
        ("sm_120", 256, {}, {"IMMA", "F2IP"}),
    ],
)
def test_machine_code_converts_no_score_or_sum(monkeypatch, target, size, options, wanted):
    opcodes = re.findall(r"\*/\s+(?:@\S+ )?([A-Z0-9]+)", built(monkeypatch, target, size, **options).assembly)
    assert {"IGMMA", "IMMA", "F2IP"} & set(opcodes) == wanted
    assert sum(opcode in ("I2F", "I2FP", "F2I") for opcode in opcodes) < 32  # integer divisions take a few


@pytest.mark.parametrize("is_causal", how_many([False], [False, True]))
@pytest.mark.parametrize("masks", how_many(["none"], ["none", "keys", "bias", "blocks"]))
@pytest.mark.parametrize("size", how_many([128], configs.HEAD_DIMS))
def test_nothing_spills(monkeypatch, size, masks, is_causal):
    monkeypatch.delenv("LANEWISE_WAIT_LIMIT", raising=False)
    lengths = {chosen(size, n, masks != "none", is_causal=is_causal): n for n in range(4096, 2**14, 256)}
    for n in lengths.values():
        q = blank(1, 32, n, size)
        options = {
            "attn_mask": {"keys": blank(n, dtype=bool), "bias": blank(n)}.get(masks),
            "block_mask": blank(n // 128, n // 128, dtype=bool) if masks == "blocks" else None,
        }
        for tolerance in (0.04, None):
            with configured():
                call = functools.partial(
                    ops.int8_attention, q, q, q, **options, is_causal=is_causal, tolerance=tolerance
                )
                assert not any(x.spill_bytes for x in machines.built(call))
