"""`lw.asm`: an instruction record made from a PTX template, a signature and a NumPy function."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np

from lanewise.frontend.intrinsics.instructions import is_dense
from lanewise.frontend.scalars.values import Value, Vector, is_weak, length_of
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.nodes import Array
from lanewise.ir.source import CompileError, Location
from lanewise.ir.targets import TARGETS
from lanewise.ir.types import DType, bool_, u8, u16, u32
from lanewise.isa.machine import Machine
from lanewise.isa.record import (
    ORDERS,
    SCOPES,
    Access,
    Form,
    Instruction,
    Memory,
    Register,
    Sync,
    require,
    require_one_of,
)

_TYPES = "lw.f32 or another type, lw.Vector[type, n]"


class _Type(NamedTuple):
    """A scalar, a vector or the elements of a tensor."""

    dtype: DType
    length: int = 0
    is_tensor: bool = False

    @property
    def bits(self) -> int:
        return self.dtype.bits * max(self.length, 1)

    @property
    def is_packed(self) -> bool:
        return self.length > 0 and self.dtype.bits < 32 and not self.is_tensor

    @property
    def in_registers(self) -> tuple[DType, int]:
        """Narrow elements share registers, as PTX's packed types do."""
        if not self.is_packed:
            return self.dtype, self.length
        return (u16, 1) if self.bits == 16 else (u32, self.bits // 32)


def _parse(name: str, annotation: Any) -> _Type:
    origin = get_origin(annotation)
    parts = get_args(annotation)
    if isinstance(annotation, DType):
        found = _Type(annotation)
    else:
        is_valid = origin in (Tensor, Vector) and [type(part) for part in parts] == [DType, int] and parts[1] > 0
        require(is_valid, f"{name} must be annotated as {_TYPES}, lw.Tensor[type, n] or lw.Const; found {annotation!r}")
        found = _Type(parts[0], parts[1], origin is Tensor)
    fits = found.bits == 16 or found.bits % 32 == 0 if found.dtype is not bool_ else not found.length
    problem = f"{name} must fill a register of 16 bits or registers of 32 or 64, or be one bool_"
    require(found.dtype.bits >= 8 and (fits or found.is_tensor), problem, "pass its bits in a wider type")
    return found


def _results(annotation: Any) -> dict[str, _Type]:
    if annotation is None:
        return {}
    several = get_origin(annotation) is tuple
    annotations = {f"out{i}": x for i, x in enumerate(get_args(annotation))} if several else {"out": annotation}
    results = {name: _parse("a result", x) for name, x in annotations.items()}
    require(not any(x.is_tensor for x in results.values()), f"a result must be {_TYPES} or a tuple of those")
    return results


def _access(name: str, kind: _Type, access: Access | None) -> Access:
    if not isinstance(access, Access):
        raise CompileError(f"effects must have an lw.Access for the tensor {name}; found {access!r}")
    require_one_of(f"the kind of {name}'s access", access.kind, ("read", "write", "modify", "atomic", "none"))
    require_one_of(f"the space of {name}", access.space, ("global", "shared", "cluster", "local"))
    require_one_of(f"the order of {name}'s access", access.order, ("weak", *ORDERS))
    require_one_of(f"the scope of {name}'s access", access.scope, SCOPES)
    require_one_of(f"the alignment of {name}", access.align, [2**n for n in range(11)])
    nbytes = kind.bits // 8
    is_local = access.space == "local"
    require(access.nbytes in (0, nbytes), f"{name} has {nbytes} bytes, but its access declares {access.nbytes}")
    is_accessed = nbytes % 4 == 0 and access.kind in ("read", "write", "modify")
    require(is_accessed or not is_local, f"{name} is local, so it must be whole registers that are read or written")
    order = "relaxed" if (access.kind, access.order) == ("atomic", "weak") else access.order
    return replace(access, nbytes=nbytes, align=max(access.align, kind.dtype.itemsize, 4 * is_local), order=order)


def _sync(given: Any) -> Sync:
    is_valid = isinstance(given, Sync) or (isinstance(given, tuple) and 1 <= len(given) <= 5)
    require(is_valid, f"each of syncs must be a tuple (kind, scope, order, on, pending); found {given!r}")
    sync = given if isinstance(given, Sync) else Sync(*given)
    require_one_of("the kind of a sync", sync.kind, ("arrive", "wait", "fence", "commit", "drain"))
    require_one_of("the scope of a sync", sync.scope, ("warp", *SCOPES))
    require_one_of("the order of a sync", sync.order, (*ORDERS, "sc"))
    return sync


def _has_model(function: Callable[..., Any]) -> bool:
    """Not if its body is `...`. Without its source, that cannot be told from any other body that does nothing."""
    try:
        last = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].body[-1]  # type: ignore[attr-defined]
    except (OSError, SyntaxError):
        return any(step.opname.startswith("LOAD_") and step.argval is not None for step in dis.Bytecode(function))
    return not (isinstance(last, ast.Expr) and isinstance(last.value, ast.Constant) and last.value.value is ...)


