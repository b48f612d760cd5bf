"""The instructions that timing spans needs beyond those of `nv`.

None is pure, so that no compiler works them out ahead of a loop and keeps them in registers that the kernel needs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.ir.types import u32
from lanewise.isa import atomics
from lanewise.isa.machine import Machine
from lanewise.isa.record import Form, instruction


@instruction()
def lanes_below() -> Form:
    """The mask of the warp's lower lanes that are here with this one. It waits for none."""

    def model(machine: Machine) -> Any:
        lower = (np.uint32(1) << machine.lane.astype(np.uint32)) - np.uint32(1)
        return machine.ballot(np.ones(len(lower), bool), lower)

    text = "{ .reg .b32 lower; mov.u32 lower, %lanemask_lt; activemask.b32 $mask; and.b32 $mask, $mask, lower; }"
    return Form(text, {}, {"mask": u32}, model, volatile=True)


@instruction()
def own_lane() -> Form:
    """`lw.lane_idx`, read anew."""
    return Form("mov.u32 $lane, %laneid;", {}, {"lane": u32}, lambda m: m.lane.astype(np.uint32), volatile=True)


@instruction()
def take_ticket(counter: Any) -> Form:
    """Count up atomically. No thread awaits the count, so a loop around this does not become a polling loop."""
    return replace(atomics.atom.describe(counter, 1, op="add"), polls=False)
