"""Every use that the benchmarks make of the internals of `lanewise.ops`.

Each function has its own imports, so that a change to one operator breaks only the row that needs it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import lanewise as lw
from lanewise import ops

if TYPE_CHECKING:
    import torch


def attention_by_mma_sync(quantized: ops.PrequantizedInt8Attention) -> torch.Tensor:
    """`ops.int8_attention_from_prequantized` with the mma.sync kernel, even on a GPU that has wgmma."""
    from lanewise.ops.attention import host

    return host.attend(*quantized, use_wgmma=False)


def recompiled_rms_norm(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, eps: float) -> None:
    """Launches a new copy of the RMSNorm kernel, which has to be traced and compiled."""
    from lanewise.ops import norm

    launch, constants = norm.configure(tuple(x.shape), lw.bf16, lw.target_of(x))
    fresh = lw.kernel(norm.rms_norm_rows.__wrapped__)  # type: ignore[attr-defined]
    fresh.configure(launch.grid, launch.block, pdl=constants["PDL"])(x, weight, out, eps, **constants)


def recompiled_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`ops.matmul` with no launch to replay, and with Hopper's kernel to be traced and compiled again."""
    from lanewise.ops.gemm import hopper

    hopper.hopper_matmul._specializations.clear()
    return lw.operator(ops.matmul.__wrapped__)(a, b)  # type: ignore[attr-defined]
