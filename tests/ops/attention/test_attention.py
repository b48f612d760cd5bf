import contextlib
import functools
import gc
import math
import re
import weakref
from dataclasses import replace

import machines
import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.attention import config as configs
from lanewise.ops.attention import selection
from lanewise.ops.attention.api import attend_with
from lanewise.ops.attention.int8 import probabilities
from lanewise.ops.attention.int8.operands import HEAD_DIMS, QuantizedQKV
from lanewise.ops.attention.schedule import Schedule, work_index
from lanewise.runtime.watchers.dry_run import DryRun

F16, BF16, F32 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32))
NORMAL, ELSEWHERE, RISING = 0.02, 0.03, 0.04  # the most error


def inputs(queries=130, keys=260, size=128, heads=1, k_heads=None, batch=1, dtype=BF16):
    random = np.random.default_rng(0)
    shapes = [(heads, queries), *[(k_heads or heads, keys)] * 2]
    return [random.standard_normal((batch, *shape, size)).astype(dtype) for shape in shapes]


def exact(q, k, v, scale=None, attn_mask=None, is_causal=False):
    k, v = (x.astype(np.float64).repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    logits = q.astype(np.float64) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        logits += np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask.astype(np.float64)
    if is_causal:
        logits[..., ~np.tri(*logits.shape[2:], dtype=bool)] = -np.inf
    p = np.exp(logits - logits.max(axis=3, keepdims=True, initial=-1e300))
    return p @ v / np.maximum(p.sum(axis=3, keepdims=True), 1e-300)


def error(found, wanted):
    assert found.shape == wanted.shape
    return np.linalg.norm(found.astype(np.float64) - wanted) / np.linalg.norm(wanted)


def by_mma_sync(q, k, v, **options):
    return attend_with(ops.prequantize_int8_attention(q, k, v, **options), configs.MMA_SYNC)


@pytest.fixture
def attention(machine):
    return lambda *args, **options: machine.call(ops.int8_attention, *args, **options)


@pytest.fixture(params=["wgmma", "mma.sync"])
def either(request, machine, attention):
    """The simulator runs the second kernel as sm_80, whose conversion to bytes does not saturate."""

    def other(*args, **options):
        with contextlib.nullcontext() if machine.is_gpu else lw.simulate("sm_80"):
            return machine.call(by_mma_sync, *args, **options)

    return attention if request.param == "wgmma" else other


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
    mask = fused[0, :, 384 : 384 + 65, 0].copy_(values[0][0, 0, :, :65])
    wanted = exact(*(x.numpy() for x in values), attn_mask=mask.cpu().numpy())
    assert error(ops.int8_attention(*views, attn_mask=mask).cpu().numpy(), wanted) < NORMAL


@pytest.mark.parametrize("shape", [{"queries": 0}, {"batch": 0}, {"heads": 0}, {"keys": 0}])
def test_nothing_to_attend(attention, shape):
    q, k, v = inputs(**shape)
    np.testing.assert_array_equal(attention(q, k, v), np.zeros(q.shape, BF16), strict=True)


@pytest.mark.parametrize(
    ("config", "size", "is_causal"), [(configs.TWO, 128, True), (configs.THREE, 128, True), (configs.FOUR, 64, False)]
)
def test_each_config_over_several_turns(machine, config, size, is_causal):
    def configured(*qkv, **options):
        return attend_with(ops.prequantize_int8_attention(*qkv, **options), config)

    qkv = inputs(390, 390, size, heads=140 if machine.is_gpu else 2)
    with contextlib.nullcontext() if machine.is_gpu else lw.simulate(replace(TARGETS["sm_90a"], sm_count=4)):
        check(functools.partial(machine.call, configured), qkv, is_causal=is_causal)


def test_long_inputs_take_more_consumers():
    def consumers(width, queries, has_mask=False):
        return configs.choose(width, 32, queries, has_mask, False, TARGETS["sm_90a"]).consumers

    assert [
        consumers(128, 1024),
        consumers(128, 30000),
        consumers(64, 30000),
        consumers(128, 30000, has_mask=True),
    ] == [2, 3, 4, 2]


@lw.kernel
def deal(takers, heads, schedule):
    clusters, turn = lw.block_dim.x, 0
    while (number := work_index(turn, lw.thread_idx.x, clusters)) < heads * schedule.q_blocks:
        takers[schedule.locate(number, heads, is_causal=True)] = lw.thread_idx.x
        turn += 1


@pytest.mark.parametrize(("heads", "windows"), [(32, 64), (32, 86), (5, 40), (56, 7), (1, 1)])
def test_causal_windows_are_each_taken_once_and_fairly(heads, windows):
    deal[1, 66](takers := np.full((heads, windows), -1), heads, Schedule.of(windows, 66))
    shares = np.bincount(takers.ravel(), np.tile(np.arange(windows) + 1, heads), 66)  # which refuses a -1
    assert shares.max() <= shares.mean() + windows


# Masks


@pytest.mark.parametrize(("queries", "keys"), [(260, 390), (390, 130)])
def test_causal_is_aligned_top_left(either, queries, keys):
    check(either, inputs(queries, keys), is_causal=True)


@pytest.mark.parametrize("shape", [(2, 2, 48, 144), (48, 144), (2, 1, 48, 144)])
def test_boolean_masks_and_a_row_that_sees_nothing(attention, shape):
    mask = np.random.default_rng(1).random(shape) < 0.5
    mask[..., 3, :], mask[..., 4, :128] = False, False
    assert not check(attention, inputs(48, 144, heads=2, batch=2), attn_mask=mask)[:, :, 3].any()


def test_additive_masks(either):
    mask = np.random.default_rng(1).standard_normal((2, 48, 144)).astype(F32)
    mask[:, 3], mask[:, 4, :128], mask[:, 5], mask[:, 6, 9:] = -np.inf, -np.inf, np.finfo(F32).min, np.finfo(F32).min
    found, wanted = either(*(qkv := inputs(48, 144, heads=2)), attn_mask=mask), exact(*qkv, attn_mask=mask)
    assert error(found, wanted) < NORMAL and error(found[:, :, 4:7], wanted[:, :, 4:7]) < NORMAL
    assert not found[:, :, 3].any()


def test_a_mask_of_whole_queries(attention):
    assert not check(attention, inputs(48, 144), attn_mask=np.arange(48)[:, None] != 3)[:, :, 3].any()


def poisoned(qkv, hidden):
    return [qkv[0], *(np.where(hidden[..., None], np.array(np.nan, x.dtype), x) for x in qkv[1:])]


def test_a_key_mask_is_the_same_as_leaving_the_keys_out(either):
    q, k, v = qkv = inputs(40, 1100, batch=3)
    mask = np.random.default_rng(1).random((3, 1, 1, 1100)) < np.array([0.3, 0.05, 0])[:, None, None, None]
    found = either(*poisoned(qkv, ~mask[:, :, 0]), attn_mask=mask)
    assert error(found, exact(*qkv, attn_mask=mask)) < NORMAL and not found[2].any()
    seen = mask[0, 0, 0]
    np.testing.assert_array_equal(found[:1], either(q[:1], k[:1, :, seen].copy(), v[:1, :, seen].copy()))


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
def test_key_masks_that_leave_tiles_empty(machine, attention, is_causal, hidden):
    """Under `is_causal`, a query that sees only padding of a finite bias attends to that."""
    seen = padded_rows(410)[: 4 if hidden is False else 3]
    qkv = inputs(410 if is_causal else 20, 410, 64, heads=len(seen), k_heads=1)
    mask = seen if hidden is False else np.where(seen, 0, hidden).astype(F32)
    check(attention, qkv, attn_mask=mask, is_causal=is_causal)
    if machine.is_gpu or hidden is False:
        check(functools.partial(machine.call, by_mma_sync), qkv, attn_mask=mask, is_causal=is_causal)


@pytest.mark.parametrize("config", [configs.TWO, configs.MMA_SYNC])
def test_empty_tiles_are_skipped(config):
    """So changing the mask there between the two steps, which a caller must not do, changes nothing."""
    qkv, mask = inputs(16, 640, 64, heads=4, k_heads=2), padded_rows(640)
    wanted, given = exact(*qkv, attn_mask=mask), ops.prequantize_int8_attention(*qkv, attn_mask=mask)
    tiles = mask.reshape(4, 5, 128)
    tiles[~tiles.any(axis=2)] = True
    assert error(attend_with(given, config), wanted) < NORMAL


def test_tiles_are_listed_past_one_round_of_a_warp():
    kinds = np.random.default_rng(1).integers(3, size=64)  # plain, mixed and empty
    mask = np.arange(128) < np.array([128, 5, 0])[kinds, None]
    ranges, lists = np.empty((1, 1, 64, 2), F32), np.full((1, 1, 2, 2, 65), -1, np.int32)
    selection.measure_blocks[64, 32](mask.reshape(1, 1, -1), ranges)
    selection.list_blocks[1, 32](ranges, lists, CAUSAL=True)
    for kind, (members, before) in enumerate(lists[0, 0]):
        np.testing.assert_array_equal(members[members >= 0], np.flatnonzero(kinds == kind))
        np.testing.assert_array_equal(before, [0, *np.cumsum(kinds == kind)])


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
    np.testing.assert_allclose(ops.int8_attention(q, k, v), exact(q, k, v), rtol=2**-23)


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
    elif case == "rising logits":  # by 8 every 64 keys, which moves the reference
        q[..., 0], k[..., 0] = 16, np.arange(keys) * math.sqrt(128) / 128
    elif case == "small and large":
        q, k, v = q * 1e12, k * 1e-12, v * 1e30
    return [x.astype(BF16) for x in (q, k, v)]


def test_hard_inputs(attention):
    """They are the batch of one call, which the simulator runs side by side."""
    cases = ["offset keys", "large channel", "doubled logits", "dominant key", "small and large", "rising logits"]
    qkv = [np.concatenate(parts) for parts in zip(*map(hard, cases), strict=True)]
    for case, found, wanted in zip(cases, attention(*qkv), exact(*qkv), strict=True):
        assert error(found, wanted) < (RISING if case == "rising logits" else ELSEWHERE), case


def test_logits_that_rise_over_many_keys(machine, either):
    check(either, hard("rising logits", 53730 if machine.is_gpu else 4200), RISING)


@pytest.mark.parametrize(
    ("size", "config", "masked"), [(64, configs.FOUR, False), (128, configs.TWO, True), (256, configs.WIDE, False)]
)
def test_each_query_near_its_own_far_keys(machine, size, config, masked):
    """Under `is_causal` no one centre would serve. Only the first head drifts, and only it gets more centres."""
    length = 8200 if machine.is_gpu else 400
    q, k, v = inputs(length, length, size, heads=2, dtype=F32)
    q[0, 0, :, 0], k[0, 0, :, 0] = math.sqrt(size) / 8, np.arange(length)
    mask = np.arange(length) // 100 != 1 if masked else None

    def configured(*qkv, **options):
        given = ops.prequantize_int8_attention(*qkv, **options)
        assert (QuantizedQKV(*given.arrays[:7]).k_scales[:, 0, 1, 0] > 0).tolist() == [True, False]
        return attend_with(given, config)

    check(functools.partial(machine.call, configured), [q, k, v], RISING, attn_mask=mask, is_causal=True)


@pytest.mark.parametrize("keys", [100, 300])
def test_a_dominant_key_does_not_hide_a_few_others(either, keys):
    check(either, hard("dominant key", keys))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_the_result(either, bad):
    q, k, v = inputs(40, 260, heads=4)
    q[0, 0, 7, 1], k[0, 1, 7, 1], v[0, 2, 7, 1] = bad, bad, bad
    wanted = np.ones(q.shape, bool)
    wanted[0, 0, 7], wanted[0, 1], wanted[0, 2, :, 1] = False, False, False
    np.testing.assert_array_equal(np.isfinite(either(q, k, v)), wanted)


# The two steps


def test_two_steps_give_the_same_bits_and_keep_no_input(machine):
    qkv = [torch.from_numpy(x.astype(F32)).to("cuda" if machine.is_gpu else "cpu", torch.bfloat16) for x in inputs()]
    before, whole = [x.clone() for x in qkv], ops.int8_attention(*qkv)
    quantised = ops.prequantize_int8_attention(*qkv)
    assert torch.equal(whole, ops.int8_attention(*qkv)) and all(map(torch.equal, qkv, before))
    references = [weakref.ref(x.fill_(math.nan)) for x in qkv]
    del qkv
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert torch.equal(whole, ops.int8_attention_from_prequantized(quantised))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("length", "size"), [(128, 64), (4096, 64), (4096, 256)])
def test_scratch_is_under_six_tenths_of_the_inputs(monkeypatch, length, size, is_causal):
    sizes, empty = [], lw.empty
    monkeypatch.setattr(lw, "empty", lambda *args, **like: sizes.append(x := empty(*args, **like)) or x)
    q = np.empty((2, 3, length, size), BF16)
    mask = np.empty((2, 3, 1, length), F32)
    DryRun(lambda: ops.prequantize_int8_attention(q, q, q, attn_mask=mask, is_causal=is_causal))
    assert 0.5 < sum(x.size * x.dtype.itemsize for x in sizes) / (3 * q.nbytes) < 0.6


