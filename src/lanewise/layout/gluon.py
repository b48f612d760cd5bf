"""To and from the bases in which Triton and Gluon write their linear layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from lanewise.layout.bitwise import as_xor, bases_of, leaves_of, simplest
from lanewise.layout.core import Layout, concat, from_leaves, kind_of, with_kind
from lanewise.layout.distributed import thread_value_modes
from lanewise.layout.errors import LayoutError, operation
from lanewise.layout.inverses import left_inverse
from lanewise.layout.scalars import is_power_of_two, log2, plain
from lanewise.layout.strides import Kind, Xor
from lanewise.layout.swizzles import Swizzled

Bases: TypeAlias = Sequence[Sequence[int]]  # for each bit of an index, the coordinates that it flips


@operation
def linear(
    register: Bases = (), lane: Bases = (), warp: Bases = (), block: Bases = (), *, offset: Bases | None = None
) -> Layout:
    """The thread-value layout with these bases; or, from `offset` bases, the memory layout of coordinates to offsets.

    The strides are ordinary if the bases are distinct single bits or zero, and otherwise Xor.
    """
    distributed = [*lane, *warp, *block], [*register]
    if offset is not None and any(distributed):
        raise LayoutError("offset bases describe memory, and the others registers", "give one sort")
    modes = distributed if offset is None else ([*offset],)
    ranks = {len(basis) if isinstance(basis, Sequence) else None for mode in modes for basis in mode}
    if len(ranks) != 1 or None in ranks:
        raise LayoutError("the bases do not say how many axes there are", "give lists of one length, and at least one")
    kind = Kind(ranks.pop(), xor=True)
    flat = [from_leaves(leaves_of((Xor(tuple(basis)).bits for basis in mode), kind)) for mode in modes]
    layout = simplest(with_kind(concat(*flat), kind))
    if offset is None:
        return layout
    _require_dense(layout)
    return simplest(left_inverse(layout))


@operation
def bases(layout: Layout | Swizzled, *, lanes: int = 32, warps: int | None = None) -> dict[str, list[list[int]]]:
    """The arguments of `linear` that give this layout. Threads past `warps` warps of `lanes` lanes are other blocks."""
    layout = as_xor(layout)
    if kind_of(layout).axes is None:
        _require_dense(layout)
        widths = [len(bases_of(mode)) for mode in layout.modes]
        return {"offset": [_coordinates(index, widths) for (index,) in bases_of(left_inverse(layout))]}
    lanes = plain(lanes)
    warps = plain(warps)
    if not is_power_of_two(lanes) or not (warps is None or is_power_of_two(warps)):
        raise LayoutError("lanes and warps are counted in bits", "give powers of two")
    vectors = [list(basis) for basis in bases_of(layout)]
    threads = log2(thread_value_modes(layout)[0].size)
    first_warp = min(log2(lanes), threads)
    first_block = threads if warps is None else min(first_warp + log2(warps), threads)
    return {
        "register": vectors[threads:],
        "lane": vectors[:first_warp],
        "warp": vectors[first_warp:first_block],
        "block": vectors[first_block:threads],
    }


def _require_dense(layout: Layout) -> None:
    if layout.size != layout.cosize:
        raise LayoutError("offsets and coordinates do not match one to one", "leave no gaps, and repeat nothing")


def _coordinates(index: int, widths: list[int]) -> list[int]:
    coordinates = []
    for width in widths:
        index, coordinate = divmod(index, 1 << width)
        coordinates.append(coordinate)
    return coordinates
