"""Records launches, and runs them again with one barrier, fence or wait deleted."""

import contextlib
import copy
import linecache
import os
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np

import lanewise as lw
from lanewise.ir.source import Location
from lanewise.isa.record import BarrierAccess
from lanewise.runtime.watchers import simulation
from lanewise.sim.checker.dependent_launch import Footprint, Neighbours
from lanewise.sim.checker.phases import Phases
from lanewise.sim.memory import HostArray
from lanewise.sim.program import Program
from lanewise.sim.scheduler import DEFAULT_MAX_STEPS, Simulation


class _Flagged(Exception):
    pass


def _copied(arguments):
    return [
        x._replace(data=x.data.copy(), written=copy.copy(x.written)) if isinstance(x, HostArray) else x
        for x in arguments
    ]


@dataclass
class Launch:
    function: object
    grid: tuple
    arguments: list
    earlier: list  # what the launch before it may still be writing
    seconds: float = 0.0  # that it took, so that quick ones are tried first

    def findings(self, seed=0):
        """Up to the round that has the first."""
        program = Program(self.function)
        run = Simulation(
            self.function,
            program,
            self.grid,
            seed,
            DEFAULT_MAX_STEPS,
            neighbours=Neighbours(True, self.earlier) if self.earlier else Neighbours(),
        )

        def stop(*progress):
            if run.findings:
                raise _Flagged

        try:
            run.run(_copied(self.arguments), stop)
        except _Flagged:
            pass
        return run.findings

    def sites(self):
        """The instructions that go when one line is deleted: of the kernel, or of the tile library that it calls."""
        found = {}
        for op in self.function.body.walk():
            if op.kind == "call" and _synchronises(op.attrs["form"]):
                frames = [(place.file, place.line) for place in op.location.stack()]
                own = frames.index(op.location.user[:2])
                if op.attrs["form"].syncs[0].kind == "fence" and frames[0][0].endswith("pipelines.py"):
                    own = 0  # a new barrier cannot know which sync will follow it, so its fence is not the kernel's
                for frame in frames[: own + 1]:
                    if frame == frames[own] or f"{os.sep}tiles{os.sep}" in frame[0]:
                        found.setdefault(Location(*frame), []).append(op)
        return found

    def findings_without(self, ops):
        with deleted(ops):
            return self.findings()

    def most_in_flight(self):
        """The most phases of mbarriers for which one thread has asked for bytes, and has not learnt that they came."""
        asked, most, count = defaultdict(set), [0], Phases.count

        def counting(phases, barriers, lanes, site, tx, ends):
            expects = np.broadcast_to(tx, lanes.shape) > 0
            for barrier, lane in zip(barriers[expects], lanes[expects], strict=True):
                others = np.array(sorted(asked[lane] - {barrier}), np.int64)
                most.append(1 + len(phases._unaware(np.full(len(others), lane), others, phases._end[others])))
                asked[lane].add(barrier)
            count(phases, barriers, lanes, site, tx, ends)

        with mock.patch.object(Phases, "count", counting):
            self.findings()
        return max(most)


@contextlib.contextmanager
def deleted(ops):
    forms = {op: op.attrs["form"] for op in ops}
    for op, form in forms.items():
        results = [node.dtype.numpy for node in op.results]  # a wait passes at once
        model = lambda machine, results=results, **operands: np.ones(1, *results)  # noqa: E731
        op.attrs["form"] = replace(form, model=model, until=None, syncs=(), members=None, together=0, gathers="")
    try:
        yield
    finally:
        for op, form in forms.items():
            op.attrs["form"] = form


def _synchronises(form):
    moves_data = any(not isinstance(access, BarrierAccess) for access in form.accesses.values())
    hints = all(sync.on == "compiler" or (sync.kind, sync.on) == ("arrive", "grid") for sync in form.syncs)
    return not (moves_data or hints)


def recorded(target, call, constant=()):
    """The launches that a call makes. A dependent one follows a kernel that wrote all but its `constant` arguments."""
    launches, earlier, run, simulated = [], [], Simulation.run, simulation.run_simulated

    def launch(launch, specialization, arguments, gpu, stream):
        is_dependent = launch.pdl and specialization.function.name not in constant
        spans = [array._span for name, array in arguments.arrays.items() if is_dependent and name not in constant]
        earlier[:] = [
            Footprint(*span, True, "another", specialization.function.location, lambda: True) for span in spans
        ]
        settings._history.overlapping[stream] = earlier
        simulated(launch, specialization, arguments, gpu, stream)

    def record(self, arguments, progress):
        launches.append(Launch(self._function, self._lanes.grid, _copied(arguments), list(earlier)))
        start = time.process_time()
        run(self, arguments, progress)
        launches[-1].seconds = time.process_time() - start

    with mock.patch.object(Simulation, "run", record), mock.patch("lanewise.runtime.kernel.run_simulated", launch):
        with lw.simulate(target, seed=1) as settings:
            call()
    return launches


def spelled(site):
    """Its file and its text, which outlast its number."""
    text = linecache.getline(site.file, site.line).split("  #")[0].strip()
    return f"{Path(site.file).name}: {text}"
