import json

import pytest
import torch
from typer.testing import CliRunner

from lanewise.bench import attention_backward
from lanewise.cli import app

TINY = "--batch=1", "--heads=2", "--group=2", "--tokens=24", "--head-size=16", "--causal", "--rounds=1"


def run(*flags):
    return CliRunner().invoke(app, ["bench", "attention-backward", *flags, "--json"])


def test_it_checks_all_three_gradients_and_leaves_determinism_off(timed):
    ours, peer = json.loads(run(*TINY, "--deterministic").stdout)["results"]
    assert (ours["contender"], peer["contender"]) == ("lanewise", "PyTorch's choice")
    assert 0.001 < ours["error"] < attention_backward.TOLERANCE and ours["of_best_peer"] == 2
    assert not torch.are_deterministic_algorithms_enabled()

    case = attention_backward.Case(1, 1, 8, 8)
    *leaves, grad = inputs = [torch.randn(1, 1, 8, 8, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    right = torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(*leaves), leaves, grad)
    error_of = attention_backward.benchmark([case], 1).reference(case, *(x.detach() for x in inputs))
    assert error_of(right) < 1e-12
    assert all(error_of([x * (1 + (i == wrong)) for i, x in enumerate(right)]) > 0.9 for wrong in range(3))


def test_heads_must_make_whole_groups(timed):
    assert run("--heads=3", "--group=2").exit_code == 2


@pytest.mark.gpu
def test_the_peers_run_in_graphs():
    rows = json.loads(run("--batch=1", "--tokens=512", "--rounds=1").stdout)["results"]
    assert {"lanewise", "FlashAttention-2"} <= {row["contender"] for row in rows}
    assert all(row["error"] < attention_backward.TOLERANCE and row["tflops"] > 1 for row in rows)
