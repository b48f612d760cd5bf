"""Rewrites triton_mfma.jsonl: where Triton puts each operand of each MFMA. It needs Triton 3.9 or later, and no GPU:

python tests/isa/cdna/record_triton_mfma.py
"""

import itertools
import json
from pathlib import Path

from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout, cdna4


def cases(side, items):
    """Each operand's name, shape and layout. A lane's runs are at most 16 bytes, and e2m1 comes in pairs."""
    depth = items * 64 // side
    sums = AMDMFMALayout(4, [side, side, depth], False, [1, 1])
    yield "c", [side, side], sums
    for index, name in enumerate("ab"):
        operand = gl.DotOperandLayout(index, sums, min(items, 16))
        yield name, [side, depth][:: 1 - 2 * index], operand
        if items == 32:
            yield f"{name}_pairs", [side, depth // 2][:: 1 - 2 * index], operand
            yield f"{name}_scale", [side, depth // 32], cdna4.get_mfma_scale_layout(operand, [side, depth // 32])


def main():
    context = ir.context()
    ir.load_dialects(context)
    builder, lines = gluon_ir.GluonOpBuilder(context), []
    for side, items in itertools.product((32, 16), (1, 4, 8, 16, 32)):
        operands = {}
        for name, shape, layout in cases(side, items):
            found = builder.to_linear_layout(layout._to_ir(builder), shape)
            operands[name] = {"lane": found.lane_bases, "register": found.reg_bases}
        lines.append(json.dumps([[side, side, items * 64 // side], operands], separators=(",", ":")) + "\n")
    Path(__file__).with_name("triton_mfma.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
