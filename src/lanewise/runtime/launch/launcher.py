"""Packs a launch and hands it to the driver.

One `struct.pack_into` writes the CUlaunchConfig, the size of the parameters and the parameters themselves.
"""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Callable
from typing import NamedTuple, cast

from lanewise.codegen.signature import is_map, symbol
from lanewise.codegen.waits import bounded_loops
from lanewise.frontend.tracer.guards import always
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


class _DriverCall(NamedTuple):
    """A backend's part of a launcher's text. Its `names` include `buffers` and the driver's `launch_here`."""

    parts: str  # what `buffers.parts` is unpacked into
    packed: str  # the arguments of `pack`
    is_current: str  # whether the thread is on the device
    launching: str  # an expression for the status, with `{}` for the function
    names: dict[str, object]
    refused: str = "False"  # whether the first call has an error for this launch
    may_retry: str = "False"  # whether a launch that failed may have done so only for want of its context
    afterwards: str = "pass"


def _hip_call(specialization: Specialization, device: hip.HipDevice, count: int) -> _DriverCall:
    """The code object has the size of its shared memory, so the launch adds none."""
    function = specialization.function
    library = hip.api()
    layout, offsets = _parameter_layout(function, count, has_reports=False)
    buffers = hip.LaunchBuffers(_parameter_bytes(function, layout), offsets)
    handle = device.load(specialization.build(warn=False).binary, symbol(function))
    return _DriverCall(
        parts="data, table, device",
        packed=f"{listed(f'v{i}' for i in range(count))}sizes",
        is_current=f"not current_device(device) and device.value == {device.index}",
        launching=f"{{}}({handle}, *launch.grid, *launch.block, 0, stream, table, None)",
        refused="launch._is_too_wide_for_hip",
        names={
            "buffers": buffers,
            "pack": struct.Struct(f"={layout}").pack_into,
            "current_device": library.hipGetDevice,
            "launch_here": library.hipModuleLaunchKernel,
            "check": hip.check,
        },
    )


def _cuda_call(specialization: Specialization, device: CudaDevice, count: int) -> _DriverCall:
    function = specialization.function
    has_reports = bool(bounded_loops(function))
    has_maps = any(map(is_map, function.parameters))
    layout, offsets = _parameter_layout(function, count, has_reports)
    nbytes = _parameter_bytes(function, layout)
    shared_bytes = function.bytes_in("shared")
    handle = device.load(specialization.build(warn=False).binary, symbol(function), shared_bytes, function.cluster_size)
    reports = Reports(function, device) if has_reports else None
    values = listed(f"encoded{i}[v{i}]" if is_map(function.parameters[i]) else f"v{i}" for i in range(count))
    values += f"sizes, {reports.address}" if reports else "sizes"
    # The assembler aligns a map in its own way, so the driver is told where each parameter is and places them itself.
    handed = "table, None" if has_maps else "None, table" if nbytes else "None, None"
    launching = f"{{0}}(config, handle, {handed})"
    if nbytes and not has_maps:  # a graph refuses a cooperative kernel whose parameters come as one buffer
        launching += f" if not launch.cooperative else {{0}}(config, handle, buffers.table_of({tuple(offsets)}), None)"
    is_current = f"not current_context(to_context) and context.value == {int(device.context)}"
    # With one GPU the context is nearly always current, and the driver refuses a launch if it is not. So we do not ask
    # first, unless the refusal could end a stream's capture, which the default stream never has.
    presumes = cuda.device_count() == 1
    return _DriverCall(
        parts="data, config, table, context, to_context",
        packed=f"launch._shape, {shared_bytes}, stream, launch._attributes, {nbytes}, {values}",
        is_current=f"not stream or {is_current}" if presumes else is_current,
        may_retry=f"not stream and not ({is_current})" if presumes else "False",
        launching=launching,
        afterwards="reports.await_launch(stream)" if reports else "pass",
        names={
            "buffers": cuda.LaunchBuffers(offsets) if has_maps else cuda.launch_buffers(),
            "reports": reports,
            "pack": struct.Struct(_CONFIG + layout).pack_into,
            "current_context": cuda.native("cuCtxGetCurrent"),
            "launch_here": cuda.native("cuLaunchKernelEx"),
            "handle": cuda.pointer(handle),
            "check": cuda.check,
        },
    )


@functools.lru_cache(maxsize=1024)
def launcher_maker(specialization: Specialization, device: Device, count: int) -> Callable[..., Launcher]:
    """`count` is the number of the kernel's pointers, maps and scalars. `make_launcher` shows how to call it."""
    function = specialization.function
    _warn_if_untried(device.target)
    if isinstance(device, hip.HipDevice):
        call = _hip_call(specialization, device, count)
    else:
        call = _cuda_call(specialization, cast(CudaDevice, device), count)

    def launch_elsewhere(*arguments: object) -> object:
        with device.current():
            return cast(Launcher, call.names["launch_here"])(*arguments)

    is_stale = "False" if specialization.still_valid is always else "not still_valid()"
    encoders = listed(f"encoded{i}" for i, node in enumerate(function.parameters) if is_map(node))
    lines = [
        f"def make(sizes, current_stream, still_valid, {encoders}):",
        f" def launcher(launch, {listed(f'v{i}' for i in range(count))}):",
        f"  if {call.refused} or {is_stale}: return MISS",
        f"  {call.parts} = buffers.parts",
        "  stream = launch._stream",
        f"  if stream is None: stream = current_stream({device.index})",
        f"  try: pack(data, 0, {call.packed})",
        "  except unfit: return MISS",
        f"  if {call.is_current}: status = {call.launching.format('launch_here')}",
        f"  else: status = {call.launching.format('launch_elsewhere')}",
        f"  if status: check(({call.launching.format('launch_elsewhere')}) if {call.may_retry} else status, doing)",
        f"  {call.afterwards}",
        " return launcher",
    ]
    names = {
        "MISS": MISS,
        "unfit": (struct.error, OverflowError),
        "launch_elsewhere": launch_elsewhere,
        "doing": f"launching {function.name}",
    }
    return define(lines, names | call.names)


def _warn_if_untried(target: Target) -> None:
    if target.matches(_UNTRIED) and target.name not in _warned_of:
        _warned_of.add(target.name)
        warnings.warn(
            f"Lanewise is untried on {target.name}: its code for that chip has been compiled and simulated, but its "
            "authors have never run it on one. Check your results against a reference.",
            RuntimeWarning,
            stacklevel=1,
        )


def sizes_format(arguments: Arguments) -> str:
    return f"={len(arguments.sizes)}{FORMATS[i64 if arguments.wide else i32]}"


def make_launcher(
    specialization: Specialization,
    gpu: Device,
    arguments: Arguments,
    stream: Callable[[int], int],
    still_valid: Callable[[], bool] | None = None,
) -> Launcher:
    """`launcher(launch, *values)` launches on arrays like these, given values like `arguments.values`.

    `still_valid` takes the place of the specialization's guard.
    """
    still_valid = still_valid or specialization.still_valid
    sizes = struct.pack(sizes_format(arguments), *arguments.sizes)
    encoders = (layout.encoded for layout in arguments.maps.values())
    return launcher_maker(specialization, gpu, len(arguments.values))(sizes, stream, still_valid, *encoders)


@functools.cache
def launch_attributes(pdl: bool, cooperative: bool) -> bytes:
    names = ("PROGRAMMATIC_STREAM_SERIALIZATION",) * pdl + ("COOPERATIVE",) * cooperative
    return struct.pack("=QI4x", cuda.launch_flags(names), len(names)) if names else bytes(16)
