import math
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from machines import aligned
from numpy.lib.stride_tricks import as_strided

import lanewise as lw
from lanewise.runtime.kernel import observing_specializations


class Exported:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ExportedBeforeVersions(Exported):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@lw.kernel
def copy(x, y):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = x[i, j]


VIEWS = {
    "transposed": lambda x: x.T,
    "offset": lambda x: x[1:, 1:],
    "odd": lambda x: x[::2, ::3],
    "negative": lambda x: x[::-1, ::-2],
    "zero": lambda x: np.broadcast_to(x[2], (3, 7)),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides(machine, view):
    x = view(np.arange(35, dtype=np.int16).reshape(5, 7))
    y = np.zeros((8, 8), np.int16)
    machine.run(copy[1, 1], x, y[::-1])
    expected = np.zeros_like(y)
    expected[: x.shape[0], : x.shape[1]] = x
    np.testing.assert_array_equal(y[::-1], expected)


@pytest.mark.parametrize("wrap", [torch.from_numpy, Exported, ExportedBeforeVersions])
def test_host_libraries(wrap):
    x, y = np.arange(35.0).reshape(5, 7)[1::2, 2:].T, np.zeros((5, 2))
    copy[1, 1](wrap(x), wrap(y))
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("wrap", [lambda x: x, Exported], ids=["direct", "dlpack"])
@pytest.mark.parametrize("name", ["bool", "int8", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn"])
def test_element_types(wrap, name):
    x, y = torch.tensor([[0.0, 3.0]]).to(getattr(torch, name)), np.ones((1, 2), np.float32)
    copy[1, 1](wrap(x), y)
    assert y.tolist() == x.float().tolist()


def test_array_with_no_axes(machine):
    @lw.kernel
    def increment(x):
        x[()] += 1

    x = np.array(4, np.int32)
    machine.run(increment[1, 1], x)
    assert x == 5


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([[1]], TypeError, "x is a list"),
        (np.ndarray, TypeError, "x is a type"),
        (np.zeros((1, 1), complex), TypeError, "x has type complex128"),
        (np.zeros((1, 1), ">i4"), TypeError, "byte-swapped"),
        (np.zeros((1, 1), ml_dtypes.float4_e2m1fn), TypeError, "x has type float4"),
        (np.ma.zeros((1, 1)), TypeError, "masked"),
        (np.ma.masked, TypeError, "masked"),
        (as_strided(np.zeros(8, np.int32), (2, 1), (6, 4)), ValueError, "not whole i32 elements"),
        (np.zeros((1, 5), np.uint8)[:, 1:].view(np.int32), ValueError, "not a multiple of its 4-byte"),
        (torch.zeros(1, 1, device="meta"), ValueError, "x is on meta"),
    ],
)
def test_refused_arrays(x, error, message):
    with pytest.raises(error, match=message):
        copy[1, 1](x, np.zeros((2, 2)))


@pytest.mark.parametrize("kept", [0, 28])
def test_a_tensor_whose_storage_was_freed(kept):
    x = torch.ones(2, 4)[1:]
    x.untyped_storage().resize_(kept)
    with pytest.raises(ValueError, match="x has no memory for its elements"):
        copy[1, 1](x, np.zeros((2, 4)))


@pytest.mark.parametrize("wrap", [np.asarray, Exported])
def test_read_only_output(wrap):
    frozen, y = np.ones((1, 1)), np.zeros((1, 1))
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="copy writes to y, which is read-only"):
        copy[1, 1](y, wrap(frozen))
    copy[1, 1](wrap(frozen), y)
    assert y[0, 0] == 1


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-(2**31), lw.i32), (True, lw.bool_), (0.5, lw.f32), (np.int64(3), lw.i32), (np.float64(-math.inf), lw.f32)],
)
def test_default_types_of_numbers(value, dtype):
    @lw.kernel
    def keep(y, value):
        y[0], y[1] = value, value.dtype is dtype

    y = np.zeros(2)
    keep[1, 1](y, value)
    assert y.tolist() == [value, 1]


