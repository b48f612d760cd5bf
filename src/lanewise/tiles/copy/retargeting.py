"""`lw.retarget`: a tensor map for an array that only the kernel knows."""

from __future__ import annotations

from typing import TypeVar, cast

from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.tensor_map import MappedArray
from lanewise.ir.source import CompileError
from lanewise.ir.types import u32, u64
from lanewise.isa.nvidia.tensor_map import fence_proxy_tensormap, tensormap_copy, tensormap_replace

Map = TypeVar("Map")  # what the host passes as a `lw.TensorMap`


def retarget(tensor_map: Map, descriptor: Tensor, array: Tensor) -> Map:
    """This thread makes a map of `array` with the settings of `tensor_map`, which is an argument of the kernel.

    It is kept in `descriptor`, 128 bytes of global memory that are aligned to 128, and is fenced for the threads of
    this block. Those that sync with this one name it by `tensor_map.stored_at(descriptor, array)`. The copies through
    what `descriptor` held before must have ended.
    """
    if not isinstance(tensor_map, MappedArray):
        raise CompileError(f"retarget takes a tensor map, a descriptor and a tensor; found {tensor_map!r} first")
    stored = tensor_map.stored_at(descriptor, array)
    *outer, columns = array.shape
    tensormap_copy(descriptor, tensor_map)
    tensormap_replace(descriptor, array.address, field="global_address")
    for axis, extent in enumerate(reversed([*outer, columns // tensor_map._type.unit])):
        tensormap_replace(descriptor, u32(extent), field="global_dim", axis=axis)
    for axis, stride in enumerate(reversed(array.strides[:-1])):
        tensormap_replace(descriptor, u64(stride) * array.dtype.itemsize, field="global_stride", axis=axis)
    fence_proxy_tensormap(order="release")
    fence_proxy_tensormap(descriptor, order="acquire")
    return cast(Map, stored)
