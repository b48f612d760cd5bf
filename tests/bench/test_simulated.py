"""Each command's whole path on tiny CPU tensors, which Lanewise simulates. See `timed` in conftest.py."""

import json
import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from ops.attention.cases import configured
from typer.testing import CliRunner

import lanewise.bench
from lanewise import ops
from lanewise.bench import (
    attention,
    conversions,
    decode,
    first_calls,
    harness,
    internals,
    linear,
    matmul,
    norm,
    overheads,
    pytorch_calls,
    sweep,
)
from lanewise.cli import app
from lanewise.runtime.kernel import observing_specializations

STORED = Path(__file__).parents[2] / "docs" / "benchmarks"
pytestmark = pytest.mark.usefixtures("timed")


def fused_rms_norm_backward(grad, x, shape, inv_rms, weight, wanted):
    assert (shape, wanted) == ([x.shape[1]], [True, True])
    normalized = x * inv_rms
    scaled = grad.float() * weight
    return (scaled - normalized * (scaled * normalized).mean(1, keepdim=True)) * inv_rms, (grad * normalized).sum(0)


@pytest.fixture
def fused_backward_on_cpu():
    """PyTorch has it only for the GPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_rms_norm_backward", fused_rms_norm_backward, "CPU")
        yield


@pytest.fixture
def with_triton(timed, monkeypatch):
    """PyTorch stands in for the Triton kernels, and `torch.compile` only traces. It lists the options of each."""
    peers = SimpleNamespace(
        LONGEST_ROW=64,
        jit=lambda kernel: kernel,
        add_kernel={(4,): lambda x, y, z, block: torch.add(x, y, out=z)},
        rms_norm_kernel=None,
        rms_norm=lambda kernel, x, weight, eps: F.rms_norm(x, x.shape[1:], weight, eps),
        persistent_matmul_kernel=None,
        persistent_matmul=lambda kernel, a, b, programs: a @ b,
    )
    compiled = []
    real_compile = torch.compile

    def trace_only(function, **options):
        compiled.append(options)
        return real_compile(function, backend="eager", fullgraph=True, dynamic=False)

    monkeypatch.setattr(lanewise.bench, "peers", peers, raising=False)
    monkeypatch.setattr(harness, "is_installed", lambda package: package == "triton")
    monkeypatch.setattr(torch, "compile", trace_only)
    return compiled


def bench(command, status=0):
    done = CliRunner().invoke(app, ["bench", *command.split()], catch_exceptions=False, env={"COLUMNS": "200"})
    assert done.exit_code == status, done.output
    return done


def document_of(command):
    return json.loads(bench(f"{command} --json").stdout)


def contenders_in(document):
    return [row["contender"] for row in document["results"]]


def require_keys_of(stored_name, document):
    stored = json.loads((STORED / f"{stored_name}.json").read_text("utf-8"))
    assert list(document) == list(stored)
    assert (document["format"], document["version"]) == (stored["format"], stored["version"])
    assert list(document["settings"]) == list(stored["settings"])
    assert {tuple(row) for row in document["results"]} == {tuple(row) for row in stored["results"]}


def worst_error(document):
    return max(row["error"] for row in document["results"] if row["error"] is not None)


@pytest.mark.parametrize(
    ("name", "eps", "peers"),
    [
        ("rms-norm", 1e-6, ["F.rms_norm", "torch.compile", "triton"]),
        ("layer-norm", 1e-5, ["F.layer_norm", "torch.compile"]),
    ],
)
def test_a_norm(timed, with_triton, name, eps, peers):
    document = document_of(f"{name} --M=4 --N=64")
    require_keys_of("rms-norm", document)
    assert (document["benchmark"], document["settings"]["eps"]) == (name, eps)
    assert contenders_in(document) == ["lanewise", *peers, "copy"]
    assert 0 < worst_error(document) < 8e-3
    assert document["results"][0]["gb_per_second"] == 2 * 4 * 64 * 2 / 10 / 1000
    assert with_triton == [{"dynamic": False}]
    (call,) = timed
    (x, weight, *_), (other_x, other_weight, *_) = call.sets
    assert x is not other_x and weight is other_weight and call.timing == (3, 20, 5)


@pytest.mark.parametrize("name", ["rms-norm", "layer-norm"])
def test_a_norms_flags(timed, name):
    document = document_of(f"{name} --M=3 --N=70 --dtype=f32 --no-weight --eps=0.5 --warmup=1 --iterations=2")
    assert list(document["settings"].values()) == ["f32", False, 0.5, 1e-5, 1, 2]
    assert worst_error(document) < 1e-6
    (call,) = timed
    x, *parameters = call.sets[0]
    assert (x.shape, x.dtype, set(parameters), call.timing) == ((3, 70), torch.float32, {None}, (1, 2, 5))


def test_a_norms_error_is_that_of_its_worst_row(monkeypatch):
    layer_norm = ops.layer_norm

    def wrong_in_the_last_row(*arguments):
        y = layer_norm(*arguments)
        y[-1] *= 1.5
        return y

    monkeypatch.setattr(ops, "layer_norm", wrong_in_the_last_row)
    monkeypatch.setattr(norm, "_CHECKED_AT_ONCE", 128)
    assert "is 5.0e-01" in bench("layer-norm --M=5 --N=64", status=1).stderr


def test_rms_norm_backward(timed, fused_backward_on_cpu):
    document = document_of("rms-norm-backward --M=8 --N=64")
    assert contenders_in(document) == ["lanewise", "PyTorch", "torch.add"]
    assert list(document["results"][0]) == ["M", "N", "contender", "microseconds", "gb_per_second", "of_add", "error"]
    assert 0 < worst_error(document) < 4e-3 and timed[0].timing == (3, 20, 5)


def test_a_nan_in_the_second_gradient_is_seen(fused_backward_on_cpu, monkeypatch):
    real = ops.rms_norm_backward
    monkeypatch.setattr(ops, "rms_norm_backward", lambda *given: (real(*given)[0], torch.full((64,), math.nan)))
    assert "is nan" in bench("rms-norm-backward --M=8 --N=64", status=1).stderr


def test_rms_norm_linear(timed, with_triton, monkeypatch):
    cases = [decode.Projection(1, 32, 64), decode.Layers(1, layers=2, hidden=32, mlp=64)]
    monkeypatch.setattr(decode, "standard_cases", lambda m: cases)
    document = document_of("rms-norm-linear")
    require_keys_of("rms-norm-linear", document)
    both = ["lanewise", "lanewise, constant", "eager PyTorch"]
    assert contenders_in(document) == [*both, "torch.compile", "read only", *both, "read only"]
    assert {row["case"] for row in document["results"]} == {"1 × 32 × 64", "2 layers"}
    assert 0 < worst_error(document) < 8e-3
    assert with_triton == [{"dynamic": False, "options": {"coordinate_descent_tuning": True}}]
    assert [(len(call.sets), call.timing) for call in timed] == [(2, (2, 10, 5)), (1, (2, 10, 5))]
    assert [case.weight_bytes for case in cases] == [call.sets[0][2].nbytes for call in timed]


@pytest.mark.parametrize(
    ("flags", "peers", "b_strides"),
    [
        ("", ["torch.matmul"], (1, 64)),
        ("--dtype=f16 --row-major-b", ["torch.matmul"], (32, 1)),
        ("--bias-relu", ["torch._addmm_activation", "torch.addmm, relu_"], (1, 64)),
        ("--dtype=e4m3", ["torch._scaled_mm"], (1, 64)),
    ],
)
def test_matmul(timed, flags, peers, b_strides):
    document = document_of(f"matmul --M=16 --N=32 --K=64 {flags}")
    require_keys_of("matmul", document)
    assert contenders_in(document) == ["lanewise", *peers]
    assert 0 < worst_error(document) < 4e-3
    (call,) = timed
    first_b, second_b = (inputs[1] for inputs in call.sets)
    assert first_b.data_ptr() != second_b.data_ptr() and second_b.stride() == b_strides and call.timing == (5, 20, 10)


def test_the_standard_gemms_end_with_their_mean(monkeypatch):
    monkeypatch.setattr(matmul, "standard_cases", lambda b_is_transposed: [matmul.Case(16, 32, 64)])
    assert bench("matmul").stdout.endswith("Geometric mean of the first 1: 2.000\n")


def test_linear(timed, with_triton, monkeypatch):
    monkeypatch.setattr(linear, "STANDARD_CASES", [linear.Case(16, 32, 64)])
    rows = document_of("linear")["results"]
    assert [row["contender"] for row in rows] == ["lanewise", "lanewise, GEMM alone", "cuBLAS bf16", "compiled fp8"]
    assert rows[2]["error"] < rows[0]["error"] == rows[1]["error"] < rows[3]["error"] < 0.05
    assert (rows[0]["of_bf16"], rows[0]["of_best_8_bit"]) == (3, 4)
    assert bench("linear --no-compile").stdout.endswith("Mean against cuBLAS bf16: 3.000\n")


def test_attention(timed):
    with configured():
        done = bench("attention --heads=1 --queries=40 --head-size=64 --causal --key-mask --mma-sync --rounds=2 --json")
    document = json.loads(done.stdout)
    require_keys_of("attention", document)
    int8 = ["unchecked", "prequantised", "all fall back", "key mask"]
    ours = ["lanewise", *(f"lanewise, {x}" for x in [*int8, "exact, key mask", "mma.sync", "exact, mma.sync", "exact"])]
    assert contenders_in(document) == [*ours, "FlashAttention-2"]
    assert "lanewise: cuDNN does not run H1 L40 D64 causal" in done.stderr
    assert 0 < worst_error(document) < 0.02 and document["results"][0]["of_best_bf16"] == len(ours) + 1
    assert (len(timed[0].sets), timed[0].timing) == (2, (33, 100, 2))


def test_sweep(timed, monkeypatch):
    monkeypatch.setattr(sweep, "_between", lambda draws, lowest, highest, multiple=1: multiple * draws.randint(1, 2))
    rows = json.loads(bench("sweep --seed=3 --shapes=2 --json").stdout)["results"]
    assert [row["operator"] for row in rows[::2]] == list(sweep.OPERATORS) and {row["ratio"] for row in rows} == {2}
    assert json.loads(bench("sweep matmul --seed=3 --shapes=2 --json").stdout)["results"] == rows[8:10]
    assert "torch.add" in bench("sweep rms_norm_backward --shapes=1").stdout
    assert "there is no sweep of conv" in bench("sweep conv", status=2).stderr


def test_the_standard_cases_are_those_of_the_stored_results():
    def stored_cases(name, keys):
        rows = json.loads((STORED / f"{name}.json").read_text("utf-8"))["results"]
        return [tuple(row[key] for key in keys) for row in rows if row["contender"] == "lanewise"]

    assert stored_cases("rms-norm", norm.Case._fields) == list(norm.STANDARD_CASES)
    assert stored_cases("matmul", matmul.Case._fields) == matmul.standard_cases(b_is_transposed=True)
    assert stored_cases("attention", attention.Case._fields) == list(attention.STANDARD_CASES)
    assert stored_cases("rms-norm-linear", ["case"]) == [(str(case),) for case in decode.standard_cases(1)]


TINY = [
    ("rms-norm --M=4 --N=64", "rms_norm", "4 × 64"),
    ("layer-norm --M=4 --N=64", "layer_norm", "4 × 64"),
    ("rms-norm-linear --N=32 --K=64", "rms_norm_linear", "1 × 32 × 64"),
    ("matmul --M=16 --N=32 --K=64", "matmul", "16 × 32 × 64"),
    ("linear --M=16 --N=32 --K=64 --no-compile", "linear", "16 × 32 × 64"),
    ("attention --heads=1 --queries=8 --head-size=64", "int8_attention", "H1 L8 D64 by lanewise"),
]


@pytest.mark.parametrize(("command", "operator", "where"), TINY)
def test_a_right_result_gets_a_table_and_a_wrong_one_is_not_timed(timed, monkeypatch, command, operator, where):
    table = bench(command).stdout
    assert "on a CPU" in table and table.count(where.removesuffix(" by lanewise")) == 1 and " 10.0 " in table
    real = getattr(ops, operator)
    monkeypatch.setattr(ops, operator, lambda *args, **kwargs: 0 * real(*args, **kwargs))
    done = bench(command, status=1)
    assert done.stderr.endswith(f"lanewise: the error at {where} is 1.0e+00, over the tolerance\n")
    assert not done.stdout and len(timed) == 1


@pytest.mark.parametrize(
    ("command", "status"), [("rms-norm", 2), ("matmul", 2), ("attention", 1), ("sweep int8_attention", 2)]
)
def test_running_out_of_memory(monkeypatch, command, status):
    def randn(*shape, dtype=None):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(harness, "randn", randn)
    done = bench(command, status)
    assert "does not fit" in done.stderr and not done.stdout


def test_conversions(monkeypatch):
    target = replace(harness.target(), sm_count=2)
    monkeypatch.setattr(harness, "target", lambda: target)
    for name, value in {"_THREADS": 32, "_TRIPS": 2, "_RUNS": 1}.items():
        monkeypatch.setattr(conversions, name, value)
    rows = document_of("conversions")["results"]
    assert {tuple(row) for row in rows} == {("conversion", "form", "per_sm_per_clock", "chosen")}
    assert [row["conversion"] for row in rows if row["chosen"]] == list(conversions.CONVERSIONS)
    monkeypatch.setattr(torch, "equal", lambda *_: False)
    assert bench("conversions", status=1).stderr == "lanewise: the forms of small_to_f32 give different results\n"


def test_the_overheads_that_need_a_gpu(with_triton, monkeypatch):
    def host_microseconds(contenders, calls, rounds, synchronize=None):
        for contender in contenders.values():
            contender()
        return dict.fromkeys(contenders, 2000.0)

    monkeypatch.setattr(harness, "host_microseconds", host_microseconds)
    monkeypatch.setattr(overheads, "COLUMNS", 128)
    assert [(row["measure"], row["lanewise"], row["unit"], row["peer"]) for row in overheads._gpu_rows()] == [
        ("launch with three tensors", 2000, "µs", "triton"),
        ("eager RMSNorm, 1 × 1024", 2000, "µs", "F.rms_norm"),
        ("compile RMSNorm, N = 128", 2, "ms", "triton"),
        ("compile matmul, 128³", 2, "ms", "triton"),
    ]


def test_the_overheads_of_first_calls_and_within_pytorch(with_triton, monkeypatch):
    monkeypatch.setattr(harness, "host_microseconds", lambda contenders, *_, **__: dict.fromkeys(contenders, 2.0))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    for name in ("SHORT_ATTENTION", "LONG_ATTENTION"):
        monkeypatch.setattr(pytorch_calls, name, (1, 1, 8, 64))
    monkeypatch.setattr(pytorch_calls, "LINEAR_ROWS", 2)
    monkeypatch.setattr(pytorch_calls, "LINEAR_WIDTH", 64)
    monkeypatch.setattr(first_calls, "LINEAR_ROW_COUNTS", [2])
    here = SimpleNamespace(submit=lambda measure: SimpleNamespace(result=measure))
    sizes = {"WIDTH": 64, "ROW_COUNTS": [1, 3], "HEADS": 1, "HEAD_SIZE": 64, "EXACT_LENGTHS": [8], "INT8_LENGTHS": [8]}
    for name, value in {**sizes, "new_processes": lambda count: nullcontext([here] * count)}.items():
        monkeypatch.setattr(first_calls, name, value)
    rows = document_of("overheads --pytorch-only")["results"]
    assert len({row["measure"] for row in rows}) == 19 and all(row["lanewise"] > 0 < row["theirs"] for row in rows)
    monkeypatch.setattr(ops, "matmul", lambda a, b: 0 * a @ b)
    with pytest.raises(harness.AccuracyError, match="matmul of"):
        first_calls.new_row_counts()


def last_specialization(call):
    launches = []
    with observing_specializations(launches.append):
        call()
    return launches[-1].specialization


def test_the_compile_rows_trace_their_kernels_each_time():
    x = harness.randn(64, 64)
    for call in (
        lambda: internals.recompiled_rms_norm(x, x[0], torch.empty_like(x), 1e-6),
        lambda: internals.recompiled_matmul(x, x.T),
    ):
        assert last_specialization(call) is not last_specialization(call)


@pytest.mark.parametrize("is_int8", [False, True])
def test_the_mma_sync_rows_run_no_wgmma(is_int8):
    qkv = [harness.randn(1, 1, 8, 64) for _ in range(3)]
    assert "wgmma" in last_specialization(lambda: ops.scaled_dot_product_attention(*qkv)).source
    source = last_specialization(lambda: internals.attention_by_mma_sync(*qkv, False, is_int8)).source
    assert "mma.sync" in source and "wgmma" not in source
