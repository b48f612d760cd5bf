"""Barriers, fences, atomics and ordered accesses. Scopes keep the names that they have in the rest of the language."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lanewise.ir.targets import CDNA
from lanewise.ir.types import bf16, f16, u64
from lanewise.isa import atomics, loads
from lanewise.isa.cdna.record import FULL_WAVE, IN_ORDER, cpp, instruction
from lanewise.isa.record import Form, Register, Sync, require, require_between, require_one_of, space_of

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor

__all__ = ["atomic_load", "atomic_store", "fence", "s_barrier", "s_setprio", "s_sleep", "sched_barrier"]

# As a fence names each scope, and as an atomic does.
_SCOPES = {"cta": ("workgroup", "WRKGRP"), "gpu": ("agent", "DEVICE"), "sys": ("", "SYSTEM")}
_SPACES = {"global": "GLOBAL", "shared": "LDS"}
_NARROW = {f16: "_Float16", bf16: "__bf16"}
_AWAIT_LDS = 0xC07F  # lgkmcnt(0)


def _order(order: str) -> str:
    return f"__ATOMIC_{'SEQ_CST' if order == 'sc' else order.upper()}"


def _fence(order: str, scope: str) -> str:
    return f'__builtin_amdgcn_fence({_order(order)}, "{scope}");'


def _block_barrier(before: str, after: str) -> Form:
    """The hardware counts waves, so a wave that came in two parts would arrive twice. `members` rules that out."""
    return cpp(
        f"{before} __builtin_amdgcn_s_barrier(); {after}",
        {"members": Register(FULL_WAVE, u64)},
        model=lambda machine, members: machine.arrive("cta"),
        until=lambda machine, members: machine.all_arrived("cta"),
        syncs=(Sync("arrive", "cta", "release", "cta"), Sync("wait", "cta", "acquire", "cta")),
        members="members",
    )


@instruction(namespace="lw.")
def sync_threads() -> Form:
    """`lw.sync_threads`."""
    return _block_barrier(_fence("release", "workgroup"), _fence("acquire", "workgroup"))


@instruction(namespace="lw.")
def sync_warp(members: Any = FULL_WAVE) -> Form:
    """`lw.sync_warp`. A wave's lanes run in step, so this only binds the compiler."""
    return cpp(
        f"{_fence('release', 'wavefront')} __builtin_amdgcn_wave_barrier(); {_fence('acquire', 'wavefront')}",
        {"members": Register(members, u64)},
        syncs=(Sync("arrive", "warp", "release", "members"), Sync("wait", "warp", "acquire", "members")),
        members="members",
    )


@instruction()
def s_barrier() -> Form:
    """As `lw.sync_threads`, which the compiler makes wait for all loads to LDS. This one leaves them in flight."""
    return _block_barrier(f"{IN_ORDER} __builtin_amdgcn_s_waitcnt({_AWAIT_LDS:#x});", IN_ORDER)


@instruction()
def fence(*, order: str = "acq_rel", scope: str = "gpu") -> Form:
    """Order this thread's memory accesses as the threads of `scope` see them: "cta", "gpu" or "sys".

    `order` is "acq_rel", "sc", "acquire" or "release".
    """
    require_one_of("order", order, ("acq_rel", "sc", "acquire", "release"))
    require_one_of("scope", scope, _SCOPES)
    return cpp(_fence(order, _SCOPES[scope][0]), syncs=(Sync("fence", scope, order),))


def _place(name: str, cell: Any, scope: str) -> tuple[str, str, str]:
    """The C++ type of one element, the pointer to it, and the scope."""
    require_one_of("scope", scope, _SCOPES)
    space = _SPACES[space_of(name, cell, _SPACES)]
    require(
        isinstance(cell.size, int) and cell.size == 1, f"{name} must be one element; found {cell!r}", "write t.at(i)"
    )
    kind = _NARROW.get(cell.dtype, cell.dtype.name)
    return kind, f"({space} {kind}*)${name}", f"__MEMORY_SCOPE_{_SCOPES[scope][1]}"


def _as_cpp(form: Form, text: str, **changes: Any) -> Form:
    """NVIDIA's record has the same operands, rules and effects."""
    return replace(form, text=text, is_cpp=True, targets=CDNA, **changes)


@instruction(namespace="lw.")
def atomic(cell: Any, value: Any, *, op: str, compare: Any = None, order: str = "relaxed", scope: str = "gpu") -> Form:
    """`lw.atomic_add` and the rest. No sum flushes subnormal numbers."""
    kind, pointer, reach = _place("cell", cell, scope)
    form = atomics.atom.describe(cell, value, op=op, compare=compare, order=order, scope=scope)
    dtype = cell.dtype
    combine = atomics.UPDATES[op][1]
    if op == "cas":
        on_failure = _order("acquire" if order in ("acquire", "acq_rel") else "relaxed")
        exchange = f"__scoped_atomic_compare_exchange_n({pointer}, &old, $value, false, {_order(order)}, {on_failure}"
        text = f"({{ {kind} old = $compare; {exchange}, {reach}); old; }})"
    elif op == "exch":
        word = f"u{dtype.bits}"
        text = (
            f"__scoped_atomic_exchange_n({pointer.replace(kind, word)}, bits<{word}>($value), {_order(order)}, {reach})"
        )
    else:
        text = f"__scoped_atomic_fetch_{op}({pointer}, bits<{kind}>($value), {_order(order)}, {reach})"
    return _as_cpp(form, text, model=lambda machine, cell, **values: cell.update(dtype, combine, *values.values()))


@instruction()
def atomic_load(src: Tensor, *, order: str = "acquire", scope: str = "gpu") -> Form:
    """Read one element of 2, 4 or 8 bytes that other threads may be writing. `order` is "acquire" or "relaxed"."""
    require_one_of("order", order, ("acquire", "relaxed"))
    kind, pointer, reach = _place("src", src, scope)
    text = f"__scoped_atomic_load_n({pointer.replace(kind, f'u{src.dtype.bits}')}, {_order(order)}, {reach})"
    return _as_cpp(loads.ld.describe(src, order=order, scope=scope), text)


@instruction()
def atomic_store(dst: Tensor, value: Scalar, *, order: str = "release", scope: str = "gpu") -> Form:
    """Write one element of 2, 4 or 8 bytes that other threads may be reading. `order` is "release" or "relaxed"."""
    require_one_of("order", order, ("release", "relaxed"))
    kind, pointer, reach = _place("dst", dst, scope)
    word = f"u{dst.dtype.bits}"
    text = f"__scoped_atomic_store_n({pointer.replace(kind, word)}, bits<{word}>($value), {_order(order)}, {reach});"
    return _as_cpp(loads.st.describe(dst, value, order=order, scope=scope), text)


@instruction()
def sched_barrier() -> Form:
    """A point that the compiler's scheduler moves no instruction across. It costs none, and orders no threads."""
    return cpp("__builtin_amdgcn_sched_barrier(0);", syncs=(Sync("fence", on="compiler"),))


@instruction()
def s_setprio(priority: int) -> Form:
    """Set this wave's priority among those of its SIMD, from 0, the lowest, to 3."""
    require_between("priority", priority, 0, 3, constant=True)
    return cpp(f"__builtin_amdgcn_s_setprio({priority:d});", volatile=True)


@instruction()
def s_sleep(periods: int) -> Form:
    """Sleep for about so many times 64 cycles, up to 127. The simulator goes straight on."""
    require_between("periods", periods, 0, 127, constant=True)
    return cpp(f"__builtin_amdgcn_s_sleep({periods:d});", volatile=True)
