"""Dropout that stores no mask: an element's fate depends only on the seed and its index.

So the gradient is the same call on the output's gradient. Adjacent elements share a round of Philox.
"""

import numpy as np
import torch

import lanewise as lw

BLOCK = 1024
THREADS = 128


@lw.kernel
def dropout_kernel(x, y, p, seed: lw.u64):
    i = lw.block.index
    values = lw.block.load(x.tile(BLOCK, i)) * lw.f32(1 / (1 - p))
    keep = lw.random.uniform(seed, i * BLOCK + values.coords(0)) >= p
    lw.where(keep, values, 0).store(y.tile(BLOCK, i))


@lw.operator
def dropout(x, p: lw.f32, seed: lw.u64):
    """Zero each element with probability `p`, and divide the others by `1 - p`."""
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1; found {p}")
    y = lw.empty(x.shape, x.dtype, like=x)
    dropout_kernel[lw.cdiv(x.size, BLOCK), THREADS](x.reshape(x.size), y.reshape(x.size), p, seed)
    return y


def main():
    x = torch.rand(10, 1000, device="cuda" if torch.cuda.is_available() else "cpu") + 1
    y = dropout(x, 0.25, seed=1).cpu().numpy()
    kept = y != 0
    np.testing.assert_allclose(y[kept], x.cpu().numpy()[kept] / 0.75, rtol=1e-6)
    np.testing.assert_allclose(kept.mean(), 0.75, atol=0.02)
    print(f"dropout kept {kept.mean():.1%} of the elements on {x.device}")


if __name__ == "__main__":
    main()
