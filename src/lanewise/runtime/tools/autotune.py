"""`@lw.autotune`: an operator whose settings are chosen by timing the candidates on its first call."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import itertools
import re
import statistics
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lanewise.frontend.tracer.annotations import NOTHING
from lanewise.ir.source import CompileError
from lanewise.runtime.arrays import streams
from lanewise.runtime.arrays.array import Array, common_device
from lanewise.runtime.backends import cuda
from lanewise.runtime.compilation.compiled import PerformanceWarning, Specialization
from lanewise.runtime.launch.arguments import named_parameters
from lanewise.runtime.launch.numbers import RunTimeNumber
from lanewise.runtime.launch.recording import active_recording
from lanewise.runtime.launch.structs import Flattened
from lanewise.runtime.operators import operator
from lanewise.runtime.tools.trials import Trials
from lanewise.runtime.tools.tuning_cache import Outcome, TuningKey
from lanewise.runtime.watchers.dry_run import DryRun
from lanewise.runtime.watchers.simulation import current_run

MOST_CANDIDATES = 4096
ROUNDS = 3
_MISFITS = (CompileError, ValueError, cuda.DriverError)
_one_at_a_time = threading.Lock()  # or two tunings would spoil each other's times

Settings = Mapping[str, object]


def _spelled(value: object) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _rounded(n: int) -> int:
    return n if n < 2 else 1 << (n - 1).bit_length()


def _leaves(given: Mapping[str, object]) -> dict[str, object]:
    call = Flattened(dict.fromkeys(given, NOTHING), list(given.values()))
    return {name: leaf.value for name, leaf in call.leaves.items()}


def _kind(value: object) -> str:
    """Calls whose arguments are of the same kinds share a choice."""
    if isinstance(value, Array):
        order = sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis]))
        return f"{value.dtype}{list(map(_rounded, value.shape))} in the order {order}"
    if isinstance(value, RunTimeNumber):
        return "any number"
    if isinstance(value, tuple) and any(
        isinstance(leaf, Array | RunTimeNumber) for leaf in _leaves({"": value}).values()
    ):
        return f"({'; '.join(map(_kind, value))})"
    return "float" if isinstance(value, float) else _spelled(_rounded(value) if isinstance(value, int) else value)


def _text(function: Callable[..., object]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def _say(text: str, passing: bool = False) -> None:
    """A passing remark is overwritten by the next, and is kept out of logs."""
    if sys.stderr and sys.stderr.isatty():
        print(f"\x1b[K{text}", end="\r" if passing else "\n", file=sys.stderr, flush=True)
    elif sys.stderr and not passing:
        print(text, file=sys.stderr, flush=True)


class _Call:
    """One call of a tuned function, and what is known of each candidate for it."""

    def __init__(self, function: Callable[..., object], candidates: list[Settings], run: Callable[..., object]) -> None:
        self.function = function
        self.name = function.__name__
        self._candidates = candidates
        self._run = run
        self.labels = tuple(", ".join(f"{k}={_spelled(v)}" for k, v in settings.items()) for settings in candidates)
        self.errors: dict[int, Exception] = {}

    @contextlib.contextmanager
    def _trying(self, i: int) -> Iterator[None]:
        try:
            yield
        except _MISFITS as error:
            self.errors[i] = error.with_traceback(None)  # whose frames would keep the candidate's arrays alive

    def dry_run(self, i: int) -> DryRun:
        return DryRun(lambda: self._run(**self._candidates[i]))

    def first_fit(self, order: Iterable[int], build: bool) -> int:
        for i in order:
            with self._trying(i):
                for pending in self.dry_run(i).launches if i not in self.errors else ():
                    if build:
                        pending.specialization.build(warn=False)
            if i not in self.errors:
                return i
        if len({str(error) for error in self.errors.values()}) == 1:  # so the fault is the call's
            raise self.errors[0]
        reasons = "".join(f"\n  {self.labels[i]}: {error}" for i, error in sorted(self.errors.items()))
        raise ValueError(f"no candidate of {self.name} fits this call:{reasons}")

    def tuning_key(self, gpu: cuda.Device, kind: str) -> TuningKey:
        launches = self.dry_run(self.first_fit(range(len(self.labels)), build=False)).launches
        texts = [_text(self.function), *(_text(pending.launch.kernel) for pending in launches)]
        source = hashlib.sha256("".join(texts).encode()).hexdigest()[:16]
        return TuningKey(gpu.name, self.function.__qualname__, source, kind, self.labels)

    def _standing(self) -> list[int]:
        return [i for i in range(len(self.labels)) if i not in self.errors]

    def _compile(self) -> None:
        """Tracing takes turns, but NVRTC runs beside it on every core."""
        pool = ThreadPoolExecutor()
        builds = {}
        try:
            for i in self._standing():
                _say(f"tuning {self.name}: tracing {i + 1} of {len(self.labels)}", passing=True)
                with self._trying(i):
                    builds[i] = [
                        pool.submit(Specialization.build, x.specialization, warn=False)
                        for x in self.dry_run(i).launches
                    ]
            for i, futures in builds.items():
                _say(f"tuning {self.name}: compiling {i + 1} of {len(self.labels)}", passing=True)
                with self._trying(i):
                    for future in futures:
                        future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def tune(self, gpu: cuda.Device, stream: int) -> list[Outcome]:
        _say(f"tuning {self.name} on {gpu.name}: {len(self.labels)} candidates")
        self._compile()
        times: list[list[float]] = [[] for _ in self.labels]
        with contextlib.ExitStack() as resources:
            trials = Trials(gpu, stream, resources)
            for turn, i in enumerate(order := self._standing() * ROUNDS):
                _say(f"tuning {self.name}: trial {turn + 1} of {len(order)}", passing=True)
                with self._trying(i):
                    times[i] += [] if i in self.errors else [trials.microseconds(self.dry_run(i))]
        outcomes = [str(self.errors[i]) if i in self.errors else statistics.median(x) for i, x in enumerate(times)]
        best = self.first_fit(_ranked(outcomes), build=False)
        for i, error in sorted(self.errors.items()):
            _say(f"  skipped {self.labels[i]}: {str(error).partition(chr(10))[0]}")
        _say(f"  chose {self.labels[best]}: {outcomes[best]:.1f} µs")
        return outcomes


def _ranked(outcomes: list[Outcome]) -> list[int]:
    """The fastest first. One that was skipped for a similar call may still fit this one."""
    return sorted(range(len(outcomes)), key=lambda i: (isinstance(outcomes[i], str), outcomes[i]))


def _choose(call: _Call, arrays: dict[str, Array], kind: str, known: dict[tuple[str, str], list[Outcome]]) -> int:
    device = common_device(arrays)
    as_listed = range(len(call.labels))
    if device is None or current_run():
        return call.first_fit(as_listed, build=False)
    gpu = cuda.device(device)
    stream, *others = streams.in_use(arrays.values()) or [0]
    if (key := (gpu.name, kind)) not in known:
        stored = call.tuning_key(gpu, kind)
        recording = active_recording.get()
        outcomes = stored.read()
        if outcomes is None and isinstance(recording, DryRun):  # whose arrays do not hold their data yet
            return call.first_fit(as_listed, build=True)
        if outcomes is None and gpu.is_capturing(stream):
            assert recording is not None
            recording.replayable = False
            problem = "cannot be tuned while a CUDA graph is captured, so it takes the first candidate that fits"
            warnings.warn(f"{call.name} {problem}; call it once beforehand", PerformanceWarning, stacklevel=7)
            return call.first_fit(as_listed, build=True)
        with _one_at_a_time if outcomes is None else contextlib.nullcontext():
            if not (outcomes := outcomes or known.get(key)):
                for other in others:
                    gpu.order(other, stream)
                stored.write(outcomes := call.tune(gpu, stream))
            known[key] = outcomes
    return call.first_fit(_ranked(known[key]), build=True)


def _combined(candidates: Iterable[Settings], values: dict[str, Iterable[object]]) -> list[Settings]:
    def few(name: str, items: object) -> list[Any]:
        if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
            raise TypeError(f"{name} must be a list of what to try; found {items!r}")
        if not 0 < len(found := list(itertools.islice(items, MOST_CANDIDATES + 1))) <= MOST_CANDIDATES:
            raise ValueError(f"{name} must give from 1 to {MOST_CANDIDATES} things to try")
        return found

    listed = few("candidates", candidates)
    if not all(isinstance(settings, Mapping) for settings in listed):
        raise TypeError("each of the candidates must be a dictionary of keyword arguments")
    crossed = few("the product of the settings", itertools.product(listed, *itertools.starmap(few, values.items())))
    return [{**settings, **dict(zip(values, rest, strict=True))} for settings, *rest in crossed]


def autotune(
    candidates: Iterable[Settings] = ({},), /, *, key: Callable[..., object] | None = None, **values: Iterable[object]
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `lw.operator`, and fills in keyword-only parameters with the settings that run fastest.

    It tries each dictionary of `candidates` with each combination of `values`. Calls share a choice if `key` gives the
    same for their arguments; by default, if types, orders of axes, and sizes rounded up to powers of two are the same.
    The result is an operator without those parameters. Its times are kept on disk, in LANEWISE_TUNING_DIR.
    """
    combined = _combined(candidates, values)
    if not (names := {name for settings in combined for name in settings}):
        raise TypeError("lw.autotune needs something to try, as in @lw.autotune(TILE=[64, 128])")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        parameters = named_parameters(function)
        known = dict[tuple[str, str], list[Outcome]]()
        if unknown := sorted(names - {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}):
            raise TypeError(f"{function.__name__} needs a keyword-only parameter {unknown[0]}, to be tuned on it")
        given_by_caller = [p for name, p in parameters.items() if name not in names]
        signature = inspect.signature(function, follow_wrapped=False).replace(parameters=given_by_caller)

        @functools.wraps(function)
        def tuned(*args: object, **kwargs: object) -> object:
            given = signature.bind(*args, **kwargs).arguments
            run = functools.partial(function, *args, **kwargs)
            kind = _spelled(key(*args, **kwargs)) if key else "; ".join(map(_kind, given.values()))
            arrays = {name: value for name, value in _leaves(given).items() if isinstance(value, Array)}
            return run(**combined[_choose(_Call(function, combined, run), arrays, kind, known)])

        tuned.__dict__["__signature__"] = signature
        for defaults in ("__defaults__", "__kwdefaults__"):
            setattr(tuned, defaults, getattr(function, defaults))
        return operator(tuned)

    return decorate
