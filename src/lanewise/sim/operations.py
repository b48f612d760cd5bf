"""Executes straight-line operations for a group of lanes.

A value is an array with a row for each lane of the group, or a single row if it is the same in all. A vector has a
second axis.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from lanewise.ir import arithmetic
from lanewise.ir.nodes import Array, Op
from lanewise.sim.attendance import Attendance
from lanewise.sim.cells import from_bytes, to_bytes
from lanewise.sim.machine import Machine
from lanewise.sim.memory import Report

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//"}


def _first(flags: Array, *values: Array) -> tuple[int, list[Any]]:
    """The first row in which a flag is set, and what `values` hold at that place."""
    flags, *arrays = np.broadcast_arrays(flags, *values)
    place = np.unravel_index(flags.argmax(), flags.shape)
    return int(place[0]), [array[place].item() for array in arrays]


def _rows(value: Array, chosen: Array) -> Array:
    return value if len(value) == 1 else value[chosen]


def _format(op: Op, values: list[Any]) -> str:
    remaining = iter(values)
    return "".join(text + (conversion and conversion % next(remaining)) for text, conversion in op.attrs["pieces"])


class Operations:
    def __init__(self, machine: Machine, report: Report, attendance: Attendance, prints: bool) -> None:
        self._attendance = attendance
        self._prints = prints
        self._machine = machine
        self._memory = machine.memory
        self._report = report

    def execute(self, op: Op, values: list[Array]) -> Any:
        """The result, or a tuple if there are several."""
        function = arithmetic.OPERATIONS.get(op.kind)
        if function is None:
            return getattr(self, f"_{op.kind}")(op, *values)
        result = function(*values)
        if (
            op.attrs["wraps"]
            and "silent" not in op.attrs
            and (wrapped := arithmetic.overflowed(op.kind, result, *values)).any()
        ):
            row, shown = _first(wrapped, *values)
            text = f"{shown[0]} {_SYMBOLS[op.kind]} {shown[1]}" if op.kind in _SYMBOLS else f"{op.kind}({shown[0]})"
            self._report("overflow", f"{text} does not fit in {op.results[0].dtype}", self._machine.active[row])
        return result

    def _cast(self, op: Op, x: Array) -> Any:
        return arithmetic.cast(x, op.operands[0].dtype, op.results[0].dtype, op.attrs["round"])

    def _bitcast(self, op: Op, x: Array) -> Array:
        result = arithmetic.bitcast(x.reshape(len(x), -1), op.operands[0].dtype, op.results[0].dtype)
        return result if op.results[0].length else result[:, 0]

    def _splat(self, op: Op, x: Array) -> Array:
        return np.broadcast_to(x[:, None], (len(x), op.results[0].length))

    def _concat(self, op: Op, *parts: Array) -> Array:
        result = np.empty((max(map(len, parts)), op.results[0].length), parts[0].dtype)
        start = 0
        for part in parts:
            columns = part.reshape(len(part), -1)
            result[:, start : start + columns.shape[1]] = columns
            start += columns.shape[1]
        return result

    def _take(self, op: Op, x: Array) -> Array:
        return x[:, op.attrs["indices"]]

    def _special(self, op: Op) -> Array:
        return self._machine.lanes.special(op.attrs["name"], self._machine.active)

    def _allocate(self, op: Op) -> Array:
        return self._memory.allocate(op.attrs["buffer"], self._machine.active)

    def _offset(self, op: Op, pointer: Array, count: Array) -> Any:
        return self._memory.offset(pointer, count, op.attrs["scale"])

    def _bound(self, op: Op, pointer: Array, index: Array, extent: Array) -> Any:
        return self._memory.bound(op, self._machine.active, pointer, index, extent)

    def _address(self, op: Op, pointer: Array) -> Any:
        return self._memory.address(pointer).astype(op.results[0].dtype.numpy)

    def _resolve(self, op: Op, address: Array, *arrays: Array) -> Any:
        return self._memory.in_arrays(address, arrays)

    def _load(self, op: Op, pointer: Array, mask: Array | None = None, fill: Any = None) -> Any:
        node = op.results[0]
        lanes = self._machine.active
        self._memory.op = op

        def read(lanes: Array, pointer: Array) -> Array:
            align = min(max(op.attrs["align"], node.dtype.itemsize), 16)
            values = from_bytes(self._memory.read(lanes, pointer, node.nbytes, align), node.dtype)
            return values if node.length else values[:, 0]

        if mask is None or mask.all():
            return read(lanes, pointer)
        if not mask.any():
            return fill
        result = np.array(np.broadcast_to(fill, (len(lanes), *fill.shape[1:])), order="C")
        result[mask] = read(lanes[mask], _rows(pointer, mask))
        return result

    def _store(self, op: Op, pointer: Array, value: Array, mask: Array | None = None) -> None:
        lanes = self._machine.active
        self._memory.op = op
        if mask is not None and not mask.all():
            if not mask.any():
                return
            lanes = lanes[mask]
            pointer = _rows(pointer, mask)
            value = _rows(value, mask)
        self._memory.write(lanes, pointer, to_bytes(value), min(max(op.attrs["align"], value.itemsize), 16))

    def _call(self, op: Op, *values: Array) -> Any:
        model = op.attrs["form"].model
        machine = self._machine
        results = model and machine.call(op, model, list(values))
        if machine.checker:
            machine.checker.executed(op, machine.active, values)
        return results

    def _check(self, op: Op, condition: Array, *shown: Array) -> None:
        if not condition.all():
            row, values = _first(~condition, *shown)
            self._report(op.attrs["kind"], op.attrs["message"].format(*values), self._machine.active[row])

    def _together(self, op: Op, *places: Array) -> None:
        self._attendance.visit(op, self._machine.active, places)

    def _print(self, op: Op, *values: Array) -> None:
        count = len(self._machine.active) if self._prints else 0
        columns = [np.broadcast_to(value, len(self._machine.active)).tolist() for value in values]
        sys.stdout.write("".join(_format(op, [column[row] for column in columns]) for row in range(count)))

    def _assert(self, op: Op, condition: Array, *shown: Array) -> None:
        if not condition.all():
            row, values = _first(~condition, *shown)
            who = self._machine.lanes.describe(self._machine.active[row])
            raise AssertionError(f"{_format(op, values)} ({who})\n  at {op.location.describe()}")
