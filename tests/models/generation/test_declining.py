"""What the decode step does not know runs the model's own code, and the report says why."""

import copy
import inspect
import re
from unittest import mock

import pytest
import torch
import transformers
from models.generation.language_models import CACHE, EVERYTHING, entry, prompts, runs, tiny
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import lanewise as lw

INPUTS = prompts(2, 4)


def check_declined(model, own, reason, options=dict):
    results = []
    for each in model, own:
        torch.manual_seed(1)
        results.append(each.generate(**INPUTS | EVERYTHING | {"max_new_tokens": 3} | options()))
    for name in ("sequences", "logits"):
        torch.testing.assert_close(results[0][name], results[1][name], rtol=0, atol=0)
    found = entry(model)
    assert not found.calls and reason in " ".join([found.detail, *found.declined])
    return results[0]


def filled_cache(length):
    cache = transformers.DynamicCache()
    cache.update(*torch.ones(2, 2, 1, length, 32).half(), 0)
    return cache


CALLS = {
    "beam search": lambda: {"num_beams": 2},
    "asks for beam search": lambda: {"num_beams": 2, "do_sample": True, "num_return_sequences": 2},
    "assisted decoding": lambda: prompts(4) | {"prompt_lookup_num_tokens": 2},
    "NoRepeatNGramLogitsProcessor": lambda: {"no_repeat_ngram_size": 1},
    "MinPLogitsWarper": lambda: {"do_sample": True, "min_p": 0.3},
    "there is a function": lambda: {"logits_processor": [lambda ids, scores: -scores]},
    "out of its usual order": lambda: {
        "do_sample": True,
        "temperature": 0.5,
        "logits_processor": [transformers.TopPLogitsWarper(0.5)],
    },
    "filter_value": lambda: {"logits_processor": [transformers.TopKLogitsWarper(3, filter_value=9.0)]},
    "other EOS ids": lambda: {"logits_processor": [transformers.MinLengthLogitsProcessor(9, 3)]},
    "inputs_embeds": lambda: {"inputs_embeds": torch.ones(2, 4, 64).half()},
    "position_ids": lambda: {"position_ids": torch.tensor([[0, 3, 6, 9]] * 2)},
    "output_hidden_states": lambda: {"output_hidden_states": True},
    "more than padding on the left": lambda: {"attention_mask": torch.tensor([[1, 0, 1, 1], [1, 1, 1, 0]])},
    "over 16 rows": lambda: prompts(*[3] * 17),
    "StaticCache": lambda: {"cache_implementation": "static"},
    "another shape": lambda: {CACHE: filled_cache(2), "attention_mask": torch.ones(2, 6, dtype=torch.long)},
    "use_cache is off": lambda: prompts(4) | {CACHE: transformers.DynamicCache(), "use_cache": False},
    "logits_to_keep": lambda: {"logits_to_keep": torch.tensor([0])},
    "prefill_chunk_size": lambda: {"prefill_chunk_size": 2, "cache_implementation": "dynamic"},
}


@pytest.mark.parametrize("reason", CALLS, ids=lambda reason: reason.replace("beam ", "beams_"))
def test_a_call(reason):
    check_declined(lw.accelerate(tiny()), tiny(), reason, CALLS[reason])


def test_a_custom_generate_gets_the_model_itself():
    model = lw.accelerate(tiny())
    assert model.generate(**INPUTS, max_new_tokens=1, custom_generate=lambda model, *_, **__: model) is model


MODELS = {
    "f16 or all bf16": ("llama", {"dtype": torch.float32}),
    "GELUActivation": ("llama", {"hidden_act": "gelu"}),
    "a head has 24 channels": ("llama", {"head_dim": 24}),
    "of the type dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 99.0}}),
    "does not match the model's layer": ("llama", {"sliding_window": 64}),
    "Gemma2ForCausalLM is not": (
        "gemma2",
        {"attn_implementation": "eager"},
    ),  # capped logits, and an offset in its norms
    "PhiForCausalLM is not": ("phi", {}),  # partial RoPE
    "GptOssForCausalLM is not": ("gpt_oss", {"num_local_experts": 4, "dtype": torch.float32}),  # attention sinks
}


@pytest.mark.parametrize("reason", MODELS)
def test_a_model(reason):
    family, changes = MODELS[reason]
    own = tiny(family, **changes)
    check_declined(lw.accelerate(copy.deepcopy(own)), own, reason)


