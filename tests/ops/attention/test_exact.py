import math

import machines
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.attention.cases import BF16, EXACT, F16, F32, blank, exact, head_errors, inputs, logits_of, poisoned, runner
from sim.expectations import how_many
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import lanewise as lw
from lanewise import ops
from lanewise.ops.attention import block_lists
from lanewise.ops.attention.launch import masks_for
from lanewise.ops.attention.schedule import Schedule
from lanewise.runtime.arrays.array import describe

sdpa = ops.scaled_dot_product_attention


@pytest.fixture
def attention(machine):
    return runner(machine, sdpa)


@pytest.fixture(params=["wgmma", "mma.sync"])
def either(request, machine):
    return runner(machine, sdpa, request.param)


def check(attention, qkv, given=None, **options):
    """`given` may differ from `qkv` in what no query sees."""
    found = attention(*(given or qkv), **options, enable_gqa=True)
    assert found.dtype == qkv[0].dtype
    assert head_errors(found, exact(*qkv, **options)).max() < (EXACT if found.dtype == BF16 else EXACT / 8)
    return found


def counting(queries, keys):
    """Q is 0 and V[j] is j, so a result is the mean of the numbers of the keys that its query sees."""
    return blank(1, 1, queries, 8, dtype=F16), blank(1, 1, keys, 8, dtype=F16), np.arange(keys, dtype=F16)[:, None]


# Shapes


@pytest.mark.parametrize(
    ("size", "v_size", "dtype"),
    [(3, 5, F16), (32, 48, BF16), (80, 80, F16), (192, 128, BF16), (64, 256, F16), (256, 256, BF16)],
)
def test_head_sizes_and_types(either, size, v_size, dtype):
    check(either, inputs(70, 200, size, dtype=dtype, v_size=v_size))


@pytest.mark.parametrize(("queries", "keys"), [(1, 257), (63, 1), (65, 77), (129, 128), (257, 129)])
def test_lengths_with_nan_just_beyond(either, queries, keys):
    views = []
    for x in inputs(queries, keys, 64):
        padded = np.full((1, 1, x.shape[2] + 2, 80), np.nan, BF16)
        padded[:, :, 1:-1, 8:-8] = x
        views.append(padded[:, :, 1:-1, 8:-8])
    check(either, views)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (140, 3)}], ids=str)
def test_a_block_takes_many_pieces_of_work(machine, size, options):
    qkv = inputs(390, 270, size, heads=150 if machine.is_gpu else 2)
    check(runner(machine, sdpa, sm_count=2), qkv, **options)


@pytest.mark.parametrize("options", [{}, {"window": (1000, 0)}, {"attn_mask": np.arange(2100) > 1500}], ids=list)
@pytest.mark.parametrize("queries", [1, 3])
def test_few_queries_split_the_keys_and_share_a_head(either, queries, options):
    qkv = inputs(queries, 2100, 64, heads=4, k_heads=2)
    check(either, qkv, **options)
    assert "merge_splits" in machines.built(lambda: sdpa(*qkv, **options, enable_gqa=True))[-1].source


def test_a_fused_buffer_is_read_in_place_and_the_result_is_laid_out_as_the_query(machine, device):
    fused = torch.randn(2, 70, 8, 64, device=device).bfloat16().transpose(1, 2)
    q, k, v = fused.split([4, 2, 2], dim=1)
    found = sdpa(q, k, v, enable_gqa=True)
    assert found.transpose(1, 2).is_contiguous()
    wanted = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True)
    torch.testing.assert_close(found.double(), wanted, atol=0.01, rtol=0)
    assert len(machines.built(lambda: sdpa(*(x.cpu() for x in (q, k, v)), enable_gqa=True))) == 1


def test_any_strides(either):
    q, k, v = inputs(40, 140, 2 * 64 + 1)
    check(either, [q[..., 1::2], k[:, :, ::-1, 1:65], np.asfortranarray(v[..., :64])])


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "v_shape", "mask_shape"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((2, 2, 3), (2, 2, 3), (2, 2, 3), (2, 1, 1)),
        ((2, 2, 3), (2, 1, 1), (3,), (2, 3)),
        ((1, 1), (2, 3), (2, 3), ()),
        ((2, 3), (), (1, 3), (2, 1)),
    ],
)
def test_ranks_and_broadcasting_are_pytorchs(device, q_shape, k_shape, v_shape, mask_shape):
    shapes = (*q_shape, 5, 16), (*k_shape, 7, 16), (*v_shape, 7, 8), (*mask_shape, 5, 7)
    arrays = [torch.randn(shape, device=device).half() for shape in shapes]
    wanted = F.scaled_dot_product_attention(*(x.double() for x in arrays), 0.0, False, scale=0.3)
    torch.testing.assert_close(sdpa(*arrays, 0.0, False, 0.3).double(), wanted, atol=2e-3, rtol=0)


