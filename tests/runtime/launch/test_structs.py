import collections
from typing import NamedTuple

import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import nv
from lanewise.runtime.kernel import Launch


class Affine(NamedTuple):
    scale: float
    shift: lw.Tensor | None = None
    power: lw.Const = 1

    def apply(self, value, i):
        value = value**self.power * self.scale
        return value if self.shift is None else value + self.shift[i]


class Args(NamedTuple):
    x: lw.Tensor[lw.f32]
    y: lw.Tensor
    affine: Affine


def make_kernel():
    @lw.kernel
    def transform(args: Args):
        i = lw.thread_idx.x
        if i < args.x.shape[0]:
            args.y[i] = args.affine.apply(args.x[i], i)

    return transform


@pytest.fixture
def first_calls(monkeypatch):
    """An entry for each launch that was not remembered."""
    calls = []
    first_call = Launch._first_call
    monkeypatch.setattr(Launch, "_first_call", lambda *given: calls.append(1) or first_call(*given))
    return calls


def test_a_struct_runs_in_the_simulator():
    x, y = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    make_kernel()[1, 4](Args(x, y, Affine(2.0, x, power=2)))
    assert y.tolist() == [0, 3, 10, 21]


def test_a_struct_compiles_as_its_loose_fields_do():
    @lw.kernel
    def transform(x, y, scale):
        i = lw.thread_idx.x
        if i < x.shape[0]:
            y[i] = x[i] * scale

    def instructions(compiled):
        lines = compiled.ptx.partition("{")[2].splitlines()
        return [line for line in lines if line.rstrip().endswith(";")]

    x = np.zeros(4, np.float32)
    packed = make_kernel()[1, 4].compile(Args(x, x, Affine(2.0)), target="sm_90a")
    assert instructions(packed) == instructions(transform[1, 4].compile(x, x, 2.0, target="sm_90a")) != []


def test_repeated_launches_follow_each_field(tensor, first_calls):
    launch = make_kernel()[1, 4]
    for turn in range(4):
        x, shift, y = tensor([1, 2, 3]), tensor([turn] * 3), tensor([0] * 3)
        for affine, expected in (
            (Affine(turn + 0.5), x * (turn + 0.5)),
            (Affine(2.0, shift), 2 * x + turn),
            (Affine(2.0, shift), 2 * x + turn),
            (Affine(2.0, shift, 2), 2 * x * x + turn),
        ):
            version = y._version
            launch(Args(x, y, affine))
            assert y.tolist() == expected.tolist() and y._version > version
        if turn == 1:
            first_calls.clear()
    assert first_calls == []


def test_plain_tuples_of_any_length(tensor, first_calls):
    @lw.kernel
    def total(out, terms):
        out[0] = sum(array[0] * weight for array, weight in terms)

    out = tensor([0])
    for turn in range(3):
        first_calls.clear()
        for count in (0, 3, 3, 1):
            total[1, 1](out, tuple((tensor([i + 1]), turn) for i in range(count)))
            assert out.item() == turn * count * (count + 1) // 2
    assert first_calls == []


def test_tuples_of_other_classes_get_their_own_code(tensor):
    @lw.kernel
    def first(out, pair):
        out[0] = pair.a

    forwards, backwards = collections.namedtuple("Pair", "a b"), collections.namedtuple("Pair", "b a")
    out = tensor([0])
    for kind, expected in [(forwards, 1), (backwards, 2)] * 3:
        first[1, 1](out, kind(1, 2))
        assert out.item() == expected


def test_a_tensor_map_in_a_struct(tensor):
    @lw.kernel
    def load(pair):
        source, out = pair
        stage = lw.shared(lw.f32, 4, align=128)
        landed = lw.Barrier(1)
        lw.block.sync()
        if lw.block.leader:
            landed.arrive(expect_tx=stage.nbytes)
            lw.copy(source.box(0), stage, barrier=landed)
        landed.wait(0)
        out[lw.thread_idx.x] = stage[lw.thread_idx.x]

    for turn in range(4):
        out = tensor([0] * 4)
        load[1, 4]((lw.TensorMap(tensor([turn] * 4), 4), out))
        assert out.tolist() == [turn] * 4


def test_an_edited_method_takes_effect(tensor, monkeypatch):
    launch = make_kernel()[1, 4]
    args = Args(tensor([1]), tensor([0]), Affine(2.0))
    for _ in range(3):
        launch(args)
    monkeypatch.setattr(Affine, "apply", lambda self, value, i: value - self.scale)
    launch(args)
    assert args.y.item() == -1


