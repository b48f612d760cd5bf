"""What the simulator reports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.ir.source import Location


@dataclass(frozen=True)
class Finding:
    """One fault that a simulation reports: its `kind`, a `message`, the `kernel`'s name, and for most a `fix`.

    Users do not make these. A kind keeps its meaning, but the wording of the two texts may change.
    """

    kind: str
    message: str
    kernel: str
    _locations: tuple[Location, ...]
    fix: str = ""

    @property
    def lines(self) -> list[tuple[str, int]]:
        """The author's own, as (file, line) pairs."""
        return [(place.user.file, place.user.line) for place in self._locations]

    def __str__(self) -> str:
        places = "".join(f"\n  at {place.describe()}" for place in dict.fromkeys(self._locations))
        return f"{self.kind} in {self.kernel}: {self.message}{places}" + f"\n  fix: {self.fix}" * bool(self.fix)


class HazardError(Exception):
    """A simulated launch had `findings`."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.findings))
