"""A stand-in for the CUDA driver with two H100s, whose memory is the host's.

It decodes each launch from the raw bytes, by the C layouts, and runs it in the simulator.
"""

import ctypes
import re
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

from lanewise.codegen import nvrtc
from lanewise.runtime.arrays.map_rules import ENCODE_PARAMETERS
from lanewise.sim.memory import HostArray
from lanewise.sim.scheduler import Simulation

OK = real.CUresult.CUDA_SUCCESS
_REACH = 1 << 30  # on either side of a pointer; the kernel's own bounds checks keep it inside its array
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 132,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
}


def context_of(device):
    return 100 + device


class OnDevice:
    """A NumPy array that claims to be on a GPU."""

    def __init__(self, host, device=0, stream=None):
        self.host, self._device = host, device
        self.__cuda_array_interface__ = {**host.__array_interface__, "stream": stream}

    def __dlpack_device__(self):
        return 2, self._device


class _Contexts(threading.local):
    def __init__(self):
        self.stack = [0]


class _Handle(SimpleNamespace):
    """One of the driver's objects, which its C functions know by a number."""

    def __init__(self, table, **fields):
        super().__init__(**fields)
        table[id(self)] = self

    def __int__(self):
        return id(self)


def _pointing_at(address, geometry=()):
    window = (ctypes.c_uint8 * (2 * _REACH)).from_address(address - _REACH)
    return HostArray(np.frombuffer(window, np.uint8), _REACH, address, geometry)


def _packed(sizes, extra):
    """The bytes of each parameter, from one buffer in which they have their natural alignment."""
    kind, start, size_kind, size_at, end = (ctypes.c_uint64 * 5).from_address(extra) if extra else (1, 0, 2, 0, 0)
    assert (kind, size_kind, end) == (1, 2, 0)
    data = ctypes.string_at(start, ctypes.c_size_t.from_address(size_at).value) if extra else b""
    at, parts = 0, []
    for size in sizes:
        at += -at % size + size
        parts.append(data[at - size : at])
    assert at == len(data)
    return parts


def _parameters(specialization, pointers, extra):
    """The bytes of each of the parameters that the PTX declares."""
    declared = re.findall(
        r"\.param (?:\.align \d+ )?\.[a-z](\d+) \w+_kernel_param_\d+(?:\[(\d+)])?", specialization.build(warn=False).ptx
    )
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    if not pointers:
        return _packed(sizes, extra)
    assert not extra
    return list(map(ctypes.string_at, (ctypes.c_uint64 * len(sizes)).from_address(pointers), sizes))


def _attribute_names(config):
    """The bindings' `attrs` lists only what was set through it, so we follow the pointer."""
    assert config.numAttrs <= 1
    first = ctypes.c_uint64.from_address(config.getPtr() + 40).value
    return [real.CUlaunchAttribute(_ptr=first).id.name for _ in range(config.numAttrs)]


