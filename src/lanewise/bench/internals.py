"""Every use that the benchmarks make of the internals of `lanewise.ops`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import lanewise as lw
from lanewise import ops
from lanewise.ops.attention.config import Problem, mma_sync_config
from lanewise.ops.attention.int8 import config as int8_config
from lanewise.ops.attention.int8.launch import Int8Attention, quantize_inputs
from lanewise.ops.attention.int8.operands import QuantizedQKV, new_operands
from lanewise.ops.attention.launch import Attention, Inputs
from lanewise.ops.gemm.hopper import gemm_hopper
from lanewise.ops.rowwise.rms_norm import rms_norm_kernel

if TYPE_CHECKING:
    import torch


def int8_pays(q: torch.Tensor, k: torch.Tensor, is_causal: bool) -> bool:
    return bool(int8_config.pays(q.shape, k.shape, is_causal, is_sparse=False))


@lw.operator
def attention_by_mma_sync(q: lw.Array, k: lw.Array, v: lw.Array, is_causal: bool, is_int8: bool) -> lw.Array:
    """Even on a GPU that has wgmma. INT8 is unchecked."""
    inputs = Inputs.of((q, k, v), None, (None, 0 if is_causal else None), None, None, hiding_bias=0)
    out = lw.empty(q.shape, q.dtype, like=q)
    if is_int8:
        qkv = QuantizedQKV._make(new_operands(q, k))
        quantize_inputs(inputs, qkv)
        attention = Int8Attention(qkv, inputs.mask, out, int8_config.MMA_SYNC)
        attention.launch(attention.q_blocks)
    else:
        config = mma_sync_config(Problem(q.shape[1], q.shape[2], k.shape[2], q.shape[3], v.shape[3]))
        Attention.of(inputs, q, inputs.mask)._replace(config=config).launch(out, None)
    return out


def _afresh(operator: Callable[..., object], kernel: lw.Kernel) -> Callable[..., torch.Tensor]:
    """The operator with no call to replay, and with its kernel to be traced and compiled again."""
    kernel._specializations.clear()
    return lw.operator(vars(operator)["__wrapped__"])


def recompiled_rms_norm(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, eps: float) -> None:
    _afresh(ops.rms_norm, rms_norm_kernel)(x, weight, eps, out=out)


def recompiled_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _afresh(ops.matmul, gemm_hopper)(a, b)
