"""What made the files beside this one. They are keyed on the text of these functions, so leave it as it is."""

import lanewise as lw


@lw.kernel
def fill(y, value, STEP: lw.Const):
    i = lw.block_idx.x * lw.block_dim.x + lw.thread_idx.x
    if i < y.shape[0]:
        y[i, 0] = value + STEP


@lw.autotune(TILE=[32, 2048, 128, 64])
def tuned(y, value, step, label, flag, dtype, *, TILE):
    fill[lw.cdiv(y.shape[0], TILE), TILE](y, value, step)
    return TILE
