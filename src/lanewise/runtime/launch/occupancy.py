"""How many blocks a chip holds at once, and the rules of cooperative launches, which rest on that."""

from __future__ import annotations

import math

from lanewise.codegen.nvrtc_library import UnavailableError
from lanewise.codegen.signature import symbol
from lanewise.ir.nodes import Dim3
from lanewise.runtime.backends import cuda
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.sim.residency import on_chip


def resident_blocks(specialization: Specialization, device: int | None) -> int:
    """A GPU's own driver knows best. Without a `device`, or on AMD's, the count follows from the target's limits."""
    function = specialization.function
    try:
        artifact = specialization.build(warn=False)
    except UnavailableError:  # a simulation needs no compiler, and then counts on the most registers
        return on_chip(function, function.max_registers or function.target.max_registers)
    gpu = None if device is None else cuda.device(device)
    if not isinstance(gpu, cuda.CudaDevice):
        return on_chip(function, max(artifact.registers, 1))
    shared_bytes = function.bytes_in("shared")
    handle = gpu.load(artifact.binary, symbol(function), shared_bytes, function.cluster_size)
    return gpu.resident_blocks(handle, function.block, function.cluster, shared_bytes)


def require_cooperative(specialization: Specialization, cooperative: bool) -> None:
    if specialization.syncs_grid and not cooperative:
        name = specialization.function.name
        raise ValueError(f"{name} calls lw.grid.sync(); launch it by {name}.configure(grid, block, cooperative=True)")


def require_resident(specialization: Specialization, grid: Dim3, device: int | None) -> None:
    function = specialization.function
    if (blocks := math.prod(grid)) > (most := resident_blocks(specialization, device)):
        raise ValueError(
            f"a cooperative launch needs all its {blocks} blocks at once, but {function.target.name} holds {most} of "
            f"{function.name}; take the grid from the launch's resident_blocks(...), and loop over the work"
        )
