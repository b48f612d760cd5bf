"""Loads and stores with what `t[i]` lacks: an order, a scope or a cache policy."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import bool_, u8, u32, u64
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.operands import aligned_operand, in_registers, packed_operand, unpacking
from lanewise.isa.record import (
    PTX_SPACES,
    SCOPES,
    Access,
    Form,
    Memory,
    Register,
    instruction,
    require,
    require_one_of,
    scope_targets,
    space_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor

__all__ = ["ld", "prefetch", "st"]

_PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")
_JUNK = 0xA5


def with_l2_hints(name: str, rest: str, cache_hint: str | None, prefetch: int | None = None) -> str:
    """The text of a global access. The hints go between its `name` and the `rest`: its type and operands."""
    require_one_of("cache_hint", cache_hint, (None, *_PRIORITIES))
    require_one_of("prefetch", prefetch, (None, 64, 128, 256))
    size = f".L2::{prefetch}B" if prefetch else ""
    if cache_hint is None:
        return f"{name}{size}{rest};"
    create = f"createpolicy.fractional.L2::{cache_hint}.b64 policy, 1.0;"
    return f"{{ .reg .b64 policy; {create} {name}.L2::cache_hint{size}{rest}, policy; }}"


def run_operand(name: str, tensor: Any, kind: Any, order: str, scope: str) -> tuple[Memory, str, int]:
    """Adjacent elements: the operand, its qualifiers, and the length of the vector that holds them, or 0 for one."""
    space = space_of(name, tensor, PTX_SPACES)
    require_one_of("scope", scope, SCOPES)
    size = tensor.size
    fix = "write t.at(i), or slice it as in t[i:i + 4]"
    require(isinstance(size, int), f"{name} must have a size that is known while compiling; found {tensor!r}", fix)
    require(tensor.shape[-1:] in ((), (size,)), f"{name} must be one run of elements; found {tensor!r}", fix)
    nbytes = size * tensor.dtype.itemsize
    require(nbytes in (2, 4, 8, 16), f"{name} must be 2, 4, 8 or 16 bytes; found {tensor!r}", fix)
    require(tensor.dtype is not bool_, f"{name} cannot be of type bool_", "view it as u8")
    qualifiers = PTX_SPACES[space] if order == "weak" else f"{order}.{scope}.{PTX_SPACES[space]}"
    memory = aligned_operand(name, tensor, Access(kind, space, nbytes=nbytes, align=nbytes, order=order, scope=scope))
    return memory, qualifiers, size if size > 1 else 0


def _transfer(
    verb: str, tensor: Any, order: str | None, scope: str, caches: Collection[str], **hints: Any
) -> tuple[Memory, str, int, str]:
    """What `ld` and `st` share: the operand, the text, the length of the value, and the targets."""
    strong = "acquire" if verb == "ld" else "release"
    nc = hints.get("nc", False)
    cache = hints["cache"]
    l2 = (hints["cache_hint"], hints.get("prefetch"))
    require_one_of("order", order, (None, "weak", "relaxed", strong))
    require_one_of("nc", nc, (False, True))
    require_one_of("cache", cache, (None, *caches, *_PRIORITIES, "no_allocate"))
    require(not nc or cache not in ("lu", "cv"), f'cache="{cache}" does not go with nc')
    order = order or ("weak" if any(hints.values()) else strong)
    require(order == "weak" or not (nc or cache in caches), f'nc and cache operators do not go with order="{order}"')
    name, kind = ("src", "read") if verb == "ld" else ("dst", "write")
    memory, qualifiers, length = run_operand(name, tensor, kind, order, scope)
    memory = replace(memory, access=replace(memory.access, coherent=not nc))
    require(tensor.space == "global" or not any(hints.values()), f"caches serve only global memory; found {tensor!r}")

    operator = f".{cache}" * (cache in caches)
    priority = f".L1::{cache}" * (cache not in (None, *caches))
    unit, count = in_registers(tensor.dtype, length)
    rest = f".v{count}" * (count > 1) + f".b{unit.bits} " + ("$value, [$src]" if verb == "ld" else "[$dst], $value")
    text = with_l2_hints(f"{verb}.{qualifiers}{operator}{'.nc' * nc}{priority}", rest, *l2)
    needs_ampere = l2[0] is not None or l2[1] == 256
    return memory, text, length, "sm_80+" if needs_ampere and scope != "cluster" else scope_targets(scope)


@unpacking(like="src")
def ld(
    src: Tensor,
    *,
    order: str | None = None,
    scope: str = "gpu",
    nc: bool = False,
    cache: str | None = None,
    cache_hint: str | None = None,
    prefetch: int | None = None,
) -> Form:
    """Read one element, or a run of up to 16 bytes as a vector. Unlike `t[i]`, it is read again each time.

    `order` is "acquire" or "relaxed" for elements that other threads may be writing, or "weak" as for `t[i]`. It is
    "acquire" by default, and "weak" with any of these modifiers, which are for global memory:

    - `nc`: use the non-coherent cache. Nothing may write the data while the kernel runs.
    - `cache`: an operator ("ca", "cg", "cs" for streaming, "lu", "cv"), or a priority in L1 ("no_allocate",
      "evict_first", "evict_last", "evict_normal", "evict_unchanged"). Operators and `nc` are always weak.
    - `cache_hint`: one of those "evict_" priorities in L2, from sm_80.
    - `prefetch`: bring 64, 128 or, from sm_80, 256 bytes into L2.
    """
    operators = ("ca", "cg", "cs", "lu", "cv")
    hints = {"nc": nc, "cache": cache, "cache_hint": cache_hint, "prefetch": prefetch}
    memory, text, length, targets = _transfer("ld", src, order, scope, operators, **hints)
    unit, count = in_registers(src.dtype, length)

    def model(machine: Machine, src: Cells) -> Array:
        return src.read(unit) if count else src.read(unit)[:, 0]

    polls = memory.access.order != "weak"
    return Form(text, {"src": memory}, {"value": (unit, count)}, model, polls=polls, targets=targets)


@instruction()
def st(
    dst: Tensor,
    value: Scalar,
    *,
    order: str | None = None,
    scope: str = "gpu",
    cache: str | None = None,
    cache_hint: str | None = None,
) -> Form:
    """Write one element, or a run of up to 16 bytes.

    `order` is "release" or "relaxed" for elements that other threads may be reading, or "weak" as for `t[i]`. It is
    "release" by default, and "weak" with `cache` or `cache_hint`. Those are as for `ld`, but the operators are "wb",
    "cg", "cs" for streaming, and "wt".
    """
    operators = ("wb", "cg", "cs", "wt")
    memory, text, length, targets = _transfer("st", dst, order, scope, operators, cache=cache, cache_hint=cache_hint)
    operands: dict[str, Register | Memory] = {"dst": memory, "value": packed_operand("value", value, dst.dtype, length)}
    return Form(text, operands, model=lambda machine, dst, value: dst.write(value), targets=targets)


@instruction()
def prefetch(src: Tensor, *, level: str = "L2", cache_hint: str | None = None) -> Form:
    """Bring the cache line of a global tensor's first element into "L1" or "L2". A bad address is no fault.

    In L2, from sm_80, `cache_hint` may be "evict_last" or "evict_normal".
    """
    require_one_of("level", level, ("L1", "L2"))
    require_one_of("cache_hint", cache_hint, (None, "evict_last", "evict_normal") if level == "L2" else (None,))
    return Form(
        f"prefetch.global.{level}{f'::{cache_hint}' if cache_hint else ''} [$src];",
        {"src": Memory(src, Access("none", "global"))},
        volatile=True,
        targets="sm_80+" if cache_hint else "sm_75+",
    )


@instruction()
def ld_around(src: Tensor, size: Scalar, base: Scalar, has_low: Scalar, has_high: Scalar) -> Form:
    """The two aligned chunks of 16 bytes from the address `base`, for the sake of the first `size` bytes of `src`.

    Their other bytes may be anything. A chunk is loaded only if its flag says that it has one of those: it then lies in
    the same page, and cannot fault. Tiles use this for rows at odd addresses; it is no part of `nv`.
    """
    operands: dict[str, Register | Memory] = {
        "src": Memory(src, Access("read", "global", nbytes=16)),
        "size": Register(size, u32),
        "base": Register(base, u64),
        "has_low": Register(has_low, bool_),
        "has_high": Register(has_high, bool_),
    }

    def model(machine: Machine, src: Cells, size: Array, base: Array, has_low: Array, has_high: Array) -> Any:
        places = np.arange(32) - (src.address - base).astype(np.int64)[:, None]
        is_wanted = (places >= 0) & (places < size[:, None])
        is_loaded = np.stack([has_low, has_high], axis=1)
        if (base % 16).any() or (is_loaded != is_wanted.reshape(-1, 2, 16).any(axis=2)).any():
            machine.report("misaligned", "these are not the chunks that hold the bytes")
        octets = np.take_along_axis(src.read(u8, size), places.clip(0, 15), axis=1)
        return tuple(np.where(is_wanted, octets, np.uint8(_JUNK)).view(np.uint32).T)

    words = [f"$word{i}" for i in range(8)]
    clear = " ".join(f"mov.b32 {word}, 0;" for word in words)  # or they would be live from the kernel's start
    low = f"@$has_low ld.global.v4.b32 {{{', '.join(words[:4])}}}, [$base];"
    high = f"@$has_high ld.global.v4.b32 {{{', '.join(words[4:])}}}, [$base+16];" * (has_high is not False)
    return Form(f"{clear} {low} {high}", operands, {word[1:]: u32 for word in words}, model)
