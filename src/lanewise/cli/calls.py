"""Calls of an operator over ranges of sizes, as a command line spells them: `a=bf16[M,4096] b=bf16[1024,4096].T`."""

from __future__ import annotations

import ast
import itertools
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from lanewise import ops
from lanewise.ops.registry import DTYPES

_ARRAY = re.compile(r"(?P<dtype>\w+)\[(?P<extents>[\w, ]*)\](?P<transposed>\.T)?")
_RANGE = re.compile(r"(?P<name>[A-Za-z_]\w*)=(?P<first>\d+):(?P<last>\d+)(:(?P<step>[1-9]\d*))?")


def operator_named(name: str) -> Callable[..., object]:
    """One of `lanewise.ops`, or `module:function`."""
    if ":" not in name and name not in ops.__all__:
        raise ValueError(f"{name} is not in lanewise.ops; write your own operator as module:function")
    try:
        found: Callable[..., object] = pkgutil.resolve_name(name if ":" in name else f"{ops.__name__}:{name}")
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{name} cannot be imported: {error}") from None
    return found


def _range(text: str) -> tuple[str, range]:
    if not (match := _RANGE.fullmatch(text)) or int(match["first"]) > int(match["last"]):
        raise ValueError(f"a size is NAME=FIRST:LAST or NAME=FIRST:LAST:STEP, with FIRST at most LAST; found {text}")
    return match["name"], range(int(match["first"]), int(match["last"]) + 1, int(match["step"] or 1))


def _extent(word: str, sizes: Mapping[str, int]) -> int:
    if not word.isdecimal() and word not in sizes:
        raise ValueError(f"the extent {word} has no range; add --size {word}=FIRST:LAST")
    return int(word) if word.isdecimal() else sizes[word]


def _value(text: str, sizes: Mapping[str, int]) -> object:
    """An array's memory is never touched, so it costs only addresses."""
    if array := _ARRAY.fullmatch(text):
        if array["dtype"] not in DTYPES:
            raise ValueError(f"{array['dtype']} is not a type, such as bf16 or f32")
        shape = [_extent(word, sizes) for word in re.findall(r"\w+", array["extents"])]
        made = np.empty(shape, DTYPES[array["dtype"]].numpy)
        return made.swapaxes(-1, -2) if array["transposed"] else made
    if text.isidentifier() and text not in ("True", "False", "None"):
        return sizes.get(text, text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(f"{text} is neither an array, such as bf16[M,4096], nor a word or a Python literal") from None


def calls(arguments: Sequence[str], sizes: Sequence[str]) -> Iterator[dict[str, object]]:
    """The arguments by name, for each combination of the sizes."""
    ranges = dict(map(_range, sizes))
    if unnamed := [text for text in arguments if "=" not in text]:
        raise ValueError(f"an argument is NAME=VALUE; found {unnamed[0]}")
    texts = dict(text.split("=", 1) for text in arguments)
    for combination in itertools.product(*ranges.values()):
        chosen = dict(zip(ranges, combination, strict=True))
        yield {name: _value(text, chosen) for name, text in texts.items()}
