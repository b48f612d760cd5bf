"""`ops.matmul`: checks its arguments, shapes them for a kernel and launches it."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

import lanewise as lw
from lanewise.ops.checks import FLOATS, require_array, require_dtype, require_output
from lanewise.ops.gemm import blackwell, cdna, epilogue, operands, plans
from lanewise.ops.gemm.ampere import ampere_matmul
from lanewise.ops.gemm.hopper import hopper_matmul
from lanewise.ops.gemm.tilings import SPAN, Plan, Problem

# The types that may be multiplied with one another, the default type of their result, and the targets that can.
_FAMILIES = {
    (lw.f16,): (lw.f16, "sm_80+ gfx942 gfx950"),
    (lw.bf16,): (lw.bf16, "sm_80+ gfx942 gfx950"),
    (lw.e4m3, lw.e5m2): (lw.bf16, "sm_89+ gfx950"),
    (lw.e4m3fnuz, lw.e5m2fnuz): (lw.bf16, "gfx942"),
    (lw.i8, lw.u8): (lw.i32, "sm_80+ gfx942 gfx950"),
}
LONGEST = 2**31 - 2**24
# Modules with a `choose` and a `configure` like those below, by their targets. The rest have the kernels of `plans.py`.
_OWN_KERNELS: dict[str, Any] = {
    "sm_100a sm_103a sm_107a sm_110a": blackwell,
    "gfx942 gfx950": cdna,
}


def _own_kernel(problem: Problem, target: lw.Target) -> Any:
    if problem.inputs.is_integer and target.matches("sm_103a sm_107a"):  # whose tcgen05 has no integers
        return None
    return next((module for targets, module in _OWN_KERNELS.items() if target.matches(targets)), None)


def choose(problem: Problem, target: lw.Target) -> Plan:
    plan: Plan = (_own_kernel(problem, target) or plans).choose(problem, target)
    return plan


def configure(a: lw.Array, b: lw.Array, c: lw.Array, problem: Problem, plan: Plan) -> tuple[lw.Launch, tuple[Any, ...]]:
    """The launch, and `a`, `b` and `c` as its kernel takes them."""
    target, tiling, clusters = lw.target_of(a), plan.tiling, problem.clusters(plan)
    if own := _own_kernel(problem, target):
        return cast("tuple[lw.Launch, tuple[Any, ...]]", own.configure(a, b, c, problem, plan))
    if not plans.uses_wgmma(target):
        return ampere_matmul[clusters, 128], (a, b, c)

    def mapped(x: lw.Array, extent: int, order: int, sharers: int) -> lw.TensorMap:
        depth = SPAN // x.dtype.itemsize
        return lw.TensorMap(x, (1, (extent if order > 0 else depth) // sharers, depth), swizzle=SPAN)

    (rows, columns), (down, across) = tiling.tile, tiling.cluster
    whole = operands.addressable(c) if c.shape[2] * c.dtype.itemsize % operands.UNIT == 0 else None
    c_map = whole and lw.TensorMap(whole, (1, 16, tiling.piece // c.dtype.itemsize), swizzle=tiling.piece)
    grid = min(clusters, target.sm_count // tiling.blocks) * tiling.blocks
    launch = hopper_matmul.configure(grid, tiling.threads, cluster=tiling.blocks, pdl=True)
    maps = mapped(a, tiling.short or rows, problem.a_order, across), mapped(b, columns, problem.b_order, down)
    return launch, (*maps, c_map or c)


def _add_parts(parts: lw.Array | None, bias: lw.Array | None, c: lw.Array, activation: str | None) -> None:
    (batch, m, n), (rows, columns) = c.shape, epilogue.FINISHED_AT_ONCE
    grid, pdl = batch * lw.cdiv(m, rows) * lw.cdiv(n, columns), lw.target_of(c).matches("sm_90+")
    launch = epilogue.add_parts.configure(grid, epilogue.FINISHING_THREADS, pdl=pdl)
    launch(parts, bias, c, ACTIVATION=activation, PDL=pdl)


def multiply(a: lw.Array, b: lw.Array, bias: lw.Array | None, c: lw.Array, activation: str | None) -> None:
    """`a` is [..., M, K], `b` is [..., N, K], and `c` has the whole batch."""
    flat = operands.merged(c, c.ndim - 2)
    if flat is None:
        multiply(a, b, bias, staged := lw.empty(c.shape, c.dtype, like=c), activation)
        return operands.copy(staged, c)
    if not a.shape[-1]:
        return _add_parts(None, bias, flat, activation)
    if math.prod(b.shape[:-2]) == 1 < flat.shape[0]:  # then the batch is just more rows
        rows, results = operands.merged(a, a.ndim - 1), operands.merged(flat, 2)
        if rows and results and rows.shape[0] <= LONGEST:
            return multiply(rows, b.as_strided(b.shape[-2:], b.strides[-2:]), bias, results, activation)
    (batch, m, n), k = flat.shape, a.shape[-1]
    (a, a_order), (b, b_order) = (operands.readable(x, c.shape[:-2]) for x in (a, b))
    problem = Problem(batch, m, n, k, a.dtype, c.dtype, a_order, b_order)
    plan = choose(problem, lw.target_of(a))
    form, is_whole = problem.form(plan, activation), plan.splits == 1
    parts = None if is_whole else lw.empty((batch, plan.splits, m, n + -n % 4), form.sums, like=a)  # rows for TMA
    launch, (left, right, result) = configure(a, b, (parts and operands.merged(parts, 2)) or flat, problem, plan)
    steps = lw.cdiv(problem.steps, plan.splits)
    launch(
        left, right, bias if is_whole else None, result, steps, plan.splits, plan.band, TILING=plan.tiling, FORM=form
    )
    return None if is_whole else _add_parts(parts, bias, flat, activation)


def _result_type(a: Any, b: Any, out_dtype: Any, out: Any) -> lw.DType:
    require_array("a", a, [dtype for family in _FAMILIES for dtype in family])
    family = next(family for family in _FAMILIES if a.dtype in family)
    require_array("b", b, family)
    default, targets = _FAMILIES[family]
    if not (target := lw.target_of(a)).matches(targets):
        wanted = ", ".join(targets.split()).replace("+", " or later")
        raise TypeError(f"a is {a.dtype}, whose product needs {wanted}; this is {target.name}")
    if target.is_amd and lw.u8 in (a.dtype, b.dtype):
        raise TypeError(f"{'a' if a.dtype is lw.u8 else 'b'} is u8, but {target.name} multiplies only signed integers")
    allowed = FLOATS + (lw.i32,) * (default is lw.i32)
    if out_dtype is not None:
        return require_dtype("out_dtype", out_dtype, allowed)
    if out is not None:
        require_array("out", out, allowed)
    return default if out is None else out.dtype


def _as_matrices(name: str, x: lw.Array, is_transposed: bool) -> lw.Array:
    """With K last. A vector is one row."""
    if not x.ndim or max(x.shape) > LONGEST:
        raise ValueError(f"{name} must have at least one axis, and none longer than {LONGEST}; found {x.shape}")
    if x.ndim == 1:
        return x.as_strided((1, *x.shape), (0, *x.strides))
    return operands.swapped(x) if is_transposed else x


@lw.operator
def matmul(
    a: Any, b: Any, *, bias: Any = None, activation: str | None = None, out_dtype: Any = None, out: Any = None
) -> Any:
    """`activation(a @ b + bias)`, with NumPy's rules for batches and vectors. The same inputs give the same bits.

    `a` and `b` are both f16, both bf16, both 8-bit floats or both 8-bit integers; the result is by default f16, bf16,
    bf16 or i32. Sums are in f32 or i32. `bias` has one element for each column, and `activation` is "relu" or "gelu".
    """
    dtype = _result_type(a, b, out_dtype, out)
    left, right = _as_matrices("a", a, False), _as_matrices("b", b, True)
    (m, k), (n, depth) = left.shape[-2:], right.shape[-2:]
    if k != depth:
        raise ValueError(f"a has {k} columns but b has {depth} rows: their shapes are {a.shape} and {b.shape}")
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ValueError(f"the batches of a and b do not broadcast: their shapes are {a.shape} and {b.shape}") from None
    options = [name for name in epilogue.ACTIVATIONS if dtype.is_float or name != "gelu"]
    if not isinstance(activation, str | None) or activation not in options:
        raise ValueError(f"for a result of {dtype}, activation must be one of {options}; found {activation!r}")
    if bias is not None:
        require_array("bias", bias, FLOATS if dtype.is_float else [dtype], (n,))
    shape = (*batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1))
    if out is None:
        out = lw.empty(shape, dtype, like=a)
    else:
        require_array("out", out, [dtype], shape)
        require_output(out, {"a": a, "b": b, "bias": bias})
    if out.size:
        given = iter(out.strides)
        strides = [next(given) if kept else 0 for kept in (*[True] * len(batch), a.ndim > 1, b.ndim > 1)]
        multiply(left, right, bias, out.as_strided((*batch, m, n), strides), activation)
    return out
