"""The calls that a program has not made before: new shapes, and the first of a process.

Each measurement has a process of its own, first with an empty cache and then with what that one left. A call is timed
until it returns, from an idle GPU.
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from lanewise import ops
from lanewise.bench import harness

if TYPE_CHECKING:
    import torch

WIDTH = 3584
ROW_COUNTS = range(1, 4096, 37)
LINEAR_ROW_COUNTS = range(4100, 8192, 37)
HEADS = 16
HEAD_SIZE = 128
EXACT_LENGTHS = range(300, 1077, 7)  # as many as the row counts
INT8_LENGTHS = range(8200, 8977, 7)  # long enough for INT8 to pay
_MATMUL_TOLERANCE = 2**-7
_INT8_TOLERANCE = 0.05


class Times(NamedTuple):
    """Of each call, in seconds."""

    ours: list[float]
    theirs: list[float]

    def totals(self) -> tuple[float, float]:
        return sum(self.ours), sum(self.theirs)

    def medians(self) -> tuple[float, float]:
        return statistics.median(self.ours), statistics.median(self.theirs)

    def firsts(self) -> tuple[float, float]:
        return self.ours[0], self.theirs[0]


def _timed(
    function: Callable[[torch.Tensor], torch.Tensor], inputs: Sequence[torch.Tensor]
) -> tuple[list[float], list[torch.Tensor]]:
    """And the last rows of each result, which are little enough to keep."""
    import torch

    times = []
    samples = []
    for x in inputs:
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = function(x)
        times.append(time.perf_counter() - start)
        samples.append(result[..., -8:, :].clone())
    return times, samples


def _compared(
    name: str,
    ours: Callable[[torch.Tensor], torch.Tensor],
    theirs: Callable[[torch.Tensor], torch.Tensor],
    inputs: Sequence[torch.Tensor],
    tolerance: float,
    peer_step: int = 1,
) -> Times:
    import torch

    reserve = [torch.empty_like(inputs[-1]) for _ in range(4)]
    del reserve  # or whoever goes first would pay for the growth of PyTorch's pool
    their_times, expected = _timed(theirs, inputs[::peer_step])
    our_times, found = _timed(ours, inputs)
    for x, result, wanted in zip(inputs[::peer_step], found[::peer_step], expected, strict=True):
        error = harness.relative_error(result.double(), wanted.double())
        harness.require_accurate(f"{name} of {tuple(x.shape)}", error, tolerance)
    return Times(our_times, their_times)


def _row_inputs(counts: range) -> list[torch.Tensor]:
    rows = harness.randn(max(counts), WIDTH)
    return [rows[:count] for count in counts]


def new_row_counts() -> Times:
    weight = harness.randn(WIDTH, WIDTH).T
    inputs = _row_inputs(ROW_COUNTS)
    return _compared("matmul", lambda x: ops.matmul(x, weight), lambda x: x @ weight, inputs, _MATMUL_TOLERANCE)


def new_linear_row_counts() -> Times:
    import torch

    weight, bias = harness.randn(WIDTH, WIDTH), harness.randn(WIDTH)
    quantized = ops.quantize_weight(weight)
    return _compared(
        "linear",
        lambda x: ops.linear(x, quantized, bias),
        lambda x: torch.nn.functional.linear(x, weight, bias),
        _row_inputs(LINEAR_ROW_COUNTS),
        _INT8_TOLERANCE,
    )


def _new_lengths(attention: Callable[..., torch.Tensor], lengths: range) -> Times:
    import torch

    q, k, v = (harness.randn(1, HEADS, max(lengths), HEAD_SIZE) for _ in range(3))
    keys_and_values = {length: (k[:, :, :length], v[:, :, :length]) for length in lengths}
    return _compared(
        "attention",
        lambda x: attention(x, *keys_and_values[x.shape[2]]),
        lambda x: torch.nn.functional.scaled_dot_product_attention(x, *keys_and_values[x.shape[2]]),
        [q[:, :, :length] for length in lengths],
        _INT8_TOLERANCE,
        peer_step=55,  # as cuDNN builds a plan for each length
    )


def new_int8_lengths() -> Times:
    return _new_lengths(ops.int8_attention, INT8_LENGTHS)


def new_exact_lengths() -> Times:
    return _new_lengths(ops.scaled_dot_product_attention, EXACT_LENGTHS)


def _start_pytorch() -> None:
    harness.randn(1).item()


@contextmanager
def new_processes(count: int) -> Iterator[list[Executor]]:
    """Each has started PyTorch, which they do side by side, and has made no call of Lanewise."""
    with ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        processes: list[Executor] = [stack.enter_context(ProcessPoolExecutor(1, spawning)) for _ in range(count)]
        for started in [process.submit(_start_pytorch) for process in processes]:
            started.result()
        yield processes
