import io
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import lanewise as lw
import lanewise.nn
import lanewise.ops.pytorch
from lanewise import ops

BF16 = torch.bfloat16
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    return request.param


@pytest.fixture
def new(device):
    generator = torch.Generator().manual_seed(0)

    def new(*shape, dtype=BF16, grad=False):
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(grad)

    return new


def relative_error(found, wanted):
    assert found.shape == wanted.shape
    return ((found.double() - wanted).norm() / wanted.norm()).item()


def assert_same_gradients(ours, theirs, inputs, tolerance):
    """`theirs` runs in float64."""
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    found, wanted = ours(*inputs), theirs(*exact)
    grad = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(found)
    found.backward(grad)
    wanted.backward(grad.double())
    assert relative_error(found, wanted) < tolerance
    for x, twin in zip(inputs, exact, strict=True):
        assert x.grad is None if twin.grad is None else relative_error(x.grad, twin.grad) < tolerance


def norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


NORMS = {
    "plain": (lambda x, r, w: ops.rms_norm(x, w), lambda x, r, w: norm(x, w)),
    "no weight": (lambda x, r, w: ops.rms_norm(x), lambda x, r, w: norm(x)),
    "frozen": (lambda x, r, w: ops.rms_norm(x, w.detach()), lambda x, r, w: norm(x, w.detach())),
    "offset": (lambda x, r, w: ops.rms_norm(x, w, weight_offset=1.0), lambda x, r, w: norm(x, w + 1)),
    "summed": (lambda x, r, w: ops.rms_norm(x, w).sum(0), lambda x, r, w: norm(x, w).sum(0)),
    "in place": (lambda x, r, w: ops.rms_norm(y := x * 2, w, out=y), lambda x, r, w: norm(x * 2, w)),
    "both": (lambda x, r, w: torch.mul(*ops.add_rms_norm(x, r, w)), lambda x, r, w: norm(x + r, w) * (x + r)),
    "first": (lambda x, r, w: ops.add_rms_norm(x, r, w)[0], lambda x, r, w: norm(x + r, w)),
    "second": (lambda x, r, w: ops.add_rms_norm(x, r, w)[1], lambda x, r, w: x + r),
}


@pytest.mark.parametrize(("ours", "theirs"), NORMS.values(), ids=NORMS)
def test_gradients_of_the_norms(new, ours, theirs):
    inputs = [new(*shape, dtype=torch.float32, grad=True) for shape in ((2, 3, 64), (2, 3, 64), (64,))]
    assert_same_gradients(ours, theirs, inputs, 1e-6)


@pytest.mark.parametrize(
    ("left", "right", "activation"),
    [
        ((24, 32), (32, 16), None),
        ((2, 12, 32), (32, 16), "relu"),
        ((2, 1, 8, 16), (3, 16, 8), "gelu"),
        ((16,), (2, 16, 8), None),
        ((8, 16), (16,), None),
    ],
)
def test_gradients_of_the_product(new, left, right, activation):
    act = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu}[activation]
    bias = new(right[-1] if len(right) > 1 else 1, dtype=torch.float32, grad=True)
    inputs = [new(*left, dtype=torch.float16, grad=True), new(*right, dtype=torch.float16, grad=True), bias]
    ours, theirs = (
        lambda a, b, bias: ops.matmul(a, b, bias=bias, activation=activation),
        lambda a, b, bias: act(a @ b + bias),
    )
    assert_same_gradients(ours, theirs, inputs, 6e-4)


def test_a_weights_gradient_has_its_layout_and_a_second_derivative(new):
    def penalty(product):
        def run(x, weight):
            (slope,) = torch.autograd.grad(product(x, weight.T).square().sum(), weight, create_graph=True)
            assert slope.is_contiguous()
            return slope

        return run

    assert_same_gradients(
        penalty(ops.matmul), penalty(torch.matmul), [new(8, 16, grad=True), new(24, 16, grad=True)], 8e-3
    )


def outline(result):
    return [x if x is None else (x.shape, x.dtype) for x in result]


@pytest.mark.parametrize("shape", [None, (7,), (5, 7), (2, 1, 1, 7), (1, 4, 1, 7)])
@pytest.mark.parametrize(("dtype", "is_causal"), [(torch.bool, False), (BF16, False), (torch.bool, True)])
def test_the_quantised_operands_have_the_shapes_that_tracing_expects(shape, dtype, is_causal):
    from lanewise.runtime.watchers.dry_run import DryRun

    def quantise(device):
        q, k = torch.empty(2, 4, 5, 80, device=device), torch.empty(2, 2, 7, 80, device=device)
        mask = shape and torch.empty(shape, dtype=dtype, device=device)
        return ops.prequantize_int8_attention(q, k, k, attn_mask=mask, is_causal=is_causal, tolerance=None).arrays

    real = []
    with mock.patch("lanewise.ops.attention.int8.config.pays", lambda *_: 1):
        DryRun(lambda: real.extend(getattr(field, "_source", field) for field in quantise("cpu")))
        assert outline(quantise("meta")) == outline(real)


