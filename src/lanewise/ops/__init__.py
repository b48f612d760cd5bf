"""Fast operators, written in Lanewise. They take and return NumPy, PyTorch, CuPy or JAX arrays."""

from lanewise.ops.attention.operands import PrequantizedInt8Attention
from lanewise.ops.dispatch import (
    add_rms_norm,
    int8_attention,
    int8_attention_from_prequantized,
    matmul,
    prequantize_int8_attention,
    rms_norm,
    rms_norm_backward,
    rms_norm_linear,
)

__all__ = [
    "PrequantizedInt8Attention",
    "add_rms_norm",
    "int8_attention",
    "int8_attention_from_prequantized",
    "matmul",
    "prequantize_int8_attention",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_linear",
]
