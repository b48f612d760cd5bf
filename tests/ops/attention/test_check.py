"""`int8_attention` keeps each head's error near its tolerance, whatever the inputs."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ops.attention.cases import BF16, EXACT, F16, F32, blank, configured, exact, head_errors, inputs, poisoned, runner
from sim.expectations import how_many

import lanewise as lw
from lanewise import ops
from lanewise.ops.attention.int8.check import sample_of
from lanewise.runtime.watchers.dry_run import DryRun

TOLERANCE = 0.04
MOST = 1.4 * TOLERANCE
with_heads = functools.partial(ops.int8_attention, return_exact_heads=True)


@pytest.fixture
def attention(machine):
    return runner(machine, with_heads)


# Each changes Q, K and V of [token, channel] in place, by a `size` from 1 to 1000.


def large_tokens(which):
    def change(qkv, random, size):
        qkv[which][random.integers(len(qkv[which]), size=random.choice([1, 3, 30]))] *= size

    return change


def large_channels(which):
    def change(qkv, random, size):
        qkv[which][:, random.integers(qkv[which].shape[1], size=2)] *= size**0.5

    return change


def unattended_value(qkv, random, size):
    q, k, v = qkv
    key = random.integers(len(k))
    q[:, 0], k[:, 0], k[key, 0] = 4, 0, -40
    v[key] *= size


def sinks(qkv, random, size):
    """Keys that take most of the attention, with small values."""
    q, k, v = qkv
    keys = slice(None, None, random.choice([128, 10**6]))
    q[:, 0], k[:, 0], k[keys, 0] = 4, 0, random.uniform(5, 10) * q.shape[1] ** 0.5 / 4
    v[keys] /= size


def spread_values(qkv, random, size):
    qkv[2] *= size ** (random.standard_normal((len(qkv[2]), 1)) / 4)


def short_document(qkv, random, size):
    """A few queries attend only to the keys at their own places, whose values are small."""
    q, k, v = qkv
    start = random.integers(min(len(q), len(k)) - 8)
    own = slice(start, start + random.choice([1, 2, 8]))
    q[:, 1] = k[:, 1] = 0
    q[own, 1] = k[own, 1] = (16 * q.shape[1] ** 0.5) ** 0.5
    v[own] /= size


def periodic_queries(qkv, random, size):
    period = random.choice([4, 8, 16, 64])
    qkv[0][random.integers(period) :: period] *= size**0.5


def drifting_keys(qkv, random, size):
    q, k, _ = qkv
    q[:, 2], k[:, 2] = 2, np.linspace(0, size, len(k))


HOSTILE = [
    *(make(which) for make in (large_tokens, large_channels) for which in range(3)),
    *(unattended_value, sinks, spread_values, short_document, periodic_queries, drifting_keys),
]
MASKS = {
    "none": lambda random, queries, keys: {},
    "causal": lambda random, queries, keys: {"is_causal": True},
    "keys": lambda random, queries, keys: {"attn_mask": random.random(keys) < 0.7},
    "bias": lambda random, queries, keys: {"attn_mask": 3 * random.standard_normal(keys, F32), "is_causal": True},
    "dense": lambda random, queries, keys: {"attn_mask": np.arange(queries)[:, None] // 50 == np.arange(keys) // 50},
    "blocks": lambda random, queries, keys: {"block_mask": random.random((-(-queries // 128), -(-keys // 128))) < 0.6},
}


def hostile(random, heads, queries, keys, size, dtype):
    """Each head has one or two kinds of trouble."""
    qkv = inputs(queries, keys, size, heads, dtype=F32, seed=random.integers(2**32))
    for head in range(heads):
        for change in random.choice(HOSTILE, random.integers(1, 3)):
            change([x[0, head] for x in qkv], random, 1000 ** random.random())
    return [x.clip(-6e4, 6e4).astype(dtype) for x in qkv]


@pytest.mark.parametrize("mask", MASKS)
def test_hostile_inputs_keep_the_tolerance(machine, attention, mask):
    @settings(max_examples=how_many(2, 30), phases=[Phase.generate])  # a smaller seed is no simpler
    @given(st.integers(0, 2**32), st.sampled_from([BF16, F16, F32]), st.sampled_from([64, 128]))
    def run(seed, dtype, size):
        random = np.random.default_rng([seed, *mask.encode()])
        heads, queries, keys = (16, 1500, 1400) if machine.is_gpu else (8, 500, 380)
        qkv = hostile(random, heads, queries, keys, size, dtype)
        options = MASKS[mask](random, queries, keys)
        assert head_errors(attention(*qkv, **options)[0], exact(*qkv, **options)).max() < MOST

    run()


@pytest.mark.parametrize("kernel", ["wgmma", "mma.sync"])
@pytest.mark.parametrize("in_two_parts", [False, True])
def test_only_bad_heads_fall_back(machine, kernel, in_two_parts):
    """One is normal, one fails by its charges, one by all its sample, and one only by the first of its queries."""
    random = np.random.default_rng(0)
    q, k, v = inputs(2050, 200, 64, heads=4, dtype=F32)
    unattended_value([x[0, 1] for x in (q, k, v)], random, 1000)
    v[0, 2:, 0] = 0
    k[0, 2:, :, 0] = 0
    k[0, 2:, 0, 0] = 18
    q[0, 2, :, 0] = q[0, 3, :1000, 0] = 4
    qkv = [x.astype(BF16) for x in (q, k, v)]
    run = runner(machine, with_heads, kernel, sm_count=4, in_two_parts=in_two_parts)
    (found, is_exact), (unchecked, is_exact_unchecked) = run(*qkv), run(*qkv, tolerance=None)
    assert is_exact.tolist() == [[False, True, True, True]] and not is_exact_unchecked.any()
    assert head_errors(unchecked, exact(*qkv))[is_exact].min() > MOST
    assert head_errors(found, exact(*qkv))[is_exact].max() < EXACT
    np.testing.assert_array_equal(found[~is_exact], unchecked[~is_exact])


def test_a_document_too_short_for_the_sample_is_found(attention):
    qkv = inputs(1300, 1300, 64, dtype=F32)
    short_document([x[0, 0] for x in qkv], np.random.default_rng(1), 1000)
    found, is_exact = attention(*qkv)
    assert is_exact.all() and head_errors(found, exact(*qkv)) < EXACT


@pytest.mark.parametrize(("tolerance", "falls_back"), [(0, True), (0.008, True), (0.02, False)])
def test_the_tolerance_decides(attention, tolerance, falls_back):
    assert attention(*inputs(), tolerance=tolerance)[1].item() == falls_back


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("factor", [100, np.nan])
def test_hidden_keys_touch_no_scale_however_the_mask_is_stored(attention, is_dense, factor):
    qkv = inputs(48, 48, dtype=F32)
    is_real = np.arange(48) >= 7
    mask = np.tri(48, dtype=bool) & is_real if is_dense else np.broadcast_to(is_real, (48, 48))
    given = [x.astype(BF16) for x in (qkv[0], *(x * np.where(is_real, 1, factor)[:, None] for x in qkv[1:]))]
    found, is_exact = attention(*given, attn_mask=mask)
    assert head_errors(found, exact(*qkv, attn_mask=mask)) < 0.02 and is_exact.item() == is_dense


def test_a_head_that_falls_back_reads_nothing_of_its_padding(attention):
    qkv = inputs(140, 300, 64)
    is_real = np.arange(300) % 7 > 0
    found, is_exact = attention(*poisoned(qkv, ~is_real), attn_mask=is_real, tolerance=0)
    assert is_exact.all() and head_errors(found, exact(*qkv, attn_mask=is_real)) < EXACT


def test_a_result_that_keeps_the_layout_has_the_same_bits(machine):
    """One head passes the check, and the other falls back."""
    qkv = inputs(140, 140, 64, heads=2, dtype=F32)
    unattended_value([x[0, 1] for x in qkv], np.random.default_rng(0), 1000)
    device = "cuda" if machine.is_gpu else "cpu"
    by_token = [torch.from_numpy(x).transpose(1, 2).contiguous().to(device, torch.bfloat16) for x in qkv]
    with configured():
        found, is_exact = with_heads(*(x.transpose(1, 2) for x in by_token), keep_layout=True)
        row_major = ops.int8_attention(*(x.transpose(1, 2) for x in by_token))
    assert is_exact.tolist() == [[False, True]]
    assert found.transpose(1, 2).is_contiguous() and row_major.is_contiguous() and torch.equal(found, row_major)


def test_the_two_steps_keep_the_guarantee(machine):
    qkv = inputs(size=64, dtype=F32)
    unattended_value([x[0, 0] for x in qkv], np.random.default_rng(0), 1000)
    steps = runner(machine, lambda *x: ops.int8_attention_from_prequantized(ops.prequantize_int8_attention(*x)))
    assert head_errors(steps(*qkv), exact(*qkv)) < EXACT


@lw.kernel
def list_sample(sample, queries: lw.Tensor):
    queries[lw.block_idx.x, lw.thread_idx.x] = sample.query(lw.thread_idx.x, 0, lw.block_idx.x)


@pytest.mark.parametrize("queries", [1, 63, 65, 4096, 8192, 8193, 32760])
def test_the_sample_covers_the_queries_and_keeps_step_with_no_period(queries):
    sample, rows = sample_of(queries)
    list_sample[8, rows](sample, found := np.empty((8, rows), np.int32))
    assert rows >= min(queries, 64) and found.min() >= 0 and found.max() < queries
    gaps = np.diff(found, prepend=-1, append=queries)
    assert gaps.min() >= 1 and gaps.max() < 256
    for period in (2, 3, 4, 8) if queries > 1000 else ():
        assert all(len(set(own % period)) == period for own in found)


@pytest.mark.parametrize(
    ("shape", "keys", "options", "is_int8"),
    [
        ((1, 32, 4096, 128), 4096, {}, True),
        ((1, 32, 16384, 64), 16384, {"is_causal": True}, True),
        ((1, 32, 4096, 128), 4096, {"attn_mask": blank(4096, 4096, dtype=bool)}, False),
        ((16, 16, 1024, 128), 1024, {}, False),
        ((1, 12, 32760, 128), 512, {}, False),
        ((1, 32, 1, 128), 32768, {}, False),
    ],
)
def test_where_int8_does_not_pay_the_exact_kernel_runs_alone(shape, keys, options, is_int8):
    k = blank(*shape[:2], keys, shape[3])
    launches = DryRun(lambda: ops.int8_attention(blank(*shape), k, k, **options)).launches
    assert len(launches) > 5 if is_int8 else len(launches) <= 3


def test_small_inputs_say_that_they_ran_exactly(machine):
    found, is_exact = machine.call(with_heads, *(qkv := inputs(heads=2, dtype=F32)))
    assert is_exact.all() and head_errors(found, exact(*qkv)).max() < EXACT


@pytest.mark.gpu
def test_a_graph_checks_each_replay_and_gives_the_same_bits():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 32, 8192, 128, device="cuda", dtype=torch.bfloat16)
    with_heads(q, k, v)
    errors = []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, is_exact = with_heads(q, k, v)
    for bad in ([], [3, 20], [7]):
        v.normal_()
        v[0, bad, 100] *= 1000
        graph.replay()
        assert is_exact[0].nonzero().ravel().tolist() == bad and torch.equal(out, ops.int8_attention(q, k, v))
        wanted = F.scaled_dot_product_attention(q.float(), k.float(), v.float()).double()
        errors.append(head_errors(out.float().cpu().numpy(), wanted.cpu().numpy()).max())
    assert max(errors) < 0.017, errors


def check_pretrained(name, layers):
    """The heads' errors in those layers, on the example's inputs, and which fell back."""
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "attention_accuracy.py"))
    model, model_inputs = example["load"](name)
    is_causal = "labels" in model_inputs
    captured = []

    def capture(*qkv, **options):
        captured.append([x.numpy().astype(BF16) for x in qkv])
        return F.scaled_dot_product_attention(*qkv, **options, enable_gqa=True)

    example["run_with"](capture, model.float(), model_inputs)
    qkv = [np.concatenate(x) for x in zip(*captured[layers], strict=True)]
    with configured(), lw.simulate(races=False):
        found, is_exact = with_heads(*qkv, is_causal=is_causal)
    return head_errors(found, exact(*qkv, is_causal=is_causal)), is_exact


def test_a_language_models_heads_keep_the_tolerance():
    errors, is_exact = check_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", slice(6, None, 6))
    assert errors.max() < MOST and 0.1 < is_exact.mean() < 0.7


def test_a_vision_models_heads_stay_in_int8():
    errors, is_exact = check_pretrained("facebook/dinov2-small", slice(2, None, 6))
    assert errors.max() < 0.022 and not is_exact.any()
