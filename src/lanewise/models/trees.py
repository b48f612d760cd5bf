"""Finds the modules of a model or a pipeline, and those that `skip=` names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from lanewise.models.torch_internals import uncompiled


class Place(NamedTuple):
    name: str
    module: torch.nn.Module
    parent: Place | None

    def lineage(self) -> Iterator[Place]:
        """Itself, and then what holds it."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()


def components(model: object) -> dict[str, torch.nn.Module]:
    """A pipeline's modules by name. A module is its own only component, with no name."""
    if isinstance(model, torch.nn.Module):
        return {"": uncompiled(model)}
    parts = getattr(model, "components", None)
    if not isinstance(parts, Mapping):
        raise TypeError(f"model must be a torch.nn.Module or a diffusers pipeline; found a {type(model).__name__}")
    return {name: uncompiled(part) for name, part in parts.items() if isinstance(part, torch.nn.Module)}


def is_denoiser(component: str) -> bool:
    return not component or "transformer" in component or "unet" in component


def walk(name: str, module: torch.nn.Module, parent: Place | None = None) -> Iterator[Place]:
    """Parents first. A module that is held twice comes twice."""
    place = Place(name, module, parent)
    yield place
    for key, child in module._modules.items():
        if child is not None and all(child is not above.module for above in place.lineage()):
            yield from walk(f"{name}.{key}" if name else key, child, place)


def once_each(places: Iterable[Place]) -> list[Place]:
    first: dict[int, Place] = {}
    for place in places:
        first.setdefault(id(place.module), place)
    return list(first.values())


def _matches(wanted: object, place: Place) -> bool:
    if isinstance(wanted, str):
        return fnmatchcase(place.name, wanted) or fnmatchcase(place.name, f"*.{wanted}")
    return isinstance(place.module, wanted) if isinstance(wanted, type) else place.module is wanted


def skipped(skip: Iterable[object], places: Sequence[Place]) -> set[torch.nn.Module]:
    """The modules that match, and all that they hold."""
    is_single = isinstance(skip, (str, type, torch.nn.Module)) or not isinstance(skip, Iterable)
    found: set[torch.nn.Module] = set()
    for wanted in [skip] if is_single else skip:
        if not isinstance(wanted, (str, type, torch.nn.Module)):
            raise TypeError(f"skip must hold names, modules or classes; found a {type(wanted).__name__}")
        matching = [place.module for place in places if _matches(wanted, place)]
        if not matching:
            shown = f"that {type(wanted).__name__}" if isinstance(wanted, torch.nn.Module) else repr(wanted)
            raise ValueError(f"skip has {shown}, which matches no module of the model")
        found.update(inner for module in matching for inner in module.modules())
    return found
