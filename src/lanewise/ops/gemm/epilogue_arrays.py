"""An epilogue's arrays on their way to a kernel. Each is broadcast to the result, so that they fold as it does."""

from __future__ import annotations

import lanewise as lw
from lanewise.ops.common import copies
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.structs import on_host, pack


def _arrays(epilogue: Epilogue) -> dict[str, lw.Array]:
    fields = {name: getattr(epilogue, name) for name in ("scale_a", "scale_b", "gate", "residual")}
    return {name: on_host(field) for name, field in fields.items() if field is not None}


def _layers(x: lw.Array) -> lw.Array:
    """If the batch's axes do not merge, it is copied, but for the rows or columns that only repeat."""
    if found := copies.merged(x, x.ndim - 2):
        return found
    rows, columns = (slice(None if stride else 1) for stride in x.strides[-2:])
    return copies.padded_copy(x[..., rows, columns]).broadcast_to(x.shape).reshape(-1, *x.shape[-2:])


def _has_one_row(x: lw.Array) -> bool:
    return x.shape[-2] == 1 or x.strides[-2] == 0


def in_layers(epilogue: Epilogue, shape: tuple[int, ...]) -> Epilogue:
    """With arrays of [layer, M, N], for a result of that shape."""
    return pack(epilogue._replace, **{name: _layers(x.broadcast_to(shape)) for name, x in _arrays(epilogue).items()})


def in_rows(epilogue: Epilogue) -> Epilogue | None:
    """From there to [layer * M, N], if the strides allow and all layers have the same column scales."""
    arrays = {name: copies.merged(x, 2) for name, x in _arrays(epilogue).items()}
    scale_b = arrays.get("scale_b")
    if not all(arrays.values()) or (scale_b and not _has_one_row(scale_b)):
        return None
    return pack(epilogue._replace, **arrays)


def for_kernel(epilogue: Epilogue) -> Epilogue:
    """From [layer, M, N] to the axes along which each array varies."""
    arrays = _arrays(epilogue)
    for name, x in arrays.items():
        if name == "scale_a":
            arrays[name] = x[:, :, 0]
        elif name != "residual" and _has_one_row(x):
            arrays[name] = x[:, 0]
    return pack(epilogue._replace, **arrays)
