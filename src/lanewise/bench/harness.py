"""Checks, times and reports an operator beside its peers. A benchmark only declares what to compare:

    class Case(NamedTuple):  # the fields become JSON keys, and `str(case)` labels the table's rows
        N: int

    def make_inputs(case):
        return [(randn(case.N),) for _ in range(sets_for(4 * case.N))]

    report = Benchmark(
        name="gelu",
        title="GELU",
        cases=[Case(2**20), Case(2**26)],
        make_inputs=make_inputs,
        reference=lambda case, x: error_against(F.gelu(x.double())),
        contenders=lambda case, x: {"lanewise": ops.gelu, "F.gelu": F.gelu},
        tolerance=4e-3,
        work=lambda case: 4 * case.N,
    ).run()

For each case, every contender runs on the first set of inputs and is compared with a float64 reference. Ours, whose
names start with "lanewise", must be within the tolerance. Then the contenders take turns in CUDA graphs that rotate
through all the sets, so that none finds its inputs in the L2 cache.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import itertools
import json
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from rich.table import Table

import lanewise as lw
from lanewise.runtime.tools.benchmark import ROUNDS, gpu_microseconds, interleaved, torch_on_gpu
from lanewise.runtime.tools.benchmark import sets_for as sets_for
from lanewise.runtime.tools.benchmark import twin as twin

if TYPE_CHECKING:
    import torch

FORMAT = "lanewise-bench"
FORMAT_VERSION = 1
DEVICE = "cuda"  # tests set "cpu", where Lanewise simulates

Inputs = tuple["torch.Tensor | None", ...]  # the arguments of one call
Contender = Callable[..., Any]
Maker = Callable[[], Contender]  # which may raise, as the contender may, if the peer cannot run the case
ErrorMeter = Callable[[Any], float]  # gives the error of a contender's result
Row = dict[str, Any]  # one of the JSON's `results`


class AccuracyError(Exception):
    """A result is wrong, and so is not worth timing."""


class OutOfMemoryError(Exception):
    """A case is too large for this GPU."""


# Inputs and checks


def require_gpu() -> None:
    """Raises `lw.UnavailableError` if there is no GPU, or no PyTorch that can use it."""
    torch_on_gpu()


def gpu_name() -> str:
    return str(torch_on_gpu().cuda.get_device_name())


def target() -> lw.Target:
    import torch

    return lw.target_of(torch.empty(1, device=DEVICE))


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def randn(*shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Standard normal numbers on the GPU, by default in bf16."""
    import torch

    return torch.randn(shape, dtype=dtype or torch.bfloat16, device=DEVICE)


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found - exact).norm() / exact.norm().clamp_min(1e-300))


def error_against(exact: torch.Tensor) -> ErrorMeter:
    return lambda found: relative_error(found, exact)


