"""`lanewise bench conversions`. Its kernel counts its own cycles, so it takes only the report from the harness."""

from __future__ import annotations

import torch
from rich.table import Table

import lanewise as lw
from lanewise import nv
from lanewise.bench import harness
from lanewise.bench.harness import AccuracyError, Report, Row
from lanewise.tiles.portable import FORMS

CONVERSIONS = ("small_to_f32", "round_to_bytes")
VALUES = 32  # that each thread converts in one trip of the loop
_THREADS = 1024
_TRIPS = 2000
_RUNS = 5


@lw.kernel
def convert(
    results: lw.Tensor, cycles: lw.Tensor, trips: int, factor: float, *, NAME: lw.Const, FORM: lw.Const
) -> None:
    """Each conversion comes with one multiply, as in real use. `factor` is 1, but no compiler can know that."""
    integers = lw.vector(lw.i32(lw.lane_idx + i) for i in lw.unroll(VALUES))
    floats = lw.f32(integers)
    total = lw.u32(0)
    lw.block.sync()
    start = nv.clock64()
    for _ in range(trips):
        if NAME == "small_to_f32":
            # The result is a subnormal number with the same bits as the integer.
            integers = (lw.small_to_f32(integers, form=FORM) * (factor * 2.0**-149)).view(lw.i32)
        else:
            floats *= factor
            total += sum(lw.round_to_bytes(floats, form=FORM).view(lw.u32))
    results[lw.block_idx.x, lw.thread_idx.x] = total + lw.u32(sum(integers))
    lw.block.sync()
    if lw.block.leader:
        cycles[lw.block_idx.x] = nv.clock64() - start


def _measure(name: str) -> list[Row]:
    """One block fills each SM's issue slots, and counts that SM's own cycles."""
    target = harness.target()
    rows = []
    outputs = []
    for form, targets in FORMS.items():
        results = torch.empty(target.sm_count, _THREADS, dtype=torch.int32, device=harness.DEVICE)
        cycles = torch.empty(_RUNS, target.sm_count, dtype=torch.int64, device=harness.DEVICE)
        for run_cycles in cycles:
            convert[target.sm_count, _THREADS](results, run_cycles, _TRIPS, 1.0, NAME=name, FORM=form)
        rate = _THREADS * _TRIPS * VALUES / cycles.median().item()
        rows.append({"conversion": name, "form": form, "per_sm_per_clock": rate, "chosen": target.matches(targets)})
        outputs.append(results)
    if not torch.equal(*outputs):
        raise AccuracyError(f"the forms of {name} give different results")
    return rows


def run() -> Report:
    device = harness.gpu_name()
    results = [row for name in CONVERSIONS for row in _measure(name)]
    table = Table("", "form", "elements per SM per clock", "", title=f"Conversions on {device}")
    for row in results:
        remark = "chosen" if row["chosen"] else ""
        table.add_row(row["conversion"], row["form"], f"{row['per_sm_per_clock']:.1f}", remark)
    settings = {"threads": _THREADS, "values": VALUES, "trips": _TRIPS}
    return Report("conversions", device, settings, results, table)
