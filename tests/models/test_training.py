"""Fine-tuning an accelerated model, in one process and in two."""

import contextlib
import copy
import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models.zoo import BF16, Attend, Plain, built, declined, error, paths, randn
from sim.expectations import how_many
from torch.utils.checkpoint import checkpoint

import lanewise as lw
from lanewise import ops

TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def gradients_are_on(inference, request):
    """The simulator is quickest with the kernels of sm_80."""
    is_on_gpu = request.node.get_closest_marker("gpu")
    with torch.enable_grad(), contextlib.nullcontext() if is_on_gpu else lw.simulate("sm_80"):
        yield


def gradients(model, loss):
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])


def llama(**sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    tiny = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    tiny |= {"intermediate_size": 64, "vocab_size": 32}
    return built(LlamaForCausalLM, LlamaConfig(**tiny | sizes), dtype=torch.float32).train()


@pytest.mark.parametrize("how", how_many(["checkpointed"], ["eager", "checkpointed", "compiled"]))
def test_a_padded_batch_under_autocast_has_the_models_gradients(device, as_if_large, how):
    own = llama().to(device)
    model = lw.accelerate(copy.deepcopy(own))
    if how == "checkpointed":
        layer = model.model.layers[0]
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    if how == "compiled":
        model.model.layers[0].compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    tokens = torch.arange(24, device=device).view(2, 12)
    inputs = {"input_ids": tokens, "attention_mask": tokens > 2, "labels": tokens.where(tokens > 3, -100)}
    exact = gradients(own, own(**inputs, use_cache=False).loss)
    with torch.autocast(device, BF16):
        losses = {each: each(**inputs, use_cache=False).loss for each in (model, own)}
    ours, theirs = (error(gradients(*pair), exact) for pair in losses.items())
    assert ours < 1.5 * theirs
    assert paths(model, "norm") == {"ops.rms_norm"} and (how == "compiled" or paths(model) == {"exact"})


def test_lossy_settings_leave_training_exact(as_if_large):
    model = lw.accelerate(Attend(), "int8", keep=0.5)
    q = randn(1, 1, 256, 64).requires_grad_()
    assert error(model(q, q, q).detach(), F.scaled_dot_product_attention(*[q.detach().double()] * 3)) < 0.004
    assert paths(model) == {"exact"}


def test_the_first_pass_of_a_reentrant_checkpoint_is_exact_too(as_if_large):
    model = lw.accelerate(Attend(), "int8", keep=0.5)
    q = randn(1, 1, 256, 64).requires_grad_()
    checkpoint(model, q, q, q, use_reentrant=True)
    assert paths(model) == {"exact"}
    with torch.inference_mode():
        model(q, q, q)
    assert paths(model) == {"exact", "INT8, sparse"}


class FrozenAttention(torch.nn.Module):
    """Only what follows it is trained."""

    def __init__(self):
        super().__init__()
        self.attend = Attend()
        self.gain = torch.nn.Parameter(torch.ones(1, 1, 256, 64))

    def forward(self, x, timestep):
        return checkpoint(lambda x: self.attend(x, x, x) * self.gain, x, use_reentrant=False)


def test_a_schedule_leaves_both_passes_of_a_checkpoint_alike(as_if_large):
    model = lw.accelerate(FrozenAttention(), keep=lambda timestep: 0.5)
    out = model(randn(1, 1, 256, 64), 500)
    out.sum().backward()
    assert torch.equal(model.gain.grad, out.detach())


def test_a_learned_bias_is_left_to_pytorch():
    """With dropout also where gradients are off, as in the first pass of a reentrant checkpoint."""
    model, q, bias = lw.accelerate(Attend()), randn(1, 1, 8, 64), randn(8, 8).requires_grad_()
    found, wanted = (torch.autograd.grad(each(q, q, q, bias).square().sum(), bias)[0] for each in (model, Attend()))
    with torch.no_grad():
        model(q, q, q, 2 * bias, 0.5)
    assert torch.equal(found, wanted) and (declined(model), paths(model)) == ({"the mask may need a gradient"}, set())


def test_both_passes_of_a_reentrant_checkpoint_drop_the_same_weights(device, as_if_large):
    model, q = lw.accelerate(Attend()), randn(1, 1, 64, 64).to(device) / 8
    v = torch.eye(64).to(q)[None, None].requires_grad_()
    weights = checkpoint(model, q, q, v, None, 0.5, use_reentrant=True)
    weights.backward(v.detach())
    assert error(v.grad, weights.detach().mT) < 0.01 and 0.4 < (weights == 0).float().mean() < 0.6


@pytest.mark.gpu
def test_fifty_steps_follow_the_models_own_curve(as_if_large):
    """A random model of SmolLM2's width learns the bytes of this file. The example itself takes the pretrained one."""
    example = runpy.run_path(str(TESTS.parent / "examples" / "fine_tuning.py"))
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = llama(hidden_size=576, intermediate_size=1536, num_hidden_layers=4, vocab_size=256, **heads)
    batches = example["batches_of"](list(Path(__file__).read_bytes()), batch=4)
    own, accelerated, calls = example["compare"](model.cuda(), batches)
    assert own[-1] < 0.7 * own[0] and calls["ops.rms_norm"] == 9 * 50
    torch.testing.assert_close(accelerated, own, rtol=example["TOLERANCE"], atol=0)


# Two processes


def data_parallel(rank, mesh):
    from torch.distributed.fsdp import fully_shard

    own, x = built(Plain), randn(2, 5, 64)
    exact = copy.deepcopy(own).float()
    wanted = gradients(exact, exact(x.float()).square().mean())
    allowed = 2 * error(gradients(own, own(x).square().mean()), wanted)
    for wrap in (torch.nn.parallel.DistributedDataParallel, functools.partial(fully_shard, mesh=mesh)):
        model = lw.accelerate(copy.deepcopy(own))
        if wrap is not torch.nn.parallel.DistributedDataParallel:
            wrap(model.mixer)  # which changes its class
        wrapped = wrap(model)
        wrapped(x[rank, None]).square().mean().backward()
        found = [getattr(weight.grad, "full_tensor", weight.grad.clone)().flatten() for weight in model.parameters()]
        assert error(torch.cat(found), wanted) < allowed
        assert paths(model) == {"exact"} and len(paths(model, "norm")) == 2


def sharded_attention(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def step(q, k, v, grad, mask, dropout_p):
        torch.manual_seed(0)
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = ops.scaled_dot_product_attention(*leaves, mask, dropout_p, enable_gqa=True)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    # The axis, the heads of Q and of K, and dropout_p. Three groups cannot be halved, so they are laid out anew.
    cases = [(0, 2, 1, 0.0), (1, 4, 2, 0.5)]
    for axis, heads, k_heads, dropout_p in how_many(cases, [*cases, (1, 2, 1, 0.0), (1, 6, 3, 0.0), (2, 2, 2, 0.0)]):
        arrays = [randn(2, n, 8, 64, seed=i) for i, n in enumerate((heads, k_heads, k_heads, heads))]
        arrays.append(randn(2, 1, 8, 8) > -1)
        parts = [distribute_tensor(x, mesh, [Shard(axis) if x.shape[axis] > 1 else Replicate()]) for x in arrays]
        for found, wanted in zip(step(*parts, dropout_p), step(*arrays, dropout_p), strict=True):
            assert error(found.full_tensor(), wanted) < 0.004
            assert (axis, heads, k_heads, dropout_p) not in cases or found.placements == (Shard(axis),)


def test_ddp_fsdp2_and_dtensor_in_two_processes(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), *sys.path])
    commands = [[sys.executable, __file__, rank, (tmp_path / "rendezvous").as_uri()] for rank in "01"]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=int(sys.argv[1]), world_size=2)
    both = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    with lw.simulate("sm_80"):
        data_parallel(int(sys.argv[1]), both)
        sharded_attention(both)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
