"""`lanewise bench`: the flags of each benchmark in `lanewise.bench`.

A benchmark's module imports PyTorch. So a command checks its flags, then that there are a GPU and PyTorch, and only
then imports it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum
from typing import Annotated

import typer
from rich.console import Console

from lanewise.bench import harness
from lanewise.cli.common import fail

app = typer.Typer(help="Check and time Lanewise beside its peers.", no_args_is_help=True)

_LONGEST_SEQUENCE = 2**30  # that `ops.int8_attention` takes


class NormType(str, Enum):
    f16 = "f16"
    bf16 = "bf16"
    f32 = "f32"


class GemmType(str, Enum):
    f16 = "f16"
    bf16 = "bf16"
    e4m3 = "e4m3"


class ModelMode(str, Enum):
    exact = "exact"
    int8 = "int8"
    int4 = "int4"
    keep = "keep"


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
NormRows = Annotated[int | None, typer.Option("--M", min=1, help="Rows. With no --M or --N, standard shapes.")]
NormColumns = Annotated[int | None, typer.Option("--N", min=1, help="Columns.")]
Tolerance = Annotated[float | None, typer.Option(min=0, help="Of a row's relative error; by default set by the type.")]
Warmup = Annotated[int, typer.Option(min=0, help="Untimed replays before each round.")]
Iterations = Annotated[int, typer.Option(min=1, help="Timed replays in each round.")]


def _given(**flags: int | None) -> dict[str, int]:
    return {name: value for name, value in flags.items() if value is not None}


def _report(run: Callable[[], harness.Report], as_json: bool) -> harness.Report:
    try:
        report = run()
    except harness.AccuracyError as error:
        fail(error)
    except harness.OutOfMemoryError as error:
        raise typer.BadParameter(str(error)) from None
    if not report.results:  # every case was skipped, each with its warning
        raise typer.Exit(1)
    if as_json:
        typer.echo(report.as_json())
    else:
        Console().print(report.table)
    return report


def _add_norm_command(name: str, title: str, default_eps: float) -> None:
    """The norms have the same flags."""

    @app.command(name, help=f"Check {title} against float64, then time it beside its peers and a copy of its input.")
    def command(
        m: NormRows = None,
        n: NormColumns = None,
        dtype: Annotated[NormType, typer.Option(help="Of the input and the parameters.")] = NormType.bf16,
        no_weight: Annotated[bool, typer.Option("--no-weight", help="Normalise without a weight or bias.")] = False,
        eps: Annotated[float, typer.Option(min=0, max=1e30, help="Added under the square root.")] = default_eps,
        tolerance: Tolerance = None,
        warmup: Warmup = 3,
        iterations: Iterations = 20,
        as_json: AsJson = False,
    ) -> None:
        if math.isnan(eps) or (tolerance is not None and not math.isfinite(tolerance)):
            raise typer.BadParameter("--eps and --tolerance must be finite")
        harness.require_gpu()
        from lanewise.bench import norm

        if tolerance is None:
            tolerance = norm.TOLERANCES[dtype.value]
        cases = [norm.Case(**_given(M=m, N=n))] if m or n else norm.STANDARD_CASES
        settings = norm.Settings(dtype.value, not no_weight, eps, tolerance, warmup, iterations)
        _report(norm.benchmark(norm.NORMS[name], cases, settings).run, as_json)


_add_norm_command("rms-norm", "RMSNorm", default_eps=1e-6)
_add_norm_command("layer-norm", "LayerNorm", default_eps=1e-5)


@app.command()
def rms_norm_backward(
    m: Annotated[int | None, typer.Option("--M", min=1, help="Rows. With no --M or --N, standard shapes.")] = None,
    n: Annotated[int | None, typer.Option("--N", min=2, help="Columns.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check RMSNorm's gradients in bf16 against float64, then time them beside PyTorch's and an addition."""
    harness.require_gpu()
    from lanewise.bench import norm, norm_backward

    cases = [norm.Case(**_given(M=m, N=n))] if m or n else norm_backward.STANDARD_CASES
    _report(norm_backward.benchmark(cases).run, as_json)


