"""`lanewise check`: runs a script as it is, with its launches simulated, and reports what they did wrong."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from typing import Annotated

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

_FaultKey = tuple[str, str, frozenset[tuple[str, int]]]  # a finding's kind, its kernel and its lines


class _Tally:
    """The launches, and each fault once however many of them had it."""

    def __init__(self) -> None:
        self.launches = Counter[str]()
        self.findings: dict[_FaultKey, Finding] = {}
        self.repeats = Counter[_FaultKey]()

    def add(self, kernel: str, findings: list[Finding]) -> None:
        self.launches[kernel] += 1
        first_of_each: dict[_FaultKey, Finding] = {}
        for finding in findings:
            first_of_each.setdefault((finding.kind, kernel, frozenset(finding.lines)), finding)
        for key, finding in first_of_each.items():
            self.findings.setdefault(key, finding)
            self.repeats[key] += 1


def _place(location: Location) -> dict[str, object]:
    own, *callers = [place for place in location.stack() if not is_library(place.file)] or [location]
    called_from = [{"file": caller.file, "line": caller.line} for caller in callers]
    return {"file": own.file, "line": own.line, "called_from": called_from}


def _as_json(tally: _Tally, costs: list[Cost] | None, target: str, failure: str | None) -> str:
    findings = [
        {
            **{name: getattr(finding, name) for name in ("kind", "kernel", "message", "fix")},
            "lines": [_place(location) for location in finding._locations],
            "launches": tally.repeats[key],
        }
        for key, finding in tally.findings.items()
    ]
    document = {
        "format": "lanewise-check",
        "version": FORMAT_VERSION,
        "target": target,
        "launches": tally.launches,
        "findings": findings,
        "costs": None if costs is None else [dataclasses.asdict(cost) for cost in costs],
        "error": failure,
    }
    return json.dumps(document, indent=2)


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
        again = f"\n  in {tally.repeats[key]:,} launches" if tally.repeats[key] > 1 else ""
        typer.echo(f"{str(finding).removeprefix(finding.kind)}{again}\n")
    launches = f"{counted(tally.launches.total(), 'launch', 'es')} of {counted(len(tally.launches), 'kernel')}"
    found = counted(len(tally.findings), "finding") if tally.findings else "No findings"
    caveat = f" The check is incomplete: {failure}." if failure else ""
    typer.echo(f"{found} in {launches}, simulated as {target}.{caveat}")


def check(
    script: Script,
    arguments: ScriptArguments = None,
    target: Annotated[str, typer.Option(help="The chip to simulate.")] = DEFAULT_TARGET.name,
    seed: Annotated[int, typer.Option(min=0, help="Varies the order in which blocks are scheduled.")] = 0,
    max_steps: Annotated[int, typer.Option(min=1, help="The most loop iterations of a thread.")] = DEFAULT_MAX_STEPS,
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
    if not failure and not tally.launches:
        failure = "it launched no kernel"
    counted_costs = run.costs if costs else None
    if as_json:
        typer.echo(_as_json(tally, counted_costs, chip.name, failure))
    else:
        _print(tally, counted_costs, chip.name, failure)
    if tally.findings:
        raise typer.Exit(FINDINGS)
    raise typer.Exit(INCOMPLETE if failure else CLEAN)
