"""Rewrites triton_tcgen05.jsonl from what Triton emits for sm_100. It needs Triton 3.9, but no GPU and no Lanewise:

python tests/isa/record_triton_tcgen05.py

Addresses are as thread 0 computes them when shared memory and the allocated tensor memory both start at 0.
"""

import itertools
import json
import operator
import re
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell as bw

TYPES = {"f16": gl.float16, "bf16": gl.bfloat16, "f32": gl.float32, "i32": gl.int32, "i8": gl.int8, "u8": gl.uint8}
TYPES |= {"e4m3": gl.float8e4nv, "e5m2": gl.float8e5, "e2m1": gl.uint8, "e8m0": gl.uint8}
OPERATIONS = {
    "mov": lambda x: x,
    "cvt": lambda x: x,
    "add": operator.add,
    "or": operator.or_,
    "and": operator.and_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "bfe": lambda x, first, count: x >> first & (1 << count) - 1,
    "shfl": lambda x, *_: x,
}


def instructions(kernel, warps=4, blocks=1, **constants):
    """The opcode of each tcgen05 instruction that moves or multiplies, and those of its operands that are numbers."""
    signature = {"x": "*i32"} | dict.fromkeys(constants, "constexpr")
    options = {"num_warps": warps, "num_ctas": blocks}
    built = triton.compile(GluonASTSource(kernel, signature, constants), GPUTarget("cuda", 100, 32), options)
    known, found = {"global_smem": 0, "%tid.x": 0, "%cluster_ctarank": 0}, []
    for opcode, rest in re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.:]+)\s+([^;\n]*);", built.asm["ptx"], re.MULTILINE):
        words = re.findall(r"\{[^}]*\}|[^,\s][^,]*", rest)
        terms = [[part.strip() for part in word.strip("[] ").split("+")] for word in words]
        parts = [[int(x, 0) if re.match(r"-?\d", x) else known.get(x) for x in term] for term in terms]
        values = [None if None in part else sum(part) for part in parts]
        if re.match(r"tcgen05\.(ld|st|cp|mma)", opcode):
            found.append([opcode, *(x % 2**64 for x in values if x is not None)])
        elif opcode == "mov.b64" and words[1].startswith("{"):
            low, high = (known.get(x.strip()) for x in words[1].strip("{}").split(","))
            known[words[0]] = None if None in (low, high) else low % 2**32 | high % 2**32 << 32
        elif opcode.startswith("ld.shared") and values[1] == 0:  # the address that tcgen05.alloc wrote
            known[words[0]] = 0
        elif (function := OPERATIONS.get(opcode.split(".")[0])) and None not in values[1:] and "pred" not in opcode:
            known[words[0]] = function(*values[1:])
    return found


@gluon.jit
def move(x, TYPE: gl.constexpr, SHAPE: gl.constexpr, PLACES: gl.constexpr, LAYOUT: gl.constexpr):
    memory = bw.allocate_tensor_memory(TYPE, SHAPE, PLACES)
    memory.store(memory.load(LAYOUT))


@gluon.jit
def copy(x, TYPE: gl.constexpr, SHAPE: gl.constexpr, PLACES: gl.constexpr, SHARED: gl.constexpr):
    bw.tcgen05_copy(gl.allocate_shared_memory(TYPE, SHAPE, SHARED), bw.allocate_tensor_memory(TYPE, SHAPE, PLACES))


@gluon.jit
def multiply(x, A: gl.constexpr, B: gl.constexpr, D: gl.constexpr, HELD: gl.constexpr):
    d = bw.allocate_tensor_memory(D[0], D[1], D[2])
    a = bw.allocate_tensor_memory(A[0], A[1], A[2]) if HELD else gl.allocate_shared_memory(A[0], A[1], A[2])
    bw.tcgen05_mma(a, gl.allocate_shared_memory(B[0], B[1], B[2]), d)


@gluon.jit
def multiply_scaled(x, A: gl.constexpr, B: gl.constexpr, D: gl.constexpr, S: gl.constexpr, NAME: gl.constexpr):
    d = bw.allocate_tensor_memory(D[0], D[1], D[2])
    a, b = gl.allocate_shared_memory(A[0], A[1], A[2]), gl.allocate_shared_memory(B[0], B[1], B[2])
    a_scales = bw.allocate_tensor_memory(S[0], [D[1][0], S[1]], bw.TensorMemoryScalesLayout())
    b_scales = bw.allocate_tensor_memory(S[0], [D[1][1], S[1]], bw.TensorMemoryScalesLayout())
    bw.tcgen05_mma_scaled(a, b, d, a_scales, b_scales, NAME, NAME)


