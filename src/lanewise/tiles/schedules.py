"""Orders in which to visit the tiles of a result."""

from __future__ import annotations

from typing import Any

from lanewise.frontend.intrinsics.functions import maximum, minimum
from lanewise.ir.source import CompileError


def raster(i: Any, shape: tuple[Any, Any], band: Any) -> tuple[Any, Any]:
    """The row and column of tile number `i`, going down each column of `band` rows before the next.

    Tiles that run at the same time then share their operands in the cache. It works outside kernels too.
    """
    if isinstance(band, int) and band < 1:
        raise CompileError(f"band must be at least 1; found {band}")
    rows, columns = shape
    # The bounds change no valid result, and spare each division its code for negative numbers.
    bands, within = divmod(maximum(i, 0), maximum(band * columns, 1))
    column, row = divmod(within, maximum(minimum(band, rows - bands * band), 1))
    return bands * band + row, column
