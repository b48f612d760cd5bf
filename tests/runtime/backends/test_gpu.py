"""What only a real driver can show: graphs, streams, contexts and other libraries' arrays."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

import lanewise as lw
from lanewise import ops
from lanewise.runtime.arrays import torch_internals
from lanewise.runtime.backends import cuda

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 50_000_000  # long enough for a launch on the wrong stream to overtake

COLD_CAPTURE = """
import torch
import lanewise as lw

@lw.kernel
def double(x, y):
    y[lw.thread_idx.x] = 2 * x[lw.thread_idx.x]

x, y, graph = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    double[1, 4](x, y)
x.fill_(3)
graph.replay()
print(y.tolist())
"""


def full(value):
    return torch.full((4,), float(value), device="cuda")


def test_graph_replays_on_new_inputs(scale):
    x, y, graph = full(1), full(0), torch.cuda.CUDAGraph()

    def work():
        scale[1, 4](x, y, 2.0)
        return ops.rms_norm(y)

    for _ in range(3):
        work()
    with torch.cuda.graph(graph):
        normalised = work()
    x.copy_(torch.tensor([3.0, 0.0, -4.0, 0.0]))
    scale[1, 4](full(0), full(0), 9.0)  # reuses the buffer in which the captured launch was packed
    graph.replay()
    assert y.tolist() == [6, 0, -8, 0]
    assert normalised.tolist() == pytest.approx([1.2, 0, -1.6, 0], rel=1e-5)


def test_cold_kernel_can_be_captured(run_script):
    """In its own process, because a failed capture spoils PyTorch's state."""
    assert run_script(COLD_CAPTURE).strip() == "[6.0, 6.0, 6.0, 6.0]"


@pytest.mark.parametrize("named", [False, True])
def test_side_stream(scale, named):
    x, y, side = full(0), full(0), torch.cuda.Stream()
    for value in range(1, 5):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY_CYCLES)
            x.fill_(value)
        with torch.cuda.stream(torch.cuda.default_stream() if named else side):
            scale.configure(1, 4, stream=side if named else None)(x, y, 2.0)
        side.synchronize()
        assert y.tolist() == [2 * value] * 4


@pytest.mark.parametrize("foreign", [False, True], ids=["no context", "another context"])
def test_launch_from_a_thread_in_another_context(scale, foreign):
    x, y = full(1), full(0)
    torch.cuda.synchronize()

    def work():
        parameters = [None] * (int(version("cuda-bindings").split(".")[0]) >= 13)
        own = cuda.call("cuCtxCreate", *parameters, 0, cuda.call("cuDeviceGet", 0)) if foreign else 0
        try:
            for factor in (2.0, 3.0, 4.0):
                scale[1, 4](x, y, factor)
            return int(own), int(cuda.call("cuCtxGetCurrent"))
        finally:
            if foreign:
                cuda.call("cuCtxDestroy", own)

    with ThreadPoolExecutor(1) as pool:
        before, after = pool.submit(work).result()
    torch.cuda.synchronize()
    assert y.tolist() == [4] * 4 and after == before


def test_arrays_device_is_used_not_the_current_one(scale):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.ones(4, device="cuda:1")
    for _ in range(3):
        scale[1, 4](x, x, 2.0)
    assert x.tolist() == [8] * 4 and torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="x is on GPU 1 but y is on GPU 0"):
        scale[1, 4](x, full(0), 2.0)


def test_this_pytorch_has_the_quick_allocator():
    assert torch_internals._quick_allocator(full(0).device) is not None


def test_host_tensor_after_device_tensors(scale):
    for _ in range(3):
        scale[1, 4](full(1), full(0), 2.0)
    with pytest.raises(ValueError, match="x is on the host but y is on GPU 0"):
        scale[1, 4](torch.ones(4), full(0), 2.0)


@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)])
def test_exchange_protocols(scale, protocol):
    x, y = torch.arange(9.0, device="cuda")[1::2], full(0)
    scale[1, 4](*(SimpleNamespace(**{name: getattr(t, name) for name in protocol}) for t in (x, y)), 2.0)
    assert y.tolist() == [2, 6, 10, 14]


def test_cupy_on_its_own_stream(scale):
    cupy = pytest.importorskip("cupy")

    @lw.operator
    def doubled(x):
        y = lw.empty(x.shape, x.dtype, like=x)
        scale[1, 4](x, y, 2.0)
        return y

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(torch.arange(8.0).numpy())[::-2]
        y = doubled(x)
        assert isinstance(y, cupy.ndarray) and y.get().tolist() == [14, 10, 6, 2]
