"""Times the producer and the consumers inside `ops.matmul`, and writes a trace for https://ui.perfetto.dev.

    python examples/matmul_timeline.py [trace.json]

On a Hopper GPU it times a 4096³ GEMM. Anywhere else it simulates a small one, which shows the order of the spans.
"""

import argparse
import statistics
from collections import Counter, defaultdict

import numpy as np

import lanewise as lw
from lanewise import ops


def operands():
    try:
        import torch
    except ImportError:
        torch = None
    if torch and torch.cuda.is_available() and lw.target_of(torch.empty(1, device="cuda")).name == "sm_90a":
        a, b = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
        for _ in range(100):  # until the clock has settled
            ops.matmul(a, b.T)
    else:
        a, b = np.random.default_rng(0).standard_normal((2, 128, 256)).astype(np.float16)
    return a, b.T


def summarise(timeline):
    """A share is of the warps' time from their first span to their last. None of the GEMM's spans nest."""
    warps = defaultdict(list)
    durations = defaultdict(lambda: defaultdict(list))
    totals = Counter()
    for span in timeline.spans:
        warps[span.block, span.warp].append(span)
    for spans in warps.values():
        role = next(span.role for span in spans if span.role)
        totals[role] += spans[-1].start + spans[-1].duration - spans[0].start
        for span in spans:
            durations[role][span.name].append(span.duration)
    print(f"{'':34}{'count':>8}{'median':>9}{'share':>7}   in {timeline.unit}")
    for role, total in totals.items():
        for name, times in durations[role].items():
            print(f"{role:10}{name:24}{len(times):8}{statistics.median(times):9.2f}{sum(times) / total:7.0%}")
        print(f"{role:10}{'(between spans)':41}{1 - sum(map(sum, durations[role].values())) / total:7.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", nargs="?", default="trace.json")
    path = parser.parse_args().trace
    a, b = operands()
    with lw.timeline(path) as timeline:
        ops.matmul(a, b)
    summarise(timeline)
    if timeline.unit == "steps":
        print("This was simulated, so these are steps and not time.")
    print(f"Wrote {len(timeline.spans):,} spans to {path}, and dropped {timeline.dropped:,}.")


if __name__ == "__main__":
    main()
