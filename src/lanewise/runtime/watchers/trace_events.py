"""Spans as Chrome's trace-event JSON, which Perfetto opens. A block is a process there, and a warp a thread."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

FORMAT_VERSION = 1


class Span(NamedTuple):
    """One pass of one warp through a `with lw.span(...)` block. The times are in the timeline's `unit`."""

    name: str
    role: str
    kernel: str
    launch: int  # counts the timeline's launches of kernels that have spans
    block: int  # its place in the grid, x fastest
    warp: int
    lane: int  # the lowest that entered the span
    start: float
    duration: float


def _naming(kind: str, place: dict[str, int], name: str, rank: int) -> Iterator[dict[str, object]]:
    yield {"ph": "M", "name": f"{kind}_name", **place, "args": {"name": name}}
    yield {"ph": "M", "name": f"{kind}_sort_index", **place, "args": {"sort_index": rank}}


def _events(spans: Sequence[Span], remark: str) -> Iterator[dict[str, object]]:
    """Slices of one track must nest, and only those of one lane are sure to."""
    blocks: dict[tuple[int, int, str], dict[tuple[int, int], list[Span]]] = defaultdict(lambda: defaultdict(list))
    for span in spans:
        blocks[span.launch, span.block, span.kernel][span.warp, span.lane].append(span)
    number = 0  # of the last process or thread; as in Linux, no two share one
    for (launch, block, kernel), tracks in sorted(blocks.items()):
        pid = number = number + 1
        yield from _naming("process", {"pid": pid}, f"{kernel}, launch {launch}, block {block}{remark}", pid)
        roles = defaultdict[int, set[str]](set)
        for (warp, _), track in tracks.items():
            roles[warp] |= {span.role for span in track if span.role}
        for (warp, lane), track in sorted(tracks.items()):
            place = {"pid": pid, "tid": (number := number + 1)}
            parts = [*sorted(roles[warp]), f"warp {warp}", *[f"lane {lane}"] * bool(lane)]
            yield from _naming("thread", place, ", ".join(parts), number)
            for span in track:
                yield {"ph": "X", "name": span.name, **place, "ts": span.start, "dur": span.duration}


def encoded(spans: Sequence[Span], remark: str, facts: dict[str, object]) -> bytes:
    """With an event on each line. `remark` follows each block's name. An outer span must come before those in it."""
    spell = json.JSONEncoder(ensure_ascii=False).encode  # Perfetto shows some escapes as they are written
    about = spell({"format": "lanewise-timeline", "version": FORMAT_VERSION, **facts})
    events = ",\n".join(map(spell, _events(spans, remark)))
    text = f'{{"displayTimeUnit": "ns", "otherData": {about}, "traceEvents": [\n{events}\n]}}\n'
    return text.encode(errors="backslashreplace")  # which for a lone surrogate is JSON's escape too
