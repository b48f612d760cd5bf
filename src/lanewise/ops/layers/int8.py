"""Rotated INT8: the format of quantised weights and activations, and the kernels' side of it.

A row is padded with zeros to a multiple of 64 channels, and each 64 are rotated by `common.rotation`. The row is then
rounded to integers from -127 to 127, with one scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import lanewise as lw
from lanewise.ops.common.results import AnyArray, empty, round_up
from lanewise.ops.common.rotation import GAIN, GROUP, rotate
from lanewise.ops.rowwise.config import RowConfig, next_power_of_two
from lanewise.ops.rowwise.forward import Row, RowArgs

_VECTOR = 8
_TINY = 2.0**-110  # 127 over it is finite, and its scale is a normal number
_MOST_THREADS = 512
_VECTORS = 4  # that a thread takes, while threads last
_MOST_VECTORS = 8
_BLOCK_THREADS = 128  # of rows that are shorter than a warp's share


def new_rows(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The codes and scales for its rows."""
    *rows, columns = x.shape
    return empty((*rows, round_up(columns, GROUP)), lw.i8, like=x), empty(rows, lw.f32, like=x)


def row_config(columns: int, target: lw.Target) -> RowConfig:
    """Eight adjacent lanes hold each group. A thread takes about 32 channels, and holds at most 64."""
    vectors = max(round_up(columns, GROUP), GROUP) // _VECTOR
    if vectors <= target.warp_size:
        threads = next_power_of_two(vectors)
    else:
        threads = min(round_up(lw.cdiv(vectors, _VECTORS), target.warp_size), _MOST_THREADS)
    needed = lw.cdiv(vectors, threads)
    rows = _BLOCK_THREADS // threads if threads <= target.warp_size else 1
    per_thread = needed if needed <= _MOST_VECTORS else _VECTORS // 2
    return RowConfig(rows, 1, threads, per_thread, _VECTOR, needed > _MOST_VECTORS, "global", columns % _VECTOR != 0)


@lw.device
def store_quantized(
    row: Row,
    formula: Callable[..., lw.Tile],
    args: RowArgs,
    scales: lw.Tensor,
    config: RowConfig,
    clears_padding: bool = False,
) -> None:
    """`row.store(formula)`, as codes in `args.y`. A formula that is not 0 past the row's end `clears_padding`."""
    length = args.x.shape[-1]

    def rotated(values: lw.Tile, j: lw.Scalar) -> lw.Tile:
        return rotate(lw.where(config.is_inside(values, length, j), values, 0.0) if clears_padding else values)

    held = rotated(row.of_held(formula), 0)
    sizes = abs(held)
    for j in config.reread_tiles(length):
        sizes = lw.maximum(sizes, abs(rotated(row.of_reread(formula, j), j)))
    mailbox = lw.Mailbox(lw.f32, lw.warp.count)
    largest = lw.maximum(sizes.max(axis=1, keepdims=True, scratch=mailbox), _TINY)
    factor = 127.0 / largest

    lw.round_to_bytes(held * factor, dtype=lw.i8).store(row.tile(args.y, 0))
    for j in config.reread_tiles(length):
        lw.round_to_bytes(rotated(row.of_reread(formula, j), j) * factor, dtype=lw.i8).store(row.tile(args.y, j))
    lw.where(lw.isinf(largest), math.nan, largest * (1 / (127 * GAIN))).store(row.tile(scales, 0)[:, :1])