def test_offsets_past_2_to_the_31(device):
    values = [torch.from_numpy(x) for x in inputs(65, 65, dtype=F16)]
    fused = torch.empty(1, 65, 2**25 + 2**20, 1, dtype=torch.float16, device=device)
    views = [fused[:, :, i : i + 128].permute(0, 3, 1, 2).copy_(x) for i, x in zip((0, 128, 256), values, strict=True)]
    mask = fused[0, :, 384 : 384 + 65, 0].copy_(values[0][0, 0, :, :65])
    wanted = exact(*(x.numpy() for x in values), attn_mask=mask.cpu().numpy())
    assert head_errors(sdpa(*views, attn_mask=mask).cpu().numpy(), wanted).max() < EXACT


@pytest.mark.parametrize("shape", [{"queries": 0}, {"batch": 0}, {"heads": 0}, {"keys": 0}])
def test_nothing_to_attend(attention, shape):
    q, k, v = inputs(**shape)
    out, lse = attention(q, k, v, return_lse=True)
    np.testing.assert_array_equal(out, np.zeros(q.shape, BF16), strict=True)
    np.testing.assert_array_equal(lse, np.full(q.shape[:3], -np.inf, F32), strict=True)


@lw.kernel
def list_work(schedule: Schedule, found: lw.Tensor):
    work = schedule.locate(lw.i32(lw.block_idx.x), schedule.heads)
    found[lw.block_idx.x, :3] = lw.vector(work[:3], lw.i32)


@pytest.mark.parametrize(("batch", "heads", "q_blocks"), [(2, 16, 20), (1, 5, 40), (8, 7, 7), (1, 1, 1)])
def test_causal_work_is_each_taken_once_and_ends_with_the_cheapest(batch, heads, q_blocks):
    found = np.empty((batch * heads * q_blocks, 3), np.int32)
    list_work[len(found), 1](Schedule.of(describe("", blank(batch, heads)), range(q_blocks), 66, is_causal=True), found)
    assert sorted(map(tuple, found.tolist())) == list(np.ndindex(batch, heads, q_blocks))
    assert (np.diff(found[-132:, 2]) <= 0).all()


# Masks


@pytest.mark.parametrize(
    ("queries", "keys", "options", "wanted"),
    [
        (1, 6, {"is_causal": True}, [0]),
        (3, 6, {"is_causal": True}, [0, 0.5, 1]),
        (1, 6, {"window": (-1, 0)}, [2.5]),
        (3, 6, {"window": (None, 0)}, [1.5, 2, 2.5]),
        (5, 2, {"window": (-1, 0)}, [0, 0, 0, 0, 0.5]),
        (10, 10, {"window": (3, 0)}, [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5]),
        (3, 3, {"window": (0, 0)}, [0, 1, 2]),
        (3, 3, {"window": (2**40, 2**40), "is_causal": True}, [0, 0.5, 1]),
    ],
)
def test_which_keys_a_query_sees(either, queries, keys, options, wanted):
    assert either(*counting(queries, keys), **options).ravel().tolist() == wanted


def int8_in_one_step(q, k, v, mask):
    return ops.int8_attention(q, k, v.expand_as(k), attn_mask=mask)[..., :1]


def int8_in_two_steps(q, k, v, mask):
    quantized = ops.prequantize_int8_attention(q, k, v.expand_as(k), attn_mask=mask)
    return ops.int8_attention_from_prequantized(quantized)[..., :1]


@pytest.mark.parametrize(("bias", "wanted"), [(causal_upper_left, [0, 0.5]), (causal_lower_right, [1, 1.5])])
@pytest.mark.parametrize("sdpa", [sdpa, int8_in_one_step, int8_in_two_steps])
def test_pytorchs_causal_biases(device, sdpa, bias, wanted):
    qkv = [torch.from_numpy(x).to(device) for x in counting(2, 4)]
    found = sdpa(*qkv, bias(2, 4))
    assert type(found) is torch.Tensor and found.ravel().tolist() == wanted
    with pytest.raises(ValueError, match="attn_mask is for 3 queries and 4 keys, but there are 2 and 4"):
        sdpa(*qkv, bias(3, 4))


