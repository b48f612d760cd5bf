"""Makes `attn_implementation="lanewise"` known to transformers, whichever of the two is imported first."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

NAME = "lanewise"
_HOME = "transformers.modeling_utils"  # of the registry. Every model imports it.
_MASKS = "transformers.masking_utils"


def _attention(*args: object, **kwargs: object) -> object:
    import lanewise.models.hugging_face as hugging_face

    return hugging_face.attention(*args, **kwargs)


def _mask(*args: object, **kwargs: object) -> object:
    import lanewise.models.hugging_face as hugging_face

    return hugging_face.mask(*args, **kwargs)


def _register(home: ModuleType) -> None:
    """Both or neither: without a mask function, padding would be attended to. Old releases lack the registries."""
    if importlib.util.find_spec(_MASKS) and hasattr(home, "AttentionInterface"):
        importlib.import_module(_MASKS).AttentionMaskInterface.register(NAME, _mask)
        home.AttentionInterface.register(NAME, _attention)


class _RegisteringLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec = spec
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _register(module)


class _Finder:
    """Leaves every import to the other finders, and only adds a step to the end of one."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _HOME:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.loader is not None:
                spec.loader = _RegisteringLoader(spec, spec.loader)
                return spec
        return None


def register_with_transformers() -> None:
    if _HOME in sys.modules:
        _register(sys.modules[_HOME])
    else:
        sys.meta_path.insert(0, _Finder())