def test_annotations_of_fields_and_items_are_honoured():
    class Wide(NamedTuple):
        n: lw.i64

    @lw.kernel
    def square(out, wide, pair: tuple[lw.i64, int], rest: tuple[lw.i64, ...]):
        out[0] = wide.n * wide.n + pair[0] * pair[0] + rest[1] * rest[1]

    out = np.zeros(1, np.int64)
    square[1, 1](out, Wide(2**20), (2**21, 0), (0, 2**22))
    assert out[0] == 2**40 + 2**42 + 2**44
    with pytest.raises(OverflowError, match=r"pair\[1\] is 4294967296, which does not fit in i32"):
        square[1, 1](out, Wide(1), (1, 2**32), (0, 0))
    with pytest.raises(TypeError, match=r"pair is annotated tuple\[.*, but has 3 items"):
        square[1, 1](out, Wide(1), (1, 2, 3), (0, 0))


class Open(Affine):
    """Its instances can have attributes."""


X = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X, X, Affine(1.0)), "args is annotated .*Args, but is a tuple"),
        (Args(X.astype(np.int32), X, Affine(1.0)), r"args.x is annotated lw.Tensor\[f32\], but is an array of i32"),
        (Args(X, (X,), Affine(1.0)), "args.y is annotated .*Tensor, but is a tuple"),
        (Args(X, X, Affine("two")), "args.affine.scale is a str"),
        (Args(X, X, Open(1.0)), "args.affine is a Open, which may have attributes besides its items"),
    ],
)
def test_errors_give_the_path(args, message):
    with pytest.raises(TypeError, match=message):
        make_kernel()[1, 4](args)


def test_findings_give_the_path():
    with pytest.raises(lw.HazardError, match=r"args\.affine\.shift"):
        make_kernel()[1, 4](Args(X, X.copy(), Affine(1.0, X[:2])))


def test_constant_args_may_name_a_field_or_a_whole_struct():
    @lw.kernel
    def early(args: Args):
        value = args.affine.shift[0]
        nv.griddepcontrol_wait()
        args.y[0] = value

    def launch(*constant_args):
        early.configure(1, 1, pdl=True, constant_args=constant_args)(Args(X.copy(), X.copy(), Affine(1.0, X.copy())))

    launch("args.affine.shift")
    launch("args.affine")
    with pytest.raises(lw.HazardError, match=r'constant_args=\["args.affine.shift"\]'):
        launch("args.x")
    with pytest.raises(ValueError, match=r"constant_args names args\.aff, which is not among"):
        launch("args.aff")


def test_an_operator_takes_structs_and_passes_them_on(tensor):
    transform, runs = make_kernel(), []

    @lw.operator
    def apply(x, affine, window=(0, 3)):
        runs.append(1)
        assert isinstance(affine, Affine) and isinstance(affine.shift, lw.Array)
        x = x[window[0] : window[1]]
        y = lw.empty(x.shape, x.dtype, like=x)
        transform[1, 4](Args(x, y, affine))
        return y

    for turn in range(3):
        runs.clear()
        for scale, window in [(2.0, (0, 3)), (2.0, (0, 3)), (3.0, (0, 3)), (2.0, (1, 3))]:
            y = apply(tensor([1, 2, 3]), Affine(scale, tensor([turn] * 3)), window)
            assert y.tolist() == [scale * value + turn for value in range(window[0] + 1, 4)]
    assert runs == []
    with pytest.raises(ValueError, match=r"affine\.shift requires a gradient"):
        apply(tensor([1, 2, 3]), Affine(2.0, tensor([0] * 3).requires_grad_()))


def test_a_struct_is_tuned_by_its_arrays(fake, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LANEWISE_TUNING_DIR", str(tmp_path))
    transform = make_kernel()

    @lw.autotune(BLOCKS=[3, 1, 2])
    def tuned(args, *, BLOCKS):
        transform[BLOCKS, 8](args._replace(x=args.x[: args.x.size * (BLOCKS == 1)]))
        return BLOCKS

    for n in (5, 7):
        args = Args(torch.ones(n), torch.zeros(n), Affine(2.0))
        assert tuned(args) == 1
        assert args.y.tolist() == [2] * n
    assert capsys.readouterr().err.count("chose BLOCKS=1") == 1
