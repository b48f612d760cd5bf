"""A tile's own elements by index: slices and `Tile.gather`. They move by shuffles or through scratch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.frontend.intrinsics.functions import vector, where
from lanewise.frontend.intrinsics.threads import shuffle
from lanewise.frontend.scalars.values import Composite, Integer, Operand, Value, Vector, lift
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.slices import as_index
from lanewise.frontend.tensors.views import Index
from lanewise.frontend.trace import builder
from lanewise.ir.nodes import Array
from lanewise.ir.source import CompileError
from lanewise.ir.types import UNSIGNED, e2m1, e4m3, i32
from lanewise.isa.nvidia.cluster import mapa
from lanewise.tiles import groups
from lanewise.tiles.distribution import Distribution, coordinates, coords, count, holder, inside, positions
from lanewise.tiles.scratch import Scratch, advice, as_array, carve
from lanewise.tiles.tile import reshaping
from lanewise.tiles.tile.combining import reduce
from lanewise.tiles.tile.places import gathered
from lanewise.tiles.tile.ranks import Roles
from lanewise.tiles.tile.reductions import as_words, collapsed

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile

_SHUFFLES_PER_VALUE = 3  # beyond which a store and a load, with their two barriers, cost less


def indexed(tile: Tile, index: Sequence[Index | Tile]) -> Tile | Value:
    """`tile[index]`."""
    if any(isinstance(item, Composite) for item in index):
        raise CompileError("a tile takes numbers, slices and None as indices", "write tile.gather(index, axis)")
    items = modes.expand(tuple(index), tile)
    along_axes = [item for item in items if item is not None]
    for axis, item in enumerate(along_axes):
        tile = _sliced(tile, axis, item) if isinstance(item, slice) else _one(tile, axis, item, None)
    kept = [item for item in items if item is None or isinstance(item, slice)]
    places = (axis for axis, item in enumerate(kept) if item is not None)
    new_axes = [next(places) if isinstance(item, slice) else None for item in along_axes]
    shape = [tile.shape[new_axes.index(axis)] if axis in new_axes else 1 for axis in range(len(kept))]
    return tile._as(tile._distribution.relabelled(new_axes, shape)) if shape else tile.regs[0]


def _sliced(tile: Tile, axis: int, item: slice) -> Tile:
    if any(isinstance(bound, Value) for bound in (item.start, item.stop, item.step)):
        problem = "the bounds of a tile's slice must be known while compiling"
        raise CompileError(problem, "write tile.gather(start + tile[:length].coords(axis), axis)")
    picked = range(tile.shape[axis])[item]
    if not picked:
        raise CompileError(f"a tile cannot be empty; {item} picks nothing along axis {axis} of {tile!r}")
    if len(picked) == 1 and not _leaves_warp(tile, axis):
        return _one(tile, axis, picked.start, None)  # so that it broadcasts
    new, picks = reshaping.prefix(tile._distribution, axis, len(picked))
    if picked.start == 0 and picked.step == 1:
        return tile._as(new, picks)
    index = f"{picked.start} + {picked.step} * tile[{':, ' * axis}:{len(picked)}].coords({axis})"
    regs = _moved(tile, new, axis, lambda i: picked.start + picked.step * i, index)
    return tile._with(regs, new)


def _leaves_warp(tile: Tile, axis: int) -> bool:
    return Roles(tile._distribution.threads, {axis}, tile.group).extent("scratch") > 1


def _one(tile: Tile, axis: int, index: Integer, scratch: Scratch) -> Tile:
    """The elements at one index, in every thread along the axis, which stays with an extent of 1."""
    index = as_index(index)
    size = tile.shape[axis]
    new = collapsed(tile._distribution, {axis})
    if isinstance(index, int):
        if not -size <= index < size:
            raise CompileError(f"index {index} is outside axis {axis} of {tile!r}")
        index %= size
    if _leaves_warp(tile, axis):
        return tile._with(_across_warps(tile, axis, index, scratch), new)
    if isinstance(index, int):
        return tile._with(_moved(tile, new, axis, lambda i: i + index, str(index)), new)
    return tile._with(_fetched(tile, new, axis, vector([index] * count(new.values)), None), new)


def _across_warps(tile: Tile, axis: int, index: Integer, scratch: Scratch) -> Vector:
    """One index along an axis, as a reduction to which the others give 0. That needs less scratch than a gather."""
    if scratch is None:
        problem = f"the elements at one index along axis {axis} of {tile!r} are needed in other warps"
        raise CompileError(problem, f"write tile.gather(index, {axis}, scratch=...), with scratch as for a reduction")
    _check_index(index, True, tile, axis)
    dtype = as_words(tile.dtype)
    bits = where(tile.coords(axis) == index, dtype(tile).view(UNSIGNED[dtype.bits]), 0)
    found = reduce(bits, operator.or_, axis, keepdims=True, scratch=scratch, identity=0)
    return tile.dtype(found.regs.view(dtype))


def _check_index(index: Integer, is_element: Value | bool, tile: Tile, axis: int) -> None:
    i = lift(index)
    is_valid = ~lift(is_element) | ((i >= 0) & (i < tile.shape[axis]))
    builder().check(is_valid._node, "out-of-bounds", f"index {{}} is outside axis {axis} of a tile", i._node)


def gather(tile: Tile, index: Operand, axis: int, scratch: Scratch) -> Tile | Value:
    axis = modes.axis_number(axis, tile.ndim)
    if not isinstance(index, Composite):
        return indexed(_one(tile, axis, as_index(index), scratch), (*[slice(None)] * axis, 0))
    tile._require_group(index.group)
    if not index.dtype.is_integer:
        raise CompileError(f"an index must be an integer; found {index!r}", "convert it with lw.i32")
    others = [i for i in range(tile.ndim) if i != axis]
    if index.ndim != tile.ndim or any(tile.shape[i] not in (1, index.shape[i]) for i in others):
        raise CompileError(f"the index must have the shape {tile.shape}, but for axis {axis}; found {index!r}")
    new = index._distribution
    return tile._with(_fetched(tile, new, axis, index.regs, scratch), new)


def _sources(tile: Tile, new: Distribution, axis: int, move: Callable[[Any], Any]) -> tuple[Array, Array, Array]:
    """Tables by new thread and value: the thread and the register that hold it, and whether it is an element."""
    ranks: Array = np.indices((count(new.threads), count(new.values)))[0]
    firsts = coordinates(new.threads, ranks, new.ndim)
    wanted = [0 * ranks + first + offsets for first, offsets in zip(firsts, np.array(new.held()).T, strict=True)]
    is_element = np.all([i < size for i, size in zip(wanted, new.shape, strict=True)], axis=0)
    return *holder(tile._distribution, ranks, _old_place(tile, wanted, axis, move(wanted[axis]))), is_element


def _old_place(tile: Tile, new_place: Sequence[Any], axis: int, index: Any) -> list[Any]:
    """The same coordinates, but for `index` along the axis, and 0 where the tile is broadcast."""
    return [index if i == axis else 0 if tile.shape[i] == 1 else own for i, own in enumerate(new_place)]


def _is_within_warps(tile: Tile, senders: Array, is_element: Array) -> bool:
    lanes = tile.group._lanes
    receivers = np.arange(len(senders))[:, None]
    return bool((senders // lanes == receivers // lanes)[is_element].all())


def _places(tile: Tile, new: Distribution) -> list[Vector]:
    return [coords(new, tile.group.rank, axis) for axis in range(new.ndim)]


def _moved(tile: Tile, new: Distribution, axis: int, move: Callable[[Any], Any], spelled: str) -> Vector:
    """Element `i` along the axis is the tile's `move(i)`, which is known while compiling."""
    senders, registers, is_element = _sources(tile, new, axis, move)
    if not _is_within_warps(tile, senders, is_element):
        call = f"tile.gather({spelled}, {axis}, {advice(tile.group, tile.dtype, tile.size)})"
        raise CompileError(f"this index moves elements of {tile!r} from one warp to another", f"write {call}")
    is_own = bool((senders == np.arange(len(senders))[:, None])[is_element].all())
    options = [np.unique(registers[is_element[:, i], i]).tolist() or [0] for i in range(count(new.values))]
    places = _places(tile, new)
    return _by_shuffles(tile, _old_place(tile, places, axis, move(places[axis])), options, is_own)


