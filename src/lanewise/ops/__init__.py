"""Fast operators, written in Lanewise. They take and return NumPy, PyTorch, CuPy or JAX arrays."""

from lanewise.ops.attention.api import scaled_dot_product_attention
from lanewise.ops.attention.int8.api import (
    PrequantizedInt8Attention,
    int8_attention,
    int8_attention_from_prequantized,
    prequantize_int8_attention,
)
from lanewise.ops.attention.sparsity import select_blocks
from lanewise.ops.attention.varlen.api import varlen_attention
from lanewise.ops.decode.attention import decode_attention
from lanewise.ops.decode.attention_inputs import rope_and_cache
from lanewise.ops.decode.projection import rms_norm_linear
from lanewise.ops.decode.sampling import sample, sample_and_append
from lanewise.ops.gemm.api import matmul
from lanewise.ops.layers.api import linear
from lanewise.ops.layers.int4 import Int4Weight
from lanewise.ops.layers.modulation import modulated_norm
from lanewise.ops.layers.quantized import QuantizedArray, quantize_activations, quantize_weight
from lanewise.ops.rowwise.layer_norm import layer_norm
from lanewise.ops.rowwise.rms_norm import add_rms_norm, rms_norm, rms_norm_backward
from lanewise.ops.rowwise.rope import rms_norm_rope

__all__ = [
    "Int4Weight",
    "PrequantizedInt8Attention",
    "QuantizedArray",
    "add_rms_norm",
    "decode_attention",
    "int8_attention",
    "int8_attention_from_prequantized",
    "layer_norm",
    "linear",
    "matmul",
    "modulated_norm",
    "prequantize_int8_attention",
    "quantize_activations",
    "quantize_weight",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_linear",
    "rms_norm_rope",
    "rope_and_cache",
    "sample",
    "sample_and_append",
    "scaled_dot_product_attention",
    "select_blocks",
    "varlen_attention",
]

for _name in __all__:
    if _name.islower():
        globals()[_name].__module__ = __name__  # where pickle finds it, in every release
