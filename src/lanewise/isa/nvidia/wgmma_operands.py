"""Where a wgmma finds its matrices: in shared memory through a descriptor, and in the registers of 128 threads.

The lane maps are written from the hardware's formulas, and not with layouts, so that each can check the other.
"""

from __future__ import annotations

import functools

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import u8
from lanewise.isa.boxes import RUN
from lanewise.isa.machine import Machine
from lanewise.isa.nvidia.matrices import K_BYTES, run_offsets, start_addresses

THREADS = 128
M = 64
_SPANS = (None, 128, 64, 32)


def uniform(machine: Machine, name: str, values: Array) -> Array:
    """The value that each warpgroup's threads must agree on."""
    first = values[::THREADS]
    if (differs := values != first.repeat(THREADS)).any():
        machine.among(differs).report("divergence", f"{name} must be the same in all {THREADS} threads of a warpgroup")
    return first


def from_shared(machine: Machine, name: str, descriptors: Array, rows: int, transposed: bool) -> Array:
    """The bytes of each warpgroup's matrix, shaped [warpgroups, rows, 32]."""
    own = uniform(machine, f"the descriptor {name}", descriptors).tolist()
    cells = machine.among(slice(None, None, THREADS)).described(name, start_addresses(own))
    offsets = [run_offsets(x, _SPANS[x >> 62], rows, K_BYTES, 2 * transposed) for x in own]
    octets = cells.runs(np.array(offsets), RUN).read(u8)
    if transposed:
        octets = np.ascontiguousarray(octets.view(np.uint16).reshape(len(own), -1, rows).swapaxes(1, 2)).view(np.uint8)
    return octets.reshape(len(own), rows, K_BYTES)


def _threads() -> tuple[Array, Array]:
    """Each thread's first row, and its place among the four that share the row."""
    thread = np.arange(THREADS)[:, None]
    return 16 * (thread // 32) + thread % 32 // 4, thread % 4


@functools.cache
def _a_words() -> Array:
    row, place = _threads()
    register = np.arange(4)
    return np.argsort(((row + 8 * (register % 2)) * (K_BYTES // 4) + 4 * (register // 2) + place).ravel())


def from_registers(words: Array) -> Array:
    """The bytes of A, shaped [warpgroups, 64, 32], from each thread's four registers."""
    return words.reshape(-1, 4 * THREADS).take(_a_words(), axis=1).view(np.uint8).reshape(-1, M, K_BYTES)


@functools.cache
def _d_elements(n: int) -> Array:
    row, place = _threads()
    i = np.arange(n // 2)
    found: Array = ((row + 8 * (i // 2 % 2)) * n + 8 * (i // 4) + 2 * place + i % 2).ravel()
    return found


def to_threads(matrices: Array) -> Array:
    """Each thread's elements of D, from matrices shaped [warpgroups, 64, N]."""
    n = matrices.shape[2]
    return matrices.reshape(len(matrices), -1).take(_d_elements(n), axis=1).reshape(-1, n // 2)
