"""No chip has corrected these models, so they are held to what Triton emits and to CuTe's atoms."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from blackwell_chip import run

import lanewise as lw
from lanewise import nv
from lanewise.isa.nvidia.tcgen05_operands import fragment
from lanewise.layout import Layout, linear
from lanewise.sim.machine import Machine

atoms_nv = pytest.importorskip("tensor_layouts.atoms_nv")  # a machine that only runs the GPU tests may lack it
RECORDED = [json.loads(line) for line in Path(__file__).with_name("triton_tcgen05.jsonl").read_text().splitlines()]


def recorded(kind):
    cases = [(case, emitted) for name, case, emitted in RECORDED if name == kind]
    names = ["-".join(str(value) for key, value in case.items() if key != "bases") for case, _ in cases]
    return pytest.mark.parametrize(("case", "theirs"), cases, ids=names)


@pytest.fixture
def issued(monkeypatch):
    """Runs `body(memory)`, and lists thread 0's instructions as the recording has them. Their models do not run."""
    found, call = [], Machine.call

    def spy(machine, op, function, values):
        form = op.attrs["form"]
        if not re.match(r"tcgen05\.(ld|st|cp|mma)", form.text):
            return call(machine, op, function, values)
        given = {f"${name}": value[0] for name, value in zip(form.operands, values, strict=True)}
        opcode, *words = re.findall(r"[^\s\[\],;{}]+", form.text)
        numbers = [int(given[x]) if x in given else int(x, 0) for x in words if x not in ("$words", "$keeps")]
        found.append([opcode, *numbers])
        return np.zeros((len(machine.active), op.results[0].length), np.uint32) if op.results else None

    def trace(body, warps=4, blocks=1):
        @lw.kernel
        def kernel():
            with lw.tensor_memory(lw.block, 512, pair=blocks == 2) as memory:
                body(memory)

        run(kernel.configure(blocks, 32 * warps, cluster=blocks))
        return found

    monkeypatch.setattr(Machine, "call", spy)
    return trace


@recorded("move")
def test_tritons_register_layouts_move_by_tritons_instructions(issued, case, theirs):
    """Our choice comes from the lane maps that the models use, and from where `matrix` puts each element."""

    def body(memory):
        matrix = memory.view(getattr(lw, case["dtype"])).matrix(case["shape"], case["block"])
        lw.block.load(matrix, linear(**case["bases"])).store(matrix)
        if case["atom"] == "32x32b":
            assert places(matrix.layout_for(lw.block)) == places(linear(**case["bases"]))

    def places(layout):
        return np.array(tuple(layout(*np.indices((layout[0].size, layout[1].size))))).tolist()

    assert issued(body, 2 ** len(case["bases"]["warp"])) == theirs


def comparable(instructions, unused):
    """Shared addresses count from each operand's first. `unused` has the bits that the hardware ignores."""
    firsts = [x & 0x3FFF if x >> 46 else 0 for x in instructions[0][1:]]
    return sorted(
        [sorted(opcode.split(".")), *((x - first) & ~bits for x, first, bits in zip(rest, firsts, unused, strict=True))]
        for opcode, *rest in instructions
    )


def assert_same(ours, theirs):
    """A stride that leads to no element is 1 in our descriptors, and 0 or a real stride in Triton's.

    Without a swizzle, the row on which its pattern starts means nothing either.
    """
    unused = [sum(0x3FFF << bit for bit in (16, 32) if x >> 46 and x >> bit & 0x3FFF == 1) for x in ours[0][1:]]
    unused = [bits | (7 << 49 if x >> 46 == 1 else 0) for bits, x in zip(unused, ours[0][1:], strict=True)]
    assert comparable(ours, unused) == comparable(theirs, unused)


@recorded("copy")
def test_copies_have_tritons_descriptors(issued, case, theirs):
    def body(memory):
        lw.copy(lw.shared(lw.f32, case["shape"], swizzle=case["swizzle"]), memory.matrix(case["shape"], case["block"]))

    assert_same(issued(body), theirs)


@recorded("scales")
def test_the_copy_of_scales_is_tritons(issued, case, theirs):
    def body(memory):
        chunks = lw.shared(lw.u8, Layout(((32, 4, 2), (4, 2)), ((16, 4, 1024), (1, 512))))
        lw.copy(chunks, memory.view(lw.u8).scales(case["shape"]))

    assert_same(issued(body), theirs)


def operand(dtype, rows, k, swizzle=128, turned=False):
    return lw.shared(dtype, (k, rows), swizzle=swizzle).T if turned else lw.shared(dtype, (rows, k), swizzle=swizzle)


@recorded("product")
def test_products_have_tritons_descriptors(issued, case, theirs):
    inputs, blocks = getattr(lw, case["inputs"]), 1 + case.get("pair", False)
    m, n, stored = case.get("m", 128) // blocks, case.get("n", 128), lw.u8 if inputs is lw.e2m1 else inputs
    k, swizzle = 128 // stored.itemsize, case.get("swizzle", 128)

    def body(memory):
        dtype, rest, scales = getattr(lw, case.get("dtype", "f32")), memory[:, n:], None
        acc = lw.Accumulator(lw.block, dtype, (m, n), using=nv.tcgen05_mma, inputs=inputs, at=memory)
        a = rest.view(inputs).matrix((m, k)) if "held" in case else operand(stored, m, k, swizzle, case.get("trans_a"))
        if count := case.get("count"):
            rest = rest.view(getattr(lw, case["scale"]))
            scales = rest.scales((m, count)), rest[:, 4 * count :].scales((n, count))
        lw.mma(acc, a, operand(stored, n // blocks, k, swizzle, case.get("trans_b")).T, scales=scales)

    assert_same(issued(body, blocks=blocks), theirs)


def test_16x256b_is_a_warps_share_of_cutes_hopper_accumulator():
    layout = atoms_nv.SM90_64x64x16_F32F16F16_SS.c_layout
    lanes, columns = fragment("16x256b", 32)
    assert [[layout(t, i) for i in range(32)] for t in range(32)] == (lanes + 64 * columns).tolist()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("SM100_64x256x16_F32BF16BF16_SS", lw.bf16), ("SM100_128x128x8_F32TF32TF32F32_SS", lw.f32)],
)
def test_each_of_cutes_atoms_is_one_instruction(issued, name, dtype):
    m, n, k = getattr(atoms_nv, name).shape_mnk

    def body(memory):
        acc = lw.Accumulator(lw.block, lw.f32, (m, n), using=nv.tcgen05_mma, inputs=dtype, at=memory)
        lw.mma(acc, operand(dtype, m, k, 32), operand(dtype, n, k, 32).T)

    ((*_, descriptor),) = issued(body)
    assert (descriptor >> 24 << 4, (descriptor >> 17 & 63) << 3) == (m, n)
