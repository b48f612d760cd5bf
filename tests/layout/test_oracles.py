"""Against two independent implementations: `tensor-layouts` for CuTe's algebra, and recordings of Triton."""

import json
import math
import random
from pathlib import Path

import pytest
from layout.definitions import any_layout, attempt, spaced_layout, table

import lanewise.layout as ours
from lanewise.layout import Layout, Swizzle, bases, composition, linear

cute = pytest.importorskip("tensor_layouts")  # a machine that only runs the GPU tests may lack it
atoms_nv = pytest.importorskip("tensor_layouts.atoms_nv")

RECORDED = [json.loads(line) for line in Path(__file__).with_name("triton_bases.jsonl").read_text().splitlines()]


def theirs(x):
    return cute.Layout(x.shape, x.stride) if isinstance(x, Layout) else x


def their_table(layout):
    return [layout(i) for i in range(cute.size(layout))]


def dense(source):
    return spaced_layout(source, (2, 2, 3, 4), gaps=(1,))


def spaced(source):
    return spaced_layout(source, (2, 2, 3, 4))


def matrix(source):
    return Layout(
        (source.choice([4, 8, 12]), source.choice([6, 12])), (source.choice([1, 12]), source.choice([12, 40]))
    )


def tile_shape(source):
    return source.choice([2, 4]), source.choice([2, 3, 6])


def flat_matrix(source):
    m, n = source.randint(2, 4), source.randint(2, 4)
    return Layout((m, n), source.choice([(1, m), (n, 1)]))


OPERANDS = {
    "coalesce": lambda source: (any_layout(source),),
    "composition": lambda source: (spaced_layout(source, (4, 8, 12)), Layout(2, source.choice([1, 2]))),
    "complement": lambda source: (spaced(source), source.choice([1, 24, 100, 576])),
    "right_inverse": lambda source: (spaced(source),),
    "left_inverse": lambda source: (dense(source),),
    "logical_divide": lambda source: (spaced_layout(source, (8, 16)), Layout(*source.choice([(4, 1), (2, 4), (4, 2)]))),
    "zipped_divide": lambda source: (matrix(source), tile_shape(source)),
    "tiled_divide": lambda source: (matrix(source), tile_shape(source)),
    "logical_product": lambda source: (spaced(source), dense(source)),
    "zipped_product": lambda source: (flat_matrix(source), tile_shape(source)),
    "tiled_product": lambda source: (flat_matrix(source), tile_shape(source)),
    "blocked_product": lambda source: (flat_matrix(source), flat_matrix(source)),
    "raked_product": lambda source: (flat_matrix(source), flat_matrix(source)),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_the_algebra_agrees_with_tensor_layouts(name):
    source, compared = random.Random(name), 0
    for _ in range(25):
        operands = OPERANDS[name](source)
        if (found := attempt(getattr(ours, name), *operands)) is not None:
            expected = getattr(cute, "compose" if name == "composition" else name)(*map(theirs, operands))
            assert table(found) == their_table(expected), operands
            if name.endswith(("divide", "product")):
                assert [mode.size for mode in found.modes] == [cute.size(x) for x in expected.shape], operands
            compared += 1
    assert compared >= 10


@pytest.mark.parametrize("numbers", [(3, 3, 3), (2, 4, 3), (1, 0, 1), (2, 1, -3), (0, 4, 3)])
def test_swizzles_agree_with_tensor_layouts(numbers):
    assert list(map(Swizzle(*numbers), range(1024))) == list(map(cute.Swizzle(*numbers), range(1024)))


def assert_is_fragment(layout, expected, transposed=False):
    """CuTe numbers the elements of an operand column by column, and holds b as (N, K)."""
    rows, columns = layout.extents
    numbering = Layout((rows, columns), (columns, 1) if transposed else (1, rows))
    assert table(composition(numbering, layout)) == their_table(expected)


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("SM80_16x8x8_F32F16F16F32_TN", 16),
        ("SM80_16x8x16_F32F16F16F32_TN", 16),
        ("SM80_16x8x4_F32TF32TF32F32_TN", 32),
        ("SM80_16x8x8_F32TF32TF32F32_TN", 32),
        ("SM80_16x8x16_S32S8S8S32_TN", 8),
        ("SM80_16x8x32_S32S8S8S32_TN", 8),
        ("SM80_16x8x64_S32S4S4S32_TN", 4),
    ],
)
def test_mma_fragments_agree_with_tensor_layouts(name, bits):
    atom = getattr(atoms_nv, name)
    m, n, k = atom.shape_mnk
    assert_is_fragment(ours.mma_layout("a", (m, k), bits), atom.a_layout)
    assert_is_fragment(ours.mma_layout("b", (k, n), bits), atom.b_layout, transposed=True)
    assert_is_fragment(ours.mma_layout("c", (m, n)), atom.c_layout)


@pytest.mark.parametrize("n", [16, 24, 48])
def test_wgmma_accumulators_agree_with_tensor_layouts(n):
    atom = getattr(atoms_nv, f"SM90_64x{n}x16_F16F16F16_SS")
    assert_is_fragment(ours.wgmma_layout("c", (64, n)), atom.c_layout)


def sliced(axis, **arguments):
    return ours.sliced(ours.blocked_by_warp(**arguments), axis)


def phased(shape, vector, per_phase, phases):
    """Gluon's SwizzledSharedLayout."""
    swizzle = Swizzle(*(int(math.log2(x)) for x in (phases, vector, shape[1] * per_phase // vector)))
    return composition(swizzle, Layout(shape, (shape[1], 1)))


@pytest.mark.parametrize(("name", "arguments", "expected"), RECORDED, ids=[case[0] for case in RECORDED])
def test_constructors_agree_with_triton(name, arguments, expected):
    layout = {"sliced": sliced, "phased": phased}.get(name, getattr(ours, name, None))(**arguments)
    lanes = 1 << len(expected.get("lane", ()))
    assert bases(layout, lanes=lanes) == expected
    rebuilt = linear(**expected)
    probes = [0, layout.size - 1, *(1 << bit for bit in range(layout.size.bit_length() - 1))]
    assert rebuilt.size == layout.size and list(map(rebuilt, probes)) == list(map(layout, probes))


def test_enough_of_triton_is_recorded():
    shared = sum("offset" in expected for _, _, expected in RECORDED)
    assert shared >= 20 and len(RECORDED) - shared >= 50
