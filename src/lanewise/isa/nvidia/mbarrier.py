"""mbarriers: 8 bytes of shared memory that count arrivals and bytes, and flip a phase when both are complete."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import bool_, i64, u32, u64
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.operands import aligned_operand
from lanewise.isa.record import (
    PTX_SPACES,
    BarrierAccess,
    Form,
    Memory,
    Register,
    Sync,
    constant_of,
    instruction,
    require,
    require_between,
    require_one_of,
    space_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor
    from lanewise.tiles.pipelines import Barrier

__all__ = [
    "fence_mbarrier_init",
    "mbarrier_arrive",
    "mbarrier_arrive_drop",
    "mbarrier_complete_tx",
    "mbarrier_expect_tx",
    "mbarrier_init",
    "mbarrier_inval",
    "mbarrier_pending_count",
    "mbarrier_test_wait",
    "mbarrier_try_wait",
]

LIMIT = 2**20 - 1  # of the counts of arrivals and of bytes
_SCOPES = ("cta", "cluster")
_LIVE = 1  # marks an initialised barrier
_COUNTED = 2  # marks a state token that holds a pending count


class State(NamedTuple):
    """The models' own encoding of a barrier, and of a state token; the hardware's is opaque."""

    phase: Any
    expected: Any
    pending: Any
    tx: Any
    mark: Any = _LIVE

    @classmethod
    def unpack(cls, word: Array) -> State:
        return cls(word & 1, word >> 1 & LIMIT, word >> 21 & LIMIT, word >> 43, word >> 41 & 3)

    def pack(self) -> Any:
        return self.phase | self.expected << 1 | self.pending << 21 | self.mark << 41 | self.tx << 43


def _is_live(machine: Machine, state: State) -> Any:
    live = state.mark == _LIVE
    if not live.all():
        machine.report("barrier", "this is no mbarrier: it was never initialised, or was invalidated or overwritten")
    return live


def _ends_phase(old: State, arrivals: Array, tx: Array) -> Any:
    return (old.pending <= arrivals) & (old.tx + tx == 0)


def signal(machine: Machine, barrier: Cells, arrivals: Any, tx: Any, *, drop: bool = False) -> Array:
    """Add to the bytes awaited, then arrive; with `drop`, for good. Returns the state that each lane found."""

    def combine(word: Array, arrivals: Array, tx: Array) -> Any:
        old = State.unpack(word)
        live = _is_live(machine, old)
        done = _ends_phase(old, arrivals, tx)
        pending = old.pending - arrivals
        tx = old.tx + tx
        expected = np.maximum(old.expected - arrivals, 0) if drop else old.expected
        if (live & (pending < 0)).any():
            machine.report("barrier", "more threads arrive on this mbarrier than its phase still awaits")
        if (live & (np.abs(tx) > LIMIT)).any():
            machine.report("barrier", f"the mbarrier's byte count leaves the range of ±{LIMIT}")
        new = State(old.phase ^ done, expected, np.where(done, expected, np.maximum(pending, 0)), tx)
        return np.where(live, new.pack(), word)

    arrivals, tx = (np.broadcast_to(x, machine.lane.shape).astype(np.int64) for x in (arrivals, tx))
    found = barrier.update(i64, combine, arrivals, tx)
    old = State.unpack(found)
    barrier.signalled(tx, (old.mark == _LIVE) & _ends_phase(old, arrivals, tx))
    return found


def cell_of(barrier: Any) -> Any:
    """The tensor that a barrier operand stands for, which may be given as an `lw.Barrier`."""
    if not hasattr(barrier, "cell"):
        return barrier
    require(not barrier.cell.ndim, f"this is an array of {barrier.cell.size} barriers", "index it")
    return barrier.cell


def own_barrier(barrier: Any, kind: Any, order: str = "weak", scope: str = "cta", queue: str | None = None) -> Memory:
    access = BarrierAccess(kind, "shared", nbytes=8, align=8, order=order, scope=scope, completion=queue)
    return aligned_operand("barrier", cell_of(barrier), access)


def barrier_operand(barrier: Any, order: str, scope: str) -> Memory:
    """A barrier that is signalled, in this block or another."""
    cell = cell_of(barrier)
    space = space_of("barrier", cell, ("shared", "cluster"))
    return aligned_operand("barrier", cell, BarrierAccess("atomic", space, nbytes=8, align=8, order=order, scope=scope))


def _check_count(machine: Machine, count: Any) -> None:
    if np.any((count < 1) | (count > LIMIT)):
        machine.report("barrier", f"an mbarrier's count must be from 1 to {LIMIT}")


@instruction("sm_80+")
def mbarrier_init(barrier: Barrier | Tensor, count: Scalar) -> Form:
    """Make 8 bytes of shared memory a barrier whose phases each await `count` arrivals.

    Other threads may use it after a barrier of the block, or of the cluster if they are in other blocks. Wherever an
    instruction takes a `barrier`, an `lw.Barrier` will do too.
    """
    require_between("count", constant_of(count), 1, LIMIT)

    def model(machine: Machine, barrier: Cells, count: Array) -> None:
        _check_count(machine, count)
        count = count.astype(np.int64) & LIMIT
        barrier.write(State(0, count, count, 0).pack())
        barrier.made_barrier(live=True)

    return Form(
        "mbarrier.init.shared.b64 [$barrier], $count;",
        {"barrier": own_barrier(barrier, "write"), "count": Register(count, u32)},
        model=model,
    )


@instruction("sm_80+")
def mbarrier_inval(barrier: Barrier | Tensor) -> Form:
    """End a barrier's life. This must come before its bytes are used again, even for a new barrier."""

    def model(machine: Machine, barrier: Cells) -> None:
        barrier.write(np.zeros(len(machine.lane), np.int64))
        barrier.made_barrier(live=False)

    return Form(
        "mbarrier.inval.shared.b64 [$barrier];",
        {"barrier": own_barrier(barrier, "write")},
        model=model,
    )


