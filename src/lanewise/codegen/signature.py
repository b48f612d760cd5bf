"""The head of a kernel in C++: its name, its launch bounds and its parameters."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.codegen import spelling
from lanewise.ir.nodes import Function, Node
from lanewise.ir.types import POINTERS

_REGISTERS_PER_SM = 65536
_REGISTER_GRANULE = 8
_TENSOR_MAP = "struct __align__(64) TensorMap { u64 opaque[16]; };"


def symbol(function: Function) -> str:
    return spelling.identifier(function.name, "kernel")


def is_map(node: Node) -> bool:
    return node.dtype is POINTERS["tensor_map"]


def parameter(node: Node, name: str) -> tuple[str, str]:
    """Its declaration, and the expression for its value. A tensor map is used where it lies, by its address."""
    if is_map(node):
        return f"const __grid_constant__ TensorMap {name}", f"(u64)&{name}"
    return f"{spelling.type_of(node)} {name}", name


def _attributes(function: Function) -> str:
    blocks = function.min_blocks
    if function.max_registers:  # this attribute excludes the launch bounds, so it must keep their promise too
        warp = function.target.warp_size
        threads = -(-function.threads // warp) * warp * (blocks or 1)
        share = _REGISTERS_PER_SM // threads // _REGISTER_GRANULE * _REGISTER_GRANULE
        limit = f"__maxnreg__({min(function.max_registers, share)})"
    else:
        limit = (
            f"__launch_bounds__({function.threads}, {blocks})" if blocks else f"__launch_bounds__({function.threads})"
        )
    return f"{limit} __cluster_dims__{function.cluster}" if function.cluster_size > 1 else limit


def head(function: Function, parameters: Sequence[str]) -> list[str]:
    """The lines up to the kernel's opening brace."""
    lines = [_TENSOR_MAP] * any(map(is_map, function.parameters))
    if function.bytes_in("shared"):
        lines.append("extern __shared__ __align__(1024) char shared_memory[];")
    opening = f"{symbol(function)}({', '.join(parameters)}) {{"
    return [*lines, f'\nextern "C" __global__ void {_attributes(function)}\n{opening}']
