import copy
import os
import subprocess
import sys

import pytest
import torch

import lanewise.nn
from lanewise import ops


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def twins(*arguments, **options):
    theirs, ours = torch.nn.RMSNorm(*arguments, **options), lanewise.nn.RMSNorm(*arguments, **options)
    if theirs.weight is not None:
        torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize(
    ("shape", "options"),
    [(64, {}), (64, {"dtype": torch.bfloat16}), ((4, 16), {"eps": 1e-3}), ([64], {"elementwise_affine": False})],
)
def test_it_is_interchangeable_with_pytorchs(device, shape, options):
    ours, theirs = twins(shape, **options, device=device)
    assert repr(ours) == repr(theirs) and list(ours.state_dict()) == list(theirs.state_dict())
    x = (torch.randn(3, 2, *ours.normalized_shape, device=device) / 1000).to(options.get("dtype", torch.float32))
    grad, results = torch.randn_like(x), []
    for module in (ours, theirs):  # x is so small that eps counts
        y = module(given := x.clone().requires_grad_())
        gradients = torch.autograd.grad(y, [given, *module.parameters()], grad)
        results.append([y, gradients[0] / 1000, *gradients[1:]])
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_under_autocast_it_gives_the_type_that_pytorchs_does(device):
    x = torch.randn(3, 64, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(*(module(x) for module in twins(64, device=device)))


def test_it_runs_on_the_meta_device_and_names_a_wrong_shape():
    module = lanewise.nn.RMSNorm((4, 16), device="meta")
    assert module(torch.empty(2, 4, 16, device="meta")).shape == (2, 4, 16)
    with pytest.raises(ValueError, match=r"x must end with the shape \(4, 16\); found \(16, 4\)"):
        module(torch.empty(16, 4, device="meta"))


def replicated_and_sharded(rank, rendezvous):
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    torch.manual_seed(0)
    (ours, theirs), x, grad = twins(64), torch.randn(2, 5, 64, requires_grad=True), torch.randn(2, 5, 64)
    y = theirs(x)
    y.backward(grad)

    replica = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(ours))
    replica(x[rank].detach()).backward(grad[rank])
    torch.testing.assert_close(replica.module.weight.grad * 2, theirs.weight.grad)

    mesh = init_device_mesh("cpu", (2,))
    ours = distribute_module(ours, mesh)
    for axis, trains in ((1, False), (1, True), (0, True), (2, True)):  # the last splits each row, so it is gathered
        ours.weight.requires_grad_(trains).grad = None
        part, incoming = (distribute_tensor(t.detach(), mesh, [Shard(axis)]) for t in (x, grad))
        found = ours(part.requires_grad_())
        found.backward(incoming)
        assert axis == 2 or (found.placements, part.grad.placements) == ((Shard(axis),),) * 2
        torch.testing.assert_close((found.full_tensor(), part.grad.full_tensor()), (y, x.grad))
        if trains:
            torch.testing.assert_close(ours.weight.grad.full_tensor(), theirs.weight.grad)

    part = distribute_tensor(x[0, :1].detach() / 2, mesh, [Shard(0)]).requires_grad_()  # one process has no row
    ours.weight.grad = None
    found, total = ops.add_rms_norm(part, part, ours.weight, torch.finfo(torch.float32).eps)
    found.backward(distribute_tensor(grad[0, :1], mesh, [Shard(0)]))
    torch.testing.assert_close((found.full_tensor(), total.full_tensor()), (y[0, :1], x[0, :1]))
    (wanted,) = torch.autograd.grad(theirs(x[0, :1]), theirs.weight, grad[0, :1])
    torch.testing.assert_close((part.grad.full_tensor(), ours.weight.grad.full_tensor()), (2 * x.grad[0, :1], wanted))

    theirs, ours = torch.nn.LayerNorm(64), distribute_module(lanewise.nn.LayerNorm(64), mesh)
    for module, given in ((theirs, x.detach()), (ours, distribute_tensor(x.detach(), mesh, [Shard(1)]))):
        module(given).pow(3).sum().backward()
    torch.testing.assert_close([p.grad.full_tensor() for p in ours.parameters()], [p.grad for p in theirs.parameters()])
    dist.destroy_process_group()


def test_two_processes_under_ddp_and_with_sharded_rows(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, __file__, rank, (tmp_path / "rendezvous").as_uri()] for rank in "01"]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    replicated_and_sharded(int(sys.argv[1]), sys.argv[2])
