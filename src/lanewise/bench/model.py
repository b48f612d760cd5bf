"""`lanewise bench model`: a whole model's step with `lanewise.accelerate`, beside the same model without it.

Steps are timed by the clock and not in a CUDA graph, since a user pays for the host's time too.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from rich.table import Table

import lanewise as lw
from lanewise.bench import generation, harness
from lanewise.bench.harness import Report, Row
from lanewise.bench.model_tables import model_table
from lanewise.bench.model_zoo import MODELS, Arguments, Model

STEPS = 3  # in each turn
KEEP = 0.25
_NOTE = "Weights are random, so no generated image or video was judged. Errors are of the output, against f32."


class Mode(NamedTuple):
    label: str
    precision: Literal["int8"] | None
    keep: float | None
    tolerance: float
    """Of the error, on top of twice the unchanged model's."""


MODES = {
    "exact": Mode("lanewise", None, None, 0.0),
    "int8": Mode("lanewise int8", "int8", None, 0.05),
    "keep": Mode(f"lanewise int8, keep={KEEP}", "int8", KEEP, 1.0),  # random weights give sparsity nothing to find
}


class Contender(NamedTuple):
    mode: Mode | None
    is_compiled: bool

    def __str__(self) -> str:
        if self.mode is None:
            return "compiled" if self.is_compiled else "eager"
        return self.mode.label + ", compiled" * self.is_compiled


_EAGER = Contender(None, False)
_COMPILED = Contender(None, True)


def _contenders(model: Model, modes: Collection[str], compiles: bool) -> list[Contender]:
    ours = [mode for name, mode in MODES.items() if name in modes and (mode.keep is None or model.is_video)]
    return [Contender(mode, is_compiled) for mode in [None, *ours] for is_compiled in (False, True)[: 1 + compiles]]


def _in_bf16(model: Model, blocks: int) -> torch.nn.Module:
    """As `from_pretrained` gives it, which leaves some weights in f32."""
    torch.manual_seed(0)
    with torch.device(harness.DEVICE):
        module = model.build(blocks).eval()
    kept = set(module._keep_in_fp32_modules or ())
    for name, weight in module.named_parameters():
        if kept.isdisjoint(name.split(".")):
            weight.data = weight.data.bfloat16()
    return module


def compile_blocks(module: torch.nn.Module) -> None:
    if hasattr(module, "compile_repeated_blocks"):
        module.compile_repeated_blocks(fullgraph=True, dynamic=False)
        return
    for layer in module.modules():
        if type(layer).__name__.endswith("Layer") and type(layer).__name__ in module._no_split_modules:
            layer.compile(fullgraph=True, dynamic=False)


def _prepared(original: torch.nn.Module, contender: Contender) -> torch.nn.Module:
    """It shares the original's weights."""
    module = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
    if contender.mode is not None:
        lw.accelerate(module, contender.mode.precision, keep=contender.mode.keep)
    if contender.is_compiled:
        compile_blocks(module)
    return module


def _in_f32(value: object) -> object:
    if isinstance(value, dict):
        return {name: _in_f32(item) for name, item in value.items()}
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def synchronize() -> None:
    if harness.DEVICE == "cuda":
        torch.cuda.synchronize()


def _take_steps(module: torch.nn.Module, inputs: Arguments) -> None:
    for _ in range(STEPS):
        module(**inputs)
    synchronize()


def _errors(
    name: str, exact: torch.Tensor, modules: Mapping[Contender, torch.nn.Module], inputs: Arguments
) -> dict[Contender, float]:
    errors = {contender: harness.relative_error(module(**inputs)[0], exact) for contender, module in modules.items()}
    for contender, error in errors.items():
        if contender.mode is not None:
            harness.require_accurate(f"{name} with {contender}", error, 2 * errors[_EAGER] + contender.mode.tolerance)
    return errors


def _measure(name: str, blocks: int, contenders: Sequence[Contender], rounds: int) -> list[Row]:
    torch.compiler.reset()  # or the models before this one would count towards its limit on recompiling
    original, inputs = _in_bf16(MODELS[name], blocks), MODELS[name].inputs()
    modules = {contender: _prepared(original, contender) for contender in contenders}
    exact = copy.deepcopy(original).float()(**{key: _in_f32(value) for key, value in inputs.items()})[0]
    _errors(name, exact, modules, inputs)
    turns = {str(contender): functools.partial(_take_steps, module, inputs) for contender, module in modules.items()}
    times = harness.host_microseconds(turns, 1, rounds, synchronize)
    errors = _errors(name, exact, modules, inputs)  # again, now that calls are replayed
    rows = []
    for contender, module in modules.items():
        time, report = times[str(contender)], lw.report(module)
        rows.append(
            {
                "model": name,
                "blocks": blocks,
                "contender": str(contender),
                "milliseconds": time / STEPS / 1000,
                "of_eager": times[str(_EAGER)] / time,
                "of_compiled": times[str(_COMPILED)] / time if _COMPILED in modules else None,
                "error": errors[contender],
                "heads_fell_back": report.exact_heads / report.int8_heads if report.int8_heads else None,
            }
        )
    return rows


def _table(device: str, results: Sequence[Row]) -> Table:
    columns = [
        ("ms", "milliseconds", ".2f"),
        ("of eager", "of_eager", ".2f"),
        ("of compiled", "of_compiled", ".2f"),
        ("error", "error", ".1e"),
        ("heads that fell back", "heads_fell_back", ".0%"),
    ]
    return model_table(
        f"One step on {device}", _NOTE, columns, results, lambda row: f"{row['model']} × {row['blocks']}"
    )


def run(names: Sequence[str], blocks: int | None, modes: Collection[str], compiles: bool, rounds: int) -> Report:
    for name in names:
        library = MODELS[name].library if name in MODELS else "transformers"
        if not harness.is_installed(library):
            raise lw.UnavailableError(f"{name} needs {library}: pip install {library}")
    device = harness.gpu_name()
    steps: list[Row] = []
    generated: list[Row] = []
    for name in names:
        try:
            with torch.no_grad():
                if model := MODELS.get(name):
                    steps += _measure(name, blocks or model.blocks, _contenders(model, modes, compiles), rounds)
                else:
                    generated += generation.measure(name, blocks, modes, compiles, rounds)
        except torch.OutOfMemoryError:
            raise harness.OutOfMemoryError(f"{name} does not fit in the GPU's memory; try fewer --blocks") from None
    tables = Table.grid()
    for table, rows in (_table, steps), (generation.table, generated):
        if rows:
            tables.add_row(table(device, rows))
    settings = {"steps": STEPS, "rounds": rounds, "keep": KEEP, "note": _NOTE}
    return Report("model", device, settings, steps + generated, tables)
