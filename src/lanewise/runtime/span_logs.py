"""The host's half of `frontend/spans.py`: a log's memory, and the way from its records to times."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lanewise.frontend.spans import DROPPED, LANES, LOG, LOG_SHAPE, WORDS, LogShape
from lanewise.ir.nodes import Array as Numbers
from lanewise.ir.types import u64
from lanewise.runtime import driver
from lanewise.runtime.arguments import Arguments, Const, classify
from lanewise.runtime.arrays import Array

MOST_BYTES = 1 << 30
_LEAST_TO_MEASURE = 20_000  # nanoseconds. On some chips the shared clock moves in steps of 1000.


def new_log(shape: LogShape, blocks: int, threads: int) -> Numbers:
    """Zeros for a grid of so many blocks, indexed by timed block, warp, record and word."""
    timed = range(shape.blocks.start, min(shape.blocks.stop, blocks), shape.blocks.step)
    size = len(timed), -(-threads // LANES), shape.records, WORDS
    if (nbytes := size[0] * size[1] * size[2] * WORDS * u64.itemsize) > MOST_BYTES:
        raise ValueError(
            f"the spans of {len(timed)} blocks would take {nbytes >> 20} MiB, and the limit is {MOST_BYTES >> 20}; "
            "give lw.timeline fewer blocks or a smaller capacity"
        )
    return np.zeros(size, np.uint64)


def with_log(arguments: Arguments, shape: LogShape, log: Array | None = None) -> Arguments:
    """Those of the kernel's timed variant. Without a `log` they serve only to compile it."""
    more = classify({LOG: None, LOG_SHAPE: Const}, (log or Array(None, 0, u64, (0,), (1,), None), shape))
    return arguments._replace(
        kinds=arguments.kinds | more.kinds,
        key=(arguments.key, more.key),
        arrays=arguments.arrays | more.arrays,
        values=arguments.values | more.values,
        sizes=arguments.sizes + more.sizes,
    )


@contextlib.contextmanager
def lent(log: Numbers, gpu: driver.Device | None, stream: int) -> Iterator[Array]:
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
            with contextlib.suppress(driver.DriverError):  # after a trap, whose own error says more
                gpu.free(address)


class Records(NamedTuple):
    """A column for each field. `block` counts only those that are timed."""

    block: Numbers
    warp: Numbers
    lane: Numbers
    label: Numbers
    start: Numbers  # in the cycles of the block's SM
    end: Numbers
    end_nanoseconds: Numbers  # on the coarse clock that all SMs share


def read(log: Numbers, capacity: int, most: int) -> tuple[Records, int]:
    """Each warp's first `capacity` spans to end, up to `most` in all, and how many others there were."""
    block, warp, place = np.nonzero(log[:, :, :, -1])
    start, end, nanoseconds, tag = log[block, warp, place].astype(np.int64).T
    order = np.lexsort((end, warp, block))
    owner = (block * log.shape[1] + warp)[order]
    kept = order[np.arange(len(order)) - np.searchsorted(owner, owner) < capacity][:most]
    columns = block, warp, tag % LANES, tag // LANES - 1, start, end, nanoseconds
    return Records(*(column[kept] for column in columns)), int(log[:, :, 0, DROPPED].sum()) + len(order) - len(kept)


def _by_block(records: Records) -> list[Numbers]:
    return np.split(np.arange(len(records.block)), np.flatnonzero(np.diff(records.block)) + 1)


def measured_gigahertz(records: Records) -> float | None:
    """The SMs' clock changes with their load. It can be found only from spans that end far enough apart."""
    blocks = _by_block(records)
    cycles, nanoseconds = ([np.ptp(x[rows]) for rows in blocks] for x in (records.end, records.end_nanoseconds))
    return float(sum(cycles) / sum(nanoseconds)) if max(nanoseconds) >= _LEAST_TO_MEASURE else None


def nominal_gigahertz(gpu: driver.Device) -> float:
    kilohertz = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
    return float(driver.call("cuDeviceGetAttribute", kilohertz, driver.call("cuDeviceGet", gpu.index)) / 1e6)


def in_nanoseconds(records: Records, gigahertz: float) -> Numbers:
    """The starts and the ends on the shared clock. Each block's cycles are shifted to fit its readings of that."""
    times = np.stack([records.start, records.end])
    for rows in _by_block(records):
        own = np.rint((times[:, rows] - times[0, rows[0]]) / gigahertz).astype(np.int64)
        shifts = records.end_nanoseconds[rows] - own[1]
        times[:, rows] = own + shifts[0] + round(float(np.mean(shifts - shifts[0])))  # too large to add up as floats
    return times


def in_steps(records: Records) -> Numbers:
    """The starts and the ends of a simulated launch, numbered in the order in which they ran."""
    return np.unique(np.concatenate([records.start, records.end]), return_inverse=True)[1].reshape(2, -1)