def block(x, residual, gamma, weight):
    y, total = ops.add_rms_norm(x, residual, gamma)
    return ops.rms_norm(ops.matmul(y, weight.T, activation="relu") + total, gamma, round_before_weight=True)


def decoder(x, gamma, weight, keys):
    q = ops.rms_norm_linear(x, gamma, weight, residual=x)[None, None]
    steps = ops.int8_attention_from_prequantized(ops.prequantize_int8_attention(q, keys, keys))
    return ops.rms_norm(ops.int8_attention(q, keys, keys), out=torch.empty_like(q)), steps


def compiled(function, device, **options):
    """On the host, Inductor would spend its time finding a C++ compiler."""
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, **(options if device == "cuda" else {"backend": "aot_eager"}), dynamic=True
    )


@pytest.mark.parametrize(
    ("device", "mode"), [("cpu", None), pytest.param("cuda", "reduce-overhead", marks=pytest.mark.gpu)]
)
def test_training_compiles_once_for_all_row_counts(new, device, mode):
    run, parameters = compiled(block, device, mode=mode), (new(64, grad=True), new(64, 64, grad=True))
    for i, rows in enumerate([3, 20, 20, 20, 20] if mode else [3, 20]):
        x, residual, grad = new(rows, 64, grad=True), new(rows, 64), new(rows, 64)
        wanted = block(x, residual, *parameters)
        wanted_gradients = torch.autograd.grad(wanted, (x, *parameters), grad)
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            found = run(x, residual, *parameters)
        assert torch.equal(found, wanted)
        for ours, theirs in zip(torch.autograd.grad(found, (x, *parameters), grad), wanted_gradients, strict=True):
            assert relative_error(ours, theirs.double()) < 4e-3


def test_inference_compiles_once_for_all_row_counts(new, device):
    run, gamma, weight = compiled(decoder, device, mode="reduce-overhead"), new(64, grad=True), new(64, 64, grad=True)
    for i, rows in enumerate([3, 20, 20, 20, 20] if device == "cuda" else [3, 5]):
        with torch.inference_mode(), torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            arguments = new(rows, 64), gamma, weight, new(1, 1, rows + 4, 64)
            assert all(map(torch.equal, run(*arguments), decoder(*arguments)))


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    shapes = (20, 64), (20, 64), (64,), (64, 64)
    inputs = [torch.randn(shape, dtype=BF16, device="cuda", requires_grad=True) for shape in shapes]

    def step():
        return torch.autograd.grad(block(*inputs).square().sum(), inputs)

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    inputs[0].data.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


def test_an_exported_program_keeps_the_ops():
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.rms_norm(x)

    x, saved = torch.randn(3, 8), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x,)), saved)
    program = torch.export.load(saved)
    assert torch.ops.lanewise.rms_norm.default in [node.target for node in program.graph.nodes]
    assert torch.equal(program.module()(x * 2), ops.rms_norm(x * 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_keeps_the_ops():
    x = torch.randn(3, 8, requires_grad=True)
    traced = torch.jit.trace(lambda x: ops.rms_norm(x), x)
    assert "lanewise::rms_norm" in str(traced.graph) and torch.equal(traced(x + 1), ops.rms_norm(x + 1))


def test_autocast_narrows_the_products_and_leaves_the_norms(new, device):
    x, gamma, weight = (new(*shape, dtype=torch.float32, grad=True) for shape in ((4, 64), (64,), (16, 64)))
    narrow = x.detach().bfloat16(), weight.detach().bfloat16()
    wanted = [ops.matmul(narrow[0], narrow[1].T) for _ in range(3)][-1]
    with torch.autocast(device, BF16):
        y = ops.matmul(x, weight.T)
        assert torch.equal(y, wanted) and ops.rms_norm(x, gamma).dtype == torch.float32
        with torch.no_grad():
            assert torch.equal(ops.rms_norm_linear(x, gamma, weight), ops.rms_norm_linear(narrow[0], gamma, narrow[1]))
            assert ops.int8_attention(*[x[None, None]] * 3).dtype == BF16
    with torch.autocast(device, torch.float16):
        assert ops.matmul(narrow[0], narrow[1].T).dtype == torch.float16
    y.sum().backward()
    assert weight.grad.dtype == torch.float32 and relative_error(weight.grad, x.double().sum(0).expand(16, 64)) < 8e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.rms_norm_linear(x, None, w), "weight requires a gradient, which rms_norm_linear does not"),
        (lambda x, w: ops.int8_attention(x[None, None], *[w[None, None]] * 2), "k requires a gradient, which int8_"),
        (lambda x, w: ops.prequantize_int8_attention(*[w[None, None]] * 3), "q requires a gradient"),
        (lambda x, w: torch.ops.lanewise.rms_norm_linear(x, None, w, 0.1, None, None, False), "weight requires"),
        (lambda x, w: ops.matmul(*[w.to(torch.float8_e4m3fn)] * 2), "only for f16 and bf16 operands"),
        (lambda x, w: torch.autograd.grad(ops.rms_norm(w).sum(), w, create_graph=True), "no second derivative"),
    ],
)
def test_what_has_no_gradient_says_so(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(torch.ones(16, 16, dtype=BF16), torch.ones(16, 16, dtype=BF16, requires_grad=True))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forward_derivative_is_refused_rather_than_lost():
    x = torch.ones(2, 8)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="x has a forward-mode derivative"):
        ops.rms_norm(forward_ad.make_dual(x, x))
    with pytest.raises(ValueError, match="x has a forward-mode derivative"):
        torch.func.jvp(ops.rms_norm, (x,), (x,))


