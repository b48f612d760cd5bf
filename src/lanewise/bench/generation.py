"""The language models of `lanewise bench model`: `generate` by the clock, with and without `lanewise.accelerate`."""

from __future__ import annotations

import functools
import gc
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from rich.table import Table

import lanewise as lw
from lanewise.bench import harness
from lanewise.bench.harness import Row
from lanewise.bench.model_tables import model_table
from lanewise.bench.model_zoo import LANGUAGE_MODELS, Call

NEW_TOKENS = 128
_EAGER_TOKENS = 32  # its rate is the host's, which the length does not change
_CHECKED_TOKENS = 4
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
_NOTE = "Weights are random. The rate is that after the first token. Errors are of the logits, against the model's own."


class Contender(NamedTuple):
    label: str
    is_ours: bool = False
    precision: Literal["int8", "int4"] | None = None


_EAGER = Contender("eager")
_COMPILED = Contender("compiled, static cache")
_MODES = {
    "exact": Contender("lanewise", True),
    "int8": Contender("lanewise int8", True, "int8"),
    "int4": Contender("lanewise int4", True, "int4"),
}


def built(name: str, layers: int | None) -> torch.nn.Module:
    """Directly on the GPU. It has no EOS, so every call runs to its limit."""
    from transformers import AutoConfig, AutoModelForCausalLM

    family, sizes, _ = LANGUAGE_MODELS[name]
    options = dict(sizes) | ({"num_hidden_layers": layers} if layers else {})
    config = AutoConfig.for_model(family, **options, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(harness.DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _error(model: torch.nn.Module, prompts: torch.Tensor) -> float:
    found = model.generate(prompts, max_new_tokens=_CHECKED_TOKENS, return_dict_in_generate=True, output_logits=True)
    own = model(found.sequences[:, :-1], use_cache=False, logits_to_keep=_CHECKED_TOKENS).logits
    return harness.relative_error(torch.stack(found.logits, 1), own.float())


def _require_decode_step(where: str, model: torch.nn.Module) -> None:
    report = lw.report(model)
    for entry in (*report.replaced, *report.left):
        if entry.kind == "generate" and (entry.declined or not entry.calls):
            raise harness.AccuracyError(
                f"{where} ran the model's own code: {', '.join(entry.declined) or entry.detail}"
            )


def _measure(name: str, model: torch.nn.Module, contender: Contender, call: Call, rounds: int) -> Row:
    prompts = torch.randint(model.config.vocab_size, (call.batch, call.prompt), device=harness.DEVICE)
    options: dict[str, object] = {"attention_mask": torch.ones_like(prompts), **(_SAMPLING if call.is_sampled else {})}
    if contender == _COMPILED:
        options["cache_implementation"] = "static"  # with which transformers compiles the step
    error = None
    if contender.is_ours:
        from lanewise.models.generation.engine import INT8_TOLERANCE, TOLERANCE  # which needs transformers

        error = _error(model, prompts)
        tolerance = INT8_TOLERANCE if contender.precision == "int8" else TOLERANCE
        harness.require_accurate(f"{name} with {contender.label}", error, tolerance)

    def generate(tokens: int) -> None:
        model.generate(prompts, max_new_tokens=tokens, **options).cpu()

    def seconds(tokens: int) -> float:
        return harness.host_microseconds({"": functools.partial(generate, tokens)}, 1, rounds)[""] / 1e6

    tokens = min(NEW_TOKENS, _EAGER_TOKENS) if contender == _EAGER else NEW_TOKENS
    whole, first = seconds(tokens), seconds(1)
    if contender.is_ours:
        _require_decode_step(f"{name} with {contender.label}", model)
    return {
        "model": name,
        "blocks": model.config.num_hidden_layers,
        **call._asdict(),
        "contender": contender.label,
        "new_tokens": tokens,
        "milliseconds": 1000 * whole,
        "first_token_milliseconds": 1000 * first,
        "tokens_per_second": call.batch * (tokens - 1) / (whole - first),
        "error": error,
    }


def _rows(name: str, layers: int | None, contender: Contender, rounds: int) -> Iterator[Row]:
    """Each contender has a model of its own, and the one before it is freed."""
    gc.collect()
    torch.compiler.reset()
    model = built(name, layers)
    if contender.is_ours:
        lw.accelerate(model, contender.precision)
    calls = LANGUAGE_MODELS[name].calls
    for call in calls[:1] if contender == _COMPILED or contender.precision else calls:
        yield _measure(name, model, contender, call, rounds)


def _call_of(row: Row) -> Call:
    return Call(*(row[field] for field in Call._fields))


def measure(name: str, layers: int | None, modes: Collection[str], compiles: bool, rounds: int) -> list[Row]:
    contenders = [_EAGER, *[_COMPILED] * compiles, *(ours for mode, ours in _MODES.items() if mode in modes)]
    rows = [row for contender in contenders for row in _rows(name, layers, contender, rounds)]
    eager = {_call_of(row): row for row in rows if row["contender"] == _EAGER.label}
    for row in rows:
        peer = eager[_call_of(row)]
        row["of_eager"] = row["tokens_per_second"] / peer["tokens_per_second"]
        row["first_token_of_eager"] = peer["first_token_milliseconds"] / row["first_token_milliseconds"]
    return sorted(rows, key=lambda row: list(eager).index(_call_of(row)))


def table(device: str, results: Sequence[Row]) -> Table:
    columns = [
        ("tokens/s", "tokens_per_second", ".0f"),
        ("of eager", "of_eager", ".2f"),
        ("first token, ms", "first_token_milliseconds", ".1f"),
        ("of eager", "first_token_of_eager", ".2f"),
        ("error", "error", ".1e"),
    ]

    def case_of(row: Row) -> str:
        return f"{row['model']} × {row['blocks']}, {_call_of(row)}"

    return model_table(f"generate on {device}", _NOTE, columns, results, case_of)
