"""A Griffe extension that shows the public interface as it is when imported."""

import inspect

import griffe


class PublicInterface(griffe.Extension):
    def on_module_members(self, *, mod, **_):
        """Functions that a factory makes, such as `lw.exp` and `ops.matmul`, look like constants in the source."""
        for name, member in list(mod.members.items()):
            if member.is_alias or not member.is_attribute or name.startswith("_"):
                continue
            made = griffe.dynamic_import(member.path)
            if inspect.isfunction(made):
                parameters = griffe.Parameters(*map(_parameter, inspect.signature(made).parameters.values()))
                docstring = griffe.Docstring(inspect.getdoc(made) or "")
                mod.set_member(name, griffe.Function(name, parameters=parameters, docstring=docstring))


def _parameter(given):
    default = None if given.default is given.empty else repr(given.default)
    return griffe.Parameter(given.name, kind=griffe.ParameterKind[given.kind.name.lower()], default=default)
