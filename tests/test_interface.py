"""Holds the public interface to `interface.txt`. `python tests/test_interface.py` rewrites that file."""

import ast
import importlib
import inspect
import re
import textwrap
import typing
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import get_origin

import pytest
import typer

import lanewise as lw
import pytest_lanewise
from lanewise import cli

SNAPSHOT = Path(__file__).with_name("interface.txt")
HEADING = "# The public interface. `python tests/test_interface.py` rewrites this file.\n"
MODULES = ["lanewise", *(f"lanewise.{name}" for name in ("layout", "ops", "nn", "nv", "amd", "random"))]
# Users are handed these and use their members, but need not name their classes.
HANDED_OUT = {
    "<thread_idx>": "lanewise.frontend.intrinsics.threads.Axes",
    "<grid>": "lanewise.tiles.grid.Grid",
    "<indices>": "lanewise.frontend.intrinsics.indices.Indices",
    "<places>": "lanewise.tiles.tile.places.Places",
    "<TensorMap>": "lanewise.frontend.tensors.tensor_map.MappedArray",
    "<box>": "lanewise.frontend.tensors.tensor_map.Box",
    "<tensor_memory>": "lanewise.tiles.tmem.tensor_memory.TensorMemory",
    "<report>": "lanewise.models.reports.Report",
    "<entry>": "lanewise.models.reports.Entry",
    "<simulate>": "lanewise.runtime.watchers.simulation.Run",
    "<cost>": "lanewise.sim.costs.Cost",
    "<span>": "lanewise.runtime.watchers.trace_events.Span",
    "<timeline>": "lanewise.runtime.watchers.timeline.Timeline",
}
NOT_CALLED = {
    *("Array Compiled DType Exported Finding Group Kernel Launch Tensor Value Vector".split()),
    *("CompileError HazardError LayoutError PrequantizedInt8Attention".split()),
}
OPAQUE = {"PrequantizedInt8Attention"}
OPERATORS = """getitem setitem len iter enter exit neg abs invert lt add sub mul truediv floordiv mod divmod pow and or
xor lshift rshift""".split()


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("lanewise")


def spelled(default):
    """As Python text, which is the same in every version."""
    text = repr(default.value if isinstance(default, Enum) else default)
    return "..." if "<" in text or "Path(" in text else text


def signature(function, is_method=False):
    """The names, kinds and defaults of the parameters."""

    class Text(str):
        __repr__ = str.__str__

    parameters = [
        x.replace(annotation=x.empty, default=x.default if x.default is x.empty else Text(spelled(x.default)))
        for x in list(inspect.signature(function).parameters.values())[is_method:]
    ]
    return str(inspect.Signature(parameters))


def members(kind):
    """What our own classes give an instance, by name. A plain attribute is None."""
    found = {}
    for owner in reversed([owner for owner in kind.__mro__ if is_ours(owner)]):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        for node in ast.walk(definition):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                found.setdefault(node.attr)
        found |= {node.target.id: None for node in definition.body if isinstance(node, ast.AnnAssign)}
        found |= {name: x for name, x in vars(owner).items() if name not in getattr(owner, "_fields", ())}
    special = {f"__{name}__" for name in (*OPERATORS, "call")}
    return {name: found[name] for name in sorted(found) if name in special or not name.startswith("_")}


def is_method(member):
    return callable(member) and not inspect.isclass(member)


def class_lines(path, kind):
    is_called = kind.__name__ not in NOT_CALLED and path not in HANDED_OUT
    has_constructor = any({"__init__", "__new__"} & vars(owner).keys() for owner in kind.__mro__ if is_ours(owner))
    base = next(owner for owner in kind.__mro__ if not is_ours(owner))
    yield path + (signature(kind) if is_called and has_constructor else "") + "  # class"
    if base not in (object, tuple) and base.__name__ != "Generic":
        yield f"{path}.__base__  # {base.__name__}"
    for name, member in {} if kind.__name__ in OPAQUE else members(kind).items():
        if (name.strip("_") in OPERATORS and name.startswith("__")) or not is_method(member):
            yield f"{path}.{name}"
        else:
            yield f"{path}.{name}{signature(getattr(kind, name), not isinstance(member, staticmethod))}"


def public_objects():
    for module in map(importlib.import_module, MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in sorted(module.__all__))
    for path, place in HANDED_OUT.items():
        module, _, name = place.rpartition(".")
        yield path, getattr(importlib.import_module(module), name)


def python_lines():
    for path, thing in public_objects():
        if inspect.isclass(thing):
            yield from class_lines(path, thing)
        else:
            yield path + (signature(thing) if is_function(thing) else "")


def is_function(thing):
    return callable(thing) and is_ours(thing) and not isinstance(thing, lw.DType) and not get_origin(thing)


