"""Where each target gets the functions that are not correctly rounded."""

from __future__ import annotations

import math
from typing import Any

from lanewise.frontend.trace import current
from lanewise.ir.types import f32, f64
from lanewise.isa import maths
from lanewise.isa.cdna import maths as cdna


def accurate(name: str, *arguments: Any) -> Any:
    if not current().target.is_amd:
        return maths.accurate(name, *arguments)
    from lanewise.frontend import arithmetic, elementary  # which import this

    dtype = arguments[0].dtype
    if name == "rsqrt":
        return 1 / arithmetic.calculate("sqrt", dtype(*arguments))
    if dtype is f32 and name in cdna.ACCURATE:
        return cdna.accurate(name, *arguments)
    function = elementary.single_erf if (name, dtype) == ("erf", f32) else elementary.FUNCTIONS[name]
    return dtype(function(*map(f64, arguments)))


def approximate(name: str, x: Any) -> Any:
    if not current().target.is_amd:
        return maths.approximate(name, x)
    if name != "tanh":
        return cdna.approximate(name, x)
    from lanewise.frontend import arithmetic

    far = 1 - 2 * approximate("reciprocal", approximate("exp2", x * (2 / math.log(2))) + 1)
    return arithmetic.select(abs(x) < 2.0**-6, x, far)  # near 0 that difference cancels
