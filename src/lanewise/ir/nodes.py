"""The IR: a tree of operations on per-lane scalars and fixed-length vectors, each assigned once.

Control is structured. `if`, `block` and `loop` own regions and are also labels. `exit` jumps to the label of an
enclosing operation: past an `if` or a `block`, giving its results, or back to the top of a `loop`, giving its
parameters. So a counting loop is

    %total = block {
      loop (%i = 0, %sum = 0) {
        if (le %n, %i) { exit block (%sum) }
        exit loop (add %i, 1; add %sum, %i)
      }
    }

The other operations, with their attributes in braces:

    elementwise    those of `arithmetic.OPERATIONS` {wraps}, and cast {round}
    vectors        splat, concat, take {indices}, bitcast
    coordinates    special {name}
    pointers       allocate {buffer}, offset(pointer, count) {scale}, address(pointer),
                   resolve(address, pointer, ...): a pointer again; only the simulator asks which array it is in
    memory         load(pointer[, mask, fill]), store(pointer, value[, mask]) {align}
    instructions   call {form}
    text           print {pieces}, assert(condition, ...) {pieces}
    for the simulator alone
                   check(condition, ...) {kind, message, unless_mask}
                   together(...) {group}: every thread of a group gets here, with equal operands
                   bound(pointer, index, extent) {axis}: the pointer, poisoned unless 0 <= index < extent
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lanewise.ir.source import Location
from lanewise.ir.targets import Target
from lanewise.ir.types import DType

Array = np.ndarray[Any, np.dtype[Any]]
Dim3 = tuple[int, int, int]
CONTROL = ("if", "block", "loop")


class Facts(NamedTuple):
    """What holds for every element of an integer: its range and a power of two that divides it."""

    lo: int
    hi: int
    align: int = 1


class Node:
    """A value. `length` is 0 for a scalar. A constant has no operation and no region."""

    __slots__ = ("constant", "dtype", "facts", "length", "name", "op", "region")

    def __init__(self, dtype: DType, length: int = 0, facts: Facts | None = None, name: str = "") -> None:
        self.dtype = dtype
        self.length = length
        self.facts = facts or Facts(dtype.lowest, dtype.highest)
        self.name = name
        self.constant: Array | None = None
        self.op: Op | None = None
        self.region: Region | None = None

    @property
    def type(self) -> str:
        return f"{self.dtype}[{self.length}]" if self.length else self.dtype.name

    @property
    def nbytes(self) -> int:
        return (self.dtype.bits * max(self.length, 1) + 7) // 8

    @property
    def known(self) -> int | None:
        """The one integer that all elements equal, if that is proven."""
        return self.facts.lo if self.facts.lo == self.facts.hi else None

    def made_by(self, kind: str) -> Op | None:
        return self.op if self.op is not None and self.op.kind == kind else None


class Op:
    __slots__ = ("attrs", "kind", "location", "operands", "region", "regions", "results")

    def __init__(self, kind: str, operands: list[Node], attrs: dict[str, Any], location: Location, region: Region):
        self.kind = kind
        self.operands = operands
        self.attrs = attrs
        self.location = location
        self.region = region
        self.results: list[Node] = []  # of a loop, its parameters
        self.regions: list[Region] = []

    @property
    def receivers(self) -> list[Node]:
        """The values that the operands of an `exit` or a `loop` flow into."""
        label: Op = self.attrs.get("label", self)
        return label.results

    def add_region(self) -> Region:
        self.regions.append(Region(self))
        return self.regions[-1]

    def add_result(self, node: Node) -> Node:
        node.op = self
        node.region = self.regions[0] if self.kind == "loop" else self.region
        self.results.append(node)
        return node


class Region:
    __slots__ = ("ops", "owner")

    def __init__(self, owner: Op | None = None) -> None:
        self.owner = owner
        self.ops: list[Op] = []

    def walk(self) -> Iterator[Op]:
        """In the order of the text. It keeps its own stack, as nested generators cost each step their depth."""
        stack = [iter(self.ops)]
        while stack:
            for op in stack[-1]:
                yield op
                if op.regions:
                    stack += [iter(region.ops) for region in reversed(op.regions)]
                    break
            else:
                stack.pop()

    def enclosing(self) -> Iterator[Region]:
        """This region and those around it, from the inside out."""
        region: Region | None = self
        while region is not None:
            yield region
            region = region.owner.region if region.owner else None


@dataclass(eq=False)
class Buffer:
    """One allocation in shared memory or in a lane's registers."""

    space: str
    dtype: DType
    nbytes: int
    align: int
    name: str = ""
    offset: int = 0  # within its space, set by `placement.place_buffers`
    index_at: Callable[[int], tuple[int, ...] | None] = lambda byte: None  # of the element that holds it, for reports
    reuses: tuple[Buffer, ...] = field(default=(), repr=False)  # earlier ones whose bytes it may take
    element_bytes: int = 0  # without padding
    holds_mbarriers: bool = False


def static_place(pointer: Node) -> tuple[Buffer | None, int | None]:
    """The buffer that a pointer leads into, and how many bytes into it, as far as each is known while compiling."""
    offset: int | None = 0
    while op := pointer.made_by("offset") or pointer.made_by("bound"):
        if op.kind == "offset":
            count = op.operands[1].known
            offset = None if offset is None or count is None else offset + count * op.attrs["scale"]
        pointer = op.operands[0]
    return (op.attrs["buffer"], offset) if (op := pointer.made_by("allocate")) else (None, None)


@dataclass(eq=False)
class Function:
    """A kernel, specialised for a target, a block shape and a cluster shape."""

    name: str
    location: Location
    target: Target
    block: Dim3
    cluster: Dim3
    max_registers: int | None = None
    min_blocks: int | None = None
    wait_limit: float = 0.0  # seconds after which a polling loop traps; 0 for never
    parameters: list[Node] = field(default_factory=list)
    body: Region = field(default_factory=Region)
    buffers: list[Buffer] = field(default_factory=list)

    @property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.cluster[2]

    @property
    def overlays(self) -> list[list[Buffer]]:
        """The buffers, in sets that are joined by reuse. Only those of one set can have bytes in common."""
        sets = {buffer: [buffer] for buffer in self.buffers}
        for buffer in self.buffers:
            for other in buffer.reuses:
                if other in sets and sets[other] is not sets[buffer]:
                    joined = sets[other] + sets[buffer]
                    sets.update(dict.fromkeys(joined, joined))
        return list({id(members): members for members in sets.values()}.values())

    def bytes_in(self, space: str) -> int:
        return max((b.offset + b.nbytes for b in self.buffers if b.space == space), default=0)
