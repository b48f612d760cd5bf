"""Inputs, a float64 reference, and ways to reach each kernel with small inputs."""

import contextlib
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np

import lanewise as lw
from lanewise.ir.targets import TARGETS
from lanewise.ops.attention import api as exact_api
from lanewise.ops.attention import config as exact_config
from lanewise.ops.attention.int8 import api as int8_api
from lanewise.ops.attention.int8 import config as int8_config

F16, BF16, F32 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32))
EXACT = 0.004  # the most error of a head in bf16


def inputs(queries=130, keys=260, size=128, heads=1, k_heads=None, batch=1, dtype=BF16, v_size=None, seed=0):
    random = np.random.default_rng(seed)
    shapes = (heads, queries, size), (k_heads or heads, keys, size), (k_heads or heads, keys, v_size or size)
    return [random.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def blank(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def poisoned(qkv, hidden):
    return [qkv[0], *(np.where(hidden[..., None], np.array(np.nan, x.dtype), x) for x in qkv[1:])]


def logits_of(q, k, scale=None, attn_mask=None, is_causal=False, window=(-1, -1), block_mask=None, **_):
    k = k.astype(np.float64).repeat(q.shape[1] // k.shape[1], axis=1)
    logits = q.astype(np.float64) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        logits += np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask.astype(np.float64)
    query, key = np.indices(logits.shape[2:])
    distance = key - (query + k.shape[2] - q.shape[2])
    left, right = (np.inf if side in (-1, None) else side for side in window)
    is_seen = (distance >= -left) & (distance <= right) & ((key <= query) | (not is_causal))
    if block_mask is not None:
        blocks = np.broadcast_to(block_mask, (*q.shape[:2], *(-(-n // 128) for n in key.shape)))
        is_seen = is_seen & blocks[:, :, query // 128, key // 128]
    return np.where(is_seen, logits, -np.inf)


def exact(q, k, v, **options):
    logits = logits_of(q, k, **options)
    p = np.exp(logits - logits.max(axis=3, keepdims=True, initial=-1e300))
    v = v.astype(np.float64).repeat(q.shape[1] // v.shape[1], axis=1)
    return p @ v / np.maximum(p.sum(axis=3, keepdims=True), 1e-300)


def error(found, wanted):
    assert found.shape == wanted.shape
    return np.linalg.norm(found.astype(np.float64) - wanted) / np.linalg.norm(wanted)


def head_errors(found, wanted):
    """The root mean square of the rows' relative errors. A row that should be zero must be."""
    assert found.shape == wanted.shape
    rows = np.linalg.norm(found.astype(np.float64) - wanted, axis=-1) / np.maximum(
        np.linalg.norm(wanted, axis=-1), 1e-100
    )
    return np.sqrt((rows**2).mean(axis=-1))


@contextlib.contextmanager
def configured(int8=None, mma_sync=False, in_two_parts=False):
    """INT8 pays on any shape, and may have this config. The operators are new, so they replay no earlier choice."""
    patches = {(int8_config, "pays"): lambda *_, **__: 1}
    if int8 or mma_sync:
        patches[int8_config, "choose"] = lambda *_, **__: int8 or int8_config.MMA_SYNC
    if mma_sync:
        patches[exact_config, "choose"] = lambda problem, _: exact_config.mma_sync_config(problem)
    if in_two_parts:
        patches[int8_config, "_LONG_WORK"] = 0
    patches[exact_api, "exact_attention"] = lw.operator(exact_api.exact_attention.__wrapped__)
    for name in ("_attention", "_attention_and_exact_heads", "_prequantize", "_from_prequantized"):
        patches[int8_api, name] = lw.operator(getattr(int8_api, name).__wrapped__)
    with contextlib.ExitStack() as stack:
        for place, value in patches.items():
            stack.enter_context(mock.patch.object(*place, value))
        yield


def runner(machine, operator, kernel="wgmma", sm_count=132, **settings):
    """The simulator runs the mma.sync kernels as sm_80, whose conversion to bytes does not saturate."""

    def run(*args, **options):
        target = replace(TARGETS["sm_90a" if kernel == "wgmma" else "sm_80"], sm_count=sm_count)
        with contextlib.nullcontext() if machine.is_gpu else lw.simulate(target):
            with configured(mma_sync=kernel != "wgmma", **settings):
                return machine.call(operator, *args, **options)

    return run
