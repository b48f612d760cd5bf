"""`lanewise bench attention`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import warnings
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console
from rich.table import Table

import lanewise as lw
from lanewise import ops
from lanewise.bench import harness
from lanewise.ops.attention import host


class Case(NamedTuple):
    heads: int = 32
    queries: int = 16384
    keys: int = 16384
    head_size: int = 128
    causal: bool = False
    key_mask: bool = False  # also time one that hides nothing
    mma_sync: bool = False  # also time that kernel

    def __str__(self) -> str:
        lengths = f"{self.queries} × {self.keys}" if self.keys != self.queries else self.queries
        return f"H{self.heads} L{lengths} D{self.head_size}" + " causal" * self.causal

    @property
    def operations(self) -> float:
        """Two products, over the pairs of a query and a key that it sees."""
        hidden = 0 if not self.causal else (n := min(self.queries, self.keys)) * (self.keys - (n + 1) / 2)
        return 4 * self.heads * self.head_size * (self.queries * self.keys - hidden)


STANDARD_CASES = (
    Case(queries=1024, keys=1024),
    Case(queries=2048, keys=2048),
    Case(queries=4096, keys=4096),
    Case(mma_sync=True),
    Case(queries=32768, keys=32768),
    Case(56, 53730, 53730),
    Case(head_size=64),
    Case(causal=True, key_mask=True),
    Case(keys=32768, key_mask=True),
)
TOLERANCE = 0.02
_PEERS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}
_ROUND_OPERATIONS = 6e13  # so that a round lasts long enough for the power limit to act
_CHECKED_HEADS = 4
_CHECKED_ROWS = 512


def _peer(torch: Any, backend: str, causal: bool, *inputs: Any) -> Any:
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal)


def contenders_for(torch: Any, case: Case, inputs: tuple[Any, ...]) -> dict[str, Callable[..., Any]]:
    """Ours, and the peers that can run this case here."""
    quantise = functools.partial(ops.prequantize_int8_attention, is_causal=case.causal)
    quantised = quantise(*inputs)
    everything = torch.ones(case.keys, dtype=torch.bool, device="cuda")
    found: dict[str, Callable[..., Any]] = {
        "lanewise": functools.partial(ops.int8_attention, is_causal=case.causal),
        "lanewise, prequantised": lambda *_: ops.int8_attention_from_prequantized(quantised),
    }
    if case.key_mask:
        found["lanewise, key mask"] = functools.partial(found["lanewise"], attn_mask=everything)
    if case.mma_sync:
        attend = functools.partial(host.attend, use_wgmma=False)
        found["lanewise, mma.sync"] = lambda *x: attend(*quantise(*x))
    peers: dict[str, Any] = {
        name: functools.partial(_peer, torch, backend, case.causal) for name, backend in _PEERS.items()
    }
    if not case.causal and importlib.util.find_spec("comfy_kitchen"):
        peers["comfy-kitchen"] = _comfy_kitchen
    for name, function in peers.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns of each backend that it passes over
                function(*inputs)
            found[name] = function
        except (RuntimeError, AttributeError) as error:
            typer.echo(f"lanewise: {name} does not run {case}: {error}", err=True)
    return found


def _comfy_kitchen(*inputs: Any) -> Any:
    return importlib.import_module("comfy_kitchen").int8_attention(*inputs)


def error_meter(torch: Any, case: Case, inputs: tuple[Any, ...]) -> Callable[[Any], float]:
    """Gives a result's relative error against float64, over evenly spaced heads and queries."""
    heads, rows = (
        torch.linspace(0, n - 1, min(n, most), dtype=torch.float64, device="cuda").round().long()
        for n, most in ((case.heads, _CHECKED_HEADS), (case.queries, _CHECKED_ROWS))
    )
    q, k, v = (x[0, heads].double() for x in inputs)
    logits = q[:, rows] @ k.mT / math.sqrt(case.head_size)
    if case.causal:
        logits.masked_fill_(torch.arange(case.keys, device="cuda") > rows[:, None], -math.inf)
    exact = logits.softmax(-1) @ v
    return lambda out: float((out[0, heads][:, rows] - exact).norm() / exact.norm())