def _fetched(tile: Tile, new: Distribution, axis: int, index: Vector, scratch: Scratch) -> Vector:
    """Each element is the tile's at a run-time index along the axis."""
    group = tile.group
    old = tile._distribution
    is_element = inside(new, group.rank)
    for flag, i in zip(is_element, index, strict=True):
        _check_index(i, flag, tile, axis)
    wanted = _old_place(tile, _places(tile, new), axis, i32(index))

    senders, registers, table = _sources(tile, new, axis, lambda i: 0 * i)
    roles = Roles(old.threads, {axis}, group)
    along_axis = positions(old.values, [digit.axis == axis for digit in old.values])
    firsts = [np.unique(registers[table[:, i], i]).tolist() or [0] for i in range(len(index))]
    options = [[first + offset for first in own for offset in along_axis] for own in firsts]
    can_shuffle = not _leaves_warp(tile, axis) and _is_within_warps(tile, senders, table)
    if can_shuffle and (scratch is None or max(map(len, options)) <= _SHUFFLES_PER_VALUE):
        is_own = roles.extent("shuffle") == 1 and bool((senders == np.arange(len(senders))[:, None])[table].all())
        return _by_shuffles(tile, wanted, options, is_own)
    return _through_scratch(tile, wanted, is_element, scratch)


def _by_shuffles(tile: Tile, wanted: Sequence[Vector | int], options: list[list[int]], is_own: bool) -> Vector:
    """For each new value, the holder sends every register that it may be, and the receiver selects."""
    group = tile.group
    group._require_active()
    width = groups.warp.size if isinstance(group.members, int) else group.size
    new_regs = []
    for value, registers in enumerate(options):
        place = [i[value] if isinstance(i, Vector) else i for i in wanted]
        sender, register = holder(tile._distribution, group.rank, place)
        fetched = tile.regs[registers]
        if not is_own:
            is_own_warp = sender // width == group.rank // width  # a place in the overhang may name any thread
            fetched = shuffle(fetched, where(is_own_warp, sender, group.rank), width=width, members=group.members)
        chosen = fetched[0]
        for i, option in enumerate(registers[1:], 1):
            chosen = where(register == option, fetched[i], chosen)
        new_regs.append(chosen)
    return vector(new_regs)


def _through_scratch(tile: Tile, wanted: Sequence[Vector | int], is_element: Vector, scratch: Scratch) -> Vector:
    if tile.dtype is e2m1:  # which has no place of its own in memory
        return e2m1(_through_scratch(e4m3(tile), wanted, is_element, scratch))
    group = tile.group
    (stage,) = carve(as_array(scratch), group, [(tile.dtype, tile.shape)], "this gather")
    group.sync()
    for block in range(group.blocks):
        tile.store(mapa(stage, block) if group.blocks > 1 else stage)
    group.sync()
    return gathered(stage, wanted, is_element, 0)
