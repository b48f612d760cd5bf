"""`lanewise bench training`: a language model's training step with `lanewise.accelerate`, beside the same without it.

A step is the forward pass with its loss, the backward pass and fused AdamW, in bf16. It is timed by the clock.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence

import torch
from rich.table import Table

import lanewise as lw
from lanewise.bench import generation, harness
from lanewise.bench.harness import Report, Row
from lanewise.bench.model import compile_blocks, synchronize

STEPS = 3  # in each turn
MODEL = "llama-3.2-1b"
_NOTE = "Weights and tokens are random. Errors are of all the weights' gradients for one sequence, against f32."


def _contenders(original: torch.nn.Module, compiles: bool) -> dict[str, torch.nn.Module]:
    """They share the original's weights."""
    found = {}
    for is_compiled in (False, True)[: 1 + compiles]:
        for name in ("pytorch", "lanewise"):
            model = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
            if name == "lanewise":
                lw.accelerate(model)
            if is_compiled:
                compile_blocks(model)
            found[name + ", compiled" * is_compiled] = model
    return found


def _loss(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def _gradients(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return torch.cat([x.flatten() for x in torch.autograd.grad(_loss(model, tokens), list(model.parameters()))])


def _errors(models: Mapping[str, torch.nn.Module], tokens: torch.Tensor) -> dict[str, float]:
    exact = _gradients(copy.deepcopy(models["pytorch"]).float(), tokens)
    errors = {name: harness.relative_error(_gradients(model, tokens), exact) for name, model in models.items()}
    for name, error in errors.items():
        harness.require_accurate(name, error, 2 * errors["pytorch"])
    return errors


def _take_steps(model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> None:
    for _ in range(STEPS):
        _loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    synchronize()


def _measure(original: torch.nn.Module, batches: Sequence[int], length: int, compiles: bool, rounds: int) -> list[Row]:
    all_tokens = torch.randint(original.config.vocab_size, (max(batches), length), device=harness.DEVICE)
    models = _contenders(original, compiles)
    errors = _errors(models, all_tokens[:1])
    optimizer = torch.optim.AdamW(original.parameters(), lr=1e-6, fused=True)
    rows = []
    for batch in batches:
        turns = {name: functools.partial(_take_steps, x, optimizer, all_tokens[:batch]) for name, x in models.items()}
        times = harness.host_microseconds(turns, 1, rounds, synchronize)
        for name, time in times.items():
            row = {"batch": batch, "tokens": length, "contender": name, "milliseconds": time / STEPS / 1000}
            rows.append(row | {"speed": times[name.replace("lanewise", "pytorch")] / time, "error": errors[name]})
    return rows


def _table(device: str, results: Sequence[Row]) -> Table:
    table = Table("Tokens", "", title=f"One training step of {MODEL} on {device}", caption=_NOTE)
    for heading in ("ms", "of PyTorch", "error"):
        table.add_column(heading, justify="right")
    for row in results:
        is_first = row["contender"] == "pytorch"
        if is_first:
            table.add_section()
        figures = f"{row['milliseconds']:.2f}", f"{row['speed']:.3f}", f"{row['error']:.1e}"
        table.add_row(f"{row['batch']} × {row['tokens']}" * is_first, row["contender"], *figures)
    return table


def run(batches: Sequence[int], length: int, layers: int | None, compiles: bool, rounds: int) -> Report:
    if not harness.is_installed("transformers"):
        raise lw.UnavailableError("this benchmark needs transformers: pip install transformers")
    device = harness.gpu_name()
    try:
        results = _measure(generation.built(MODEL, layers).train(), batches, length, compiles, rounds)
    except torch.OutOfMemoryError:
        raise harness.OutOfMemoryError("the step does not fit in the GPU's memory; try fewer --tokens") from None
    settings = {"steps": STEPS, "rounds": rounds, "model": MODEL, "layers": layers, "note": _NOTE}
    return Report("training", device, settings, results, _table(device, results))
