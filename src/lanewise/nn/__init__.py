"""PyTorch modules that run on Lanewise's operators. Importing this imports PyTorch."""

from lanewise.nn.linear import QuantizedLinear
from lanewise.nn.norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "QuantizedLinear", "RMSNorm"]
