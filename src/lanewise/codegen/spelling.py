"""How types, constants, names and text are spelled in C++.

Floats narrower than 32 bits are their bit patterns. A vector is a `Vec`; elements narrower than 32 bits are packed into
u32 words, as they are in registers, so that loading, carrying and storing them costs no instructions.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.ir.arithmetic import bits_of
from lanewise.ir.nodes import Array, Node
from lanewise.ir.types import DType, bool_, f32, f64

PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef float f32; typedef double f64; typedef u16 f16, bf16;
typedef u8 i4, u4, e4m3, e5m2, e4m3fnuz, e5m2fnuz, e8m0, e2m1;
template <class T, int N> struct Vec { T e[N]; };
"""
_POINTERS = {"global": "u64", "shared": "u32", "cluster": "u32", "local": "char*", "tensor_map": "u64"}
_LOOP = re.compile(r'_Pragma\("unroll"\) for \(int i = 0; i < (?P<count>\d+); i \+= (?P<step>\d+)\) (?P<statement>.*)')
_MANY_LOOPS = 500
_FEW_TRIPS = 4


def scalar_type(dtype: DType) -> str:
    return "bool" if dtype is bool_ else _POINTERS.get(dtype.name, dtype.name)


def per_word(dtype: DType) -> int:
    """How many elements of a vector share one of its entries."""
    return 32 // dtype.bits if dtype.bits < 32 and dtype is not bool_ else 1


def type_of(node: Node) -> str:
    if not node.length:
        return scalar_type(node.dtype)
    n = per_word(node.dtype)
    return f"Vec<{'u32' if n > 1 else scalar_type(node.dtype)}, {-(-node.length // n)}>"


def element(vector: str, dtype: DType, index: int | str) -> str:
    n = per_word(dtype)
    if n == 1:
        return f"{vector}.e[{index}]"
    if isinstance(index, int):
        shifted = f"{vector}.e[{index // n}] >> {index % n * dtype.bits}"
    else:
        shifted = f"{vector}.e[{index} / {n}] >> {index} % {n} * {dtype.bits}"
    return f"({dtype})({shifted} & 15)" if dtype.bits == 4 else f"({dtype})({shifted})"


def packing(vector: str, dtype: DType, bits: str) -> str:
    """A statement that puts `bits` at element `i` of a packed vector, where there are zeros."""
    n = per_word(dtype)
    return f"{vector}.e[i / {n}] |= {bits} << i % {n} * {dtype.bits};"


def unrolled(count: int, statement: str, step: int = 1) -> str:
    """A loop over `i`. It must end its line."""
    return f'_Pragma("unroll") for (int i = 0; i < {count}; i += {step}) {statement}'


def with_fewer_loops(source: str) -> str:
    """NVRTC's time grows with the square of the number of loops. If there are many, the shortest are written out."""

    def written_out(loop: re.Match[str]) -> str:
        trips = range(0, int(loop["count"]), int(loop["step"]))
        if len(trips) > _FEW_TRIPS:
            return loop[0]
        return " ".join(f"{{ constexpr int i = {i}; {loop['statement']} }}" for i in trips)

    return _LOOP.sub(written_out, source) if len(_LOOP.findall(source)) > _MANY_LOOPS else source


def widened(expression: str, dtype: DType) -> str:
    """The bits of a narrow element in the low end of a word."""
    return f"(u32)(u{max(dtype.bits, 8)})({expression})"


def from_elements(node: Node, elements: Sequence[str]) -> str:
    n = per_word(node.dtype)
    bits = node.dtype.bits
    if n > 1:
        shifted = [f"{widened(x, node.dtype)} << {i % n * bits}" for i, x in enumerate(elements)]
        elements = [" | ".join(shifted[i : i + n]) for i in range(0, len(shifted), n)]
    return from_entries(node, elements)


def from_entries(node: Node, entries: Sequence[str]) -> str:
    return type_of(node) + "{{" + ", ".join(entries) + "}}"


def literal(array: Array, dtype: DType) -> str:
    """The one element of `array`."""
    value: Any = array.ravel()[0]
    if dtype is bool_:
        return "true" if value else "false"
    if dtype in (f32, f64) and np.isfinite(value):
        text = f"{value!s}{'f' * (dtype is f32)}"
        return f"({text})" if np.signbit(value) else text
    if dtype.is_float:
        bits = f"{int(bits_of(array).ravel()[0]):#x}"
        from_bits = {f32: f"__uint_as_float({bits}u)", f64: f"__longlong_as_double({bits}ull)"}
        return from_bits.get(dtype, f"({dtype}){bits}")
    number = int(value) & 15 if dtype.bits == 4 else int(value)
    if dtype.kind == "pointer" or dtype.bits < 32:
        return f"({scalar_type(dtype)}){number}"
    suffix = "u" * (dtype.kind == "uint") + "ll" * (dtype.bits == 64)
    if number >= 0:
        return f"{number}{suffix}"
    # C++ negates a positive literal, and the lowest number has none in its own type.
    return f"({number + 1}{suffix} - 1)" if number == dtype.lowest else f"({number}{suffix})"


def identifier(name: str, suffix: object) -> str:
    """An author's name, made safe. The suffix keeps it apart from keywords, built-ins and macros."""
    stem = re.sub("[^A-Za-z0-9]+", "_", name).strip("_")
    return f"{stem[0].lower() + stem[1:] if stem[:1].isalpha() else 'v' + stem}_{suffix}"


def string(text: str) -> str:
    """A string literal in which nothing of `text` has a meaning."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode(errors="replace"))
    return f'"{"".join(plain)}"'


@functools.lru_cache(maxsize=256)
def path(file: str) -> str:
    """For `#line`. The assembler cannot read a double quote in a file's name, even an escaped one."""
    return string(file.replace('"', "'"))