def moves():
    shapes = [("f32", (128, 64), (128, 64), 4), ("f16", (128, 64), (128, 64), 4), ("f32", (64, 64), (64, 64), 4)]
    shapes += [("f32", (128, 64), (128, 64), 8), ("f32", (256, 64), (128, 32), 8), ("f32", (128, 64), (64, 32), 4)]
    shapes += [("f32", (64, 64), (64, 32), 4)]
    for (dtype, shape, block, warps), atom in itertools.product(shapes, ["32x32b", "16x64b", "16x128b", "16x256b"]):
        places = bw.TensorMemoryLayout(block, col_stride=1)
        layout = bw.tensor_memory_descriptor_type(TYPES[dtype], shape, places, shape).get_reg_layout(warps, atom)
        bases = {"register": layout.reg_bases, "lane": layout.lane_bases, "warp": layout.warp_bases}
        emitted = instructions(move, warps, TYPE=TYPES[dtype], SHAPE=shape, PLACES=places, LAYOUT=layout)
        yield "move", {"dtype": dtype, "shape": shape, "block": block, "atom": atom, "bases": bases}, emitted


def copies():
    for swizzle, (shape, block) in itertools.product((32, 64, 128), [((128, 64), 16), ((256, 64), 32)]):
        places, shared = bw.TensorMemoryLayout((128, block), col_stride=1), gl.NVMMASharedLayout(swizzle, 32, 2)
        emitted = instructions(copy, TYPE=gl.float32, SHAPE=shape, PLACES=places, SHARED=shared)
        yield "copy", {"shape": shape, "block": (128, block), "swizzle": swizzle}, emitted
    rows = [[32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    shared = gl.SharedLinearLayout([[0, 1], [0, 2], *rows, [0, 4], [128, 0]])
    places = bw.TensorMemoryScalesLayout()
    yield "scales", {"shape": (256, 8)}, instructions(copy, TYPE=gl.uint8, SHAPE=(256, 8), PLACES=places, SHARED=shared)


def product(inputs, dtype="f32", m=128, n=128, swizzle=128, trans_a=False, trans_b=False, held=False, pair=False):
    bits, rows = TYPES[inputs].primitive_bitwidth, m // (1 + pair)
    k, down, across = 1024 // bits, [[1, 0]] * pair, [[0, 1]] * pair
    a = gl.NVMMASharedLayout(swizzle, bits, 2, transposed=trans_a, cga_layout=down)
    a = bw.TensorMemoryLayout((rows, k), col_stride=1) if held else a
    b = gl.NVMMASharedLayout(swizzle, bits, 2, transposed=not trans_b, cga_layout=across)
    d = bw.TensorMemoryLayout((rows, n), 32 // TYPES[dtype].primitive_bitwidth, down, pair)
    return {"A": (TYPES[inputs], (m, k), a), "B": (TYPES[inputs], (k, n), b), "D": (TYPES[dtype], (m, n), d)}


def products():
    cases = [
        {"inputs": inputs, "swizzle": swizzle, "trans_a": turned, "trans_b": turned}
        for inputs, swizzle, turned in itertools.product(("bf16", "e4m3"), (32, 64, 128), (False, True))
    ]
    cases += [{"inputs": "f16", "dtype": "f16"}, {"inputs": "f32"}, {"inputs": "e5m2", "n": 8}]
    cases += [{"inputs": "i8", "dtype": "i32"}, {"inputs": "f16", "m": 64, "n": 256, "trans_b": True}]
    cases += [{"inputs": "f16", "held": True}, {"inputs": "bf16", "m": 64, "held": True}]
    cases += [{"inputs": "bf16", "m": m, "pair": True} for m in (128, 256)]
    for case in cases:
        blocks, held = 1 + case.get("pair", False), case.get("held", False)
        yield "product", case, instructions(multiply, blocks=blocks, HELD=held, **product(**case))
    for inputs, scale, count in [("e4m3", "e8m0", 4), ("e2m1", "e8m0", 8), ("e2m1", "e4m3", 16)]:
        emitted = instructions(multiply_scaled, S=(TYPES[scale], count), NAME=inputs, **product(inputs, n=256))
        yield "product", {"inputs": inputs, "n": 256, "scale": scale, "count": count}, emitted


if __name__ == "__main__":
    lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in (*moves(), *copies(), *products())]
    Path(__file__).with_name("triton_tcgen05.jsonl").write_text("".join(lines))
