"""The host's half of `frontend/tracer/spans.py`: a log's memory, and the way from its records to times."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.tracer.annotations import NOTHING, Declared
from lanewise.frontend.tracer.spans import CHUNK, CYCLE_BITS, DROPPED, LANES, LOG, LOG_SHAPE, WORDS, LogShape
from lanewise.ir.nodes import Array as Numbers
from lanewise.ir.types import u64
from lanewise.runtime.arrays.array import Array
from lanewise.runtime.backends import cuda
from lanewise.runtime.launch.arguments import Arguments, classify
from lanewise.runtime.launch.structs import Flattened

MOST_BYTES = 1 << 30
_LEAST_TO_MEASURE = 20_000  # nanoseconds. On some chips the shared clock moves in steps of 1000.


def new_log(shape: LogShape, blocks: int, threads: int) -> Numbers:
    """Zeros for a grid of so many blocks, indexed by timed block, warp, chunk, record and word."""
    timed = range(shape.blocks.start, min(shape.blocks.stop, blocks), shape.blocks.step)
    size = len(timed), -(-threads // LANES), shape.chunks, CHUNK, WORDS
    if (nbytes := math.prod(size) * u64.itemsize) > MOST_BYTES:
        raise ValueError(
            f"the spans of {len(timed)} blocks would take {nbytes >> 20} MiB, and the limit is {MOST_BYTES >> 20}; "
            "give lw.timeline fewer blocks or a smaller capacity"
        )
    return np.zeros(size, np.uint64)


def with_log(arguments: Arguments, shape: LogShape, log: Array | None = None) -> Arguments:
    """Those of the kernel's timed specialization. Without a `log` they serve only to compile it."""
    given = log or Array(None, 0, u64, (0,), (1,), None), shape
    more = classify(Flattened({LOG: NOTHING, LOG_SHAPE: Declared(is_const=True)}, given))
    return arguments._replace(
        kinds=arguments.kinds | more.kinds,
        key=(arguments.key, more.key),
        arrays=arguments.arrays | more.arrays,
        values=arguments.values | more.values,
        sizes=arguments.sizes + more.sizes,
    )


@contextlib.contextmanager
def lent(log: Numbers, gpu: cuda.Device | None, stream: int) -> Iterator[Array]:
    """The log where a launch in the block can write to it. Afterwards `log` holds what that wrote."""
    array = Array(log, log.ctypes.data, u64, (log.size,), (1,), None)
    if gpu is None:
        yield array
        return
    with gpu.current(), gpu.beside_captures():
        address = gpu.allocate(log.nbytes)
        try:
            gpu.clear(address, log.nbytes, stream)
            gpu.synchronize(stream)  # since a launch with `pdl` need not wait for what comes before it
            yield replace(array, address=address, device=gpu.index)
            gpu.download(log, address, stream)
        finally:
            with contextlib.suppress(cuda.DriverError):  # after a trap, whose own error says more
                gpu.free(address)


class Records(NamedTuple):
    """A column for each field of the spans. `block` counts only those that are timed."""

    block: Numbers
    warp: Numbers
    lane: Numbers
    label: Numbers
    start: Numbers  # in cycles since the block began
    end: Numbers


class Readings(NamedTuple):
    """Of both clocks at once, in one block."""

    cycles: Numbers
    nanoseconds: Numbers  # coarse, but the same on all SMs


def _cycles(log: Numbers, block: Any, words: Numbers) -> Numbers:
    """Since the block's first warp began, which others may have done a little sooner."""
    half = 1 << CYCLE_BITS - 1
    cycles: Numbers = ((words - log[block, 0, 0, 1, 1]).astype(np.int64) + half) % (2 * half) - half
    return cycles


def read(log: Numbers, capacity: int, most: int) -> tuple[Records, int]:
    """Each warp's first `capacity` spans to end, up to `most` in all, and how many others there were."""
    chunks = log[:, :, 1:]
    block, warp, chunk, place = np.nonzero(chunks[..., 1:, 1])
    first, second = chunks[block, warp, chunk, 1 + place].T
    lane, tag = ((word >> CYCLE_BITS).astype(np.int64) for word in (chunks[block, warp, chunk, 0, 1], second))
    every = Records(block, warp, lane, tag - 1, _cycles(log, block, first), _cycles(log, block, second))
    order = np.lexsort((every.end, warp, block))
    owner = (block * log.shape[1] + warp)[order]
    kept = order[np.arange(len(order)) - np.searchsorted(owner, owner) < capacity][:most]
    return Records(*(column[kept] for column in every)), int(log[:, :, 0, 0, DROPPED].sum()) + len(order) - len(kept)


def readings_of(log: Numbers, block: int) -> Readings:
    records = np.concatenate([log[block, :, 0, 1], log[block, :, 1:, 0].reshape(-1, WORDS)])
    nanoseconds, cycles = records[records[:, 0] != 0].T
    return Readings(_cycles(log, block, cycles), nanoseconds.astype(np.int64))


def measured_gigahertz(blocks: Sequence[Readings]) -> float | None:
    """The SMs' clock changes with their load. It can be found only from readings that are far enough apart."""
    cycles, nanoseconds = np.array([[np.ptp(clock) for clock in readings] for readings in blocks]).T
    return float(cycles.sum() / nanoseconds.sum()) if nanoseconds.max() >= _LEAST_TO_MEASURE else None


def nominal_gigahertz(gpu: cuda.Device) -> float:
    kilohertz = cuda.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
    return float(cuda.call("cuDeviceGetAttribute", kilohertz, cuda.call("cuDeviceGet", gpu.index)) / 1e6)


def in_nanoseconds(records: Records, blocks: Sequence[Readings], gigahertz: float) -> Numbers:
    """The starts and the ends on the shared clock. Each block's cycles are shifted to fit its readings."""
    epoch = blocks[0].nanoseconds[0]  # too large for a float
    shifts = np.array([np.mean(nanoseconds - epoch - cycles / gigahertz) for cycles, nanoseconds in blocks])
    times: Numbers = np.rint(np.stack([records.start, records.end]) / gigahertz + shifts[records.block])
    return times.astype(np.int64) + int(epoch)


def in_steps(records: Records) -> Numbers:
    """The starts and the ends of a simulated launch, numbered in the order in which each block ran them."""
    times = np.stack([records.start, records.end])
    for rows in np.split(np.arange(len(records.block)), np.flatnonzero(np.diff(records.block)) + 1):
        times[:, rows] = np.unique(times[:, rows], return_inverse=True)[1].reshape(2, -1)
    return times
