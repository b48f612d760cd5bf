"""Legal products go through the real assembler: every mix of types and modifiers, and every N. Illegal ones do not."""

import itertools

import numpy as np
import pytest

import lanewise as lw
from lanewise import nv

FP8, BYTES = (lw.e4m3, lw.e5m2), (lw.i8, lw.u8)
TYPES = [
    *itertools.product([lw.f16], [lw.f16], [lw.f16, lw.f32]),
    (lw.bf16, lw.bf16, lw.f32),
    (lw.f32, lw.f32, lw.f32),
    *itertools.product(FP8, FP8, [lw.f16, lw.f32]),
    *itertools.product(BYTES, BYTES, [lw.i32]),
]


def every_modifier():
    for (atype, btype, dtype), a_is_shared in itertools.product(TYPES, [True, False]):
        names = ["negate_a", "negate_b"] if atype.is_float else ["satfinite"]
        names += (["trans_b"] + ["trans_a"] * a_is_shared) * (atype.bits == 16)
        for flags in itertools.product([False, True], repeat=len(names)):
            yield atype, btype, dtype, 8, a_is_shared, dict(zip(names, flags, strict=True))


def every_size():
    for n, types in zip(range(8, 257, 8), itertools.cycle(TYPES[:12])):
        yield *types, n, n % 3 > 0, {}
    for n, types in zip([8, 24, *range(16, 257, 16)], itertools.cycle(TYPES[12:])):
        yield *types, n, n % 3 > 0, {}


def issue(x, variants):
    scales, descriptor, words = itertools.cycle([True, False, x[0] > 0]), x[1], x[2:4].load().view(lw.u32)
    for atype, btype, dtype, n, a_is_shared, flags in variants:
        d, shape = lw.local(dtype, n // 2), (64, n, 32 // atype.itemsize)
        d.store(x[0])
        nv.wgmma_fence()
        a = descriptor if a_is_shared else words
        nv.wgmma_mma_async(d, a, descriptor, next(scales), shape=shape, atype=atype, btype=btype, **flags)
        nv.wgmma_commit_group()
        nv.wgmma_wait_group(0)
        x[0] = d[0]
    nv.wgmma_wait_group(7)


@pytest.mark.filterwarnings("ignore::lanewise.PerformanceWarning")  # nobody would write this kernel for speed
@pytest.mark.parametrize("variants", [every_modifier, every_size])
def test_every_variant_assembles(variants):
    @lw.kernel
    def everything(x):
        issue(x, variants())

    built = everything[1, 128].compile(np.zeros(4, np.uint64))
    assert built.ptx.count("wgmma.mma_async") == len(list(variants()))


def start(d=None, a=0, b=0, shape=(64, 8, 16), atype=lw.f16, **options):
    return nv.wgmma_mma_async(lw.local(lw.f32, 4) if d is None else d, a, b, shape=shape, atype=atype, **options)


@pytest.mark.parametrize(
    ("use", "message", "settings"),
    [
        (lambda x: start(), "needs sm_90a, but", {"target": "sm_100a"}),
        (lambda x: nv.wgmma_fence(), "128 threads execute it together, but the block has 96", {"block": 96}),
        (lambda x: nv.wgmma_wait_group(8), "pending must be a compile-time integer from 0 to 7", {}),
        (lambda x: start(shape=(64, 8, 32)), r"for f16 the shape is \(64, N, 16\)", {}),
        (lambda x: start(shape=(128, 8, 16)), "the shape is", {}),
        (lambda x: start(shape=(64, 264, 16)), "N must be a multiple of 8, up to 256", {}),
        (lambda x: start(shape=64), "three compile-time integers", {}),
        (lambda x: start(lw.local(lw.i32, 20), shape=(64, 40, 32), atype=lw.i8), "or a multiple of 16", {}),
        (lambda x: start(atype=lw.f64), "atype must be", {}),
        (lambda x: start(btype=lw.bf16), "with f16, btype must be", {}),
        (lambda x: start(lw.local(lw.f16, 4), atype=lw.bf16), "with bf16, the type of d must be", {}),
        (lambda x: start(shape=(64, 8, 8), atype=lw.f32, trans_b=True), "only f16 and bf16 can be transposed", {}),
        (lambda x: start(lw.local(lw.i32, 4), shape=(64, 8, 32), atype=lw.i8, negate_a=True), "cannot be negated", {}),
        (lambda x: start(satfinite=True), "satfinite is for integers", {}),
        (lambda x: start(trans_b=x[0] > 0), "trans_b must be known while compiling", {}),
        (lambda x: start(lw.local(lw.f32, 8)), "d must hold 16 bytes in each thread", {}),
        (lambda x: start(lw.shared(lw.f32, 4)), "d must be a tensor in local memory", {}),
        (lambda x: start(lw.local(lw.f32, (2, 4))[:, :2]), "adjacent registers", {}),
        (lambda x: start(lw.local(lw.f32, (2, 4))[lw.thread_idx.x]), "at a place known while compiling", {}),
        (lambda x: start(lw.local(lw.f16, 8)[1:5]), "aligned to 4 bytes", {}),
        (lambda x: start(a=lw.local(lw.bf16, 8)), "registers of a must be f16", {}),
        (lambda x: start(a=lw.f16(x[0:4].load())), "a must hold 16 bytes", {}),
        (lambda x: start(a=lw.local(lw.f16, 8), trans_a=True), "trans_a needs a in shared memory", {}),
        (lambda x: start(b=lw.shared(lw.u64, 4)), "b must be a u64 descriptor", {}),
        (lambda x: start(a=lw.thread_idx.x), "a must be a u64 descriptor, a lw.local tensor or a vector", {}),
    ],
)
def test_an_illegal_use_is_refused(use, message, settings):
    @lw.kernel
    def refused(x):
        use(x)

    with pytest.raises(lw.CompileError, match=message) as caught:
        refused[1, settings.get("block", 128)].compile(np.zeros(4, np.float32), target=settings.get("target"))
    assert (__file__, use.__code__.co_firstlineno) in [place[:2] for place in caught.value._location.stack()]
