import functools

import machines
import pytest
import torch
import torch.nn.functional as F
from ops.attention.gradients import (
    assert_close,
    differentiated,
    errors,
    in_float64,
    large,
    medium,
    only_on_gpu,
    plain_attention,
    tensors,
)
from sim.expectations import how_many
from torch.utils.checkpoint import checkpoint

from lanewise import ops
from lanewise.ops.attention.api import exact_attention
from lanewise.ops.attention.backward.api import exact_attention_backward

sdpa = ops.scaled_dot_product_attention
causal = functools.partial(sdpa, is_causal=True, enable_gqa=True)


def check(arrays, given=None, grad_lse=None, **options):
    """`given` may differ from the operands in what no query sees."""
    *operands, grad = arrays
    ours = functools.partial(sdpa, **options, enable_gqa=True, return_lse=grad_lse is not None)
    found = differentiated(ours, given or operands, grad, grad_lse)
    assert_close(found, in_float64(functools.partial(plain_attention, **options), operands, grad, grad_lse))
    return found


def random(*shape, device):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1)).to(device)


# Shapes


def test_grouped_heads_with_a_narrower_value_and_a_hidden_row(either_backward, device):
    mask = random(70, 70, device=device) < 0.7
    mask[5] = False
    found = check(tensors(device, 70, 70, heads=6, k_heads=2, v_size=48), attn_mask=mask)
    assert not found[1][:, :, 5].any()


@large
@pytest.mark.parametrize(
    ("size", "v_size"), [(3, 5), (32, 48), (80, 80), (128, 128), (192, 128), (64, 256), (256, 256)]
)
def test_head_sizes_and_types(either_backward, device, size, v_size):
    check(tensors(device, 70, 200, size, v_size=v_size, dtype=torch.bfloat16 if size % 64 else torch.float16))


@large
@pytest.mark.parametrize(("queries", "keys"), [(1, 257), (63, 2), (65, 77), (129, 128), (257, 129), (2, 2100)])
def test_lengths_with_nan_just_beyond(either_backward, device, queries, keys):
    padded = [F.pad(x, (8, 8, 1, 1), value=torch.nan) for x in tensors(device, queries, keys, heads=2, k_heads=1)]
    check([x[..., 1:-1, 8:-8] for x in padded])


@large
def test_any_strides_and_gradients_laid_out_as_their_inputs(device):
    q, k, v, grad = tensors(device, heads=2)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    found = check([q, k.mT.contiguous().mT, v.repeat_interleave(2, dim=3)[..., 1::2], grad[0, 0, 0, 0].expand_as(grad)])
    assert found[1].stride() == q.stride()


@pytest.mark.parametrize(
    "shapes",
    [((), (), ()), ((2, 2, 3), (2, 1, 1), (3,)), ((1, 1), (2, 3), (2, 3)), ((2, 3), (), ()), ((6,), (2,), (3,))],
    ids=str,
)
@large
def test_ranks_and_broadcasting_are_pytorchs(device, shapes):
    matrices = (21, 16), (40, 16), (40, 8)  # with far fewer elements, an error's norm is a matter of luck
    torch.manual_seed(0)
    operands = [torch.randn(*x, *y).to(device, torch.half) for x, y in zip(shapes, matrices, strict=True)]
    theirs, ours = (functools.partial(f, enable_gqa=shapes[0] == (6,)) for f in (F.scaled_dot_product_attention, sdpa))
    grad = torch.randn_like(theirs(*operands))
    assert_close(differentiated(ours, operands, grad), in_float64(theirs, operands, grad))


