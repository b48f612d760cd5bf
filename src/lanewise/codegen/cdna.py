"""What the C++ for AMD's CDNA chips has of its own. There is no device library, so it all rests on clang's builtins."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lanewise.codegen import inline_ptx, signature, spelling
from lanewise.codegen.expressions import SYMBOLS, Expressions
from lanewise.ir.nodes import Function, Node, Op
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, bf16, bool_, e2m1, f16, f32

# CUDA's names for what both have, so that the rest of the generator need not know. Records use GLOBAL, LDS, Wide,
# `bits` and `opaque` too. Clang waits for every load to LDS ahead of any read of LDS that has no alias scope, which
# would undo counted waits. The `__restrict` of `from_lds` gives a read one, and promises nothing beyond that read.
PRELUDE = f"""\
{spelling.PRELUDE}\
#define __device__ __attribute__((device))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(n) __attribute__((aligned(n)))
#define GLOBAL __attribute__((address_space(1)))
#define LDS __attribute__((address_space(3)))
#define __uint_as_float(x) __builtin_bit_cast(f32, x)
#define __longlong_as_double(x) __builtin_bit_cast(f64, x)
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __clz(x) __builtin_clzg((u32)(x), 32)
#define __clzll(x) __builtin_clzg((u64)(x), 64)
template <class T, int N> using Wide = T __attribute__((ext_vector_type(N)));
typedef Wide<u32, 2> uint2; typedef Wide<u32, 4> uint4;
template <class T, class U> __device__ __forceinline__ auto min(T a, U b) {{ return a < b ? a : b; }}
template <class T, class U> __device__ __forceinline__ auto max(T a, U b) {{ return a < b ? b : a; }}
template <class T> __device__ __forceinline__ T opaque(T x) {{ asm("" : "+v"(x)); return x; }}
template <class T> __device__ __forceinline__ T from_lds(LDS T* __restrict p) {{ return *p; }}
template <class To, class From> __device__ __forceinline__ To bits(From x) {{
  To y{{}}; __builtin_memcpy(&y, &x, sizeof y < sizeof x ? sizeof y : sizeof x); return y;
}}
"""
# Code object version 5 puts the grid's size first among the arguments that the runtime adds.
_GRID = "((const __attribute__((address_space(4))) u32*)__builtin_amdgcn_implicitarg_ptr())"
SPECIAL = {
    **{f"thread.{axis}": f"__builtin_amdgcn_workitem_id_{axis}()" for axis in "xyz"},
    **{f"block.{axis}": f"__builtin_amdgcn_workgroup_id_{axis}()" for axis in "xyz"},
    **{f"grid.{axis}": f"{_GRID}[{i}]" for i, axis in enumerate("xyz")},
}
_NARROW = {f16: "_Float16", bf16: "__bf16"}
_TO_WHOLE = {"rn": "rint", "rz": "trunc", "rm": "floor", "rp": "ceil"}
_SIMDS = 4
_REGISTERS_PER_SIMD = 512
_MOST_WAVES = 8


def _attributes(function: Function) -> str:
    """Registers are limited through the number of waves that must fit on each of a compute unit's SIMDs."""
    waves = -(-function.threads // function.target.warp_size) * (function.min_blocks or 1)
    each = max(-(-waves // _SIMDS), -(-_REGISTERS_PER_SIMD // (function.max_registers or _REGISTERS_PER_SIMD)))
    size = f"amdgpu_flat_work_group_size({function.threads}, {function.threads})"
    return f"__attribute__((global, {size}, amdgpu_waves_per_eu({min(each, _MOST_WAVES)})))"


def head(function: Function, parameters: Sequence[str]) -> list[str]:
    """Shared memory has its size here, which the compiler weighs when it gives out registers."""
    lines = [f'extern "C" void {_attributes(function)}\n{signature.symbol(function)}({", ".join(parameters)}) {{']
    if nbytes := function.bytes_in("shared"):
        lines.append(f"  __attribute__((shared)) __align__(1024) char shared_memory[{nbytes}];")
    return lines


def printing(op: Op, values: list[Node], spell: Callable[[Node], str]) -> str:
    fix = "store the values in an array, or run the kernel under lw.simulate"
    raise CompileError(
        "print needs ROCm's device library on an AMD GPU, which Lanewise does not link", fix, op.location
    )


def asserting(op: Op, kernel: str, spell: Callable[[Node], str]) -> str:
    return f"if (!{spell(op.operands[0])}) __builtin_trap();"


def assembly(op: Op, template: str, spell: Callable[[Node], str], names: Sequence[str]) -> str:
    """The statement of an `lw.asm`, which sets the variables `names`. A vector is one run of adjacent registers."""
    form = op.attrs["form"]
    nodes = [*op.results, *op.operands]
    if any(node.dtype is bool_ or node.dtype.name == "local" for node in nodes):
        raise CompileError("on an AMD GPU, lw.asm takes no bool_ and no lw.local tensor", "pass values", op.location)

    def registers(node: Node) -> str:
        words = -(-node.nbytes // 4)
        return "u32" if words == 1 else f"Wide<u32, {words}>"

    slots = {name: f"%{i}" for i, name in enumerate([*form.results, *form.operands])}
    text = inline_ptx.substitute(template.replace("%", "%%"), slots.__getitem__)
    outputs = ", ".join(f'"=&v"(r{i})' for i in range(len(names)))
    inputs = ", ".join(f'"v"(bits<{registers(node)}>({spell(node)}))' for node in op.operands)
    sections = [spelling.string(text), outputs, inputs, *['"memory"'] * bool(form.accesses or form.syncs)]
    before = "".join(f"{registers(node)} r{i}; " for i, node in enumerate(op.results))
    after = "".join(f" {names[i]} = bits<{spelling.type_of(node)}>(r{i});" for i, node in enumerate(op.results))
    return f"{{ {before}{'asm' if form.pure else 'asm volatile'}({' : '.join(sections)});{after} }}"


class CdnaExpressions(Expressions):
    """The 8-bit floats never come here: the front end converts them in the language."""

    def bits(self, to: str, expression: str) -> str:
        return f"bits<{to}>({expression})"

    def _function(self, kind: str, dtype: DType) -> str:
        if kind in ("min", "max"):
            return f"__builtin_elementwise_{kind}imum"
        return f"__builtin_{super()._function(kind, dtype)}"

    def _narrowed(self, dtype: DType, x: str) -> str:
        """`opaque` keeps the operation that made `x` from being merged with this rounding."""
        return f"bits<{dtype}>(({_NARROW[dtype]})opaque({x}))"

    def pair(self, dtype: DType, low: str, high: str) -> str:
        return f"((u32){self._narrowed(dtype, low)} | (u32){self._narrowed(dtype, high)} << 16)"

    def _pair_arithmetic(self, kind: str, dtype: DType, a: str, b: str) -> str:
        halves = f"bits<Wide<{_NARROW[dtype]}, 2>>"
        return f"bits<u32>({halves}({a}) {SYMBOLS[kind]} {halves}({b}))"

    def _cast(self, x: str, node: Node, dtype: DType, mode: str) -> str:
        source = node.dtype
        plain = f"({spelling.scalar_type(dtype)}){x}"
        if e2m1 in (source, dtype) or not (source.is_float or dtype.is_float):
            return plain
        if source in _NARROW:
            return f"(f32)bits<{_NARROW[source]}>({x})"
        if dtype in _NARROW:
            return self._narrowed(dtype, x)
        if dtype.is_integer:
            return f"{self._saturating(source, dtype)}({self._function(_TO_WHOLE[mode], source)}({x}))"
        is_exact = source.bits < 32 or (source.bits, dtype.bits) == (32, 64)
        return plain if mode == "rn" or is_exact else f"{self._directed(source, dtype, mode)}({x})"

    def _saturating(self, source: DType, dtype: DType) -> str:
        """From a whole float. C++ leaves a conversion open unless the number fits."""
        lowest, end = (f"({source}){float(n)!r}" for n in (dtype.lowest, dtype.highest + 1))
        inside = f"({dtype})(x > {lowest} ? x : x == x ? {lowest} : 0)"
        body = f"return x >= {end} ? ({dtype}){dtype.highest}ull : {inside};"
        return self.helper(f"{source}_to_{dtype}", dtype.name, f"{source} x", body)

    def _directed(self, source: DType, dtype: DType, mode: str) -> str:
        """Round to nearest, and step to the next float where that went the wrong way."""
        back = f"({source})y"
        is_past = "false"
        if source.is_integer:
            back = f"{self._saturating(dtype, source)}(y)"
            is_past = f"y >= ({dtype}){float(source.highest + 1)!r}"
        lower = {"rm": "above", "rz": "above && x > 0"}.get(mode, "false")
        higher = {"rp": "below", "rz": "below && x < 0"}.get(mode, "false")
        code = "i32" if dtype is f32 else "i64"
        body = (
            f"{dtype} y = ({dtype})x; bool above = {back} > x || {is_past}, below = {back} < x; "
            f"{code} code = bits<{code}>(y), step = ({higher}) - ({lower}); "
            f"return bits<{dtype}>(code < 0 ? code - step : code + step);"
        )
        return self.helper(f"{source}_to_{dtype}_{mode}", dtype.name, f"{source} x", body)
