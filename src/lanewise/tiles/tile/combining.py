"""`lw.reduce` and `lw.scan`: a tile, or a tuple of them, under the author's own function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from lanewise.frontend.intrinsics.functions import vector, where
from lanewise.frontend.scalars.branches import either
from lanewise.frontend.scalars.values import Composite, Scalar, Value, Vector, plain
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.tensor import converted
from lanewise.frontend.tensors.views import as_tuple
from lanewise.ir.source import CompileError
from lanewise.tiles.distribution import Distribution, inside
from lanewise.tiles.scratch import Scratch
from lanewise.tiles.tile import reductions
from lanewise.tiles.tile.reductions import Combine, Vectors
from lanewise.tiles.tile.scans import Scanner

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile

Axes = int | Sequence[int] | None
Identity = Scalar | Sequence[Scalar] | None


def axes_of(axis: Axes, ndim: int) -> set[int]:
    return {modes.axis_number(i, ndim) for i in (range(ndim) if axis is None else as_tuple(axis))}


def require_flag(name: str, flag: object) -> None:
    if not isinstance(plain(flag), int):
        raise CompileError(f"{name} must be True or False while compiling; found {flag!r}", "annotate it as lw.Const")


def _operands(name: str, tiles: Tile | tuple[Tile, ...]) -> tuple[Tile, Sequence[Vector]]:
    """The first tile, and the registers of all under its layout."""
    parts: tuple[Tile, ...] = as_tuple(tiles)
    if not parts or not all(isinstance(part, Composite) for part in parts):
        raise CompileError(f"{name} takes a tile or a tuple of tiles; found {tiles!r}")
    first = parts[0]
    first.group._require_active()
    return first, [part._arranged(first._distribution, first.group) for part in parts]


def _on_vectors(combine: Callable[[Any, Any], Any], is_tuple: bool) -> Combine:
    if not is_tuple:
        return reductions.Single(combine)
    return lambda a, b: reductions.checked(as_tuple(combine(tuple(a), tuple(b))), a)


def _identities(identity: Scalar | Sequence[Scalar], vectors: Vectors) -> Vectors:
    if len(as_tuple(identity)) != len(vectors):
        raise CompileError(f"the `identity` needs a number for each tile; found {identity!r}")
    return [converted(number, regs.dtype) for number, regs in zip(as_tuple(identity), vectors, strict=True)]


def _padded(first: Tile, vectors: Sequence[Vector], axes: Collection[int], identity: Identity) -> Sequence[Vector]:
    """With the identity wherever the layout overhangs along those axes."""
    distribution = first._distribution
    overhanging = [i for i in sorted(axes) if distribution.extents[i] > distribution.shape[i]]
    if not overhanging:
        return vectors
    if identity is None:
        fix = "pass the `identity` of the combining function" + ", with a number for each tile" * (len(vectors) > 1)
        raise CompileError(f"the layout of {first!r} overhangs it", fix)
    is_element = inside(distribution, first.group.rank, overhanging)
    return [where(is_element, regs, fill) for regs, fill in zip(vectors, _identities(identity, vectors), strict=True)]


@overload
def reduce(
    tiles: Tile,
    combine: Callable[[Any, Any], Any],
    axis: Axes = None,
    *,
    keepdims: Literal[True],
    scratch: Scratch = None,
    identity: Scalar | None = None,
) -> Tile: ...
@overload
def reduce(
    tiles: Tile | tuple[Tile, ...],
    combine: Callable[[Any, Any], Any],
    axis: Axes = None,
    *,
    keepdims: bool = False,
    scratch: Scratch = None,
    identity: Identity = None,
) -> Any: ...  # a tile or a scalar, by the axes that are left; or a tuple of them
def reduce(
    tiles: Tile | tuple[Tile, ...],
    combine: Callable[[Any, Any], Any],
    axis: Axes = None,
    *,
    keepdims: bool = False,
    scratch: Scratch = None,
    identity: Identity = None,
) -> Any:
    """Combine the elements along `axis`, a tuple of axes or by default all. Every thread that held one gets the result.

    `combine` is associative and commutative, and takes two scalars or vectors; for a tuple of tiles, two tuples.
    `identity` fills the places where a layout overhangs its tile. To leave the warp it needs `scratch`.
    """
    is_tuple = isinstance(tiles, tuple)
    first, vectors = _operands("reduce", tiles)
    axes = axes_of(axis, first.ndim)
    vectors = _padded(first, vectors, axes, identity)
    function = _on_vectors(combine, is_tuple)
    totals, distribution = reductions.reduce(vectors, first._distribution, first.group, axes, function, scratch)
    results = tuple(reduced(first, regs, distribution, () if keepdims else axes) for regs in totals)
    return results if is_tuple else results[0]


def reduced(like: Tile, regs: Value, distribution: Distribution, dropped: Collection[int]) -> Tile | Value:
    """The result of a reduction, less the axes that are dropped. With none left it is a scalar."""
    kept = [axis for axis in range(distribution.ndim) if axis not in dropped]
    if not kept:
        return vector([regs])[0]
    new_axes = [kept.index(axis) if axis in kept else None for axis in range(distribution.ndim)]
    return like._with(vector([regs]), distribution.relabelled(new_axes, [distribution.shape[axis] for axis in kept]))


@overload
def scan(
    tiles: Tile,
    combine: Callable[[Any, Any], Any],
    axis: int = -1,
    reverse: bool = False,
    *,
    scratch: Scratch = None,
    identity: Scalar | None = None,
) -> Tile: ...
@overload
def scan(
    tiles: tuple[Tile, ...],
    combine: Callable[[Any, Any], Any],
    axis: int = -1,
    reverse: bool = False,
    *,
    scratch: Scratch = None,
    identity: Sequence[Scalar] | None = None,
) -> tuple[Tile, ...]: ...
def scan(
    tiles: Tile | tuple[Tile, ...],
    combine: Callable[[Any, Any], Any],
    axis: int = -1,
    reverse: bool = False,
    *,
    scratch: Scratch = None,
    identity: Identity = None,
) -> Tile | tuple[Tile, ...]:
    """Combine each element with all that precede it along `axis`, or with `reverse` all that follow. The layout stays.

    `combine(earlier, later)` is associative, and takes two scalars; for a tuple of tiles, two tuples. "Earlier" is in
    the order of the scan. An `identity` is never needed, but saves some branches. To leave the warp it needs `scratch`.
    """
    require_flag("reverse", reverse)
    is_tuple = isinstance(tiles, tuple)
    first, vectors = _operands("scan", tiles)
    axis = modes.axis_number(axis, first.ndim)
    distribution = first._distribution
    function = _on_vectors(combine, is_tuple)
    identities = None if identity is None else _identities(identity, vectors)
    if identities is not None:
        vectors = _padded(first, vectors, [axis], identity)
    elif distribution.extents != distribution.shape:
        vectors = [*vectors, inside(distribution, first.group.rank)]
        function = _skipping_overhang(function)
    scanned = Scanner(first.group, function, identities, reverse, scratch).scan(vectors, distribution, axis)
    results = tuple(first._with(regs, distribution) for regs in scanned[: len(as_tuple(tiles))])
    return results if is_tuple else results[0]


def _skipping_overhang(combine: Combine) -> Combine:
    """For items that end in a flag, which says whether they hold any element."""

    def function(a: Vectors, b: Vectors) -> Vectors:
        *earlier, has_earlier = a
        *later, has_later = b
        combined = either(
            has_earlier & has_later,
            lambda: combine(earlier, later),
            lambda: [where(has_later, y, x) for x, y in zip(earlier, later, strict=True)],
        )
        return [*combined, has_earlier | has_later]

    return function
