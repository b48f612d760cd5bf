"""The arrays that an operator makes."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.scalars.values import as_dtype
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, u8
from lanewise.isa.nvidia.tensor_map import DESCRIPTOR_BYTES
from lanewise.runtime.arrays.array import Array, allocate
from lanewise.runtime.kernel import kernel
from lanewise.runtime.launch.recording import active_recording

_THREADS = 256
_BYTES_PER_THREAD = 16


def empty(shape: int | Sequence[int], dtype: object, *, like: Array, order: Sequence[int] | None = None) -> Array:
    """Inside an operator, a new array of the same library and device as `like`. It is not initialised.

    `dtype` is one of our types, or NumPy's or PyTorch's name for it. It is row-major, unless `order` lists its
    axes from the outermost in memory to the innermost. JAX's arrays are always row-major.
    """
    if not isinstance(like, Array):
        raise TypeError(f"like must be an lw.Array, as an @lw.operator receives; found a {type(like).__name__}")
    if type(dtype) is not DType:
        with contextlib.suppress(CompileError):  # `allocate` has the error for the host
            dtype = as_dtype(dtype)
    extents = tuple(map(operator.index, shape if isinstance(shape, (tuple, Iterable)) else (shape,)))
    if min(extents, default=0) < 0:
        raise ValueError(f"shape must have extents of 0 or more; found {extents}")
    if order is not None and sorted(order) != list(range(len(extents))):
        raise ValueError(f"order must list each of the {len(extents)} axes once; found {order!r}")
    array = allocate(extents, dtype, like, order)
    if recording := active_recording.get():
        recording.note_allocation(array)
    return array


@kernel
def fill_with_zeros(data: Tensor) -> None:
    block = data.tile(_THREADS * _BYTES_PER_THREAD, threads.block_idx.x)
    block.tile(_BYTES_PER_THREAD, threads.thread_idx.x).store(0)


def zeros(shape: int | Sequence[int], dtype: object, *, like: Array) -> Array:
    """As `lw.empty`, with one launch that clears every bit. A replay clears it again."""
    array = empty(shape, dtype, like=like)
    nbytes = array.size * array.dtype.itemsize
    blocks = -(-nbytes // (_THREADS * _BYTES_PER_THREAD))
    fill_with_zeros[blocks, _THREADS](replace(array, dtype=u8, shape=(nbytes,), strides=(1,)))
    return array


def descriptors(shape: int | Sequence[int], *, like: Array) -> Array:
    """As `lw.empty`, room for the maps that a kernel makes: `u8` with a further last axis of 128, aligned to that."""
    extents = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    nbytes = math.prod(extents) * DESCRIPTOR_BYTES
    room = empty(nbytes + DESCRIPTOR_BYTES, u8, like=like)
    skipped = -room.address % DESCRIPTOR_BYTES  # on a GPU, always 0, so a replay can do the same
    return room[skipped : skipped + nbytes].reshape(*extents, DESCRIPTOR_BYTES)
