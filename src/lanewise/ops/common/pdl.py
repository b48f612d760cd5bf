"""Programmatic dependent launch: a kernel starts while the one before it ends. On older chips all this does nothing.

Each kernel places its own `wait`, before its first use of global memory and as late as it can.
"""

from __future__ import annotations

from collections.abc import Collection

import lanewise as lw
from lanewise import nv


def is_supported(target: lw.Target) -> bool:
    return target.supports(nv.griddepcontrol_wait)


def launch(
    kernel: lw.Kernel,
    target: lw.Target,
    grid: int | tuple[int, ...],
    block: int,
    cluster: int = 1,
    constant_args: Collection[str] = (),
) -> lw.Launch:
    return kernel.configure(grid, block, cluster=cluster, pdl=is_supported(target), constant_args=constant_args)


def wait() -> None:
    """Until the previous kernel has ended, and its writes can be seen."""
    if is_supported(lw.target_of()):
        nv.griddepcontrol_wait()


def launch_dependents() -> None:
    """Let the next kernel start."""
    if is_supported(lw.target_of()):
        nv.griddepcontrol_launch_dependents()


def wait_and_launch_dependents() -> None:
    wait()
    launch_dependents()
