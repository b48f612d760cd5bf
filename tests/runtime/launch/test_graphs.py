"""A long replay whose addresses keep coming back is launched as one CUDA graph."""

import gc
import sys

import pytest
import torch

import lanewise as lw
from lanewise import ops
from lanewise.runtime.launch import graphs

STEP = 1.0
CALLS = graphs._CALLS_BEFORE + 4


@pytest.fixture
def count_up(fake_or_gpu):
    """Adds `times` steps in place, with a launch for each."""

    @lw.kernel
    def add(x, amount):
        x[lw.thread_idx.x] += amount * STEP

    @lw.operator
    def count_up(x, times=graphs.FEWEST_LAUNCHES, amount: lw.f32 | None = None):
        for _ in range(times):
            add[1, x.size](x, 1.0 if amount is None else amount)

    return count_up


@pytest.fixture
def fake_or_gpu(request, tensor, monkeypatch):
    """The fake's thread is then on its GPU, as PyTorch would have put it."""
    monkeypatch.setattr(graphs, "_graphs", {})
    monkeypatch.delenv("LANEWISE_WAIT_LIMIT", raising=False)  # with which there are none
    if not tensor([0]).is_cuda:
        request.getfixturevalue("fake").contexts.stack.append(100)


def test_each_set_of_addresses_has_its_own_graph(tensor, count_up):
    x, y = tensor([0, 1]), tensor([5, 6])
    for _ in range(CALLS):
        count_up(x, 6)
        count_up(y, 6)
    count_up(z := tensor([0, 0]), 6)
    assert (x.tolist(), y.tolist(), z.tolist()) == ([72, 73], [77, 78], [6, 6])
    assert len(graphs._graphs) == 2 and x._version >= CALLS


def test_a_graph_sees_a_changed_global(tensor, count_up, monkeypatch):
    x = tensor([0])
    for step in (1.0, 100.0):
        monkeypatch.setattr(sys.modules[__name__], "STEP", step)
        for _ in range(CALLS):
            count_up(x, 6)
    assert x.item() == 72 + 7200


def test_short_replays_and_run_time_numbers_have_none(tensor, count_up):
    x, y = tensor([0]), tensor([0])
    for i in range(CALLS):
        count_up(x, 2)
        count_up(y, 6, float(i))
    assert (x.item(), y.item()) == (2 * CALLS, 6 * sum(range(CALLS))) and not graphs._graphs


@pytest.mark.parametrize("tensor", ["fake"], indirect=True)
def test_it_follows_the_stream_and_leaves_captures_and_other_contexts_alone(tensor, fake, count_up):
    x = tensor([0])
    for _ in range(CALLS):
        count_up(x, 6)
    fake.log.clear()
    fake.torch_stream = 7
    count_up(x, 6)
    fake.is_capturing = True
    count_up(x, 6)
    fake.is_capturing = False
    fake.contexts.stack.append(101)
    count_up(x, 6)
    assert fake.log == [("graph", 7), *[("launch", 7)] * 12] and x.item() == 6 * (CALLS + 3)


@pytest.mark.parametrize("tensor", ["fake"], indirect=True)
def test_graphs_are_bounded_and_optional(tensor, fake, count_up, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 2)
    arrays = [tensor([0]) for _ in range(4)]
    for x in arrays:
        if x is arrays[-1]:
            monkeypatch.setattr(fake, "cuGraphInstantiate", lambda *_: (fake.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
        for _ in range(CALLS):
            count_up(x, 6)
    gc.collect()
    assert [x.item() for x in arrays] == [72] * 4 and len(fake.graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("tensor", ["gpu"], indirect=True)
def test_a_call_with_a_graph_can_be_captured(tensor, count_up):
    x = tensor([0])
    for _ in range(CALLS):
        count_up(x, 6)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        count_up(x, 6)
    captured.replay()
    captured.replay()
    assert x.item() == 6 * (CALLS + 2)


@pytest.mark.gpu
@pytest.mark.parametrize("tensor", ["gpu"], indirect=True)
def test_checked_attention_as_a_graph_follows_its_inputs(fake_or_gpu):
    q, k, v = (torch.randn(1, 16, 8200, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    first = ops.int8_attention(q, k, v)
    v.neg_()
    for _ in range(CALLS):
        ops.int8_attention(q, k, v)
    assert graphs._graphs and torch.equal(ops.int8_attention(q, k, v.neg_()), first)
