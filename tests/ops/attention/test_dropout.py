import functools
import itertools

import numpy as np
import pytest
import torch
from ops.attention.cases import configured
from ops.attention.gradients import assert_close, differentiated, in_float64, large, medium, plain_attention, tensors
from torch.utils.checkpoint import checkpoint

from lanewise import ops

sdpa = ops.scaled_dot_product_attention


def weights(device, p=0.5, queries=32, keys=64, batch=1, heads=2, attention=sdpa):
    """Q is 0 and V the identity, so the result is the weights. Each would be 1 with no dropout."""
    q, k, _, _ = tensors(device, queries, keys, heads=heads, batch=batch)
    return attention(q * 0, k, keys * torch.eye(keys).to(k), dropout_p=p).float()


def agreement(a, b):
    return float((a == b).float().mean())


def generator_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


def test_each_call_and_head_has_a_new_mask_and_reseeding_repeats_it(device):
    torch.manual_seed(0)
    first, second = weights(device), weights(device)
    assert set(first.unique().tolist()) == {0, 2} and abs(first.mean() - 1) < 0.06
    for a, b in itertools.combinations([*first[0], *second[0]], 2):
        assert abs(agreement(a, b) - 0.5) < 0.05
    torch.manual_seed(0)
    assert torch.equal(weights(device), first)


def test_0_leaves_the_generator_alone_and_1_drops_everything(device):
    before = generator_state(device)
    assert (weights(device, 0.0) == 1).all()
    assert torch.equal(generator_state(device), before)
    assert not weights(device, 1.0).any()


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_a_probability_out_of_range_is_refused(p):
    with pytest.raises(ValueError, match="dropout_p must be from 0 to 1"):
        weights("cpu", p)


@large
def test_the_share_is_right_and_no_two_places_are_related(device):
    torch.manual_seed(0)
    dropped = (weights(device, 0.1, 512, 256, batch=2) == 0).double().cpu().numpy()
    assert abs(dropped.mean() - 0.1) < 0.002
    spectrum = abs(np.fft.fftn(dropped - dropped.mean())) ** 2
    correlations = np.fft.ifftn(spectrum).real.ravel() / spectrum.mean()
    assert abs(correlations[1:]).max() < 6 / dropped.size**0.5


@large
def test_the_mask_depends_on_neither_the_kernel_nor_the_lengths(device):
    torch.manual_seed(0)
    wanted = weights(device, queries=200, keys=256)[..., :3, :128]
    torch.manual_seed(0)
    with configured(mma_sync=True):
        assert torch.equal(weights(device, queries=3, keys=128), wanted)


def check_gradients(device, wrap=lambda function: function, queries=70, keys=128, size=64, **masks):
    *operands, grad = tensors(device, queries, keys, size, heads=2, k_heads=1)
    torch.manual_seed(0)
    kept = (weights(device, 0.25, queries, keys) != 0) / 0.75
    torch.manual_seed(0)
    found = differentiated(wrap(lambda *x: sdpa(*x, dropout_p=0.25, enable_gqa=True, **masks)), operands, grad)
    assert_close(found, in_float64(functools.partial(plain_attention, kept=kept, **masks), operands, grad))


@medium
def test_the_backward_pass_has_the_same_mask_also_when_checkpointed(either_backward, device):
    check_gradients(device, lambda function: functools.partial(checkpoint, function, use_reentrant=False))


@large
@pytest.mark.parametrize("size", [64, 128, 256])
def test_gradients_over_many_tiles(either_backward, device, size):
    blocks = torch.tensor([[True, True], [False, True], [True, True]], device=device)
    check_gradients(device, queries=300, keys=256, size=size, **{"block_mask": blocks} if size == 128 else {})


@large
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_calls_have_new_masks_which_the_backward_pass_follows(device, is_checkpointed):
    """With V the identity, the result is the weights, and so gives V's gradient."""
    torch.compiler.reset()
    q, k, _, grad = tensors(device, 64, 64)

    def attention(v):
        dropped = functools.partial(sdpa, q, k, dropout_p=0.5)
        return checkpoint(dropped, v, use_reentrant=False) if is_checkpointed else dropped(v)

    compiled = torch.compile(attention, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    first, second = (differentiated(compiled, [torch.eye(64).to(q)[None, None]], grad) for _ in range(2))
    assert abs(agreement(first[0] == 0, second[0] == 0) - 0.5) < 0.05
    for out, grad_v in (first, second):
        assert_close([grad_v], [out.double().mT @ grad.double()])


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_a_new_mask_which_its_backward_pass_follows():
    q, k, _, grad = tensors("cuda", 64, 64)
    step = functools.partial(
        differentiated, lambda v: sdpa(q, k, v, dropout_p=0.5), [torch.eye(64).to(q)[None, None]], grad
    )
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, grad_v = step()
    masks = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        assert_close([grad_v], [out.double().mT @ grad.double()])
        masks.append(out == 0)
    assert abs(agreement(masks[0], masks[1]) - 0.5) < 0.05 and torch.equal(masks[0], masks[2])