def choices(hint):
    if isinstance(hint, type(Enum)):
        return [item.value for item in hint]
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def command_lines(path, command):
    yield path
    hints = typing.get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    for x in command.params:
        name = f"argument {arguments.index(x) + 1}" if x in arguments else " ".join((*x.opts, *x.secondary_opts))
        details = ["required" if x.required else f"default {spelled(x.default)}"]
        details += ["repeats"] * (x.multiple or x.nargs == -1)
        yield f"{path} {name}  # {', '.join(details)}"
        yield from (f"{path} {name} {choice}" for choice in choices(hints.get(x.name)))
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{path} {name}", inner)


def plugin_lines():
    found = []

    def addoption(flag, action="store", default=None, **_):
        found.append(f"$ pytest {flag}  # {action}, default {default}")

    def addini(name, summary, type=None, **_):
        found.append(f"$ pytest -o {name}  # {type}")

    group = SimpleNamespace(addoption=addoption)
    pytest_lanewise.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group, addini=addini))
    fixtures = re.findall(r"^@pytest.fixture.*\ndef ([a-z]\w*)", inspect.getsource(pytest_lanewise), re.MULTILINE)
    return [*found, *(f"pytest fixture {name}" for name in fixtures)]


def interface():
    return [*python_lines(), *command_lines("$ lanewise", typer.main.get_command(cli.app)), *plugin_lines()]


def parameters_of(line):
    """The positional parameters in order and the others by name, each with its default. None if it has no signature."""
    if not (found := re.match(r"\S+?(\(.*\))", line)):
        return None
    given = ast.parse(f"def f{found[1]}: pass").body[0].args
    positional = [(x.arg, x in given.posonlyargs) for x in (*given.posonlyargs, *given.args)]
    defaults = [None] * (len(positional) - len(given.defaults)) + list(map(ast.unparse, given.defaults))
    named = {
        x.arg: default and ast.unparse(default) for x, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
    }
    named |= {stars: "()" for stars, x in (("*", given.vararg), ("**", given.kwarg)) if x}
    return list(zip(positional, defaults, strict=True)), named


def only_gains_options(old, new):
    if None in (both := (parameters_of(old), parameters_of(new))):
        return False
    (positional, named), (new_positional, new_named) = both
    gained = [default for _, default in new_positional[len(positional) :]]
    if new_positional[: len(positional)] != positional or not named.items() <= new_named.items():
        return False
    return not (gained and "*" in named) and all([*gained, *(new_named[name] for name in new_named.keys() - named)])


def differences(promised, found):
    """The lines that break a promise, and those that only add one."""
    old, new = ({re.split(r"\(|  #", line)[0]: line for line in lines} for lines in (promised, found))
    breaks = [f"removed: {line}" for name, line in old.items() if name not in new]
    additions = [f"added: {line}" for name, line in new.items() if name not in old]
    for name, line in old.items():
        if new.get(name, line) != line:
            (additions if only_gains_options(line, new[name]) else breaks).append(f"was: {line}\n  now: {new[name]}")
    return breaks, additions


def test_the_interface_is_what_was_promised():
    breaks, additions = differences(SNAPSHOT.read_text("utf-8").splitlines()[1:], interface())
    report = ["These BREAK users' code. Keep the old form working:", *breaks] * bool(breaks)
    report += ["These only add. If each is meant to last, run `python tests/test_interface.py`:", *additions] * bool(
        additions
    )
    if report:
        pytest.fail("\n  ".join(report), pytrace=False)


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("f(a, b=1, *, c=2, d=None)", False),
        ("f(a, b=1, d=0, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", True),
        ("f(a, d=0, b=1, *, c=2)", True),
        ("f(a, b=2, *, c=2)", True),
        ("f(a, *, b=1, c=2)", True),
        ("f(a, /, b=1, *, c=2)", True),
        ("f(x, b=1, *, c=2)", True),
        ("f", True),
        ("g(a, b=1, *, c=2)", True),
    ],
)
def test_a_break_is_told_from_an_addition(new, is_break):
    breaks, additions = differences(["f(a, b=1, *, c=2)"], [new])
    assert bool(breaks) == is_break and (breaks or additions)


def test_every_public_function_class_and_method_has_a_docstring():
    missing = []
    for path, thing in public_objects():
        if path.startswith(("lanewise.nv.", "lanewise.amd.")) or not (inspect.isclass(thing) or is_function(thing)):
            continue
        missing += [path] * (not thing.__doc__)
        for name, member in members(thing).items() if inspect.isclass(thing) else ():
            if not name.startswith("_") and (is_method(member) or isinstance(member, property)):
                is_described = inspect.getdoc(getattr(thing, name)) or f"`{name}`" in thing.__doc__
                missing += [f"{path}.{name}"] * (not is_described)
    assert missing == []


if __name__ == "__main__":
    SNAPSHOT.write_text(HEADING + "".join(f"{line}\n" for line in interface()), "utf-8")
