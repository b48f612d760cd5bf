"""Philox4x32-10 in Python's own integers."""

import functools

import numpy as np


@functools.lru_cache(maxsize=1)
def _words(seed, counter):
    key = [seed % 2**32, seed >> 32]
    a, b, c, d = counter % 2**32, counter >> 32, 0, 0
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return a, b, c, d


def philox_bits(seed, offsets):
    return np.array([_words(seed, offset // 4)[offset % 4] for offset in offsets], np.uint32)
