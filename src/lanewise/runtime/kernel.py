"""`@lw.kernel`: specializing a function for its arguments, and launching it."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import os
import struct
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import overload

from lanewise.frontend.trace import tracing
from lanewise.frontend.tracer.guards import always
from lanewise.frontend.tracer.interpreter import DeviceFunction
from lanewise.frontend.tracer.state import Launchable
from lanewise.ir.nodes import Dim3, Function
from lanewise.ir.source import CompileError, Location, hide_library_frames
from lanewise.ir.targets import DEFAULT_TARGET, Target, find_target
from lanewise.runtime.arrays import streams
from lanewise.runtime.arrays.array import common_device, is_torch
from lanewise.runtime.arrays.torch_internals import version_incrementer
from lanewise.runtime.backends import cuda
from lanewise.runtime.compilation.compiled import Compiled, Specialization
from lanewise.runtime.launch import occupancy, watchdog
from lanewise.runtime.launch.arguments import Arguments, classify, declarations
from lanewise.runtime.launch.entry_points import Launchers, kernel_entry_point, remember
from lanewise.runtime.launch.launcher import launch_attributes
from lanewise.runtime.launch.recording import active_recording
from lanewise.runtime.launch.shapes import Shape, dim3, is_integers
from lanewise.runtime.launch.structs import Flattened, is_within
from lanewise.runtime.launch.submission import in_order, remember_launch, run_on
from lanewise.runtime.specializations import Purpose, Specializations
from lanewise.runtime.watchers.dry_run import DryRun, Pending
from lanewise.runtime.watchers.simulation import current_run, run_simulated, target_for
from lanewise.runtime.watchers.span_logs import with_log
from lanewise.runtime.watchers.timeline import SpecializationWithSpans, Timer, active_timer, require_timeable

_observers: list[Callable[[Pending], None]] = []


class Launch(Launchable):
    """A kernel with its grid and block, as `kernel[grid, block]` and `configure` give it. Call it to launch."""

    __call__: Callable[..., None]  # generated for each kernel

    def __init__(
        self,
        kernel: Kernel,
        grid: Shape,
        block: Shape,
        cluster: Shape,
        stream: object,
        pdl: bool,
        constant_args: Collection[str],
        cooperative: bool,
    ) -> None:
        limits = DEFAULT_TARGET
        self.kernel: Kernel = kernel
        """What it launches."""
        self.grid: tuple[int, int, int] = dim3("grid", grid, 0, limits.max_grid)
        """In blocks."""
        self.block: tuple[int, int, int] = dim3("block", block, 1, limits.max_block)
        """In threads."""
        self.cluster: tuple[int, int, int] = dim3("cluster", cluster, 1, (limits.max_cluster,) * 3)
        """In blocks."""
        self.pdl: bool = pdl
        """Whether the kernel may start before the previous one has ended."""
        self.cooperative: bool = cooperative
        """Whether all its blocks run at once."""
        if math.prod(self.block) > limits.max_threads:
            raise ValueError(f"a block of {math.prod(self.block)} threads is over the limit of {limits.max_threads}")
        if any(map(operator.mod, self.grid, self.cluster)):
            raise ValueError(f"the grid {self.grid} must be a whole number of clusters of {self.cluster}")
        if isinstance(constant_args, str) or not all(
            any(is_within(str(name), parameter) for parameter in kernel._parameters) for name in constant_args
        ):
            raise ValueError(f"constant_args must be a list of {kernel.__name__}'s parameters; found {constant_args!r}")
        self._constant_args = constant_args
        self._stream = None if stream is None else streams.handle(stream)
        self._stream_owner = stream
        self._shape = struct.pack("=6I", *self.grid, *self.block)
        checked_grid = self.grid if cooperative else all(self.grid)
        self._key = repr((self.block, self.cluster, self.pdl, checked_grid))  # a string hashes fastest

    @functools.cached_property
    def _attributes(self) -> bytes:
        return launch_attributes(self.pdl, self.cooperative)

    @functools.cached_property
    def _is_too_wide_for_hip(self) -> bool:
        return any(blocks * threads >= 2**32 for blocks, threads in zip(self.grid, self.block, strict=True))

    def compile(self, *args: object, target: str | Target | None = None, **kwargs: object) -> Compiled:
        """Build for these arguments without running. With a `target`, host arrays will do, and no GPU is needed.

        Inside `lw.timeline` it builds the code that times the kernel's spans.
        """
        arguments = arguments_of(self, args, kwargs)
        chosen = find_target(target) if target else target_for(common_device(arguments.arrays))
        try:
            specialization = self._select(arguments, chosen)
            if isinstance(specialization, SpecializationWithSpans) and (timer := active_timer.get()):
                require_timeable(specialization.function)
                specialization = specialization_of(self, with_log(arguments, timer.shape), chosen)
            return Compiled(specialization)
        except CompileError as error:
            hide_library_frames(error)
            raise

    def resident_blocks(self, *args: object, target: str | Target | None = None, **kwargs: object) -> int:
        """How many blocks of this shape the whole chip holds at once, with the code for these arguments.

        That is the largest grid of a cooperative launch, and a good one for a persistent kernel. This launch's own
        grid plays no part. With a `target`, host arrays will do.
        """
        arguments = arguments_of(self, args, kwargs)
        device = common_device(arguments.arrays)
        chosen = find_target(target) if target else target_for(device)
        specialization = self._select(arguments, chosen, Purpose.BUILD if target else _purpose(device))
        return occupancy.resident_blocks(specialization, None if target or current_run() else device)

    def prepare(self, *args: object, **kwargs: object) -> bool:
        """Trace the code for these arguments and start to build it in another thread, for a launch that may come.

        It tells whether there was anything to build. Where the launch would be simulated, there is not.
        """
        arguments = arguments_of(self, args, kwargs)
        device = common_device(arguments.arrays)
        if device is None or current_run():
            return False
        specialization = specialization_of(self, arguments, target_for(device), purpose=Purpose.LAUNCH)
        is_built = specialization.is_built
        specialization.start_building()
        return not is_built

    def _select(self, arguments: Arguments, target: Target, purpose: Purpose = Purpose.BUILD) -> Specialization:
        specialization = specialization_of(self, arguments, target, purpose=purpose)
        for observer in _observers:
            observer(Pending(self, specialization, arguments))
        return specialization

    def _first_call(self, key: Hashable, given: tuple[object, ...]) -> None:
        """Any call that no launcher repeats."""
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self._first_call)(key, given)  # or it would trace its way through our compiler
            return
        kernel = self.kernel
        if tracing():
            raise CompileError(f"a kernel cannot launch {kernel.__name__}", "make it a @lw.device helper and call it")
        call = Flattened(kernel._parameters, given)
        arguments = classify(call)
        for name in self._constant_args:
            if name not in arguments.kinds:
                raise ValueError(f"constant_args names {name}, which is not among {kernel.__name__}'s arguments")
        device = common_device(arguments.arrays)
        arrays = arguments.arrays
        specialization = self._select(arguments, target_for(device), _purpose(device))
        for name in specialization.written:
            if not arrays[name].writable:
                raise ValueError(f"{kernel.__name__} writes to {name}, which is read-only")
            if name in arguments.maps:
                arguments.maps[name].require_storable(kernel.__name__, name)
        occupancy.require_cooperative(specialization, self.cooperative)
        if not all(self.grid):
            return
        if isinstance(recording := active_recording.get(), DryRun):
            recording.launches.append(Pending(self, specialization, arguments))
            return
        simulated = device is None or current_run() is not None
        if self.cooperative:
            occupancy.require_resident(specialization, self.grid, None if simulated else device)
        timer = active_timer.get()
        if recording:
            recording.replayable &= not simulated and not timer
            for name in specialization.written:
                recording.note_write(arrays[name])
        launch = functools.partial(self._launch, key, call, specialization, arguments, device, simulated, timer)
        if recording and not simulated and not timer and recording.may_put_off(specialization, arguments):
            recording.queue.add(specialization, functools.partial(launch, always))  # its guard has just held
            return
        if recording:
            recording.queue.flush()
        launch(specialization.still_valid)

    def _launch(
        self,
        key: Hashable,
        call: Flattened,
        specialization: Specialization,
        arguments: Arguments,
        device: int | None,
        simulated: bool,
        timer: Timer | None,
        still_valid: Callable[[], bool],
    ) -> None:
        arrays = arguments.arrays
        if written := tuple(arrays[name]._source for name in specialization.written if is_torch(arrays[name]._source)):
            version_incrementer()(written)
        for name in () if simulated else specialization.written:
            arrays[name]._storage.span = None  # the simulator's record of it would be wrong from now on
        gpu = None if device is None else cuda.device(device)
        with in_order(self, gpu, arrays.values(), simulated) as stream:
            if timer and isinstance(specialization, SpecializationWithSpans):
                with timer.timing(specialization, arguments, self.grid, gpu, stream, simulated) as timed:
                    self._run_once(
                        specialization_of(self, timed, specialization.function.target), timed, gpu, stream, simulated
                    )
            elif gpu is None or simulated:
                self._run_once(specialization, arguments, gpu, stream, simulated)
            else:
                run_on(self, gpu, stream, specialization, arguments, still_valid)
                remember_launch(self, key, call, specialization, arguments, gpu)

    def _run_once(
        self,
        specialization: Specialization,
        arguments: Arguments,
        gpu: cuda.Device | None,
        stream: int,
        simulated: bool,
    ) -> None:
        if gpu is None or simulated:
            run_simulated(self, specialization, arguments, gpu, stream)
        else:
            run_on(self, gpu, stream, specialization, arguments, specialization.still_valid)


def _purpose(device: int | None) -> Purpose:
    """Of a launch here and now."""
    if isinstance(active_recording.get(), DryRun):
        return Purpose.BUILD
    if device is None or current_run():
        return Purpose.SIMULATE
    return Purpose.BUILD if _observers or active_timer.get() else Purpose.LAUNCH


# For the rest of the package, which exports, lists and tunes what users launch.


def arguments_of(launch: Launch, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
    bound = launch.kernel._signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return classify(Flattened(launch.kernel._parameters, tuple(bound.arguments.values())))


def specialization_of(
    launch: Launch,
    arguments: Arguments,
    target: Target,
    wait_limit: float | None = None,
    purpose: Purpose = Purpose.BUILD,
) -> Specialization:
    """The code that a launch runs on `target`. A `wait_limit` takes the place of the kernel's own."""
    if (blocks := math.prod(launch.cluster)) > target.max_cluster:
        raise ValueError(f"a cluster of {blocks} blocks is over the limit of {target.max_cluster} on {target.name}")
    if launch.pdl and not target.matches("sm_90+"):
        raise ValueError(f"pdl=True needs sm_90 or later; found {target.name}")
    if target.is_amd and arguments.maps:
        raise ValueError(f"{next(iter(arguments.maps))} is a tensor map, which {target.name} does not have")
    if target.is_amd and launch._is_too_wide_for_hip:
        raise ValueError(
            f"on {target.name}, grid × block is below 2^32 on each axis; found {launch.grid} × {launch.block}"
        )
    if target.is_amd and launch.cooperative:
        raise ValueError(f"cooperative=True is refused on {target.name}: its barrier needs ROCm's device library")
    return launch.kernel._specialize(arguments, target, launch.block, launch.cluster, wait_limit, purpose)