@instruction("sm_90+")
def fence_mbarrier_init() -> Form:
    """Publish this thread's `mbarrier_init`s to the cluster; a cluster barrier, even a relaxed one, must follow."""
    return Form("fence.mbarrier_init.release.cluster;", syncs=(Sync("fence", "cluster", "release", "mbarrier_init"),))


def _arrival(verb: str, barrier: Any, count: Any, tx: Any, order: str, scope: str, no_complete: bool) -> Form:
    require_one_of("order", order, ("release", "relaxed"))
    require_one_of("scope", scope, _SCOPES)
    require_one_of("no_complete", no_complete, (False, True))
    require(count is None or tx is None, "an arrival with expect_tx counts once, and takes no count")
    memory = barrier_operand(barrier, order, scope)
    is_own = memory.access.space == "shared"
    is_plain = is_own and tx is None and (order, scope) == ("release", "cta")
    require(is_plain or not no_complete, "no_complete is for the block's own barrier, and takes no other modifier")

    operands: dict[str, Register | Memory] = {"barrier": memory}
    modifier = ".noComplete" if no_complete else ""
    if tx is not None:
        require_between("expect_tx", constant_of(tx), 0, LIMIT)
        modifier = ".expect_tx"
        operands["tx"] = Register(tx, u32)
    elif no_complete or (count is not None and constant_of(count) != 1):
        count = 1 if count is None else count
        require_between("count", constant_of(count), 1, LIMIT)
        operands["count"] = Register(count, u32)

    def model(machine: Machine, barrier: Cells, count: Any = 1, tx: Any = 0) -> Any:
        _check_count(machine, count)
        token = signal(machine, barrier, count, tx, drop=verb == "arrive_drop")
        if no_complete:
            found = State.unpack(token)
            if ((found.pending == count) & (found.tx == 0)).any():
                machine.report("barrier", "this arrival completes the phase, which no_complete rules out")
            token = found._replace(mark=_COUNTED).pack()
        return token.view(np.uint64)

    name = f"mbarrier.{verb}{modifier}.{order}.{scope}.{PTX_SPACES[memory.access.space]}.b64"
    amount = "".join(f", ${key}" for key in operands if key != "barrier")
    return Form(
        f"{name} {'$state' if is_own else '_'}, [$barrier]{amount};",
        operands,
        {"state": u64} if is_own else {},
        model,
        syncs=(Sync("arrive", scope, order, "barrier"),),
        targets="sm_80+" if is_plain and (no_complete or not amount) else "sm_90+",
    )


@instruction("sm_80+")
def mbarrier_arrive(
    barrier: Barrier | Tensor,
    count: Scalar | None = None,
    *,
    expect_tx: Scalar | None = None,
    order: str = "release",
    scope: str = "cta",
    no_complete: bool = False,
) -> Form:
    """Arrive once, or `count` times. `expect_tx` first adds that many bytes to what the phase awaits.

    On the block's own barrier this returns a u64 state token, which names the phase; on one from `mapa`, nothing.
    `order` is "release" or "relaxed", and `scope` "cta" or "cluster". `no_complete` promises that the phase stays
    incomplete. Before sm_90 it is the only modifier, and a `count` needs it.
    """
    return _arrival("arrive", barrier, count, expect_tx, order, scope, no_complete)


@instruction("sm_80+")
def mbarrier_arrive_drop(
    barrier: Barrier | Tensor,
    count: Scalar | None = None,
    *,
    expect_tx: Scalar | None = None,
    order: str = "release",
    scope: str = "cta",
    no_complete: bool = False,
) -> Form:
    """Arrive as `mbarrier_arrive` does, and make all later phases await that many arrivals fewer."""
    return _arrival("arrive_drop", barrier, count, expect_tx, order, scope, no_complete)


