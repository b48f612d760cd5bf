import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

import lanewise as lw
from lanewise.runtime.arrays.array import describe


@st.composite
def arrays(draw):
    base = np.arange(np.prod(shape := draw(shapes.array_shapes(min_dims=0, max_dims=4, max_side=6)), dtype=int))
    base = base.reshape(shape).transpose(draw(st.permutations(range(len(shape)))))
    return base[(*(draw(st.just(slice(None)) | st.slices(n)) for n in base.shape), ...)]


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape
    if theirs.size:
        assert ours.address == theirs.ctypes.data
        assert all(n == 1 or 8 * a == b for n, a, b in zip(ours.shape, ours.strides, theirs.strides, strict=True))


@given(arrays(), st.data())
def test_views_are_numpys(x, data):
    ours = describe("x", x)
    index = data.draw(shapes.basic_indices(x.shape, allow_newaxis=True))
    parts = index if isinstance(index, tuple) else (index,)
    assert_same(ours[index], x[parts if ... in parts else (*parts, ...)])
    order = data.draw(st.permutations(range(x.ndim)))
    assert_same(ours.permute(*order), x.transpose(order))
    axis = data.draw(st.integers(-x.ndim - 1, x.ndim))
    assert_same(ours.unsqueeze(axis), np.expand_dims(x, axis))
    wider = (2, *(3 if n == 1 else n for n in x.shape))
    assert_same(ours.broadcast_to(wider), np.broadcast_to(x, wider))
    if x.ndim > 1:
        assert_same(ours.mT, x.mT)


@given(arrays(), st.data())
def test_reshape_gives_a_view_just_where_numpy_does(x, data):
    shape, left = [], x.size
    while data.draw(st.booleans()) and left and len(shape) < 5:
        shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= shape[-1]
    theirs = x.reshape(*shape, left)
    if np.shares_memory(theirs, x) or not x.size:
        assert_same(describe("x", x).reshape(*shape, -1), theirs)
    else:
        with pytest.raises(ValueError, match="without a copy"):
            describe("x", x).reshape((*shape, left))


@pytest.mark.parametrize(
    ("view", "error", "message"),
    [
        (lambda x: x[2], IndexError, "index 2 is outside an axis of 2"),
        (lambda x: x[0, 0, 0], IndexError, "2 axes cannot take the index"),
        (lambda x: x[[0]], TypeError, "found a list"),
        (lambda x: x[0].mT, ValueError, "two axes or more"),
        (lambda x: x.permute(0), ValueError, "each of the 2 axes once"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot be reshaped"),
        (lambda x: x.broadcast_to((4, 3)), ValueError, "cannot be broadcast"),
    ],
)
def test_bad_views(view, error, message):
    with pytest.raises(error, match=message):
        view(describe("x", np.zeros((2, 3))))


def test_a_replay_adds_each_views_offset(tensor, scale):
    runs = []

    @lw.operator
    def swap_halves(x):
        runs.append(1)
        y = lw.empty(x.shape, x.dtype, like=x)
        scale[1, 32](x[1], y[0], 1.0)
        scale[1, 32](x.mT[::-1, 0], y.reshape(-1)[3:], 1.0)
        return y

    for turn in range(4):
        runs.clear()
        assert (swap_halves(tensor([[1, 2, 3], [4, 5, 6]]) + turn) - turn).tolist() == [[4, 5, 6], [3, 2, 1]]
    assert runs == []


def test_a_shifted_view_is_not_returned_as_its_array():
    with pytest.raises(ValueError, match="returns a view"):
        lw.operator(lambda x: x[1:].broadcast_to((2,)))(np.broadcast_to(np.zeros(2), (2,)))


@pytest.mark.parametrize("n", [0, 1, 7, 4096, 4099])
def test_zeros_are_cleared_at_every_call(tensor, n):
    @lw.kernel
    def count(cells):
        if lw.thread_idx.x < cells.size:
            cells[cells.size - 1 - lw.thread_idx.x] += 1

    @lw.operator
    def ones_at_end(x):
        cells = lw.zeros(n, lw.i16, like=x)
        count[1, 2](cells)
        return cells

    for _ in range(4):
        found = ones_at_end(tensor([0]))
        assert found.dtype is torch.int16 and found.tolist() == [int(i >= n - 2) for i in range(n)]
        found.fill_(9)
    assert ones_at_end(np.zeros(1)).sum() == min(n, 2)
