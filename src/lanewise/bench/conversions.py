"""`lanewise bench conversions`."""

from __future__ import annotations

from typing import Any

from rich.console import Console
from rich.table import Table

import lanewise as lw
from lanewise import nv
from lanewise.bench import harness
from lanewise.bench.harness import fail
from lanewise.tiles.portable import FORMS

CONVERSIONS = ("small_to_f32", "round_to_bytes")
VALUES = 32  # that each thread converts in a trip
_THREADS = 1024
_TRIPS = 2000
_RUNS = 5


@lw.kernel
def convert(results: Any, cycles: Any, trips: int, factor: float, *, NAME: lw.Const, FORM: lw.Const) -> None:
    """Each conversion comes with one product, as in real use. `factor` is 1, but no compiler can know that."""
    whole = lw.vector(lw.i32(lw.lane_idx + i) for i in lw.unroll(VALUES))
    numbers = lw.f32(whole)
    total = lw.u32(0)
    lw.block.sync()
    start = nv.clock64()
    for _ in range(trips):
        if NAME == "small_to_f32":
            whole = (lw.small_to_f32(whole, form=FORM) * (factor * 2.0**-149)).view(lw.i32)  # the same bits again
        else:
            numbers *= factor
            total += sum(lw.round_to_bytes(numbers, form=FORM).view(lw.u32))
    results[lw.block_idx.x, lw.thread_idx.x] = total + lw.u32(sum(whole))
    lw.block.sync()
    if lw.block.leader:
        cycles[lw.block_idx.x] = nv.clock64() - start


def _measure(torch: Any, name: str) -> list[dict[str, Any]]:
    """One block fills each SM's issue slots, and counts that SM's own cycles."""
    target = lw.target_of(torch.empty(1, device="cuda"))
    rows = []
    found = []
    for form, targets in FORMS.items():
        results = torch.empty(target.sm_count, _THREADS, dtype=torch.int32, device="cuda")
        cycles = torch.empty(_RUNS, target.sm_count, dtype=torch.int64, device="cuda")
        for own in cycles:
            convert[target.sm_count, _THREADS](results, own, _TRIPS, 1.0, NAME=name, FORM=form)
        rate = _THREADS * _TRIPS * VALUES / cycles.median().item()
        rows.append({"conversion": name, "form": form, "per_sm_per_clock": rate, "chosen": target.matches(targets)})
        found.append(results)
    if not torch.equal(*found):
        fail(f"the forms of {name} give different results")
    return rows


def conversions(as_json: harness.AsJson = False) -> None:
    """Time each form of the portable conversions, to check which one this GPU should use."""
    torch = harness.torch_on_gpu()
    results = [row for name in CONVERSIONS for row in _measure(torch, name)]
    if as_json:
        settings = {"threads": _THREADS, "values": VALUES, "trips": _TRIPS}
        return harness.print_json("conversions", torch.cuda.get_device_name(), settings, results)
    table = Table("", "form", "elements per SM per clock", "", title=f"Conversions on {torch.cuda.get_device_name()}")
    for row in results:
        table.add_row(row["conversion"], row["form"], f"{row['per_sm_per_clock']:.1f}", "chosen" * row["chosen"])
    return Console().print(table)
