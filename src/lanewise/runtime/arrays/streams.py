"""Which stream a launch goes on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lanewise.runtime.arrays.array import Array, is_jax, is_torch
from lanewise.runtime.arrays.dlpack import LEGACY_STREAM
from lanewise.runtime.arrays.torch_internals import torch_stream as torch_stream


def handle(stream: Any) -> int:
    """The driver's handle of a PyTorch, CuPy or cuda.core stream, or the handle itself."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    found = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if (
        not (type(found) is not bool and isinstance(found, int) and 0 <= found < 2**64)
        and type(found).__name__ != "CUstream"
    ):
        raise TypeError(f"stream must be a CUDA stream or its handle; found {stream!r}")
    return int(found)


def in_use(arrays: Iterable[Array]) -> list[int]:
    """The streams that the arrays' libraries are working on, PyTorch's first. 0 is the default stream."""
    ranked = sorted(arrays, key=lambda array: not is_torch(array._source))
    found = (torch_stream()(a.device) if a.device is not None and is_torch(a._source) else a._stream for a in ranked)
    return list(dict.fromkeys(0 if stream == LEGACY_STREAM else stream for stream in found if stream is not None))


def must_finish(arrays: Iterable[Array], is_named: bool) -> bool:
    """Whether the host has to wait for a launch, because DLPack cannot make an array's own stream wait for it.

    A stream that the caller has named is theirs to order, which they cannot do for JAX.
    """
    return any(is_jax(array._source) or (array._capsule is not None and not is_named) for array in arrays)
