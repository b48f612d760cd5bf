"""The barrier of a cooperative launch, at which one thread arrives for each block.

The driver gives such a launch a workspace, whose address is in two environment registers. Its second word is the
barrier. The blocks' arrivals add up to 2^31, so the last one flips the top bit and leaves the rest ready for the next
use. Cooperative groups count in the same way, which matters since the driver may hand the word to their kernels too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lanewise.ir.nodes import Array, Function
from lanewise.ir.types import bool_, u32
from lanewise.isa.machine import Machine
from lanewise.isa.record import Form, Register, Sync, instruction

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar

GRID_BARRIER = "all blocks"
ALL_ARRIVALS = 1 << 31
_FIND_WORKSPACE = (
    ".reg .b32 high, low; .reg .b64 workspace; "
    "mov.u32 high, %envreg1; mov.u32 low, %envreg2; mov.b64 workspace, {low, high};"
)


def syncs_grid(function: Function) -> bool:
    forms = (op.attrs["form"] for op in function.body.walk() if op.kind == "call")
    return any(sync.on == GRID_BARRIER for form in forms for sync in form.syncs)


@instruction()
def grid_arrive(share: Scalar) -> Form:
    """Add the block's `share` of `ALL_ARRIVALS`. The result names this use of the barrier."""

    def model(machine: Machine, share: Array) -> Array:
        machine.arrive(GRID_BARRIER)
        return np.zeros(1, np.uint32)

    return Form(
        f"{{ {_FIND_WORKSPACE} atom.release.gpu.add.u32 $use, [workspace + 4], $share; }}",
        {"share": Register(share, u32)},
        {"use": u32},
        model,
        syncs=(Sync("arrive", "gpu", "release", GRID_BARRIER),),
    )


@instruction()
def grid_try_wait(use: Scalar) -> Form:
    """Whether all blocks have arrived. The model waits until they have, so that a deadlock names the barrier."""
    flipped = "xor.b32 low, low, $use; setp.lt.s32 $is_over, low, 0;"
    return Form(
        f"{{ {_FIND_WORKSPACE} ld.acquire.gpu.u32 low, [workspace + 4]; {flipped} }}",
        {"use": Register(use, u32)},
        {"is_over": bool_},
        model=lambda machine, use: np.ones(1, bool),
        until=lambda machine, use: machine.all_arrived(GRID_BARRIER),
        syncs=(Sync("wait", "gpu", "acquire", GRID_BARRIER),),
        polls=True,
    )