class _Asm(Instruction[...]):
    namespace = ""

    def __init__(self, function: Callable[..., Any], template: Form, effects: Mapping[str, Access] | None) -> None:
        self._function = function
        self._signature = inspect.signature(function)
        super().__init__(functools.wraps(function)(functools.partial(self._describe)), template.targets)
        annotations = inspect.get_annotations(function, eval_str=True)
        self._constants = [name for name, x in annotations.items() if hasattr(x, "__metadata__")]  # lw.Const
        names = [name for name in self._signature.parameters if name not in self._constants]
        self._types = {name: _parse(name, annotations.get(name)) for name in names}
        self._results = _results(annotations.get("return"))
        self._is_tuple = "out0" in self._results
        self._has_model = _has_model(function)
        tensors = {name: kind for name, kind in self._types.items() if kind.is_tensor}
        self._accesses = {name: _access(name, kind, (effects or {}).get(name)) for name, kind in tensors.items()}
        for name in effects or ():
            require(name in tensors, f"effects names {name!r}, which is not a lw.Tensor parameter")
        self._check_names(template.text)
        self._template = replace(
            template,
            results={name: kind.in_registers for name, kind in self._results.items()},
            polls=bool(self._results) and any(access.order != "weak" for access in self._accesses.values()),
            volatile=effects is None or any(access.kind == "none" for access in self._accesses.values()),
        )

    def _check_names(self, text: str) -> None:
        known = [*self._results, *self._signature.parameters]
        used = re.findall(r"\$(\w*)", text)
        require(
            len(set(known)) == len(known), "a parameter cannot have the name of a result: out, out0, out1 and so on"
        )
        for name in used:
            require(name in known, f"the template names ${name}; there are {', '.join(f'${x}' for x in known)}")
        for name in self._results:
            require(name in used, f"the template must write the result ${name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = super().__call__(*args, **kwargs)
        values = zip(given if len(self._results) > 1 else [given], self._results.values(), strict=False)
        results = tuple(value.view(kind.dtype) if kind.is_packed else value for value, kind in values)
        return results if self._is_tuple else next(iter(results), None)

    def _operand(self, name: str, value: Any) -> Register | Memory:
        kind = self._types[name]
        if kind.is_tensor:
            fits = isinstance(value, Tensor) and value.dtype is kind.dtype and is_dense(value)
            wanted = f"{kind.length} adjacent {kind.dtype} elements"
            require(fits and value.size == kind.length, f"{name} must be a tensor of {wanted}; found {value!r}")
            return Memory(value, self._accesses[name])
        if kind.is_packed:
            fits = isinstance(value, Value) and not is_weak(value) and (value.dtype, length_of(value)) == kind[:2]
            require(fits, f"{name} must be a vector of {kind.length} {kind.dtype} elements; found {value!r}")
            value = value.view(kind.in_registers[0])
        return Register(value, *kind.in_registers)

    def _describe(self, *args: Any, **kwargs: Any) -> Form:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        constants = {name: bound.arguments[name] for name in self._constants}
        for name, value in constants.items():
            require(isinstance(value, int | str), f"{name} must be a compile-time integer or string; found {value!r}")
        spelled = {name: f"{value:d}" if isinstance(value, int) else value for name, value in constants.items()}
        text = re.sub(r"\$(\w+)", lambda match: spelled.get(match[1], match[0]), self._template.text)
        operands = {name: self._operand(name, bound.arguments[name]) for name in self._types}
        return replace(self._template, text=text, operands=operands, model=functools.partial(self._model, constants))

    # The simulator's side

    def _model(self, constants: dict[str, Any], machine: Machine, /, **operands: Any) -> Any:
        if not self._has_model:
            machine.report("unchecked", f"{self.__name__} has no model, so what it does is unknown")
        count = len(machine.lane)
        atomics = [operands[name] for name, access in self._accesses.items() if access.kind == "atomic"]
        results = [np.zeros((count, max(x.length, 1)), x.dtype.numpy) for x in self._results.values()]
        for rows in machine.turns(atomics) if atomics else [np.arange(count)]:
            arrays = {name: self._array(name, operands[name], rows) for name in self._types}
            if self._has_model:
                self._keep(self._function(**arrays, **constants), results, rows)
            for name, access in self._accesses.items():
                if access.kind in ("write", "modify", "atomic"):
                    operands[name].among(rows).write(arrays[name])
        for sync in self._template.syncs:
            if sync.kind == "commit":
                machine.commit(sync.on)
            elif sync.kind == "drain":
                machine.drain(sync.on, sync.pending, sync.reads_only)
        kinds = self._results.values()
        held = [x.view(k.in_registers[0].numpy) if k.length else x[:, 0] for x, k in zip(results, kinds, strict=True)]
        return held[0] if len(held) == 1 else tuple(held)

    def _array(self, name: str, operand: Any, rows: Array) -> Array | None:
        """A copy, so that the model can change nothing but what it declares."""
        kind = self._types[name]
        if not kind.is_tensor:
            return np.ascontiguousarray(operand[rows]).view(kind.dtype.numpy)
        effect = self._accesses[name].kind
        if effect == "none":
            return None
        unwritten = effect == "write"
        octets = np.full((len(rows), kind.bits // 8), 0xFF, np.uint8) if unwritten else operand.among(rows).read(u8)
        octets.flags.writeable = effect != "read"
        return octets.view(kind.dtype.numpy)

    def _keep(self, returned: Any, results: list[Array], rows: Array) -> None:
        values = returned if self._is_tuple else [returned] * (returned is not None)
        if not isinstance(values, tuple | list) or len(values) != len(results):
            raise TypeError(f"the model of {self.__name__} must return what its annotation says; found {returned!r}")
        for value, result, kind in zip(values, results, self._results.values(), strict=True):
            (result if kind.length else result[:, 0])[rows] = value


def asm(
    template: str,
    *,
    targets: str = "sm_75+",
    effects: Mapping[str, Access] | None = None,
    syncs: Sequence[tuple[Any, ...] | Sync] = (),
    together: int = 0,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function an instruction. Its signature gives the operands and results, and its body is the NumPy model.

    In the PTX `template`, `$name` is a parameter and `$out` the result, or `$out0`, `$out1` and so on. `effects` has
    an `Access` for each tensor; `{}` declares a pure instruction, which may be moved or dropped. `syncs` are its
    ordering effects. With `together`, 32, 64 or 128 threads execute it at once, and are adjacent rows of the model.
    For AMD `targets` the template is their assembly, and every operand is in vector registers.
    """
    if not isinstance(template, str):
        raise TypeError('lw.asm takes the PTX first: @lw.asm("...", effects=...)')

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            names = targets.split()
            is_known = names and all(name in TARGETS or re.fullmatch(r"sm_\d+\+", name) for name in names)
            require(is_known, f'targets must be names such as "sm_80+" or "sm_90a"; found {targets!r}')
            require_one_of("together", together, (0, 32, 64, 128))
            atomic = any(getattr(access, "kind", None) == "atomic" for access in (effects or {}).values())
            require(not (together and atomic), "lanes that take turns at an atomic cannot execute together")
            form = Form(template, syncs=tuple(map(_sync, syncs)), together=together, targets=targets)
            return _Asm(function, form, effects)
        except CompileError as error:
            place = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
            raise CompileError(f"{function.__name__}: {error.message}", error.fix, place) from None

    return decorate
