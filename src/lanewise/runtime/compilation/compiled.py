"""One specialisation of a kernel: its IR, and everything that is made from that on demand."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable

from lanewise.codegen import cpp, nvrtc
from lanewise.codegen.blame import blame
from lanewise.codegen.waits import bounded_loops
from lanewise.ir import passes, printer
from lanewise.ir.nodes import Function
from lanewise.ir.source import Location
from lanewise.ir.targets import Target
from lanewise.isa.nvidia.grid import syncs_grid
from lanewise.runtime.compilation import cache, traces
from lanewise.runtime.compilation.notice import waiting_for
from lanewise.sim.program import Program

_spare_cores = threading.Semaphore(max((os.cpu_count() or 1) - 1, 1))


class PerformanceWarning(UserWarning):
    """A kernel compiled, but to code that is likely to be slow."""


class Specialization:
    """A traced kernel. `still_valid` tells whether all that it read from Python is as it was."""

    def __init__(self, function: Function, still_valid: Callable[[], bool]) -> None:
        self.function = function
        self.still_valid = still_valid
        self.written = {node.name for node in passes.written_parameters(function)}
        self.syncs_grid = syncs_grid(function)
        self.digest: str | None = None  # by which other processes may find it, once it is built
        self._artifact: nvrtc.Artifact | None = None
        self._has_warned = bool(bounded_loops(function))  # their traps may cost spills, which are not the author's
        self._has_started = False
        self._lock = threading.Lock()

    @functools.cached_property
    def program(self) -> Program:
        return Program(self.function)

    @functools.cached_property
    def source(self) -> str:
        return cpp.generate(self.function)

    @property
    def is_built(self) -> bool:
        return self._artifact is not None

    def start_building(self) -> None:
        """In another thread: the toolchains release the GIL. `build` waits for it, and raises its errors."""

        def work() -> None:
            with _spare_cores, contextlib.suppress(Exception):
                if threading.main_thread().is_alive():  # or the process would put off its exit for nothing
                    self._build()

        if not (self.is_built or self._has_started) and self.source:
            self._has_started = True
            threading.Thread(target=work, name=f"lanewise: {self.function.name}", daemon=False).start()

    def _build(self) -> nvrtc.Artifact:
        with self._lock:
            if self._artifact is None:
                artifact = cache.build(self.source, self.function.target)
                if self.digest:
                    stored = traces.Stored(
                        self.function, self.written, self.syncs_grid, self._problems(artifact), artifact
                    )
                    traces.store(self.digest, stored, self.source)
                self._artifact = artifact
            return self._artifact

    def build(self, warn: bool = True) -> nvrtc.Artifact:
        """Warnings are given once, to the first caller who wants them."""
        if (artifact := self._artifact) is None:
            with waiting_for(self.function.name):
                try:
                    artifact = self._build()
                except nvrtc.Refusal as refusal:
                    raise blame(self.function) or refusal from None
        if warn and not self._has_warned:
            with self._lock:
                for message, file, line in () if self._has_warned else self._problems(artifact):
                    warnings.warn_explicit(message, PerformanceWarning, file, line)
                self._has_warned = True
        return artifact

    def _problems(self, artifact: nvrtc.Artifact) -> list[traces.Problem]:
        found = []
        if artifact.spill_bytes:
            spills = f"spills {artifact.spill_bytes} bytes of registers to memory, at {artifact.registers} a thread"
            found.append(self._problem(spills))
        if reason := artifact.why_wgmma_is_serialised:
            found.append(self._serialised_wgmma(reason))
        return found

    def _serialised_wgmma(self, reason: str) -> traces.Problem:
        problem = f"has its wgmma instructions serialised by the assembler ({reason})"
        call = next((op for op in self.function.body.walk() if op.kind in ("assert", "print")), None)
        if call is None or "call" not in reason:
            return self._problem(problem)
        fix = "remove it" if call.kind == "print" else "use lw.assume, or for .tile(shape), write .tile(shape, 0)"
        return self._problem(problem, call.location.user, f"; the {call.kind} of this line is such a call: {fix}")

    def _problem(self, problem: str, location: Location | None = None, advice: str = "") -> traces.Problem:
        function = self.function
        return f"{function.name} {problem} on {function.target.name}{advice}", *(location or function.location)[:2]


class Restored(Specialization):
    """One that another process traced and built. Its function has no body, so it can only be launched on a GPU."""

    def __init__(self, stored: traces.Stored, still_valid: Callable[[], bool]) -> None:
        self.function, self.written, self.syncs_grid, self._stored_problems, self._artifact = stored
        self.still_valid = still_valid
        self._has_warned = False
        self._lock = threading.Lock()

    def _problems(self, artifact: nvrtc.Artifact) -> list[traces.Problem]:
        return self._stored_problems


class Compiled:
    """A kernel built for one target, at each stage on its way to machine code.

    `Launch.compile` makes it; the constructor is not for users. Its texts are for reading, and change between releases.
    """

    def __init__(self, specialization: Specialization) -> None:
        artifact = specialization.build()
        self._function = specialization.function
        self._log = artifact.log
        self.target: Target = specialization.function.target
        """The chip that it is for."""
        self.source: str = specialization.source
        """The generated C++."""
        self.ptx: str = artifact.ptx
        """Empty for AMD's chips."""
        self.binary: bytes = artifact.binary
        """The cubin, or AMD's code object."""
        self.registers: int = artifact.registers
        """That one thread uses."""
        self.spill_bytes: int = artifact.spill_bytes
        """Of one thread's registers, that the assembler stores to memory."""
        self.local_bytes: int = artifact.stack_bytes
        """Of one thread's stack, which holds its spills and the `lw.local` arrays that are not in registers."""
        self.shared_bytes: int = specialization.function.bytes_in("shared")
        """That one block uses."""

    @property
    def ir(self) -> str:
        """The IR as text."""
        return printer.show(self._function)

    @functools.cached_property
    def assembly(self) -> str:
        """The machine code as text. For NVIDIA's chips that needs nvdisasm."""
        return self._log if self.target.is_amd else nvrtc.disassemble(self.binary)

    def __repr__(self) -> str:
        uses = f"{self.registers} registers, {self.shared_bytes} shared bytes"
        return f"<{self._function.name} for {self.target.name}: {uses}>"
