"""Finds out what a piece of host code would launch, without launching it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from lanewise.runtime.arrays.array import Array
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.launch.arguments import Arguments
from lanewise.runtime.launch.entry_points import watching
from lanewise.runtime.launch.queue import LaunchQueue
from lanewise.runtime.launch.recording import Recording, active_recording

if TYPE_CHECKING:
    from lanewise.runtime.kernel import Launch


class Pending(NamedTuple):
    launch: Launch
    specialization: Specialization
    arguments: Arguments


class DryRun(Recording):
    """Runs `work`, whose launches are checked and traced, and then only listed."""

    def __init__(self, work: Callable[[], object]) -> None:
        if outer := active_recording.get():
            outer.queue.flush()  # as trials may follow, on what those launches write
        super().__init__({}, LaunchQueue(lambda: False))
        self.launches: list[Pending] = []
        self._made: set[object] = set()
        with watching(active_recording, self):
            work()

    def note_allocation(self, array: Array) -> None:
        self._made.add(array._storage)

    @property
    def overwritten(self) -> list[Array]:
        """The views that the launches write, of arrays that were there before."""
        arrays = [
            pending.arguments.arrays[name] for pending in self.launches for name in pending.specialization.written
        ]
        views = {(x.address, x.dtype, x.shape, x.strides): x for x in arrays if x._storage not in self._made and x.size}
        return list(views.values())
