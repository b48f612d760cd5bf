"""One declaration for an operator, from which its checks, `out=` and all that PyTorch needs are derived.

    @operator(in_place="x", rows=("x",))
    def scale(x: AnyArray, factor: float = 2.0, *, out: AnyArray | None = None) -> AnyArray:
        require_array("x", x, FLOATS)
        return output(out, x.shape, x.dtype, like=x)

    @implementation(scale)
    def _launch_scale(x: lw.Array, factor: float, result: lw.Array) -> None: ...

    @backward(scale)
    def _scale_gradients(grad: AnyArray, factor: float) -> dict[str, AnyArray]:
        return {"x": scale(grad, factor)}

The annotations give the type checks and the custom op's schema. The body makes the other checks and the results. It
reads only shapes and types, so it is the op's fake too; see `common.results`. The functions that follow take what they
need by name. `ops.pytorch` builds the custom ops, and is loaded when PyTorch first has to see a call.
"""

from __future__ import annotations

import enum
import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from types import NoneType, UnionType
from typing import NamedTuple, TypeVar, cast

import numpy as np

import lanewise as lw
from lanewise.ops.common.checks import require_separate
from lanewise.ops.common.results import AnyArray

Function = TypeVar("Function", bound=Callable[..., object])
DTypeLike = typing.Annotated[object, "a type, named as Lanewise, NumPy or PyTorch names it"]
_HUGE = 10**308  # larger integers have no float
DTYPES = {
    name: dtype for dtype in vars(lw).values() if isinstance(dtype, lw.DType) for name in (dtype.name, dtype.numpy.name)
}


class Kind(enum.Enum):
    """What an annotation can be. The value is its name in a schema."""

    ARRAY = "Tensor"
    ARRAYS = "Tensor[]"
    FLOAT = "float"
    BOOL = "bool"
    STR = "str"
    SIZE = "SymInt"
    SHAPE = "SymInt[]"
    DTYPE = "ScalarType"


_KINDS: dict[object, Kind] = {
    AnyArray: Kind.ARRAY,
    tuple[AnyArray, ...]: Kind.ARRAYS,  # type: ignore[valid-type]
    float: Kind.FLOAT,
    bool: Kind.BOOL,
    str: Kind.STR,
    int: Kind.SIZE,
    tuple[int, ...]: Kind.SHAPE,
    DTypeLike: Kind.DTYPE,
}


class Annotation(NamedTuple):
    kind: Kind
    is_optional: bool

    @classmethod
    def of(cls, hint: object) -> Annotation:
        options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, UnionType) else (hint,)
        return cls(_KINDS[options[0]], NoneType in options)

    @property
    def ready_types(self) -> set[type]:
        """Those that `converted` leaves as they are."""
        own = {lw.Array if hint is AnyArray else hint for hint, kind in _KINDS.items() if kind is self.kind}
        return {x for x in own if isinstance(x, type)} | ({NoneType} if self.is_optional else set())


def converted(name: str, value: object, annotation: Annotation, array_type: type) -> object:
    """An argument as its annotation has it: a Python number or flag, or one of our types."""
    kind, is_optional = annotation
    if value is None and is_optional:
        return None
    if kind is Kind.ARRAY and not isinstance(value, array_type):
        raise TypeError(f"{name} must be an array; found a {type(value).__name__}")
    if kind is Kind.FLOAT:
        if not isinstance(value, (int, float, np.integer, np.floating)):
            raise TypeError(f"{name} must be a number; found a {type(value).__name__}")
        return float(max(min(value, _HUGE), -_HUGE) if isinstance(value, int) else value)
    if kind is Kind.BOOL:
        if not isinstance(value, (int, np.bool_)):
            raise TypeError(f"{name} must be True or False; found a {type(value).__name__}")
        return bool(value)
    if kind is Kind.SIZE:
        if not (isinstance(value, int) or hasattr(value, "__index__")):
            raise TypeError(f"{name} must be an integer; found a {type(value).__name__}")
        return int(value) if isinstance(value, (bool, np.integer)) else value  # a symbol stays one
    if kind is Kind.STR and not isinstance(value, str):
        raise TypeError(f"{name} must be a string; found a {type(value).__name__}")
    if kind is Kind.DTYPE:
        if isinstance(value, lw.DType):
            return value
        spelled = str(value.__name__ if isinstance(value, type) else value).removeprefix("torch.")
        if spelled not in DTYPES:
            raise TypeError(f"{name} must be a type such as lw.f32; found {value!r}")
        return DTYPES[spelled]
    return value


def picker(places: Sequence[int]) -> Callable[[tuple[object, ...]], tuple[object, ...]]:
    """`itemgetter`, but giving a tuple for one place or none too."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class ByName:
    """A function that is given those of the available values that its parameters name. The rest keep their defaults."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters
        self.names = tuple(parameters)
        self._defaults = [parameter.default for parameter in parameters.values()]

    def __call__(self, available: Mapping[str, object]) -> object:
        return self._function(*map(available.get, self.names, self._defaults))

    def by_position(self, available: Sequence[str]) -> Callable[[tuple[object, ...]], object]:
        """The same function of a tuple with a value for each of these names, which is quicker than a dictionary."""
        function, defaults = self._function, tuple(self._defaults)
        places = {name: len(available) + i for i, name in enumerate(self.names)} | {
            x: i for i, x in enumerate(available)
        }
        pick = picker([places[name] for name in self.names])
        return lambda values: function(*pick(values + defaults))


