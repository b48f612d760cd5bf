"""`lanewise bench int4-linear`. Each library quantises the same weight beforehand, in groups of 128."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F

import lanewise as lw
from lanewise import ops
from lanewise.bench import harness
from lanewise.bench.harness import Benchmark, Contender, Inputs, Maker, Ratio, Timing
from lanewise.bench.linear import Case

Prepared = TypeVar("Prepared")

TOLERANCE = 4e-3
_GROUP = 128
_ROW_COUNTS = (1, 16)
_WEIGHT_SHAPES = ((4096, 4096), (28672, 4096), (4096, 14336))  # Llama-3-8B's output, gate and up, and down
_4_BIT_PEERS = ("tinygemm", "Humming", "Humming, no zeros")
_INNER_K_TILES = 8  # the most that tinygemm takes, and torchao's choice


def cases_of(m: int | None, n: int | None, k: int | None) -> list[Case]:
    shapes = [(n or 4096, k or 4096)] if n or k else _WEIGHT_SHAPES
    return [Case(rows, *shape) for shape in shapes for rows in ([m] if m else _ROW_COUNTS)]


def _bytes(case: Case) -> int:
    """Of the codes, and of a 32-bit scale and zero for each group."""
    return case.N * case.K // 2 + 4 * case.N * lw.cdiv(case.K, _GROUP)


def _weight(case: Case) -> torch.Tensor:
    """One that int4 holds exactly, so that the error shows the kernel's faults and not the format's."""
    shape = case.N, lw.cdiv(case.K, _GROUP)
    steps = torch.randint(-8, 8, (*shape, _GROUP), dtype=torch.bfloat16, device=harness.DEVICE)
    steps[..., 0], steps[..., 1] = -8, 7
    scales = torch.randint(-9, -6, (*shape, 1), dtype=torch.bfloat16, device=harness.DEVICE).exp2()
    return steps.mul_(scales).flatten(1)[:, : case.K].contiguous()


def _make_inputs(case: Case) -> list[Inputs]:
    return [(harness.randn(case.M, case.K), _weight(case)) for _ in range(harness.sets_for(_bytes(case)))]


def _once(prepare: Callable[[torch.Tensor], Prepared], layer: Callable[[torch.Tensor, Prepared], object]) -> Contender:
    prepared = functools.cache(prepare)  # a tensor's hash is its identity
    return lambda x, weight: layer(x, prepared(weight))


def _tinygemm_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """It stands for `(code - 8) * scale + offset`."""
    groups = weight.unflatten(1, (-1, _GROUP))
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    scales = (highest - lowest) / 15
    codes = ((groups - lowest) / scales).round().flatten(1).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], _INNER_K_TILES)
    return packed, torch.cat([scales, lowest + 8 * scales], -1).transpose(0, 1).contiguous()


def _tinygemm(x: torch.Tensor, weight: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    packed, scales_and_offsets = weight
    return torch._weight_int4pack_mm(x, packed, _GROUP, scales_and_offsets)


def _humming_layer(weight: torch.Tensor, rows: int, has_zeros: bool) -> Contender:
    """With its own tuning for this many rows. Otherwise it would compile a kernel for every other number too."""
    config = {"dtype": "uint4", "group_size": _GROUP, "has_zero_point": has_zeros}
    layer = importlib.import_module("humming.layer").HummingLayer(*weight.shape, config, torch_dtype=weight.dtype)
    layer.to(weight.device).load_from_unquantized(weight)
    layer.transform()
    table = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config)
    return functools.partial(layer, tuning_config=[entry for entry in table if entry[0] < rows <= entry[1]])


def _humming(rows: int, has_zeros: bool) -> Contender:
    return _once(lambda weight: _humming_layer(weight, rows, has_zeros), lambda x, layer: layer(x))


def _contenders(case: Case, *inputs: torch.Tensor) -> dict[str, Contender]:
    makers: dict[str, Maker] = {"tinygemm": lambda: _once(_tinygemm_weight, _tinygemm)}
    if harness.is_installed("humming"):
        makers["Humming"] = lambda: _humming(case.M, has_zeros=True)
        makers["Humming, no zeros"] = lambda: _humming(case.M, has_zeros=False)
    return {
        "lanewise": _once(lambda weight: ops.quantize_weight(weight, "int4", group_size=_GROUP), ops.linear),
        **harness.runnable(case, makers, *inputs),
        "cuBLAS bf16": F.linear,
    }


def benchmark(cases: Sequence[Case]) -> Benchmark[Case]:
    return Benchmark(
        name="int4-linear",
        title="Linear layers with int4 weights and bf16 inputs",
        cases=cases,
        case_heading="M × N × K",
        make_inputs=_make_inputs,
        reference=lambda case, x, weight: harness.error_against(F.linear(x.double(), weight.double())),
        contenders=_contenders,
        tolerance=TOLERANCE,
        work=_bytes,
        ratios=(Ratio("of_best_4_bit", "of 4-bit peer", _4_BIT_PEERS), Ratio("of_bf16", "of bf16", ["cuBLAS bf16"])),
        timing=Timing(iterations=10),
        prepares_sets=True,
    )
