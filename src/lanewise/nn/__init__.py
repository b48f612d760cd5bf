"""PyTorch modules that run on Lanewise's operators. Importing this imports PyTorch."""

from lanewise.nn.calibrated import calibrated_linear
from lanewise.nn.linear import QuantizedLinear
from lanewise.nn.norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "QuantizedLinear", "RMSNorm", "calibrated_linear"]