class Backward(NamedTuple):
    gradients: ByName
    saves: ByName | None
    is_differentiable: bool


@dataclass
class Operator:
    name: str
    declaration: Callable[..., object]
    in_place: str | None
    mutates: tuple[str, ...]
    autocast: tuple[str, ...]
    promises: Mapping[str, str]
    rows: tuple[str, ...]
    int_flags: tuple[str, ...]
    later: tuple[str, ...]
    implementation: ByName = field(init=False)
    backward: Backward | None = None

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(self.declaration, include_extras=True)
        returned = hints.pop("return")
        self.parameters = {name: Annotation.of(hint) for name, hint in hints.items()}
        self.returns_tuple = typing.get_origin(returned) is tuple
        results = typing.get_args(returned) if self.returns_tuple else () if returned is NoneType else (returned,)
        self.results = tuple(map(Annotation.of, results))
        self.later_defaults = {
            name: inspect.signature(self.declaration).parameters[name].default for name in self.later
        }

    def host_function(self, signature: inspect.Signature) -> Callable[..., object]:
        """The function for `lw.operator`. An `out` that the signature lacks is None."""

        names = tuple(signature.parameters)
        absent = dict.fromkeys(self.parameters)
        ready_types = {name: x.ready_types for name, x in self.parameters.items()}

        def run(*args: object, **kwargs: object) -> object:
            values = absent | dict(zip(names, args, strict=False)) | kwargs
            for name, value in values.items():
                if type(value) not in ready_types[name]:
                    values[name] = converted(name, value, self.parameters[name], lw.Array)
            result = self.declaration(**values)
            if isinstance(out := values.get("out"), lw.Array):
                inputs = {name: x for name, x in values.items() if isinstance(x, lw.Array) and name != "out"}
                require_separate(out, inputs, self.in_place)
            self.implementation(values | {"result": result})
            return result

        functools.update_wrapper(run, self.declaration)
        vars(run)["__signature__"] = signature
        positional = [x for x in signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        run.__defaults__ = tuple(x.default for x in positional if x.default is not x.empty)
        run.__kwdefaults__ = self.declaration.__kwdefaults__
        run.__name__ = self.name
        return run


OPERATORS: dict[str, Operator] = {}


def operator(
    *,
    name: str | None = None,
    in_place: str | None = None,
    mutates: tuple[str, ...] = (),
    autocast: tuple[str, ...] = (),
    promises: Mapping[str, str] | None = None,
    rows: tuple[str, ...] = (),
    int_flags: tuple[str, ...] = (),
    later: tuple[str, ...] = (),
) -> Callable[[Function], Function]:
    """Declare an operator. `name` is its custom op's, by default the function's. The rest name its parameters.

    `in_place` is the input that `out` may be, and `mutates` the arrays that it writes; it then has no gradients.
    `autocast` has the arrays that take autocast's type, and `promises` the flag to clear if one of those is replaced.
    `rows` are the arrays whose rows it treats apart, which may then be sharded or jagged. `int_flags` are the flags
    that decide which results there are: they are ints in the schema, because DTensor's cache ignores bools.
    `later` are the parameters that came after a release: the schema has their defaults, for programs saved before.
    """

    def declare(declaration: Function) -> Function:
        op_name = name or declaration.__name__
        found = Operator(op_name, declaration, in_place, mutates, autocast, promises or {}, rows, int_flags, later)
        OPERATORS[op_name] = found

        def through_pytorch(*args: object, **kwargs: object) -> object:
            # `torch.compile` really runs an import, so it can come first.
            from lanewise.ops.pytorch import call, may_have_dtensors

            if may_have_dtensors():
                import lanewise.ops.pytorch.sharding  # noqa: F401
            return call(op_name, args, kwargs)

        def attacher(*arguments: object) -> Callable[..., object] | None:
            import lanewise.ops.pytorch as pytorch

            return pytorch.OPS[op_name].attacher(arguments)

        direct = lw.operator(found.host_function(inspect.signature(declaration)))
        public = lw.with_custom_op(direct, through_pytorch, autocast=bool(autocast), attacher=attacher)
        return cast(Function, public)

    return declare


def implementation(of: Callable[..., object]) -> Callable[[Function], Function]:
    """The function that launches an operator's kernels. It may take the checked arguments, and the `result`."""

    def register(function: Function) -> Function:
        OPERATORS[of.__name__].implementation = ByName(function)
        return function

    return register


def backward(
    of: Callable[..., object],
    *,
    saves: Callable[..., Mapping[str, object]] | None = None,
    is_differentiable: bool = False,
) -> Callable[[Function], Function]:
    """The function that gives an operator's gradients, by their inputs' names. Only what it takes is saved.

    It may take `grad`; `needs`, the names whose gradients are wanted; the arguments; and the arrays that `saves`
    returns, which runs in the forward pass and may take the arguments and the `result`. With several results `grad` is
    a tuple, with None for each that went unused. `is_differentiable` says that the function has gradients in its turn.
    """

    def register(function: Function) -> Function:
        OPERATORS[of.__name__].backward = Backward(ByName(function), saves and ByName(saves), is_differentiable)
        return function

    return register
