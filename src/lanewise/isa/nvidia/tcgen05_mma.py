"""`tcgen05.mma`: one thread starts an MMA whose accumulator is in tensor memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType, bf16, bool_, e2m1, e4m3, e5m2, e8m0, f16, f32, i8, i32, u8
from lanewise.isa.machine import Area, Machine
from lanewise.isa.nvidia.matrices import K_BYTES, numbers, require_flags, require_triple
from lanewise.isa.nvidia.tcgen05_operands import (
    BAND,
    LANES,
    TARGETS,
    WARP,
    address_operand,
    descriptor_operand,
    from_shared,
    group_of,
    halves,
    is_address,
)
from lanewise.isa.record import Form, Memory, Register, constant_of, instruction, require, require_one_of

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor

__all__ = ["tcgen05_mma"]

# The types of A and B that may be mixed: their kind, and the types of D.
_FAMILIES = {
    (f16,): ("f16", (f32, f16)),
    (bf16,): ("f16", (f32,)),
    (f32,): ("tf32", (f32,)),
    (e4m3, e5m2): ("f8f6f4", (f32, f16)),
    (i8, u8): ("i8", (i32,)),
    (e2m1,): ("mxf4", (f32,)),
}
_SCALED = {("f8f6f4", e8m0, 32): "mxf8f6f4", ("mxf4", e8m0, 32): "mxf4"}  # by the scales' type and block
_SCALED |= {("mxf4", e8m0, 16): "mxf4nvf4", ("mxf4", e4m3, 16): "mxf4nvf4"}
_INPUT_CODES = {f16: 0, bf16: 1, f32: 2, e4m3: 0, e5m2: 1, u8: 0, i8: 1, e2m1: 1}
_SUM_CODES = {f16: 0, f32: 1, i32: 2}


@dataclass(frozen=True)
class _Mma:
    shape: tuple[int, int, int]
    atype: DType
    btype: DType
    dtype: DType
    group: int
    trans_a: bool
    trans_b: bool
    negate_a: bool
    negate_b: bool
    satfinite: bool
    scale_type: DType | None
    scale_block: int
    scale_ids: tuple[int, int]

    @property
    def rows(self) -> int:
        """In each block."""
        return self.shape[0] // self.group

    @property
    def descriptor(self) -> int:
        fields = {3: self.satfinite, 7: _INPUT_CODES[self.atype], 10: _INPUT_CODES[self.btype]}
        fields |= {13: self.negate_a, 14: self.negate_b, 15: self.trans_a, 16: self.trans_b}
        fields |= {17: self.shape[1] >> 3, 24: self.shape[0] >> 4, 4: _SUM_CODES[self.dtype]}
        if self.scale_type:
            fields |= {4: self.scale_ids[1], 23: self.scale_type is e8m0, 29: self.scale_ids[0]}
        return sum(value << bit for bit, value in fields.items())

    def require_shape(self) -> None:
        m, n, k = self.shape
        depth = 8 * K_BYTES // self.atype.bits
        require(k == depth, f"for {self.atype}, K is {depth}; found {k}")
        heights = (LANES,) if self.scale_type else (LANES // 2, LANES)
        require_one_of(f"with cta_group={self.group}, M", m, [height * self.group for height in heights])
        is_coarse = self.atype.is_integer and (n > 32 or self.group == 2)
        step = (16 if is_coarse or (self.trans_b and self.atype.bits == 8) else 8) * self.group
        require(0 < n <= 256 and n % step == 0, f"N must here be a multiple of {step}, up to 256; found {n}")

    def _lanes(self, start: int) -> Array:
        """Of the rows of A and D. 64 rows take half of each quarter, unless a pair folds N into the upper lanes."""
        row = np.arange(LANES if self.group == 2 else self.rows)
        return (start >> 16) + (row if len(row) == LANES else row // BAND * WARP + row % BAND)

    def _scales(self, machine: Machine, row: int, start: int, half: int | None, side: int, chain: object) -> Array:
        """Shaped [quarters, M or N, K]: each quarter of the lanes has its own copy."""
        count = (self.rows, self.shape[1])[side]
        first = self.scale_ids[side]
        area = Area("mma", np.arange(LANES) + (start >> 16), start & 0xFFFF, -(-count // WARP), half, chain)
        octets = np.ascontiguousarray(machine.tensor_memory.read(row, area)).view(np.uint8).reshape(4, WARP, -1, 4)
        octets = octets.swapaxes(1, 2).reshape(4, -1, 4)[:, :count, first : first + self.shape[2] // self.scale_block]
        assert self.scale_type
        scales = numbers(octets & 127 if self.scale_type is e4m3 else octets, self.scale_type)
        return scales.astype(np.float64).repeat(self.scale_block, axis=2)

    def _add(self, machine: Machine, row: int, area: Area, product: Array, keeps: bool) -> None:
        total = product.astype(np.int64 if self.dtype is i32 else np.float32, copy=False)
        if keeps:
            old = machine.tensor_memory.read(row, area)
            total = total + (old.astype(np.uint16) if self.dtype is f16 else old).view(self.dtype.numpy)
        total = (np.clip(total, i32.lowest, i32.highest) if self.satfinite else total).astype(self.dtype.numpy)
        machine.tensor_memory.write(row, area, total.view(np.uint16 if self.dtype is f16 else np.uint32))

    def model(self, machine: Machine, d: Array, a: Array, b: Array, keeps: Array, *scales: Array) -> None:
        size = self.atype.itemsize
        n = self.shape[1]
        blocks = halves(self.group)
        parts = [from_shared(machine, "b", b, n // self.group, K_BYTES, size * self.trans_b, half) for half in blocks]
        right = numbers(np.concatenate(parts, axis=1), self.btype)
        is_held = a.dtype == np.uint32
        if is_held and (a >> 16 != d >> 16).any():
            machine.report("misaligned", "a and d must start on the same lane of tensor memory")
        for half in blocks:
            left = a if is_held else from_shared(machine, "a", a, self.rows, K_BYTES, size * self.trans_a, half)
            for row, start in enumerate(d.tolist()):
                x = left[row]
                y = right[row]
                chain = (start, self.shape)
                lanes = self._lanes(start)
                if is_held:
                    area = Area("mma", lanes, int(x) & 0xFFFF, K_BYTES // 4, half, chain)
                    x = np.ascontiguousarray(machine.tensor_memory.read(row, area)).view(np.uint8)
                x = numbers(x, self.atype)
                if scales:
                    by_row, by_column = (
                        self._scales(machine, row, int(scales[i][row]), half, i, chain) for i in (0, 1)
                    )
                    x = x.reshape(4, WARP, -1) * by_row.reshape(4, 4, WARP, -1)[range(4), range(4)]
                    y = y * by_column
                product = (x @ y.mT).reshape(self.rows, n)
                if len(lanes) > self.rows:
                    product = np.concatenate(np.split(product, 2, axis=1))
                area = Area("mma", lanes, start & 0xFFFF, product.shape[1], half, chain)
                self._add(machine, row, area, -product if self.negate_a != self.negate_b else product, keeps[row])


@instruction(TARGETS)
def tcgen05_mma(
    d: Tensor | Scalar,
    a: Tensor | Scalar,
    b: Scalar,
    enable_input_d: Scalar = True,
    *,
    shape: tuple[int, int, int],
    atype: DType,
    btype: DType | None = None,
    dtype: DType | None = None,
    cta_group: int | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    negate_a: bool = False,
    negate_b: bool = False,
    satfinite: bool = False,
    scales: tuple[Any, Any] | None = None,
    scale_type: DType = e8m0,
    scale_block: int = 32,
    scale_ids: tuple[int, int] = (0, 0),
) -> Form:
    """One thread starts `d = a @ b + d`, or `d = a @ b` where `enable_input_d` is false. It ends at a commit.

    `d` is in tensor memory, `b` is a descriptor, and `a` is either. `shape` is (M, N, K): M is 64 or 128 for each block
    of `cta_group`, and K spans 32 bytes. In a pair, each block has its own rows of `a` and `d`, and half of `b`'s N.
    The types are f16, bf16, f32 (read as tf32), any pair of e4m3 and e5m2, any pair of i8 and u8, or e2m1. `dtype` is
    that of the accumulator: f32 or i32 by default, or f16 in the low half of each column. `trans_a` and `trans_b` mean
    MN-major, for 8- and 16-bit types. Integer accumulators wrap unless `satfinite`.

    `scales` are the places in tensor memory of the factors of `a` and `b`, one for every `scale_block` elements along
    K, from the bytes `scale_ids` of each column on. 8-bit floats may have e8m0 for 32. e2m1 must have that, or e8m0 or
    e4m3 for 16.
    """
    require_one_of("atype", atype, [x for family in _FAMILIES for x in family])
    family = next(family for family in _FAMILIES if atype in family)
    kind, d_types = _FAMILIES[family]
    group = group_of(cta_group, d, a)
    require_one_of(f"with {atype}, btype", btype or atype, family)
    require_one_of(f"with {atype}, dtype", dtype or d_types[0], d_types if scales is None else d_types[:1])
    require_triple(shape)
    require_flags(atype, trans_a=trans_a, trans_b=trans_b, negate_a=negate_a, negate_b=negate_b, satfinite=satfinite)
    require(atype.bits in (8, 16) or not (trans_a or trans_b), f"only 8- and 16-bit types transpose; found {atype}")

    is_held = is_address(a)
    require(not (is_held and trans_a), "trans_a needs a in shared memory")
    require(not is_held or (group, shape[0]) != (2, LANES), "in a pair with M = 128, a must be in shared memory")
    operands: dict[str, Register | Memory] = {
        "d": address_operand("d", d),
        "a": address_operand("a", a) if is_held else descriptor_operand("a", a),
        "b": descriptor_operand("b", b),
        "keeps": Register(bool(known) if (known := constant_of(enable_input_d)) is not None else enable_input_d, bool_),
    }
    if scales is None:
        require(atype is not e2m1, "an MMA of e2m1 needs scales")
    else:
        require(isinstance(scales, tuple) and len(scales) == 2, f"scales must be a pair; found {scales!r}")
        require_one_of("scale_type", scale_type, (e8m0, e4m3))
        require_one_of("scale_block", scale_block, (16, 32))
        require(
            (kind, scale_type, scale_block) in _SCALED, f"{atype} has no {scale_type} scale for every {scale_block}"
        )
        kind = f"{_SCALED[kind, scale_type, scale_block]}.block_scale.block{scale_block}"
        require(isinstance(scale_ids, tuple) and len(scale_ids) == 2, f"scale_ids must be a pair; found {scale_ids!r}")
        for first in scale_ids:
            require_one_of("each of scale_ids", first, range(0, 4, 8 * K_BYTES // atype.bits // scale_block))
        operands |= {f"scale_{x}": address_operand("each of scales", at) for x, at in zip("ab", scales, strict=True)}
    scaling = scale_type if scales is not None else None, scale_block, scale_ids
    mma = _Mma(
        shape,
        atype,
        btype or atype,
        dtype or d_types[0],
        group,
        trans_a,
        trans_b,
        negate_a,
        negate_b,
        satfinite,
        *scaling,
    )
    mma.require_shape()
    places = f"[$d], {'[$a]' if is_held else '$a'}, $b, {mma.descriptor:#x}"
    return Form(
        f"tcgen05.mma.cta_group::{group}.kind::{kind} {places}, {'[$scale_a], [$scale_b], ' * bool(scales)}$keeps;",
        operands,
        model=lambda machine, **given: mma.model(machine, *given.values()),
        cta_group=group,
        targets="sm_100a sm_110a" if atype.is_integer else TARGETS,
    )
