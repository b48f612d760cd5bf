"""Grouped int4: the format of weights for 16-bit activations, and the operators that make and undo it.

A weight is `(code - zero) * scale`, with codes from 0 to 15, and a zero and a scale for each group of a row's columns.
N is padded to 16 with scales of 0, and K to 128 with codes that equal the zero. Both arrays are i32, in the order in
which the lanes of an m16n8k16 MMA take their A operand:

    codes[t, c, 16 r + 4 q + 2 half + h]    row 16 t + 8 h + r, and the eight columns from 64 c + 32 half + 8 q
    scales[t, g, 2 r + h]                   the same row's group g: the top 24 bits of an f32 scale, then the zero

A word holds its columns in the order 0, 2, 4, 6, 1, 3, 5, 7, so that one mask leaves an adjacent pair in its two
halves. Stored groups have 32, 64 or 128 columns. A longer group repeats its entry.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.ops.common import pdl
from lanewise.ops.common.checks import FLOATS, require_array
from lanewise.ops.common.reduce import total
from lanewise.ops.common.results import AnyArray, empty, round_up, surely
from lanewise.ops.registry import DTypeLike, implementation, operator

TILE_ROWS = 16
TILE_COLUMNS = 64
TILE_WORDS = 128
STORED_GROUPS = (32, 64, 128)
WHOLE_ROW = -1  # as a group size
NIBBLE_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
ZERO_BITS = 0xFF
_RUN, _LONGEST_GROUP = STORED_GROUPS[0], STORED_GROUPS[-1]
PER_WORD = 8
_HIGHEST = 15
_THREADS = 128


class Int4Weight(NamedTuple):
    """A weight of [N, K] in 4 bits, with a scale and a zero for each group of a row's columns."""

    codes: lw.ArrayLike
    """i32 words of eight codes, in tiles of 16 rows and 64 columns."""
    scales: lw.ArrayLike
    """An i32 for each row and group, which holds its scale and its zero."""
    rows: int
    """N, before it was padded."""
    columns: int
    """K, before it was padded."""
    dtype: object
    """The type that it had."""

    @property
    def format(self) -> str:
        """The format's name."""
        return "int4"

    @property
    def group(self) -> int:
        """The columns that each entry of `scales` serves: 32, 64 or 128."""
        return _group_of(self.codes, self.scales)

    def dequantize(self) -> lw.ArrayLike:
        """The weight that it stands for, in its old shape and type."""
        return dequantize_int4(self.codes, self.scales, self.rows, self.columns, self.dtype)


def padded_columns(columns: int) -> int:
    return round_up(columns, _LONGEST_GROUP)


def stored_group(group_size: int, columns: int) -> int:
    """The columns that share an entry of `scales`."""
    if group_size == WHOLE_ROW or (group_size > 0 and surely(group_size == columns) and group_size % _RUN):
        return _LONGEST_GROUP
    if group_size <= 0 or group_size % _RUN:
        raise ValueError(f"group_size must be a multiple of {_RUN}, or {WHOLE_ROW} for a whole row; found {group_size}")
    return next(size for size in reversed(STORED_GROUPS) if group_size % size == 0)


def _group_of(codes: lw.ArrayLike, scales: lw.ArrayLike) -> int:
    return codes.shape[1] * TILE_COLUMNS // scales.shape[1] if scales.shape[1] else _LONGEST_GROUP


