"""Reads a DLPack capsule. It is left unconsumed, so it frees the array's export when it is dropped."""

from __future__ import annotations

import ctypes
from typing import Any

from lanewise.ir import types

# CPU and pinned; CUDA and managed.
HOST_DEVICES = (1, 3)
CUDA_DEVICES = (2, 13)
LEGACY_STREAM = 1
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_NAMES = {6: "bool", 10: types.e4m3.numpy.name, 12: types.e5m2.numpy.name, 14: types.e8m0.numpy.name}
_NAMES |= {11: types.e4m3fnuz.numpy.name, 13: types.e5m2fnuz.numpy.name}


class Description(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def type_name(self) -> str:
        name = _NAMES.get(self.code) or f"{_KINDS.get(self.code, f'DLPack type {self.code}, bits ')}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", Description),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(name: str, source: Any) -> tuple[Description, bool, Any]:
    """The array's description, whether writes reach it, and the capsule that keeps both valid."""
    options = {"stream": LEGACY_STREAM} if source.__dlpack_device__()[0] in CUDA_DEVICES else {}
    try:
        capsule = source.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = source.__dlpack__(**options)
    address = _pointer(capsule, _name(capsule))
    if _name(capsule) == b"dltensor":
        return Description.from_address(address), True, capsule
    managed = _Versioned.from_address(address)
    if (major := managed.version[0]) != 1:  # the rest may then be laid out otherwise
        raise TypeError(f"{name} comes in version {major} of DLPack; Lanewise reads version 1")
    return managed.tensor, not managed.flags & 0b11, capsule  # read-only, or a copy
