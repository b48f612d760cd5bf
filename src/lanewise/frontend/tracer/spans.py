"""`lw.span`, and the code with which a timed variant of a kernel writes its spans to a log in global memory.

The lowest lane that enters a span reads the clock, and writes one record when it leaves. Beside busy tensor cores
every store and branch is slow, so that is usually all: one predicated store. Lanes of a warp may diverge and each do
so, which rules out a cursor that they share. Each has its own, into a chunk of its warp's records, and takes a ticket
for the next:

    a warp's chunks:  the header | lane 0's first | that of ticket 0 | that of ticket 1 | ...
    the header:       (tickets taken, spans dropped), a reading as the kernel begins
    another chunk:    its lane's latest reading, span, span, ...
    a span:           (cycles at its start, cycles at its end tagged with 1 + its label)
    a reading:        (nanoseconds on the clock that all SMs share, cycles tagged with the lane)

The cursor is all that a lane keeps between spans. It is the number of its next record, so a multiple of CHUNK when it
needs a new one. Once the warp has none left it is `-header - CHUNK`.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.intrinsics.functions import maximum, vector, where
from lanewise.frontend.scalars.strings import FORMAT_MARK, unsealed
from lanewise.frontend.scalars.text import without_values
from lanewise.frontend.scalars.values import Fixed, Integer
from lanewise.frontend.tensors.allocation import local
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.trace import Trace, current, tracing
from lanewise.frontend.tracer.interpreter import device
from lanewise.ir.source import CompileError
from lanewise.ir.types import i32, i64, u32, u64
from lanewise.isa.atomics import red
from lanewise.isa.nvidia.scheduling import clock64, globaltimer
from lanewise.isa.nvidia.span_log import lanes_below, own_lane, take_ticket

# The hidden parameters, whose names no Python parameter can have.
LOG = "span log"
LOG_SHAPE = "span log shape"

WORDS = 2  # of 64 bits, in a record

# The words of a header's first record.
TICKETS = 0
DROPPED = 1

LANES = 32
CHUNK = 64  # records
CYCLE_BITS = 46  # which last for hours; a tag lies above them
_PERIOD_BITS = 15  # a span that reaches into another period of so many cycles is followed by a reading
_UNTIMED = 0  # the cursor in other blocks


class Label(NamedTuple):
    name: str
    role: str


class LogShape(NamedTuple):
    blocks: range  # that are timed, by their place in the grid with x fastest
    capacity: int  # spans that each warp is sure to keep

    @property
    def chunks(self) -> int:
        """For each warp, with its header. Every lane may leave one unfinished."""
        return 1 + -(-self.capacity // (CHUNK - 1)) + LANES

    @property
    def records(self) -> int:
        return self.chunks * CHUNK


class Log(Fixed):
    """Made as the kernel begins, by every thread."""

    def __init__(self, words: Tensor, shape: LogShape) -> None:
        self._words = words
        self._shape = shape
        self._cursor = local(i32, 1)
        block = threads.block_idx
        grid = threads.grid_dim
        blocks = shape.blocks
        place = i64(block.x) + i64(grid.x) * (i64(block.y) + i64(grid.y) * i64(block.z))
        is_timed = (place >= blocks[0]) & (place <= blocks[-1]) & ((place - blocks[0]) % blocks.step == 0)
        number = i32(where(is_timed, place - blocks[0], 0) // blocks.step)
        warps = -(-current().function.threads // LANES)
        header = (number * warps + threads.thread_rank() // LANES) * shape.records
        is_first = threads.lane_idx == 0
        self._cursor[0] = where(is_timed, header + CHUNK + i32(is_first), _UNTIMED)
        self._read_clocks(header + 1, is_timed & is_first)

    def _counter(self, header: Integer, word: int) -> Tensor:
        return self._words.at(header * WORDS + word)._unguarded()

    def _write(self, record: Any, first: Any, cycles: Any, tag: Any, mask: Any) -> None:
        second = cycles & (1 << CYCLE_BITS) - 1 | u64(tag) << CYCLE_BITS
        self._words.tile((WORDS,), (record,))._unguarded().store(vector([first, second]), mask=mask)

    def _read_clocks(self, record: Any, mask: Any) -> None:
        self._write(record, globaltimer(), clock64(), own_lane(), mask)

    def begin(self) -> tuple[Any, Any]:
        """Whether this lane times the span, and the clock."""
        return (lanes_below() == 0) & (self._cursor[0] != _UNTIMED), clock64()

    @device
    def end(self, label: int, is_timer: Any, start: Any) -> None:
        stop = clock64()
        cursor = self._cursor[0]
        if is_timer & ((cursor % CHUNK == 0) | (u32(start ^ stop) >> _PERIOD_BITS != 0)):
            if (cursor > 0) & (cursor % CHUNK == 0):
                header = cursor - 1 - (cursor - 1) % self._shape.records
                chunk = i32(take_ticket(self._counter(header, TICKETS))) + 2
                cursor = where(chunk < self._shape.chunks, header + chunk * CHUNK + 1, -header - CHUNK)
            if cursor < 0:
                red(self._counter(-cursor - CHUNK, DROPPED), 1, op="add")
            else:
                self._read_clocks(cursor & -CHUNK, True)
        is_kept = is_timer & (cursor > 0)
        self._write(maximum(cursor, 0), start, stop, 1 + label, is_kept)
        self._cursor[0] = cursor + i32(is_kept)


class _Span(Fixed):
    """Its end is traced once for each way out of the block."""

    def __init__(self, trace: Trace, label: Label) -> None:
        self._trace = trace
        self._label = label
        self._is_used = False

    def __enter__(self) -> None:
        if self._is_used:
            raise CompileError("a span can be entered only once", "write `with lw.span(...)` in each place")
        self._is_used = True
        trace = self._trace
        self._number = trace.span_labels.setdefault(self._label, len(trace.span_labels))
        self._begun = trace.span_log and trace.span_log.begin()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._trace.span_log and self._begun and kind is None:
            self._trace.span_log.end(self._number, *self._begun)


class _Outside(nullcontext[None]):
    """A helper is plain Python outside a kernel, and so are its spans."""

    def __enter__(self) -> None:
        if tracing():
            raise CompileError("this span was made outside the kernel", "write `with lw.span(...)` where it is used")


def span(name: str, *, role: str = "") -> AbstractContextManager[None]:
    """`with lw.span(name):` times a part of a kernel, for each warp, when it is launched inside `lw.timeline`.

    Otherwise it adds nothing to the code. `role`, such as "producer", names the tracks of the warps that come here.
    """
    for what, text in (("name", name), ("role", role)):
        if not isinstance(text, str):
            raise CompileError(f"a span's {what} must be a string; found {text!r}")
        if tracing() and FORMAT_MARK in unsealed(text):
            raise CompileError(f"a span's {what} must be known while compiling; found {without_values(text)!r}")
    return _Span(current(), Label(name, role)) if tracing() else _Outside()
