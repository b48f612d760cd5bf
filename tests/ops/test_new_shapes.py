"""A server sees a new length with each request. Each kernel that one of them needs is a stall of a second or two."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from machines import aligned

import lanewise as lw
from lanewise import ops
from lanewise.ops.attention.api import exact_attention
from lanewise.ops.attention.backward.api import exact_attention_backward
from lanewise.runtime.watchers.dry_run import DryRun

WIDTH = 3584
MEMORY = aligned(np.zeros(16, np.uint8))


def outline(*shape, dtype=ml_dtypes.bfloat16):
    """Row-major, and never read."""
    strides = [int(np.prod(shape[axis + 1 :])) * np.dtype(dtype).itemsize for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(MEMORY.view(dtype), shape, strides)


def int8_linear(n):
    weight = ops.quantize_weight(outline(WIDTH, WIDTH))
    ops.linear(outline(n, WIDTH), weight, outline(WIDTH))


def attention_and_gradients(n):
    x = outline(1, 16, n, 128)
    out, lse = exact_attention(x, x, x, None, False, None, True, -1, -1, None, True)
    exact_attention_backward(out, None, out, lse, x, x, x, None, False, None, -1, -1, None, 0.0, None)


def padded_attention(n):
    x = outline(1, 16, n, 128)
    ops.scaled_dot_product_attention(x, x, x, outline(1, 1, 1, n, dtype=bool))


def packed_attention(n):
    x = outline(n, 16, 128)
    offsets = outline(2 + n % 7, dtype=np.int32)
    ops.varlen_attention(x, x, x, offsets, offsets, n, n)


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (int8_linear, {"gemm_hopper": 5}),
        (attention_and_gradients, {"attention_hopper": 2, "attention_backward_hopper": 2, "prepare_rows": 1}),
        (padded_attention, {"attention_hopper": 2, "list_blocks": 2}),
        (packed_attention, {"attention_hopper": 1, "find_ranges": 1}),
    ],
)
def test_long_inputs_of_any_length_share_a_few_kernels(call, most, monkeypatch):
    kernels = set()

    def select(launch, arguments, *_):
        kernels.add((launch.kernel.__name__, arguments.key, launch.block, launch.cluster))
        return SimpleNamespace(written=(), syncs_grid=False)

    monkeypatch.setattr(lw.Launch, "_select", select)
    with lw.simulate("sm_90a"):
        for n in range(4099, 16384, 157):
            DryRun(lambda: call(n))
    names = [name for name, *_ in kernels]
    assert all(0 < names.count(name) <= count for name, count in most.items()), sorted(names)
