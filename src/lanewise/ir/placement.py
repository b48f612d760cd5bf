"""Gives each buffer its offset in shared or local memory."""

from __future__ import annotations

from lanewise.ir.nodes import Buffer, Function
from lanewise.ir.source import CompileError

_REUSE = ". Arrays that are never in use together can share bytes, by lw.shared(..., reuses=other)"


def _rounded_up(offset: int, align: int) -> int:
    return -(-offset // align) * align


def _may_overlap(a: Buffer, b: Buffer) -> bool:
    """An mbarrier would have to be invalidated first, and is too small to be worth that."""
    return (a in b.reuses or b in a.reuses) and not (a.holds_mbarriers or b.holds_mbarriers)


def _pack(overlay: list[Buffer]) -> int:
    """Put each buffer at the lowest offset at which it meets only those that it may. Returns the bytes in all."""
    placed: list[Buffer] = []
    for buffer in sorted(overlay, key=lambda buffer: (-buffer.align, -buffer.nbytes)):
        buffer.offset = 0
        for other in sorted(placed, key=lambda other: other.offset):
            if not _may_overlap(buffer, other) and other.offset < buffer.offset + buffer.nbytes:
                buffer.offset = max(buffer.offset, _rounded_up(other.offset + other.nbytes, buffer.align))
        placed.append(buffer)
    return max(buffer.offset + buffer.nbytes for buffer in overlay)


def _alignment(overlay: list[Buffer]) -> int:
    return max(buffer.align for buffer in overlay)


def place_buffers(function: Function) -> None:
    """The most aligned go first, so that little is lost to padding."""
    ops = [op for op in function.body.walk() if op.kind == "allocate"]
    function.buffers = [op.attrs["buffer"] for op in ops]
    target = function.target
    ends = {"shared": 0, "local": 0}
    for overlay in sorted(function.overlays, key=_alignment, reverse=True):
        space = overlay[0].space
        start = _rounded_up(ends[space], _alignment(overlay))
        ends[space] = start + _pack(overlay)
        for buffer in overlay:
            buffer.offset += start
    for space, limit, owner in (("shared", target.shared_bytes, "block"), ("local", target.max_local_bytes, "thread")):
        if ends[space] > limit:
            largest = max(
                (op for op in ops if op.attrs["buffer"].space == space), key=lambda op: op.attrs["buffer"].nbytes
            )
            raise CompileError(
                f"{function.name} needs {ends[space]} bytes of {space} memory; "
                f"the limit on {target.name} is {limit} a {owner}",
                "make the buffers smaller; this is the largest" + _REUSE * (space == "shared"),
                largest.location,
            )
