"""What a piece of Python's bytecode reads, found without running it."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

Path = tuple[str, ...]  # a global or closure variable, and the attributes that are taken of it straight away
_LAYOUT = ("EXTENDED_ARG", "NOP", "PUSH_NULL")


class Reads(NamedTuple):
    """Each with the first line that has it."""

    paths: dict[Path, int]
    variables: dict[str, int]  # its own, and those of the code in it
    attributes: dict[str, int]  # and also globals and strings, which may name one
    imports: dict[str, int]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions, classes and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, int]]:
    starts = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        if step.opname not in _LAYOUT:
            yield step, line


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType) -> Reads:
    found = Reads({}, {}, {}, {})
    for part in nested_code(code):
        paths: list[tuple[list[str], int]] = []
        extending = False
        module = ""
        for step, line in _steps(part):
            is_outer = step.opname == "LOAD_DEREF" and step.argval in part.co_freevars
            if is_outer or step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                paths.append(([step.argval], line))
                extending = True
            elif extending and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                paths[-1][0].append(step.argval)
            else:
                extending = False
            if step.opname == "IMPORT_NAME":
                module = step.argval
                found.imports.setdefault(module, line)
            elif step.opname == "IMPORT_FROM":
                found.imports.setdefault(f"{module}.{step.argval}".lstrip("."), line)
            is_variable = step.opcode in dis.haslocal or step.opcode in dis.hasfree
            for name in step.argval if isinstance(step.argval, tuple) else (step.argval,):
                if isinstance(name, str) and "LOAD" in step.opname:
                    (found.variables if is_variable else found.attributes).setdefault(name, line)
        for path, line in paths:
            if path[0].isidentifier():  # pytest adds names such as @pytest_ar
                found.paths.setdefault(tuple(path), line)
    return found


def fingerprint(code: CodeType) -> list[object]:
    """Equal for two compilations of one `def`, wherever it stands in its file and whatever that file imports."""
    steps = [step for step, _ in _steps(code)]

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return sum(other.offset < step.argval for other in steps)
        if isinstance(step.argval, CodeType):
            return fingerprint(step.argval)
        return step.argval if isinstance(step.argval, frozenset) else repr(step.argval)

    return [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(step)) for step in steps]
