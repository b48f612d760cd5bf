"""`lw.mma` by AMD's MFMA instructions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lanewise.frontend.scalars.values import known
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.trace import current
from lanewise.ir.source import CompileError
from lanewise.ir.types import e2m1, e8m0, f32, i32, u32
from lanewise.isa.cdna.matrices import KINDS, SCALED_FORMATS, SCALED_ITEMS, SIDES, mfma, mfma_scale, shape_of
from lanewise.isa.cdna.record import WAVE
from lanewise.layout import Layout, mfma_layout
from lanewise.tiles.mma.backend import MmaBackend, operand_registers

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator


class Mfma(MmaBackend):
    """Each wave multiplies what it holds in registers. Unless `atom` says, by the largest instruction that fits."""

    options = ("atom", "warps")

    def __init__(self, acc: Accumulator, atom: Any = None, warps: tuple[int, int] | None = None) -> None:
        target = current().target
        count = acc.group.size // WAVE
        m, n = acc.shape
        inputs = " and ".join(dict.fromkeys(map(str, acc.inputs)))
        atoms = [shape_of(side, items) for side in SIDES for items in self._items(acc)]
        if not atoms:
            raise CompileError(f"{target.name} has no such MFMA instruction for {inputs}")
        if atom is not None and not (isinstance(atom, tuple) and atom in atoms):
            raise CompileError(f"for {inputs} on {target.name}, atom must be one of {atoms}; found {atom!r}")
        if acc.dtype is not (sums := f32 if acc.inputs[0].is_float else i32):
            raise CompileError(f"MFMA adds products of {inputs} in {sums}; found {acc.dtype}")
        splits = [(i, count // i) for i in range(count, 0, -1) if count % i == 0 and warps in (None, (i, count // i))]
        splits.sort(key=lambda split: m // split[0] + n // split[1])  # the first loads the least
        ways = itertools.product([atom] if atom else atoms, splits)
        found = next(((x, (i, j)) for x, (i, j) in ways if m % (x[0] * i) == 0 and n % (x[1] * j) == 0), None)
        if acc.group.size % WAVE or not found:
            side = atom[0] if atom else min(SIDES)
            raise CompileError(
                f"{acc.group!r} cannot share a product of the shape {acc.shape}" + f" as {warps} waves" * bool(warps),
                f"give each whole wave a multiple of {side} × {side}",
            )
        self.atom, self.warps = found
        self.inputs = acc.inputs
        self.depth = self.atom[2]

    def _items(self, acc: Accumulator) -> list[int]:
        """The numbers of elements that a lane can give to one instruction, the most first."""
        kinds = next((kinds for mixable, kinds in KINDS.items() if set(acc.inputs) <= set(mixable)), {})
        return [items for items, (targets, *_) in reversed(kinds.items()) if current().target.matches(targets)]

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        found: Layout = mfma_layout(operand, shape, self.atom, self.inputs[operand == "b"].bits, self.warps)
        return found

    def multiply(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, fence: bool) -> None:
        self._add(acc, {"a": a, "b": b}, accumulate, mfma)

    def _add(self, acc: Accumulator, operands: dict[str, Any], accumulate: Any, issue: Callable[..., Any]) -> None:
        """`operands` are "a" and "b", and perhaps more whose names begin so, which are cut up in the same way."""
        counts = [n // (self.atom[0] * warps) for n, warps in zip(acc.shape, self.warps, strict=True)]
        steps = operands["a"].shape[1] // self.depth
        places = acc.cells.reshape(math.prod(counts), -1)

        def fragments(name: str, step: int) -> list[Any]:
            is_b = name[0] == "b"
            rows, columns = operands[name].shape
            shape, index = ((rows // steps, columns), (step, 0)) if is_b else ((rows, columns // steps), (0, step))
            return operand_registers(
                acc, name, operands[name].tile(shape, index), self.layout(name, shape), counts[is_b]
            )

        sums = [cells.load(mask=accumulate) for cells in places]
        for step in range(steps):
            held = {name: fragments(name, step) for name in operands}
            for i, place in enumerate(itertools.product(*map(range, counts))):
                own = {name: pieces[place[name[0] == "b"]] for name, pieces in held.items()}
                sums[i] = issue(**own, c=sums[i], shape=self.atom, atype=self.inputs[0], btype=self.inputs[1])
        for cells, c in zip(places, sums, strict=True):
            cells.store(c)


class ScaledMfma(Mfma):
    """An operand of e2m1 comes as bytes, each with two that are adjacent along K."""

    def __init__(self, acc: Accumulator, **options: Any) -> None:
        super().__init__(acc, **options)
        self.packing = (1 + (self.inputs[0] is e2m1), 1 + (self.inputs[1] is e2m1))
        self.depth //= self.packing[0]

    def _items(self, acc: Accumulator) -> list[int]:
        return [SCALED_ITEMS] * (
            set(acc.inputs) <= set(SCALED_FORMATS) and current().target.matches(mfma_scale.targets)
        )

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        side, _, depth = self.atom
        is_scale = operand.endswith("_scale")
        atom = side, side, depth // (SCALED_ITEMS if is_scale else self.packing[operand == "b"])
        found: Layout = mfma_layout(operand[0], shape, atom, 8, self.warps)
        return found

    def multiply(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, fence: bool) -> None:
        self.multiply_scaled(acc, a, b, accumulate, (None, None))

    def multiply_scaled(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, scales: Any) -> None:
        shapes = [(n, a.shape[1] * self.packing[0] // SCALED_ITEMS) for n in acc.shape]
        is_pair = isinstance(scales, tuple) and len(scales) == 2
        if not is_pair or not all(
            x is None or (isinstance(x, Tensor) and x.dtype is e8m0 and tuple(map(known, x.shape)) == shape)
            for x, shape in zip(scales, shapes, strict=True)
        ):
            raise CompileError(
                f"scales must be e8m0 tensors of the shapes {shapes[0]} and {shapes[1]}, or None; found {scales!r}"
            )
        given = {"a": a, "b": b, "a_scale": scales[0], "b_scale": None if scales[1] is None else scales[1].T}

        def issue(a: Any, b: Any, c: Any, a_scale: Any = None, b_scale: Any = None, **modifiers: Any) -> Any:
            a_scale, b_scale = (None if scale is None else scale[0] for scale in (a_scale, b_scale))
            return mfma_scale(a.view(u32), b.view(u32), c, a_scale, b_scale, **modifiers)

        self._add(acc, {name: x for name, x in given.items() if x is not None}, accumulate, issue)