class FakeDriver:
    def __init__(self, specializations):
        self.attributes = dict(_ATTRIBUTES)
        self.specializations = specializations  # by binary
        self.contexts = _Contexts()
        self.torch_stream = 0
        self.device_count = 2
        self.version = 13000
        self.largest_cluster = 16
        self.fixed_shared_bytes = 0  # that a binary declares
        self.synchronized = []
        self.launch_status = OK
        self.launches, self.modules, self.log, self.maps, self.host_memory = [], [], [], [], []
        self.is_capturing = False
        self.allocations = {}
        self.clock = 0  # in microseconds, of which each block takes one
        self.overdue = None  # the report that a launch writes for its last bounded loop before it traps
        self._status = OK  # of the work in the streams
        self.graphs = []  # the executable ones that have not been destroyed
        self._handles = {}
        self._error = None  # which a C function could not raise
        self._functions = {
            b"cuTensorMapEncodeTiled": self._in_c(self._encode, *ENCODE_PARAMETERS),
            b"cuCtxGetCurrent": self._in_c(self._write_context, ctypes.POINTER(ctypes.c_size_t)),
            b"cuLaunchKernelEx": self._in_c(self._launch, *[ctypes.c_size_t] * 4),
            b"cuStreamIsCapturing": self._in_c(self._write_capturing, ctypes.c_size_t, ctypes.POINTER(ctypes.c_int)),
            b"cuGraphLaunch": self._in_c(self._launch_graph, *[ctypes.c_size_t] * 2),
        }

    def _in_c(self, method, *parameters):
        def guarded(*arguments):
            try:
                return int(method(*arguments))
            except BaseException as error:
                self._error = error
                return int(real.CUresult.CUDA_ERROR_UNKNOWN)

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(guarded)

    def _write_context(self, to):
        to[0] = self.contexts.stack[-1]
        return OK

    def _write_capturing(self, stream, to):
        to[0] = self.is_capturing
        return OK

    def _launch(self, config, module, parameters, extra):
        return self.cuLaunchKernelEx(real.CUlaunchConfig(_ptr=config), self._handles[module], parameters, extra)[0]

    def __getattr__(self, name):
        if not name.startswith("CU"):  # only the types are real
            raise AttributeError(name)
        return getattr(real, name)

    def cuGetErrorString(self, status):
        if error := self._error:
            self._error = None
            raise error
        return OK, b"as the test asked"

    def cuDeviceGetCount(self):
        return OK, self.device_count

    def cuDeviceGet(self, index):
        return OK, index

    def cuDeviceGetName(self, length, device):
        return OK, b"Fake H100\0"

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuPointerGetAttribute(self, attribute, address):
        return OK, 0

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, context_of(device)

    def cuCtxGetCurrent(self):
        return OK, self.contexts.stack[-1]

    def cuCtxPushCurrent(self, context):
        self.contexts.stack.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.stack.pop()

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuModuleLoadData(self, binary):
        if self.version // 1000 < nvrtc.version()[0]:
            return real.CUresult.CUDA_ERROR_INVALID_IMAGE, None
        if b"probe" in binary and binary not in self.specializations:
            return OK, SimpleNamespace(specialization=None, allowed={})
        module = _Handle(
            self._handles, specialization=self.specializations[binary], context=self.contexts.stack[-1], allowed={}
        )
        self.modules.append(module)
        return OK, module

    def cuModuleGetFunction(self, module, symbol):
        assert (
            module.specialization is None or f".entry {symbol.decode()}(" in module.specialization.build(warn=False).ptx
        )
        return OK, module

    def cuOccupancyMaxPotentialClusterSize(self, module, config):
        assert config.sharedMemBytes <= module.allowed["MAX_DYNAMIC_SHARED_SIZE_BYTES"]
        return OK, min(self.largest_cluster, 16 if module.allowed.get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED") else 8)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, module, threads, shared_bytes):
        assert module.context == self.contexts.stack[-1]
        return OK, min(2048 // threads, 32)

    def cuFuncGetAttribute(self, attribute, module):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES"
        return OK, self.fixed_shared_bytes

    def cuFuncSetAttribute(self, module, attribute, value):
        if (
            self.fixed_shared_bytes * bool(module.specialization) + value
            > self.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]
        ):
            return (real.CUresult.CUDA_ERROR_INVALID_VALUE,)
        module.allowed[attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value
        return (OK,)

    def cuLaunchKernelEx(self, config, module, parameters, extra):
        if self.launch_status is not OK:
            return (self.launch_status,)
        function = module.specialization.function
        if module.context != self.contexts.stack[-1]:
            assert self.device_count == 1 and not int(config.hStream)
            return (real.CUresult.CUDA_ERROR_INVALID_HANDLE,)
        assert (config.blockDimX, config.blockDimY, config.blockDimZ) == function.block
        assert function.bytes_in("shared") <= config.sharedMemBytes
        assert config.sharedMemBytes <= module.allowed.get(
            "MAX_DYNAMIC_SHARED_SIZE_BYTES", 49152 - self.fixed_shared_bytes
        )
        assert function.cluster_size <= 8 or module.allowed["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"]
        attributes = _attribute_names(config)
        assert not (extra and "CU_LAUNCH_ATTRIBUTE_COOPERATIVE" in attributes)  # as graphs demand
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        kernel = module, grid, _parameters(module.specialization, parameters, extra)
        stream = int(config.hStream)
        if stream in self._handles:  # it is being captured
            self._handles[stream].kernels.append(kernel)
            return (OK,)
        self.launches.append(SimpleNamespace(stream=stream, context=module.context, attributes=attributes))
        self.log.append(("launch", stream))
        return self._run(*kernel)

    def _run(self, module, grid, parts):
        function = module.specialization.function
        self.clock += int(np.prod(grid))
        if self.overdue:
            assert int.from_bytes(parts[-1], "little") == ctypes.addressof(self.host_memory[-1])
            self.host_memory[-1][-4:], self._status = self.overdue, real.CUresult.CUDA_ERROR_LAUNCH_FAILED
            return (OK,)
        simulation = Simulation(function, module.specialization.program, grid, 0, 1000)
        simulation.run(list(map(self._argument, function.parameters, parts)), lambda *_: None)
        assert simulation.findings == []
        return (OK,)

    def _argument(self, node, data):
        if node.dtype.name == "tensor_map":
            found = self.maps[int.from_bytes(data, "little")]
            itemsize = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)[found.dtype]
            return _pointing_at(found.address, (found.shape[::-1], (*found.strides[::-1], itemsize)))
        value = np.frombuffer(data, node.dtype.numpy).item()
        return _pointing_at(value) if node.dtype.kind == "pointer" else value

    def cuGetProcAddress(self, name, version, flags):
        return OK, ctypes.cast(self._functions[name], ctypes.c_void_p).value, 0

    def _encode(self, to, dtype, rank, address, shape, strides, box, steps, *modes):
        """The map holds its number in `maps`."""
        if to % 64 or not self.contexts.stack[-1]:
            return int(real.CUresult.CUDA_ERROR_INVALID_VALUE)
        ctypes.memmove(to, len(self.maps).to_bytes(128, "little"), 128)
        shape, strides = ((ctypes.c_uint64 * n).from_address(at)[:] for at, n in ((shape, rank), (strides, rank - 1)))
        box, steps = ((ctypes.c_uint32 * rank).from_address(at)[:] for at in (box, steps))
        fields = {"shape": shape, "strides": strides, "box": box, "steps": steps, "modes": modes}
        self.maps.append(SimpleNamespace(dtype=dtype, address=address, **fields))
        return int(OK)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, mode

    def cuMemHostAlloc(self, nbytes, flags):
        self.host_memory.append((ctypes.c_uint32 * (nbytes // 4))(*[7] * (nbytes // 4)))
        return OK, ctypes.addressof(self.host_memory[-1])

    def cuStreamIsCapturing(self, stream):
        return OK, int(self.is_capturing)

    def cuStreamCreate(self, flags):
        return OK, _Handle(self._handles)

    def cuStreamBeginCapture(self, stream, mode):
        stream.kernels = []
        return (OK,)

    def cuStreamEndCapture(self, stream):
        return OK, _Handle(self._handles, kernels=stream.kernels)

    def cuStreamDestroy(self, handle):
        del self._handles[int(handle)]
        return (OK,)

    cuGraphDestroy = cuStreamDestroy

    def cuGraphInstantiate(self, graph, flags):
        self.graphs.append(_Handle(self._handles, kernels=graph.kernels))
        return OK, self.graphs[-1]

    def cuGraphExecDestroy(self, graph):
        self.graphs = [other for other in self.graphs if other is not graph]
        return self.cuGraphDestroy(graph)

    def _launch_graph(self, graph, stream):
        assert not self.is_capturing
        self.log.append(("graph", stream))
        for kernel in self._handles[graph].kernels:
            assert kernel[0].context == self.contexts.stack[-1]
            self._run(*kernel)
        return OK

    def cuEventCreate(self, flags):
        return OK, SimpleNamespace()

    def cuEventRecord(self, event, stream):
        event.stream, event.time = stream, self.clock
        return (OK,)

    def cuEventElapsedTime(self, start, end):
        return OK, (end.time - start.time) / 1000

    def cuMemAlloc(self, nbytes):
        assert not self.is_capturing
        data = np.empty(nbytes, np.uint8)
        self.allocations[data.ctypes.data] = data
        return OK, data.ctypes.data

    def cuMemFree(self, address):
        del self.allocations[address]
        return (OK,)

    def cuMemsetD8Async(self, address, value, nbytes, stream):
        assert nbytes <= self.allocations[address].size
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.log.append((stream, "awaits", event.stream))
        return (OK,)

    def cuEventDestroy(self, event):
        return (OK,)

    def cuStreamSynchronize(self, stream):
        assert not self.is_capturing
        self.synchronized.append(stream)
        return (self._status,)

    def cuMemcpyDtoHAsync(self, to, source, nbytes, stream):
        ctypes.memmove(to, source, nbytes)
        return (OK,)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync
