"""An annotation is honoured or refused, never dropped. Here they are all strings, which is the harder case."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Annotated, Optional

import numpy as np
import pytest
import torch
from control_flow import refusal

import lanewise as lw

if TYPE_CHECKING:
    from somewhere import Matrix, Wide


def shifting(T):
    @lw.kernel
    def shift(y: Matrix, n: T):
        y[0] = n << 40

    return shift


@pytest.mark.parametrize(
    "annotation",
    [lw.i64, np.int64, np.dtype("i8"), torch.int64, lw.i64 | None, Optional[lw.i64], Annotated[lw.i64, "rows"]],  # noqa: UP045
)
def test_a_parameter_takes_its_type_however_that_is_spelled(machine, annotation):
    machine.run(shifting(annotation)[1, 1], y := np.zeros(1, np.int64), 3)
    assert y[0] == 3 << 40


@pytest.mark.parametrize("annotation", [ctypes.c_int64, "Wide", lw.i64 | lw.i32, lw.Tensor])
def test_a_number_under_an_annotation_that_gives_no_type_is_refused(annotation):
    with pytest.raises(TypeError, match=r"n is .*annotated"):
        shifting(annotation)[1, 1](np.zeros(1, np.int64), 3)


def test_a_tensor_must_have_its_annotated_type():
    @lw.kernel
    def clear(y: lw.Tensor[lw.f32]):
        y[0] = 0

    clear[1, 1](np.ones(1, np.float32))
    with pytest.raises(TypeError, match=r"y is annotated lw.Tensor\[f32\], but is an array of f16"):
        clear[1, 1](np.ones(1, np.float16))


def test_variables_and_helpers_take_their_types(machine):
    T = lw.i64

    @lw.device
    def shift(n: T):
        return n << 40

    @lw.kernel
    def store(y, n):
        def one() -> lw.i64:
            return 1

        total: lw.i64 = 3
        later: np.int64
        later = n
        y[0], y[1], y[2], y[3] = total << 40, later << 40, shift(n), one() << 40
        total = 5
        y[4] = total << 40

    machine.run(store[1, 1], y := np.zeros(5, np.int64), 2)
    assert y.tolist() == [n << 40 for n in (3, 2, 2, 1, 5)]


def narrowed(v):
    small: lw.i8 = v  # refused
    return small


def truncated(v):
    whole: lw.i32 = 0
    whole = 0.5  # refused
    return whole


def unknown(v):
    total: Wide = 0  # refused
    return total


@pytest.mark.parametrize("function", [narrowed, truncated, unknown])
def test_an_annotation_that_cannot_be_honoured_is_refused(function):
    assert "is annotated" in refusal(function).message