@lw.kernel
def annotated(y, plain=0, wide: lw.i64 = 0, byte: "lw.u8" = 0, double: lw.f64 = 0):
    y[0], y[1], y[2] = wide, byte, double


def test_annotations(machine):
    y = np.zeros(3)
    machine.run(annotated[1, 1], y, wide=2**40, byte=255, double=0.1)
    assert y.tolist() == [2**40, 255, 0.1]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("plain", 2**31, OverflowError),
        ("plain", -(2**31) - 1, OverflowError),
        ("plain", 1e39, OverflowError),
        ("plain", "1", TypeError),
        ("wide", 2**63, OverflowError),
        ("wide", 1.0, TypeError),
        ("wide", np.zeros(1), TypeError),
        ("byte", -1, OverflowError),
    ],
)
def test_refused_numbers(name, value, error):
    with pytest.raises(error, match=f"^{name} is"):
        annotated[1, 1](np.zeros(3), **{name: value})


def test_refused_signatures():
    def variadic(*arrays):
        pass

    def brain_float(x: lw.bf16):
        pass

    with pytest.raises(TypeError, match=r"\*arrays"):
        lw.kernel(variadic)
    with pytest.raises(TypeError, match="cannot be bf16"):
        lw.kernel(brain_float)


def test_parameters_may_have_any_name_and_kind():
    @lw.kernel
    def awkward(self, /, type, int=2, *, key: lw.Const = 3):
        self[0] = type + int + key

    y = np.zeros(1)
    awkward[1, 1](y, 10)
    assert y[0] == 15
    with pytest.raises(TypeError, match=r"awkward.*missing.*'type'"):
        awkward[1, 1](y)


class Scales(NamedTuple):
    by_row: lw.Unaligned | None


def test_an_unaligned_tensors_alignment_selects_no_code(machine):
    @lw.kernel
    def scale(x: lw.Unaligned, scales: Scales):
        x[1].tile(8, 0).store(x[0].tile(8, 0).load() * scales.by_row.tile(8, 0).load())

    launches = []
    whole = aligned(np.arange(32, dtype=np.float32))
    for start, length in ((0, 8), (0, 7), (1, 4)):
        x = aligned(whole)[start : start + 2 * length].reshape(2, length)
        with observing_specializations(launches.append):
            machine.run(scale[1, 1], x, Scales(whole[24 : 24 + length]))
        assert x[1].tolist() == [(start + i) * (24 + i) for i in range(length)]
    assert len(launches) >= 3 and len({launch.specialization for launch in launches}) == 1
    with pytest.raises(TypeError, match=r"x is the number 3, but is annotated lw\.Unaligned"):
        scale[1, 1](3, Scales(whole))


def test_none_and_types_are_known_while_compiling(machine):
    @lw.kernel
    def convert(y, bias, dtype):
        y[0] = dtype(y[0]) if bias is None else bias[0]

    for bias, dtype, expected in [(None, lw.i32, 2), (None, lw.f16, 2.5), (np.ones(1), lw.f16, 1)]:
        y = np.array([2.5])
        machine.run(convert[1, 1], y, bias, dtype)
        assert y[0] == expected


@dataclass(frozen=True)
class Box:
    value: object


def test_constants_are_keyed_on_type_and_bits():
    @lw.kernel
    def spell(y, K: lw.Const):
        for i, letter in enumerate(repr(K)):
            y[i] = ord(letter)

    plain = [1, 1.0, True, 0.0, -0.0, math.nan, "1", None, np.float32(1), np.int32(1)]
    for constant in [wrap(k) for wrap in (lambda k: k, lambda k: (k,), lambda k: [k], Box) for k in plain] * 2:
        y = np.zeros(40, np.uint8)
        spell[1, 1](y, constant)
        assert y.tobytes().rstrip(b"\0").decode() == repr(constant)
    assert len(spell._specializations._known) == 4 * len(plain)
