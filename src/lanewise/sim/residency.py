"""How many blocks run at once."""

from __future__ import annotations

from collections.abc import Callable

from lanewise.ir.nodes import Function
from lanewise.sim.program import Program

_WAVE_LANES = 32_768  # enough to amortise NumPy's overhead; more only spills the host's caches
_WAVE_BYTES = 256 << 20  # of local arrays
_RESERVED_SHARED = 1024  # bytes that the system takes from each block
_SHARED_UNIT = 128  # in which it is given out
# An SM, like AMD's compute unit, has four register files. Each gives a lane 512 registers, in units of 8.
_REGISTER_FILES = 4
_REGISTERS = 512
_REGISTER_UNIT = 8


def on_chip(function: Function, registers: int) -> int:
    """The blocks that fit at once. Real clusters may fit a little worse, since each lies within one GPC."""
    target = function.target
    warps = -(-function.threads // target.warp_size)
    reserved = _RESERVED_SHARED if target.matches("sm_80+") else 0
    shared_bytes = -(-function.bytes_in("shared") // _SHARED_UNIT) * _SHARED_UNIT
    by_registers = _REGISTER_FILES * (_REGISTERS // (-(-registers // _REGISTER_UNIT) * _REGISTER_UNIT)) // warps
    per_sm = min(
        target.blocks_per_sm,
        target.threads_per_sm // (warps * target.warp_size),
        (target.shared_bytes + reserved) // max(shared_bytes + reserved, 1),
        max(by_registers, function.min_blocks or 1),
    )
    return target.sm_count * per_sm // function.cluster_size * function.cluster_size


def resident_blocks(
    function: Function, program: Program, blocks: int, registers: Callable[[], int | None]
) -> tuple[int, bool]:
    """As many as the hardware holds if blocks may wait for one another, and otherwise as many as is fastest.

    `registers` compiles the kernel, so it is called only if they can matter. The flag says whether they did, but are
    unknown; the count is then the fewest that the chip may hold.
    """
    if program.syncs_grid:  # the launch has been held to what fits
        return blocks, False
    if not program.may_await_other_blocks:
        lanes = min(_WAVE_LANES, _WAVE_BYTES // max(function.bytes_in("local"), 1))
        return min(lanes // function.threads, _WAVE_BYTES // max(function.bytes_in("shared"), 1)), False
    fewest = on_chip(function, function.max_registers or function.target.max_registers)
    if blocks <= fewest or fewest == on_chip(function, 1):
        return fewest, False
    count = registers()
    return (fewest, True) if count is None else (on_chip(function, max(count, 1)), False)
