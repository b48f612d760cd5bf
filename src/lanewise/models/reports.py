"""What `lanewise.report` gives."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One module of a model."""

    name: str
    """As in `named_modules()`. In a pipeline it starts with the component's name."""
    kind: str
    """One of `"attention"`, `"linear"`, `"norm"`, `"block"`, `"generate"` and `"component"`."""
    detail: str
    """What runs in its place, or why it was left."""
    calls: Mapping[str, int]
    """How often each of Lanewise's paths ran."""
    declined: Mapping[str, int]
    """How many calls went to the model's own code, for each reason."""
    int8_heads: int
    """The heads that were given to INT8 attention, over all calls."""
    exact_heads: int
    """Those of them that fell back to the exact kernel."""


@dataclass(frozen=True)
class Report:
    """What was replaced, what was left and why. Printing it groups the modules that fared alike."""

    replaced: tuple[Entry, ...]
    left: tuple[Entry, ...]

    @property
    def int8_heads(self) -> int:
        """The sum over all entries."""
        return sum(entry.int8_heads for entry in self.replaced)

    @property
    def exact_heads(self) -> int:
        """The sum over all entries."""
        return sum(entry.exact_heads for entry in self.replaced)

    def __str__(self) -> str:
        lines = [*_section("Replaced", self.replaced), *_section("Left", self.left)]
        if self.int8_heads:
            lines.append(f"{self.exact_heads} of {self.int8_heads} heads fell back from INT8 to exact attention.")
        return "\n".join(lines)

    __repr__ = __str__


def _section(title: str, entries: Sequence[Entry]) -> list[str]:
    groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[entry.kind, entry.detail].append(entry)
    lines = [f"{title}:" if entries else f"{title}: nothing"]
    for (kind, detail), group in sorted(groups.items()):
        lines.append(f"  {len(group)} × {kind}: {detail}")
        lines.append(f"    {_patterns([entry.name for entry in group])}")
        lines += [f"    {count} × {path}" for path, count in _total(x.calls for x in group).items()]
        lines += [f"    {count} × own code: {why}" for why, count in _total(x.declined for x in group).items()]
    return lines


def _total(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter())


def _patterns(names: Sequence[str]) -> str:
    """Names that differ only in their indices are written once, with stars."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in names:
        alike[re.sub(r"\b\d+\b", "*", name)].append(name)
    return ", ".join(_merged(group) or "(the model)" for group in alike.values())


def _merged(names: Sequence[str]) -> str:
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