@pytest.mark.parametrize("shape", [{"queries": 0}, {"batch": 0}, {"heads": 0}, {"keys": 0}])
def test_nothing_to_attend(device, shape):
    *operands, grad = tensors(device, **shape)
    for gradient, x in zip(differentiated(sdpa, operands, grad)[1:], operands, strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    arrays = tensors("cuda", 65, 65, 128)
    fused = torch.empty(1, 65, 2**25 + 2**20, 1, dtype=torch.bfloat16, device="cuda")
    check([fused[:, :, 128 * i : 128 * (i + 1)].permute(0, 3, 1, 2).copy_(x) for i, x in enumerate(arrays)])


# Masks


@medium
@pytest.mark.parametrize("options", [{"is_causal": True}, {"window": (40, 3), "scale": -0.1}], ids=str)
def test_keys_that_a_band_hides_from_every_query(either_backward, device, options):
    found = check(tensors(device, 70, 270), **options)
    assert not found[2][:, :, 70:160].any() and not found[3][:, :, 70:160].any()


@large
@pytest.mark.parametrize("window", [(-1, 0), (1, 0), (126, 0), (127, 1), (128, 129), (5, -1)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(260, 390), (390, 260)])
def test_windows_near_a_tile(either_backward, device, queries, keys, window):
    check(tensors(device, queries, keys, heads=2, k_heads=1), window=window)


@large
@pytest.mark.parametrize("shape", [(2, 2, 140, 300), (140, 300), (2, 1, 1, 300), (140, 1)], ids=str)
@pytest.mark.parametrize("is_additive", [False, True])
def test_masks_of_every_shape(either_backward, device, shape, is_additive):
    numbers = random(*shape, device=device)
    numbers[..., 3:4, :] = numbers[..., 4:5, :128] = numbers[..., 128:256] = 0
    check(
        tensors(device, 140, 300, heads=2, k_heads=1, batch=2),
        attn_mask=numbers.log() if is_additive else numbers > 0.5,
    )


@large
@pytest.mark.parametrize("has_others", [False, True])
def test_block_masks_that_differ_by_head(either_backward, device, has_others):
    blocks = torch.tensor([[[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 1]], [[0, 0, 0, 1], [1, 1, 0, 0], [1, 0, 0, 0]]])
    others = (
        {"attn_mask": random(300, 400, device=device), "is_causal": True, "window": (250, 20)} if has_others else {}
    )
    check(tensors(device, 300, 400, heads=2, k_heads=1), block_mask=blocks.bool().to(device), **others)


@large
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_padding_may_hold_anything(either_backward, device, hidden):
    is_real = (torch.arange(300, device=device) >= 7) & (torch.arange(300, device=device) // 128 != 1)
    q, k, v, grad = tensors(device, 70, 300)
    poisoned = [q, *(x.where(is_real[:, None], torch.nan) for x in (k, v))]
    check([q, k, v, grad], poisoned, attn_mask=is_real if hidden is False else torch.where(is_real, 0, hidden))


@medium
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_huge_value_counts_only_if_its_key_is_seen(either_backward, device, is_dense):
    """Key 37 is hidden from all. Key 33 is seen by one head of the group, and in a dense mask by one query."""
    q, k, v, grad = tensors(device, 5, 40, heads=2, k_heads=1)
    is_seen = (torch.arange(40, device=device) < 30).repeat(2, 5 if is_dense else 1, 1)
    is_seen[1, -1, 33] = True
    v[:, :, 33] *= 2.0**70
    poisoned = v.clone()
    poisoned[:, :, 37] = 3e38
    check([q, k, v, grad], [q, k, poisoned], attn_mask=torch.where(is_seen, 0, -torch.inf) if is_dense else is_seen)


@medium
@pytest.mark.parametrize("bias", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_whose_every_key_has_a_huge_bias(either_backward, device, bias):
    """In f32 it swallows the scores. Only the lowest number does so in float64."""
    *operands, grad = tensors(device, 40, 70)
    is_seen = torch.ones(40, 70, device=device).tril() * (torch.arange(70, device=device) >= 7) > 0
    ours = functools.partial(sdpa, attn_mask=torch.where(is_seen, 0, bias), window=(60, -1))
    theirs = functools.partial(plain_attention, attn_mask=torch.where(is_seen, 0, -3e38), window=(60, -1))
    assert_close(differentiated(ours, operands, grad), in_float64(theirs, operands, grad))


def test_a_mask_that_needs_a_gradient_is_refused(device):
    q, k, v, _ = tensors(device, 4, 4)
    with pytest.raises(ValueError, match="attn_mask requires a gradient"):
        sdpa(q, k, v, torch.zeros(4, 4, device=device, requires_grad=True))


# Numbers


@medium
@pytest.mark.parametrize("uses_the_result", [True, False])
def test_a_loss_that_uses_the_log_sum_exp(either_backward, device, uses_the_result):
    q, k, v, grad = tensors(device, 20, 70)
    check([q, k, v, grad if uses_the_result else None], grad_lse=random(1, 1, 20, device=device) * 10)


@large
def test_two_halves_of_the_keys_merged_by_their_log_sum_exps(device):
    """Some queries see nothing of the first half."""
    *operands, grad = tensors(device, 70, 140)
    mask = (torch.arange(70, device=device)[:, None] > 9) | (torch.arange(140, device=device) >= 70)

    def merged(q, k, v):
        halves = [sdpa(q, k[:, :, x], v[:, :, x], mask[:, x], return_lse=True) for x in (slice(70), slice(70, 140))]
        outs, lses = map(torch.stack, zip(*halves, strict=True))
        return (outs * lses.softmax(dim=0)[..., None]).sum(0).to(q.dtype)

    wanted = in_float64(functools.partial(plain_attention, attn_mask=mask), operands, grad)
    assert_close(differentiated(merged, operands, grad), wanted)


@only_on_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("length", "size", "is_causal"), [(512, 128, False), (1000, 64, True), (2100, 256, True)])
def test_the_error_is_at_most_twice_pytorchs_and_the_bits_repeat(either_backward, dtype, length, size, is_causal):
    *operands, grad = tensors("cuda", length, length, size, heads=8, k_heads=2, batch=3, dtype=dtype)
    options = {"is_causal": is_causal, "enable_gqa": True}
    ours, theirs = (functools.partial(f, **options) for f in (sdpa, F.scaled_dot_product_attention))
    found, wanted = differentiated(ours, operands, grad), in_float64(theirs, operands, grad)
    pairs = zip(errors(found, wanted), errors(differentiated(theirs, operands, grad), wanted), strict=True)
    assert all(our_error <= 2 * their_error for our_error, their_error in pairs)
    torch.use_deterministic_algorithms(True)
    try:
        repeats = [differentiated(ours, operands, grad) for _ in range(10)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, repeat, repeats[0])) for repeat in repeats)
    assert_close(repeats[0], wanted)


