"""`lw.mma` by AMD's MFMA instructions."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from lanewise.frontend.scalars.values import Value, Vector, known
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.trace import current
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, e2m1, e8m0, f32, i32, u32
from lanewise.isa.cdna.matrices import KINDS, SCALED_FORMATS, SCALED_ITEMS, SIDES, Shape, mfma, mfma_scale, shape_of
from lanewise.isa.cdna.record import WAVE
from lanewise.layout import Layout, mfma_layout
from lanewise.tiles.mma.backend import Matrix, MmaBackend, Scales, is_tiled_by, operand_fragments, warp_grids

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator


def _is_b(operand: str) -> bool:
    return operand in ("b", "b_scale")


class Mfma(MmaBackend):
    """Each wave works on fragments in its registers. Unless `atom` says, by the largest instruction that fits."""

    options = ("atom", "warps")

    def __init__(self, acc: Accumulator, atom: Shape | None = None, warps: tuple[int, int] | None = None) -> None:
        target = current().target
        self.a_type, self.b_type = acc.inputs
        inputs = str(self.a_type) if self.a_type is self.b_type else f"{self.a_type} and {self.b_type}"
        atoms = [shape_of(side, items) for side in SIDES for items in self._items()]
        if not atoms:
            raise CompileError(f"{target.name} has no such MFMA instruction for {inputs}")
        if atom is not None and not (isinstance(atom, tuple) and atom in atoms):
            raise CompileError(f"for {inputs} on {target.name}, atom must be one of {atoms}; found {atom!r}")
        c_type = f32 if self.a_type.is_float else i32
        if acc.dtype is not c_type:
            raise CompileError(f"MFMA accumulates {inputs} in {c_type}; found {acc.dtype}")

        waves, spare_threads = divmod(acc.group.size, WAVE)
        choices = itertools.product([atom] if atom else atoms, warp_grids(waves, acc.shape, warps))
        fitting = [(shape, grid) for shape, grid in choices if is_tiled_by(acc.shape, grid, shape[0], shape[1])]
        if spare_threads or not fitting:
            side = atom[0] if atom else min(SIDES)
            as_waves = f" as {warps} waves" if warps else ""
            raise CompileError(
                f"{acc.group!r} cannot share an MMA of the shape {acc.shape}{as_waves}",
                f"give each whole wave a multiple of {side} × {side}",
            )
        self.atom, self.warps = fitting[0]
        self.atom_k = self.atom[2]

    def _items(self) -> list[int]:
        """The numbers of elements that a lane can give to one instruction, the most first."""
        for mixable, kinds in KINDS.items():
            if self.a_type in mixable and self.b_type in mixable:
                return [items for items, (targets, *_) in reversed(kinds.items()) if current().target.matches(targets)]
        return []

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        dtype = self.b_type if _is_b(operand) else self.a_type
        return mfma_layout(operand, shape, self.atom, dtype.bits, self.warps)

    def mma(self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, fence: bool) -> None:
        self._issue_all(acc, {"a": a, "b": b}, accumulate, mfma)

    def _issue_all(
        self, acc: Accumulator, operands: dict[str, Matrix], accumulate: Value | bool, issue: Callable[..., Vector]
    ) -> None:
        """`operands` are "a" and "b", and perhaps "a_scale" and "b_scale", which are cut up in the same way."""
        m, n = acc.shape
        side = self.atom[0]
        warps_m, warps_n = self.warps
        atoms_m = m // (side * warps_m)
        atoms_n = n // (side * warps_n)
        steps = operands["a"].shape[1] // self.atom_k
        c_cells = acc.cells.reshape(atoms_m * atoms_n, -1)

        def fragments_of(name: str, step: int) -> list[Vector]:
            matrix = operands[name]
            rows, columns = matrix.shape
            if _is_b(name):
                shape = rows // steps, columns
                return operand_fragments(acc, name, matrix.tile(shape, (step, 0)), self.layout(name, shape), atoms_n)
            shape = rows, columns // steps
            return operand_fragments(acc, name, matrix.tile(shape, (0, step)), self.layout(name, shape), atoms_m)

        c = [cells.load(mask=accumulate) for cells in c_cells]
        for step in range(steps):
            fragments = {name: fragments_of(name, step) for name in operands}
            for i, j in itertools.product(range(atoms_m), range(atoms_n)):
                own = {name: fragments[name][j if _is_b(name) else i] for name in operands}
                index = i * atoms_n + j
                c[index] = issue(**own, c=c[index], shape=self.atom, atype=self.a_type, btype=self.b_type)
        for cells, fragment in zip(c_cells, c, strict=True):
            cells.store(fragment)


class ScaledMfma(Mfma):
    """An operand of e2m1 comes as bytes, each with two that are adjacent along K."""

    def __init__(self, acc: Accumulator, atom: Shape | None = None, warps: tuple[int, int] | None = None) -> None:
        super().__init__(acc, atom, warps)
        a_packing = 2 if self.a_type is e2m1 else 1
        b_packing = 2 if self.b_type is e2m1 else 1
        self.packing = a_packing, b_packing
        self.atom_k //= a_packing

    def _items(self) -> list[int]:
        has_formats = self.a_type in SCALED_FORMATS and self.b_type in SCALED_FORMATS
        return [SCALED_ITEMS] if has_formats and current().target.matches(mfma_scale.targets) else []

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        side, _, k = self.atom
        a_packing, b_packing = self.packing
        k_per_byte = {"a": a_packing, "b": b_packing, "c": a_packing, "a_scale": SCALED_ITEMS, "b_scale": SCALED_ITEMS}
        atom_in_bytes = side, side, k // k_per_byte[operand]
        return mfma_layout(operand.removesuffix("_scale"), shape, atom_in_bytes, 8, self.warps)

    def mma(self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, fence: bool) -> None:
        self.scaled_mma(acc, a, b, accumulate, (None, None))

    def scaled_mma(self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, scales: Scales) -> None:
        m, n = acc.shape
        a_packing, _ = self.packing
        scales_per_row = a.shape[1] * a_packing // SCALED_ITEMS
        a_shape = m, scales_per_row
        b_shape = n, scales_per_row
        is_pair = isinstance(scales, tuple) and len(scales) == 2
        if not (is_pair and _is_scale(scales[0], a_shape) and _is_scale(scales[1], b_shape)):
            raise CompileError(
                f"scales must be e8m0 tensors of the shapes {a_shape} and {b_shape}, or None; found {scales!r}"
            )
        a_scale, b_scale = scales
        operands = {"a": a, "b": b}
        if a_scale is not None:
            operands["a_scale"] = a_scale
        if b_scale is not None:
            operands["b_scale"] = b_scale.T
        self._issue_all(acc, operands, accumulate, _issue_scaled)


def _is_scale(scale: Tensor | None, shape: tuple[int, int]) -> bool:
    if scale is None:
        return True
    return isinstance(scale, Tensor) and scale.dtype is e8m0 and tuple(map(known, scale.shape)) == shape


def _issue_scaled(
    a: Vector,
    b: Vector,
    c: Vector,
    a_scale: Vector | None = None,
    b_scale: Vector | None = None,
    *,
    shape: Shape,
    atype: DType,
    btype: DType,
) -> Vector:
    """`amd.mfma_scale` on fragments of bytes. That of a scale has one element."""
    a_factor = None if a_scale is None else a_scale[0]
    b_factor = None if b_scale is None else b_scale[0]
    d: Vector = mfma_scale(a.view(u32), b.view(u32), c, a_factor, b_factor, shape=shape, atype=atype, btype=btype)
    return d
