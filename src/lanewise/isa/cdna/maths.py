"""The functions that clang has for these chips. `frontend/scalars/elementary.py` has the rest."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lanewise.ir.targets import CDNA
from lanewise.isa import maths
from lanewise.isa.cdna.record import instruction
from lanewise.isa.record import Form

ACCURATE = ("exp", "exp2", "log", "log2")
APPROXIMATE = {
    "exp2": "amdgcn_exp2f",
    "log2": "amdgcn_logf",
    "sin": "sinf",
    "cos": "cosf",
    "sqrt": "amdgcn_sqrtf",
    "rsqrt": "amdgcn_rsqf",
    "reciprocal": "amdgcn_rcpf",
}


@instruction(namespace="lw.")
def accurate(name: str, x: Any) -> Form:
    """On f32. Clang expands it around the instruction, to handle subnormals and keep the last bits."""
    return replace(maths.accurate.describe(name, x), text=f"__builtin_{name}f($x0)", targets=CDNA)


@instruction(namespace="lw.")
def approximate(name: str, x: Any) -> Form:
    """One transcendental instruction, on f32."""
    form = maths.approximate.describe(name, x)
    return replace(form, text=f"__builtin_{APPROXIMATE[name]}($x)", is_cpp=True, targets=CDNA)
