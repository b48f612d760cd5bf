"""The operators as `torch.library` custom ops. Importing this registers them as `torch.ops.lanewise.*`.

The functions here are not for users. Each has the signature of the operator of its name, which calls it when PyTorch
has to see a call.
"""

from lanewise.ops.pytorch.attention import attend, int8_attention, prequantize_int8_attention  # noqa: F401
from lanewise.ops.pytorch.norms import add_rms_norm, rms_norm, rms_norm_backward  # noqa: F401
from lanewise.ops.pytorch.products import matmul, rms_norm_linear  # noqa: F401
