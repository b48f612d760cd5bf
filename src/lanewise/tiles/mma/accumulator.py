"""Matrix multiply-accumulate on the tensor cores: an `Accumulator`, and `mma`, which adds `a @ b` to it."""

from __future__ import annotations

import operator

from lanewise.frontend.scalars.values import Fixed, Scalar, as_dtype, known, truth
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import static_shape
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, e2m1, u8
from lanewise.isa.cdna.matrices import mfma, mfma_scale
from lanewise.isa.nvidia.mma import mma_sync
from lanewise.isa.nvidia.tcgen05_mma import tcgen05_mma
from lanewise.isa.nvidia.wgmma import wgmma_mma_async
from lanewise.isa.record import Instruction
from lanewise.layout import Layout
from lanewise.tiles.groups import Group
from lanewise.tiles.mma.backend import MmaBackend, Scales
from lanewise.tiles.mma.mfma import Mfma, ScaledMfma
from lanewise.tiles.mma.mma_sync import MmaSync
from lanewise.tiles.mma.tcgen05 import Tcgen05
from lanewise.tiles.mma.wgmma import Wgmma
from lanewise.tiles.tile.core import Tile

BACKENDS: dict[Instruction[...], type[MmaBackend]] = {  # by the instruction that `using` names
    mma_sync: MmaSync,
    wgmma_mma_async: Wgmma,
    tcgen05_mma: Tcgen05,
    mfma: Mfma,
    mfma_scale: ScaledMfma,
}


class Accumulator(Fixed):
    """The (M, N) accumulator of an MMA, in the registers of `group`. It starts uninitialised.

    `using` is an instruction such as `nv.mma_sync`, and `inputs` the type of both operands, or a pair. For `mma_sync`,
    `warps` says how many lie along M and along N. With `at`, a `lw.local` array such as another accumulator's `cells`,
    it takes the first registers of that. `amd.mfma` takes `warps` too, and `atom`, the shape of one instruction.
    For `nv.tcgen05_mma` the accumulator is in the tensor memory `at`.
    """

    def __init__(
        self,
        group: Group,
        dtype: DType,
        shape: tuple[int, int],
        *,
        using: Instruction[...],
        inputs: DType | tuple[DType, DType],
        at: Tensor | None = None,
        **options: tuple[int, ...] | None,
    ) -> None:
        self.group = group
        """The threads that hold it."""
        self.dtype = as_dtype(dtype)
        """The type of its elements."""
        extents = static_shape(shape)
        given_types = inputs if isinstance(inputs, tuple) else (inputs, inputs)
        types = [as_dtype(given) for given in given_types]
        if using not in BACKENDS:
            raise CompileError(f"using must be one of {', '.join(map(repr, BACKENDS))}; found {using!r}")
        options = {name: value for name, value in options.items() if value is not None}
        backend = BACKENDS[using]
        for name in options:
            if name not in backend.options:
                raise CompileError(f"an accumulator using {using!r} has no option `{name}`", "leave it out")
        fewest = 4 if using in (tcgen05_mma, mfma_scale) else 8
        if len(types) != 2 or not all(fewest <= each.bits <= 32 for each in types):
            raise CompileError(f"inputs must be a type of {fewest} to 32 bits, or a pair of them; found {inputs!r}")
        if not isinstance(group, Group) or group.blocks > 1 or len(extents) != 2:
            raise CompileError(f"an accumulator takes a group within a block and (M, N); found {group!r} and {shape}")
        self.shape: tuple[int, int] = extents
        """(M, N)."""
        self.inputs: tuple[DType, DType] = types[0], types[1]
        """The types of the two operands."""
        self._backend = backend(self, **options)
        self.cells: Tensor = self._backend.allocate(self, at)
        """The calling thread's accumulator registers as a `lw.local` array, or for tcgen05 the tensor memory."""
        self.layout: Layout = self._backend.layout("c", self.shape)
        """The layout of the tile that `load` gives."""

    def a_layout(self, k: int) -> Layout:
        """The layout that a tile of the shape (M, k) needs to be the first operand."""
        return self._backend.layout("a", (self.shape[0], operator.index(k)))

    def b_layout(self, k: int) -> Layout:
        """The layout that a tile of the shape (k, N) needs to be the second operand."""
        return self._backend.layout("b", (operator.index(k), self.shape[1]))

    def load(self) -> Tile:
        """Its contents as a tile. After a wgmma, wait for it first."""
        return self._backend.load(self)

    def store(self, value: Scalar | Tile | Tensor) -> None:
        """Set it to a number, or to a tile that broadcasts to its shape."""
        if isinstance(value, Tensor) and value.ndim and value.space != "local":
            raise CompileError(
                f"an accumulator's store sets its contents, from a number or a tile; found {value!r}",
                "to write it to memory, call acc.load().store(view)",
            )
        self._backend.store(self, value)

    def __repr__(self) -> str:
        return f"an accumulator of {self.dtype}{list(self.shape)}"


def mma(
    acc: Accumulator,
    a: Tensor | Tile,
    b: Tensor | Tile,
    *,
    accumulate: Scalar = True,
    fence: bool = True,
    scales: Scales | None = None,
) -> None:
    """`acc += a @ b`, or `acc = a @ b` where `accumulate` is false, on tensors or tiles of the shapes (M, K), (K, N).

    For wgmma it fences, starts the instructions and commits one group. It never waits. `fence=False` is for an MMA
    that directly follows another into the same registers, with both operands in shared memory.

    For tcgen05 one thread calls it, and later commits. `scales` are those of `a` and `b` in tensor memory, and operands
    of e2m1 are tensors of u8. They are for `amd.mfma_scale` too, whose `scales` are tensors of (M or N, K / 32).
    """
    if not isinstance(acc, Accumulator) or not all(isinstance(x, Tensor | Tile) and x.ndim == 2 for x in (a, b)):
        raise CompileError(f"mma takes an accumulator and two matrices; found {acc!r}, {a!r} and {b!r}")
    _require_shapes(acc, a, b)
    a_type, b_type = (u8 if dtype is e2m1 else dtype for dtype in acc.inputs)
    if a.dtype is not a_type or b.dtype is not b_type:
        raise CompileError(f"{acc!r} takes {a_type} and {b_type}; found {a.dtype} and {b.dtype}")
    if acc._backend.is_collective:
        acc.group._require_active()
    if scales is None:
        acc._backend.mma(acc, a, b, truth(accumulate), fence)
    else:
        acc._backend.scaled_mma(acc, a, b, truth(accumulate), scales)


def _require_shapes(acc: Accumulator, a: Tensor | Tile, b: Tensor | Tile) -> None:
    backend = acc._backend
    m = acc.shape[0]
    n = acc.shape[1] // backend.cta_group
    a_rows, k = map(known, a.shape)
    b_rows, b_columns = map(known, b.shape)
    a_packing, b_packing = backend.packing
    if k and k % backend.atom_k == 0:
        b_k = k * a_packing // b_packing
        if (a_rows, b_rows, b_columns) == (m, b_k, n):
            return
    b_k_text = {(2, 1): "2 K", (1, 2): "K / 2"}.get(backend.packing, "K")
    raise CompileError(
        f"{acc!r} takes matrices of ({m}, K) and ({b_k_text}, {n}), where K is a compile-time "
        f"multiple of {backend.atom_k}; found {a!r} and {b!r}",
        "cut windows with .tile, and pass b.T if b is kept as [N, K]",
    )
