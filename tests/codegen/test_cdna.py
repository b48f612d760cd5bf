"""The C++ for AMD's chips. The tests of the number types run again, on that code."""

import numpy as np
import pytest
from cdna import CDNA, OnHost, Simulated, instructions, needs_clang
from frontend.scalars import test_conversions as conversions
from frontend.scalars import test_numbers as numbers
from numerics import INTEGERS, TYPES

import lanewise as lw
from lanewise.codegen import clang

pytestmark = needs_clang
X = np.zeros(64, np.float32)


@pytest.mark.parametrize(("dtype", "form"), [(lw.i8, "vector"), (lw.u32, "scalar"), (lw.i64, "scalar")], ids=str)
def test_integer_arithmetic(dtype, form):
    numbers.test_integer_arithmetic(OnHost(), dtype, form)


@pytest.mark.parametrize(("dtype", "form"), [(lw.f16, "vector"), (lw.f32, "scalar"), (lw.f64, "scalar")], ids=str)
def test_float_arithmetic(dtype, form):
    numbers.test_float_arithmetic(OnHost(), dtype, form)


@pytest.mark.parametrize("source", [lw.i32, lw.u32, lw.i64, lw.u64, lw.f32, lw.f64], ids=str)
def test_conversions(source):
    codes = conversions.samples(source)
    size = np.abs(conversions.decode(codes, source).astype(float))
    is_extreme = ~((size > 1e-37) & (size < 2**15)) & ~((size > 2**65) & (size < 1e38))
    codes = codes[(np.arange(len(codes)) % 41 == 0) | (len(codes) < 2**12) | (is_extreme & (codes % 5 < 2))]
    conversions.check(OnHost(), source, [*INTEGERS, lw.f16, lw.bf16, lw.f32, lw.f64], codes)


@pytest.mark.parametrize("target", CDNA)
def test_conversions_simulate_and_build(target):
    codes = np.random.default_rng(0).choice(conversions.samples(lw.f32), 500)
    conversions.check(machine := Simulated(target), lw.f32, TYPES, codes, "vector", modes=[None])
    assert machine.has("v_cvt_pk_bf16_f32") == (target == "gfx950")
    assert not machine.has("v_fma_mix|flat_|s_swappc")


@pytest.mark.parametrize("target", CDNA)
def test_coordinates_and_wide_accesses(target):
    @lw.kernel
    def where_am_i(y):
        stage = lw.shared(lw.i32, (128, 4))
        places = [lw.grid_dim.x + 10 * lw.grid_dim.y + 100 * lw.grid_dim.z, lw.block_idx.y, lw.warp_idx, lw.lane_idx]
        stage[lw.block.rank] = lw.vector(places)
        lw.sync_threads()
        y[lw.block.index, lw.block.rank, :4] = stage[127 - lw.block.rank]

    y = np.zeros((6, 128, 4), np.int32)
    (machine := Simulated(target)).run(where_am_i[(1, 3, 2), (16, 4, 2)], y)
    assert y.tolist() == [[[231, b % 3, *divmod(127 - t, 64)] for t in range(128)] for b in range(6)]
    assert all(map(machine.has, ["ds_write_b128", "s_barrier", "ds_read_b128", "global_store_dwordx4"]))
    (built,) = machine.built
    assert built.binary.startswith(b"\x7fELF") and built.ptx == "" and 0 < built.registers < 32
    assert ".group_segment_fixed_size: 2048" in built.assembly and f"amdhsa--{target}" in built.assembly


def test_a_limit_on_registers_holds_and_spills_are_told():
    def crowded(x):
        held = x[lw.thread_idx.x].tile(96, 0).load()
        for i in range(x.shape[0]):
            held = held * held[::-1] + x[i, 0]
        x[lw.thread_idx.x].tile(96, 0).store(held)

    x = np.zeros((64, 96), np.float32)
    assert lw.kernel(crowded)[1, 64].compile(x, target="gfx942").registers > 96
    with pytest.warns(lw.PerformanceWarning, match="spills"):
        built = lw.kernel(max_registers=64)(crowded)[1, 64].compile(x, target="gfx942")
    assert built.registers <= 64 and built.spill_bytes


def test_an_assertion_traps_and_print_is_refused_at_its_line():
    @lw.kernel
    def positive(x):
        assert x[0] > 0, "x must be positive"

    @lw.kernel
    def talks(x):
        print(x[0])

    assert "s_trap 2" in instructions(positive[1, 64].compile(X, target="gfx950"))
    with pytest.raises(lw.CompileError, match="print needs ROCm's device library") as caught:
        talks[1, 64].compile(X, target="gfx950")
    assert caught.value.line == talks.__wrapped__.__code__.co_firstlineno + 2


def test_inline_assembly():
    @lw.asm("v_pk_add_f32 $out, $a, $b", targets="gfx942 gfx950", effects={})
    def add_pairs(a: lw.Vector[lw.f32, 2], b: lw.Vector[lw.f32, 2]) -> lw.Vector[lw.f32, 2]:
        return a + b

    @lw.asm("v_no_such_thing $out, $a", targets="gfx942", effects={})
    def nonsense(a: lw.f32) -> lw.f32:
        return a

    @lw.kernel
    def adds(x):
        x[:2] = add_pairs(lw.vector(x[:2]), lw.vector(x[2:4]))

    @lw.kernel
    def fails(x):
        x[0] = nonsense(x[1])

    x = np.arange(4, dtype=np.float32)
    (machine := Simulated("gfx942")).run(adds[1, 1], x)
    assert x.tolist() == [2, 4, 2, 3] and machine.has(r"v_pk_add_f32 v\[\d+:\d+], v\[\d+:\d+], v\[")
    with pytest.raises(lw.CompileError, match="does not assemble for gfx942: invalid instruction") as caught:
        fails[1, 1].compile(x, target="gfx942")
    assert (caught.value.file, caught.value.line) == (__file__, fails.__wrapped__.__code__.co_firstlineno + 2)


def test_without_the_toolchain_the_error_says_what_to_install(monkeypatch):
    @lw.kernel
    def never_built(x):
        x[0] = 1

    monkeypatch.setattr(clang.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(lw.UnavailableError, match=r"pip install 'lanewise\[amd\]'"):
        never_built[1, 1].compile(X, target="gfx942")
