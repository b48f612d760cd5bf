"""`ops.matmul`. Its gradients are in `ops.pytorch.matmul`."""

from __future__ import annotations

from typing import NamedTuple, cast

import lanewise as lw
from lanewise.ops.common.checks import FLOATS, output, require_array
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.results import AnyArray, broadcast_shapes, broadcasts, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.gemm.launch import LONGEST, gemm
from lanewise.ops.registry import DTypeLike, implementation, operator


class _Family(NamedTuple):
    """Types that may be multiplied with one another."""

    dtypes: tuple[lw.DType, ...]
    default_result: lw.DType
    targets: str


_FAMILIES = {
    dtype: family
    for family in (
        _Family((lw.f16,), lw.f16, "sm_80+ gfx942 gfx950"),
        _Family((lw.bf16,), lw.bf16, "sm_80+ gfx942 gfx950"),
        _Family((lw.e4m3, lw.e5m2), lw.bf16, "sm_89+ gfx950"),
        _Family((lw.e4m3fnuz, lw.e5m2fnuz), lw.bf16, "gfx942"),
        _Family((lw.i8, lw.u8), lw.i32, "sm_80+ gfx942 gfx950"),
    )
    for dtype in family.dtypes
}


def can_multiply(dtype: lw.DType, target: lw.Target) -> bool:
    return dtype in _FAMILIES and target.matches(_FAMILIES[dtype].targets)


def _result_dtype(
    a: lw.ArrayLike, b: lw.ArrayLike, out_dtype: object, out: lw.ArrayLike | None, is_scaled: bool
) -> lw.DType:
    require_array("a", a, _FAMILIES)
    family = _FAMILIES[cast(lw.DType, a.dtype)]
    require_array("b", b, family.dtypes)
    default = lw.bf16 if is_scaled else family.default_result
    allowed = FLOATS if default.is_float else (*FLOATS, lw.i32)
    if out_dtype is not None and out_dtype not in allowed:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, allowed))}; found {out_dtype}")
    if out_dtype is None and out is not None:
        require_array("out", out, allowed)
        out_dtype = out.dtype
    return cast(lw.DType, out_dtype or default)


def _result_shape(a: lw.ArrayLike, b: lw.ArrayLike) -> tuple[int, ...]:
    for name, x in (("a", a), ("b", b)):
        if not x.ndim or any(surely(n > LONGEST) for n in x.shape):
            raise ValueError(f"{name} must have at least one axis, and none longer than {LONGEST}; found {x.shape}")
    shapes = f"their shapes are {a.shape} and {b.shape}"
    a_columns = a.shape[-1]
    b_rows = b.shape[-2 if b.ndim > 1 else 0]
    if surely(a_columns != b_rows):
        raise ValueError(f"a has {a_columns} columns but b has {b_rows} rows: {shapes}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise ValueError(f"the batches of a and b do not broadcast: {shapes}")
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))


def _require_scale(name: str, scale: lw.ArrayLike | None, each: tuple[int, ...], length: int) -> None:
    """It is one number, a vector of `length`, or broadcasts to the shape `each`."""
    require_array(name, scale, [lw.f32])
    if scale is not None and not (
        broadcasts(scale.shape, (length,)) or (scale.ndim > 1 and broadcasts(scale.shape, each))
    ):
        raise ValueError(
            f"{name} must be one number, have shape ({length},) or broadcast to {each}; found {scale.shape}"
        )


def _require_scales(
    a: lw.ArrayLike, b: lw.ArrayLike, scale_a: lw.ArrayLike | None, scale_b: lw.ArrayLike | None
) -> None:
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()
    m = a.shape[-2] if a.ndim > 1 else 1
    n = b.shape[-1] if b.ndim > 1 else 1
    _require_scale("scale_a", scale_a, (*batch, m, 1), m)
    _require_scale("scale_b", scale_b, (*batch, 1, n), n)
    if cast(lw.DType, a.dtype).bits != 8:
        raise TypeError(f"scale_a and scale_b are for 8-bit operands; a is {a.dtype}")


def require_mma(name: str, x: lw.Array) -> None:
    target = lw.target_of(x)
    if not can_multiply(x.dtype, target):
        wanted = ", ".join(_FAMILIES[x.dtype].targets.split()).replace("+", " or later")
        raise TypeError(f"{name} is {x.dtype}, whose MMA needs {wanted}; this is {target.name}")


@operator(autocast=("a", "b"), later=("scale_a", "scale_b"))
def matmul(
    a: AnyArray,
    b: AnyArray,
    *,
    bias: AnyArray | None = None,
    activation: str | None = None,
    out_dtype: DTypeLike | None = None,
    scale_a: AnyArray | None = None,
    scale_b: AnyArray | None = None,
    out: AnyArray | None = None,
) -> AnyArray:
    """`activation(a @ b + bias)`, with NumPy's rules for batches and vectors. The same inputs give the same bits.

    `a` and `b` are both f16, both bf16, both 8-bit floats or both 8-bit integers; the result is by default f16, bf16,
    bf16 or i32. It accumulates in f32 or i32. `bias` has an element for each column. `activation` is "relu" or "gelu".

    8-bit operands may have f32 scales, which multiply the product: `scale_a` is one number or one for each row, and
    `scale_b` one number or one for each column. The result is then a float, by default bf16.
    """
    is_scaled = scale_a is not None or scale_b is not None
    dtype = _result_dtype(a, b, out_dtype, out, is_scaled)
    shape = _result_shape(a, b)
    if is_scaled:
        _require_scales(a, b, scale_a, scale_b)
    activations = [None, "relu", "gelu"] if dtype.is_float else [None, "relu"]
    if activation not in activations:
        raise ValueError(f"for a result of {dtype}, activation must be one of {activations}; found {activation!r}")
    require_array("bias", bias, FLOATS if dtype.is_float else [dtype], b.shape[-1:] if b.ndim > 1 else (1,))
    return output(out, shape, dtype, like=a)


@implementation(matmul)
def _launch_matmul(
    a: lw.Array,
    b: lw.Array,
    bias: lw.Array | None,
    activation: str | None,
    scale_a: lw.Array | None,
    scale_b: lw.Array | None,
    result: lw.Array,
) -> None:
    require_mma("a", a)
    target = lw.target_of(a)
    if target.is_amd and lw.u8 in (a.dtype, b.dtype):
        raise TypeError(f"{'a' if a.dtype is lw.u8 else 'b'} is u8, but {target.name} multiplies only signed integers")
    if not result.size:
        return
    # A vector is a matrix of one row, whose axis the result lacks.
    a_mk = a if a.ndim > 1 else a.unsqueeze(0)
    b_nk = b.mT if b.ndim > 1 else b.unsqueeze(0)
    c = result if b.ndim > 1 else result.unsqueeze(-1)
    c = c if a.ndim > 1 else c.unsqueeze(-2)
    if scale_a is not None and scale_a.ndim == 1:
        scale_a = scale_a.unsqueeze(-1)
    gemm(a_mk, b_nk, c, pack(Epilogue, bias=bias, activation=activation, scale_a=scale_a, scale_b=scale_b))
