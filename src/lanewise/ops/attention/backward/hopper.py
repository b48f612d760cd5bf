"""Attention's gradients on Hopper, in one persistent, warp-specialised kernel.

A block takes a block of keys at a time, and streams Q and dO past it. It has four warpgroups:

- four helping warps, which plan the steps, load by TMA, and wait for and pass on the turns at dQ;
- the *adders*, which make dQ from the dS in shared memory, and add it to what earlier blocks of keys have left in L2;
- two *consumers*, which make P and dS, and keep dK and dV in registers.

Three warpgroups thus issue MMAs, each at its own pace, and fill one another's gaps.
"""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.backward.arguments import BackwardArgs
from lanewise.ops.attention.backward.hopper_config import SCORE_STAGES
from lanewise.ops.attention.backward.hopper_consumers import KeyConsumer, ValueConsumer, WholeConsumer
from lanewise.ops.attention.backward.hopper_stages import CONSUMERS, SECOND_CONSUMER, Stages
from lanewise.ops.attention.backward.hopper_steps import StepQueue, plan
from lanewise.ops.attention.backward.hopper_sums import Adders, Sums
from lanewise.ops.attention.schedule import Schedule
from lanewise.ops.common import pdl
from lanewise.ops.common.divisor import Divisor

THREADS = 512
_PLANNER, _LOADER, _WAITER, _PASSER = range(4)  # warps


@lw.device
def _consume(stages: Stages, consumers: lw.Group, handover: lw.Pipeline | None, queue: StepQueue) -> None:
    warpgroup = consumers.split(128)
    index = lw.shuffle(warpgroup.index, 0)
    lw.assume((index >= 0) & (index < 2))
    if handover is None:
        WholeConsumer(stages, warpgroup, index).run(queue)
    elif index == 0:
        ValueConsumer(stages, warpgroup, handover).run(queue)
    else:
        KeyConsumer(stages, warpgroup, handover).run(queue)


@lw.kernel(max_registers=128)
def attention_backward_hopper(
    args: BackwardArgs, schedule: Schedule, splits: Divisor, sums: Sums, *, CONFIG: lw.Const
) -> None:
    consumers = lw.warps(*CONSUMERS)
    stages = Stages(args, CONFIG)
    adders = Adders(sums, stages, passer=lw.warps(_PASSER, _PASSER + 1))
    queue = StepQueue(planner=lw.warps(_PLANNER, _PLANNER + 1), readers=lw.warps(_PLANNER + 1, CONSUMERS[1]))
    handover = lw.Pipeline(SCORE_STAGES, lw.warps(*SECOND_CONSUMER), writers=4) if CONFIG.shares_keys else None
    lw.block.sync()
    pdl.wait_and_launch_dependents()
    if consumers.active:
        nv.setmaxnreg(208, action="inc")
        _consume(stages, consumers, handover, queue)
    elif adders.warpgroup.active:
        nv.setmaxnreg(72, action="dec")
        adders.run(queue)
    else:
        nv.setmaxnreg(24, action="dec")
        warp = lw.shuffle(lw.warp_idx, 0)
        if warp == _PLANNER:
            plan(args, CONFIG, schedule, splits, queue)
        elif warp == _LOADER:
            stages.load(queue, splits)
        elif warp == _WAITER:
            adders.await_turns(queue)
        else:
            adders.pass_turns(queue)
