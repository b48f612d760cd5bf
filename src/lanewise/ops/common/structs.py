"""Struct arguments, as host code makes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import lanewise as lw

Struct = TypeVar("Struct")


def pack(kind: Callable[..., Struct], **fields: object) -> Struct:
    """`kind(**fields)`. A struct is annotated as a kernel sees it, with `lw.Tensor` where the host has `lw.Array`."""
    return kind(**fields)


def on_host(field: lw.Tensor | lw.TensorMap) -> lw.Array:
    """The array that host code has packed there."""
    assert isinstance(field, lw.Array)
    return field