def adapted(model):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    )


def test_an_adapter_acts_whether_it_comes_before_or_after():
    for model in lw.accelerate(adapted(tiny())), adapted(lw.accelerate(tiny())):
        check_declined(model, adapted(tiny()), "model.layers.0.self_attn.q_proj is a peft.")
        merged = model.merge_and_unload()
        assert entry(merged) in lw.report(merged).replaced


def test_a_tuned_prompt_acts():
    import peft

    def tuned(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))

    check_declined(tuned(lw.accelerate(tiny())), tuned(tiny()), "prepare_inputs_for_generation was replaced")


def test_hooks_fire_and_attention_maps_come_back():
    model, own, seen = lw.accelerate(tiny(attn_implementation="eager")), tiny(attn_implementation="eager"), []
    with model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(True)):
        check_declined(model, own, "model.layers.0.mlp has a hook")
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        check_declined(model, own, "a hook on all modules")
    found = check_declined(model, own, "output_attentions", lambda: {"output_attentions": True})
    assert len(seen) == 3 and [len(maps) for maps in found.attentions] == [1, 1, 1]
    assert entry(model) in lw.report(model).replaced


def test_a_layer_with_other_code(monkeypatch):
    model = lw.accelerate(tiny())
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", lambda self, x, memory=None, **_: 2 * x)
    check_declined(model, tiny(), "the forward of LlamaDecoderLayer was replaced")


@pytest.mark.parametrize(
    ("home", "name"),
    [
        (vars(modeling_llama), "apply_rotary_pos_emb"),
        (vars(modeling_llama), "eager_attention_forward"),
        (vars(modeling_llama), "create_causal_mask"),
        (modeling_llama.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa"),
        (ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sdpa"),
        (vars(torch.nn.functional), "scaled_dot_product_attention"),
    ],
)
def test_a_replaced_function_is_called(home, name, monkeypatch):
    model = lw.accelerate(tiny(attn_implementation="eager" if "eager" in name else "sdpa"))
    replacement = mock.Mock(side_effect=home[name])
    monkeypatch.setitem(home, name, lambda *args, **kwargs: replacement(*args, **kwargs))
    model.generate(**INPUTS, max_new_tokens=1)
    assert replacement.call_count == 1 and re.search(f"{name}'? was replaced", entry(model).detail)


@pytest.mark.parametrize(
    "kind", [modeling_llama.LlamaMLP, transformers.TemperatureLogitsWarper, transformers.MaxLengthCriteria]
)
def test_a_replaced_call_acts(kind, monkeypatch):
    model, replacement = lw.accelerate(tiny()), mock.Mock(side_effect=kind.__call__)
    monkeypatch.setattr(kind, "__call__", lambda *args: replacement(*args))
    model.generate(**INPUTS, max_new_tokens=1, do_sample=True, temperature=0.5)
    (reason,) = entry(model).declined
    assert replacement.call_count == 1 and f"the __call__ of {kind.__name__} was replaced" in reason


def test_a_wrapped_layer_and_dropout():
    model, own = lw.accelerate(tiny(attention_dropout=0.5)), tiny(attention_dropout=0.5)
    check_declined(model.train(), own.train(), "has dropout")
    for each in model.eval(), own.eval():
        each.model.layers[0].mlp.forward = torch.neg
    check_declined(model, own, "model.layers.0.mlp has a wrapped forward")


def test_logits_that_differ_from_the_models_own_are_not_trusted(monkeypatch, checks_itself):
    monkeypatch.setattr(torch, "rsqrt", torch.ones_like)
    model = lw.accelerate(tiny())
    check_declined(model, tiny(), "logits differ from the model's own")
    assert entry(model) in lw.report(model).left


def test_a_part_in_skip():
    check_declined(lw.accelerate(tiny(), skip=["mlp"]), tiny(), "it holds a module that is in skip")


def test_another_model_is_untouched_and_restoring_undoes_it():
    model, other = tiny(), tiny()
    attributes = set(vars(model))
    generate = lw.accelerate(model).generate
    assert lw.accelerate(model).generate is generate and set(vars(other)) == attributes
    assert inspect.signature(generate) == inspect.signature(other.generate)
    assert runs(model) == 0 and set(vars(lw.restore(model))) == attributes
    assert torch.equal(generate(**INPUTS, max_new_tokens=2), other.generate(**INPUTS, max_new_tokens=2))
