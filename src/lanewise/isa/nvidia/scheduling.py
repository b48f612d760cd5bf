"""When work happens: holding the compilers to an order, sleeping, clocks, and handing registers between warpgroups.

Two compilers reorder a kernel. The C++ compiler moves arithmetic freely, but keeps volatile statements in order, so
`pin` is a volatile move. The assembler deletes that move and schedules each run of straight code as it likes, across
barriers and waits too. It does stop at a performance-monitor event, just as it does at a branch, so `schedule_barrier`
is an event with an empty mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Function
from lanewise.ir.types import UNSIGNED, bool_, f32, u8, u32, u64
from lanewise.isa.machine import Machine
from lanewise.isa.record import Form, Instruction, P, Register, Sync, instruction, require, require_one_of

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar, Value

__all__ = ["clock64", "globaltimer", "nanosleep", "pin", "schedule_barrier"]

_REGISTERS_PER_SM = 65536
_REGISTER_STEP = 8
_WARPGROUP = 128
_TIME = itertools.count(step=1000)


class _OnWords(Instruction[P]):
    """A record for 32- and 64-bit numbers that gives its operand back. Narrower ones go through it as words."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        issue: Callable[..., Any] = super().__call__
        value: Any = args[0] if args else kwargs.get("value")
        if len(args) + len(kwargs) != 1 or not hasattr(value, "length"):
            return issue(*args, **kwargs)  # which refuses it
        dtype = value.dtype
        bits = value.dtype.bits * max(value.length, 1)
        if dtype.bits >= 32:
            result = issue(value)
            result._node.facts = value._node.facts
            result._origin = value._origin
            return result
        if dtype is bool_ or bits % 8:
            return dtype(issue(u32(value) if dtype is bool_ else f32(value)))
        if bits % 32 == 0:
            return issue(value.view(u32)).view(dtype)
        unit = UNSIGNED.get(dtype.bits, u8)
        return unit(issue(u32(value.view(unit)))).view(dtype)


def _on_words(describe: Callable[P, Form]) -> Instruction[P]:
    return _OnWords(describe, "sm_75+")


@_on_words
def pin(value: Value) -> Form:
    """`value`, a scalar or a vector of any type, as the C++ compiler must have it ready at this point.

    What makes it stays before this point, and what uses the result stays after. That costs no instruction, and does
    not bind the assembler: see `schedule_barrier`.
    """
    require(hasattr(value, "length"), f"value must be a run-time scalar or vector; found {value!r}")
    return Form(
        f"mov.b{value.dtype.bits} $out, $value;",
        {"value": Register(value, value.dtype)},
        {"out": value.dtype},
        lambda machine, value: value,
        volatile=True,
        elementwise=True,
    )


@instruction()
def schedule_barrier() -> Form:
    """A point in a loop that the assembler moves no work across. It is one instruction, and orders no threads.

    Loads, stores and `nv` instructions with effects stay on their side of it. Arithmetic may be moved before the
    assembler sees it, so `pin` the results that belong before it, and the operands of what belongs after it.
    Outside any loop the assembler may still put arithmetic off until its first use, as it does past a branch.
    """
    return Form("pmevent.mask 0;", syncs=(Sync("fence", on="compiler"),))


@instruction()
def nanosleep(nanoseconds: Scalar) -> Form:
    """Sleep for up to twice this long, and at most a millisecond. The simulator goes straight on."""
    return Form("nanosleep.u32 $nanoseconds;", {"nanoseconds": Register(nanoseconds, u32)}, volatile=True)


def _clock(register: str) -> Form:
    def model(machine: Machine) -> Any:
        return np.full(len(machine.lane), next(_TIME), np.uint64)

    return Form(f"mov.u64 $time, %{register};", {}, {"time": u64}, model, volatile=True)


@instruction()
def clock64() -> Form:
    """The SM's count of cycles, as a u64. In the simulator it grows by 1000 at each reading.

    A loop that waits for a time must carry the reading in a variable, or the simulator takes it for a deadlock.
    """
    return _clock("clock64")


@instruction()
def globaltimer() -> Form:
    """Nanoseconds, in coarse steps, on a clock that all SMs share, as a u64. It is simulated as `clock64` is."""
    return _clock("globaltimer")


def register_handover(count: int, action: str, kernel: Function) -> Form:
    """The form of `nv.setmaxnreg`, whose rules depend on the kernel that it is in."""
    require_one_of("action", action, ("inc", "dec"))
    require(
        isinstance(count, int) and count in range(24, 257, _REGISTER_STEP),
        f"count must be a compile-time multiple of {_REGISTER_STEP} from 24 to 256; found {count!r}",
    )
    require(kernel.threads % _WARPGROUP == 0, f"it needs whole warpgroups of 128 threads; found {kernel.threads}")
    require(kernel.max_registers, "it needs a limit on the kernel's registers", "write @lw.kernel(max_registers=168)")
    share = _REGISTERS_PER_SM // (kernel.threads * (kernel.min_blocks or 1))
    start = min(kernel.max_registers or 0, share) // _REGISTER_STEP * _REGISTER_STEP
    # A warpgroup can take only what the others give up, and each of them keeps at least 24.
    most = start if action == "dec" else start + (kernel.threads // _WARPGROUP - 1) * (start - 24)
    require(count <= most, f'threads start with {start} registers, so "{action}" can reach {most}; found {count}')
    return Form(
        f"setmaxnreg.{action}.sync.aligned.u32 {count:d};",
        model=lambda machine: machine.resize_registers(count - start, grows=action == "inc"),
        until=(lambda machine: machine.has_registers()) if action == "inc" else None,
        together=_WARPGROUP,
        volatile=True,
    )
