"""The operators as `torch.library` custom ops. Importing this registers them as `torch.ops.lanewise.*`."""

from lanewise.ops.pytorch import linear, matmul, torch_internals  # noqa: F401
from lanewise.ops.pytorch.op import OPS, Op, call, may_have_dtensors
from lanewise.ops.registry import OPERATORS

OPS.update({name: Op(operator) for name, operator in OPERATORS.items()})

__all__ = ["OPS", "call", "may_have_dtensors"]
