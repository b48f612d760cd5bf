"""Finds the instruction that the assembler refuses, since its log names only a line that nobody wrote."""

from __future__ import annotations

import bisect

from lanewise.codegen import clang, cpp, nvrtc
from lanewise.ir.nodes import Function
from lanewise.ir.source import CompileError


def blame(function: Function) -> CompileError | None:
    """Bisect over the instructions, leaving out the text of the later ones. None if no instruction is at fault."""
    calls = [op for op in function.body.walk() if op.kind == "call" and not op.attrs["form"].is_cpp]
    texts = [op.attrs["form"].text_for(function.target) for op in calls]
    distinct = list(dict.fromkeys(texts))
    reasons = {}

    build, manual = (clang.build, "AMD's") if function.target.is_amd else (nvrtc.build, "the PTX")

    def is_refused(count: int) -> bool:
        without = {op for op, text in zip(calls, texts, strict=True) if text in distinct[count:]}
        try:
            build(cpp.generate(function, without), function.target)
        except nvrtc.Refusal as refusal:
            reasons[count] = refusal.reasons
        return count in reasons

    count = bisect.bisect_left(range(len(distinct) + 1), True, key=is_refused)
    if not 0 < count <= len(distinct):
        return None
    text = distinct[count - 1]
    message = f"`{text}` does not assemble for {function.target.name}: {'; '.join(reasons[count])}"
    fix = f"check the template, and the types of its operands, against {manual} manual"
    return CompileError(message, fix, calls[texts.index(text)].location)
