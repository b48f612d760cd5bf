"""What is behind fake_hip.c: two MI300X, whose memory is the host's.

It reads each launch's parameters by the sizes in the code object's own metadata, and runs it in the simulator.
"""

import ctypes
import re
import threading
from ctypes import c_float, c_int, c_uint64
from types import SimpleNamespace

import numpy as np
from runtime.backends.fake_driver import _pointing_at

from lanewise.sim.scheduler import Simulation

HANDLER = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, ctypes.POINTER(c_uint64), c_int)
_FIRST_HANDLE = 0x7F00_0000_0000  # a handle that was cut to 32 bits would not be found


def put(address, kind, value):
    kind.from_address(address).value = value


class _Thread(threading.local):
    device = 0
    capture_mode = 0


class FakeHip:
    def __init__(self, specializations):
        self.architecture, self.count = b"gfx942:sramecc+:xnack-", 2
        self.specializations = specializations  # by binary
        self.thread, self.torch_stream, self.launch_status, self.last_error = _Thread(), 0, 0, 0
        self.handles, self.allocations, self.log, self.launches, self.faults = {}, {}, [], [], []
        self.clock = 0  # in microseconds, of which each block takes one
        self.handler = HANDLER(self._handle)

    def _handle(self, name, arguments, count):
        self.log.append(name.decode())
        try:
            status = getattr(self, name.decode())(*arguments[:count]) or 0
        except Exception as error:  # ctypes would only print it
            self.faults.append(error)
            status = 999
        self.last_error = status or self.last_error
        return status

    def _new(self, address, **fields):
        handle = max(self.handles, default=_FIRST_HANDLE) + 8
        self.handles[handle] = SimpleNamespace(device=self.thread.device, **fields)
        put(address, c_uint64, handle)

    def hipGetLastError(self):
        self.last_error = 0

    def hipRuntimeGetVersion(self, version):
        put(version, c_int, 70125424)

    def hipGetDeviceCount(self, count):
        put(count, c_int, self.count)
        return 0 if self.count else 100

    def hipGetDevice(self, device):
        put(device, c_int, self.thread.device)

    def hipSetDevice(self, device):
        self.thread.device = device

    def hipGetDevicePropertiesR0600(self, properties, device):
        ctypes.memset(properties, 0x55, 1472)
        for offset, text in ((0, b"Fake MI300X"), (1160, self.architecture)):
            ctypes.memmove(properties + offset, text + b"\0", len(text) + 1)
        put(properties + 388, c_int, 228)

    def hipModuleLoadData(self, module, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF" and ctypes.string_at(image + 48, 1) == b"\x4c"  # for gfx942
        headers_at, count = c_uint64.from_address(image + 40).value, ctypes.c_uint16.from_address(image + 60).value
        self._new(module, binary=ctypes.string_at(image, headers_at + 64 * count))

    def hipModuleGetFunction(self, function, module, name):
        binary = self.handles[module].binary
        assert b"\0" + ctypes.string_at(name) + b".kd\0" in binary
        self._new(function, specialization=self.specializations[binary])

    def hipModuleLaunchKernel(self, handle, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        if self.launch_status:
            return self.launch_status
        specialization = self.handles[handle].specialization
        function, metadata = specialization.function, specialization.build(warn=False).log
        assert self.handles[handle].device == self.thread.device
        assert (bx, by, bz, shared, extra) == (*function.block, 0, 0)
        assert f".group_segment_fixed_size: {function.bytes_in('shared')}\n" in metadata or not function.buffers
        sizes = list(map(int, re.findall(r"\.size: +(\d+)\n +\.value_kind: +by_value", metadata)))
        places = (c_uint64 * len(sizes)).from_address(parameters) if sizes else ()
        values = []
        for node, place, size in zip(function.parameters, places, sizes, strict=True):
            value = np.frombuffer(ctypes.string_at(place, size), node.dtype.numpy).item()
            values.append(_pointing_at(value) if node.dtype.kind == "pointer" else value)
        self.launches.append((self.thread.device, stream))
        self.clock += gx * gy * gz
        simulation = Simulation(function, specialization.program, (gx, gy, gz), 0, 1000)
        simulation.run(values, lambda *_: None)
        assert simulation.findings == []

    def hipStreamIsCapturing(self, stream, status):
        put(status, c_int, 0)

    def hipStreamSynchronize(self, stream):
        pass

    def hipStreamWaitEvent(self, stream, event, flags):
        self.log.append((stream, "awaits", self.handles[event].stream))

    def hipThreadExchangeStreamCaptureMode(self, mode):
        previous, self.thread.capture_mode = self.thread.capture_mode, c_int.from_address(mode).value
        put(mode, c_int, previous)

    def hipEventCreateWithFlags(self, event, flags):
        self._new(event, is_timed=not flags & 2)

    def hipEventRecord(self, event, stream):
        vars(self.handles[event]).update(stream=stream, time=self.clock)

    def hipEventElapsedTime(self, milliseconds, start, stop):
        assert self.handles[start].is_timed and self.handles[stop].is_timed
        put(milliseconds, c_float, (self.handles[stop].time - self.handles[start].time) / 1000)

    def hipEventDestroy(self, event):
        del self.handles[event]

    def hipMalloc(self, pointer, size):
        data = np.empty(size, np.uint8)
        self.allocations[data.ctypes.data] = data
        put(pointer, c_uint64, data.ctypes.data)

    def hipFree(self, pointer):
        del self.allocations[pointer]

    def hipMemsetD8Async(self, to, value, count, stream):
        assert count <= self.allocations[to].size

    def hipMemcpyDtoHAsync(self, to, source, size, stream):
        ctypes.memmove(to, source, size)

    hipMemcpyHtoDAsync = hipMemcpyDtoHAsync