@app.command()
def rms_norm_linear(
    m: Annotated[int, typer.Option("--M", min=1, help="Rows of x.")] = 1,
    n: Annotated[int | None, typer.Option("--N", min=1, help="Outputs. With no --N or --K, standard cases.")] = None,
    k: Annotated[int | None, typer.Option("--K", min=1, help="Columns of x.")] = None,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Skip torch.compile, which tunes slowly.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the fused projection in bf16 against float64, then time it beside PyTorch and a read of its weights."""
    harness.require_gpu()
    from lanewise.bench import decode

    cases = [decode.Projection(m, n or 4096, k or 4096)] if n or k else decode.standard_cases(m)
    _report(decode.benchmark(cases, compiles=not no_compile).run, as_json)


@app.command()
def decode_attention(
    b: Annotated[int | None, typer.Option("--B", min=1, help="Sequences. With no size, standard cases.")] = None,
    keys: Annotated[int | None, typer.Option(min=1, help="Of each sequence, with the new one.")] = None,
    kv_heads: Annotated[int | None, typer.Option(min=1, help="Heads of K and V; 8 by default.")] = None,
    group: Annotated[int | None, typer.Option(min=1, help="Heads of Q for each of those; 4 by default.")] = None,
    d: Annotated[int | None, typer.Option("--D", min=16, max=256, help="The head size; 64 by default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check one token's RoPE, append and attention in bf16 against float64, then time them beside PyTorch's."""
    if d and d % 16:
        raise typer.BadParameter("--D must be a multiple of 16")
    harness.require_gpu()
    from lanewise.bench import decode_attention

    case = decode_attention.Step(b or 1, keys or 256, (kv_heads or 8) * (group or 4), kv_heads or 8, d or 64)
    cases = [case] if b or keys or kv_heads or group or d else decode_attention.STANDARD_STEPS
    _report(decode_attention.attention_benchmark(cases).run, as_json)


@app.command()
def sample(
    b: Annotated[int, typer.Option("--B", min=1, help="Rows of logits.")] = 1,
    v: Annotated[int, typer.Option("--V", min=1, max=2**30, help="The vocabulary.")] = 128256,
    as_json: AsJson = False,
) -> None:
    """Check greedy, top-k and top-p choice from bf16 logits against float64, then time them beside PyTorch's."""
    harness.require_gpu()
    from lanewise.bench import decode_attention

    _report(decode_attention.sampling_benchmark(decode_attention.standard_choices(b, v)).run, as_json)


@app.command()
def matmul(
    m: Annotated[int | None, typer.Option("--M", min=1, help="Rows. With no size or type, standard cases.")] = None,
    n: Annotated[int | None, typer.Option("--N", min=1, help="Columns.")] = None,
    k: Annotated[int | None, typer.Option("--K", min=1, help="The reduction dimension.")] = None,
    dtype: Annotated[GemmType | None, typer.Option(help="Of both operands; bf16 by default.")] = None,
    bias_relu: Annotated[bool, typer.Option("--bias-relu", help="Add a bias and apply ReLU.")] = False,
    row_major_b: Annotated[bool, typer.Option("--row-major-b", help="Keep b as [K, N], not as a weight.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the GEMM against float64, then time it beside cuBLAS."""
    is_standard = not (m or n or k or dtype or bias_relu)
    m = m or 4096
    n = n or 4096
    k = k or 4096
    dtype = dtype or GemmType.bf16
    if dtype is GemmType.e4m3 and (bias_relu or row_major_b or n % 16 or k % 16):
        raise typer.BadParameter(
            "PyTorch's FP8 GEMM needs N and K in multiples of 16, and neither --bias-relu nor --row-major-b"
        )
    harness.require_gpu()
    from lanewise.bench import matmul

    if is_standard:
        cases = matmul.standard_cases(b_is_transposed=not row_major_b)
    else:
        cases = [matmul.Case(m, n, k, dtype.value, bias_relu, b_is_transposed=not row_major_b)]
    report = _report(matmul.benchmark(cases).run, as_json)
    if is_standard and not as_json:
        typer.echo(matmul.summary(report))


@app.command()
def linear(
    m: Annotated[int | None, typer.Option("--M", min=1, help="Rows of x. With no size, standard cases.")] = None,
    n: Annotated[int | None, typer.Option("--N", min=1, help="Outputs.")] = None,
    k: Annotated[int | None, typer.Option("--K", min=1, help="Columns of x.")] = None,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Skip the fp8 layer that is compiled.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the INT8 linear layer against float64, then time it beside cuBLAS, compiled fp8 and comfy-kitchen."""
    harness.require_gpu()
    from lanewise.bench import linear

    sizes = _given(M=m, N=n, K=k)
    cases = [linear.Case(**sizes)] if sizes else linear.STANDARD_CASES
    report = _report(linear.benchmark(cases, compiles=not no_compile).run, as_json)
    if not sizes and not as_json:
        typer.echo(linear.summary(report))


@app.command()
def int4_linear(
    m: Annotated[int | None, typer.Option("--M", min=1, help="Rows of x. By default 1, and then 16.")] = None,
    n: Annotated[int | None, typer.Option("--N", min=1, help="Outputs. With no --N or --K, standard cases.")] = None,
    k: Annotated[int | None, typer.Option("--K", min=1, help="Columns of x.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the int4 linear layer against float64, then time it beside tinygemm, Humming and cuBLAS."""
    harness.require_gpu()
    from lanewise.bench import int4_linear

    _report(int4_linear.benchmark(int4_linear.cases_of(m, n, k)).run, as_json)


@app.command()
def attention(
    heads: Annotated[int | None, typer.Option(min=1, help="With no size or option, the standard cases.")] = None,
    queries: Annotated[int | None, typer.Option(min=1, max=_LONGEST_SEQUENCE, help="The sequence length.")] = None,
    keys: Annotated[int | None, typer.Option(min=1, max=_LONGEST_SEQUENCE, help="By default --queries.")] = None,
    head_size: Annotated[int | None, typer.Option(min=1, max=256, help="By default 128.")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Query i sees no key after i.")] = False,
    key_mask: Annotated[bool, typer.Option("--key-mask", help="Also time a key mask that hides nothing.")] = False,
    mma_sync: Annotated[bool, typer.Option("--mma-sync", help="Also time the mma.sync kernels of other GPUs.")] = False,
    batch: Annotated[int | None, typer.Option(min=1, help="By default 1.")] = None,
    group: Annotated[int | None, typer.Option(min=1, help="Query heads that share a head of K and V.")] = None,
    keep: Annotated[float | None, typer.Option(min=1e-6, max=1, help="The share of blocks in a block mask.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="In which the contenders take turns.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Check INT8 and exact attention against float64, then time them beside cuDNN, FlashAttention and FlexAttention."""
    harness.require_gpu()
    from lanewise.bench import attention

    sizes = _given(heads=heads, queries=queries, keys=keys or queries, head_size=head_size, batch=batch, group=group)
    case = attention.Case(**sizes, causal=causal, key_mask=key_mask, mma_sync=mma_sync, keep=keep)
    if case.heads % case.group:
        raise typer.BadParameter(f"{case.heads} heads do not make groups of {case.group}", param_hint="--group")
    if keep and (causal or mma_sync):
        raise typer.BadParameter("it goes with neither --causal nor --mma-sync", param_hint="--keep")
    cases = [case] if sizes or case != attention.Case() else attention.STANDARD_CASES
    _report(attention.benchmark(cases, rounds).run, as_json)


@app.command()
def attention_backward(
    batch: Annotated[int | None, typer.Option(min=1, help="With no size or option, the standard cases.")] = None,
    heads: Annotated[int | None, typer.Option(min=1, help="By default 16.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, max=_LONGEST_SEQUENCE, help="By default 4096.")] = None,
    head_size: Annotated[int | None, typer.Option(min=1, max=256, help="By default 128.")] = None,
    group: Annotated[int | None, typer.Option(min=1, help="Query heads that share a head of K and V.")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Query i sees no key after i.")] = False,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="Against PyTorch's choice then.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="In which the contenders take turns.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Check attention's gradients against float64, then time the backward pass beside cuDNN's and FlashAttention's."""
    sizes = _given(batch=batch, heads=heads, tokens=tokens, head_size=head_size, group=group)
    harness.require_gpu()
    from lanewise.bench import attention_backward

    case = attention_backward.Case(**sizes, causal=causal, deterministic=deterministic)
    if case.heads % case.group:
        raise typer.BadParameter(f"{case.heads} heads do not make groups of {case.group}", param_hint="--group")
    cases = [case] if sizes or causal or deterministic else attention_backward.STANDARD_CASES
    _report(attention_backward.benchmark(cases, rounds).run, as_json)


@app.command()
def model(
    names: Annotated[list[str] | None, typer.Argument(help="Such as flux or llama-3-8b; by default all.")] = None,
    blocks: Annotated[int | None, typer.Option(min=1, help="By default a few, or all of a language model's.")] = None,
    mode: Annotated[
        list[ModelMode] | None, typer.Option(help="Of accelerate; by default all. May be repeated.")
    ] = None,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Leave out torch.compile.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Check and time whole models with lanewise.accelerate, beside the same models eager and compiled."""
    harness.require_gpu()
    from lanewise.bench import model, model_zoo

    known = [*model_zoo.MODELS, *model_zoo.LANGUAGE_MODELS]
    for name in names or ():
        if name not in known:
            raise typer.BadParameter(f"there is no model {name}; choose from {', '.join(known)}")
    modes = [choice.value for choice in mode or ModelMode]
    _report(lambda: model.run(names or known, blocks, modes, not no_compile, rounds), as_json)


@app.command()
def training(
    batch: Annotated[list[int] | None, typer.Option(min=1, help="By default 1 and 4. May be repeated.")] = None,
    tokens: Annotated[int, typer.Option(min=2, help="In each sequence.")] = 2048,
    layers: Annotated[int | None, typer.Option(min=1, help="By default all 16.")] = None,
    compiles: Annotated[bool, typer.Option("--compile", help="Add both with their layers compiled.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Check and time a training step of a 1B Llama with lanewise.accelerate, beside the same model without it."""
    harness.require_gpu()
    from lanewise.bench import training

    _report(lambda: training.run(batch or [1, 4], tokens, layers, compiles, rounds), as_json)


@app.command()
def sweep(
    operators: Annotated[list[str] | None, typer.Argument(help="Names in lanewise.ops; by default all.")] = None,
    seed: Annotated[int, typer.Option(help="From which the shapes are drawn.")] = 0,
    shapes: Annotated[int, typer.Option(min=1, help="For each operator.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Check and time the operators on random shapes, and show each one's median and worst speed against its peer."""
    harness.require_gpu()
    from lanewise.bench import sweep

    for name in operators or ():
        if name not in sweep.OPERATORS:
            raise typer.BadParameter(f"there is no sweep of {name}; choose from {', '.join(sweep.OPERATORS)}")
    _report(lambda: sweep.run(operators or list(sweep.OPERATORS), seed, shapes), as_json)


@app.command()
def conversions(as_json: AsJson = False) -> None:
    """Time each form of the portable conversions, to check which one this GPU should use."""
    harness.require_gpu()
    from lanewise.bench import conversions

    _report(conversions.run, as_json)


@app.command()
def overheads(
    pytorch_only: Annotated[
        bool, typer.Option("--pytorch-only", help="Only first calls, attention, autograd and torch.compile.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Time launches, first calls, compiling and simulating beside the peers. The simulator's rows need no GPU."""
    from lanewise.bench import overheads

    _report(lambda: overheads.run(pytorch_only), as_json)
