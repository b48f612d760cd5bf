"""Every use that the benchmarks make of the internals of `lanewise.ops`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import lanewise as lw
from lanewise import ops
from lanewise.ops.attention.api import attend_with
from lanewise.ops.attention.config import MMA_SYNC
from lanewise.ops.gemm.hopper import gemm_hopper
from lanewise.ops.rowwise.rms_norm import rms_norm_kernel

if TYPE_CHECKING:
    import torch


def attention_by_mma_sync(quantized: ops.PrequantizedInt8Attention) -> torch.Tensor:
    """`ops.int8_attention_from_prequantized` with the mma.sync kernel, even on a GPU that has wgmma."""
    return attend_with(quantized, MMA_SYNC)


def _afresh(operator: Callable[..., object], kernel: lw.Kernel) -> Callable[..., torch.Tensor]:
    """The operator with no call to replay, and with its kernel to be traced and compiled again."""
    kernel._specializations.clear()
    return lw.operator(vars(operator)["__wrapped__"])


def recompiled_rms_norm(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, eps: float) -> None:
    _afresh(ops.rms_norm, rms_norm_kernel)(x, weight, eps, out=out)


def recompiled_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _afresh(ops.matmul, gemm_hopper)(a, b)