def stored_shapes(rows: int, columns: int, group: int) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """Those of the codes and the scales."""
    tiles, padded = round_up(rows, TILE_ROWS) // TILE_ROWS, padded_columns(columns)
    return (tiles, padded // TILE_COLUMNS, TILE_WORDS), (tiles, padded // group, TILE_ROWS)


def require_int4(names: tuple[str, str], codes: lw.ArrayLike, scales: lw.ArrayLike, rows: int, columns: int) -> None:
    if surely(rows < 0) or surely(columns < 0):
        raise ValueError(f"a weight cannot have {rows} rows and {columns} columns")
    shapes = [stored_shapes(rows, columns, group) for group in STORED_GROUPS]
    require_array(names[0], codes, [lw.i32], shapes[0][0])
    fitting = [shape for _, shape in shapes if scales.ndim == len(shape) and not surely(scales.shape[1] != shape[1])]
    require_array(names[1], scales, [lw.i32], fitting[0] if fitting else shapes[-1][1])


def _entry(scale: lw.Value, zero: lw.Value) -> lw.Value:
    return scale.view(lw.i32) & ~ZERO_BITS | lw.i32(zero)


def _scale_and_zero(entry: lw.Value) -> tuple[lw.Value, lw.Value]:
    return (entry & ~ZERO_BITS).view(lw.f32), entry & ZERO_BITS


def _nearest_codes(values: lw.Vector, entry: lw.Value) -> lw.Vector:
    """Of those that stand for a finite number in the values' type."""
    scale, zero = _scale_and_zero(entry)
    steps = lw.where(scale > 0, lw.rint(lw.f32(values) / scale), 0.0)
    steps = lw.where(lw.isinf(lw.f32(values.dtype(steps * scale))), steps - lw.clamp(steps, -1.0, 1.0), steps)
    return lw.clamp(steps + lw.f32(zero), 0.0, _HIGHEST)


@lw.device
def _choose_entry(row: lw.Tensor, first_run: lw.Value, end_run: lw.Value) -> lw.Value:
    """The scale and zero that span a group's values and 0. A constant group is one step from its zero, so is exact."""
    first = row.tile(1, first_run * _RUN).load()[0]
    lowest = highest = lw.f32(first)
    for run in range(first_run, end_run):
        values = lw.f32(row.tile(_RUN, run).load(fill=first))
        lowest = lw.minimum(lowest, min(values))
        highest = lw.maximum(highest, max(values))
    steps = lw.where(lowest == highest, 1.0, _HIGHEST)
    lowest = lw.minimum(lowest, 0.0)
    scale = lw.maximum(highest, 0.0) / steps - lowest / steps
    zero = lw.where(scale > 0, lw.clamp(lw.rint(-lowest / scale), 0.0, _HIGHEST), 0.0)
    return _entry(lw.where(lw.isinf(scale), math.nan, scale), zero)


@lw.kernel
def quantize_groups(weight: lw.Tensor, codes: lw.Tensor, scales: lw.Tensor, group_runs: int) -> None:
    """A thread takes one group of one row, in runs of 32 columns."""
    runs = codes.shape[1] * (TILE_COLUMNS // _RUN)
    rest, place = divmod(lw.block_idx.x * _THREADS + lw.thread_idx.x, TILE_ROWS)
    tile, group = divmod(rest, lw.cdiv(runs, group_runs))
    if tile >= len(codes):
        return
    r, h = divmod(place, 2)
    n = tile * TILE_ROWS + 8 * h + r
    row = weight[lw.minimum(n, len(weight) - 1)]
    first_run = group * group_runs
    end_run = lw.minimum(first_run + group_runs, runs)
    entry = lw.where(n < len(weight), _choose_entry(row, first_run, end_run), 0)

    for run in range(first_run, end_run):
        nibbles = lw.u32(_nearest_codes(row.tile(_RUN, run).load(), entry))
        words = total(nibbles[column::PER_WORD] << 4 * nibble for nibble, column in enumerate(NIBBLE_ORDER))
        for q in lw.unroll(_RUN // PER_WORD):
            codes[tile, run // 2, 16 * r + 4 * q + 2 * (run % 2) + h] = words[q].view(lw.i32)
        scales[tile, run // (runs // scales.shape[1]), place] = entry


@operator()
def quantize_int4(weight: AnyArray, group_size: int) -> tuple[AnyArray, AnyArray]:
    require_array("weight", weight, FLOATS)
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape (N, K); found {weight.shape}")
    rows, columns = weight.shape
    codes, scales = stored_shapes(rows, columns, stored_group(group_size, columns))
    return empty(codes, lw.i32, like=weight), empty(scales, lw.i32, like=weight)


@implementation(quantize_int4)
def _launch_quantize(weight: lw.Array, group_size: int, result: tuple[lw.Array, lw.Array]) -> None:
    codes, scales = result
    if not codes.size:
        return
    padded = padded_columns(weight.shape[1])
    span = padded if group_size == WHOLE_ROW or group_size >= weight.shape[1] else group_size
    threads = codes.shape[0] * TILE_ROWS * lw.cdiv(padded, span)
    quantize_groups[lw.cdiv(threads, _THREADS), _THREADS](weight, codes, scales, span // _RUN)


@lw.kernel
def dequantize_tiles(codes: lw.Tensor, scales: lw.Tensor, weight: lw.Tensor, *, GROUP: lw.Const) -> None:
    """A thread takes four words."""
    rest, lane = divmod(lw.block_idx.x * _THREADS + lw.thread_idx.x, TILE_WORDS // 4)
    tile, c = divmod(rest, codes.shape[1])
    pdl.wait_and_launch_dependents()
    if tile >= len(codes):
        return
    r, q = divmod(lane, 4)
    words = codes[tile, c, 4 * lane : 4 * lane + 4].load()
    for half in lw.unroll(2):
        column = c * TILE_COLUMNS + half * _RUN
        entries = scales[tile, column // GROUP, 2 * r : 2 * r + 2].load()
        for h in lw.unroll(2):
            scale, zero = _scale_and_zero(entries[h])
            word = words[2 * half + h]
            nibbles = lw.vector(word >> 4 * NIBBLE_ORDER.index(i) & _HIGHEST for i in range(PER_WORD))
            window = weight.tile((1, PER_WORD), (tile * TILE_ROWS + 8 * h + r, column // PER_WORD + q))
            window.store(lw.small_to_f32(nibbles - zero) * scale)


@operator()
def dequantize_int4(codes: AnyArray, scales: AnyArray, rows: int, columns: int, dtype: DTypeLike) -> AnyArray:
    require_int4(("codes", "scales"), codes, scales, rows, columns)
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}; found {dtype}")
    return empty((rows, columns), dtype, like=codes)


@implementation(dequantize_int4)
def launch_dequantize(codes: lw.Array, scales: lw.Array, result: lw.Array) -> None:
    if not result.size:
        return
    grid = lw.cdiv(codes.size // 4, _THREADS)
    pdl.launch(dequantize_tiles, lw.target_of(codes), grid, _THREADS)(
        codes, scales, result, GROUP=_group_of(codes, scales)
    )
