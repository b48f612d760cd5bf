"""What only the wgmma backward kernel has: turns at dQ, splits, and persistent blocks."""

import contextlib
import functools
from dataclasses import replace

import pytest
import torch
from ops.attention.gradients import assert_close, differentiated, in_float64, plain_attention, tensors

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.attention.backward.hopper_config import Workload

sdpa = functools.partial(ops.scaled_dot_product_attention, enable_gqa=True)


@pytest.fixture(autouse=True)
def two_sms(request):
    is_simulated = "machine" in request.fixturenames and not request.getfixturevalue("machine").is_gpu
    with lw.simulate(replace(TARGETS["sm_90a"], sm_count=2)) if is_simulated else contextlib.nullcontext():
        yield


def check(arrays, **options):
    *operands, grad = arrays
    found = differentiated(functools.partial(sdpa, **options), operands, grad)
    assert_close(found, in_float64(functools.partial(plain_attention, **options), operands, grad))
    return found


def test_a_first_a_middle_and_a_last_visitor(device):
    check(tensors(device, 70, 300, size=128))


def test_queries_that_no_block_visits(device):
    found = check(tensors(device, 200, 60), window=(-1, 0))
    assert not found[1][:, :, :140].any()


def test_a_window_that_starts_past_the_keys_in_their_last_block(device):
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
    try:
        found = check(tensors(device, 140, 200), is_causal=True, window=(10, 0))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(x.any() for x in found)


def test_wide_heads_with_lists_that_differ_in_a_group(device):
    block_mask = torch.tensor([[[True]], [[False]]], device=device)
    check(tensors(device, 20, 60, size=136, v_size=8, heads=2, k_heads=1), block_mask=block_mask)


def test_few_keys_are_split(device):
    check(tensors(device, 800, 20, heads=2, k_heads=1))


def test_only_work_that_would_leave_sms_idle_is_split():
    target = replace(TARGETS["sm_90a"], sm_count=132)
    assert Workload(works=2048, longest=64, mean=33).splits(target) == 1
    assert Workload(works=128, longest=64, mean=64).splits(target) == 1
    assert Workload(works=128, longest=64, mean=34).splits(target) == 2
    assert Workload(works=32, longest=64, mean=64).splits(target) == 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"queries": 500, "keys": 500, "size": 128, "heads": 50, "batch": 4}, {}),
        ({"queries": 1100, "keys": 1100, "size": 128, "heads": 40, "k_heads": 10}, {"is_causal": True}),
        ({"queries": 2048, "keys": 2048, "heads": 8, "k_heads": 1}, {"is_causal": True}),
        ({"queries": 4096, "keys": 77, "heads": 5}, {}),
        ({"queries": 700, "keys": 900, "size": 256, "heads": 24}, {"window": (300, 10)}),
        ({"queries": 900, "keys": 700, "size": 192, "v_size": 128, "heads": 24}, {"window": (-1, 0)}),
    ],
    ids=str,
)
def test_the_bits_repeat_when_two_streams_share_the_gpu(sizes, options):
    *operands, grad = arrays = tensors("cuda", **sizes)
    first = check(arrays, **options)
    torch.cuda.synchronize()
    repeats = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 5:
        with torch.cuda.stream(stream):
            repeats.append(differentiated(functools.partial(sdpa, **options), operands, grad))
    torch.cuda.synchronize()
    assert all(torch.equal(x, y) for found in repeats for x, y in zip(found, first, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_turns_follow_a_random_block_mask(size):
    block_mask = torch.rand(2, 8, 9, 9, generator=torch.Generator().manual_seed(0)).cuda() < 0.4
    check(tensors("cuda", 1100, 1050, size, heads=8, k_heads=4, batch=2), block_mask=block_mask)


@pytest.mark.gpu
def test_f16_weights_below_the_normal_numbers_keep_their_bits():
    q, k, v, grad = tensors("cuda", 128, 2**18, dtype=torch.float16)
    operands, scaled = (q / 4, k, v), grad * 2**12  # as by a GradScaler
    assert_close(differentiated(sdpa, operands, scaled)[1:], in_float64(plain_attention, operands, scaled)[1:])
