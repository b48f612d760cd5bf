"""What an instruction record is made of.

A record is one decorated function. Its signature and docstring are those of the Python call; its body validates the
modifiers and returns the `Form` of that variant: text, operands, effects and model. The front end, the code generator
and the simulator know nothing else about an instruction.

    @instruction("sm_90+")
    def fence_example(scope: str = "cta") -> Form:
        require_one_of("scope", scope, ("cta", "gpu"))
        return Form(f"fence.acq_rel.{scope};", syncs=(Sync("fence", scope, "acq_rel"),))
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, ParamSpec

from lanewise.ir import dispatch
from lanewise.ir.source import CompileError
from lanewise.ir.targets import Target
from lanewise.ir.types import DType

P = ParamSpec("P")

SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERS = ("relaxed", "acquire", "release", "acq_rel")


@dataclass(frozen=True)
class Access:
    """What an instruction does to the memory behind one operand, for the compiler and the checker.

    - `kind` is "read", "write", "atomic", "modify" to read and write but not atomically, or "none".
    - `space` is "global", "shared", "local", or "cluster", which also admits the block's own shared memory.
    - `nbytes` runs from the operand's first byte to its last, and `align` is what its address must be a multiple of.
    - `order` is "weak", "relaxed", "acquire", "release" or "acq_rel", and `scope` "cta", "cluster", "gpu" or "sys".
    - `completion` makes it asynchronous, until a wait for that queue: "cp.async", "cp.async.bulk" or "wgmma".
    - `proxy` is "async" for what needs `nv.fence_proxy_async` after ordinary accesses, and "tensormap" for the read of
      a tensor map in memory.
    - `chain` names asynchronous accesses of one thread that happen in order, with no fence or wait between.
    - `coherent=False` is a read through a cache that does not see this kernel's writes.
    """

    kind: Literal["read", "write", "modify", "atomic", "none"]
    space: str
    _: KW_ONLY
    nbytes: int = 0  # 0 if only the model can tell
    align: int = 1
    order: str = "weak"
    scope: str = "cta"
    completion: str | None = None  # a record whose model signals a barrier may also say "mbarrier"
    proxy: Literal["generic", "async", "tensormap"] = "generic"
    chain: str = ""
    coherent: bool = True

    def __post_init__(self) -> None:
        require_one_of("proxy", self.proxy, ("generic", "async", "tensormap"))


class BarrierAccess(Access):
    """To an mbarrier, whose model tells the machine what becomes of its phases."""


@dataclass(frozen=True)
class Sync:
    """An ordering effect. `on` names the barrier operand, the kind of hardware barrier or the queue."""

    kind: Literal["arrive", "wait", "fence", "commit", "drain"]
    scope: str = "cta"
    order: str = "relaxed"
    on: str = ""
    pending: int = 0  # a drain leaves this many of the newest groups unfinished
    reads_only: bool = False  # a drain that waits for the groups' reads, but not for their writes


@dataclass(frozen=True, eq=False)
class Register:
    """An operand that is a number. A Python number is converted; a run-time value must fit `dtype`."""

    value: Any
    dtype: DType
    length: int = 0
    describes: Access | None = None  # the shared memory that it is a descriptor of


@dataclass(frozen=True, eq=False)
class Memory:
    """An operand that is the first byte of a tensor, a tensor map, or the registers of a `lw.local` tensor."""

    value: Any
    access: Access
    buffer_align: int = 1  # the shared buffer that it lies in is placed at a multiple of this


@dataclass(frozen=True, eq=False)
class Form:
    """One variant of an instruction.

    `text` is PTX in which `$name` stands for an operand or a result, or with `is_cpp` a C++ expression.
    `model(machine, **operands)` gets arrays with a leading lane axis for registers and `Cells` for memory, and returns
    the results. With `together`, the rows are whole warps or warpgroups in order. `until(machine, **operands)`
    then says which lanes may go on; the others wait.
    """

    text: str
    operands: dict[str, Register | Memory] = field(default_factory=dict)
    results: dict[str, DType | tuple[DType, int]] = field(default_factory=dict)  # a pair is a vector
    model: Callable[..., Any] | None = None
    until: Callable[..., Any] | None = None
    syncs: tuple[Sync, ...] = ()
    members: str | None = None  # the operand with the mask of the warp's lanes that execute it together
    together: int = 0  # or this many threads, a whole warp or warpgroup, all execute it at once
    gathers: str = ""  # or a warp's running lanes first await one another, at any lines that have this kind of barrier
    polls: bool = False  # its result can change with what other threads do
    volatile: bool = False  # it has an effect that is not declared as an access or an ordering
    elementwise: bool = False  # vector operands repeat it for each element
    is_cpp: bool = False
    needs_cluster: bool = False  # of more than one block
    cta_group: int = 0  # of a tcgen05 instruction: the blocks that it works in, which is the same all through a kernel
    highest_rank: int = 0  # of the cluster's blocks that it is known to reach
    targets: str = "sm_75+"  # of this variant, where that is narrower than the record's
    alternatives: dict[str, str] = field(default_factory=dict)  # targets on which another text is used

    @property
    def accesses(self) -> dict[str, Access]:
        declared = {name: o.access if isinstance(o, Memory) else o.describes for name, o in self.operands.items()}
        return {name: access for name, access in declared.items() if access and access.kind != "none"}

    @property
    def pure(self) -> bool:
        return not (self.accesses or self.syncs or self.members or self.together or self.polls or self.volatile)

    def text_for(self, target: Target) -> str:
        return next((text for targets, text in self.alternatives.items() if target.matches(targets)), self.text)


class Instruction(Generic[P]):
    """A record. Calling it inside a kernel issues the instruction."""

    __name__: str
    namespace = "nv."  # how messages lead up to its name

    def __init__(self, describe: Callable[P, Form], targets: str) -> None:
        self.describe = describe
        self.targets = targets
        functools.update_wrapper(self, describe)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        return dispatch.frontend.issue(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<instruction {self.__name__}>"


def instruction(targets: str = "sm_75+") -> Callable[[Callable[P, Form]], Instruction[P]]:
    return lambda describe: Instruction(describe, targets)


def require(condition: object, message: str, fix: str = "") -> None:
    if not condition:
        raise CompileError(message, fix)


def require_one_of(name: str, value: object, options: Collection[object]) -> None:
    constant = isinstance(value, int | str | DType | None)
    listed = ", ".join(map(repr, options))
    require(constant and value in options, f"{name} must be known while compiling and one of {listed}; found {value!r}")


def require_between(name: str, value: object, lowest: int, highest: int, *, constant: bool = False) -> None:
    """Check a Python number. A run-time value passes unless `constant`."""
    valid = lowest <= value <= highest if isinstance(value, int) else not constant
    kind = "a compile-time integer " if constant else ""
    require(valid, f"{name} must be {kind}from {lowest} to {highest}; found {value!r}")


def constant_of(value: Any) -> int | None:
    """The integer that an operand is known to be while compiling."""
    return value if isinstance(value, int) else getattr(getattr(value, "_node", None), "known", None)


def space_of(name: str, tensor: Any, allowed: Collection[str]) -> str:
    space = getattr(tensor, "space", None)
    found = f"one in {space} memory" if space else f"{tensor!r}"
    fix = "" if space else "to name one element, slice it (t[i:i + 1]) or write t.at(i)"
    require(space in allowed, f"{name} must be a tensor in {' or '.join(allowed)} memory; found {found}", fix)
    return str(space)


def scope_targets(scope: str) -> str:
    return "sm_90+" if scope == "cluster" else "sm_75+"


PTX_SPACES = {"global": "global", "shared": "shared", "cluster": "shared::cluster"}