@pytest.mark.parametrize("window", [(np.int64(126), 0), (127, 1), (128, 129), (5, -1)])
@pytest.mark.parametrize(("queries", "keys"), [(260, 390), (390, 260)])
def test_windows_near_a_tile(either, queries, keys, window):
    check(either, inputs(queries, keys, 64), window=window)


@pytest.mark.parametrize("shape", [(2, 2, 140, 300), (140, 300), (2, 1, 1, 300), (140, 1)])
def test_boolean_masks_and_rows_that_see_nothing(either, shape):
    mask = np.random.default_rng(1).random(shape) < 0.5
    mask[..., 3:4, :] = False
    mask[..., 4:5, :128] = False
    check(either, inputs(140, 300, 64, heads=2, batch=2), attn_mask=mask)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_additive_masks(either, dtype):
    mask = np.random.default_rng(1).standard_normal((2, 48, 272)).astype(dtype)
    mask[:, 3] = mask[:, 4, :128] = -np.inf
    mask[:, 5] = mask[:, 6, 9:] = mask[:, :, 128:256] = -3.3e38
    check(either, inputs(48, 272, heads=2), attn_mask=mask)


def test_all_masks_at_once(either):
    random = np.random.default_rng(1)
    masks = {"attn_mask": random.standard_normal((300, 400), F32), "block_mask": random.random((2, 3, 4)) < 0.7}
    check(either, inputs(300, 400, 64, heads=2, k_heads=1), **masks, is_causal=True, window=(250, 20))