@contextmanager
def observing_specializations(observer: Callable[[Pending], None]) -> Iterator[None]:
    """Tell it of each `compile`, and of each launch that no launcher repeats, in any thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


class Kernel(Launchable):
    """A function that every thread of a grid runs: `kernel[grid, block](*arguments)`. `@lw.kernel` makes it."""

    __name__: str

    def __init__(
        self,
        function: Callable[..., object],
        max_registers: int | None,
        min_blocks: int | None,
        fuse: bool,
        wait_limit: float | None = None,
    ):
        for name, value, lowest, highest in (
            ("max_registers", max_registers, 16, DEFAULT_TARGET.max_registers),
            ("min_blocks", min_blocks, 1, DEFAULT_TARGET.blocks_per_sm),
        ):
            if value is not None and not (isinstance(value, int) and lowest <= value <= highest):
                raise ValueError(f"{name} must be an integer from {lowest} to {highest}; found {value!r}")
        self._body = DeviceFunction.of(function)
        self._function = function = self._body.function
        functools.update_wrapper(self, function)
        self._limits = (max_registers, min_blocks)
        self._wait_limit = None if wait_limit is None else watchdog.checked_limit("wait_limit", wait_limit)
        self._parameters = declarations(function)
        self._signature = inspect.signature(function, follow_wrapped=False)
        self._specializations = Specializations(self._body, fuse)
        self._launchers = Launchers()
        self._launches: dict[object, Launch] = {}
        self._configured: dict[object, Launch] = {}

    @functools.cached_property
    def _launch_type(self) -> type[Launch]:
        call = kernel_entry_point(self._function, self._parameters, self._launchers, Launch._first_call)
        return type("Launch", (Launch,), {"__call__": call})

    def configure(
        self,
        grid: Shape,
        block: Shape,
        *,
        cluster: Shape = 1,
        stream: object = None,
        pdl: bool = False,
        constant_args: Collection[str] = (),
        cooperative: bool = False,
    ) -> Launch:
        """A launch with more settings than `kernel[grid, block]` has. A shape is an integer, or up to three.

        `grid` counts blocks, also with clusters. `stream` is a PyTorch, CuPy or cuda.core stream, or its handle; by
        default the one that the arrays' library is using. `pdl` lets the kernel start before the previous one ends.
        `constant_args` then names the arrays that no earlier kernel is writing, which it may read before its wait:
        parameters, or paths into a struct such as "args.weight". `cooperative` has all blocks run at once, as
        `lw.grid.sync()` needs.
        """
        pdl = bool(pdl) and os.environ.get("LANEWISE_PDL") != "0"
        is_plain = type(grid) is type(block) is type(cluster) is int and stream is None and constant_args == ()
        settings = (grid, block, cluster, pdl, bool(cooperative)) if is_plain else None
        if (launch := self._configured.get(settings)) is None:
            launch = self._launch_type(self, grid, block, cluster, stream, pdl, constant_args, bool(cooperative))
            if is_plain:
                remember(self._configured, settings, launch)
        return launch

    def __getitem__(self, shape: tuple[Shape, Shape]) -> Launch:
        """`kernel[grid, block]` is `kernel.configure(grid, block)`, and is remembered."""
        try:
            return self._launches[shape]
        except (KeyError, TypeError):
            pass
        if not isinstance(shape, tuple) or len(shape) != 2:
            raise TypeError(f"launch with {self.__name__}[grid, block](...); found [{shape!r}]")
        launch = self.configure(*shape)
        if is_integers(shape):  # a tensor of one element may change and keep its hash
            remember(self._launches, shape, launch)
        return launch

    def __call__(self, *args: object, **kwargs: object) -> None:
        if tracing():
            raise CompileError(
                f"{self.__name__} is a kernel, and cannot be called from one", "make it a @lw.device helper"
            )
        raise TypeError(f"a kernel needs a grid and a block: {self.__name__}[grid, block](...)")

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def _specialize(
        self,
        arguments: Arguments,
        target: Target,
        block: Dim3,
        cluster: Dim3,
        wait_limit: float | None,
        purpose: Purpose,
    ) -> Specialization:
        own_limit = self._wait_limit if wait_limit is None else wait_limit
        limit = watchdog.default_limit() if own_limit is None else own_limit

        def new_function() -> Function:
            code = self._function.__code__
            location = Location(code.co_filename, code.co_firstlineno)
            return Function(self.__name__, location, target, block, cluster, *self._limits, limit)

        return self._specializations.find(
            (arguments.key, target, block, cluster, limit), arguments, new_function, purpose
        )


@overload
def kernel(function: Callable[..., object], /) -> Kernel: ...
@overload
def kernel(
    *,
    max_registers: int | None = None,
    min_blocks: int | None = None,
    fuse_multiply_add: bool = True,
    wait_limit: float | None = None,
) -> Callable[[Callable[..., object]], Kernel]: ...
def kernel(
    function: Callable[..., object] | None = None,
    /,
    *,
    max_registers: int | None = None,
    min_blocks: int | None = None,
    fuse_multiply_add: bool = True,
    wait_limit: float | None = None,
) -> Kernel | Callable[[Callable[..., object]], Kernel]:
    """Make a function a kernel. The assembler keeps within `max_registers` a thread, and fits `min_blocks` on an SM.

    With `fuse_multiply_add`, an f32 product whose one use is a sum is not rounded before it, here or in the simulator.

    On a GPU, a polling loop that waits for more than `wait_limit` seconds traps, and the launch raises an error with
    its line. The default is LANEWISE_WAIT_LIMIT, and 0 is no limit.
    """

    def decorate(function: Callable[..., object]) -> Kernel:
        return Kernel(function, max_registers, min_blocks, fuse_multiply_add, wait_limit)

    return decorate if function is None else decorate(function)
