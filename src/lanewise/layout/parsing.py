"""Reading a layout back from its text.

    layout  = [swizzle "o" [integer "o"]] nest of integers [":" nest of strides]
    swizzle = "Sw<" integer "," integer "," integer ">"
    stride  = ["^"] (integer | "[" integers "]")

CuTe's output is read too: `_4` for a static 4, and `S<3,4,3>` or `Swizzle<3,4,3>` for a swizzle.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NoReturn

from lanewise.layout.core import Layout, Nest
from lanewise.layout.errors import LayoutError
from lanewise.layout.strides import Step, Stride, Xor
from lanewise.layout.swizzles import Swizzle, Swizzled

LONGEST_TEXT = 2000
DEEPEST_NEST = 32
MOST_DIGITS = 30
_FIX = "write a layout as in (4,(2,3)):(2,(1,8)), (4,8):([0,1],[1,0]), (4,4):(^5,^1) or Sw<3,3,3> o (8,64):(64,1)"
_INTEGER = re.compile(r"_?-?[0-9]+")
_TOKEN = re.compile(rf"{_INTEGER.pattern}|Swizzle|Sw|\S")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [(found[0], found.start()) for found in _TOKEN.finditer(text)] + [("", len(text))] * 2
        self.position = 0

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.position + ahead][0]

    def fail(self, expected: str) -> NoReturn:
        column = self.tokens[self.position][1]
        start = max(column - 40, 0)
        excerpt = "".join(c if c.isprintable() else " " for c in self.text[start : column + 40])
        raise LayoutError(f"expected {expected}\n  {excerpt}\n  {' ' * (column - start)}^", _FIX)

    def accept(self, *tokens: str) -> bool:
        found = self.peek() in tokens
        self.position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(f"`{token}`" if token else "the end of the layout")

    def integer(self) -> int:
        token = self.peek()
        if not _INTEGER.fullmatch(token):
            self.fail("an integer")
        if len(token) > MOST_DIGITS:
            self.fail(f"an integer of at most {MOST_DIGITS} digits")
        self.position += 1
        return int(token.lstrip("_"))

    def items(self, read: Callable[[], Any], close: str) -> tuple[Any, ...]:
        found = []
        while not self.accept(close):
            found.append(read())
            if self.peek() != close and not self.accept(","):
                self.fail(f"`,` or `{close}`")
        return tuple(found)

    def nest(self, read: Callable[[], Any], depth: int = 0) -> Nest:
        if depth > DEEPEST_NEST:
            self.fail(f"at most {DEEPEST_NEST} levels of brackets")
        return self.items(lambda: self.nest(read, depth + 1), ")") if self.accept("(") else read()

    def stride(self) -> Stride:
        flips = self.accept("^")
        stride = Step(self.items(self.integer, "]")) if self.accept("[") else self.integer()
        return Xor(stride) if flips else stride

    def layout(self) -> Layout:
        shape = self.nest(self.integer)
        stride = self.nest(self.stride) if self.accept(":") else None
        self.expect("")
        return Layout(shape, stride)

    def swizzled(self) -> Swizzled:
        self.expect("<")
        numbers = self.items(self.integer, ">")
        if len(numbers) != 3:
            self.position -= 1
            self.fail("three integers in a swizzle")
        self.expect("o")
        offset = 0
        if self.peek(1) == "o":
            offset = self.integer()
            self.expect("o")
        return Swizzled(Swizzle(*numbers), offset, self.layout())


def parse(text: str) -> Layout | Swizzled:
    if not isinstance(text, str):
        raise LayoutError(f"expected the text of a layout; found a {type(text).__name__}", _FIX)
    if len(text) > LONGEST_TEXT:
        raise LayoutError(f"a layout's text has at most {LONGEST_TEXT} characters; found {len(text)}", _FIX)
    parser = _Parser(text)
    return parser.swizzled() if parser.accept("Sw", "S", "Swizzle") else parser.layout()
