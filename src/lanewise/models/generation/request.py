"""Reads a call of `generate` as transformers has prepared it, and declines one with anything that is not known here."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import transformers as hf

from lanewise.models.generation.families import is_stock
from lanewise.models.generation.network import Declined, Network

LARGEST_BATCH = 16
CACHE_NAMES = ("cache", "past_key_values")  # in newer and in older releases
_KNOWN_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *CACHE_NAMES}
_PROCESSORS = (  # in the order in which the sampler applies them
    hf.RepetitionPenaltyLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
)


class Sampling(NamedTuple):
    """The numbers that a CUDA graph holds."""

    is_random: bool = False
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    eos_ids: tuple[int, ...] = ()
    pad_id: int = 0


class Request(NamedTuple):
    prompts: torch.Tensor
    """[B, T], with the tokens that `cache` holds already."""
    padding: Sequence[int]
    """On the left of each row."""
    max_length: int
    min_length: int = 0
    sampling: Sampling = Sampling()
    penalized_from: torch.Tensor | int = 0
    """For all rows, or for each."""
    cache: hf.Cache | None = None
    criteria: Sequence[hf.StoppingCriteria] = ()
    """Those that only the host can apply."""
    streamer: hf.generation.BaseStreamer | None = None
    keeps_logits: bool = False
    processors: hf.LogitsProcessorList | None = None
    """Only if their scores are to be kept."""


def _left_padding(mask: torch.Tensor | None, prompts: torch.Tensor, config: hf.GenerationConfig) -> list[int]:
    batch, length = prompts.shape
    # Newer releases drop a mask of ones, and note its length.
    mask_shape = (batch, getattr(config, "_mask_length", length)) if mask is None else mask.shape
    if mask_shape != prompts.shape:
        raise Declined("attention_mask has another shape than input_ids")
    if mask is None:
        return [0] * batch
    mask = mask.cpu()
    padding = (mask == 0).sum(1, keepdim=True)
    if not (mask == (torch.arange(length, device="cpu") >= padding)).all() or not mask[:, -1].all():
        raise Declined("attention_mask hides more than padding on the left")
    return list(padding.flatten().tolist())


def _require_stock(rules: Iterable[object]) -> None:
    for kind in map(type, rules):
        if not is_stock(kind.__call__):
            raise Declined(f"the __call__ of {kind.__name__} was replaced")


def _with_criteria(request: Request, criteria: hf.StoppingCriteriaList, pad_id: int, vocabulary: int) -> Request:
    limits = [x for x in criteria if type(x) is hf.MaxLengthCriteria]
    endings = [x for x in criteria if type(x) is hf.EosTokenCriteria]
    others = [x for x in criteria if type(x) not in (hf.MaxLengthCriteria, hf.EosTokenCriteria)]
    _require_stock([*limits, *endings])
    if any(hasattr(x, "eos_token_id") for x in others):
        raise Declined("a stopping criterion has an eos_token_id of its own")
    eos_ids = tuple(token for x in endings for token in x.eos_token_id.flatten().tolist())
    is_padded = bool(endings) and len(request.prompts) > 1
    if is_padded and not (eos_ids and 0 <= pad_id < vocabulary):
        raise Declined("pad_token_id is not in the vocabulary, or eos_token_id is empty")
    max_length = min((x.max_length for x in limits), default=sys.maxsize)
    return request._replace(
        max_length=max(max_length, request.prompts.shape[1] + 1),
        criteria=others,
        sampling=request.sampling._replace(eos_ids=eos_ids, pad_id=pad_id if is_padded else 0),
    )


def _with_processors(request: Request, processors: hf.LogitsProcessorList) -> Request:
    sampling = request.sampling
    remaining = iter(_PROCESSORS)
    for processor in processors:
        kind = type(processor)
        if kind not in remaining:  # which uses up those before it
            raise Declined(f"there is a {kind.__name__}" + " out of its usual order" * (kind in _PROCESSORS))
        if kind is hf.RepetitionPenaltyLogitsProcessor:
            sampling = sampling._replace(repetition_penalty=processor.penalty)
            if processor.prompt_ignore_length is not None:
                request = request._replace(penalized_from=processor.prompt_ignore_length)
        elif kind in (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor):
            if set(processor.eos_token_id.flatten().tolist()) != set(sampling.eos_ids):
                raise Declined(f"a {kind.__name__} has other EOS ids than the stopping criteria")
            is_total = kind is hf.MinLengthLogitsProcessor
            least = processor.min_length if is_total else processor.prompt_length_to_skip + processor.min_new_tokens
            request = request._replace(min_length=max(request.min_length, least))
        elif kind is hf.TemperatureLogitsWarper:
            sampling = sampling._replace(temperature=processor.temperature)
        elif processor.filter_value != -math.inf or getattr(processor, "min_tokens_to_keep", 1) != 1:
            raise Declined(f"a {kind.__name__} has its own filter_value or min_tokens_to_keep")
        elif kind is hf.TopKLogitsWarper:
            sampling = sampling._replace(top_k=processor.top_k)
        else:
            sampling = sampling._replace(top_p=processor.top_p)
    _require_stock(processors)
    return request._replace(sampling=sampling)


def read(
    network: Network,
    prompts: torch.Tensor,
    processors: hf.LogitsProcessorList,
    criteria: hf.StoppingCriteriaList,
    config: hf.GenerationConfig,
    inputs: Mapping[str, torch.Tensor | None],
) -> Request:
    """`inputs` are what transformers would pass on to the model. Raises `Declined`."""
    for name, value in inputs.items():
        if name not in _KNOWN_INPUTS and value is not None:
            raise Declined(f"the call has {name}")
    if isinstance(inputs.get("logits_to_keep"), torch.Tensor):
        raise Declined("the call has indices in logits_to_keep")
    if config.prefill_chunk_size is not None or config.is_assistant:
        raise Declined("the call has prefill_chunk_size, or assists another model")
    if prompts.ndim != 2 or not prompts.numel() or prompts.dtype not in (torch.int32, torch.int64):
        raise Declined("input_ids is not a batch of tokens")
    if prompts.device != network.embedding.device:
        raise Declined("input_ids is on another device than the model")
    if len(prompts) > LARGEST_BATCH:
        raise Declined(f"the batch has over {LARGEST_BATCH} rows")
    request = Request(
        prompts,
        _left_padding(inputs.get("attention_mask"), prompts, config),
        max_length=sys.maxsize,
        sampling=Sampling(is_random=bool(config.do_sample)),
        cache=next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None),
        keeps_logits=bool(config.return_dict_in_generate and config.output_logits),
        processors=processors if config.return_dict_in_generate and config.output_scores else None,
    )
    if request.cache is not None and not config.use_cache:
        raise Declined("the call has a cache, and use_cache is off")
    pad_id = -1 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    return _with_processors(_with_criteria(request, criteria, pad_id, network.shape.vocabulary), processors)


def output(fields: Mapping[str, object], cache: hf.Cache | None) -> object:
    kind = hf.generation.GenerateDecoderOnlyOutput
    cache_name = next(field.name for field in dataclasses.fields(kind) if field.name in CACHE_NAMES)
    return kind(**fields, **{cache_name: cache})
