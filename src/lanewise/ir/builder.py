"""Appends operations to a function. It folds constants, reuses equal values and derives facts as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from lanewise.ir import arithmetic, facts
from lanewise.ir.nodes import Array, Buffer, Facts, Node, Op, Region
from lanewise.ir.source import CompileError, Location
from lanewise.ir.types import POINTERS, UNSIGNED, DType, bool_, f32, i64, u32

MAX_OPERATIONS = 100_000
_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "min", "max", "eq", "ne")


def constant(value: Any, dtype: DType) -> Node:
    """A number or a sequence that `dtype` can hold. Constants have a leading axis of 1, like uniform values."""
    if type(value) is int and dtype.is_integer:  # most are, so they take the short way
        node = Node(dtype, 0, facts.exactly(value))
        node.constant = np.array([value], dtype.numpy)
        return node
    with np.errstate(over="ignore"):
        return _from_array(np.array([value], dtype.numpy), dtype)


def _from_array(array: Array, dtype: DType) -> Node:
    known = None if dtype.is_float else facts.either(facts.exactly(int(n)) for n in array.ravel().tolist())
    node = Node(dtype, array.shape[1] if array.ndim > 1 else 0, known)
    node.constant = array
    return node


def filled(number: Any, dtype: DType, length: int) -> Node:
    return constant([number] * length if length else number, dtype)


def split_constant(node: Node) -> tuple[Node | None, int]:
    """An integer as a run-time part plus a constant."""
    if node.known is not None:
        return None, node.known
    if (op := node.made_by("add")) and op.operands[1].known is not None:
        return op.operands[0], op.operands[1].known
    return node, 0


def unrefined(node: Node) -> Node:
    """The value that this one stands for, before any `Builder.refine`."""
    while (op := node.made_by("bitcast")) and op.operands[0].type == node.type:
        node = op.operands[0]
    return node


class Builder:
    def __init__(self, region: Region, locate: Callable[[], Location]) -> None:
        self.region = region
        self._locate = locate
        self._open = set(region.enclosing())
        self._reusable: dict[Any, Node] = {}
        self._refinements: dict[Node, list[Node]] = {}
        self.count = 0  # of the operations so far, which a trace that is thrown away winds back

    # Regions

    def sees(self, node: Node) -> bool:
        return node.constant is not None or node.region in self._open

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        saved = self.region, self._open
        self.region = region
        self._open = set(region.enclosing())
        try:
            yield
        finally:
            self.region, self._open = saved

    @contextmanager
    def before(self, exit: Op) -> Iterator[None]:
        """Build just ahead of an exit, in a region that is otherwise finished."""
        saved = self._reusable, self._refinements
        # Forget what is known: it may have been built later than this place.
        self._reusable = {}
        self._refinements = {}
        exit.region.ops.pop()
        with self.inside(exit.region):
            yield
        exit.region.ops.append(exit)
        self._reusable, self._refinements = saved

    @contextmanager
    def for_results_only(self) -> Iterator[None]:
        """The instructions that are built here, such as shuffles, may be dropped if their results go unused."""
        start = len(self.region.ops)
        yield
        for op in self.region.ops[start:]:
            if op.kind == "call" and op.results:
                op.attrs["droppable"] = True

    def cut(self, start: int) -> list[Op]:
        """Remove and return the current region's operations from `start` on."""
        ops = self.region.ops[start:]
        del self.region.ops[start:]
        self.move(ops, Region())
        return ops

    @staticmethod
    def move(ops: list[Op], region: Region) -> None:
        region.ops += ops
        for op in ops:
            op.region = region
            if op.kind != "loop":
                for node in op.results:
                    node.region = region

    def either(self, condition: Node, then: Callable[[], Node | None], otherwise: Callable[[], Node | None]) -> Any:
        """An `if` whose arms are built by these functions, and its result if they give one."""
        if condition.known is not None:
            return then() if condition.known else otherwise()
        op = self.emit("if", [condition])
        for arm in (then, otherwise):
            with self.inside(op.add_region()):
                node = arm()
                self.emit("exit", [node] if node else [], label=op)
        return op.add_result(Node(node.dtype, node.length)) if node else None

    # Assumptions. The sharper facts belong to a copy of the value, so they hold just where that copy is in sight.

    def refine(self, node: Node, known: Facts) -> None:
        old = self.refined(node)
        lo, hi, align = old.facts
        new = Facts(max(lo, known.lo), min(hi, known.hi), max(align, known.align))
        if node.constant is None and self.sees(node) and new != old.facts and new.lo <= new.hi:
            copy = self.emit("bitcast", [old]).add_result(Node(node.dtype, node.length, new))
            self._refinements.setdefault(unrefined(node), []).append(copy)

    def refined(self, node: Node) -> Node:
        copies = self._refinements.get(unrefined(node), ()) if self._refinements else ()
        return next((copy for copy in reversed(copies) if self.sees(copy)), node)

    # Operations

    def emit(self, kind: str, operands: Sequence[Node] = (), /, **attrs: Any) -> Op:
        self.count += 1
        if self.count > MAX_OPERATIONS:
            raise CompileError(
                f"the kernel has grown past the limit of {MAX_OPERATIONS:,} operations",
                "unroll less: `for i in range(n)` is a run-time loop",
            )
        self.require_visible(operands)
        op = Op(kind, list(operands), attrs, self._locate(), self.region)
        self.region.ops.append(op)
        return op

    def require_visible(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if not self.sees(node):
                made = f" at {node.op.location.user}" if node.op else ""
                raise CompileError(
                    f"this uses a value made{made} in a run-time branch, loop or kernel that has ended",
                    "carry it out in a variable, a tuple or a frozen dataclass, or keep it in lw.local",
                )

    def pure(
        self,
        kind: str,
        operands: Sequence[Node],
        dtype: DType,
        length: int = 0,
        known: Facts | None = None,
        /,
        **attrs: Any,
    ) -> Node:
        """An operation with no effects, which is built only if no equal one is in sight."""
        if known is not None and known.lo == known.hi and dtype.kind != "pointer":
            return filled(known.lo, dtype, length)
        names = (n if n.constant is None else (n.dtype, n.constant.tobytes()) for n in operands)
        key = kind, dtype, length, *names, *attrs.values()
        node = self._reusable.get(key)
        if node is None or not self.sees(node):
            node = self._reusable[key] = self.emit(kind, operands, **attrs).add_result(Node(dtype, length, known))
        return node

    def apply(self, kind: str, *operands: Node) -> Node:
        """An elementwise operation on operands of one length."""
        if self._refinements:
            operands = tuple(map(self.refined, operands))
        if kind in _COMMUTATIVE and operands[0].constant is not None:
            operands = operands[::-1]
        source = operands[1 if kind == "select" else 0].dtype
        dtype = bool_ if kind in arithmetic.COMPARISONS else source
        exact = facts.derive(kind, operands, dtype)
        wraps = dtype.kind == "int" and kind in arithmetic.CAN_OVERFLOW and not facts.fits(exact, dtype)
        # A wrap is left for the simulator to report, and an f32 product for `passes.fuse_multiply_adds`.
        if all(n.constant is not None for n in operands) and not wraps and not (kind == "mul" and dtype is f32):
            with np.errstate(all="ignore"):
                return _from_array(arithmetic.OPERATIONS[kind](*(n.constant for n in operands)), dtype)
        if kind == "select" and operands[0].known is not None:
            return operands[2 - operands[0].known]
        if len(operands) == 2 and not source.is_float and (simpler := self._simplify(kind, *operands)):
            return simpler
        return self.pure(kind, operands, dtype, operands[0].length, facts.wrapped(exact, dtype), wraps=wraps)

    def _simplify(self, kind: str, a: Node, b: Node) -> Node | None:
        """A cheaper equal of an operation on integers, if there is one."""
        dtype = a.dtype
        c = b.known

        def number(n: int, dtype: DType = dtype) -> Node:
            return filled(n, dtype, a.length)

        if kind == "sub":
            x, i = split_constant(a)
            y, j = split_constant(b)
            if x is y and dtype.holds(i - j):
                return number(i - j)
            if c is not None and dtype.holds(-c):
                return self.apply("add", a, number(-c))
        if kind in ("min", "max") and (a.facts.hi <= b.facts.lo or b.facts.hi <= a.facts.lo):
            return a if (a.facts.hi <= b.facts.lo) == (kind == "min") else b
        if c is None:
            return None
        if (c == 0 and kind in ("add", "or", "xor", "shl", "shr")) or (c == 1 and kind in ("mul", "floordiv")):
            return a
        if kind == "add":
            x, i = split_constant(a)
            if x is not None and i and dtype.holds(i + c):
                return self.apply("add", x, number(i + c))
        if a.facts.lo >= 0:
            if kind == "mod" and a.facts.hi < c:
                return a
            if kind == "and" and a.facts.hi <= c and facts.is_power_of_two(c + 1):
                return a
        if kind == "mod" and facts.is_power_of_two(c):
            return self.apply("and", a, number(c - 1))
        if kind == "floordiv" and facts.is_power_of_two(c):
            return self.apply("shr", a, number(c.bit_length() - 1, u32))
        return None

    def wrapping_product(self, a: Node, b: Node) -> Node:
        """A signed product whose overflow is no finding."""
        a = self.refined(a)
        b = self.refined(b)
        if a.known in (0, 1):
            return self.apply("mul", a, b)
        known = facts.wrapped(facts.derive("mul", (a, b), a.dtype), a.dtype)
        return self.pure("mul", [a, b], a.dtype, a.length, known, wraps=True, silent=True)

    def cast(self, node: Node, dtype: DType, round: str = "nearest") -> Node:
        """A conversion that the hardware has; see `arithmetic.cast`."""
        node = self.refined(node)
        if node.dtype is dtype:
            return node
        if node.constant is not None:
            with np.errstate(all="ignore"):
                return _from_array(arithmetic.cast(node.constant, node.dtype, dtype, round), dtype)
        known = facts.wrapped(node.facts, dtype) if dtype.is_integer and not node.dtype.is_float else None
        return self.pure("cast", [node], dtype, node.length, known, round=round)

    def bitcast(self, node: Node, dtype: DType, length: int) -> Node:
        if (node.dtype, node.length) == (dtype, length):
            return node
        if node.constant is not None:
            array = arithmetic.bitcast(node.constant.reshape(1, -1), node.dtype, dtype)
            return _from_array(array if length else array[:, 0], dtype)
        return self.pure("bitcast", [node], dtype, length)

    # Vectors

    def splat(self, node: Node, length: int) -> Node:
        if node.length == length:
            return node
        if node.constant is not None:
            return _from_array(np.repeat(node.constant[:, None], length, axis=1), node.dtype)
        node = self.refined(node)
        return self.pure("splat", [node], node.dtype, length, node.facts)

    def concat(self, parts: Sequence[Node]) -> Node:
        """Join scalars and vectors into a vector."""
        if len(parts) == 1 and parts[0].length:
            return parts[0]
        dtype = parts[0].dtype
        arrays = [n.constant.reshape(1, -1) for n in parts if n.constant is not None]
        if len(arrays) == len(parts):
            return _from_array(np.concatenate(arrays, axis=1), dtype)
        length = sum(max(n.length, 1) for n in parts)
        return self.pure("concat", parts, dtype, length, facts.either(n.facts for n in parts))

    def take(self, node: Node, indices: int | tuple[int, ...]) -> Node:
        """One element as a scalar, or several as a vector."""
        wanted, length = ((indices,), 0) if isinstance(indices, int) else (indices, len(indices))
        if indices == tuple(range(node.length)):
            return node
        if node.constant is not None:
            return _from_array(node.constant[:, indices], node.dtype)
        if op := node.made_by("splat"):
            return self.splat(op.operands[0], length)
        if op := node.made_by("take"):
            inner = tuple(op.attrs["indices"][i] for i in wanted)
            return self.take(op.operands[0], inner if length else inner[0])
        if op := node.made_by("concat"):
            start = 0
            for part in op.operands:
                end = start + max(part.length, 1)
                if start <= min(wanted) and max(wanted) < end:
                    inner = tuple(i - start for i in wanted)
                    return self.take(part, inner if length else inner[0]) if part.length else self.splat(part, length)
                start = end
        return self.pure("take", [node], node.dtype, length, node.facts, indices=indices)

    # Memory

    def allocate(self, buffer: Buffer) -> Node:
        dtype = POINTERS[buffer.space]
        return self.emit("allocate", buffer=buffer).add_result(Node(dtype, 0, Facts(0, dtype.highest, buffer.align)))

    def offset(self, pointer: Node, count: Node | int, scale: int = 1) -> Node:
        """`pointer` plus `count * scale` bytes. Constants are added last, where they fit into an instruction."""
        moving, fixed = (None, count) if isinstance(count, int) else split_constant(self.refined(count))
        if isinstance(count, Node) and moving is not None and (count.dtype.kind == "uint" or count.dtype.bits < 32):
            # An unsigned or narrow sum may be meant to wrap, so its constant stays in it.
            moving = self.refined(count)
            fixed = 0
        fixed *= scale
        if (op := pointer.made_by("offset")) and op.operands[1].known is not None:
            pointer = op.operands[0]
            fixed = fixed + op.operands[1].known
        for node, step in ((moving, scale), (constant(i64.wrap(fixed), i64) if fixed else None, 1)):
            if node is not None and step:
                align = min(pointer.facts.align, node.facts.align * facts.alignment(step))
                known = pointer.facts._replace(align=align)
                pointer = self.pure("offset", [pointer, node], pointer.dtype, 0, known, scale=step)
        return pointer

    def bound(self, pointer: Node, index: Node, extent: Node, axis: int) -> Node:
        if index.facts.lo >= 0 and index.facts.hi < extent.facts.lo:
            return pointer
        return self.pure("bound", [pointer, index, extent], pointer.dtype, 0, pointer.facts, axis=axis)

    def address(self, pointer: Node) -> Node:
        return self.pure("address", [pointer], UNSIGNED[pointer.dtype.bits], 0, pointer.facts)

    def load(self, pointer: Node, dtype: DType, length: int, masking: tuple[Node, Node] | None = None) -> Node:
        """Read adjacent elements. Lanes that `masking`, a flag and a fill value, turns off get the fill."""
        if masking and masking[0].known == 0:
            return masking[1]
        extra = masking if masking and masking[0].known is None else ()
        return self.emit("load", [pointer, *extra], align=pointer.facts.align).add_result(Node(dtype, length))

    def store(self, pointer: Node, value: Node, mask: Node | None = None) -> None:
        if mask is None or mask.known != 0:
            extra = [mask] if mask and mask.known is None else []
            self.emit("store", [pointer, value, *extra], align=pointer.facts.align)

    def check(self, condition: Node, kind: str, message: str, *shown: Node, unless_mask: Node | None = None) -> None:
        """Have the simulator report a finding where `condition` is false. Each `{}` of the message shows a value.

        The check is dropped if the value `unless_mask` turns out to be used only for its bits.
        """
        if condition.known != 1:
            self.emit("check", [condition, *shown], kind=kind, message=message, unless_mask=unless_mask)
