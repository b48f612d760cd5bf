"""Ways to run a helper in many lanes at once, to look at a refusal, and to get a kernel's IR."""

import linecache
import traceback

import numpy as np
import pytest

import lanewise as lw
from lanewise.frontend.tracer.entry import TensorType, trace_kernel
from lanewise.frontend.tracer.interpreter import DeviceFunction
from lanewise.ir.nodes import Function
from lanewise.ir.source import Location
from lanewise.ir.targets import DEFAULT_TARGET

INPUTS = range(-8, 24)


@lw.kernel
def _apply(values, function: lw.Const):
    t = lw.thread_idx.x
    values[t] = function(values[t])


def in_lanes(machine, function, inputs=INPUTS):
    """What `function` returns for each input, each in a lane of its own."""
    values = np.array(inputs, np.int32)
    machine.run(_apply[1, len(values)], values, lw.device(function))
    return values.tolist()


def simulated(function, inputs=INPUTS):
    values = np.array(inputs, np.int32)
    _apply[1, len(values)](values, lw.device(function))
    return values.tolist()


def refusal(function):
    """The error for `function`. It must show the line marked `# refused` and a fix, but no frame of the compiler."""
    with pytest.raises(lw.CompileError) as caught:
        simulated(function)
    error = caught.value
    line = linecache.getline(error.file, error.line).strip()
    assert line.endswith("# refused"), error
    assert f"{error.file}:{error.line}\n    {line}" in str(error)
    assert f"fix: {error.fix}" in str(error)
    shown = "".join(traceback.format_exception(error))
    assert "lanewise/frontend/" not in shown and "lanewise/ir/" not in shown
    return error


def traced(body, fuse=True):
    """The optimised IR of a kernel whose parameters are all rows of f32."""
    code = body.__code__
    place = Location(code.co_filename, code.co_firstlineno)
    function = Function(body.__name__, place, DEFAULT_TARGET, (32, 1, 1), (1, 1, 1))
    arguments = dict.fromkeys(code.co_varnames[: code.co_argcount], TensorType(lw.f32, 4, 1, (0,)))
    trace_kernel(DeviceFunction.of(body), function, arguments, False, fuse)
    return function


class Cases(list):
    """Gathers the functions that it decorates, to parametrize a test."""

    def __call__(self, function):
        self.append(pytest.param(function, id=function.__name__))

    def saying(self, words):
        return lambda function: self.append(pytest.param(function, words, id=function.__name__))
