"""Keeps enough loads in flight in a loop that walks along a row: each trip brings a later one's window into L2.

A loop asks for its next window only once it has used the last. With few threads or small shares, that leaves the memory
idle for most of each trip. A prefetch takes no register and changes no value, but slows a memory that is busy already.
"""

from __future__ import annotations

import functools
import itertools

from lanewise.frontend.scalars.values import Integer, Value, known, lift
from lanewise.frontend.tensors import runs
from lanewise.frontend.tensors.runs import Edge, Elements
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import Limit
from lanewise.frontend.trace import builder, current
from lanewise.ir.builder import unrefined
from lanewise.ir.nodes import Node
from lanewise.ir.types import i64
from lanewise.isa.loads import prefetch
from lanewise.tiles import groups

_ENOUGH_BYTES = 20_000  # in flight from an SM
_MOST_THREADS = 2048  # of an SM
_TRIPS = 3  # which last about as long as a load from DRAM, if each waits for one from L2
_LARGE_SHARE = 64  # bytes; its author has seen to the loads in flight
_DEPTH = 12


def _slope(node: Node, index: Node, depth: int = _DEPTH) -> int:
    """What an integer gains when `index` gains 1. Any part that is not linear counts as constant."""
    node = unrefined(node)
    if node is index:
        return 1
    if node.op is None or node.op.kind not in ("add", "sub", "mul", "cast") or not depth:
        return 0
    first, *rest = (_slope(operand, index, depth - 1) for operand in node.op.operands)
    if node.op.kind == "mul":
        return first * (node.op.operands[1].known or 0)
    return first - sum(rest) if node.op.kind == "sub" else first + sum(rest)


def _advance(edge: Edge) -> Integer:
    """How many elements nearer to the edge the innermost loop's next trip will be."""
    loops = [region.owner for region in builder().region.enclosing() if region.owner and region.owner.kind == "loop"]
    if not loops or not loops[0].attrs["counted"]:
        return 0
    index = loops[0].results[0]
    slope = _slope(edge.room._node, index)
    return slope and -slope * i64(current().steps[index])


def _is_along_memory(limit: Limit, own: Tensor) -> bool:
    """Whether the edge counts along the axis of adjacent elements."""
    strides = zip(itertools.chain(*own._modes), itertools.chain(*limit.modes), strict=False)
    moves = [known(in_memory) == counted for (_, in_memory), (_, counted) in strides if counted]
    return all(moves) and (bool(moves) or own.size == 1)


def _is_starved(share_bytes: int) -> Value | bool:
    """Whether one such share for each of the grid's threads is too little in flight."""
    if _MOST_THREADS * share_bytes < _ENOUGH_BYTES:
        return True
    enough_blocks = current().target.sm_count * _ENOUGH_BYTES // (groups.block.size * share_bytes)
    return groups.block.count < enough_blocks


def prefetch_later_trips(own: Tensor) -> None:
    """`own` is a thread's share of a window."""
    for limit in own._limits if own.nbytes <= _LARGE_SHARE else ():
        edge = Edge(limit)
        advance = _advance(edge)
        if known(advance) == 0 or not _is_along_memory(limit, own):
            continue
        ahead = _TRIPS * advance
        elements = Elements(own)
        for first, *_ in runs.plan([elements], [])[0]:
            place = own._moved([*elements.terms(first), (ahead, 1)], (), ())
            is_wanted = _is_starved(own.nbytes) & (ahead > 0) & (i64(edge.room) - edge.offsets[first] > ahead)
            builder().either(lift(is_wanted)._node, functools.partial(prefetch, place), lambda: None)