# With the rest of PyTorch


def compiled(function, device):
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )


def checkpointed(function, device):
    return functools.partial(checkpoint, function, use_reentrant=False)


@large
@pytest.mark.parametrize("wrap", [compiled, checkpointed])
def test_the_same_bits_compiled_and_checkpointed(device, wrap):
    wrapped = wrap(lambda q, k, v: causal(q, k, v), device)
    for length in (9, 20):
        *operands, grad = tensors(device, length, length, heads=2, k_heads=1)
        assert all(map(torch.equal, differentiated(wrapped, operands, grad), differentiated(causal, operands, grad)))


@medium
def test_autocast_gives_gradients_of_the_inputs_type(either_backward, device):
    *operands, grad = tensors(device, 9, 9, heads=2, k_heads=1)
    with torch.autocast(device, torch.bfloat16):
        out, *found = differentiated(causal, [x.float() for x in operands], grad)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(found, [x.float() for x in differentiated(causal, operands, grad)[1:]], rtol=0, atol=0)


@medium
def test_a_program_that_was_traced_for_inference_has_gradients(either_backward, device):
    *operands, grad = tensors(device, 9, 9, heads=2, k_heads=1)
    found = differentiated(
        lambda *x: exact_attention(*x, None, True, None, True, -1, -1, None, False)[0], operands, grad
    )
    assert all(map(torch.equal, found, differentiated(causal, operands, grad)))


@pytest.mark.parametrize("target", how_many(["sm_80"], ["sm_80", "sm_89", "sm_100a", "sm_120"]))
@pytest.mark.parametrize("size", how_many([64], [64, 128, 192, 256]))
def test_the_mma_sync_kernels_fit_and_do_not_spill(target, size):
    x, lse = torch.zeros(1, 2, 256, size, dtype=torch.bfloat16), torch.zeros(1, 2, 256)
    arguments = x, None, x, lse, x, x, x, None, True, None, -1, -1, None, 0.0, None
    assert not any(
        kernel.spill_bytes for kernel in machines.built(lambda: exact_attention_backward(*arguments), target)
    )
