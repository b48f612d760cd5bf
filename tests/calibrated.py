"""Writes GPTQ's and AWQ's tensors from the formats' definitions."""

from typing import NamedTuple

import numpy as np
import torch

CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4},
    "gptq_v2": {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"},
    "gptqmodel": {"quant_method": "gptq", "bits": 4, "meta": {"quantizer": ["gptqmodel:4.0"]}},
    "awq": {"quant_method": "awq", "bits": 4, "version": "GEMM", "zero_point": True},
}


class Weight(NamedTuple):
    codes: np.ndarray  # [K, N]
    zeros: np.ndarray  # [G, N]
    scales: np.ndarray
    groups: np.ndarray  # [K]

    def values(self):
        """[N, K], exactly."""
        return torch.from_numpy((self.codes - self.zeros[self.groups]) * self.scales[self.groups].astype(np.float64)).T


def random_weight(n, k, group_size, seed=0, is_shuffled=False):
    random = np.random.default_rng([seed, n, k])
    groups = np.arange(k) // (group_size if group_size > 0 else k)
    shape = groups[-1] + 1, n
    scales = random.uniform(0.005, 0.02, shape).astype(np.float16)
    groups = random.permutation(groups) if is_shuffled else groups
    return Weight(random.integers(0, 16, (k, n)), random.integers(0, 16, shape), scales, groups)


def words(rows, order=range(8)):
    """Along the last axis. Nibble `i` holds element `order[i]` of each eight."""
    return sum(rows[:, element::8] * 16**i for i, element in enumerate(order))


def tensors_of(weight, kind):
    if kind == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        found = {"qweight": words(weight.codes, order), "qzeros": words(weight.zeros, order)}
    else:
        zeros = {
            "gptq": words((weight.zeros - 1) % 16),
            "gptq_v2": words(weight.zeros),
            "gptqmodel": words(weight.zeros) - 0x11111111,
        }
        found = {"qweight": words(weight.codes.T).T, "qzeros": zeros[kind], "g_idx": weight.groups}
    integers = {name: torch.from_numpy(x.astype(np.int32)).contiguous() for name, x in found.items()}
    return integers | {"scales": torch.from_numpy(weight.scales)}
