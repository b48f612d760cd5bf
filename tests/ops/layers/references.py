"""Rotated INT8 and the activations in float64, from their definitions."""

import math

import ml_dtypes
import numpy as np

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
_QUARTET = (np.ones((4, 4)) - 2 * np.eye(4)[::-1]) / 2
_PLACES = [(np.arange(64) >> bit & 1) + 2 * (np.arange(64) >> bit + 3 & 1) for bit in range(3)]  # in each quartet
ROTATION = math.prod(_QUARTET[np.ix_(places, places)] for places in _PLACES)
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def normal(*shape, dtype=BF16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def wide(x, default=None):
    return default if x is None else np.asarray(x).astype(np.float64)


def rotated(x):
    padded = np.pad(wide(x), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 64)])
    return (padded.reshape(-1, 64) @ ROTATION).reshape(padded.shape)


def half_ulp(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def assert_rounded(found, exact, slack=1e-5):
    assert found.shape == exact.shape
    assert (abs(wide(found) - exact) <= half_ulp(found.dtype) * abs(exact) + slack).all()


def assert_quantized(codes, scales, exact):
    """Each code is the nearest, but for f32's errors, and each row's largest is 127."""
    wanted = rotated(exact)
    assert codes.shape == wanted.shape and codes.dtype == np.int8
    np.testing.assert_allclose(scales, abs(wanted).max(-1, initial=0) / 127, rtol=1e-5, atol=1e-35)
    assert (abs(codes - wanted / wide(scales)[..., None]) <= 0.501).all()


def relative_error(found, exact):
    return np.linalg.norm(wide(found) - exact) / np.linalg.norm(exact)


def unpacked_int4(codes, scales):
    """The code, zero and scale of each padded weight, by the formulas of the stored form."""
    codes, scales = np.asarray(codes), np.asarray(scales)
    n, k = np.indices((16 * codes.shape[0], 64 * codes.shape[1]))
    lane = 4 * (n % 8) + k % 32 // 8
    word = codes[n // 16, k // 64, 4 * lane + 2 * (k % 64 // 32) + n % 16 // 8]
    entry = scales[n // 16, k * scales.shape[1] // max(k.shape[1], 1), 2 * (n % 8) + n % 16 // 8]
    return word >> 4 * (k % 8 // 2) + 16 * (k % 2) & 15, entry & 255, wide((entry & ~255).view(F32))


def int4_values(codes, scales, rows, columns):
    code, zero, scale = unpacked_int4(codes, scales)
    return ((code - zero) * scale)[:rows, :columns]