def test_bad_input_is_named_when_gradients_are_wanted():
    x = torch.ones(2, 8, requires_grad=True)
    with pytest.raises(ValueError, match=r"weight must have shape \(8,\)"):
        ops.rms_norm(x, torch.ones(7))
    with pytest.raises(ValueError, match=r"out must have shape \(2, 8\)"):
        ops.rms_norm(x, out=torch.ones(3, 2, 8))
    with pytest.raises(TypeError, match=r"out must be a tensor of torch\.float32"):
        ops.rms_norm(x, out=torch.ones(2, 8, dtype=BF16))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, meta: ops.rms_norm(x, meta[0]),
        lambda x, meta: ops.add_rms_norm(x, meta),
        lambda x, meta: ops.matmul(x, x, bias=meta[0]),
        lambda x, meta: ops.rms_norm_linear(x, None, meta),
        lambda x, meta: ops.int8_attention(x[None, None], x[None, None], meta[None, None]),
    ],
)
def test_a_weight_left_on_the_meta_device_gives_no_result(new, call):
    with pytest.raises(ValueError, match=r"\w+ is on (cpu|cuda:0) but \w+ is on meta"):
        call(x := new(8, 8), x.to("meta"))


@pytest.mark.parametrize("function", [ops.rms_norm, lambda x: ops.add_rms_norm(x, x)[0], lambda x: ops.matmul(x, x)])
def test_a_lazily_negated_gradient(new, function):
    x, grad = new(8, 8, grad=True), new(8, 8)
    y = function(x)
    found, wanted = (torch.autograd.grad(y, x, g, retain_graph=True)[0] for g in (torch._neg_view(grad), -grad))
    assert torch.equal(found, wanted)


def test_operators_can_be_pickled():
    for name in ops.__all__:
        assert name[0].isupper() or getattr(ops, name).__module__ == "lanewise.ops"  # which is what a pickle names
        assert pickle.loads(pickle.dumps(getattr(ops, name))) is getattr(ops, name)


