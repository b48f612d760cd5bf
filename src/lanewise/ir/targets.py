"""The chips that we generate code for, and their limits."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

KIB = 1024
CDNA = "gfx942 gfx950"
TENSOR_MEMORY = "sm_100a sm_103a sm_107a sm_110a"


class Instruction(Protocol):
    targets: str


@functools.lru_cache(maxsize=4096)
def _matches(own: str, generation: int, targets: str) -> bool:
    is_nvidia = not own.startswith("gfx")
    return any(
        is_nvidia and generation >= int(name[3:-1]) if name.endswith("+") else own == name for name in targets.split()
    )


@dataclass(frozen=True)
class Target:
    """A chip and its limits, from `lw.target_of`. To simulate a smaller one, use `dataclasses.replace`.

    `generation` is the number in its `name`. `sm_count` is that of a typical card, or of the real one where there is
    one. `shared_bytes`, `max_threads`, `max_block` and `named_barriers` are for a block, and `max_registers` and
    `max_local_bytes` for a thread. `max_cluster` and `max_grid` count blocks.
    """

    name: str
    generation: int
    sm_count: int
    shared_bytes: int
    threads_per_sm: int
    blocks_per_sm: int
    _: KW_ONLY
    max_cluster: int = 1
    warp_size: int = 32
    max_threads: int = 1024
    max_block: tuple[int, int, int] = (1024, 1024, 64)
    max_grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    max_registers: int = 255
    max_local_bytes: int = 512 * KIB
    named_barriers: int = 16

    @property
    def is_amd(self) -> bool:
        """Whether this is one of AMD's chips, and not NVIDIA's."""
        return self.name.startswith("gfx")

    def matches(self, targets: str) -> bool:
        """Whether this is among `targets`: names separated by spaces, where "sm_80+" is that or a later NVIDIA chip."""
        return _matches(self.name, self.generation, targets)

    def supports(self, instruction: Instruction) -> bool:
        """Whether it has an instruction of `lanewise.nv` or `lanewise.amd`, in at least one of its forms."""
        return self.matches(instruction.targets)


def _cdna(generation: int, compute_units: int, shared_bytes: int) -> Target:
    """A block has one barrier, and a wave's scratch memory ends just short of 8 MiB."""
    limits: dict[str, Any] = {"warp_size": 64, "max_registers": 512, "max_local_bytes": 127 * KIB, "named_barriers": 1}
    return Target(f"gfx{generation}", generation, compute_units, shared_bytes, 2048, 32, **limits)


TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", 75, 40, 64 * KIB, 1024, 16),
        Target("sm_80", 80, 108, 163 * KIB, 2048, 32),
        Target("sm_86", 86, 84, 99 * KIB, 1536, 16),
        Target("sm_87", 87, 16, 163 * KIB, 1536, 16),
        Target("sm_88", 88, 12, 99 * KIB, 1536, 16),
        Target("sm_89", 89, 128, 99 * KIB, 1536, 24),
        Target("sm_90a", 90, 132, 227 * KIB, 2048, 32, max_cluster=16),
        Target("sm_100a", 100, 148, 227 * KIB, 2048, 32, max_cluster=16),
        Target("sm_103a", 103, 148, 227 * KIB, 2048, 32, max_cluster=16),
        Target("sm_107a", 107, 148, 227 * KIB, 1024, 16, max_cluster=8),
        Target("sm_110a", 110, 20, 227 * KIB, 1536, 24, max_cluster=8),
        Target("sm_120", 120, 170, 99 * KIB, 1536, 24, max_cluster=8),
        Target("sm_121", 121, 48, 99 * KIB, 1536, 24, max_cluster=8),
        _cdna(942, 304, 64 * KIB),
        _cdna(950, 256, 160 * KIB),
    )
}
DEFAULT_TARGET = TARGETS["sm_90a"]


def find_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    found = TARGETS.get(target) or TARGETS.get(f"{target}a")
    if found is None:
        raise ValueError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
    return found
