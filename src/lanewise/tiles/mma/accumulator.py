"""Matrix products on the tensor cores: an accumulator, and `mma`, which adds a product to it."""

from __future__ import annotations

import operator
from typing import Any

from lanewise.frontend.scalars.values import Fixed, as_dtype, known, truth
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import static_shape
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, e2m1, u8
from lanewise.isa.cdna.matrices import mfma, mfma_scale
from lanewise.isa.nvidia.mma import mma_sync
from lanewise.isa.nvidia.tcgen05_mma import tcgen05_mma
from lanewise.isa.nvidia.wgmma import wgmma_mma_async
from lanewise.layout import Layout
from lanewise.tiles.groups import Group
from lanewise.tiles.mma.backend import MmaBackend
from lanewise.tiles.mma.mfma import Mfma, ScaledMfma
from lanewise.tiles.mma.mma_sync import MmaSync
from lanewise.tiles.mma.tcgen05 import Tcgen05
from lanewise.tiles.mma.wgmma import Wgmma
from lanewise.tiles.tile.core import Tile

BACKENDS: dict[Any, Any] = {  # by the instruction that `using` names
    mma_sync: MmaSync,
    wgmma_mma_async: Wgmma,
    tcgen05_mma: Tcgen05,
    mfma: Mfma,
    mfma_scale: ScaledMfma,
}


class Accumulator(Fixed):
    """Registers of `group` that products of the shape (M, N) are added to. They start uninitialised.

    `using` is an instruction such as `nv.mma_sync`, and `inputs` the type of both operands, or a pair. For `mma_sync`,
    `warps` says how many lie along M and along N. With `at`, a `lw.local` array such as another accumulator's `cells`,
    it takes the first registers of that. `amd.mfma` takes `warps` too, and `atom`, the shape of one instruction.
    For `nv.tcgen05_mma` the sums are in the tensor memory `at`.
    """

    def __init__(
        self,
        group: Group,
        dtype: DType,
        shape: tuple[int, int],
        *,
        using: Any,
        inputs: DType | tuple[DType, DType],
        at: Tensor | None = None,
        **options: Any,
    ) -> None:
        self.group = group
        """The threads that multiply."""
        self.dtype = as_dtype(dtype)
        """The type of the sums."""
        self.shape: Any = static_shape(shape)
        """(M, N)."""
        self.inputs = tuple(map(as_dtype, inputs if isinstance(inputs, tuple) else (inputs, inputs)))
        """The types of the two operands."""
        if using not in BACKENDS:
            raise CompileError(f"using must be one of {', '.join(map(repr, BACKENDS))}; found {using!r}")
        options = {name: value for name, value in options.items() if value is not None}
        if unknown := [name for name in options if name not in BACKENDS[using].options]:
            raise CompileError(f"an accumulator using {using!r} has no option `{unknown[0]}`", "leave it out")
        fewest = 4 if using in (tcgen05_mma, mfma_scale) else 8
        if [fewest <= x.bits <= 32 for x in self.inputs] != [True, True]:
            raise CompileError(f"inputs must be a type of {fewest} to 32 bits, or a pair of them; found {inputs!r}")
        if not isinstance(group, Group) or group.blocks > 1 or len(self.shape) != 2:
            raise CompileError(f"an accumulator takes a group within a block and (M, N); found {group!r} and {shape}")
        self._backend: MmaBackend = BACKENDS[using](self, **options)
        self.cells = self._backend.allocate(self, at)
        """The calling thread's sums as a `lw.local` array, or for tcgen05 their tensor memory."""
        self.layout: Layout = self._backend.layout("c", self.shape)
        """The layout of the tile that `load` gives."""

    def a_layout(self, k: int) -> Layout:
        """The layout that a tile of the shape (M, k) needs to be the first operand."""
        found: Layout = self._backend.layout("a", (self.shape[0], operator.index(k)))
        return found

    def b_layout(self, k: int) -> Layout:
        """The layout that a tile of the shape (k, N) needs to be the second operand."""
        found: Layout = self._backend.layout("b", (operator.index(k), self.shape[1]))
        return found

    def load(self) -> Tile:
        """The sums. After a wgmma, wait for it first."""
        return self._backend.load(self)

    def store(self, value: Any) -> None:
        """Replace the sums by a number, or by a tile that broadcasts to them."""
        if isinstance(value, Tensor) and value.ndim and value.space != "local":
            raise CompileError(
                f"an accumulator's store sets its sums, from a number or a tile; found {value!r}",
                "to write the sums to memory, call acc.load().store(view)",
            )
        self._backend.store(self, value)

    def __repr__(self) -> str:
        return f"an accumulator of {self.dtype}{list(self.shape)}"


def mma(
    acc: Accumulator,
    a: Tensor | Tile,
    b: Tensor | Tile,
    *,
    accumulate: Any = True,
    fence: bool = True,
    scales: Any = None,
) -> None:
    """`acc += a @ b`, or `acc = a @ b` where `accumulate` is false, on tensors or tiles of the shapes (M, K), (K, N).

    For wgmma it fences, starts the instructions and commits one group. It never waits. `fence=False` is for a product
    that directly follows another into the same registers, with both operands in shared memory.

    For tcgen05 one thread calls it, and later commits. `scales` are those of `a` and `b` in tensor memory, and operands
    of e2m1 are tensors of u8. They are for `amd.mfma_scale` too, whose `scales` are tensors of (M or N, K / 32).
    """
    if not isinstance(acc, Accumulator) or not all(isinstance(x, Tensor | Tile) and x.ndim == 2 for x in (a, b)):
        raise CompileError(f"mma takes an accumulator and two matrices; found {acc!r}, {a!r} and {b!r}")
    m, k = map(known, a.shape)
    depth, n = map(known, b.shape)
    multiple = acc._backend.depth
    columns = acc.shape[1] // acc._backend.b_parts
    a_packing, b_packing = acc._backend.packing
    if (m, n) != (acc.shape[0], columns) or not k or k % multiple or depth != k * a_packing // b_packing:
        b_rows = "K" if a_packing == b_packing else "2 K" if a_packing > b_packing else "K / 2"
        raise CompileError(
            f"{acc!r} takes matrices of ({acc.shape[0]}, K) and ({b_rows}, {columns}), where K is a compile-time "
            f"multiple of {multiple}; found {a!r} and {b!r}",
            "cut windows with .tile, and pass b.T if b is kept as [N, K]",
        )
    if [a.dtype, b.dtype] != (stored := [u8 if x is e2m1 else x for x in acc.inputs]):
        raise CompileError(f"{acc!r} takes {stored[0]} and {stored[1]}; found {a.dtype} and {b.dtype}")
    if acc._backend.is_collective:
        acc.group._require_active()
    if scales is None:
        acc._backend.multiply(acc, a, b, truth(accumulate), fence)
    else:
        acc._backend.multiply_scaled(acc, a, b, truth(accumulate), scales)
