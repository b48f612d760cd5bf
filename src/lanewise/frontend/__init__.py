"""Python to IR: run-time values, tensors, and the interpreter that traces a kernel's statements."""

from types import SimpleNamespace

from lanewise.frontend.intrinsics.instructions import issue
from lanewise.frontend.scalars.arithmetic import bitwise, calculate, compare, floored, shift
from lanewise.frontend.scalars.conversions import convert
from lanewise.frontend.scalars.maths import power
from lanewise.ir import dispatch

dispatch.frontend = SimpleNamespace(
    convert=convert,
    issue=issue,
    calculate=calculate,
    floored=floored,
    power=power,
    bitwise=bitwise,
    shift=shift,
    compare=compare,
)
