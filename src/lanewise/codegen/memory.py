"""C++ for loads and stores. A vector moves in the widest pieces that its proven alignment allows."""

from __future__ import annotations

from collections.abc import Iterator

from lanewise.codegen.dialects import Dialect
from lanewise.codegen.spelling import scalar_type
from lanewise.ir.nodes import Node
from lanewise.ir.types import bool_
from lanewise.isa.record import PTX_SPACES

_PIECES = {16: "uint4", 8: "uint2", 4: "u32", 2: "u16", 1: "u8"}


def _place(dialect: Dialect, space: str, pointer: str, offset: int, kind: str, reading: bool = False) -> str:
    template = (reading and dialect.reads.get(space)) or dialect.places[space]
    return template.format(kind=kind, address=f"{pointer} + {offset}" if offset else pointer)


def is_direct(pointer: Node, value: Node) -> bool:
    """Whether an access is one plain C++ expression."""
    return not value.length and value.dtype is not bool_ and pointer.dtype.name != "cluster"


def direct(dialect: Dialect, pointer: Node, text: str, value: Node, reading: bool = False) -> str:
    return _place(dialect, pointer.dtype.name, text, 0, scalar_type(value.dtype), reading)


def _as_whole(dialect: Dialect, pointer: Node, text: str, value: Node, align: int) -> str | None:
    """A local array's words as one `Vec`. NVRTC takes far longer over the same registers one by one."""
    if pointer.dtype.name != "local" or max(align, value.dtype.itemsize) < 4 or value.nbytes % 4:
        return None
    return _place(dialect, "local", text, 0, f"Vec<u32, {value.nbytes // 4}>")


def _pieces(pointer: Node, value: Node, align: int) -> Iterator[tuple[int, int]]:
    """The offset and width of each access."""
    # Local arrays are registers: words are as wide as they need, and let the compiler keep them there.
    widest = 4 if pointer.dtype.name == "local" else 16
    offset = 0
    width = min(max(align, value.dtype.itemsize), widest)
    while offset < value.nbytes:
        while offset + width > value.nbytes:
            width //= 2
        yield offset, width
        offset += width


def _instruction(verb: str, space: str, pointer: str, offset: int, width: int, words: list[str]) -> str:
    """An access as PTX. C++ has no pointer into another block's shared memory, and may split a wide store."""
    shape = f"v{len(words)}.b32" if width > 4 else f"u{8 * width}"
    name = f"{verb}.{PTX_SPACES[space]}.{shape}"
    base = f'"{"l" if space == "global" else "r"}"({pointer})'
    address = f"[%{len(words)} + {offset}]"
    slots = "{" + ", ".join(f"%{i}" for i in range(len(words))) + "}"
    registers = ", ".join(f'"{"=" * (verb == "ld")}r"({word})' for word in words)
    if verb == "ld":
        return f'asm volatile("{name} {slots}, {address};" : {registers} : {base} : "memory");'
    return f'asm volatile("{name} {address}, {slots};" :: {registers}, {base} : "memory");'


def _words(name: str, offset: int, width: int) -> list[str]:
    return [f"{name}.e[{i}]" for i in range(offset // 4, offset // 4 + max(width // 4, 1))]


def load(dialect: Dialect, pointer: Node, text: str, value: Node, align: int, into: str) -> str:
    """Statements that fill the `Vec` of words named `into`."""
    if whole := _as_whole(dialect, pointer, text, value, align):
        return f"{into} = {whole};"
    space = pointer.dtype.name
    statements = []
    for offset, width in _pieces(pointer, value, align):
        words = _words(into, offset, width)
        kind = _PIECES[width]
        parts = [f"t.{field}" for field in "xyzw"[: len(words)]] if width > 4 else ["t"]
        if space == "cluster":
            fetch = f"{kind if width > 4 else 'u32'} t; {_instruction('ld', space, text, offset, width, parts)}"
        else:
            fetch = f"{kind} t = {_place(dialect, space, text, offset, kind, reading=True)};"
        if offset % 4:
            put = f"{words[0]} |= (u32)t << {offset % 4 * 8};"
        else:
            put = " ".join(f"{word} = {part};" for word, part in zip(words, parts, strict=True))
        statements.append(f"{{ {fetch} {put} }}")
    return " ".join(statements)


def store(dialect: Dialect, pointer: Node, text: str, value: Node, align: int, source: str) -> str:
    """Statements that write the `Vec` of words named `source`."""
    if whole := _as_whole(dialect, pointer, text, value, align):
        return f"{whole} = {source};"
    space = pointer.dtype.name
    statements = []
    for offset, width in _pieces(pointer, value, align):
        words = _words(source, offset, width)
        kind = _PIECES[width]
        if width < 4:
            words = [f"{words[0]} >> {offset % 4 * 8}"]
        if space == "cluster" or (width > 4 and dialect.has_ptx):
            statements.append(_instruction("st", space, text, offset, width, words))
        else:
            piece = f"{kind}{{{', '.join(words)}}}" if width > 4 else f"({kind})({words[0]})"
            statements.append(f"{_place(dialect, space, text, offset, kind)} = {piece};")
    return " ".join(statements)
