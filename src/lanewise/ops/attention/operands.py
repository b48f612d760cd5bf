"""The quantised operands, as `quantise` writes them and the attention kernels read them.

Batch and head are one axis, and the head size is padded to a width W of 64, 128 or 256.

| Array | Type and shape | Holds |
| --- | --- | --- |
| `q` | i8 [heads, Lq padded to 32, W] | rotated queries |
| `q_scales` | f32 [heads, Lq padded to 32] | their scales, times the softmax scale and log2(e) |
| `k` | i8 [K heads, tiles × 128, W] | centred and rotated keys, each tile's in the order of `KEY_COLUMNS` |
| `k_centres` | i8 [K heads, tiles, 4, W] | where a head's keys drift, what was also subtracted from each run of 32 |
| `k_scales` | f32 [K heads, tiles, 2, 4] | a scale for each run's keys, and one for its centre, or 0 with no drift |
| `v` | u8 [K heads, tiles × W, 128] | each tile transposed, in the orders `CHANNELS` and `POSITION_KEYS` |
| `v_scales` | f32 [K heads, 2, W] | each channel's step and base: a value is `base + step * byte` |

The orders undo the tensor cores' own, in which the four threads of a row take turns. So a thread's scores are those of
one run of adjacent keys, they feed the second product with no shuffle, and its results are runs of eight channels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from lanewise.layout import Layout

WIDTHS = (64, 128, 256)
TILE, RUNS, RUN = 128, 4, 32  # keys in a tile, which is four runs of 32

KEY_COLUMNS = Layout((2, 16, 4), (1, 8, 2))  # from a key to its column of the scores
POSITION_KEYS = Layout((4, 4, 8), (1, 32, 4))  # from a position along the second product's K to its key
CHANNELS = Layout((2, 4, 4), (1, 8, 2))  # from a channel to its column of the result, and back


class PrequantizedInt8Attention(NamedTuple):
    """What `prequantize_int8_attention` gives. Its fields are private, and may change with any version."""

    q: Any
    k: Any
    v: Any
    q_scales: Any
    k_scales: Any
    v_scales: Any
    k_centres: Any
    lists: Any  # if tiles were listed: i32 [B, H, kind, 2, tiles + 1], as `sight` names them
    counts: Any  # if keys were selected: i32 [B, H, 2], how many have no bias, and how many there are
    mask: Any  # the caller's, or with `counts` the selected keys' biases
    shape: tuple[int, int, int, int]  # of the queries
    keys: int
    dtype: Any
    is_causal: bool