def test_nothing_is_loaded_until_it_is_needed_and_the_first_need_may_be_a_compiler():
    script = """
import sys
import numpy
from lanewise import ops
ops.rms_norm(numpy.ones(8, "f4"))
assert not {"torch", "cuda.bindings.driver"} & set(sys.modules)
import torch
ops.rms_norm(torch.ones(8))
assert "lanewise.ops.pytorch" not in sys.modules
print(torch.compile(lambda x: ops.rms_norm(x, eps=0.0) + 1, fullgraph=True, backend="eager")(torch.full((2,), 4.0)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "tensor([2., 2.])\n", done.stderr


@pytest.fixture
def data_dependent_shapes():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.compiler.reset()
        yield lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("shape", [(6, 16), (6, 2, 16)])
def test_row_counts_that_depend_on_data(data_dependent_shapes, shape):
    def expert(x, keep, gamma, weight):
        return ops.matmul(ops.layer_norm(ops.rms_norm(x[keep], gamma), gamma, gamma), weight)

    run = data_dependent_shapes(expert)
    x, gamma, weight = (torch.randn(size, dtype=BF16, requires_grad=True) for size in (shape, (16,), (16, 8)))
    for kept in (4, 1, 0):
        results = [f(x, torch.arange(6) < kept, gamma, weight) for f in (run, expert)]
        found, wanted = ((y, *torch.autograd.grad(y.sum(), (x, weight))) for y in results)
        assert all(map(torch.equal, found, wanted))


def test_query_counts_that_depend_on_data(data_dependent_shapes):
    def attend(q, keep):
        return ops.int8_attention_from_prequantized(ops.prequantize_int8_attention(q[:, :, keep], q, q, attn_mask=keep))

    run, q = data_dependent_shapes(attend), torch.randn(1, 1, 6, 64)
    for kept in (4, 1, 0):
        assert torch.equal(run(q, torch.arange(6) < kept), attend(q, torch.arange(6) < kept))


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5], device=values.device))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_a_jagged_tensor_stays_jagged(new, device, name, is_compiled):
    ours, theirs = (getattr(library, name)(16, eps=1e-6, device=device) for library in (lanewise.nn, torch.nn))
    values = new(5, 16, dtype=torch.float32, grad=True)
    x = jagged(values)
    y = (torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours)(x)
    assert y.is_nested and y.shape == x.shape
    torch.testing.assert_close(y.values(), theirs(values))
    found = torch.autograd.grad((y.values() * values.detach()).sum(), (values, ours.weight))
    wanted = torch.autograd.grad((theirs(values) * values.detach()).sum(), (values, theirs.weight))
    torch.testing.assert_close(found, wanted)


def test_jagged_tensors_elsewhere():
    x = jagged(torch.randn(5, 16, dtype=BF16))
    y, total = ops.add_rms_norm(x, x)
    assert torch.equal(total.values(), 2 * x.values()) and torch.equal(y.values(), ops.rms_norm(2 * x.values()))
    with pytest.raises(ValueError, match="residual must be jagged with the offsets of x"):
        ops.add_rms_norm(x, jagged(x.values()))
    with pytest.raises(TypeError, match="a is a nested tensor, which matmul does not take"):
        ops.matmul(x, torch.ones(16, 8, dtype=BF16))
    with pytest.raises(TypeError, match="rows of one length"):
        ops.rms_norm(x.transpose(1, 2))


@pytest.mark.parametrize("heads", [1, 2, 3])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_a_lazy_causal_mask_is_not_read_as_an_array(new, bias, heads):
    q = new(1, heads, 4, 64)
    assert torch.equal(ops.int8_attention(q, q, q, attn_mask=bias(4, 4)), ops.int8_attention(q, q, q, is_causal=True))


def test_an_old_pytorch_is_refused():
    script = "import torch; torch.__version__ = type(torch.__version__)('2.7.1'); import lanewise.nn"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: Lanewise needs PyTorch 2.8 or later; found 2.7.1" in done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, lw.f32, np.float32], ids=str)
def test_a_result_type_by_any_librarys_name_compiles(dtype):
    x = torch.ones(8, 8, dtype=BF16)
    y = compiled(lambda x: ops.matmul(x, x, out_dtype=dtype), "cpu")(x)
    assert y.dtype == torch.float32 and (y == 8).all()


def test_an_overload_skips_the_dispatcher_only_when_nothing_would_see_it(new):
    class Listing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    overload, seen = torch.ops.lanewise.rms_norm.default, []
    x = new(2, 64)
    expected = ops.rms_norm(x)
    with mock.patch.object(lanewise.ops.pytorch.OPS["rms_norm"]._custom, "_backend_fns", {}):
        assert torch.equal(overload(x, None, 1e-6, 0.0, False), expected)
    assert torch.equal(overload(x, None, 1e-6, 0.0, round_before_weight=False), expected)
    assert overload(new(2, 64, grad=True), None, 1e-6, 0.0, False).grad_fn is not None
    with Listing():
        overload(x, None, 1e-6, 0.0, False)
    assert seen[0] is overload
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        overload(x, None, 1e-6, 0.0, False)
    assert "lanewise::rms_norm" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_overload_may_be_called_from_a_frame_that_the_compiler_skips(new):
    skipped = torch.compiler.disable(lambda x: torch.ops.lanewise.rms_norm.default(x, None, 1e-6, 0.0, False), False)
    x = new(2, 64)
    assert torch.equal(torch.compile(lambda x: skipped(x + 1), backend="eager")(x), ops.rms_norm(x + 1))


def test_a_compiler_leaves_alone_a_module_that_imports_when_it_is_looked_at(monkeypatch):
    class Lazy:
        @property
        def __class__(self):
            monkeypatch.setitem(sys.modules, f"imported_by_lazy_{len(sys.modules)}", sys)
            return Lazy

    def step(x):
        return ops.scaled_dot_product_attention(x, x, ops.rms_norm(x), dropout_p=0.5)

    step(x := torch.ones(1, 1, 2, 16, dtype=torch.half))
    monkeypatch.setitem(sys.modules, "lazy", Lazy())
    assert torch.compile(step, fullgraph=True, backend="eager")(x).shape == x.shape
