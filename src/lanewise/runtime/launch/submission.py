"""Puts a launch on a GPU's stream, and keeps a launcher for the next call like it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lanewise.runtime.arrays import streams
from lanewise.runtime.arrays.array import Array, all_plain_torch
from lanewise.runtime.backends import cuda
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.launch.arguments import Arguments
from lanewise.runtime.launch.entry_points import MISS, describes_its_arrays
from lanewise.runtime.launch.launcher import launcher_maker, make_launcher
from lanewise.runtime.launch.recording import active_recording
from lanewise.runtime.launch.shortcuts import array_launcher, is_of_descriptions, kernel_launcher
from lanewise.runtime.launch.structs import Flattened

if TYPE_CHECKING:
    from lanewise.runtime.kernel import Launch


@contextmanager
def in_order(launch: Launch, gpu: cuda.Device | None, arrays: Collection[Array], simulated: bool) -> Iterator[int]:
    """The stream to launch on, which takes its turn with the others that the arrays' libraries are using."""
    if gpu is None:
        yield launch._stream or 0
        return
    used = streams.in_use(arrays)
    stream = launch._stream if launch._stream is not None else used[0] if used else 0
    # A stream that the caller names is theirs to order, but for a simulation's copies.
    others = [other for other in used if other != stream] if launch._stream is None or simulated else []
    for other in others:
        gpu.order(other, stream)
    yield stream
    if not simulated:
        for other in others:
            gpu.order(stream, other)
        if streams.must_finish(arrays, launch._stream is not None):
            gpu.synchronize(stream)


def run_on(
    launch: Launch,
    gpu: cuda.Device,
    stream: int,
    specialization: Specialization,
    arguments: Arguments,
    still_valid: Callable[[], bool],
) -> None:
    specialization.build()
    launcher = make_launcher(specialization, gpu, arguments, lambda _: stream, still_valid)
    if launcher(launch, *arguments.values.values()) is MISS:
        raise RuntimeError(f"something that {launch.kernel.__name__} reads from Python changed during its launch")


def remember_launch(
    launch: Launch,
    key: Hashable,
    call: Flattened,
    specialization: Specialization,
    arguments: Arguments,
    gpu: cuda.Device,
) -> None:
    recording = active_recording.get()
    if not all_plain_torch(arguments.arrays):
        if recording:
            recording.replayable = False
        return
    launcher = make_launcher(specialization, gpu, arguments, streams.torch_stream())
    if recording and recording.replayable:
        recording.note_launch(launch, launcher, specialization, arguments, call)
    known = launch.kernel._launchers
    if describes_its_arrays(key):
        passed = list(arguments.values)
        known.add(key, kernel_launcher(known, launcher, launch._key, call, passed, specialization.written))
    elif recording and key is not None and not recording.replayable and is_of_descriptions(call, arguments):
        make = launcher_maker(specialization, gpu, len(arguments.values))
        known.add(key, array_launcher(make, call, arguments, specialization))
