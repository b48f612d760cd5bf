"""`lw.benchmark`: times GPU work without the host's share, the help of the cache, or the drift of the clock."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lanewise.codegen.nvrtc_library import UnavailableError
from lanewise.runtime.backends import cuda

if TYPE_CHECKING:
    import torch


ROTATED_BYTES = 400_000_000  # far more than any L2 cache
MOST_SETS = 256
ROUNDS = 5
_ALIGNMENT = 256

Contenders = Mapping[str, Callable[..., object]]


def torch_on_gpu() -> Any:
    cuda.device_count()  # says what is missing
    try:
        import torch
    except ImportError:
        raise UnavailableError("benchmarks need PyTorch: pip install torch") from None
    if not torch.cuda.is_available():
        raise UnavailableError(f"benchmarks need a CUDA build of PyTorch; found {torch.__version__}")
    return torch


def sets_for(nbytes: int) -> int:
    """How many sets of inputs to rotate through, so that none is still in the cache when its turn comes again."""
    return min(max(-(-ROTATED_BYTES // max(nbytes, 1)), 2), MOST_SETS)


def interleaved(measure: Callable[[str], float], names: list[str], rounds: int) -> dict[str, float]:
    """Contenders take turns, in both orders, so that heat and clock changes fall on all alike."""
    times = [{name: measure(name) for name in names[:: (-1) ** i]} for i in range(rounds)]
    return {name: statistics.median(row[name] for row in times) for name in names}


@functools.cache
def _capture_stream(device: int) -> Any:
    """PyTorch's own is on whichever device captured first, and would catch none of another's work."""
    return torch_on_gpu().cuda.Stream(device)


def gpu_microseconds(
    contenders: Contenders, inputs: Sequence[tuple[object, ...]], warmup: int, iterations: int, rounds: int = ROUNDS
) -> dict[str, float]:
    """The median time of one call. A CUDA graph calls a contender on every set of inputs, each with its own output."""
    torch = torch_on_gpu()
    graphs = {}
    for name, function in contenders.items():
        function(*inputs[0])
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=_capture_stream(torch.cuda.current_device())):
            outputs = [function(*arguments) for arguments in inputs]
        graphs[name] = graph, outputs

    def measure(name: str) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(warmup):
            graphs[name][0].replay()
        start.record()
        for _ in range(iterations):
            graphs[name][0].replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / (iterations * len(inputs))

    return interleaved(measure, list(contenders), rounds)


def twin(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)) * bool(tensor.numel())
    skew = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    memory = tensor.new_empty(skew + span)
    if tensor.numel():
        memory[skew:] = tensor.detach().as_strided((span,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), skew).requires_grad_(tensor.requires_grad)


def benchmark(
    contenders: Mapping[str, Callable[..., object]],
    /,
    *arguments: object,
    warmup: int = 3,
    iterations: int = 20,
    rounds: int = ROUNDS,
) -> dict[str, float]:
    """The microseconds that the GPU spends on `function(*arguments)`, for each named function.

    Each is captured in a CUDA graph, over copies of the PyTorch tensors among `arguments` that take 400 MB in all. In
    each of `rounds` the graphs take turns to be replayed `warmup` times and then timed `iterations` times.
    """
    if not isinstance(contenders, Mapping) or not all(map(callable, contenders.values())):
        raise TypeError(f'contenders must map names to functions, as in {{"mine": f}}; found {contenders!r}')
    for name, value, lowest in (("warmup", warmup, 0), ("iterations", iterations, 1), ("rounds", rounds, 1)):
        if not isinstance(value, int) or value < lowest:
            raise ValueError(f"{name} must be an integer of at least {lowest}; found {value!r}")
    torch = torch_on_gpu()
    tensors = {id(x): x for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda}
    if len(devices := {x.device for x in tensors.values()}) != 1:
        raise ValueError(f"the arguments must include PyTorch tensors on one GPU; found them on {len(devices)}")
    copies = [
        {i: twin(x) for i, x in tensors.items()} for _ in range(sets_for(sum(x.nbytes for x in tensors.values())))
    ]
    inputs = [tuple(own.get(id(x), x) for x in arguments) for own in copies]
    with torch.cuda.device(devices.pop()):
        return gpu_microseconds(contenders, inputs, warmup, iterations, rounds)
