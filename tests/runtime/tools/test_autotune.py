"""On the fake driver each block takes a microsecond, so the largest tile wins."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lanewise as lw


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("LANEWISE_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


def make(*candidates, **values):
    """A new `y += factor * x`, which returns its choice."""

    @lw.kernel
    def accumulate(x, y, factor, ROOM: lw.Const):
        i = lw.block_idx.x * lw.block_dim.x + lw.thread_idx.x
        stage = lw.shared(x.dtype, ROOM * lw.block_dim.x)
        if i < x.shape[0]:
            stage[lw.thread_idx.x] = x[i]
            y[i] += factor * stage[lw.thread_idx.x]

    @lw.autotune(*candidates, **values or {"TILE": [32, 128, 64]})
    def add(x, y, factor=2.0, *, TILE, ROOM=1):
        if x.shape != y.shape:
            raise ValueError("x and y must have one shape")
        accumulate[lw.cdiv(x.size, TILE), TILE](x, y, factor, ROOM)
        return TILE

    return add


def ones(n=256):
    return torch.ones(n), torch.ones(n)


def test_the_call_has_its_effect_once_and_spares_the_gaps_of_a_view(tensor):
    x, whole = tensor(np.arange(300)), tensor(np.ones(600))
    assert make()(x, whole[::2]) in (32, 64, 128)
    assert whole[::2].tolist() == [1 + 2 * i for i in range(300)]
    assert (whole[1::2] == 1).all()


def test_the_fastest_wins_and_nothing_is_left_allocated(fake, capsys):
    assert make()(*ones()) == 128
    assert "chose TILE=128: 2.0 µs" in capsys.readouterr().err
    assert not fake.allocations


def test_every_trial_starts_from_the_callers_data(fake):
    @lw.kernel
    def count(cell):
        assert cell[0] == 7
        cell[0] += 1

    @lw.autotune(THREADS=[1, 1])
    def once(cell, *, THREADS):
        count[1, THREADS](cell)

    once(cell := torch.tensor([7]))
    assert cell.item() == 8


def test_misfits_are_skipped_with_their_reasons(fake, capsys):
    assert make([{"TILE": 2048}, {"TILE": 256, "ROOM": 4096}, {"TILE": 32}], key=None)(*ones()) == 32
    said = capsys.readouterr().err
    assert "skipped TILE=2048: block.x is 2048" in said
    assert "skipped TILE=256, ROOM=4096" in said
    assert "shared memory" in said


def test_when_nothing_fits_every_reason_is_given(fake):
    x, y = ones()
    with pytest.raises(ValueError, match=r"no candidate of add fits.*\n  TILE=2048: .*\n  TILE=4096: "):
        make(TILE=[2048, 4096])(x, y)
    with pytest.raises(ValueError, match=r"^x and y must have one shape$"):
        make()(x, y[:5])
    assert (y == 1).all()


def test_a_choice_is_kept_by_kind_of_call_and_by_device(fake, folder, builds, monkeypatch):
    make()(*ones())
    fake.launches.clear()
    builds.clear()
    assert make()(*ones(200), 3.0) == 128
    assert (len(fake.launches), builds) == (1, [])
    make()(*ones(257))
    assert len(list(folder.iterdir())) == 2
    monkeypatch.setattr(lw.runtime.backends.cuda.device(0), "name", "Another")
    make()(*ones())
    assert len(list(folder.iterdir())) == 3


def test_a_key_of_ones_own(fake, folder):
    add = make(TILE=[32, 64], key=lambda x, *rest, **keywords: x.dtype)
    assert [add(*ones(n)) for n in (64, 1000)] == [64, 64]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "text",
    ["", "[1]", '{"outcomes": [1, NaN, 3]}', '{"format": "lanewise-tuning", "version": 1, "outcomes": [1, 2, null]}'],
)
def test_a_damaged_file_is_replaced(fake, folder, text):
    make()(*ones())
    (path,) = folder.iterdir()
    path.write_text(text)
    assert make()(*ones()) == 128
    assert json.loads(path.read_text())["outcomes"] == [8, 2, 4]


def test_a_folder_that_cannot_be_written_costs_only_the_keeping(fake, folder):
    folder.write_text("a file is in the way")
    assert make()(*ones()) == 128


def test_the_next_best_stands_in_where_the_best_does_not_fit(fake, scale):
    @lw.autotune(TILE=[16, 64, 32])
    def exact(x, *, TILE):
        if x.size % TILE:
            raise ValueError("the tile must divide x")
        scale[x.size // TILE, TILE](x, x, 2.0)
        return TILE

    assert [exact(torch.ones(n)) for n in (128, 96, 80)] == [64, 32, 16]


def test_threads_tune_once_between_them(tensor, capsys):
    add, pairs = make(), [(tensor(np.ones(256)), tensor(np.ones(256))) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda pair: add(*pair), pairs))) == 1
    assert all((y == 3).all() for _, y in pairs)
    assert capsys.readouterr().err.count("chose") == 1


def test_a_capture_takes_the_first_that_fits_and_keeps_nothing(fake, folder):
    add, fake.is_capturing = make(TILE=[2048, 32, 128]), True
    with pytest.warns(lw.PerformanceWarning, match="call it once beforehand") as caught:
        assert add(*ones()) == 32
    assert (caught[0].filename, len(fake.launches), folder.exists()) == (__file__, 1, False)
    fake.is_capturing = False
    assert add(*ones()) == 128


@pytest.mark.gpu
def test_a_real_capture_survives_tuning_in_it_and_beside_it():
    add, x, y, z = make(), *(torch.ones(256, device="cuda") for _ in range(3))
    side = torch.cuda.Stream()
    torch.cuda.synchronize()

    def tune_beside():
        with torch.cuda.stream(side):
            add(x, z)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), ThreadPoolExecutor(1) as pool:
        with pytest.warns(lw.PerformanceWarning):
            add(x, y)
        pool.submit(tune_beside).result()
        add(x, y)
    graph.replay()
    torch.cuda.synchronize()
    assert (y == 5).all()
    assert (z == 3).all()


def test_one_tuned_function_may_call_another(fake):
    add = make()

    @lw.autotune(TIMES=[2, 1])
    def outer(x, y, *, TIMES):
        return [add(x, y, 2.0 / TIMES) for _ in range(TIMES)]

    x, y = ones()
    assert outer(x, y) == [128]
    assert (y == 3).all()


def test_the_simulator_takes_the_first_that_fits(folder):
    x, y = np.ones(100, np.float32), np.ones(100, np.float32)
    assert make(TILE=[2048, 32, 128])(x, y) == 32
    assert (y == 3).all()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: lw.autotune(), TypeError, "needs something to try"),
        (lambda: lw.autotune(make), TypeError, "candidates must be a list"),
        (lambda: lw.autotune([64]), TypeError, "must be a dictionary"),
        (lambda: make(TILE=64), TypeError, "TILE must be a list"),
        (lambda: make(TILE=[]), ValueError, "TILE must give from 1"),
        (lambda: make(TILE=range(4000), ROOM=range(4000)), ValueError, "from 1 to 4096"),
        (lambda: make(factor=[1.0]), TypeError, "keyword-only parameter factor"),
        (lambda: make()(*ones(), TILE=32), TypeError, "TILE"),
    ],
)
def test_bad_use_is_named(use, error, message):
    with pytest.raises(error, match=message):
        use()
