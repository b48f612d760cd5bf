"""What the checker costs: `python tests/sim/measure_speed.py`. Each figure is the least CPU time of several runs."""

import time

import ml_dtypes
import numpy as np

import lanewise as lw
from lanewise import ops


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)


def seconds(call, target, races):
    with lw.simulate(target, races=races):
        start = time.process_time()
        call()
        return time.process_time() - start


def main():
    x, long, weight, a, b = normal(64, 4096), normal(16, 65536), normal(4096), normal(1024, 1024), normal(1024, 1024)
    many, narrow, deep = normal(2048, 4096), normal(128, 4096), normal(4096, 128)
    for name, target, call in (
        ("RMSNorm, 64 × 4096", "sm_90a", lambda: ops.rms_norm(x, weight)),
        ("RMSNorm, 2048 × 4096, in place", "sm_90a", lambda: ops.rms_norm(many, weight, out=many)),
        ("RMSNorm, 16 × 65536, in clusters", "sm_90a", lambda: ops.rms_norm(long)),
        ("GEMM by TMA and wgmma, 1024 × 1024 × 1024", "sm_90a", lambda: ops.matmul(a, b)),
        ("GEMM by TMA and wgmma, 128 × 128 × 4096", "sm_90a", lambda: ops.matmul(narrow, deep)),
        ("GEMM by cp.async and mma.sync, 256 × 256 × 1024", "sm_80", lambda: ops.matmul(a[:256], b[:, :256])),
    ):
        times = [[seconds(call, target, races) for races in (False, True)] for _ in range(4)]
        plain, checked = np.min(times, axis=0)
        print(f"| {name} | {1000 * plain:,.0f} ms | {1000 * checked:,.0f} ms | {checked / plain:.1f} |", flush=True)


if __name__ == "__main__":
    main()