def require_accurate(where: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:  # NaN fails too
        raise AccuracyError(f"the error at {where} is {error:.1e}, over the tolerance")


def warn(message: str) -> None:
    print(f"lanewise: {message}", file=sys.stderr)


def runnable(case: Case, makers: Mapping[str, Maker], *inputs: torch.Tensor) -> dict[str, Contender]:
    """The peers that can run this case here."""
    import torch

    found = {}
    for name, make in makers.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns of each backend that it passes over
                (peer := make())(*inputs)
            found[name] = peer
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each library has its own
            warn(f"{name} does not run {case}: {error}")
    return found


# Timing


class Timing(NamedTuple):
    """In each round, each contender's graph is replayed `warmup` times, and then timed for `iterations` replays."""

    warmup: int = 3
    iterations: int = 20
    rounds: int = ROUNDS


def host_microseconds(
    contenders: Mapping[str, Contender], calls: int, rounds: int, synchronize: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """The median time that the host spends in one call. `synchronize` runs before each turn, and is not timed."""

    def measure(name: str) -> float:
        function = contenders[name]
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) * 1e6 / calls

    for name in contenders:
        measure(name)
    return interleaved(measure, list(contenders), rounds)


# Reports


class Report(NamedTuple):
    benchmark: str
    device: str | None
    settings: Mapping[str, object]
    results: list[Row]
    table: Table

    def as_json(self) -> str:
        versions = {"lanewise": lw.__version__}
        for package in ("torch", "triton", "numpy"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        document = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "benchmark": self.benchmark,
            "device": self.device,
            "versions": versions,
            "settings": self.settings,
            "results": self.results,
        }
        return json.dumps(document, indent=2)


class Rate(NamedTuple):
    """A column of throughput. A rate of 1 is `work_per_microsecond`."""

    key: str
    heading: str
    work_per_microsecond: float


GB_PER_SECOND = Rate("gb_per_second", "GB/s", 1e3)
TFLOPS = Rate("tflops", "TFLOP/s", 1e6)
TOPS = Rate("tops", "TOP/s", 1e6)


class Ratio(NamedTuple):
    """A column of speed relative to the fastest of `against`, by default of all the peers. It is None if none ran."""

    key: str
    heading: str
    against: Sequence[str] = ()


OF_BEST_PEER = Ratio("of_best_peer", "of peer")


# Benchmarks


class Baseline(NamedTuple):
    """Simpler work that shows what the hardware allows, such as a copy. It is not checked; its best variant counts."""

    name: str
    variants: Sequence[Contender]


class Case(Protocol):
    """Usually a `NamedTuple` of sizes with a `__str__`."""

    def _asdict(self) -> dict[str, Any]: ...


CaseT = TypeVar("CaseT", bound=Case)


def _is_ours(contender: str) -> bool:
    return contender.startswith("lanewise")


@dataclass(frozen=True, kw_only=True)
class Benchmark(Generic[CaseT]):
    name: str
    title: str
    cases: Sequence[CaseT]
    make_inputs: Callable[[CaseT], Sequence[Inputs]]
    """Every set to rotate through. `sets_for` says how many it takes."""
    reference: Callable[..., ErrorMeter]
    """Of the case and the first set of inputs: `reference(case, *inputs)`."""
    contenders: Callable[..., Mapping[str, Contender]]
    """Ours and then the peers: `contenders(case, *inputs)`. Each is called as `contender(*inputs)`."""
    tolerance: float | Callable[[CaseT], float]
    work: Callable[[CaseT], float]
    """The bytes or operations of one call."""
    rate: Rate = GB_PER_SECOND
    ratios: Sequence[Ratio] = (OF_BEST_PEER,)
    baseline: Baseline | None = None
    timing: Timing | Callable[[CaseT, int], Timing] = field(default_factory=Timing)
    """A function gets the case and the number of sets of inputs."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """For the JSON."""
    case_keys: Callable[[CaseT], Row] | None = None
    """What names a case in the JSON, if not its fields."""
    case_heading: str = ""
    failure_label: str = "{case}"
    """What names a wrong result. It may use `{case}` and `{contender}`."""
    prepares_sets: bool = False
    """Whether each contender is first called on every set, so that it can keep a weight in its own format."""
    skips_large_cases: bool = False
    """Whether to warn and go on, in place of raising `OutOfMemoryError`."""

    def run(self) -> Report:
        import torch

        device = gpu_name()
        measured: list[tuple[CaseT, list[Row]]] = []
        for case in self.cases:
            try:
                measured.append((case, self._measure(case)))
            except torch.OutOfMemoryError:
                problem = f"{case} does not fit in the GPU's memory for every contender"
                if not self.skips_large_cases:
                    raise OutOfMemoryError(problem) from None
                warn(problem)
        results = [row for _, rows in measured for row in rows]
        return Report(self.name, device, self.settings, results, self._table(device, measured))

    def _measure(self, case: CaseT) -> list[Row]:
        sets = self.make_inputs(case)
        contenders = self.contenders(case, *sets[0])
        errors = self._check(case, contenders, sets[0])
        if self.prepares_sets:
            for contender, inputs in itertools.product(contenders.values(), sets):
                contender(*inputs)
        times = self._time(case, contenders, sets)
        return self._rows(case, errors, times)

    def _check(self, case: CaseT, contenders: Mapping[str, Contender], inputs: Inputs) -> dict[str, float]:
        error_of = self.reference(case, *inputs)
        errors = {name: error_of(contender(*inputs)) for name, contender in contenders.items()}
        tolerance = self.tolerance(case) if callable(self.tolerance) else self.tolerance
        for name in filter(_is_ours, errors):
            require_accurate(self.failure_label.format(case=case, contender=name), errors[name], tolerance)
        return errors

    def _time(self, case: CaseT, contenders: Mapping[str, Contender], sets: Sequence[Inputs]) -> dict[str, float]:
        timing = self.timing(case, len(sets)) if callable(self.timing) else self.timing
        if self.baseline is None:
            return gpu_microseconds(contenders, sets, *timing)
        variants = {f"{self.baseline.name} #{i}": variant for i, variant in enumerate(self.baseline.variants)}
        times = gpu_microseconds({**contenders, **variants}, sets, *timing)
        times[self.baseline.name] = min(times.pop(name) for name in variants)
        return times

    def _rows(self, case: CaseT, errors: Mapping[str, float], times: Mapping[str, float]) -> list[Row]:
        case_keys = self.case_keys(case) if self.case_keys else case._asdict()
        peers = [name for name in errors if not _is_ours(name)]
        rows = []
        for contender, microseconds in times.items():
            row = case_keys | {"contender": contender, "microseconds": microseconds}
            row[self.rate.key] = self.work(case) / microseconds / self.rate.work_per_microsecond
            for ratio in self.ratios:
                rivals = [times[name] for name in ratio.against or peers if name in times]
                row[ratio.key] = min(rivals) / microseconds if rivals else None
            row["error"] = errors.get(contender)
            rows.append(row)
        return rows

    def _table(self, device: str, measured: Sequence[tuple[CaseT, list[Row]]]) -> Table:
        columns = [
            ("µs", "microseconds", ".1f"),
            (self.rate.heading, self.rate.key, ".0f"),
            *((ratio.heading, ratio.key, ".3f") for ratio in self.ratios),
            ("error", "error", ".2e"),
        ]
        table = Table(self.case_heading, "", title=f"{self.title} on {device}")
        for heading, _, _ in columns:
            table.add_column(heading, justify="right")
        for case, rows in measured:
            for row in rows:
                label = str(case) if row is rows[0] else ""
                figures = ["" if row[key] is None else format(row[key], spec) for _, key, spec in columns]
                table.add_row(label, row["contender"], *figures)
            table.add_section()
        return table