@instruction("sm_80+")
def mbarrier_pending_count(state: Scalar) -> Form:
    """How many arrivals were awaited just before the `no_complete` arrival that returned `state`, as a u32."""

    def model(machine: Machine, state: Array) -> Any:
        found = State.unpack(state.view(np.int64))
        if (found.mark != _COUNTED).any():
            machine.report("barrier", "only the state token of an arrival with no_complete holds a pending count")
        return found.pending.astype(np.uint32)

    # Volatile, since it is undefined on other tokens and so must stay inside the branch that guards it.
    text = "mbarrier.pending_count.b64 $count, $state;"
    return Form(text, {"state": Register(state, u64)}, {"count": u32}, model, volatile=True)


def _transaction(verb: str, sign: int, barrier: Any, tx: Any, scope: str) -> Form:
    require_between("tx", constant_of(tx), 0, LIMIT)
    require_one_of("scope", scope, _SCOPES)
    memory = barrier_operand(barrier, "relaxed", scope)
    return Form(
        f"mbarrier.{verb}.relaxed.{scope}.{PTX_SPACES[memory.access.space]}.b64 [$barrier], $tx;",
        {"barrier": memory, "tx": Register(tx, u32)},
        model=lambda machine, barrier, tx: signal(machine, barrier, 0, sign * tx.astype(np.int64)),
    )


@instruction("sm_90+")
def mbarrier_expect_tx(barrier: Barrier | Tensor, tx: Scalar, *, scope: str = "cta") -> Form:
    """Add `tx` bytes to what the current phase awaits. This orders no memory."""
    return _transaction("expect_tx", 1, barrier, tx, scope)


@instruction("sm_90+")
def mbarrier_complete_tx(barrier: Barrier | Tensor, tx: Scalar, *, scope: str = "cta") -> Form:
    """Count `tx` bytes as delivered, as a copy does when it ends. This orders no memory."""
    return _transaction("complete_tx", -1, barrier, tx, scope)


def _wait(verb: str, barrier: Any, parity: Any, state: Any, order: str, scope: str, sleep: Any = None) -> Form:
    require((parity is None) != (state is None), "name the phase by either a parity or state=")
    require_one_of("order", order, ("acquire", "relaxed"))
    require_one_of("scope", scope, _SCOPES)
    operands: dict[str, Register | Memory] = {"barrier": own_barrier(barrier, "read", order, scope)}
    if state is None:
        require(getattr(parity, "dtype", None) is not u64, "parity must be 0 or 1", "for a state token, write state=")
        require_between("parity", constant_of(parity), 0, 1)
        operands["parity"] = Register(parity, u32)
    else:
        require(getattr(state, "dtype", None) is u64, f"state must be what an arrival returned; found {state!r}")
        operands["state"] = Register(state, u64)
    if sleep is not None:
        operands["sleep"] = Register(sleep, u32)

    def model(machine: Machine, barrier: Cells, parity: Any = None, state: Any = None, sleep: Any = None) -> Any:
        now = State.unpack(barrier.read(i64)[:, 0])
        awaited = parity & 1 if state is None else State.unpack(state.view(np.int64)).phase
        live = _is_live(machine, now)
        barrier.tested(passes := live & (now.phase != awaited))
        return passes | ~live  # so that one fault does not become a deadlock too

    phase = ", ".join(f"${key}" for key in operands if key != "barrier")
    rest = f"{'.parity' if state is None else ''}.{order}.{scope}.shared.b64 $done, [$barrier], {phase};"
    return Form(
        f"mbarrier.test_wait{rest}",
        operands,
        {"done": bool_},
        model,
        syncs=(Sync("wait", scope, order, "barrier"),),
        polls=True,
        targets="sm_80+" if (order, scope) == ("acquire", "cta") and sleep is None else "sm_90+",
        alternatives={"sm_90+": f"mbarrier.{verb}{rest}"},
    )


@instruction("sm_80+")
def mbarrier_test_wait(
    barrier: Barrier | Tensor,
    parity: Scalar | None = None,
    *,
    state: Scalar | None = None,
    order: str = "acquire",
    scope: str = "cta",
) -> Form:
    """Whether a phase of the block's own barrier is complete: the one of this `parity`, or the one that `state` names.

    A barrier's first phase has parity 0. Only the current phase and the one before it can be told apart. `order` is
    "acquire", which takes effect when the answer is true, or "relaxed"; `scope` is "cta" or "cluster".
    """
    return _wait("test_wait", barrier, parity, state, order, scope)


@instruction("sm_80+")
def mbarrier_try_wait(
    barrier: Barrier | Tensor,
    parity: Scalar | None = None,
    *,
    state: Scalar | None = None,
    order: str = "acquire",
    scope: str = "cta",
    suspend_ns: Scalar | None = None,
) -> Form:
    """As `mbarrier_test_wait`, but it may sleep until the phase is complete. It may give up early, so loop on it.

    `suspend_ns` suggests how long it sleeps at most. Before sm_90 this is `test_wait`, which never sleeps.
    """
    return _wait("try_wait", barrier, parity, state, order, scope, suspend_ns)