def blank(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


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
    config = config or configs.MMA_SYNC
    return machines.built(lambda: attend_with(ops.prequantize_int8_attention(q, q, q, **options), config), target)[-1]


@pytest.mark.parametrize(
    ("target", "size", "options", "wanted"),
    [
        ("sm_90a", 128, {"is_causal": True, "config": configs.THREE}, {"IGMMA", "IMMA", "F2IP"}),
        ("sm_80", 64, {}, {"IMMA"}),
        ("sm_120", 256, {}, {"IMMA", "F2IP"}),
    ],
)
def test_machine_code_converts_no_score_or_sum(monkeypatch, target, size, options, wanted):
    opcodes = re.findall(r"\*/\s+(?:@\S+ )?([A-Z0-9]+)", built(monkeypatch, target, size, **options).assembly)
    assert {"IGMMA", "IMMA", "F2IP"} & set(opcodes) == wanted
    assert sum(opcode in ("I2F", "I2FP", "F2I") for opcode in opcodes) < 32  # integer divisions take a few


@pytest.mark.gpu  # it needs none, but is too slow to run with the rest
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "mask", [None, blank(512, dtype=bool), blank(512), blank(512, 512)], ids=["none", "keys", "bias", "dense"]
)
@pytest.mark.parametrize("size", HEAD_DIMS)
def test_no_config_spills(monkeypatch, size, mask, is_causal):
    has_mask, target = mask is not None and (is_causal or mask.dtype != bool), TARGETS["sm_90a"]
    for config in {configs.choose(size, 32, n, has_mask, is_causal, target) for n in range(256, 2**15, 256)}:
        assert not built(monkeypatch, "sm_90a", size, config, attn_mask=mask, is_causal=is_causal).spill_bytes