def inputs_for(torch: Any, case: Case) -> tuple[Any, ...]:
    shapes = [(1, case.heads, n, case.head_size) for n in (case.queries, case.keys, case.keys)]
    return tuple(torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)


def _measure(torch: Any, case: Case, rounds: int) -> list[dict[str, Any]]:
    inputs = inputs_for(torch, case)
    contenders = contenders_for(torch, case, inputs)
    error_of = error_meter(torch, case, inputs)
    errors = {name: error_of(function(*inputs)) for name, function in contenders.items()}
    for name, error in errors.items():
        if name.startswith("lanewise"):
            harness.require_accurate(f"{case} by {name}", error, TOLERANCE)
    nbytes = sum(x.nbytes for x in inputs)
    sets = [inputs, *(inputs_for(torch, case) for _ in range(harness.sets_for(nbytes) - 1 if nbytes < 4e8 else 0))]
    iterations = min(math.ceil(_ROUND_OPERATIONS / (case.operations * len(sets))), 100)
    times = harness.gpu_microseconds(contenders, sets, iterations // 3, iterations, rounds)
    peer = min((times[name] for name in _PEERS if name in times), default=None)
    return [
        {**case._asdict(), "contender": name, "microseconds": time, "tops": case.operations / time / 1e6}
        | {"of_best_bf16": peer and peer / time, "error": errors[name]}
        for name, time in times.items()
    ]


def _table(title: str, results: list[dict[str, Any]]) -> Table:
    table = Table("", "", title=title)
    for heading in ("µs", "TOP/s", "of bf16", "error"):
        table.add_column(heading, justify="right")
    for row in results:
        case = str(Case(*(row[field] for field in Case._fields))) if row["contender"] == "lanewise" else ""
        ratio = f"{row['of_best_bf16']:.2f}" if row["of_best_bf16"] else ""
        figures = f"{row['microseconds']:.1f}", f"{row['tops']:.0f}", ratio, f"{row['error']:.4f}"
        table.add_row(case, row["contender"], *figures)
    return table


def attention(
    heads: Annotated[int | None, typer.Option(min=1, help="With no size or option, the standard cases.")] = None,
    queries: Annotated[int | None, typer.Option(min=1, max=host.LONGEST, help="Their number.")] = None,
    keys: Annotated[int | None, typer.Option(min=1, max=host.LONGEST, help="By default as many as queries.")] = None,
    head_size: Annotated[int | None, typer.Option(min=1, max=256, help="By default 128.")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Query i sees no key after i.")] = False,
    key_mask: Annotated[bool, typer.Option("--key-mask", help="Also time a key mask that hides nothing.")] = False,
    mma_sync: Annotated[bool, typer.Option("--mma-sync", help="Also time the kernel of other chips.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="In which the contenders take turns.")] = 5,
    as_json: harness.AsJson = False,
) -> None:
    """Check INT8 attention against float64, then time it, quantisation included, beside PyTorch's bf16 attention."""
    cases: Any = STANDARD_CASES
    if any((heads, queries, keys, head_size, causal, key_mask, mma_sync)):
        queries = queries or Case().queries
        cases = [Case(heads or 32, queries, keys or queries, head_size or 128, causal, key_mask, mma_sync)]
    torch = harness.torch_on_gpu()
    results = []
    if not (target := lw.target_of(torch.empty(1, device="cuda"))).matches("sm_80+"):
        raise lw.UnavailableError(f"INT8 attention needs sm_80 or later; this GPU is {target.name}")
    for case in cases:
        try:
            results += _measure(torch, case, rounds)
        except torch.OutOfMemoryError:
            typer.echo(f"lanewise: {case} does not fit in the GPU's memory for every contender", err=True)
    if not results:
        raise typer.Exit(1)
    if as_json:
        harness.print_json("attention", torch.cuda.get_device_name(), {"dtype": "bf16", "rounds": rounds}, results)
    else:
        Console().print(_table(f"Attention on bf16 inputs on {torch.cuda.get_device_name()}", results))
