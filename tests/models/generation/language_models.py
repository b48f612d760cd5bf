"""Tiny language models, and a comparison of `generate` with transformers' own."""

import copy

import pytest
import torch
import transformers
from models.zoo import built, error

import lanewise as lw

F16 = torch.float16
VOCABULARY = 64
CACHE = "cache" if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
TOLERANCE = 0.004  # of one step's logits in f16, against f32

only_on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def tiny(family="llama", device="cpu", dtype=F16, **changes):
    options = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, **options | changes)
    model = built(transformers.AutoModelForCausalLM.from_config, config, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, bias in model.named_parameters():
            if name.endswith("bias"):
                bias.copy_(0.3 * torch.randn(bias.shape, generator=generator))
    return model.to(device)


def prompts(*lengths, device="cpu", pad=0):
    """Padded on the left. A row's tokens depend on its length alone."""
    ids = torch.full((len(lengths), max(lengths)), pad)
    for row, length in zip(ids, lengths, strict=True):
        row[-length:] = torch.randint(1, VOCABULARY, (length,), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def entry(model):
    report = lw.report(model)
    (found,) = [x for x in (*report.replaced, *report.left) if x.kind == "generate"]
    return found


def runs(model):
    return sum(entry(model).calls.values())


def random_state(device):
    return torch.cuda.get_rng_state() if str(device).startswith("cuda") else torch.get_rng_state()


class Pair:
    """An accelerated model, and an unchanged copy in f32."""

    def __init__(self, model, precision=None, tolerance=TOLERANCE):
        self.exact = copy.deepcopy(model).float()
        self.exact.set_attn_implementation("eager")  # PyTorch 2.11's is wrong for a mask, one KV head and 129 keys
        self.model = lw.accelerate(model, precision)
        self.tolerance = tolerance

    def check(self, inputs, each=dict, caches=(None, None), **options):
        """Holds all the results to those of transformers' loop, and returns both. `each` makes options with a state.

        Rounding could decide between two tokens. So that loop compares each step's logits with ours, and goes on
        with ours. All that follows from them must then be equal, and so must the random numbers that are drawn.
        """
        before = runs(self.model)
        torch.manual_seed(1)
        found = self.model.generate(**inputs, **EVERYTHING, **options, **each(), **{CACHE: caches[0]})
        found_state = random_state(self.model.device)
        assert runs(self.model) == before + 1, entry(self.model).declined
        steps = list(found.logits)

        def substitute(head, args, logits):
            assert steps, "ours ended early"
            ours = steps.pop(0)
            worst = max(map(error, ours, logits[:, -1]))
            assert worst < self.tolerance, (
                f"{worst} for a prompt of {inputs['input_ids'].shape}, {len(steps)} steps left"
            )
            return ours[:, None]

        torch.manual_seed(1)
        with self.exact.lm_head.register_forward_hook(substitute):
            expected = self.exact.generate(**inputs, **EVERYTHING, **options, **each(), **{CACHE: caches[1]})
        assert type(found) is type(expected) and found.keys() == expected.keys()
        for name in ("sequences", "scores", "logits"):
            torch.testing.assert_close(found[name], expected[name], rtol=0, atol=0, check_stride=name == "sequences")
        assert torch.equal(found_state, random_state(self.model.device))
        if CACHE in expected:
            self._check_cache(found[CACHE], expected[CACHE], inputs)
        return found, expected

    def _check_cache(self, found, expected, inputs):
        """Apart from the padding, which nothing reads."""
        assert found.get_seq_length() == expected.get_seq_length()
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        mask = torch.nn.functional.pad(mask, (0, found.get_seq_length() - mask.shape[1]), value=1).bool()
        for ours, theirs in zip(found.layers, expected.layers, strict=True):
            assert type(ours) is type(theirs) and ours.keys.shape == theirs.keys.shape
            is_real = mask[:, -theirs.keys.shape[2] :]
            for x, exact in (ours.keys, theirs.keys), (ours.values, theirs.values):
                assert error(x.transpose(1, 2)[is_real], exact.transpose(1, 2)[is_real]) < self.tolerance
