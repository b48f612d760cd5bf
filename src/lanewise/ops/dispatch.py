"""The operators as `lanewise.ops` offers them. A call that PyTorch has to see goes to `ops.pytorch`, loaded then."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

import lanewise as lw
from lanewise.ops import norm, norm_backward
from lanewise.ops.attention import host as attention
from lanewise.ops.attention.operands import PrequantizedInt8Attention
from lanewise.ops.decode import host as decode
from lanewise.ops.gemm import host as gemm

P = ParamSpec("P")


def _offered(operator: Callable[P, Any], autocast: bool = False) -> Callable[P, Any]:
    name = operator.__name__

    def through_pytorch(*args: Any, **kwargs: Any) -> Any:
        import lanewise.ops.pytorch as pytorch  # `torch.compile` really runs an import, so it can come first

        if "torch.distributed.tensor" in sys.modules:
            import lanewise.ops.pytorch.sharding  # noqa: F401
        return getattr(pytorch, name)(*args, **kwargs)

    offered = lw.with_custom_op(operator, through_pytorch, autocast=autocast)
    offered.__module__ = __package__  # where pickle finds it, in every release
    return offered


rms_norm = _offered(norm.rms_norm)
add_rms_norm = _offered(norm.add_rms_norm)
rms_norm_backward = _offered(norm_backward.rms_norm_backward)
rms_norm_linear = _offered(decode.rms_norm_linear, autocast=True)
matmul = _offered(gemm.matmul, autocast=True)
int8_attention = _offered(attention.int8_attention, autocast=True)
prequantize_int8_attention = _offered(attention.prequantize_int8_attention, autocast=True)
_attend = _offered(attention.attend)


@functools.wraps(attention.int8_attention_from_prequantized, assigned=["__doc__"])
def int8_attention_from_prequantized(quantized: PrequantizedInt8Attention) -> Any:
    if isinstance(quantized, PrequantizedInt8Attention):
        return _attend(*quantized)
    return attention.int8_attention_from_prequantized(quantized)  # which says what is wrong


int8_attention_from_prequantized.__module__ = __package__
