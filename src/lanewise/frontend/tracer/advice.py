"""What to write instead, for the exceptions that Python raises at habits from NumPy, PyTorch and other languages."""

from __future__ import annotations

import re

_NUMBERS = "'(Value|Vector|Tile)'"
# The first pattern that the exception's text matches decides.
_FIXES = {
    r"does not support ufuncs": "use lw.exp, lw.maximum and so on in place of NumPy's functions",
    rf"{_NUMBERS} object has no attribute '(astype|to|float|half)'": "to convert, call the type, as in lw.f32(x)",
    r"operand type.* for @=?: .*'(Tile|Tensor)'": "multiply matrices by lw.mma, into an lw.Accumulator",
    r"(operand type|not supported between).*'Accumulator'": "acc.load() gives its contents as a tile",
    r"(operand type|not supported between).*'Tensor'": (
        "a tensor is a view of memory: index one element, or read it by .load() or by a group's load"
    ),
    r"'(Tile|Tensor)' object has no attribute '(transpose|trans|t|swapaxes)'": "use .T or .permute(...)",
    r"'(Group|_OfGrid)' object has no attribute 'store'": "a tile stores itself: tile.store(view)",
    r"'(Group|_OfGrid)' object has no attribute '(zeros|ones)'": "use .full(value, dtype, shape)",
    r"^(shared|local)\(\) takes 2 positional": "give the shape as one tuple, and any options by name",
    r"'Axes' object is not callable": "take its .x, .y or .z",
}


def fix_for(error: Exception) -> str:
    if not isinstance(error, TypeError | AttributeError):
        return ""
    return next((fix for pattern, fix in _FIXES.items() if re.search(pattern, str(error))), "")
