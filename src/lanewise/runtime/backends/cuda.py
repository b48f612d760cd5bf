"""The CUDA driver, loaded on first use: devices, modules, streams and copies."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, SupportsInt

from lanewise.codegen import nvrtc
from lanewise.codegen.nvrtc_library import INSTALL, UnavailableError, driver_major
from lanewise.ir.nodes import Array as Bytes
from lanewise.ir.nodes import Dim3
from lanewise.ir.targets import TARGETS, Target
from lanewise.runtime.backends import hip
from lanewise.runtime.backends.devices import Device as Device
from lanewise.runtime.backends.devices import DriverError as DriverError
from lanewise.runtime.compilation import cache

if TYPE_CHECKING:
    from cuda.bindings.driver import CUresult


PARAMETERS_AT = 64  # in a thread's launch buffer, after the CUlaunchConfig and the parameters' size
MAX_PARAMETER_BYTES = 4096
_SINCE_VERSION = 12000
_FLAG_ATTRIBUTE = "=i4xi60x"  # a CUlaunchAttribute: its id, and an int at the start of a union of 64 bytes


@functools.cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise UnavailableError("running on a GPU needs the cuda-bindings package: pip install cuda-bindings") from error
    if driver_major() == 12 and not importlib.metadata.version("cuda-bindings").startswith("12."):
        raise UnavailableError(f"the driver is for CUDA 12, and cuda-bindings for a later one: {INSTALL[12]}")
    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # its type depends on the version of the bindings
        raise UnavailableError(
            "no NVIDIA driver was found (libcuda did not load); install one to run on a GPU"
        ) from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise UnavailableError("the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES")
    if int(status):
        raise UnavailableError(f"the NVIDIA driver did not start: {status.name}{_advice(status)}")
    return driver


def _advice(status: CUresult) -> str:
    forked = '; a process forked after its parent used CUDA cannot use it, so start processes by "spawn"'
    return forked if status.name == "CUDA_ERROR_NOT_INITIALIZED" else ""


def check(status: Any, doing: str) -> None:
    if int(status):
        status = api().CUresult(status)
        text = api().cuGetErrorString(status)[1] or b"the driver does not say why"
        raise DriverError(f"{doing} failed with {status.name}: {text.decode()}{_advice(status)}")


def call(name: str, *args: Any) -> Any:
    status, *results = getattr(api(), name)(*args)
    check(status, name)
    return results[0] if results else None


@functools.cache
def _native(driver: ModuleType, name: str, parameters: tuple[type, ...]) -> Callable[..., int]:
    status, address, _ = driver.cuGetProcAddress(name.encode(), _SINCE_VERSION, 0)
    check(status, f"finding {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(int(address))


def native(name: str, *parameters: type) -> Callable[..., int]:
    """The driver's own function, which takes raw addresses and gives its status.

    It is quickest without the types of its `parameters`. It then takes only what `pointer` gives, and None.
    """
    return _native(api(), name, parameters)


def pointer(address: SupportsInt) -> object:
    return ctypes.c_void_p.from_param(int(address))


def device_count() -> int:
    return hip.device_count() if hip.in_use() else int(call("cuDeviceGetCount"))


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def require_new_enough() -> None:
    """A driver loads the machine code of its own major version of CUDA, and of earlier ones."""
    major, minor = version()
    needed = nvrtc.version()[0]
    if major < needed:
        raise UnavailableError(
            f"the driver is for CUDA {major}.{minor}, but NVRTC needs one for {needed}; see LANEWISE_CUDA"
        )


def device_of(address: int) -> int:
    return int(call("cuPointerGetAttribute", api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))


class CudaDevice(Device):
    """One GPU, used through its primary context, as PyTorch, CuPy and JAX use it."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 256, self._handle).split(b"\0")[0].decode()
        self._functions: dict[bytes, Any] = {}
        self._lock = threading.Lock()
        self._current_context = native("cuCtxGetCurrent")

    def _attribute(self, name: str) -> int:
        return int(
            call("cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._handle)
        )

    @functools.cached_property
    def target(self) -> Target:
        """With this card's own limits. A chip that our table lacks gets the kernels of the nearest older one."""
        generation = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        older = [target for target in TARGETS.values() if not target.is_amd and target.generation <= generation]
        if not older:
            raise UnavailableError(f"{self.name} is sm_{generation}; Lanewise needs sm_75 or later")
        target = replace(
            older[-1],
            name=older[-1].name if older[-1].generation == generation else f"sm_{generation}",
            generation=generation,
            sm_count=self._attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            threads_per_sm=self._attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks_per_sm=self._attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        )
        return replace(target, max_cluster=self._largest_cluster(target)) if target.max_cluster > 1 else target

    def _largest_cluster(self, target: Target) -> int:
        """Of blocks that each fill an SM. It is less on a MIG slice, and the driver tells it only of a kernel."""
        binary = cache.build('extern "C" __global__ void probe() {}', target).binary
        config = api().CUlaunchConfig()
        config.gridDimX = target.max_cluster
        config.blockDimX = 32
        config.sharedMemBytes = target.shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        with self.current(), self.beside_captures():
            probe = self._function_in(binary, "probe")
            self._allow(probe, "MAX_DYNAMIC_SHARED_SIZE_BYTES", target.shared_bytes)
            self._allow(probe, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
            most = int(call("cuOccupancyMaxPotentialClusterSize", probe, config))
        return min(1 << max(most, 1).bit_length() - 1, target.max_cluster)

    @functools.cached_property
    def context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self._handle)

    def is_current(self) -> bool:
        *_, context, to_context = launch_buffers().parts
        return not self._current_context(to_context) and context.value == int(self.context)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            api().cuCtxPopCurrent()

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)

    def load(self, binary: bytes, symbol: str, shared_bytes: int, cluster_size: int) -> Any:
        """Modules are never unloaded, since a CUDA graph may still launch them."""
        with self._lock, self.current():
            if binary not in self._functions:
                function = self._function_in(binary, symbol)
                if cluster_size > 1:  # blocks of a cluster may then share an SM, which leaves fewer places idle
                    balanced = api().CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING
                    self._allow(function, "CLUSTER_SCHEDULING_POLICY_PREFERENCE", int(balanced))
                if cluster_size > 8:
                    self._allow(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
                self._functions[binary] = function
            function = self._functions[binary]
            # Not only on loading: the binary does not depend on the last buffer's size.
            fixed = call("cuFuncGetAttribute", api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            if fixed + shared_bytes > 48 * 1024:  # both limits count what the binary declares too
                self._allow(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", self.target.shared_bytes - fixed)
            return function

    def resident_blocks(self, function: object, block: Dim3, cluster: Dim3, shared_bytes: int) -> int:
        """Of a function that `load` has given."""
        with self.current():
            if math.prod(cluster) == 1:
                each = call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, math.prod(block), shared_bytes)
                return int(each) * self.target.sm_count
            config = api().CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = cluster
            config.blockDimX, config.blockDimY, config.blockDimZ = block
            config.sharedMemBytes = shared_bytes
            return int(call("cuOccupancyMaxActiveClusters", function, config)) * math.prod(cluster)

    @staticmethod
    def _function_in(binary: bytes, symbol: str) -> Any:
        try:
            return call("cuModuleGetFunction", call("cuModuleLoadData", binary), symbol.encode())
        except DriverError:
            require_new_enough()
            raise

    @staticmethod
    def _allow(function: object, name: str, value: int) -> None:
        call("cuFuncSetAttribute", function, getattr(api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), value)

    def mapped_host_memory(self, nbytes: int) -> int:
        """The address of new memory that both sides can use. It is never freed, since a CUDA graph may still use it."""
        with self.current(), self.beside_captures():
            return int(call("cuMemHostAlloc", nbytes, api().CU_MEMHOSTALLOC_DEVICEMAP))

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return bool(int(call("cuStreamIsCapturing", stream)))

    def graph_of(self, launch_on: Callable[[int], None]) -> Any:
        """An executable graph of what `launch_on(stream)` launches. Nothing runs."""
        with self.current(), self.beside_captures(), ExitStack() as cleanup:
            stream = call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING)
            cleanup.callback(api().cuStreamDestroy, stream)
            call("cuStreamBeginCapture", stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                launch_on(int(stream))
            finally:
                status, graph = api().cuStreamEndCapture(stream)
            check(status, "capturing a graph")
            cleanup.callback(api().cuGraphDestroy, graph)
            return call("cuGraphInstantiate", graph, 0)

    def synchronize(self, stream: int) -> None:
        with self.current():
            call("cuStreamSynchronize", stream)

    def download(self, data: Bytes, address: int, stream: int) -> None:
        with self.current():
            call("cuMemcpyDtoHAsync", data.ctypes.data, address, data.nbytes, stream)
            call("cuStreamSynchronize", stream)

    def upload(self, address: int, data: Bytes, stream: int) -> None:
        with self.current():
            call("cuMemcpyHtoDAsync", address, data.ctypes.data, data.nbytes, stream)
            call("cuStreamSynchronize", stream)

    def allocate(self, nbytes: int) -> int:
        return int(call("cuMemAlloc", nbytes))

    def free(self, address: int) -> None:
        call("cuMemFree", address)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        call("cuMemsetD8Async", address, 0, nbytes, stream)

    def mark(self, stream: int, *, is_timed: bool = True) -> object:
        flags = api().CUevent_flags
        event = call("cuEventCreate", flags.CU_EVENT_DEFAULT if is_timed else flags.CU_EVENT_DISABLE_TIMING)
        call("cuEventRecord", event, stream)
        return event

    def wait_for(self, mark: object, stream: int) -> None:
        call("cuStreamWaitEvent", stream, mark, 0)

    def forget(self, mark: object) -> None:
        call("cuEventDestroy", mark)

    def milliseconds(self, start: object, end: object) -> float:
        return float(call("cuEventElapsedTime", start, end))


cuda_device = functools.cache(CudaDevice)


def device(index: int) -> Device:
    """The GPU that the process's arrays name by this index."""
    return hip.device(index) if hip.in_use() else cuda_device(index)


_attributes: dict[tuple[str, ...], ctypes.Array[ctypes.c_char]] = {}


def launch_flags(names: tuple[str, ...]) -> int:
    """The address of a CUlaunchAttribute for each name, set to 1. Threads that come here at once get the same."""
    if names not in _attributes:
        ids = (getattr(api().CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}") for name in names)
        packed = b"".join(struct.pack(_FLAG_ATTRIBUTE, number, 1) for number in ids)
        _attributes.setdefault(names, ctypes.create_string_buffer(packed))
    return ctypes.addressof(_attributes[names])


class LaunchBuffers(threading.local):
    """Where a launch is packed. Each thread has its own, because the launch call releases the GIL.

    `parts` has the buffer, a pointer to it, a table for the driver, and room for a context with a pointer to that.
    The table is of the parameters at `offsets`, or without those, of the whole buffer.
    """

    def __init__(self, offsets: Sequence[int] = ()) -> None:
        data = ctypes.create_string_buffer(PARAMETERS_AT + MAX_PARAMETER_BYTES)
        start = ctypes.addressof(data)
        # CU_LAUNCH_PARAM_BUFFER_POINTER, then CU_LAUNCH_PARAM_BUFFER_SIZE, then CU_LAUNCH_PARAM_END
        whole = [1, start + PARAMETERS_AT, 2, start + PARAMETERS_AT - 8, 0]
        entries = [start + PARAMETERS_AT + offset for offset in offsets] or whole
        self._table = (ctypes.c_uint64 * len(entries))(*entries)
        context = ctypes.c_void_p()
        table = ctypes.byref(self._table)
        self.parts = memoryview(data).cast("B"), pointer(start), table, context, ctypes.byref(context)
        self._parameters = start + PARAMETERS_AT
        self._others: dict[tuple[int, ...], ctypes.Array[ctypes.c_uint64]] = {}

    def table_of(self, offsets: tuple[int, ...]) -> object:
        """A further table, of the parameters at these offsets."""
        if offsets not in self._others:
            self._others[offsets] = (ctypes.c_uint64 * len(offsets))(*(self._parameters + at for at in offsets))
        return self._others[offsets]


@functools.cache
def launch_buffers() -> LaunchBuffers:
    return LaunchBuffers()
