"""What each digit of a thread's rank does in an operation along some axes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

from lanewise.frontend.scalars.values import Integer, Value
from lanewise.ir.facts import alignment, is_power_of_two
from lanewise.tiles.distribution import Digit, Digits, count, cut, with_places
from lanewise.tiles.groups import Group

# A digit replicates, moves along an axis that is kept, or moves along one of the operation's own. Those last are
# crossed by shuffles where they are bits of the lane's index, and otherwise through scratch.
Role = Literal["replica", "kept", "shuffle", "scratch"]


def log2(n: int) -> int:
    """Rounded down."""
    return n.bit_length() - 1


class Part(NamedTuple):
    role: Role
    digit: Digit
    place: int  # its place value in the rank

    def of(self, rank: Value) -> Value:
        return rank // self.place % self.digit.extent


class Roles:
    """The digits of the ranks of `group`, lowest first, each with its role."""

    def __init__(self, threads: Digits, axes: Collection[int], group: Group) -> None:
        self.group = group
        lanes = group._lanes
        parts: list[Part] = []
        for place, digit in with_places(threads):
            if digit.axis is None:
                parts.append(Part("replica", digit, place))
            elif digit.axis not in axes:
                parts.append(Part("kept", digit, place))
            else:
                starts_on_lane_bit = is_power_of_two(place) and place < lanes
                within_warp = min(alignment(digit.extent), lanes // place) if starts_on_lane_bit else 1
                low, high = cut(digit, within_warp)
                parts += [Part("shuffle", low, place), Part("scratch", high, place * within_warp)]
        self.parts = [part for part in parts if part.digit.extent > 1]

    def having(self, role: Role) -> list[Part]:
        return [part for part in self.parts if part.role == role]

    def extent(self, role: Role) -> int:
        return count(part.digit for part in self.having(role))

    def index(self, role: Role) -> Integer:
        """The caller's number in the digits that have one role."""
        return number(self.having(role), self.group.rank)

    @property
    def lane_bits(self) -> list[int]:
        """The bits of the lane's index that shuffles cross."""
        return [part.place << i for part in self.having("shuffle") for i in range(log2(part.digit.extent))]


def number(parts: list[Part], rank: Value) -> Integer:
    """The number that is made of these digits of a rank."""
    index: Integer = 0
    place = 1
    for part in parts:
        index = index + place * part.of(rank)
        place *= part.digit.extent
    return index
