"""C++ for the elementwise operations, with the results of `ir/arithmetic.py` and no undefined behaviour."""

from __future__ import annotations

from lanewise.codegen.inline_ptx import constraint
from lanewise.codegen.spelling import scalar_type
from lanewise.ir.nodes import Node, Op
from lanewise.ir.targets import Target
from lanewise.ir.types import DType, bf16, bool_, e2m1, e4m3, e5m2, f16, f32, i4, i32, u16, u32

SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floordiv": "/",
    "mod": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_MODES = {"nearest": "rn", "zero": "rz", "down": "rm", "up": "rp"}
_SIGN_CHANGES = {"neg": "^ 0x80008000u", "abs": "& 0x7fff7fffu"}
# Before sm_90 there is only an fma for bf16. These are its operands, with pairs of 1, -1 and -0.
_AS_BF16_FMA = {"add": "{a}, 0x3f803f80u, {b}", "sub": "{b}, 0xbf80bf80u, {a}", "mul": "{a}, {b}, 0x80008000u"}
PAIRED = (f16, bf16, e4m3, e5m2)  # converted from f32 two at a time


def _ptx_type(dtype: DType) -> str:
    return dtype.name.replace("i", "s") if dtype.is_integer else dtype.name


class Expressions:
    """Makes expressions, and collects the helper functions that they call."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.helpers: dict[str, str] = {}

    def helper(self, name: str, result: str, parameters: str, body: str, template: str = "") -> str:
        self.helpers[name] = f"{template}__device__ __forceinline__ {result} {name}({parameters}) {{ {body} }}"
        return name

    def _instruction(self, ptx: str, result: DType, *operands: DType) -> str:
        """The name of a helper that is one PTX instruction."""
        parameters = ", ".join(f"{dtype} x{i}" for i, dtype in enumerate(operands))
        slots = ", ".join(f"%{i}" for i in range(len(operands) + 1))
        inputs = ", ".join(f'"{constraint(dtype)}"(x{i})' for i, dtype in enumerate(operands))
        body = f'{result} y; asm("{ptx} {slots};" : "={constraint(result)}"(y) : {inputs}); return y;'
        return self.helper(ptx.replace(".", "_"), result.name, parameters, body)

    def bits(self, to: str, expression: str) -> str:
        """The same bytes as the C++ type `to`, cut short or padded with zeros."""
        body = "To y{}; memcpy(&y, &x, sizeof y < sizeof x ? sizeof y : sizeof x); return y;"
        return f"{self.helper('bits', 'To', 'From x', body, 'template <class To, class From> ')}<{to}>({expression})"

    def elementwise(self, op: Op, *x: str) -> str:
        kind = op.kind
        source = op.operands[0]
        dtype = op.results[0].dtype
        if kind == "cast" and i4 in (source.dtype, dtype):  # which is held as its code, from 0 to 15
            return f"(i4)({x[0]} & 15)" if dtype is i4 else f"({dtype})(({x[0]} ^ 8) - 8)"
        if kind == "cast":
            return self._cast(x[0], source, dtype, _MODES[op.attrs["round"]])
        if kind == "select":
            return f"({x[0]} ? {x[1]} : {x[2]})"
        if kind in _COMPARISONS:
            return f"({x[0]} {_COMPARISONS[kind]} {x[1]})"
        if dtype is bool_:
            return f"(!{x[0]})" if kind == "not" else f"(bool)({x[0]} {SYMBOLS[kind]} {x[1]})"
        return self._float(kind, dtype, *x) if dtype.is_float else self._integer(op, dtype, *x)

    def _float(self, kind: str, dtype: DType, *x: str) -> str:
        if kind in SYMBOLS:
            return f"({x[0]} {SYMBOLS[kind]} {x[1]})"
        if kind == "neg":
            return f"(-{x[0]})"
        return f"{self._function(kind, dtype)}({', '.join(x)})"

    def _function(self, kind: str, dtype: DType) -> str:
        if kind not in ("min", "max"):
            return ("fabs" if kind == "abs" else kind) + "f" * (dtype is f32)
        if dtype is f32 and self.target.matches("sm_80+"):
            return self._instruction(f"{kind}.NaN.f32", f32, f32, f32)
        ordinary = self._instruction(f"{kind}.{dtype}", dtype, dtype, dtype)
        body = f"return a != a ? a : b != b ? b : {ordinary}(a, b);"
        return self.helper(f"{kind}_nan_{dtype}", dtype.name, f"{dtype} a, {dtype} b", body)

    def _integer(self, op: Op, dtype: DType, a: str, b: str = "") -> str:
        """Whatever may wrap is computed in an unsigned type that C++ does not promote to int."""
        kind = op.kind
        unsigned = f"u{max(dtype.bits, 32)}"
        left = op.operands[0].facts
        right = op.operands[-1].facts
        own_bits = f"(u{dtype.bits}){a}"
        long = "ll" if dtype.bits == 64 else ""
        match kind:
            case "min" | "max":
                result = f"{kind}({a}, {b})"
            case "not":
                result = f"~{a}"
            case "neg":
                result = f"0 - ({unsigned}){a}"
            case "abs":
                result = f"{a} < 0 ? 0 - ({unsigned}){a} : ({unsigned}){a}"
            case "popcount":
                result = f"__popc{long}({own_bits})"
            case "clz":
                result = f"__clz{long}({own_bits}) - {max(32 - dtype.bits, 0)}"
            case "shl" | "shr":
                result = f"({unsigned}){a} << {b}" if kind == "shl" else f"{a} >> {b}"
                if right.hi >= dtype.bits:
                    beyond = f"{a} >> {dtype.bits - 1}" if (kind, dtype.kind) == ("shr", "int") else "0"
                    result = f"{b} < {dtype.bits} ? {result} : {beyond}"
            case "floordiv" | "mod" if left.lo < 0 or right.lo < 1:
                return f"{self._floor(kind, dtype, unsigned)}({a}, {b})"
            case "add" | "sub" | "mul" | "and" | "or" | "xor" if dtype.bits >= 32 and not op.attrs["wraps"]:
                return f"({a} {SYMBOLS[kind]} {b})"
            case _:
                result = f"({unsigned}){a} {SYMBOLS[kind]} ({unsigned}){b}"
        return f"({dtype})({result})"

    def _floor(self, kind: str, dtype: DType, unsigned: str) -> str:
        """Python's `//` or `%`. The divisors 0 and -1 are set apart, since C++ leaves some of their results open."""
        if dtype.kind == "uint":
            body = f"return b ? a {SYMBOLS[kind]} b : 0;"
        elif kind == "mod":
            body = f"if (b == 0 || b == -1) return 0; {dtype} r = a % b; return r && (r ^ b) < 0 ? r + b : r;"
        else:
            body = f"if (b == 0 || b == -1) return b ? 0 - ({unsigned})a : 0; return a / b - (a % b && (a ^ b) < 0);"
        return self.helper(f"{kind}_{dtype}", dtype.name, f"{dtype} a, {dtype} b", body)

    def pair(self, dtype: DType, low: str, high: str) -> str:
        """Two f32 numbers rounded to a type of `PAIRED`, side by side in a u32."""
        if dtype.bits == 8:
            return f"(u32){self._instruction(f'cvt.rn.satfinite.{dtype}x2.f32', u16, f32, f32)}({high}, {low})"
        if self.target.matches("sm_80+"):
            return f"{self._instruction(f'cvt.rn.{dtype}x2.f32', u32, f32, f32)}({high}, {low})"
        single = self._instruction("cvt.rn.f16.f32", f16, f32)
        return f"((u32){single}({low}) | (u32){single}({high}) << 16)"

    def both_halves(self) -> str:
        return self.helper("both_halves", "u32", "u16 x", "return (u32)x << 16 | x;")

    def on_pairs(self, kind: str, dtype: DType, *words: str) -> str:
        """An operation that `pairs.py` has found, on words of two f16 or bf16."""
        if kind in _SIGN_CHANGES:
            return f"({words[0]} {_SIGN_CHANGES[kind]})"
        return self._pair_arithmetic(kind, dtype, *words)

    def _pair_arithmetic(self, kind: str, dtype: DType, a: str, b: str) -> str:
        """Naming the rounding keeps the assembler from fusing a product with a sum."""
        if kind in ("min", "max"):
            return f"{self._instruction(f'{kind}.NaN.{dtype}x2', u32, u32, u32)}({a}, {b})"
        if dtype is f16 or self.target.matches("sm_90+"):
            return f"{self._instruction(f'{kind}.rn.{dtype}x2', u32, u32, u32)}({a}, {b})"
        return f"{self._instruction('fma.rn.bf16x2', u32, u32, u32, u32)}({_AS_BF16_FMA[kind].format(a=a, b=b)})"

    def _cast(self, x: str, node: Node, dtype: DType, mode: str) -> str:
        source = node.dtype
        plain = f"({scalar_type(dtype)}){x}"
        if e2m1 in (source, dtype):
            return plain
        if source is bf16:
            return f"__uint_as_float((u32){x} << 16)"
        if source in PAIRED:
            if source is not f16:
                x = f"(f16){self._instruction(f'cvt.rn.f16x2.{source}x2', u32, u16)}({x})"
            return f"{self._instruction('cvt.f32.f16', f32, f16)}({x})"
        if dtype in PAIRED:
            return f"({dtype}){self.pair(dtype, x, '0.0f')}"
        if dtype.is_float:
            if mode == "rn" or source.bits < 32 or (source.bits, dtype.bits) == (32, 64):
                return plain
            return f"{self._instruction(f'cvt.{mode}.{dtype}.{_ptx_type(source)}', dtype, source)}({x})"
        if not source.is_float:
            return plain
        wide = dtype if dtype.bits >= 32 else i32
        whole = f"{self._instruction(f'cvt.{mode}i.{_ptx_type(wide)}.{source}', wide, source)}({x})"
        if 64 in (source.bits, dtype.bits):  # these forms do not turn NaN into 0
            whole = f"({x} != {x} ? 0 : {whole})"
        return whole if wide is dtype else f"({dtype})min(max({whole}, {dtype.lowest}), {dtype.highest})"
