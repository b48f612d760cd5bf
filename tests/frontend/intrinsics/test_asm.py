import inspect

import numpy as np
import pytest
from machines import findings
from numerics import assert_refused
from sim.expectations import flagged, marked_lines

import lanewise as lw
from lanewise import nv


def flush(x):
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


@lw.asm(
    "red.relaxed.gpu.global.add.v4.f32 [$cell], $values;",
    targets="sm_90+",
    effects={"cell": lw.Access("atomic", "global", align=16, order="relaxed", scope="gpu")},
)
def add4(cell: lw.Tensor[lw.f32, 4], values: lw.Vector[lw.f32, 4]) -> None:
    cell[...] = flush(flush(cell) + flush(values))


@lw.asm("bfe.u32 $out, $word, $start, $BITS;", effects={})
def field(word: lw.u32, start: lw.u32, BITS: lw.Const = 4) -> lw.u32:
    word >>= start
    return word & (1 << BITS) - 1


@lw.asm("brev.b32 $out, $word;", effects={})
def reversed_bits(word: lw.u32) -> lw.u32: ...


def test_colliding_atomics_take_turns(machine, recorded):
    @lw.kernel
    def column_sums(x, sums):
        for i in range(lw.thread_idx.x, x.shape[1] // 4, lw.block_dim.x):
            add4(sums[4 * i : 4 * i + 4], lw.vector(x[lw.block_idx.x, 4 * i : 4 * i + 4]))

    x, sums = np.random.default_rng(0).integers(-99, 99, (7, 200)).astype(np.float32), np.ones(200, np.float32)
    machine.run(column_sums[7, 32], x, sums)
    np.testing.assert_array_equal(sums, 1 + x.sum(axis=0))
    recorded(sums)


def test_each_block_has_its_own_turns_in_shared_memory(machine):
    @lw.asm("atom.shared.inc.u32 $out, [$cell], 1000;", effects={"cell": lw.Access("atomic", "shared")})
    def ticket(cell: lw.Tensor[lw.u32, 1]) -> lw.u32:
        cell += 1
        return cell[:, 0] - 1

    @lw.kernel
    def draw(y):
        t, counters = lw.thread_idx.x, lw.shared(lw.u32, 2)
        if t < 2:
            counters[t] = 0
        lw.sync_threads()
        y[lw.block_idx.x, t % 2, t // 2] = ticket(counters.at(t % 2))

    y = np.zeros((3, 2, 32), np.uint32)
    machine.run(draw[3, 64], y)
    assert (np.sort(y) == np.arange(32)).all()


def test_scalars_constants_predicates_and_packed_vectors(machine, recorded):
    @lw.asm("max.f16x2 $out0, $a, $b; setp.ne.and.b32 $out1, $a, $b, $asked;", targets="sm_80+", effects={})
    def larger(
        a: lw.Vector[lw.f16, 2], b: lw.Vector[lw.f16, 2], asked: lw.bool_
    ) -> tuple[lw.Vector[lw.f16, 2], lw.bool_]:
        return np.maximum(a, b), (a != b).any(axis=1) & asked

    @lw.kernel
    def use(x, y, z):
        t = lw.thread_idx.x
        y[t, 0:2], differs = larger(x[t, 0:2].load(), x[t, 2:4].load(), t < 16)
        word = lw.u32(t) * 0x111
        z[t, 0:4] = lw.vector([field(word, 4), field(word, start=t % 8, BITS=2), word, lw.u32(differs)])

    x, t = np.random.default_rng(0).integers(1, 3, (32, 4)).astype(np.float16), np.arange(32)
    y, z = np.zeros((32, 2), np.float16), np.zeros((32, 4), np.uint32)
    machine.run(use[1, 32], x, y, z)
    np.testing.assert_array_equal(y, np.maximum(x[:, :2], x[:, 2:]))
    differs = (x[:, :2] != x[:, 2:]).any(axis=1) & (t < 16)
    np.testing.assert_array_equal(z.T, [t * 0x111 // 16 % 16, (t * 0x111 >> t % 8) % 4, t * 0x111, differs])
    recorded(z)


def test_memory_registers_and_whole_warps(machine):
    @lw.asm(
        "ld.global.nc.v2.u32 $to, [$x];",
        effects={"to": lw.Access("write", "local"), "x": lw.Access("read", "global", align=8)},
    )
    def fetch(to: lw.Tensor[lw.u32, 2], x: lw.Tensor[lw.u32, 2]) -> None:
        to[...] = x

    @lw.asm("redux.sync.add.u32 $out, $x, 0xffffffff;", targets="sm_80+", together=32)
    def warp_sum(x: lw.u32) -> lw.u32:
        return x.reshape(-1, 32).sum(axis=1).repeat(32)

    @lw.kernel
    def sums(x, y):
        pair = lw.local(lw.u32, 2)
        fetch(pair, x[lw.thread_idx.x, 0:2])
        y[lw.thread_idx.x] = warp_sum(pair[0] * pair[1])

    x, y = np.arange(128, dtype=np.uint32).reshape(64, 2), np.zeros(64, np.uint32)
    machine.run(sums[1, 64], x, y)
    np.testing.assert_array_equal(y, x.prod(axis=1).reshape(2, 32).sum(axis=1).repeat(32))


def test_only_a_pure_instruction_is_dropped():
    @lw.asm("mov.u32 $out, %clock;")
    def clock() -> lw.u32:
        return 0

    @lw.asm("membar.gl;", effects={}, syncs=[("fence", "gpu", "sc")])
    def membar() -> None:
        pass

    @lw.kernel
    def unused(x):
        field(x[0], 0)
        clock()
        membar()

    x = np.zeros(1, np.uint32)
    source = unused[1, 1].compile(x).source
    assert "bfe" not in source and 'volatile("mov.u32' in source and 'volatile("membar.gl;" :  :  : "memory")' in source
    assert findings(unused[1, 1], x) == []


def test_a_declared_wait_completes_copies(machine):
    @lw.asm(
        "cp.async.wait_all;", syncs=[("commit", "cta", "relaxed", "cp.async"), ("drain", "cta", "relaxed", "cp.async")]
    )
    def wait_all() -> None:
        pass

    @lw.kernel
    def copy(x, y):
        stage = lw.shared(lw.f32, 1)
        nv.cp_async(stage, x, 4)
        wait_all()
        y[0] = stage[0]

    y = np.zeros(1, np.float32)
    machine.run(copy[1, 1], np.full(1, 3, np.float32), y)
    assert y[0] == 3


def test_an_instruction_with_no_model_is_unchecked():
    @lw.kernel
    def reverse(x):
        x[0] = reversed_bits(x[0])  # <-

    x = np.ones(1, np.uint32)
    assert "brev.b32" in reverse[1, 1].compile(x).ptx
    assert "reversed_bits has no model" in flagged("unchecked", reverse, reverse[1, 1], x)


@pytest.mark.parametrize(("start", "kind"), [(1, "misaligned"), (8, "out-of-bounds")])
def test_declared_memory_is_checked(start, kind):
    @lw.kernel
    def add(x, i):
        add4(x[i : i + 4], lw.vector([1.0] * 4))  # <-

    x = np.zeros(8, np.float32)
    flagged(kind, add, add[1, 1], x, start)
    assert not x.any()


def test_a_model_cannot_write_what_it_declares_as_read():
    @lw.asm("ld.global.f32 $out, [$x];", effects={"x": lw.Access("read", "global")})
    def lying(x: lw.Tensor[lw.f32, 1]) -> lw.f32:
        x[...] = 1
        return x[:, 0]

    @lw.kernel
    def load(x):
        lying(x.at(0))

    x = np.zeros(1, np.float32)
    with pytest.raises(ValueError, match="read-only"):
        load[1, 1](x)
    assert x[0] == 0


def test_a_declared_write_needs_a_writable_array():
    @lw.kernel
    def add(x):
        add4(x[0:4], lw.vector([1.0] * 4))

    with pytest.raises(ValueError, match="writes to x, which is read-only"):
        add[1, 1](np.frombuffer(bytes(16), np.float32))


def scalar(x: lw.f32) -> lw.f32: ...
def tensor(x: lw.Tensor[lw.f32, 1]) -> None: ...
def untyped(x) -> None: ...
def narrow(x: lw.u8) -> None: ...


@pytest.mark.parametrize(
    ("function", "template", "options", "message"),
    [
        (scalar, "neg.f32 $out, $y;", {}, r"names \$y; there are \$out, \$x"),
        (scalar, "neg.f32 $x, $x;", {}, r"must write the result \$out"),
        (scalar, "neg.f32 $out, $x;", {"targets": "hopper"}, "targets must be"),
        (scalar, "neg.f32 $out, $x;", {"effects": {"x": lw.Access("read", "global")}}, "not a lw.Tensor parameter"),
        (scalar, "neg.f32 $out, $x;", {"syncs": [("flush",)]}, "the kind of a sync"),
        (tensor, "", {"effects": {}}, "must have an lw.Access for the tensor x"),
        (tensor, "", {"effects": {"x": lw.Access("load", "global")}}, "the kind of x's access"),
        (
            tensor,
            "",
            {"effects": {"x": lw.Access("read", "global", nbytes=8)}},
            "has 4 bytes, but its access declares 8",
        ),
        (untyped, "", {}, "x must be annotated"),
        (narrow, "", {}, "must fill a register"),
    ],
)
def test_a_bad_definition_is_refused_at_its_line(function, template, options, message):
    with pytest.raises(lw.CompileError, match=message) as caught:
        lw.asm(template, **options)(function)
    assert (caught.value.file, caught.value.line) == (__file__, inspect.getsourcelines(function)[1])


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("neg.f33 $out, $x;", "'.f33'"),
        ("neg.f64 $out, $x;", "Arguments mismatch"),
        ("neg.f32 $out, $x", "syntax error"),
    ],
)
def test_a_template_that_does_not_assemble_is_refused_at_its_use(template, reason):
    negated = lw.asm(template, effects={})(scalar)

    @lw.kernel
    def use(x):
        x[0] = field(lw.u32(x[0]), 1)
        x[1] = negated(x[1])  # <-
        nv.fence()

    with pytest.raises(lw.CompileError, match=f"does not assemble for sm_90a: .*{reason}") as caught:
        use[1, 1].compile(np.zeros(2, np.float32))
    assert [(caught.value.file, caught.value.line)] == marked_lines(use) and "ptxas" not in str(caught.value)


@pytest.mark.parametrize(
    ("use", "message", "target"),
    [
        (lambda x: add4(x[0:4], x[4:8].load()), "add4: it needs sm_90 or later", "sm_80"),
        (lambda x: add4(x[0:8:2], x[4:8].load()), "4 adjacent f32 elements", "sm_90a"),
        (lambda x: add4(lw.shared(lw.f32, 4), x[4:8].load()), "in global memory", "sm_90a"),
        (lambda x: add4(x[0:4], x[4:6].load()), "a vector of 4", "sm_90a"),
        (lambda x: field(x[0], 0), "word must be of type u32", "sm_90a"),
        (lambda x: field(0, 0, lw.thread_idx.x), "BITS must be a compile-time integer", "sm_90a"),
        (lambda x: field(0), "missing a required argument", "sm_90a"),
    ],
)
def test_a_bad_call_is_refused(use, message, target):
    assert_refused(use, message, target)
