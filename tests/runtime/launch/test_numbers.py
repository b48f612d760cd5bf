"""An operator's run-time numbers: each call gives what running its host code would, and most do not run it."""

from typing import NamedTuple

import numpy as np
import pytest

import lanewise as lw


@pytest.fixture
def put():
    @lw.kernel
    def put(out, place, value):
        out[place] = value

    return put


@pytest.fixture
def runs():
    return []


def test_a_decode_loop_runs_the_host_code_once(tensor, put, runs):
    @lw.operator
    def append(cache, position: lw.i32, value: lw.f32):
        runs.append(1)
        if not 0 <= position < cache.shape[0]:
            raise IndexError(f"position {position} is outside the cache")
        put[1, 1](cache, position, 2 * value)
        return position + 1

    cache = tensor([0] * 20)
    for position in range(20):
        assert append(cache, position, position / 2) == position + 1
    assert cache.tolist() == list(range(20))
    assert len(runs) <= 2  # a process's first call is not recorded
    for position in (20, -1):
        with pytest.raises(IndexError, match=f"position {position} is outside"):
            append(cache, position, 0.0)
    with pytest.raises(TypeError, match="position is annotated i32, but is the float"):
        append(cache, 1.0, 0.0)


USES = [
    lambda n: (n * 3 - 1) // 2 % 5,
    lambda n: lw.cdiv(n, 4),
    lambda n: -n + abs(n - 4) + (10 - n),
    lambda n: min(n, 5) + max(n, 2),
    lambda n: 7 if n else 9,
    lambda n: len(range(n // 3)),
    lambda n: [5, 6, 7][n % 3],
    lambda n: {2: 8}.get(n, 1),
    lambda n: (n << 1) + (1 << n) + (n & 3) + n**2 + 100 // (n + 1),
    lambda n: int(n / 2) + round(n * 0.3) + int(np.float32(2) * n),
    lambda n: len(f"{n * 3:d}") + len(str(n * 2)),
    lambda n: sum([n] * 100),
    lambda n: int(n == np.int64(3)) + int(n != None),  # noqa: E711
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", [int, np.int8])
def test_any_use_gives_what_python_gives(fake, put, use, kind):
    import torch

    @lw.operator
    def store(out, n: lw.i32):
        put[1, 1](out, 0, use(n))

    out = torch.zeros(1, dtype=torch.int32)
    for n in (3, 3, 3, 4, 0, 2, 2, 7, 8, 3):
        store(out, kind(n))
        assert out.item() == use(n)


def test_a_grid_that_depends_on_it_is_recorded_again_only_when_it_changes(tensor, runs):
    @lw.kernel
    def fill(out, n):
        i = lw.block_idx.x * 8 + lw.thread_idx.x
        if i < n:
            out[i] = n

    @lw.operator
    def prefix(out, n: lw.i32):
        runs.append(1)
        fill[lw.cdiv(n, 8), 8](out, n)

    out = tensor([0] * 24)
    for n in range(1, 25):
        prefix(out, n)
        assert out[:n].tolist() == [n] * n
    assert len(runs) <= 4


def test_a_number_that_a_later_kernel_cannot_take_is_refused_before_a_replay_starts(tensor, put):
    @lw.kernel
    def count(out):
        out[1] += 1

    @lw.operator
    def both(out, n: lw.i64):
        count[1, 1](out)
        put[1, 1](out, 0, n * 2)

    out = tensor([0, 0])
    for n in range(3):
        both(out, n)
    with pytest.raises(OverflowError, match="value is 2147483648, which does not fit in i32"):
        both(out, 2**30)
    assert out.tolist() == [4, 4]  # the host code's own first launch, and not a replay's as well


def test_constants_structs_and_inner_operators_get_the_value_of_each_call(tensor, put):
    class Step(NamedTuple):
        position: lw.i32

    @lw.kernel
    def fixed(out, VALUE: lw.Const):
        out[2] = VALUE

    @lw.operator
    def inner(out, plain, typed: lw.i32):
        assert type(plain) is int
        put[1, 1](out, 0, plain)
        put[1, 1](out, 1, typed)

    @lw.operator
    def outer(out, step):
        inner(out, step.position // 2, step.position)
        fixed[1, 1](out, step.position // 4)

    out = tensor([0] * 3)
    for n in (0, 0, 0, 1, 2, 3, 4, 5, 0):
        outer(out, Step(n))
        assert out.tolist() == [n // 2, n, n // 4]
