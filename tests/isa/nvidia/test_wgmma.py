"""Single products. The host lays out shared memory and registers, as whole arrays, and the kernel only issues."""

from typing import NamedTuple

import numpy as np
import pytest

import lanewise as lw
from lanewise import nv

STEPS = 4  # of 32 bytes along K
B_AT = 16384  # in shared memory; A is at 0
MODES = {None: 0, 128: 1, 64: 2, 32: 3}


class Specialization(NamedTuple):
    atype: lw.DType
    btype: lw.DType
    dtype: lw.DType
    n: int
    a_in: str = "shared"
    flags: tuple = ()


@lw.kernel
def multiply(image, descriptors, a_words, d_values, keeps, V: lw.Const):
    """The accumulator is the middle of a larger array. The last two products are a group of their own."""
    t, stage, count = lw.thread_idx.x, lw.shared(lw.u32, 16384, align=1024), V.n // 2
    for i in range(4 * t, image.shape[0], 512):
        stage[i : i + 4] = image[i : i + 4]
    nv.fence_proxy_async()
    lw.sync_threads()
    larger, words = lw.local(V.dtype, count + 16), a_words[t, 0 : 4 * STEPS].load()
    d, held, base = larger[8 : 8 + count], lw.local(lw.u32, 4 * STEPS), lw.u64((stage.address & 0x3FFFF) >> 4)
    d.store(d_values[t, 0:count].load())
    held.store(words)
    left, right = (descriptors[side, 0:STEPS].load() + base for side in (0, 1))
    options = {"shape": (64, V.n, 32 // V.atype.itemsize), "atype": V.atype, "btype": V.btype}
    nv.wgmma_fence()
    for k in lw.unroll(STEPS):
        part = slice(4 * k, 4 * k + 4)
        a = {"shared": left[k], "local": held[part], "vector": words[part].view(V.atype)}[V.a_in]
        nv.wgmma_mma_async(d, a, right[k], k > 0 or keeps, **options, **dict.fromkeys(V.flags, True))
        if k % 2:
            nv.wgmma_commit_group()
    nv.wgmma_wait_group(0)
    d_values[t, 0:count] = d.load()


def lay_out(matrix, span, transposed):
    """Bytes as boxes of `span`-byte rows, one box after another, and the descriptor of each step along K."""
    rows = np.ascontiguousarray(matrix.T if transposed else matrix).view(np.uint8)
    width = span or 16
    runs = rows.reshape(len(rows), -1, width).swapaxes(0, 1).reshape(-1, 16)
    place = np.arange(len(runs))
    box, eight_rows = len(rows) * width, 8 * width
    if transposed:
        starts = [16 * k * width for k in range(STEPS)]
        leading, stride = (box, eight_rows) if span else (eight_rows, box)
    else:
        starts = [32 * k // width * box + 32 * k % width for k in range(STEPS)]
        leading, stride = 16 if span else box, eight_rows
    fields = leading >> 4 << 16 | stride >> 4 << 32 | MODES[span] << 62
    return runs[place ^ place // 8 % (width // 16)].ravel(), [start >> 4 | fields for start in starts]


def a_fragments(a):
    """Each thread's words: rows split as (warp, half, group), and words of a row as (step, half, thread of four)."""
    words = np.ascontiguousarray(a).view(np.uint32).reshape(4, 2, 8, STEPS, 2, 4)
    return words.transpose(0, 2, 5, 3, 4, 1).reshape(128, -1)


def d_places(n):
    return np.arange(64 * n).reshape(4, 2, 8, n // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(128, -1)


def product(machine, variant, a, b, start=None, spans=(128, 128), first_row=0):
    """`a @ b.T`, added to `start` if there is one. B's swizzle pattern begins `first_row` 128-byte rows late."""
    a, b = a.astype(variant.atype.numpy), b.astype(variant.btype.numpy)
    image, descriptors = np.zeros(49152, np.uint8), np.zeros((2, STEPS), np.uint64)
    for side, (matrix, at, late) in enumerate([(a, 0, 0), (b, B_AT + 128 * first_row, first_row)]):
        octets, own = lay_out(matrix, spans[side], f"trans_{'ab'[side]}" in variant.flags)
        image[at : at + len(octets)], descriptors[side] = octets, [x + (at >> 4) + (late << 49) for x in own]
    d, places = np.full((64, variant.n), 77 if start is None else start, variant.dtype.numpy), d_places(variant.n)
    values = d.ravel()[places]
    machine.run(
        multiply[1, 128], image.view(np.uint32), descriptors, a_fragments(a), values, start is not None, variant
    )
    d.ravel()[places] = values
    return d


def codes(rows):
    """Distinct f16 numbers. `decoded` gives the place of each in its matrix."""
    return (np.arange(rows * 64, dtype=np.uint16) + 0x2000).view(np.float16).reshape(rows, 64)


def decoded(values):
    return values.astype(np.float16).view(np.uint16).astype(int) - 0x2000


@pytest.mark.parametrize("span", [None, 32, 64, 128])
@pytest.mark.parametrize("flags", [(), ("trans_a",), ("trans_b",)], ids=["K-major", "A M-major", "B N-major"])
def test_every_element_is_found_through_its_descriptor(machine, recorded, flags, span):
    """Against an identity matrix, each result names the element that was read: 64 times its row, plus k."""
    variant, wanted = Specialization(lw.f16, lw.f16, lw.f32, 128, flags=flags), np.arange(128 * 64).reshape(128, 64)
    of_a = product(machine, variant, codes(64), np.eye(128, 64), spans=(span, 128))
    of_b = product(machine, variant, np.eye(64), codes(128), spans=(128, span))
    np.testing.assert_array_equal(decoded(of_a[:, :64]), wanted[:64], "reading A")
    np.testing.assert_array_equal(decoded(of_b.T), wanted, "reading B")
    recorded(np.stack([of_a, of_b]))


def test_base_offset_says_where_the_swizzle_pattern_starts(machine, recorded):
    d = product(machine, Specialization(lw.f16, lw.f16, lw.f32, 128), np.eye(64), codes(128), first_row=3)
    assert (decoded(d.T).ravel() == np.arange(128 * 64)).all(), f"the 16-byte runs read: {decoded(d.T)[:9, ::8] // 8}"
    recorded(d)


def operands(variant, make):
    depth = 32 * STEPS // variant.atype.itemsize
    return make((64, depth), variant.atype), make((variant.n, depth), variant.btype)


def name(variant):
    return "-".join(map(str, (*variant[:5], *variant.flags)))


@pytest.mark.parametrize(
    "variant",
    [
        Specialization(lw.f16, lw.f16, lw.f32, 8),
        Specialization(lw.f16, lw.f16, lw.f32, 256, "local", ("negate_a",)),
        Specialization(lw.f16, lw.f16, lw.f16, 24, "vector"),
        Specialization(lw.f16, lw.f16, lw.f16, 64, flags=("trans_a", "trans_b", "negate_b")),
        Specialization(lw.bf16, lw.bf16, lw.f32, 40, flags=("negate_a", "negate_b")),
        Specialization(lw.bf16, lw.bf16, lw.f32, 64, "vector", ("trans_b",)),
        Specialization(lw.f32, lw.f32, lw.f32, 16, flags=("negate_b",)),
        Specialization(lw.f32, lw.f32, lw.f32, 16, "local"),
        Specialization(lw.e4m3, lw.e4m3, lw.f32, 32),
        Specialization(lw.e4m3, lw.e5m2, lw.f32, 8, "local", ("negate_a",)),
        Specialization(lw.e5m2, lw.e4m3, lw.f16, 16, "vector"),
        Specialization(lw.e5m2, lw.e5m2, lw.f16, 72),
        Specialization(lw.i8, lw.i8, lw.i32, 24),
        Specialization(lw.u8, lw.i8, lw.i32, 48, "local"),
        Specialization(lw.i8, lw.u8, lw.i32, 8, "vector"),
        Specialization(lw.u8, lw.u8, lw.i32, 128),
    ],
    ids=name,
)
def test_whole_numbers_multiply_exactly(machine, recorded, variant):
    def make(shape, dtype):
        return rng.integers(*((dtype.lowest, dtype.highest) if dtype.is_integer else (-3, 3)), shape, endpoint=True)

    rng = np.random.default_rng(variant.n)
    (a, b), start = operands(variant, make), rng.integers(-99, 100, (64, variant.n))
    wanted = a @ b.T * (-1) ** sum(flag.startswith("negate") for flag in variant.flags)
    for addend in (None, start):
        d = product(machine, variant, a, b, addend)
        np.testing.assert_array_equal(d, wanted + (0 if addend is None else addend))
        recorded(d + 0)  # which drops the sign of a zero


@pytest.mark.parametrize(
    ("variant", "bound"),
    [
        (Specialization(lw.f16, lw.f16, lw.f32, 8), 2.0**-19),
        (Specialization(lw.f16, lw.f16, lw.f16, 24, "vector"), 2.0**-10),
        (Specialization(lw.bf16, lw.bf16, lw.f32, 40, flags=("negate_a", "negate_b")), 2.0**-19),
        (Specialization(lw.e4m3, lw.e4m3, lw.f32, 32), 2.0**-8),
        (Specialization(lw.e5m2, lw.e5m2, lw.f16, 72), 2.0**-8),
    ],
    ids=lambda x: name(x) if isinstance(x, Specialization) else "",
)
def test_float_sums_are_within_the_documented_bound(machine, recorded, variant, bound):
    """Only the last step has terms, so this is the error of one instruction."""
    rng = np.random.default_rng(0)
    a, b = operands(variant, lambda shape, dtype: rng.standard_normal(shape).astype(dtype.numpy).astype(np.float64))
    a[:, : -a.shape[1] // STEPS] = 0
    d, scale = product(machine, variant, a, b).astype(np.float64), np.abs(a) @ np.abs(b).T
    assert (np.abs(d - a @ b.T) / scale).max() <= bound
    recorded(d / scale, atol=bound)


def test_tf32_drops_the_low_13_bits(machine, recorded):
    b = np.random.default_rng(0).standard_normal((16, 32)).astype(np.float32)
    d = product(
        machine, Specialization(lw.f32, lw.f32, lw.f32, 16, "local"), np.eye(64, 32) * (1 + 2.0**-10 - 2.0**-23), b
    )
    np.testing.assert_array_equal(d[:32].T.view(np.uint32), b.view(np.uint32) >> 13 << 13)
    recorded(d[:32])


def test_fp8_sums_keep_13_bits_of_mantissa(machine, recorded):
    start = np.outer([1, -1] * 32, 1 + 3 * 2.0 ** -np.arange(1, 17).repeat(2) / 2)
    d = product(machine, Specialization(lw.e4m3, lw.e4m3, lw.f32, 32), np.eye(64, 128), np.zeros((32, 128)), start)
    assert (d == np.trunc(start * 2**13) / 2**13).all(), [[x.hex() for x in row[::2].tolist()] for row in d[:2]]
    recorded(d)


@pytest.mark.parametrize("flags", [(), ("satfinite",)], ids=["wrap", "satfinite"])
def test_integer_sums_wrap_or_saturate(machine, recorded, flags):
    signs, b = np.array([[1], [-1]] * 32), np.arange(24)[:, None].repeat(128, axis=1)
    start = signs * np.full(24, 2**31 - 1500)
    exact = start + signs * b.sum(axis=1)
    d = product(machine, Specialization(lw.i8, lw.i8, lw.i32, 24, flags=flags), signs.repeat(128, axis=1), b, start)
    np.testing.assert_array_equal(d, np.clip(exact, -(2**31), 2**31 - 1) if flags else exact.astype(np.int32))
    recorded(d)
