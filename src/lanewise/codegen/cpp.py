"""Writes a function as one header-free C++ kernel, with the author's names and `#line`s that lead back to Python."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from lanewise.codegen import cdna, inline_ptx, memory, pairs, signature, spelling, waits
from lanewise.codegen.batches import has_sync, held_by, in_batches
from lanewise.codegen.dialects import dialect_of
from lanewise.codegen.expressions import PAIRED
from lanewise.codegen.ownership import Pins, Registers, registers_of
from lanewise.codegen.spelling import per_word, scalar_type, type_of, unrolled
from lanewise.ir import arithmetic, passes
from lanewise.ir.nodes import Buffer, Function, Node, Op, Region
from lanewise.ir.types import bool_, f32, u8

_INLINE_CHARACTERS = 80


def generate(function: Function, without: Collection[Op] = ()) -> str:
    """The instructions of `without` keep their operands but lose their text, to find one that does not assemble."""
    return spelling.with_fewer_loops(_Writer(function, without).source())


class _Writer:
    """Walks the IR once. An operation of kind `k` is written by the method `write_k`."""

    def __init__(self, function: Function, without: Collection[Op]) -> None:
        self.function = function
        self.without = without
        self.pairs = pairs.find(function)
        inputs = {op: paired.operands for op, paired in self.pairs.items()}
        self.needed = passes.needed_on_device(function, inputs)
        written = (op for op in function.body.walk() if op in self.needed)
        self.uses = Counter(node for op in written for node in inputs.get(op, op.operands))
        self.dialect = dialect_of(function.target)
        self.expressions = self.dialect.expressions(function.target)
        self.texts: dict[Node | Op, str] = {}
        self.stems: Counter[str] = Counter()
        self.jumped_to: set[Op] = set()
        self.lines: list[str] = []
        self.arrays: dict[Buffer, str] = {}
        self.declarations: list[str] = []
        self.pins = Pins(function)
        self.timers = {loop: self.fresh("waiting_since") for loop in waits.bounded_loops(function)}
        self.depth = 1
        self.file = ""

    def source(self) -> str:
        function = self.function
        parameters = []
        for node in function.parameters:
            declaration, self.texts[node] = signature.parameter(node, self.fresh(node.name))
            parameters.append(declaration)
        self.region(function.body, None)
        helpers = list(self.expressions.helpers.values())
        if self.timers:
            parameters.append(f"u64 {waits.REPORTS}")
            helpers.append(waits.helper(function))
        head = self.dialect.head(function, parameters)
        return "\n".join([self.dialect.prelude, *helpers, *head, *self.declarations, *self.lines, "}\n"])

    # Values

    def fresh(self, name: str) -> str:
        stem = spelling.identifier(name, "")
        self.stems[stem] += 1
        return f"{stem}{self.stems[stem]}"

    def name(self, item: Node | Op) -> str:
        if item not in self.texts:
            self.texts[item] = self.fresh(item.name if isinstance(item, Node) else "end")
        return self.texts[item]

    def whole(self, node: Node) -> str:
        if node.length and (node.constant is not None or node.made_by("splat")):
            return spelling.from_elements(node, [self.element(node, i) for i in range(node.length)])
        return self.texts[node] if node.constant is None else spelling.literal(node.constant, node.dtype)

    def element(self, node: Node, index: int | str) -> str:
        if not node.length:
            return self.whole(node)
        if op := node.made_by("splat"):
            return self.whole(op.operands[0])
        if node.constant is not None:
            uniform = node.constant.tobytes() == node.constant[:, :1].tobytes() * node.length
            if uniform or isinstance(index, int):
                return spelling.literal(node.constant[:, index if isinstance(index, int) else 0], node.dtype)
        return spelling.element(self.whole(node), node.dtype, index)

    def array(self, buffer: Buffer) -> str:
        if buffer not in self.arrays:
            self.arrays[buffer], count = self.fresh(buffer.name), buffer.nbytes // buffer.dtype.itemsize
            self.declarations.append(f"  __align__(16) {scalar_type(buffer.dtype)} {self.arrays[buffer]}[{count}];")
        return self.arrays[buffer]

    def registers(self, held: Registers) -> list[str]:
        name = self.array(held.buffer)
        array = name if held.dtype is held.buffer.dtype else f"(({held.dtype}*){name})"
        return [f"{array}[{held.first + i}]" for i in range(held.length)]

    def say(self, op: Op | None, statement: str) -> None:
        if op is not None:
            file, line = op.location.user[:2]
            self.lines.append(f"#line {line}" if file == self.file else f"#line {line} {spelling.path(file)}")
            self.file = file
        self.lines.append("  " * self.depth + statement)

    def define(self, op: Op, expression: str) -> None:
        """Give the result of a pure operation a name, unless it reads better where it is used."""
        node = op.results[0]
        if not (node.name or node.length) and self.uses[node] == 1 and len(expression) < _INLINE_CHARACTERS:
            self.texts[node] = expression
        else:
            self.say(op, f"{type_of(node)} {self.name(node)} = {expression};")

    def each(self, op: Op, node: Node, compute: Callable[[str], str]) -> None:
        """Define a vector by an unrolled loop over its elements."""
        if per_word(node.dtype) > 1:
            self.packed(op, node, spelling.widened(compute("i"), node.dtype), step=1)
        else:
            name = self.name(node)
            self.say(op, f"{type_of(node)} {name}; " + unrolled(node.length, f"{name}.e[i] = {compute('i')};"))

    def packed(self, op: Op, node: Node, bits: str, step: int) -> None:
        """Define a vector of narrow elements from the `bits` of the `step` elements that start at `i`."""
        name = self.name(node)
        loop = unrolled(node.length, spelling.packing(name, node.dtype, bits), step)
        self.say(op, f"{type_of(node)} {name}{{}}; {loop}")

    # Operations

    def region(self, region: Region, owner: Op | None) -> None:
        for op, *rest in in_batches([op for op in region.ops if op in self.needed]):
            if op.kind == "exit":
                self.exit(op, falls_there=op.attrs["label"] is owner)
            else:
                is_elementwise = op.kind == "cast" or op.kind in arithmetic.OPERATIONS
                getattr(self, "elementwise" if is_elementwise else f"write_{op.kind}")(op, *rest)

    def elementwise(self, op: Op) -> None:
        result = op.results[0]
        source = op.operands[0]

        def compute(index: int | str) -> str:
            return self.expressions.elementwise(op, *(self.element(node, index) for node in op.operands))

        if op in self.pairs:
            self.in_pairs(op, *self.pairs[op])
        elif not result.length:
            self.define(op, compute(0))
        elif op.kind == "cast" and source.dtype is f32 and result.dtype in PAIRED and result.length % 2 == 0:
            pair = self.expressions.pair(result.dtype, self.element(source, "i"), self.element(source, "(i + 1)"))
            self.packed(op, result, pair, step=2)
        else:
            self.each(op, result, compute)

    def in_pairs(self, op: Op, kind: str, operands: list[Node]) -> None:
        result = op.results[0]
        expression = self.expressions.on_pairs(kind, result.dtype, *map(self.word, operands))
        if result.length:
            name = self.name(result)
            loop = unrolled(-(-result.length // 2), f"{name}.e[i] = {expression};")
            self.say(op, f"{type_of(result)} {name}; {loop}")
        else:
            self.define(op, f"({result.dtype}){expression}")

    def word(self, node: Node) -> str:
        """Word `i` of a vector of 16-bit elements, or a scalar in both halves of one."""
        if not node.length or node.made_by("splat"):
            return f"{self.expressions.both_halves()}({self.element(node, 0)})"
        return f"{self.whole(node)}.e[i]"

    def write_splat(self, op: Op) -> None:
        """Its users name the scalar."""

    def gather(self, op: Op, picks: list[tuple[Node, int]]) -> None:
        """Define a vector from elements of others, a word at a time where whole words are picked."""
        result = op.results[0]
        n = per_word(result.dtype)
        firsts = picks[::n]
        stored = all(v.length and v.constant is None and not v.made_by("splat") for v, _ in firsts)
        if n > 1 and stored and picks == [(v, i // n * n + k) for v, i in firsts for k in range(n)]:
            self.define(op, spelling.from_entries(result, [f"{self.whole(v)}.e[{i // n}]" for v, i in firsts]))
        else:
            self.define(op, spelling.from_elements(result, [self.element(v, i) for v, i in picks]))

    def write_concat(self, op: Op) -> None:
        self.gather(op, [(node, i) for node in op.operands for i in range(max(node.length, 1))])

    def write_take(self, op: Op) -> None:
        indices = op.attrs["indices"]
        if isinstance(indices, int):
            self.define(op, self.element(op.operands[0], indices))
        else:
            self.gather(op, [(op.operands[0], i) for i in indices])

    def write_bitcast(self, op: Op) -> None:
        self.define(op, self._as_type(op.operands[0], type_of(op.results[0])))

    def write_special(self, op: Op) -> None:
        if (name := op.attrs["name"]) == "warp":
            self.texts[op.results[0]] = self.warp_index
        else:
            self.define(op, f"(i32){self.dialect.special[name]}")

    @functools.cached_property
    def warp_index(self) -> str:
        """Around wgmma and tcgen05, and on AMD, it is marked as uniform, so what follows stays in such registers."""
        x, y, z = self.function.block
        name = self.fresh("warp")
        across, down, deep = (self.dialect.special[f"thread.{axis}"] for axis in "xyz")
        rank = f"({across} + {x} * ({down} + {y} * {deep}))" if y * z > 1 else across
        index = f"{rank} / {self.function.target.warp_size}"
        forms = (op.attrs["form"] for op in self.function.body.walk() if op.kind == "call")
        is_marked = self.pins.at or self.function.target.is_amd or any(form.cta_group for form in forms)
        self.declarations.append(f"  i32 {name} = {self.dialect.uniform.format(index) if is_marked else index};")
        return name

    def write_allocate(self, op: Op) -> None:
        buffer = op.attrs["buffer"]
        if buffer.space == "shared":
            self.define(op, f"({self.dialect.shared_base} + {buffer.offset})")
        else:
            self.texts[op.results[0]] = f"(char*){self.array(buffer)}"

    def write_offset(self, op: Op) -> None:
        pointer, count = op.operands
        scale = op.attrs["scale"]
        kind = "i64" if pointer.dtype.name == "local" else scalar_type(pointer.dtype)
        factor = "" if scale == 1 else f" * ({kind}){scale}"
        self.define(op, f"({self.whole(pointer)} + ({kind}){self.whole(count)}{factor})")

    def write_bound(self, op: Op) -> None:
        self.define(op, self.whole(op.operands[0]))

    write_address = write_resolve = write_bound

    # Memory and instructions

    def _as_type(self, node: Node, kind: str) -> str:
        """Its bytes as that C++ type. Each needless conversion would cost the compiler a call to inline."""
        return self.whole(node) if type_of(node) == kind else self.expressions.bits(kind, self.whole(node))

    def write_load(self, op: Op) -> None:
        pointer, *masking = op.operands
        result = op.results[0]
        kind = type_of(result)
        name = self.name(result)
        address = self.whole(pointer)
        guard = f"if ({self.whole(masking[0])}) " if masking else ""
        if memory.is_direct(pointer, result):
            fill = f" = {self.whole(masking[1])}; {guard}{name}" if masking else ""
            self.say(
                op, f"{kind} {name}{fill} = {memory.direct(self.dialect, pointer, address, result, reading=True)};"
            )
            return
        words = f"Vec<u32, {-(-result.nbytes // 4)}>"
        into = name if kind == words else self.fresh("words")
        fill = f" = {self._as_type(masking[1], words)}" if masking else ""
        loads = memory.load(self.dialect, pointer, address, result, op.attrs["align"], into)
        self.say(op, f"{words} {into}{fill}; {guard}{{ {loads} }}")
        if result.dtype is bool_ and result.length:  # any byte but 0 is true
            self.each(op, result, lambda i: f"{spelling.element(into, u8, i)} != 0")
        elif into != name:
            value = f"(u8){into}.e[0] != 0" if result.dtype is bool_ else self.expressions.bits(kind, into)
            self.say(op, f"{kind} {name} = {value};")

    def write_store(self, op: Op) -> None:
        pointer, value, *mask = op.operands
        guard = f"if ({self.whole(mask[0])}) " if mask else ""
        address = self.whole(pointer)
        if memory.is_direct(pointer, value):
            self.say(op, f"{guard}{memory.direct(self.dialect, pointer, address, value)} = {self.whole(value)};")
        else:
            words = f"Vec<u32, {-(-value.nbytes // 4)}>"
            stores = memory.store(self.dialect, pointer, address, value, op.attrs["align"], "w")
            self.say(op, f"{guard}{{ {words} w = {self._as_type(value, words)}; {stores} }}")

    def _instruction(self, op: Op, repeats: int) -> inline_ptx.Call:
        form = op.attrs["form"]

        def operand(name: str, node: Node) -> inline_ptx.Operand:
            if node.dtype.name == "local":
                held = registers_of(form.operands[name], node)
                changes = form.accesses[name].kind != "read"
                return inline_ptx.Operand(name, node, self.registers(held), held.dtype, changes)
            indices: Sequence[int | str] = ["i"] if repeats else range(max(node.length, 1))
            return inline_ptx.Operand(name, node, [self.element(node, i) for i in indices])

        results = list(map(operand, form.results, op.results))
        operands = list(map(operand, form.operands, op.operands))
        text = "" if op in self.without else form.text_for(self.function.target)
        return inline_ptx.Call(form, text, results, operands)

    def _pin(self, op: Op, batch: Sequence[Op]) -> None:
        """A statement pins its own operands."""
        named = {held for other in batch for held, changes in held_by(other) if changes or op is batch[0]}
        for held in self.pins.of(op):
            if held not in named:
                self.say(op, inline_ptx.pinning(self.registers(held), held.dtype))

    def write_call(self, op: Op, *rest: Op) -> None:
        form = op.attrs["form"]
        batch = (op, *rest)
        repeats = op.results[0].length if form.elementwise else 0
        if form.is_cpp:
            self._call_cpp(op, form.text_for(self.function.target), repeats)
            return
        declared = "".join(f"{'u32' if n.dtype is bool_ else type_of(n)} {self.name(n)}; " for n in op.results)
        if not self.dialect.has_ptx:
            template = "" if op in self.without else form.text
            names = [self.name(node) for node in op.results]
            self.say(op, declared + cdna.assembly(op, template, self.whole, names))
            return
        statement = inline_ptx.statement([self._instruction(call, repeats) for call in batch])
        if not has_sync(op, "drain"):
            self._pin(op, batch)
        self.say(rest[0] if rest else op, declared + (unrolled(repeats, statement) if repeats else statement))
        if has_sync(batch[-1], "drain"):
            self._pin(batch[-1], batch)
        for node in op.results:
            if node.dtype is bool_:
                self.texts[node] = f"(bool){self.texts[node]}"

    def _call_cpp(self, op: Op, template: str, repeats: int) -> None:
        """An instruction with effects stays where it is. Its result may be of any C++ type with the right bytes."""
        form = op.attrs["form"]
        operands = dict(zip(form.operands, op.operands, strict=True))

        def compute(index: int | str) -> str:
            return inline_ptx.substitute(template, lambda name: self.element(operands[name], index))

        if repeats:
            self.each(op, op.results[0], compute)
        elif form.pure:
            self.define(op, compute(0))
        else:
            text = inline_ptx.substitute(template, lambda name: self.whole(operands[name]))
            for node in op.results:
                text = f"{type_of(node)} {self.name(node)} = {self.expressions.bits(type_of(node), text)};"
            self.say(op, text)

    # Text

    def write_print(self, op: Op) -> None:
        self.say(op, self.dialect.printing(op, op.operands, self.whole))

    def write_assert(self, op: Op) -> None:
        self.say(op, self.dialect.asserting(op, self.function.name, self.whole))

    # Control

    def carried(self, label: Op, values: list[Node]) -> list[tuple[Node, Node]]:
        return [(to, value) for to, value in zip(label.results, values, strict=True) if to in self.needed]

    def nested(self, op: Op, region: Region) -> None:
        self.depth += 1
        self.region(region, op)
        self.depth -= 1

    def write_block(self, op: Op) -> None:
        for node in op.results:
            if node in self.needed:
                self.say(None, f"{type_of(node)} {self.name(node)};")
        self.say(op, f"if ({self.whole(op.operands[0])}) {{" if op.operands else "{")
        self.nested(op, op.regions[0])
        if op.operands:
            self.say(None, "} else {")
            written = len(self.lines)
            self.nested(op, op.regions[1])
            if len(self.lines) == written:
                self.lines.pop()
        self.say(None, f"}} {self.name(op)}:;" if op in self.jumped_to else "}")

    write_if = write_block

    def write_loop(self, op: Op) -> None:
        for to, value in self.carried(op, op.operands):
            self.say(op, f"{type_of(to)} {self.name(to)} = {self.whole(value)};")
        if op in self.timers:
            self.say(op, f"u32 {self.timers[op]} = 0;")
        self.say(op, "while (true) {")
        self.nested(op, op.regions[0])
        self.say(None, "}")

    def exit(self, op: Op, falls_there: bool) -> None:
        label = op.attrs["label"]
        moves = [(to, self.whole(value)) for to, value in self.carried(label, op.operands) if to is not value]
        if label.kind == "loop" and len(moves) > 1:  # a new value may be computed from another's old one
            staged = [(to, self.fresh("next"), value) for to, value in moves]
            self.say(op, " ".join(f"{type_of(to)} {name} = {value};" for to, name, value in staged))
            moves = [(to, name) for to, name, _ in staged]
        statements = [f"{self.name(to)} = {value};" for to, value in moves]
        if label in self.timers:
            statements.append(waits.before_next_try(list(self.timers).index(label), self.timers[label]))
        if not falls_there:
            self.jumped_to.add(label)
            statements.append("continue;" if label.kind == "loop" else f"goto {self.name(label)};")
        if statements:
            self.say(op, " ".join(statements))
