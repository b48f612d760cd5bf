"""The two places where a test's kernels run. Tests hand both of them NumPy arrays, and find the results there."""

import functools
import os
import subprocess
import sys
from unittest import mock

import numpy as np

import lanewise as lw
from lanewise.runtime import new_arrays
from lanewise.runtime.arrays import array
from lanewise.runtime.compilation.compiled import Compiled
from lanewise.runtime.watchers.dry_run import DryRun


@functools.cache
def gpu_is_present():
    import torch

    return torch.cuda.is_available()


def aligned(array):
    """A copy whose buffer starts at a multiple of 256 bytes, as its twin on the GPU will."""
    raw = bytearray(array.nbytes + 256)
    start = -np.frombuffer(raw, np.uint8).ctypes.data % 256
    copy = np.frombuffer(raw, np.uint8, array.nbytes, start).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Simulator:
    is_gpu = False

    def run(self, launch, *args, **kwargs):
        """Launch a kernel. It is also compiled, so that a machine with no GPU still tests the generated C++."""
        launch.compile(*args, **kwargs)
        launch(*args, **kwargs)

    def call(self, operator, *args, **kwargs):
        return operator(*args, **kwargs)


def _owner(array):
    owner = base = array
    while (base := getattr(base, "base", None)) is not None:
        owner = base if isinstance(base, np.ndarray) else owner
    return owner


class _Mirror:
    """A NumPy view's twin on the GPU, through the CUDA array interface, which allows negative strides."""

    def __init__(self, view, address):
        self.dtype = view.dtype
        layout = {"shape": view.shape, "strides": view.strides, "typestr": view.dtype.str}
        self.__cuda_array_interface__ = {**layout, "data": (address, not view.flags.writeable), "version": 3}


def _remapped(tensor_map, array):
    kind, l2_promotion = tensor_map._layout.type, tensor_map._layout.fields.l2_promotion
    options = {"element_strides": kind.element_strides, "interleave": kind.interleave, "l2_promotion": l2_promotion}
    return lw.TensorMap(array, kind.box, swizzle=kind.swizzle, **options, fill="nan" if kind.nan_fill else "zero")


class Gpu:
    """Copies the whole buffer behind each array there and back, so offsets, strides and overlaps are kept."""

    is_gpu = True

    def run(self, launch, *args, **kwargs):
        self.call(launch, *args, **kwargs)

    def call(self, function, *args, **kwargs):
        import torch

        buffers, originals = {}, {}

        def move(view):
            if isinstance(view, lw.TensorMap):
                return _remapped(view, move(view._source))
            if isinstance(view, tuple) and not getattr(view, "__dict__", None):  # which only a constant has
                return getattr(type(view), "_make", tuple)(map(move, view))
            if not isinstance(view, np.ndarray):
                return view
            owner = _owner(view)
            if id(owner) not in buffers:
                host = owner.ravel(order="K").view(np.uint8)
                buffers[id(owner)] = host, torch.from_numpy(host.copy()).cuda()
            host, there = buffers[id(owner)]
            offset = view.ctypes.data - host.ctypes.data if view.size else 0
            steps = [stride // view.itemsize for stride in view.strides]
            if min(steps, default=0) < 0 or offset % view.itemsize or not view.flags.writeable:
                moved = _Mirror(view, there.data_ptr() + offset)
            else:
                moved = torch.empty(0, dtype=getattr(torch, view.dtype.name), device="cuda")
                moved.set_(there.untyped_storage(), offset // view.itemsize, view.shape, steps)
            originals[id(moved)] = moved, view
            return moved

        def fetch(result):
            if type(result) is tuple:
                return tuple(map(fetch, result))
            if id(result) in originals or not isinstance(result, torch.Tensor):
                return originals.get(id(result), (None, result))[1]
            octets = result.cpu().reshape(-1).view(torch.uint8).numpy()
            return octets.view(str(result.dtype).removeprefix("torch.")).reshape(result.shape)

        def allocate(shape, dtype, like, order):
            """A mirror belongs to no library that could make another."""
            is_mirror = isinstance(like._source, _Mirror)
            return array.allocate(shape, dtype, array.describe("", torch.empty(0).cuda()) if is_mirror else like, order)

        with mock.patch.object(new_arrays, "allocate", allocate):
            result = function(*map(move, args), **{name: move(value) for name, value in kwargs.items()})
        torch.cuda.synchronize()
        for host, there in buffers.values():
            if host.flags.writeable:
                host[:] = there.cpu().numpy()
        return fetch(result)


def ran_apart(request):
    """On the GPU, run the calling test in a process of its own and say so. A trap spoils a process's later launches."""
    if not request.node.get_closest_marker("gpu") or "LANEWISE_TEST_APART" in os.environ:
        return False
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--require-gpu", request.node.nodeid]
    environment = {**os.environ, "LANEWISE_TEST_APART": "1"}
    done = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return True


def findings(launch, *args, target="sm_90a", **settings):
    """What the simulator finds in one launch."""
    with lw.simulate(target, strict=False, **settings) as run:
        launch(*args)
    return run.findings


def built(call, target="sm_90a"):
    """The `lw.Compiled` of each launch that a call would make. None of them runs."""
    with lw.simulate(target):
        return [Compiled(pending.specialization) for pending in DryRun(call).launches]
