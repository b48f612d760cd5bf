"""Turns a call of an instruction record into a `call` operation."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

from lanewise.frontend.scalars.values import (
    Value,
    coerce,
    is_numeric,
    is_typed,
    known,
    length_of,
    lift,
    plain,
    truth,
    wrap,
)
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.tensor_map import MappedArray
from lanewise.frontend.trace import builder, current
from lanewise.ir.nodes import Node, static_place
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, bool_
from lanewise.isa.record import BarrierAccess, Form, Instruction, Memory, Register


def _register(name: str, operand: Register, elementwise: bool) -> Node:
    value = operand.value
    dtype = operand.dtype
    length = length_of(value) if elementwise else operand.length
    if not is_numeric(value):
        raise CompileError(f"{name} must be a number of type {dtype}; found {value!r}")
    if dtype is bool_:
        return coerce(truth(value), bool_, length)
    found = lift(value).dtype
    adapts = (found.is_integer and dtype.is_integer) or (not is_typed(value) and dtype.is_float)
    if found is not dtype and not adapts:
        raise CompileError(f"{name} must be of type {dtype}; found {value!r}", f"convert it with lw.{dtype}")
    return coerce(value, dtype, length)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements are provably adjacent, in row-major order."""
    run = 1
    for extent, stride in reversed(list(zip(tensor.shape, tensor.strides, strict=True))):
        if not isinstance(extent, int) or (extent > 1 and known(stride) != run):
            return False
        run *= extent
    return True


def _place_in_buffer(name: str, operand: Memory, pointer: Node) -> None:
    """Refuse an access that is already known to be misaligned or to leave its buffer."""
    buffer, offset = static_place(pointer)
    access = operand.access
    if access.space == "local" and (offset is None or not is_dense(operand.value)):
        raise CompileError(
            f"{name} must be adjacent registers at a place known while compiling; found {operand.value!r}",
            "slice a lw.local array with constants, and loop with lw.unroll",
        )
    if buffer is None:
        return
    buffer.align = max(buffer.align, operand.buffer_align)
    offset = offset or 0
    if offset % access.align:
        raise CompileError(f"{name} must be aligned to {access.align} bytes; it starts at byte {offset} of its buffer")
    if not 0 <= offset <= buffer.nbytes - access.nbytes:
        raise CompileError(f"{access.nbytes} bytes from byte {offset} leave the {buffer.nbytes} of {name}'s buffer")


def _pointer(name: str, operand: Memory, is_moved: bool) -> Node:
    """`is_moved` if the result is the same tensor in another place."""
    tensor = operand.value
    access = operand.access
    if access.space == "tensor_map":
        if not isinstance(tensor, MappedArray):
            raise CompileError(f"{name} must be a lw.TensorMap argument; found {tensor!r}")
        return tensor._pointer._node
    spaces = ("shared", "cluster") if access.space == "cluster" else (access.space,)
    if not isinstance(tensor, Tensor) or tensor.space not in spaces:
        fix = "" if isinstance(tensor, Tensor) else "to name one element's place, write t.at(i)"
        raise CompileError(f"{name} must be a tensor in {' or '.join(spaces)} memory; found {tensor!r}", fix)
    if is_moved:
        return tensor._pointer._node
    is_async = access.proxy == "async"
    if tensor.shape and (is_async or access.nbytes > tensor.dtype.itemsize) and known(tensor.strides[-1]) != 1:
        count = access.nbytes or "many"
        raise CompileError(f"{name} must have a last axis of adjacent elements, since {count} bytes are accessed")
    pointer = tensor._start
    if isinstance(access, BarrierAccess) and (buffer := static_place(pointer)[0]):
        buffer.holds_mbarriers = True
    if is_async or access.space == "local" or operand.buffer_align > 1:
        _place_in_buffer(name, operand, pointer)
    return pointer


def _require_support(instruction: Instruction[...], form: Form) -> None:
    function = current().function
    for subject, targets in (("it", instruction.targets), ("this form", form.targets)):
        if not function.target.matches(targets):
            wanted = " or ".join(targets.split()).replace("+", " or later")
            raise CompileError(f"{subject} needs {wanted}, but the kernel is being compiled for {function.target.name}")
    if form.cta_group and (first := current().library.setdefault("cta_group", form.cta_group)) != form.cta_group:
        raise CompileError(f"this kernel's tcgen05 instructions have cta_group={first}", "give them all the same")
    if (form.needs_cluster or form.cta_group == 2) and function.cluster_size == 1:
        raise CompileError("it needs a cluster of at least two blocks", "launch with configure(grid, block, cluster=2)")
    if form.highest_rank >= function.cluster_size:
        raise CompileError(f"it reaches block {form.highest_rank} of a cluster of {function.cluster_size}")
    if function.threads < form.together:
        raise CompileError(f"{form.together} threads execute it together, but the block has {function.threads}")


def issue(instruction: Instruction[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = instruction.namespace + instruction.__name__
    try:
        form = instruction.describe(*map(plain, args), **{key: plain(x) for key, x in kwargs.items()})
        _require_support(instruction, form)
        moves = any(isinstance(kind, DType) and kind.kind == "pointer" for kind in form.results.values())
        operands = [
            _pointer(key, operand, moves) if isinstance(operand, Memory) else _register(key, operand, form.elementwise)
            for key, operand in form.operands.items()
        ]
    except CompileError as error:
        error.message = f"{name}: {error.message}"
        raise
    except TypeError as error:
        raise CompileError(f"{name}: {error}", f"call it as {name}{_parameters(instruction)}") from None
    op = builder().emit("call", operands, form=form)
    length = max(node.length for node in operands) if form.elementwise else 0
    results = []
    for kind in form.results.values():
        dtype, count = kind if isinstance(kind, tuple) else (kind, length)
        node = op.add_result(Node(dtype, count))
        if dtype.kind == "pointer":  # the first operand, seen in another place
            node.facts = operands[0].facts
            results.append(replace(next(iter(form.operands.values())).value, _pointer=Value(node)))
        else:
            results.append(wrap(node))
    if len(results) == 1:
        return results[0]
    return tuple(results) or None


def _parameters(instruction: Instruction[...]) -> inspect.Signature:
    found = inspect.signature(instruction.describe).parameters.values()
    return inspect.Signature([parameter.replace(annotation=inspect.Parameter.empty) for parameter in found])
