"""Tiles cost nothing at run time, as the machine code of RMSNorm shows."""

import re

import machines
import ml_dtypes
import numpy as np
import pytest
from machines import aligned

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.rowwise.config import forward_config


@pytest.mark.parametrize(("n", "registers"), [(128, 32), (4096, 40), (5120, 48), (32768, 64), (262144, 80)])
def test_rms_norm_moves_16_bytes_at_a_time_and_stays_in_its_registers(n, registers):
    x = aligned(np.zeros((2, n), ml_dtypes.bfloat16))
    (built,) = machines.built(lambda: ops.rms_norm(x, x[0]))
    accesses = re.findall(r"\b(?:LDG|STG|LDGSTS)\.\S+", built.assembly)
    assert len(accesses) == 3 * forward_config(n, lw.bf16, TARGETS["sm_90a"]).vectors_per_thread and all(
        ".128" in access for access in accesses
    )
    assert built.local_bytes == built.spill_bytes == 0 and not re.search(r"\b(LDL|STL)\b", built.assembly)
    assert built.registers <= registers
