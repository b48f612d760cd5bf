"""Where each target gets the functions that are not correctly rounded."""

from __future__ import annotations

import math
from typing import Any

from lanewise.frontend.scalars import arithmetic, elementary
from lanewise.frontend.scalars.arithmetic import in_common_type
from lanewise.frontend.scalars.values import coerce, common_type, plain, wrap
from lanewise.frontend.trace import current
from lanewise.ir.source import CompileError
from lanewise.ir.types import f32, f64
from lanewise.isa import maths
from lanewise.isa.cdna import maths as cdna


def accurate(name: str, *arguments: Any) -> Any:
    if not current().target.is_amd:
        return maths.accurate(name, *arguments)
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
    far = 1 - 2 * approximate("reciprocal", approximate("exp2", x * (2 / math.log(2))) + 1)
    return arithmetic.select(abs(x) < 2.0**-6, x, far)  # near 0 that difference cancels


def power(base: Any, exponent: Any) -> Any:
    def repeated(x: Any, n: int) -> Any:
        if n < 2:
            return x if n else wrap(coerce(1, x.dtype, x.length))
        half = repeated(x, n // 2)
        return half * half * x if n % 2 else half * half

    exponent, is_float = plain(exponent), common_type((base, exponent))[0].is_float
    if isinstance(exponent, int) and 0 <= exponent <= (4 if is_float else 64):
        return in_common_type(lambda x: repeated(x, exponent), base)
    if not is_float:
        raise CompileError(
            f"an integer's power needs a compile-time exponent from 0 to 64; found {exponent!r}",
            "convert the base with lw.f32, or write 1 << n for a power of two",
        )
    return in_common_type(lambda x, y: accurate("pow", x, y), base, exponent)
