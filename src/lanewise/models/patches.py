"""What `accelerate` leaves on a module: a `Patch` in place of its `forward`, or a `Note` on what became of it.

Each lives on its own module. So the module keeps its class, parameters and hooks, a copy of the model has its own
patches, and other models are untouched.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from types import MethodType
from typing import NamedTuple

import torch

from lanewise.models.reports import Entry
from lanewise.models.torch_internals import has_hooks, is_exporting

RECORD = "_lanewise"  # the module's attribute
INTERFACE_TALLY = "_lanewise_tally"  # another, for `attn_implementation="lanewise"`
SKIPPED = "it is in skip"
_REPLICATE = "_replicate_for_data_parallel"  # the method of a module
_PENDING_FLAGS = 256  # calls whose heads are summed at once


class Tally:
    """What became of a module's calls.

    A compiled program keeps only its latest call: it would be compiled again for each new value of a count.
    """

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._declined: Counter[str] = Counter()
        self._heads = 0
        self._flags: list[torch.Tensor] = []
        self._latest_path: str | None = None
        self._latest_reason: str | None = None
        self._latest_flags: torch.Tensor | None = None

    def ran(self, path: str) -> None:
        if not torch.compiler.is_compiling():
            self._calls[path] += 1
        elif _may_write():
            self._latest_path = path

    def declined(self, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self._declined[reason] += 1
        elif _may_write():
            self._latest_reason = reason

    def checked(self, is_exact: torch.Tensor) -> None:
        """Keeps INT8 attention's flags where they are, since reading them would wait for the GPU."""
        if torch.compiler.is_compiling():
            if _may_write():
                self._latest_flags = is_exact
        elif is_exact.is_cuda and torch.cuda.is_current_stream_capturing():
            self._latest_flags = is_exact
        else:
            self._heads += is_exact.numel()
            self._flags.append(is_exact)
            if len(self._flags) >= _PENDING_FLAGS:
                self._flags = [torch.cat([x.flatten().to(is_exact.device) for x in self._flags]).sum()]

    def entry(self, name: str, kind: str, detail: str) -> Entry:
        calls = self._calls + Counter(filter(None, [self._latest_path]))
        declined = self._declined + Counter(filter(None, [self._latest_reason]))
        latest = [] if self._latest_flags is None else [self._latest_flags]
        heads = self._heads + sum(x.numel() for x in latest)
        exact_heads = sum(int(x.sum()) for x in [*self._flags, *latest])
        return Entry(name, kind, detail, dict(calls), dict(declined), heads, exact_heads)


def _may_write() -> bool:
    """Exporting and gradient checkpointing allow no side effects."""
    return not (torch.is_grad_enabled() or is_exporting())


class Note(NamedTuple):
    kind: str
    detail: str
    is_replaced: bool = False


class Patch:
    """Stands in for a module's `forward`. A subclass's `__call__` hands the calls that it declines to `own`."""

    kind: str
    detail: str

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.tally = Tally()
        self.is_active = True
        self.earlier: Callable[..., object] | None = None
        """Another library's wrapper that was there first."""

    def own(self, /, *args: object, **kwargs: object) -> object:
        """The class's `forward` is looked up at each call, as it would be without the patch."""
        if self.earlier is None:
            return _class_forward(self.module)(self.module, *args, **kwargs)
        return self.earlier(*args, **kwargs)

    @property
    def forward(self) -> MethodType:
        """What the module holds. Dynamo tells other callables by identity, and would compile each block anew."""
        return MethodType(_forward_for(self.module.__class__), self)

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise NotImplementedError

    def install(self) -> None:
        self.earlier = vars(self.module)["forward"] if is_wrapped(self.module) else None
        vars(self.module).update({"forward": self.forward, RECORD: self, _REPLICATE: self.replica})

    def remove(self) -> None:
        """Under another library's wrapper it has to stay, and then only passes calls on."""
        self.is_active = False
        self._take_off(self.module)

    def replica(self) -> torch.nn.Module:
        """For `nn.DataParallel`, whose shallow copy would call the first module, with that one's weights."""
        replica = getattr(type(self.module), _REPLICATE)(self.module)
        self._take_off(replica)
        self.tally.declined("it is a replica of nn.DataParallel")
        return replica

    def _take_off(self, module: torch.nn.Module) -> None:
        attributes = vars(module)
        del attributes[RECORD], attributes[_REPLICATE]
        if _outermost_patch(module) is self:
            del attributes["forward"]
            if self.earlier is not None:
                attributes["forward"] = self.earlier

    @property
    def is_installed(self) -> bool:
        """Whether calls still reach it. Removing a hook that came first puts back the `forward` that the hook found."""
        if _outermost_patch(self.module) is self:
            return True
        return is_wrapped(self.module) and vars(self.module)["forward"] is not self.earlier

    def obstacle(self) -> str | None:
        """Why no call can run on it, as the model is now."""
        return None if self.is_installed else "its forward was since replaced; call accelerate again"


@functools.cache
def _forward_for(kind: type[torch.nn.Module]) -> Callable[..., object]:
    """It has the class's signature, which libraries read, and code of its own, whose recompilations Dynamo counts."""

    def forward(patch: Patch, /, *args: object, **kwargs: object) -> object:
        if torch.jit.is_tracing():  # for a program that has to run without Python
            patch.tally.declined("torch.jit.trace is on")
            return patch.own(*args, **kwargs)
        return patch(*args, **kwargs)

    forward.__code__ = forward.__code__.replace(co_name=f"forward_of_{kind.__name__}")
    vars(forward)["__wrapped__"] = kind.forward
    return forward


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _defines_forward(kind: type) -> bool:
    return "forward" in vars(kind)


def _class_forward(module: torch.nn.Module) -> Callable[..., object]:
    """Of a class that diffusers has allowed in graphs, Dynamo can read only the dictionary."""
    kind = type(module)
    forward: Callable[..., object] = kind.__dict__["forward"] if _defines_forward(kind) else kind.forward
    return forward


def _outermost_patch(module: torch.nn.Module) -> Patch | None:
    forward = vars(module).get("forward")
    return forward.__self__ if isinstance(forward, MethodType) and isinstance(forward.__self__, Patch) else None


def record_of(module: torch.nn.Module) -> Patch | Note | None:
    found: Patch | Note | None = vars(module).get(RECORD)
    return found


@contextlib.contextmanager
def switched_off(model: torch.nn.Module) -> Iterator[None]:
    """Its patches pass every call on, and count none."""
    patches = [x for x in map(record_of, model.modules()) if isinstance(x, Patch) and x.is_active]
    for patch in patches:
        patch.is_active = False
    try:
        yield
    finally:
        for patch in patches:
            patch.is_active = record_of(patch.module) is patch


def is_wrapped(module: torch.nn.Module) -> bool:
    """Whether another library has given it a `forward`, as offloading and caching do."""
    forward = module.forward  # read first, or Dynamo would not watch for a later wrapper
    if "forward" not in vars(module):
        return False
    if patch := _outermost_patch(module):
        return patch.earlier is not None
    return getattr(forward, "__func__", None) is not _class_forward(module)


def is_bare(module: torch.nn.Module) -> bool:
    """Whether a call of it runs nothing but its class's code or ours."""
    return not is_wrapped(module) and not has_hooks(module)
