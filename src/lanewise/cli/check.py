"""`lanewise check`: runs a script as it is, with its launches simulated, and reports what they did wrong."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from typing import Annotated, Any

import typer

from lanewise.cli.common import counted, named_target
from lanewise.cli.scripts import Script, ScriptArguments, outcomes_of
from lanewise.ir.source import Location, is_library
from lanewise.ir.targets import DEFAULT_TARGET
from lanewise.runtime.watchers.simulation import simulate
from lanewise.sim.costs import Cost
from lanewise.sim.findings import Finding
from lanewise.sim.scheduler import DEFAULT_MAX_STEPS

FORMAT_VERSION = 1
CLEAN = 0
FINDINGS = 1
INCOMPLETE = 2
_MOST_COSTS = 10  # lines of each kind in the text
_COSTS = {
    "shared": "Bank conflicts in shared memory",
    "global": "Sectors of global memory that are moved but not used",
    "branch": "Branches that split a warp",
}


class _Tally:
    """The launches, and each fault once however many of them had it."""

    def __init__(self) -> None:
        self.launches = Counter[str]()
        self.findings: dict[Any, Finding] = {}
        self.repeats = Counter[Any]()

    def add(self, kernel: str, findings: list[Finding]) -> None:
        self.launches[kernel] += 1
        fresh = {(finding.kind, kernel, frozenset(finding.lines)): finding for finding in reversed(findings)}
        for key in reversed(fresh):
            self.findings.setdefault(key, fresh[key])
            self.repeats[key] += 1


def _place(location: Location) -> dict[str, Any]:
    own, *callers = [place for place in location.stack() if not is_library(place.file)] or [location]
    return {"file": own.file, "line": own.line, "called_from": [{"file": c.file, "line": c.line} for c in callers]}


def _as_json(tally: _Tally, costs: list[Cost] | None, target: str, failure: str | None) -> str:
    findings = [
        {
            **{name: getattr(finding, name) for name in ("kind", "kernel", "message", "fix")},
            "lines": [_place(location) for location in finding._locations],
            "launches": tally.repeats[key],
        }
        for key, finding in tally.findings.items()
    ]
    rows = None if costs is None else [dataclasses.asdict(cost) for cost in costs]
    report = {"target": target, "launches": tally.launches, "findings": findings, "costs": rows, "error": failure}
    return json.dumps({"format": "lanewise-check", "version": FORMAT_VERSION} | report, indent=2)


def _describe(cost: Cost) -> str:
    if cost.kind == "branch":
        return f"{cost.wasted:,} of {counted(cost.requests, 'warp')} take both ways"
    space, verb = cost.kind.split("-")
    units = counted(cost.used, "pass", "es") if space == "shared" else counted(cost.used, "sector")
    return f"{units} for {counted(cost.requests, verb)}, where {cost.needed:,} would do"


def _print_costs(costs: list[Cost]) -> None:
    for kind, title in _COSTS.items():
        wasteful = [cost for cost in costs if cost.kind.startswith(kind) and cost.wasted]
        typer.secho(f"{title}:{'' if wasteful else ' none'}", bold=True)
        for cost in wasteful[:_MOST_COSTS]:
            typer.echo(f"  {_describe(cost)}, in {cost.kernel} at {Location(cost.file, cost.line).quote()}")
        if len(wasteful) > _MOST_COSTS:
            typer.echo(f"  and {counted(len(wasteful) - _MOST_COSTS, 'more line')}, which --json lists")
        typer.echo()


def _print(tally: _Tally, costs: list[Cost] | None, target: str, failure: str | None) -> None:
    if costs is not None:
        _print_costs(costs)
    for key, finding in tally.findings.items():
        typer.secho(finding.kind, fg="red", bold=True, nl=False)
        again = f"\n  in {tally.repeats[key]:,} launches" * (tally.repeats[key] > 1)
        typer.echo(f"{str(finding).removeprefix(finding.kind)}{again}\n")
    launches = f"{counted(tally.launches.total(), 'launch', 'es')} of {counted(len(tally.launches), 'kernel')}"
    found = counted(len(tally.findings), "finding") if tally.findings else "No findings"
    typer.echo(
        f"{found} in {launches}, simulated as {target}." + f" The check is incomplete: {failure}." * bool(failure)
    )


def check(
    script: Script,
    arguments: ScriptArguments = None,
    target: Annotated[str, typer.Option(help="The chip to simulate.")] = DEFAULT_TARGET.name,
    seed: Annotated[int, typer.Option(min=0, help="Varies the order in which blocks take their turns.")] = 0,
    max_steps: Annotated[int, typer.Option(min=1, help="The most loop trips of one thread.")] = DEFAULT_MAX_STEPS,
    costs: Annotated[bool, typer.Option("--costs", help="Also count bank conflicts, sectors and divergence.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON. The script's output goes to stderr.")] = False,
) -> None:
    """Run a script with its launches simulated, and report races, missing fences, deadlocks and other faults.

    The exit status is 1 with findings, and otherwise 2 if the script failed or launched nothing.
    """
    chip = named_target(target)
    tally = _Tally()
    with ExitStack() as stack:
        run = stack.enter_context(simulate(chip, strict=False, seed=seed, max_steps=max_steps, costs=costs))
        stack.enter_context(redirect_stdout(sys.stderr if as_json else sys.stdout))
        outcomes, failure = outcomes_of(script, arguments, run)
    for outcome in outcomes:
        tally.add(outcome.kernel, outcome.findings)
    failure = failure or (None if tally.launches else "it launched no kernel")
    report = tally, run.costs if costs else None, chip.name, failure
    typer.echo(_as_json(*report)) if as_json else _print(*report)
    raise typer.Exit(FINDINGS if tally.findings else INCOMPLETE if failure else CLEAN)
