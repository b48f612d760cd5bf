"""Packs a launch and hands it to the driver.

One `struct.pack_into` writes the CUlaunchConfig, the size of the parameters and the parameters themselves.
"""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Callable
from typing import Any

from lanewise.codegen.signature import is_map, symbol
from lanewise.codegen.waits import bounded_loops
from lanewise.ir.nodes import Function
from lanewise.ir.targets import CDNA, TENSOR_MEMORY, Target
from lanewise.ir.types import i32, i64
from lanewise.runtime.arrays.map_rules import MAP_BYTES
from lanewise.runtime.backends import cuda, hip
from lanewise.runtime.backends.cuda import CudaDevice, Device
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.launch.arguments import FORMATS, Arguments
from lanewise.runtime.launch.entry_points import MISS, Launcher, define, listed
from lanewise.runtime.launch.watchdog import Reports

_CONFIG = "=24sI4xQ16sQ"  # grid and block, shared bytes, stream, attributes; then the size of the parameters
_UNTRIED = f"{TENSOR_MEMORY} {CDNA}"
_warned_of: set[str] = set()


def _fields(function: Function, passed: int, has_reports: bool) -> list[tuple[int, str]]:
    """The alignment and format of each pointer, map and scalar, of all the sizes as one, and of the reports."""
    values = function.parameters[:passed]
    sizes = function.parameters[passed:]
    fields = [(8, f"{MAP_BYTES}s") if is_map(n) else (n.dtype.itemsize, FORMATS.get(n.dtype, "Q")) for n in values]
    fields.append((sizes[0].dtype.itemsize if sizes else 1, f"{sum(node.dtype.itemsize for node in sizes)}s"))
    return fields + [(8, "Q")] * has_reports


def _parameter_layout(function: Function, passed: int, has_reports: bool) -> tuple[str, list[int]]:
    """The format that packs the parameters, and where each one then lies."""
    text = ""
    offsets = []
    for align, field in _fields(function, passed, has_reports):
        text += "x" * (-struct.calcsize(f"={text}") % align)
        offsets.append(struct.calcsize(f"={text}"))
        text += field
    sizes = [offsets[passed] + i * node.dtype.itemsize for i, node in enumerate(function.parameters[passed:])]
    return text, [*offsets[:passed], *sizes, *offsets[passed + 1 :]]


def _parameter_bytes(function: Function, layout: str) -> int:
    if (nbytes := struct.calcsize(f"={layout}")) > cuda.MAX_PARAMETER_BYTES:
        raise ValueError(f"{function.name}'s arguments take {nbytes} bytes; the limit is {cuda.MAX_PARAMETER_BYTES}")
    return nbytes


def require_parameters_fit(function: Function, passed: int) -> None:
    """`passed` counts its pointers, maps and scalars."""
    _parameter_bytes(function, _parameter_layout(function, passed, has_reports=False)[0])


@functools.lru_cache(maxsize=1024)
def _hip_launcher_maker(
    specialization: Specialization, device: hip.HipDevice, parameters: tuple[str, ...], passed: tuple[str, ...]
) -> Any:
    """The code object has the size of its shared memory, so the launch adds none."""
    function = specialization.function
    library = hip.api()
    layout, offsets = _parameter_layout(function, len(passed), has_reports=False)
    buffers = hip.LaunchBuffers(_parameter_bytes(function, layout), offsets)
    handle = device.load(specialization.build(warn=False).binary, symbol(function))

    def launch_elsewhere(*arguments: Any) -> Any:
        with device.current():
            return library.hipModuleLaunchKernel(*arguments)

    handed = f"{handle}, *launch.grid, *launch.block, 0, stream, table, None"
    lines = [
        "def make(sizes, current_stream):",
        f" def launcher(launch, {listed(f'v{i}' for i in range(len(parameters)))}):",
        "  if launch._is_too_wide_for_hip or not still_valid(): return MISS",
        "  data, table, device = buffers.parts",
        "  stream = launch._stream",
        f"  if stream is None: stream = current_stream({device.index})",
        f"  try: pack(data, 0, {listed(f'v{parameters.index(name)}' for name in passed)}sizes)",
        "  except unfit: return MISS",
        f"  if not current_device(device) and device.value == {device.index}: status = launch_here({handed})",
        f"  else: status = launch_elsewhere({handed})",
        "  if status: check(status, doing)",
        " return launcher",
    ]
    names = {
        "still_valid": specialization.still_valid,
        "MISS": MISS,
        "buffers": buffers,
        "pack": struct.Struct(f"={layout}").pack_into,
        "unfit": (struct.error, OverflowError),
        "current_device": library.hipGetDevice,
        "launch_here": library.hipModuleLaunchKernel,
        "launch_elsewhere": launch_elsewhere,
        "check": hip.check,
        "doing": f"launching {function.name}",
    }
    return define(lines, names)


