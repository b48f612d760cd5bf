import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import lanewise as lw


@pytest.fixture
def seen():
    """An entry for each call that reached the custom op."""
    return []


@pytest.fixture
def offer(scale, seen):
    @lw.operator
    def times(x, *, factor=2.0):
        y = lw.empty(x.shape, x.dtype, like=x)
        scale[1, 32](x, y, factor)
        return y

    return lambda **options: lw.with_custom_op(times, lambda x, *, factor: seen.append(factor) or x * 0, **options)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


class Tagged(torch.Tensor):
    pass


def under(context):
    def call(function, x):
        with context(x):
            return function(x)

    return call


SEEN = {
    "a gradient": lambda function, x: function(x.clone().requires_grad_()),
    "a subclass": lambda function, x: function(x.as_subclass(Tagged)),
    "a dispatch mode": under(lambda x: Watching()),
    "autocast": under(lambda x: torch.autocast(x.device.type)),
    "vmap": lambda function, x: torch.vmap(function)(x[None]),
    "a pre-dispatch trace": lambda function, x: make_fx(lambda x: function(x), pre_dispatch=True)(x),
    "a compiler": lambda function, x: torch.compile(lambda x: function(x), fullgraph=True, backend="eager")(x),
}


@pytest.mark.parametrize("call", SEEN.values(), ids=SEEN)
def test_a_remembered_call_still_goes_to_pytorch_when_it_must(tensor, offer, seen, call):
    times, x = offer(), tensor([1, 2])
    for _ in range(2):
        assert [times(x).tolist() for _ in range(3)] == [[2, 4]] * 3
        with torch.no_grad():
            assert times(x.clone().requires_grad_()).tolist() == times(x).tolist() == [2, 4]
        assert seen == []
        call(times, x)
        assert seen.pop() == 2.0


TRACERS = {
    "jit": lambda function, x: torch.jit.trace(function, x),
    "make_fx": lambda function, x: make_fx(function)(x),
    "pre-dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
    "vmap": lambda function, x: torch.vmap(function)(x[None]),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_without_a_custom_op_a_trace_is_refused_rather_than_left_empty(tensor, scale, trace):
    double, x = lw.operator(lambda x: scale[1, 32](x, x, 2.0) or x), tensor([1, 2])
    for _ in range(3):
        with pytest.raises(TypeError, match=r"x is being traced by PyTorch|x is a .* wrapper tensor"):
            trace(lambda x: double(x), x)
        double(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("last_length", [2, 3], ids=["just before", "earlier"])
def test_a_trace_of_a_remembered_bare_launch_is_refused(tensor, scale, trace, last_length):
    def double(x):
        return scale[1, 32](x, x, 2.0) or x

    for length in (2, 2, 2, last_length, last_length):
        assert double(tensor([1] * length)).tolist() == [2] * length
    with pytest.raises(TypeError, match=r"x is being traced by PyTorch|x is a .* wrapper tensor"):
        trace(double, tensor([1, 2]))


def test_autocast_may_be_ignored(tensor, offer):
    times, x = offer(autocast=False), tensor([1])
    with torch.autocast(x.device.type):
        assert [times(x, factor=3.0).item() for _ in range(3)] == [3] * 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_remembered_call_still_refuses_a_tangent(tensor, offer):
    times, x = offer(), tensor([1])
    assert [times(x).item() for _ in range(3)] == [2] * 3
    with forward_ad.dual_level(), pytest.raises(ValueError, match="x has a forward-mode derivative"):
        times(forward_ad.make_dual(x, x))


def test_a_call_with_one_of_pytorchs_types_is_replayed(tensor):
    runs = []
    count = lw.operator(lambda x, dtype: runs.append(dtype))
    for dtype in [torch.float16] * 4 + [torch.float32] * 4:
        count(tensor([1]), dtype)
    assert runs[-2:] == [torch.float16, torch.float32]


def test_what_is_not_an_operator_is_refused():
    with pytest.raises(TypeError, match=r"takes an @lw\.operator and a function"):
        lw.with_custom_op(lambda x: x, print)


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """What the code in docs/pytorch.md defines."""
    text, script = (Path(__file__).parents[2] / "docs/pytorch.md").read_text(), tmp_path_factory.mktemp("docs") / "a.py"
    script.write_text("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    return runpy.run_path(str(script))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_manuals_recipe(manual, device):
    scaled, x = manual["scaled"], torch.randn(600, device=device)[::2].requires_grad_()
    torch.library.opcheck(manual["scaled_op"], (x, 3.0))
    assert torch.equal(scaled(x.detach(), 3.0), x * 3)
    for function in (scaled, torch.compile(scaled, fullgraph=True, dynamic=True, backend="aot_eager")):
        assert torch.equal(*torch.autograd.grad(function(x, 3.0).sum(), x), torch.full_like(x, 3))
