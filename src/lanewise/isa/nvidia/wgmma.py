"""`wgmma`: the 128 threads of a warpgroup start an MMA, and wait for it later.

From the start to the wait, the MMA owns its accumulator and any registers of A. Those are `lw.local` storage that
it reaches through the async proxy, and `wgmma_fence` is that proxy's fence for registers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType, bf16, bool_, e4m3, e5m2, f16, f32, i8, i32, u8, u32, u64
from lanewise.isa.boxes import RUN
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.nvidia.matrices import K_BYTES, numbers, require_flags, require_triple
from lanewise.isa.nvidia.mma import truncate_fp8_accumulator
from lanewise.isa.nvidia.wgmma_operands import THREADS, M, from_registers, from_shared, to_threads, uniform
from lanewise.isa.record import (
    Access,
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

__all__ = ["wgmma_commit_group", "wgmma_fence", "wgmma_mma_async", "wgmma_wait_group"]

QUEUE = "wgmma"
# The types of A and B that may be mixed, and those of the accumulator that go with them.
_FAMILIES = {(f16,): (f16, f32), (bf16,): (f32,), (f32,): (f32,), (e4m3, e5m2): (f16, f32), (i8, u8): (i32,)}
_PTX_TYPES = {f32: "tf32", i8: "s8"}


def _access(kind: Any, space: str, nbytes: int, align: int, chain: str = "") -> Access:
    return Access(kind, space, nbytes=nbytes, align=align, completion=QUEUE, proxy="async", chain=chain)


def _registers(name: str, tensor: Any, access: Access) -> Memory:
    space_of(name, tensor, ("local",))
    found = constant_of(tensor.nbytes)
    require(found == access.nbytes, f"{name} must hold {access.nbytes} bytes in each thread; {tensor!r} has {found}")
    return Memory(tensor, access)


def _descriptor(name: str, value: Any) -> Register:
    is_descriptor = isinstance(value, int) or getattr(value, "dtype", None) is u64
    options = "a u64 descriptor" + ", a lw.local tensor or a vector of 16 bytes" * (name == "a")
    require(is_descriptor and not hasattr(value, "space"), f"{name} must be {options}; found {value!r}")
    return Register(value, u64, describes=_access("read", "shared", 0, RUN))


def _a_operand(a: Any, atype: DType) -> Register | Memory:
    length = getattr(a, "length", 0)
    is_local = getattr(a, "space", None) == "local"
    if not (length or is_local):
        return _descriptor("a", a)
    require(a.dtype in (atype, u32), f"registers of a must be {atype}, or u32 words of it; found {a!r}")
    if is_local:
        return _registers("a", a, _access("read", "local", 16, 4))
    require(length * a.dtype.itemsize == 16, f"a must hold 16 bytes in each thread; found {a!r}")
    return Register(a.view(u32), u32, 4)


def _require_shape(shape: Any, atype: DType) -> int:
    """Return N."""
    require_triple(shape)
    m, n, k = shape
    depth = K_BYTES // atype.itemsize
    require((m, k) == (M, depth), f"for {atype} the shape is ({M}, N, {depth}); found {shape}")
    steps = "8, 16, 24 or a multiple of 16" if atype.is_integer else "a multiple of 8"
    step = 16 if atype.is_integer and n > 32 else 8
    require(8 <= n <= 256 and n % step == 0, f"for {atype}, N must be {steps}, up to 256; found {n}")
    return int(n)


def _accumulating(atype: DType, dtype: DType, satfinite: bool) -> Callable[[Array, Array | None], Any]:
    """From the f32 product and the old accumulator to the new one."""

    def integers(product: Array, old: Array | None) -> Any:
        total = product.astype(np.int64) + (0 if old is None else old)
        return (np.clip(total, i32.lowest, i32.highest) if satfinite else total).astype(np.int32)

    def floats(product: Array, old: Array | None) -> Any:
        total = product if old is None else product + old
        if atype.bits == 8:
            total = truncate_fp8_accumulator(total)
        return total.astype(dtype.numpy, copy=False)

    return integers if dtype.is_integer else floats


@instruction("sm_90a")
def wgmma_mma_async(
    d: Tensor,
    a: Tensor | Scalar,
    b: Scalar,
    scale_d: Scalar = True,
    *,
    shape: tuple[int, int, int],
    atype: DType,
    btype: DType | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    negate_a: bool = False,
    negate_b: bool = False,
    satfinite: bool = False,
) -> Form:
    """Start `d = a @ b + d`, or `d = a @ b` where `scale_d` is false. `shape` is (64, N, K), and K spans 32 bytes.

    `d` is N / 2 adjacent elements of a `lw.local` array, of f32, f16 or i32. `b` is a descriptor. `a` is one too, or
    16 bytes of registers: a `lw.local` tensor or a vector. The types are f16, bf16, f32 (read as tf32), any pair of
    e4m3 and e5m2, or any pair of i8 and u8. Descriptors are K-major, or MN-major with `trans_a` and `trans_b`, which
    need a 16-bit type. Integer accumulators wrap unless `satfinite`. With fp8 they keep only 13 bits of mantissa.
    """
    space_of("d", d, ("local",))
    require_one_of("atype", atype, [dtype for family in _FAMILIES for dtype in family])
    family = next(family for family in _FAMILIES if atype in family)
    dtype = d.dtype
    right = btype or atype
    require_one_of(f"with {atype}, btype", right, family)
    require_one_of(f"with {atype}, the type of d", dtype, _FAMILIES[family])
    n = _require_shape(shape, atype)
    require_flags(atype, trans_a=trans_a, trans_b=trans_b, negate_a=negate_a, negate_b=negate_b, satfinite=satfinite)
    require(atype.bits == 16 or not (trans_a or trans_b), f"only f16 and bf16 can be transposed; found {atype}")

    size = f"m{M}n{n}k{shape[2]}"
    operands: dict[str, Register | Memory] = {
        "d": _registers("d", d, _access("modify", "local", n // 2 * dtype.itemsize, 4, chain=size)),
        "a": (left := _a_operand(a, atype)),
        "b": _descriptor("b", b),
    }
    a_is_shared = isinstance(left, Register) and left.describes is not None
    require(a_is_shared or not trans_a, "trans_a needs a in shared memory")
    if (keeps := constant_of(scale_d)) is None:
        operands["scale_d"] = Register(scale_d, bool_)
    accumulated = _accumulating(atype, dtype, satfinite)

    def model(machine: Machine, d: Cells, a: Any, b: Array, scale_d: Array | None = None) -> None:
        if a_is_shared:
            a = from_shared(machine, "a", a, M, trans_a)
        else:
            a = from_registers(a.read(u32) if isinstance(left, Memory) else a)
        product = to_threads(numbers(a, atype) @ numbers(from_shared(machine, "b", b, n, trans_b), right).mT)
        kept = np.array(bool(keeps)) if scale_d is None else uniform(machine, "scale_d", scale_d).repeat(THREADS)
        old = d.read(dtype) if kept.all() else None
        if old is None and kept.any():
            old = np.zeros(product.shape, dtype.numpy)
            old[kept] = d.among(kept).read(dtype)
        d.write(accumulated(-product if negate_a != negate_b else product, old))

    types = [dtype.name.replace("i", "s"), *(_PTX_TYPES.get(x, x.name) for x in (atype, right))]
    tail = ["$scale_d" if keeps is None else int(bool(keeps))]
    tail += [-1 if negated else 1 for negated in (negate_a, negate_b)] * atype.is_float
    tail += ([int(trans_a)] * a_is_shared + [int(trans_b)]) * (atype.bits == 16)
    opcode = f"wgmma.mma_async.sync.aligned.{size}{'.satfinite' * satfinite}.{'.'.join(types)}"
    return Form(f"{opcode} $d, $a, $b, {', '.join(map(str, tail))};", operands, model=model, together=THREADS)


@instruction("sm_90a")
def wgmma_fence() -> Form:
    """Order this thread's use of accumulators and registers of A before the MMAs that follow.

    It goes before the first MMA, and after any other access to those registers. MMAs of one shape that follow
    one another into one accumulator need none between them.
    """
    return Form("wgmma.fence.sync.aligned;", syncs=(Sync("fence", on="async.local"),), together=THREADS)


@instruction("sm_90a")
def wgmma_commit_group() -> Form:
    """Close a group of this warpgroup's MMAs."""
    return Form(
        "wgmma.commit_group.sync.aligned;",
        model=lambda machine: machine.commit(QUEUE),
        syncs=(Sync("commit", on=QUEUE),),
        together=THREADS,
    )


@instruction("sm_90a")
def wgmma_wait_group(pending: int) -> Form:
    """Wait until at most the newest `pending` groups are unfinished. The others' operands may then be used again."""
    require_between("pending", pending, 0, 7, constant=True)
    return Form(
        f"wgmma.wait_group.sync.aligned {pending:d};",
        model=lambda machine: machine.drain(QUEUE, pending),
        syncs=(Sync("drain", on=QUEUE, pending=pending),),
        together=THREADS,
    )
