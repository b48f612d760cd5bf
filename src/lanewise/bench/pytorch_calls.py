"""The warm calls of `lanewise bench overheads`, beside PyTorch's own: eager, with gradients, and compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F

import lanewise.nn
from lanewise import ops
from lanewise.bench import harness
from lanewise.bench.harness import Contender

EPS = 1e-6
SHORT_ATTENTION = (1, 8, 256, 128)
LONG_ATTENTION = (1, 16, 8200, 128)  # for which INT8 pays
LINEAR_ROWS = 256
LINEAR_WIDTH = 1024
_PEER_TOLERANCE = 0.05  # between two results, of which one may be from INT8

Layer = Callable[[torch.Tensor], torch.Tensor]


class Case(NamedTuple):
    measure: str
    contenders: dict[str, Contender]  # ours and then one peer, which take no arguments
    calls: int  # in a turn: few enough to fit in the driver's queue


def _checked(measure: str, contenders: dict[str, Contender], calls: int = 500) -> Case:
    ours, theirs = (contender().detach().double() for contender in contenders.values())
    harness.require_accurate(measure, harness.relative_error(ours, theirs), _PEER_TOLERANCE)
    return Case(measure, contenders, calls)


def _on(x: torch.Tensor, layers: Mapping[str, Layer]) -> dict[str, Contender]:
    return {name: functools.partial(layer, x) for name, layer in layers.items()}


def _with_backward(x: torch.Tensor, modules: Mapping[str, torch.nn.Module]) -> dict[str, Contender]:
    """Each module's result has the shape of `x`."""
    grad = harness.randn(*x.shape)

    def step(module: torch.nn.Module, weights: list[torch.Tensor]) -> torch.Tensor:
        for tensor in (x, *weights):
            tensor.grad = None
        module(x).backward(grad)
        return x.grad

    return {name: functools.partial(step, module, list(module.parameters())) for name, module in modules.items()}


def _attention(name: str, shape: tuple[int, ...], calls: int) -> Case:
    q, k, v = (harness.randn(*shape) for _ in range(3))
    contenders: dict[str, Contender] = {
        "lanewise": lambda: ops.int8_attention(q, k, v),
        "F.scaled_dot_product_attention": lambda: F.scaled_dot_product_attention(q, k, v),
    }
    return _checked(f"eager {name}, {' × '.join(map(str, shape))}", contenders, calls)


def _norms() -> Iterator[Case]:
    x = harness.randn(1, 1024).requires_grad_()
    kinds = {"lanewise": lanewise.nn.RMSNorm, "nn.RMSNorm": torch.nn.RMSNorm}
    modules = {name: kind(1024, EPS, device=x.device, dtype=x.dtype) for name, kind in kinds.items()}
    yield _checked("nn.RMSNorm with grad", _on(x, modules))
    yield _checked("nn.RMSNorm with backward", _with_backward(x, modules), calls=100)

    weights = [harness.randn(1024) for _ in range(4)]

    def four(norm: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        for weight in weights:
            x = norm(x, weight, EPS)
        return x

    def their_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return F.rms_norm(x, (1024,), weight, eps)

    compiled = {
        "lanewise": torch.compile(lambda x: four(ops.rms_norm, x), fullgraph=True),
        "F.rms_norm": torch.compile(lambda x: four(their_norm, x), fullgraph=True),
    }
    yield _checked("four norms under torch.compile", _on(x.detach(), compiled))


def _linear_layers() -> Iterator[Case]:
    """The weights are frozen, as they are under an adapter. Two layers in a row have different shapes."""
    x = harness.randn(LINEAR_ROWS, LINEAR_WIDTH)
    shapes = (LINEAR_WIDTH, 2 * LINEAR_WIDTH), (2 * LINEAR_WIDTH, LINEAR_WIDTH)
    layers = [torch.nn.Linear(*shape, device=x.device, dtype=x.dtype).requires_grad_(False) for shape in shapes]
    quantized = [lanewise.nn.QuantizedLinear.from_linear(layer) for layer in layers]
    weight, bias = layers[0].weight, layers[0].bias
    int8_weight = quantized[0].quantized_weight
    functions: dict[str, Layer] = {
        "lanewise": lambda x: ops.linear(x, int8_weight, bias),
        "F.linear": lambda x: F.linear(x, weight, bias),
    }
    yield _checked("eager ops.linear in INT8", _on(x, functions), calls=200)

    modules = {"lanewise": torch.nn.Sequential(*quantized), "nn.Linear": torch.nn.Sequential(*layers)}
    tracked = x.clone().requires_grad_()
    compiled = {name: torch.compile(module, fullgraph=True) for name, module in modules.items()}
    yield _checked("two QuantizedLinear", _on(x, modules), calls=100)
    yield _checked("two QuantizedLinear with grad", _on(tracked, modules), calls=100)
    yield _checked("two QuantizedLinear with backward", _with_backward(tracked, modules), calls=40)
    yield _checked("two QuantizedLinear under torch.compile", _on(x, compiled), calls=100)


def cases() -> Iterator[Case]:
    yield _attention("exact attention", SHORT_ATTENTION, calls=200)
    yield _attention("INT8 attention", LONG_ATTENTION, calls=20)
    yield from _norms()
    yield from _linear_layers()
