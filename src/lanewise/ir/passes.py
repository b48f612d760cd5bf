"""Whole-function passes. Folding and the proofs of range and alignment happen earlier, in the builder."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from lanewise.ir.nodes import CONTROL, Buffer, Function, Node, Op, Region
from lanewise.ir.placement import place_buffers
from lanewise.ir.types import f32

_KEEP_LOW_BITS = ("and", "or", "xor", "not", "add", "sub", "neg", "shl", "select", "splat", "concat", "take")
_CHECKED = ("bound", "resolve")  # whose operands after the first serve only the simulator
_READ_BITS = ("eq", "ne", "popcount", "clz", "bitcast", "store", "call")


def _sources(function: Function) -> dict[Node, list[Node]]:
    """For each result of a control operation, the values that flow into it."""
    sources: dict[Node, list[Node]] = defaultdict(list)
    for op in function.body.walk():
        if op.kind in ("exit", "loop"):
            for node, target in zip(op.operands, op.receivers, strict=True):
                sources[target].append(node)
    return sources


def written_parameters(function: Function) -> set[Node]:
    """The pointer parameters that some path stores through."""
    sources = _sources(function)
    pending = []
    reached = set()
    for op in function.body.walk():
        if op.kind == "store":
            pending.append(op.operands[0])
        elif op.kind == "call":
            form = op.attrs["form"]
            operands = dict(zip(form.operands, op.operands, strict=True))
            pending += [operands[name] for name, access in form.accesses.items() if access.kind != "read"]
    while pending:
        pointer = pending.pop()
        if pointer not in reached:
            reached.add(pointer)
            if pointer in sources:
                pending += sources[pointer]
            elif pointer.op is not None:
                pending += [node for node in pointer.op.operands if node.dtype.kind == "pointer"]
    return reached.intersection(function.parameters)


def buffers_behind(function: Function, address: Node) -> set[Buffer]:
    """Those from whose addresses a number is computed, other than by way of memory."""
    sources = _sources(function)
    pending = [address]
    reached = set()
    while pending:
        node = pending.pop()
        if node not in reached:
            reached.add(node)
            if node in sources:
                pending += sources[node]
            elif node.op is not None and node.op.kind != "load":
                pending += node.op.operands
    return {op.attrs["buffer"] for node in reached if (op := node.made_by("allocate"))}


def _needed(function: Function, simulated: bool, inputs: Mapping[Op, Sequence[Node]]) -> set[Op | Node]:
    """The operations and values that something observable depends on."""
    sources = _sources(function)
    pending: list[Op | Node] = []
    for op in function.body.walk():
        if (
            op.kind in (*CONTROL, "exit", "store", "print", "assert")
            or (op.kind == "call" and not op.attrs["form"].pure and "droppable" not in op.attrs)
            or (simulated and op.kind in ("check", "together", "load"))
        ):
            pending.append(op)
    needed: set[Op | Node] = set()
    while pending:
        item = pending.pop()
        if item in needed:
            continue
        needed.add(item)
        if isinstance(item, Op):
            if item.kind not in ("exit", "loop"):
                pending += (
                    item.operands[:1] if item.kind in _CHECKED and not simulated else inputs.get(item, item.operands)
                )
        elif item.op is not None and item.op.kind in CONTROL:
            pending += sources[item]
        elif item.op is not None:
            pending.append(item.op)
    return needed


def needed_on_device(function: Function, inputs: Mapping[Op, Sequence[Node]] | None = None) -> set[Op | Node]:
    """What remains when everything that only serves the simulator's checks is left out.

    `inputs` has the operations that are computed from other values than their operands.
    """
    return _needed(function, simulated=False, inputs=inputs or {})


def drop_dead_code(function: Function) -> None:
    needed = _needed(function, simulated=True, inputs={})

    def sweep(region: Region) -> None:
        region.ops = [op for op in region.ops if op in needed]
        for op in region.ops:
            for inner in op.regions:
                sweep(inner)
            if op.kind in ("exit", "loop"):
                flows = zip(op.operands, op.receivers, strict=True)
                op.operands = [node for node, receiver in flows if receiver in needed]
            if op.kind in CONTROL:
                op.results = [node for node in op.results if node in needed]

    sweep(function.body)


def _is_mask(start: Node, users: dict[Node, list[Op]]) -> bool:
    """Whether nothing that is made from an integer depends on more than its own bits, as a wider copy of it would."""
    pending = [start]
    reached = {start}
    while pending:
        node = pending.pop()
        for op in users[node]:
            if op.kind in ("exit", "loop"):
                made = [
                    receiver for operand, receiver in zip(op.operands, op.receivers, strict=True) if operand is node
                ]
            elif op.kind in _KEEP_LOW_BITS:
                made = op.results
            elif op.kind in _READ_BITS or (op.kind == "cast" and _is_no_wider(op.results[0], node)):
                made = []
            else:
                return False
            pending += set(made) - reached
            reached.update(made)
    return True


def _is_no_wider(result: Node, operand: Node) -> bool:
    return result.dtype.is_integer and result.dtype.bits <= operand.dtype.bits


def excuse_masks(function: Function) -> None:
    """Drop the overflow checks of masks such as `1 << 31`, where only the bits count."""
    checks = [op for op in function.body.walk() if op.kind == "check" and op.attrs["unless_mask"]]
    users: dict[Node, list[Op]] = defaultdict(list)
    needed = needed_on_device(function) if checks else set()
    for op in (item for item in needed if isinstance(item, Op)):
        for node in op.operands:
            users[node].append(op)
    for op in checks:
        if _is_mask(op.attrs["unless_mask"], users):
            op.region.ops.remove(op)


def _split_products(function: Function) -> None:
    """Where an f32 product of vectors is only taken apart, multiply the elements one by one, so that each can fuse."""
    users: dict[Node, list[Op]] = defaultdict(list)
    for op in function.body.walk():
        for node in op.operands:
            users[node].append(op)
    for node, takes in users.items():
        product = node.made_by("mul")
        if not product or node.dtype is not f32 or any(op.kind != "take" or op.results[0].length for op in takes):
            continue
        for take in takes:
            factors = [_ahead_of(take, "take", x, 0, take.attrs) for x in product.operands]
            take.kind = "mul"
            take.operands = factors
            take.attrs = product.attrs


def _ahead_of(place: Op, kind: str, operand: Node, length: int, attrs: dict[str, object]) -> Node:
    op = Op(kind, [operand], attrs, place.location, place.region)
    op.region.ops.insert(op.region.ops.index(place), op)
    return op.add_result(Node(f32, length))


def fuse_multiply_adds(function: Function) -> None:
    """Fuse each f32 product whose one use is a sum or difference. The toolchains' own contraction is off."""
    _split_products(function)
    ops = list(function.body.walk())
    uses = Counter(node for op in ops for node in op.operands)

    def negated(node: Node, ahead_of: Op) -> Node:
        return _ahead_of(ahead_of, "neg", node, node.length, {"wraps": False})

    for op in ops:
        if op.kind not in ("add", "sub") or op.results[0].dtype is not f32:
            continue
        for side in (0, 1):
            if (product := op.operands[side].made_by("mul")) and uses[op.operands[side]] == 1:
                a, b = product.operands
                c = op.operands[1 - side]
                if op.kind == "sub":
                    a, c = (negated(a, op), c) if side else (a, negated(c, op))
                op.kind = "fma"
                op.operands = [a, b, c]
                break


def optimise(function: Function, fuse: bool) -> None:
    excuse_masks(function)
    drop_dead_code(function)
    if fuse:
        fuse_multiply_adds(function)
        drop_dead_code(function)
    place_buffers(function)
