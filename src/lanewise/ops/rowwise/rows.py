"""Arrays of any rank as lists of rows."""

from __future__ import annotations

import lanewise as lw
from lanewise.ops.common.checks import FLOATS, require_array, require_finite


def require_norm(x: lw.ArrayLike, eps: float, **weights: lw.ArrayLike | None) -> None:
    """The arguments that every norm has. Each of `weights` has an element for each column."""
    require_array("x", x, FLOATS)
    if not x.ndim:
        raise ValueError("x must have at least one axis")
    require_finite("eps", eps, lowest=0)
    for name, weight in weights.items():
        require_array(name, weight, FLOATS, x.shape[-1:])


def merged_rows(x: lw.Array, y: lw.Array, *others: lw.Array | None) -> tuple[lw.Array, lw.Array, list[lw.Array | None]]:
    """Views with as few leading axes as all the arrays' strides allow, and at least one. None stays None."""
    if x.ndim == 2 and x.shape[0] > 1:
        return x, y, list(others)
    given = [array for array in (x, y, *others) if array is not None]
    extents: list[int] = []
    outer_strides: list[int] = []
    for axis, extent in enumerate(x.shape[:-1]):
        if extent == 1:
            continue
        strides = [array.strides[axis] for array in given]
        if outer_strides == [extent * stride for stride in strides]:
            extent *= extents.pop()
        extents.append(extent)
        outer_strides = strides

    def merged(array: lw.Array) -> lw.Array:
        return array.reshape(*extents or [1], array.shape[-1])

    return merged(x), merged(y), [other and merged(other) for other in others]


def matrix_of(tensor: lw.Tensor, group: lw.Scalar) -> tuple[lw.Tensor, lw.Scalar]:
    """The last two axes at a group of rows, and its number there. Groups are numbered with the leading axes fastest."""
    for extent in tensor.shape[:-2]:
        tensor = tensor[group % extent]
        group = group // extent
    return tensor, group


def row_tile(tensor: lw.Tensor, shape: tuple[int, ...], group: lw.Scalar, j: lw.Scalar) -> lw.Tensor:
    """Tile `j` along one group of rows."""
    matrix, group = matrix_of(tensor, group)
    return matrix.tile(shape, (group, j))
