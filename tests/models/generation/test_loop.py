"""transformers' arguments and results, on the decode step."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from models.generation.language_models import (
    CACHE,
    EVERYTHING,
    TOLERANCE,
    Pair,
    entry,
    only_on_gpu,
    prompts,
    runs,
    tiny,
)
from models.zoo import error

import lanewise as lw
from lanewise.models.generation import sizes


@pytest.fixture(scope="module")
def pairs():
    return {}


@pytest.fixture
def pair(pairs, device):
    """One model serves most tests, so each also finds what the others have left behind."""
    if device not in pairs:
        pairs[device] = Pair(tiny(device=device))
    return pairs[device]


class Recorder(transformers.generation.BaseStreamer):
    def __init__(self):
        self.pieces = []

    def put(self, value):
        self.pieces.append((value.device.type, value.dtype, value.tolist()))

    def end(self):
        self.pieces.append("end")


class StopRows(transformers.StoppingCriteria):
    """Each row at its own length."""

    def __init__(self, *lengths):
        self.lengths = lengths
        self.seen = []

    def __call__(self, input_ids, scores, **kwargs):
        self.seen.append((input_ids.device, input_ids.tolist(), scores and len(scores)))
        return torch.tensor(self.lengths, device=input_ids.device) <= input_ids.shape[1]


def new_tokens(pair, inputs, count):
    return pair.exact.generate(**inputs, max_new_tokens=count)[:, -count:].tolist()


def test_rows_end_at_their_own_steps_on_either_eos_and_the_streamer_sees_no_more(pair, device):
    inputs = prompts(3, 6, device=device)
    first, second = new_tokens(pair, inputs, 2)
    streamers = [Recorder(), Recorder()]
    each = iter({"streamer": x} for x in streamers).__next__
    found, _ = pair.check(inputs, each, max_new_tokens=9, eos_token_id=[second[1], first[0]], pad_token_id=7)
    assert found.sequences[:, 6:].tolist() == [[first[0], 7], second]
    assert streamers[0].pieces == streamers[1].pieces and len(streamers[0].pieces) == 4
    assert pair.model.generation_config.to_dict() == pair.exact.generation_config.to_dict()


def test_a_criterion_stops_one_row_of_a_seeded_sample_with_a_penalty(pair, device):
    criteria = [StopRows(5, 7), StopRows(5, 7)]
    each = iter({"stopping_criteria": [x]} for x in criteria).__next__
    sampling = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "eos_token_id": 1, **sampling}
    found, _ = pair.check(prompts(2, 4, device=device), each, **options)
    assert found.sequences[0, 5:].tolist() == [0, 0]
    assert criteria[0].seen == criteria[1].seen


def test_a_stop_string_ends_the_text(pair, device):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(48 + token): token for token in range(64)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    inputs = prompts(3, device=device)
    (tokens,) = new_tokens(pair, inputs, 1)
    found, _ = pair.check(inputs, max_new_tokens=9, stop_strings=[tokenizer.decode(tokens)], tokenizer=tokenizer)
    assert found.sequences[0, 3:].tolist() == tokens


def test_a_cache_comes_back_for_the_next_turn(device, checks_itself):
    pair = Pair(tiny("mistral", device, sliding_window=4))
    caches = [transformers.DynamicCache(config=x.config) for x in (pair.model, pair.exact)]
    found, _ = pair.check(prompts(5, device=device), caches=caches, max_new_tokens=1)
    assert found[CACHE] is caches[0] and caches[0].get_seq_length() == 5
    turn = torch.cat([found.sequences, prompts(2, device=device)["input_ids"]], 1)
    pair.check({"input_ids": turn, "attention_mask": torch.ones_like(turn)}, caches=caches, max_new_tokens=2)


def test_the_cache_grows_and_earlier_results_stay(pair, device, monkeypatch):
    tight = sizes.Sizes(rows=(16,), queries=1, slots=2, graphed=0)
    monkeypatch.setattr(sizes, "on", lambda device: tight)
    inputs = prompts(1, device=device)
    found, _ = pair.check(inputs, max_new_tokens=3)
    kept = copy.deepcopy(found)
    assert torch.equal(pair.model.generate(**inputs, max_new_tokens=1), found.sequences[:, :2])
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(found[name], kept[name], rtol=0, atol=0)
    assert torch.equal(found[CACHE].layers[0].keys, kept[CACHE].layers[0].keys)


def test_weights_that_are_changed_or_replaced_are_noticed_and_not_kept(device):
    pair = Pair(tiny(device=device))
    inputs = prompts(3, device=device)
    count = 3 if device == "cuda" else 1  # the steps of a GPU are in a graph
    pair.check(inputs, max_new_tokens=count)
    old = weakref.ref(pair.model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    for assign in (False, True):
        pair.exact.model.layers[0].mlp.up_proj.weight.neg_()
        pair.model.load_state_dict({name: x.half() for name, x in pair.exact.state_dict().items()}, assign=assign)
        assert (old() is None) == assign
        pair.check(inputs, max_new_tokens=count)


def overflowing(device):
    """Token 0, which fills a new decoder, makes NaN."""
    model = tiny(device=device, pad_token_id=1)
    model.model.embed_tokens.weight[0] = torch.inf
    return lw.accelerate(model)


def test_an_overflow_reaches_no_other_row_and_no_later_call(device):
    model = overflowing(device)

    def logits(*rows):
        found = model.generate(torch.tensor(rows, device=device), max_new_tokens=1, **EVERYTHING)
        return found.logits[0][0]

    alone = logits([3, 4])
    assert logits([3, 4, 5, 0, 0]).isnan().all()
    assert torch.equal(logits([3, 4]), alone)
    assert error(logits([3, 4], [0, 0]), alone) < TOLERANCE and runs(model) == 4


def test_drawing_from_logits_that_overflowed_is_an_error_as_in_transformers(device):
    with pytest.raises(RuntimeError, match="the logits hold NaN or infinity"):
        overflowing(device).generate(torch.tensor([[3, 0]], device=device), max_new_tokens=1, do_sample=True)


@only_on_gpu
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_new_tokens": None, "max_length": 50},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"do_sample": True},
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "top_k": 1000, "temperature": 0.3},
        {"do_sample": True, "top_k": 0, "top_p": 0.7},
        {"do_sample": True, "top_p": 0.0},
        {"do_sample": True, "eos_token_id": list(range(10, 20))},
        {"do_sample": True, "eos_token_id": list(range(10, 60)), "min_new_tokens": 7},
        {"eos_token_id": list(range(2, 64)), "min_length": 45},
        {"use_cache": False},
        {"max_time": 1000.0},
    ],
    ids=lambda options: " ".join(options),
)
def test_an_option_acts(options, pair, device):
    inputs = prompts(2, 40, device=device)
    options = {"max_new_tokens": 20} | options
    found, _ = pair.check(inputs, **options)
    torch.manual_seed(1)
    assert torch.equal(pair.model.generate(**inputs, **options), found.sequences)


@only_on_gpu
def test_num_return_sequences(pair, device):
    inputs = {"input_ids": prompts(6, device=device)["input_ids"].int()}
    torch.manual_seed(0)
    before = runs(pair.model)
    first, second = pair.model.generate(**inputs, do_sample=True, num_return_sequences=2, max_new_tokens=9)
    assert runs(pair.model) == before + 1 and torch.equal(first[:6], second[:6]) and not torch.equal(first, second)
    both, _ = pair.check({"input_ids": inputs["input_ids"].repeat(2, 1)}, do_sample=True, max_new_tokens=9)
    torch.manual_seed(1)
    assert torch.equal(pair.model.generate(**inputs, do_sample=True, num_return_sequences=2, max_new_tokens=9), both[0])


@only_on_gpu
def test_a_row_that_is_padded_with_eos_is_as_when_alone(pair, device):
    options = {"eos_token_id": 5, "pad_token_id": 5, "min_new_tokens": 4, "max_new_tokens": 4}
    together, _ = pair.check(prompts(2, 40, device=device, pad=5), **options)
    for row, length in enumerate((2, 40)):
        alone, _ = pair.check(prompts(length, device=device), **options)
        assert error(torch.stack(together.logits)[:, row], torch.cat(alone.logits)) < pair.tolerance


@only_on_gpu
def test_a_criterion_without_eos_lets_its_row_go_on(pair, device):
    pair.check(prompts(2, 4, device=device), lambda: {"stopping_criteria": [StopRows(5, 19)]}, max_new_tokens=30)


@only_on_gpu
def test_each_call_equals_a_fresh_models(pair, device):
    for lengths in (1500,), (3,), (3, 9), (4,):
        inputs = prompts(*lengths, device=device) | EVERYTHING | {"max_new_tokens": 6}
        fresh = lw.accelerate(tiny(device=device))
        torch.testing.assert_close(
            pair.model.generate(**inputs).logits, fresh.generate(**inputs).logits, rtol=0, atol=0
        )


@only_on_gpu
def test_calls_on_new_threads_at_once(device):
    model = lw.accelerate(tiny(device=device))
    together = threading.Barrier(3)

    class Waiting(Recorder):
        def put(self, value):
            super().put(value)
            together.wait(timeout=100)

    def pieces(length, streamer):
        model.generate(**prompts(length, device=device), max_new_tokens=40, streamer=streamer)
        return streamer.pieces

    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(pieces, (3, 5, 8), [Waiting() for _ in range(3)]))
        assert found == [pieces(length, Recorder()) for length in (3, 5, 8)]
    assert runs(model) == 12


@only_on_gpu
def test_after_an_interruption_in_inference_mode_and_on_another_stream(pair, device):
    inputs = prompts(5, device=device)
    with pytest.raises(ZeroDivisionError):
        pair.model.generate(**inputs, max_new_tokens=50, stopping_criteria=[lambda *_: 1 / 0])
    with torch.inference_mode():
        pair.check(inputs, max_new_tokens=5)
    pair.check(inputs, max_new_tokens=5)
    with torch.cuda.stream(torch.cuda.Stream()):
        pair.check(inputs, max_new_tokens=5)
    with torch.device(device):
        pair.check(inputs, max_new_tokens=5)


@only_on_gpu
def test_a_model_that_is_moved_or_cast_is_followed_and_leaves_nothing(device):
    pair = Pair(tiny(device=device))
    inputs = prompts(5, device=device)
    pair.check(inputs, max_new_tokens=5)
    pair.model.cpu()
    gc.collect()
    without = torch.cuda.memory_allocated()
    pair.model.to(device, torch.bfloat16)
    pair.tolerance = 0.03
    pair.check(inputs, max_new_tokens=5)
    pair.model.cpu()
    gc.collect()
    assert torch.cuda.memory_allocated() == without


@only_on_gpu
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(copied, pair, device):
    inputs = prompts(5, device=device) | EVERYTHING | {"max_new_tokens": 1}
    (logits,) = pair.model.generate(**inputs).logits
    other = copied(pair.model)
    other.lm_head.weight.neg_()
    assert torch.equal(other.generate(**inputs).logits[0], -logits)
    assert runs(other) == runs(pair.model) + 1 and not entry(other).declined
