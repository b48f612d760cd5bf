"""NVIDIA's limits, against the assembler: it takes each one, and complains of one more."""

import pytest

from lanewise.codegen import nvrtc
from lanewise.ir.targets import TARGETS


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if not target.is_amd])
def test_limits_are_the_assemblers(name, monkeypatch):
    target, quiet = TARGETS[name], nvrtc.options
    monkeypatch.setattr(nvrtc, "options", lambda target: [flag for flag in quiet(target) if flag != "-w"])

    def complaints(excess):
        bounds = {
            "blocks": f"__launch_bounds__(32, {target.blocks_per_sm + excess})",
            "threads": f"__launch_bounds__(256, {target.threads_per_sm // 256 + excess})",
            "registers": f"__maxnreg__({target.max_registers + excess})",
        }
        source = "".join(f'extern "C" __global__ void {bound} {kernel}() {{}}\n' for kernel, bound in bounds.items())
        log = nvrtc.build(source, target).log
        return [kernel for kernel in bounds if f"for entry {kernel}" in log]

    assert (complaints(0), complaints(1)) == ([], ["blocks", "threads", "registers"])


@pytest.mark.parametrize("name", ["sm_90a", "sm_100a"])  # for the others, an array that is static stops at 48 KiB
def test_shared_memory_is_the_assemblers(name):
    def build(nbytes):
        source = f"__global__ void fill(int i) {{ __shared__ volatile char s[{nbytes}]; s[i] = 1; }}"
        return nvrtc.build(source, TARGETS[name])

    assert build(TARGETS[name].shared_bytes).binary
    with pytest.raises(nvrtc.Refusal, match="too much shared data"):
        build(TARGETS[name].shared_bytes + 1)
