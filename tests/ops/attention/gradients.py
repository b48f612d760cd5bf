"""Attention's gradients in float64, by PyTorch's autograd on the plain formula."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from ops.attention.cases import logits_of
from sim.expectations import how_many

import lanewise as lw
from lanewise.ops.attention import api
from lanewise.ops.attention.backward import ampere, launch
from lanewise.ops.attention.varlen import api as varlen_api

TOLERANCES = {torch.bfloat16: 0.005, torch.float16: 0.000625}  # 3 times the error of one rounding


def tensors(device, queries=70, keys=150, size=64, heads=1, k_heads=None, batch=1, v_size=None, dtype=torch.bfloat16):
    """Q, K, V and the gradient of the result."""
    generator = torch.Generator().manual_seed(0)
    k_heads, v_size = k_heads or heads, v_size or size
    shapes = (heads, queries, size), (k_heads, keys, size), (k_heads, keys, v_size), (heads, queries, v_size)
    return [torch.randn(batch, *shape, generator=generator).to(device, dtype) for shape in shapes]


def plain_attention(q, k, v, scale=None, kept=1, **masks):
    """The result and the log-sum-exp. `kept` multiplies the weights."""
    masks = {name: _on_host(x) if torch.is_tensor(x) else x for name, x in masks.items()}
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    bias = logits_of(np.zeros((*q.shape[:3], 1)), np.zeros((*k.shape[:3], 1)), **masks)
    logits = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + torch.from_numpy(bias).to(q.device)
    sees_nothing = logits.isneginf().all(dim=3, keepdim=True)
    logits = logits.masked_fill(sees_nothing, 0)
    weights = logits.softmax(dim=3).masked_fill(sees_nothing, 0)
    return weights * kept @ v, logits.logsumexp(dim=3).masked_fill(sees_nothing[..., 0], -torch.inf)


def _on_host(mask):
    return (mask.double() if mask.is_floating_point() else mask).cpu().numpy()


def differentiated(function, operands, *grads):
    """The function's first result, and then the gradients. None in `grads` leaves that result unused."""
    leaves = [x.detach().requires_grad_() for x in operands]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    used = [(x, grad.to(x.dtype)) for x, grad in zip(results, grads, strict=False) if grad is not None]
    outputs, output_grads = zip(*used, strict=True)
    return results[0].detach(), *torch.autograd.grad(outputs, leaves, output_grads, materialize_grads=True)


def in_float64(function, operands, *grads):
    return differentiated(function, [x.double() for x in operands], *grads)


def errors(found, wanted):
    assert [x.shape for x in found] == [x.shape for x in wanted]
    return [float((x.double() - y).norm() / y.norm().clamp(min=1e-3)) for x, y in zip(found, wanted, strict=True)]


def assert_close(found, wanted):
    assert all(error < TOLERANCES[found[0].dtype] for error in errors(found, wanted)), errors(found, wanted)


_GPU = pytest.param("gpu", marks=pytest.mark.gpu)
only_on_gpu = pytest.mark.parametrize("machine", [_GPU], indirect=True)
large = how_many(only_on_gpu, lambda test: test)  # which the simulator runs only with LANEWISE_TEST_ALL=1
_PLACES = [("simulator", "mma.sync"), *(pytest.param("gpu", x, marks=pytest.mark.gpu) for x in ("wgmma", "mma.sync"))]
medium = pytest.mark.parametrize(  # and these without it too, but only on the kernels that it runs fastest
    ("machine", "either_backward"), how_many(_PLACES, [*_PLACES, ("simulator", "wgmma")]), indirect=True
)


@contextlib.contextmanager
def on_chip(machine, kernel):
    """The simulator runs the mma.sync kernels as sm_80. A GPU gets new operators, which replay no earlier choice."""
    with contextlib.ExitStack() as stack:
        if not machine.is_gpu:
            stack.enter_context(lw.simulate("sm_90a" if kernel == "wgmma" else "sm_80"))
        elif kernel != "wgmma":
            stack.enter_context(mock.patch.object(launch, "launch_kernels", ampere.launch))
            for module, name in ((api, "exact_attention_backward"), (varlen_api, "packed_attention_backward")):
                stack.enter_context(mock.patch.object(module, name, lw.operator(getattr(module, name).__wrapped__)))
        yield