@pytest.mark.parametrize("hidden", [False, -np.inf, np.finfo(F32).min])
@pytest.mark.parametrize("is_dense", [False, True])
def test_padding_may_hold_anything(either, hidden, is_dense):
    is_real = (np.arange(300) >= 7) & (np.arange(300) // 128 != 1)
    seen = np.tri(300, dtype=bool)[7:] & is_real if is_dense else is_real
    qkv = inputs(293, 300, 64)
    check(
        either,
        qkv,
        poisoned(qkv, ~is_real),
        attn_mask=seen if hidden is False else np.where(seen, 0, hidden).astype(F32),
    )


@pytest.mark.parametrize(("dtype", "bias", "junk"), [(F16, -65504, 6e4), (BF16, -1e9, 1e30)])
def test_a_hidden_key_cannot_outweigh_its_bias(either, dtype, bias, junk):
    q, k, v = inputs(20, 40, 64, dtype=dtype)
    poisoned_k = k.copy()
    poisoned_k[:, :, 37] = junk
    check(either, [q, k, v], [q, poisoned_k, v], attn_mask=np.where(np.arange(40) < 35, 0, bias).astype(dtype))


def test_hidden_blocks_are_left_out_of_the_lists_and_whole_ones_need_no_mask():
    kinds = np.random.default_rng(1).integers(3, size=70)  # whole, mixed and hidden
    mask = (np.arange(128) < np.array([128, 5, 0])[kinds, None]).ravel()
    made = block_lists.with_lists(*masks_for((1, 1, 9, len(mask)), (None, None), describe("", mask), None, -1e4))
    full, partial, *entries = made.lists.entries._source.ravel()
    assert [x // 2 for x in entries[:full]] == list(np.flatnonzero(kinds == 0))
    assert [x // 2 for x in entries[::-1][:partial]] == list(np.flatnonzero(kinds == 1))


# Numbers


@pytest.mark.parametrize("scale", [0, -0.2, 30])
def test_scales(either, scale):
    check(either, inputs(size=64), scale=scale, is_causal=True)


@pytest.mark.parametrize("scale", [2e5, 1e9, 1e30])
@pytest.mark.parametrize("keys", [260, 2100])
def test_huge_logits_pick_the_best_key(either, scale, keys):
    _, k, v = inputs(keys=keys, size=64, dtype=F16)
    q = k[:, :, :: keys // 50].copy()
    out, lse = either(q, k, v, scale=scale, return_lse=True)
    np.testing.assert_allclose(out, exact(q, k, v, scale=scale), rtol=2e-3)
    np.testing.assert_allclose(lse, logits_of(q, k, scale).max(axis=3), rtol=1e-5)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("rise", [3, 7.9, 40])
def test_logits_that_rise_from_block_to_block(either, dtype, rise):
    q, k, v = inputs(20, 600, 64, dtype=dtype)
    q[..., 0] = 8 * math.log(2)
    k[..., 0] = np.arange(600) // 128 * rise
    check(either, [q, k, v])


@pytest.mark.parametrize("keys", [8, 2100])
def test_log_sum_exp(either, keys):
    q, k, v = inputs(5, keys, 64, heads=2)
    mask = np.arange(5)[:, None] != 3
    _, lse = either(q, k, v, mask, return_lse=True)
    assert lse.dtype == F32
    np.testing.assert_allclose(lse, np.logaddexp.reduce(logits_of(q, k, attn_mask=mask), axis=3), rtol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_the_result(either, bad):
    q, k, v = inputs(40, 260, 64, heads=3)
    q[0, 0, 7, 1] = v[0, 2, 7, 1] = bad
    k[0, 1, 7, 1] = np.nan
    wanted = np.ones(q.shape, bool)
    wanted[0, 0, 7] = wanted[0, 1] = wanted[0, 2, :, 1] = False
    np.testing.assert_array_equal(np.isfinite(either(q, k, v)), wanted)


class Tracked(np.ndarray):
    requires_grad = False  # as other libraries' arrays have too


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"dropout_p": 0.1}, TypeError, "dropout draws from PyTorch.s generator"),
        ({"dropout_p": 0.1, "query": blank(1, 4, 8, 16).view(Tracked)}, TypeError, "must be a tensor; found a Tracked"),
        ({"query": blank(1, 4, 8, 16, dtype=F32)}, TypeError, "query must be f16 or bf16"),
        ({"key": blank(1, 4, 8, 16, dtype=F16)}, TypeError, "key must be bf16"),
        ({"value": blank(1, 4, 8, 512)}, ValueError, "value must have a head size from 1 to 256; found 512"),
        ({"value": blank(1, 4, 9, 16)}, ValueError, "value must have shape"),
        ({"key": blank(1, 4, 8, 24)}, ValueError, "key must have shape"),
        ({"query": blank(16)}, ValueError, r"query must be \[\.\.\., length"),
        ({"query": blank(1, 8, 8, 16)}, ValueError, "pass enable_gqa=True"),
        (
            {"query": blank(1, 6, 8, 16), "enable_gqa": True},
            ValueError,
            "query's 6 heads must be a multiple of key's 4",
        ),
        ({"window": 3}, TypeError, r"window must be a pair \(left, right\)"),
        ({"window": (-2, 0)}, ValueError, "each side of window must be a number of keys"),
        ({"attn_mask": blank(8, 7)}, ValueError, r"attn_mask must broadcast to \(1, 4, 8, 8\)"),
        ({"block_mask": blank(2, 2, dtype=bool)}, ValueError, r"block_mask must broadcast to \(1, 4, 1, 1\)"),
        ({"block_mask": blank(1, 1)}, TypeError, "block_mask must be bool_"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
    ],
)
def test_refusals(changes, kind, message):
    with pytest.raises(kind, match=message):
        sdpa(**dict.fromkeys(("query", "key", "value"), blank(1, 4, 8, 16)) | changes)


MASKS = {
    "none": {},
    "training": {"return_lse": True},
    "causal": {"is_causal": True, "return_lse": True},
    "window": {"window": (100, 100)},
    "keys": {"attn_mask": blank(2048, dtype=bool)},
    "bias": {"attn_mask": blank(2048), "is_causal": True},
    "dense": {"attn_mask": blank(2048, 2048, dtype=bool)},
    "dense bias": {"attn_mask": blank(2048, 2048)},
    "dense f32 bias": {"attn_mask": blank(2048, 2048, dtype=F32), "return_lse": True},
    "blocks": {"block_mask": blank(16, 16, dtype=bool)},
}


@pytest.mark.parametrize("target", how_many(["sm_90a"], ["sm_90a", "sm_80", "sm_120"]))
@pytest.mark.parametrize("masks", how_many(["training"], MASKS))
def test_nothing_spills(monkeypatch, target, masks):
    monkeypatch.delenv("LANEWISE_WAIT_LIMIT", raising=False)
    for size, v_size in ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256)):
        q, v = blank(2, 20, 2048, size), blank(2, 20, 2048, v_size)
        assert not any(x.spill_bytes for x in machines.built(lambda: sdpa(q, q, v, **MASKS[masks]), target))
