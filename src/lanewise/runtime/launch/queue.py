"""Lets an operator's kernels compile side by side.

When host code launches a kernel that is not built yet, the build starts in another thread and the launch joins a queue,
as all later ones then do. The host code goes on to trace its other kernels. It cannot tell, as long as it has no way to
the arrays' elements, which is just what a replay needs too.
"""

from __future__ import annotations

from collections.abc import Callable

from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.launch.entry_points import watched


class LaunchQueue:
    def __init__(self, is_allowed: Callable[[], bool]) -> None:
        self._is_allowed = is_allowed
        self._waiting: list[tuple[Specialization, Callable[[], None]]] = []

    def takes(self, specialization: Specialization) -> bool:
        return bool(self._waiting) or (not specialization.is_built and self._is_allowed())

    def add(self, specialization: Specialization, launch: Callable[[], None]) -> None:
        specialization.start_building()
        self._waiting.append((specialization, launch))
        watched.set(True)  # so that no remembered launch overtakes it. The operator resets this as it ends.

    def flush(self) -> None:
        """If a build fails, none of them is launched."""
        waiting = self._waiting
        self._waiting = []
        for specialization, _ in waiting:
            specialization.build()
        for _, launch in waiting:
            launch()
