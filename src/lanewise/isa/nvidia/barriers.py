"""Hardware barriers of the warp, the block and the cluster, and fences."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lanewise.ir.nodes import Array
from lanewise.ir.types import u32
from lanewise.isa.machine import Machine
from lanewise.isa.record import (
    SCOPES,
    Form,
    Memory,
    Register,
    Sync,
    constant_of,
    instruction,
    require,
    require_between,
    require_one_of,
    scope_targets,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar

__all__ = [
    "bar_arrive",
    "bar_sync",
    "bar_warp_sync",
    "barrier_cluster_arrive",
    "barrier_cluster_wait",
    "fence",
    "fence_proxy_async",
]

FULL_WARP = 0xFFFFFFFF


def _meeting(scope: str, on: str) -> tuple[Sync, Sync]:
    return Sync("arrive", scope, "release", on), Sync("wait", scope, "acquire", on)


def _whole(scope: str, text: str) -> Form:
    return Form(
        text,
        model=lambda machine: machine.arrive(scope),
        until=lambda machine: machine.all_arrived(scope),
        syncs=_meeting(scope, scope),
    )


def _named(verb: str, barrier: Any, count: Any) -> Form:
    require_between("barrier", constant_of(barrier), 0, 15)
    threads = constant_of(count)
    require_between("count", threads, 32, 1024)
    require(threads is None or threads % 32 == 0, f"count must be a multiple of 32; found {threads}")

    def model(machine: Machine, barrier: Array, count: Array) -> None:
        machine.arrive_named(barrier, count)

    def until(machine: Machine, barrier: Array, count: Array) -> Array:
        return machine.named_complete(barrier)

    waits = verb == "sync"
    arrive, wait = _meeting("cta", "barrier")
    return Form(
        f"barrier.{verb} $barrier, $count;",
        {"barrier": Register(barrier, u32), "count": Register(count, u32)},
        model=model,
        until=until if waits else None,
        syncs=(arrive, wait) if waits else (arrive,),
        gathers="numbered",
    )


@instruction()
def bar_sync(barrier: Scalar = 0, count: Scalar | None = None) -> Form:
    """Wait at one of the block's 16 barriers for `count` threads; by default at barrier 0 for all still running.

    A barrier counts whole warps. A thread first waits for the others of its warp that are still running, and the warp
    then counts as 32.
    """
    if count is not None:
        return _named("sync", barrier, count)
    require(isinstance(barrier, int) and barrier == 0, "a barrier other than 0 needs a count of threads")
    return _whole("cta", "barrier.sync 0;")


@instruction()
def bar_arrive(barrier: Scalar, count: Scalar) -> Form:
    """Count towards a barrier of `count` threads, as `bar_sync` does, and go on without waiting for other warps."""
    return _named("arrive", barrier, count)


@instruction()
def bar_warp_sync(members: Scalar = FULL_WARP) -> Form:
    """Wait for the warp's lanes in the mask `members`, and order their memory accesses."""
    if isinstance(members, int) and members == FULL_WARP:
        return _whole("warp", "bar.warp.sync 0xffffffff;")
    operands: dict[str, Register | Memory] = {"members": Register(members, u32)}
    return Form("bar.warp.sync $members;", operands, members="members", syncs=_meeting("warp", "members"))


def _alignment(aligned: bool) -> tuple[str, int]:
    require_one_of("aligned", aligned, (False, True))
    return (".aligned", 32) if aligned else ("", 0)


@instruction("sm_90+")
def barrier_cluster_arrive(*, order: str = "release", aligned: bool = False) -> Form:
    """Arrive at the cluster's barrier, with `order` "release" or "relaxed". Every thread arrives, and later waits.

    A thread first waits for the others of its warp that are still running. `aligned` promises that all 32 are here
    together, which can save an instruction.
    """
    require_one_of("order", order, ("release", "relaxed"))
    modifier, together = _alignment(aligned)
    return Form(
        f"barrier.cluster.arrive.{order}{modifier};",
        model=lambda machine: machine.arrive("cluster"),
        syncs=(Sync("arrive", "cluster", order, "cluster"),),
        together=together,
        gathers="" if aligned else "cluster arrival",
    )


@instruction("sm_90+")
def barrier_cluster_wait(*, aligned: bool = False) -> Form:
    """Wait until every running thread of the cluster has arrived. `aligned` is as for the arrival."""
    modifier, together = _alignment(aligned)
    return Form(
        f"barrier.cluster.wait.acquire{modifier};",
        until=lambda machine: machine.all_arrived("cluster"),
        syncs=(Sync("wait", "cluster", "acquire", "cluster"),),
        together=together,
        gathers="" if aligned else "cluster wait",
    )


@instruction()
def fence(*, order: str = "acq_rel", scope: str = "gpu") -> Form:
    """Order this thread's memory accesses as the threads of `scope` see them: "cta", "cluster", "gpu" or "sys".

    `order` is "acq_rel" or "sc", and from sm_90 also the cheaper halves "acquire" and "release".
    """
    require_one_of("order", order, ("acq_rel", "sc", "acquire", "release"))
    require_one_of("scope", scope, SCOPES)
    targets = scope_targets(scope) if order in ("acq_rel", "sc") else "sm_90+"
    return Form(f"fence.{order}.{scope};", syncs=(Sync("fence", scope, order),), targets=targets)


@instruction("sm_90+")
def fence_proxy_async(space: str | None = None) -> Form:
    """Order this thread's ordinary accesses with those of bulk copies and wgmma.

    `space` narrows it to "shared" or "global" memory. Each thread that wrote the data fences, before the barrier that
    hands the data to the thread that starts the copy.
    """
    require_one_of("space", space, (None, "shared", "global"))
    suffix = {None: "", "shared": ".shared::cta", "global": ".global"}[space]
    return Form(f"fence.proxy.async{suffix};", syncs=(Sync("fence", on=f"async.{space}" if space else "async"),))
