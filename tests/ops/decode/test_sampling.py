import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

from lanewise.ops.decode.sampling import sample, sample_and_append

F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)


def normal(shape, dtype, seed=0, spread=2.0):
    return (spread * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def exponential(shape, seed=1):
    return np.random.default_rng(seed).exponential(size=shape).astype(F32)


def processed(logits, temperature=1.0, top_k=None, top_p=1.0, repetition_penalty=1.0, seen=None):
    """By transformers' own processors."""
    processors = [transformers.TemperatureLogitsWarper(float(temperature))]
    if repetition_penalty != 1:
        processors.insert(0, transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty))
    if top_k:
        processors.append(transformers.TopKLogitsWarper(top_k))
    if top_p < 1:
        processors.append(transformers.TopPLogitsWarper(top_p))
    rows = []
    for i, row in enumerate(torch.from_numpy(logits.astype(F32))):
        ids = None if seen is None else torch.from_numpy(np.flatnonzero(seen[i]))[None]
        rows.append(transformers.LogitsProcessorList(processors)(ids, row[None])[0].double().numpy())
    return np.stack(rows)


def check(call, logits, noise, **settings):
    wanted = (processed(logits, **settings) - (0 if noise is None else np.log(noise.astype(float)))).argmax(1)
    found = call(sample, logits, noise=noise, **settings)
    assert found.dtype == np.int64
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(("dtype", "vocabulary"), [(BF16, 9001), (F16, 1), (F32, 300)])
def test_greedy(machine, dtype, vocabulary):
    check(machine.call, normal((2, vocabulary), dtype), None)


SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 50},
    {"temperature": 1.5, "top_p": 0.3},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(settings))
def test_a_draw_is_that_of_transformers(machine, settings):
    shape = 3, 8200
    seen = np.random.default_rng(2).random(shape) < 0.3
    check(machine.call, normal(shape, BF16), exponential(shape), seen=seen, **settings)


def test_the_end_of_a_step(machine):
    vocabulary = 8200
    logits = normal((4, vocabulary), BF16)
    logits[:, [7, 8000, 5]] = 30, 29, 28
    logits[3, 11] = 31
    sequences = np.full((6, 4), -1, np.int64).T
    positions = np.array([2, 3, 3, 5], np.int32)
    finished = np.array([False, False, True, False])
    seen = np.zeros(logits.shape, bool)
    embedding, embedded = normal((vocabulary, 24), BF16), np.zeros((4, 24), BF16)
    stop = {"eos_ids": np.array([8000, 7]), "suppress_until": np.full(4, 3, np.int32), "pad_id": 9}
    state = sequences, positions, finished
    machine.call(sample_and_append, logits, *state, seen=seen, embedding=embedding, embedded=embedded, **stop)
    tokens = [5, 7, 9, 11]
    wanted = np.full((4, 6), -1)
    wanted[[0, 1, 2], [3, 4, 4]] = tokens[:3]
    np.testing.assert_array_equal(sequences, wanted)
    assert positions.tolist() == [3, 4, 4, 6]
    assert finished.tolist() == [False, True, True, False]
    assert np.argwhere(seen).tolist() == [list(pair) for pair in enumerate(tokens)]
    np.testing.assert_array_equal(embedded, embedding[tokens])
