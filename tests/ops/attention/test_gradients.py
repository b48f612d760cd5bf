import functools

import pytest
import torch
from ops.attention.gradients import assert_close, differentiated, in_float64, on_chip, plain_attention, tensors

from lanewise import ops

sdpa = ops.scaled_dot_product_attention


@pytest.fixture
def device(machine):
    return "cuda" if machine.is_gpu else "cpu"


@pytest.fixture(params=["wgmma", "mma.sync"])
def either(request, machine):
    with on_chip(machine, request.param):
        yield


def check(arrays, given=None, grad_lse=None, **options):
    """`given` may differ from the operands in what no query sees."""
    *operands, grad = arrays
    ours = functools.partial(sdpa, **options, enable_gqa=True, return_lse=grad_lse is not None)
    found = differentiated(ours, given or operands, grad, grad_lse)
    assert_close(found, in_float64(functools.partial(plain_attention, **options), operands, grad, grad_lse))
    return found


def test_grouped_heads_with_a_narrower_value_and_a_hidden_row(either, device):
    mask = torch.rand(70, 70, device=device) < 0.7
    mask[5] = False
    found = check(tensors(device, 70, 70, heads=6, k_heads=2, v_size=48), attn_mask=mask)
    assert not found[1][:, :, 5].any()


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (40, 3)}], ids=str)
def test_bands(either, device, options):
    check(tensors(device, 140, 270), **options)


def test_dropout(either, device):
    q, k, v, grad = tensors(device, 80, 128, heads=2)

    def dropped(q, k, v):
        torch.manual_seed(0)
        return sdpa(q, k, v, dropout_p=0.25)

    kept = dropped(q * 0, k, torch.eye(128).to(v)) != 0
    print(kept.float().mean())
    assert_close(
        differentiated(dropped, (q, k, v), grad),
        in_float64(functools.partial(plain_attention, kept=kept / 0.75), (q, k, v), grad),
    )
