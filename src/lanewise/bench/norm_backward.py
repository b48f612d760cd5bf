"""`lanewise bench rms-norm-backward`."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from rich.console import Console

from lanewise import ops
from lanewise.bench import harness
from lanewise.bench.norm import bandwidth_table

STANDARD_SHAPES = ((32768, 4096), (8192, 8192), (2048, 32768))
EPS = 1e-6
TOLERANCE = 4e-3


def _measure(torch: Any, m: int, n: int) -> list[dict[str, Any]]:
    def normal(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    def new_inputs() -> tuple[Any, ...]:
        x = normal(m, n)
        return normal(m, n), x, (x.float().square().mean(1, keepdim=True) + EPS).rsqrt()

    nbytes = 6 * m * n
    weight = normal(n)
    inputs = [new_inputs() for _ in range(harness.sets_for(nbytes))]
    contenders: dict[str, Any] = {"lanewise": lambda grad, x, _: ops.rms_norm_backward(grad, x, weight, EPS)}
    if theirs := getattr(torch.ops.aten, "_fused_rms_norm_backward", None):  # what autograd calls for F.rms_norm
        contenders["PyTorch"] = lambda grad, x, scales: theirs(grad, x, [n], scales, weight, [True, True])

    x, gain = (t.double().requires_grad_() for t in (inputs[0][1], weight))
    exact = torch.autograd.grad(torch.nn.functional.rms_norm(x, (n,), gain, EPS), (x, gain), inputs[0][0].double())
    errors = {
        name: torch.stack([(a - b).norm() / b.norm() for a, b in zip(run(*inputs[0]), exact, strict=True)]).max().item()
        for name, run in contenders.items()
    }
    harness.require_accurate(f"{m} × {n}", errors["lanewise"], TOLERANCE)
    times = harness.gpu_microseconds(contenders | {"torch.add": lambda grad, x, _: grad + x}, inputs, 3, 20)
    return [
        {"M": m, "N": n, "contender": name, "microseconds": time, "gb_per_second": nbytes / time / 1000}
        | {"of_add": times["torch.add"] / time, "error": errors.get(name)}
        for name, time in times.items()
    ]


def rms_norm_backward(
    m: Annotated[int | None, typer.Option("--M", min=1, help="Rows. With no --M or --N, three shapes.")] = None,
    n: Annotated[int | None, typer.Option("--N", min=2, help="Columns.")] = None,
    as_json: harness.AsJson = False,
) -> None:
    """Check RMSNorm's gradients in bf16 against float64, then time them beside PyTorch's and an addition."""
    torch = harness.torch_on_gpu()
    shapes = [(m or 8192, n or 4096)] if m or n else STANDARD_SHAPES
    try:
        results = [row for shape in shapes for row in _measure(torch, *shape)]
    except torch.OutOfMemoryError:
        raise typer.BadParameter("the arrays and their float64 copies do not fit in the GPU's memory") from None
    if as_json:
        harness.print_json("rms-norm-backward", torch.cuda.get_device_name(), {}, results)
    else:
        Console().print(bandwidth_table(f"RMSNorm's gradients on {torch.cuda.get_device_name()}", results, "add"))
