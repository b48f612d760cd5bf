"""Effects that happen once for each element of a tile, however many threads hold it: atomics and `print`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Operand, Value, Vector, as_flags
from lanewise.frontend.trace import builder
from lanewise.frontend.tracer.carrying import Conflict
from lanewise.ir.source import CompileError
from lanewise.ir.types import UNSIGNED
from lanewise.tiles.distribution import Digit, Distribution, count, inside
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import Scratch, advice
from lanewise.tiles.tile import reductions
from lanewise.tiles.tile.ranks import Roles

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile


class Unshared(Conflict):
    """A result that only one of an element's threads has. It may be dropped, but not used."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise CompileError(self.problem, self.fix)


def element_of(operand: object, register: int) -> object:
    return operand[register] if isinstance(operand, Vector) else operand


def each_element(
    like: Tile, function: Callable[..., Value | None], mask: Operand, items: Sequence[object], scratch: Scratch
) -> Tile | Unshared | None:
    """Call `function(acts, *scalars)` for each element. `acts` holds in one thread, if `mask` does."""
    group = like.group
    distribution, (flags, *operands) = like._broadcast([mask, *items])
    group._require_active()
    is_first_copy = distribution.first_copy(group.rank)
    acts = inside(distribution, group.rank) & is_first_copy & as_flags(flags, "a mask")
    places = distribution.held()
    results: dict[tuple[int, ...], Value | None] = {}
    for register, place in enumerate(places):
        if place not in results:
            results[place] = function(acts[register], *(element_of(x, register) for x in operands))
    found = [result for place in places if (result := results[place]) is not None]
    if not found:
        return None
    regs = _to_copies(vector(found), is_first_copy, distribution, group, scratch)
    return regs if isinstance(regs, Unshared) else like._with(regs, distribution)


def _to_copies(
    regs: Vector, is_first_copy: Value | bool, distribution: Distribution, group: Group, scratch: Scratch
) -> Vector | Unshared:
    """The first copy's registers in every copy: a reduction along the digits that replicate, where the rest give 0."""
    if is_first_copy is True:
        return regs
    threads = tuple(Digit(digit.extent, int(digit.axis is None), 1) for digit in distribution.threads)
    roles = Roles(threads, {1}, group)
    word = UNSIGNED[regs.dtype.bits]
    if scratch is None and roles.extent("scratch") > 1:
        words = roles.extent("scratch") * roles.extent("kept") * count(distribution.values)
        problem = "several threads hold each element of this tile, and only one of them has what the atomic returned"
        return Unshared(problem, f"pass it {advice(group, UNSIGNED[max(word.bits, 32)], words)}")
    bits = regs.view(word) * word(is_first_copy)
    with builder().for_results_only():
        (shared,) = reductions.across_threads([bits], roles, reductions.Single(operator.or_), scratch)
    return vector([shared]).view(regs.dtype)
