"""Stands in for a model's `generate`.

transformers' own `generate` still runs. At its end it calls a method of the model's *class*, such as `_sample` or
`_beam_search`, with all that it has prepared. So it is given a stand-in for the model, whose class has our methods. Its
public `custom_generate` would not do: that loses the streamer and the tokenizer, and hides which method was meant.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING

import torch

from lanewise.models.generation import families
from lanewise.models.generation.families import FAMILIES
from lanewise.models.generation.network import Declined
from lanewise.models.patches import RECORD, Note, Patch, record_of
from lanewise.models.torch_internals import has_foreign_modes

if TYPE_CHECKING:
    import transformers as hf

    from lanewise.models.generation.engine import Engine

KIND = "generate"
_OWN_ARGUMENTS = ("custom_generate", "trust_remote_code", "position_ids")  # that only the model's own code takes
# What the loop skips of the model's own code, besides its layers. Prompt tuning replaces the first.
_SKIPPED_METHODS = ("prepare_inputs_for_generation", "_sample", "_prefill", "_update_model_kwargs_for_generation")


class _StandIn:
    def __init__(self, patch: GeneratePatch, is_cache_given: bool) -> None:
        vars(self).update(_patch=patch, _is_cache_given=is_cache_given)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_patch"].module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["_patch"].module, name, value)


def _decoding_method(kind: type, name: str) -> Callable[..., object]:
    @functools.wraps(getattr(kind, name))  # transformers reads its signature
    def method(stand_in: _StandIn, /, *args: object, **kwargs: object) -> object:
        patch = vars(stand_in)["_patch"]
        try:
            if name != "_sample":
                raise Declined(f"the call asks for {name.replace('_', ' ').strip()}")
            run = patch.prepared(vars(stand_in)["_is_cache_given"], *args, **kwargs)
        except Declined as reason:
            patch.tally.declined(str(reason))
            run = functools.partial(getattr(kind, name), patch.module, *args, **kwargs)
        return run()

    return method


@functools.cache
def _stand_in_class(kind: type) -> type[_StandIn]:
    from transformers.generation.utils import GENERATION_MODES_MAPPING

    names = [name for name in GENERATION_MODES_MAPPING.values() if hasattr(kind, name)]
    return type(kind.__name__, (_StandIn,), {name: _decoding_method(kind, name) for name in names})


class GeneratePatch(Patch):
    kind = KIND
    detail = "the decode step, in a CUDA graph"

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._engine: Engine | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy of the model has other weights."""
        return vars(self) | {"_engine": None}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.module).generate, self.module))

    def install(self) -> None:
        vars(self.module).update({"generate": self, RECORD: self})

    def remove(self) -> None:
        self.is_active = False
        self._engine = None
        del vars(self.module)[RECORD]
        if vars(self.module).get("generate") is self:
            del vars(self.module)["generate"]

    @property
    def is_installed(self) -> bool:
        """What has taken its place may well call it."""
        return "generate" in vars(self.module)

    def obstacle(self) -> str | None:
        if not self.is_installed:
            return "its generate was since replaced; call accelerate again"
        try:
            network = families.read(self.module)
            if (engine := self._engine) and engine.signature == network.signature():
                engine.require_trusted()
        except Declined as reason:
            return str(reason)
        return None

    def own(self, /, *args: object, **kwargs: object) -> object:
        return type(self.module).generate(self.module, *args, **kwargs)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self.is_active or torch.compiler.is_compiling():
            return self.own(*args, **kwargs)
        if reason := self._refusal(kwargs):
            self.tally.declined(reason)
            return self.own(*args, **kwargs)
        from lanewise.models.generation.request import CACHE_NAMES

        is_cache_given = any(kwargs.get(name) is not None for name in CACHE_NAMES)
        stand_in = _stand_in_class(self.module.__class__)(self, is_cache_given)
        return type(self.module).generate(stand_in, *args, **kwargs)

    def _refusal(self, kwargs: Mapping[str, object]) -> str | None:
        for name in _OWN_ARGUMENTS:
            if kwargs.get(name) is not None:
                return f"the call has {name}"
        methods = {name: getattr(self.module, name) for name in _SKIPPED_METHODS}
        for name, method in methods.items():
            if getattr(method, "__self__", None) is not self.module or not families.is_stock(method.__func__):
                return f"the model's {name} was replaced"
        if not families.is_stock(type(self.module).generate):
            return "the generate of the model's class was replaced"
        return "another library's function or dispatch mode is on" if has_foreign_modes() else None

    def prepared(
        self,
        is_cache_given: bool,
        input_ids: torch.Tensor,
        logits_processor: hf.LogitsProcessorList,
        stopping_criteria: hf.StoppingCriteriaList,
        generation_config: hf.GenerationConfig,
        synced_gpus: bool = False,
        streamer: hf.generation.BaseStreamer | None = None,
        **inputs: torch.Tensor | None,
    ) -> Callable[[], object]:
        """The work of `_sample`, whose arguments it takes. Raises `Declined`, before anything is changed."""
        from transformers import DynamicCache

        from lanewise.models.generation import caches, request
        from lanewise.models.generation.engine import Engine

        if synced_gpus:
            raise Declined("the call has synced_gpus")
        inputs.pop("tokenizer", None)  # which the stopping criteria have by now
        network = families.read(self.module)
        call = request.read(network, input_ids, logits_processor, stopping_criteria, generation_config, inputs)
        if call.cache is None and generation_config.use_cache:  # older releases leave it to the model to make one
            call = call._replace(cache=DynamicCache(config=self.module.config))
        if call.cache is not None:
            caches.require_readable(call.cache, network, input_ids)
        engine = self._engine
        signature = network.signature()
        if engine is None or engine.signature != signature:
            engine = self._engine = Engine(network, signature)
        engine.prepare(self.module, network, len(input_ids))

        def run() -> object:
            self.tally.ran("decode step")
            is_dictionary = generation_config.return_dict_in_generate
            generated = engine.generate(network, call._replace(streamer=streamer), is_cache_given or is_dictionary)
            if streamer is not None:
                streamer.end()
            return request.output(generated._asdict(), call.cache) if is_dictionary else generated.sequences

        return run


def plan(model: torch.nn.Module, skipped: set[torch.nn.Module]) -> Patch | Note:
    """A linear layer in `skipped` is only kept from being quantised."""
    earlier = record_of(model)
    if families.family_of(model) is None:
        return Note(
            KIND, f"{type(model).__name__} is not transformers' own {', '.join(FAMILIES[:-1])} or {FAMILIES[-1]}"
        )
    if any(part in skipped and not isinstance(part, torch.nn.Linear) for part in model.modules()):
        return Note(KIND, "it holds a module that is in skip")
    if isinstance(earlier, GeneratePatch) and earlier.is_installed:
        return earlier
    found = vars(model).get("generate")
    if found is not None and found != MethodType(type(model).generate, model):
        return Note(KIND, "the model has a generate of its own")
    return GeneratePatch(model)