@functools.lru_cache(maxsize=1024)
def _launcher_maker(
    specialization: Specialization, device: CudaDevice, parameters: tuple[str, ...], passed: tuple[str, ...]
) -> Any:
    function = specialization.function
    api = cuda.api()
    has_reports = bool(bounded_loops(function))
    maps = [node.name for node in function.parameters if is_map(node)]
    layout, offsets = _parameter_layout(function, len(passed), has_reports)
    nbytes = _parameter_bytes(function, layout)
    shared_bytes = function.bytes_in("shared")
    handle = device.load(specialization.build(warn=False).binary, symbol(function), shared_bytes, function.cluster_size)
    reports = Reports(function, device) if has_reports else None

    def launch_elsewhere(*arguments: Any) -> Any:
        with device.current():
            return api.cuLaunchKernelEx(*arguments)

    values = listed(
        (f"encode_{name}(v{{}})" if name in maps else "v{}").format(parameters.index(name)) for name in passed
    )
    values += f"sizes, {reports.address}" if reports else "sizes"
    # The assembler aligns a map in its own way, so the driver is told where each parameter is and places them itself.
    handed = f"config, handle, {'table, 0' if maps else '0, table' if nbytes else '0, 0'}"
    lines = [
        f"def make(sizes, current_stream, {listed(f'encode_{name}' for name in maps)}):",
        f" def launcher(launch, {listed(f'v{i}' for i in range(len(parameters)))}):",
        "  if not still_valid(): return MISS",
        "  data, config, table = buffers.parts",
        "  stream = launch._stream",
        f"  if stream is None: stream = current_stream({device.index})",
        f"  try: pack(data, 0, launch._shape, {shared_bytes}, stream, launch._attributes, {nbytes}, {values})",
        "  except unfit: return MISS",
        f"  if int(current_context()[1]) == {int(device.context)}: status, = launch_here({handed})",
        f"  else: status, = launch_elsewhere({handed})",
        "  if status is not success: check(status, doing)",
        *["  reports.await_launch(stream)"] * has_reports,
        " return launcher",
    ]
    names = {
        "still_valid": specialization.still_valid,
        "MISS": MISS,
        "buffers": cuda.LaunchBuffers(offsets) if maps else cuda.launch_buffers(),
        "reports": reports,
        "pack": struct.Struct(_CONFIG + layout).pack_into,
        "unfit": (struct.error, OverflowError),
        "current_context": api.cuCtxGetCurrent,
        "launch_here": api.cuLaunchKernelEx,
        "launch_elsewhere": launch_elsewhere,
        "handle": handle,
        "success": api.CUresult.CUDA_SUCCESS,
        "check": cuda.check,
        "doing": f"launching {function.name}",
    }
    return define(lines, names)


def _warn_if_untried(target: Target) -> None:
    if target.matches(_UNTRIED) and target.name not in _warned_of:
        _warned_of.add(target.name)
        warnings.warn(
            f"Lanewise is untried on {target.name}: its code for that chip has been compiled and simulated, but its "
            "authors have never run it on one. Check your results against a reference.",
            RuntimeWarning,
            stacklevel=1,
        )


def make_launcher(
    specialization: Specialization,
    gpu: Device,
    parameters: tuple[str, ...],
    arguments: Arguments,
    stream: Callable[[int], int],
) -> Launcher:
    """`launcher(launch, *values)` launches on arrays like these, given each of `parameters`' address or number."""
    sizes = struct.pack(f"={len(arguments.sizes)}{FORMATS[i64 if arguments.wide else i32]}", *arguments.sizes)
    encoders = (layout.encoded for layout in arguments.maps.values())
    _warn_if_untried(gpu.target)
    maker: Any = _hip_launcher_maker if gpu.target.is_amd else _launcher_maker
    launcher: Launcher = maker(specialization, gpu, parameters, tuple(arguments.values))(sizes, stream, *encoders)
    return launcher


def launch_attributes(pdl: bool) -> bytes:
    return struct.pack("=QI4x", cuda.dependent_launch_attribute().getPtr(), 1) if pdl else bytes(16)
