"""Orders in which to visit the tiles of a result."""

from __future__ import annotations

from typing import Any, overload

from lanewise.frontend.intrinsics.functions import maximum, minimum
from lanewise.frontend.scalars.values import Scalar, Value
from lanewise.ir.source import CompileError


@overload
def raster(i: int, shape: tuple[int, int], band: int) -> tuple[int, int]: ...
@overload
def raster(i: Value, shape: tuple[Scalar, Scalar], band: Scalar) -> tuple[Value, Value]: ...
@overload
def raster(i: Scalar, shape: tuple[Scalar, Scalar], band: Scalar) -> tuple[Any, Any]: ...
def raster(i: Any, shape: tuple[Any, Any], band: Any) -> tuple[Any, Any]:
    """The row and column of tile number `i`, going down each column of `band` rows before the next.

    This is threadblock swizzling, and `band` is Triton's `GROUP_SIZE_M`: tiles that run at the same time share their
    operands in L2. It works outside kernels too.
    """
    if isinstance(band, int) and band < 1:
        raise CompileError(f"band must be at least 1; found {band}")
    rows, columns = shape
    # The bounds change no valid result, and spare each division its code for negative numbers.
    i = maximum(i, 0)
    tiles_per_band = maximum(band * columns, 1)
    band_index, within_band = divmod(i, tiles_per_band)
    rows_left = rows - band_index * band
    band_rows = maximum(minimum(band, rows_left), 1)  # the last band may be short
    column, row = divmod(within_band, band_rows)
    return band_index * band + row, column
