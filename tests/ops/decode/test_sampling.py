import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from machines import Gpu
from philox import philox_bits

import lanewise as lw
from lanewise.ir.targets import TARGETS
from lanewise.ops import sample, sample_and_append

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


def test_greedy_ties_and_special_values(machine):
    logits = np.full((5, 8200), -np.inf, F32)
    logits[0, [8199, 4100, 4101]] = 3
    logits[1, [6000, 17]] = 0.0, -0.0
    logits[2, [3, 5000, 7000]] = np.inf, -np.nan, np.nan
    logits[3, -1] = -3e38
    assert machine.call(sample, logits).tolist() == [4100, 17, 5000, 8199, 0]


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 1}, {"top_k": 4}, {"top_k": 7}, {"top_p": 0.0}, {"top_p": 0.55}, {"top_k": 4, "top_p": 0.8}],
    ids=str,
)
def test_ties_are_kept_as_transformers_keeps_them(machine, settings):
    """Row i has noise by which token i wins if it is kept."""
    logits = np.tile(np.array([1, 0, 2, 1, -0.0, -1, 2, 1, -np.inf, 1], F16), (10, 1))
    noise = np.where(np.eye(10), 1e-20, 1 + np.arange(10) / 100).astype(F32)
    check(machine.call, logits, noise, **settings)


def test_top_k_tells_neighbouring_floats_apart(machine):
    logits = np.tile((np.float32(-1.5).view(np.int32) + np.int32([2, 0, 3, 1, 300, 70000])).view(F32), (6, 1))
    check(machine.call, logits, np.where(np.eye(6), 1e-20, np.arange(1, 7)).astype(F32), top_k=3)


def test_top_p_ends_whatever_the_input(machine):
    logits, noise = normal((4, 40), F32), exponential((4, 40))
    logits[0], logits[1, 5], logits[2, 9], noise[3, 1:] = -np.inf, np.nan, np.inf, np.inf
    assert machine.call(sample, logits, noise=noise, top_p=0.01).tolist()[:3] == [0, 5, 9]


def test_a_seed_gives_philox_noise_by_row_and_step(machine):
    logits, seed, steps = normal((3, 100), F16, spread=0.1), 2**40 + 5, [0, 0, 70000]
    bits = [philox_bits(seed, [(step << 40) + 104 * row + i for i in range(100)]) for row, step in enumerate(steps)]
    noise = -np.log1p(-(np.stack(bits) + 0.5) / 2**32)
    found = machine.call(sample, logits, np.array([seed]), np.array(steps, np.int32), top_p=0.5)
    np.testing.assert_array_equal(found, (processed(logits, top_p=0.5) - np.log(noise)).argmax(1))


def test_suppression_lasts_until_its_step(machine):
    logits = np.tile(np.arange(6, dtype=F16), (2, 1))
    ids, steps, until = np.array([5, 2**32 + 3, 4, -1]), np.int32([6, 7]), np.int32([7, 7])
    assert machine.call(sample, logits, suppressed=ids).tolist() == [3, 3]
    assert machine.call(sample, logits, None, steps, suppressed=ids, suppress_until=until).tolist() == [3, 5]


def test_a_pad_id_outside_the_vocabulary_has_an_embedding_of_zeros(machine):
    sequences, seen, embedded = np.zeros((1, 2), np.int64), np.zeros((1, 5), np.uint8), np.ones((1, 4099), F16)
    state = sequences, np.zeros(1, np.int32), np.ones(1, np.uint8)
    tables = {"seen": seen, "embedding": normal((5, 4099), F16), "embedded": embedded}
    machine.call(sample_and_append, normal((1, 5), F16), *state, pad_id=-1, **tables)
    assert sequences.tolist() == [[0, -1]] and not seen.any() and not embedded.any()


@pytest.mark.parametrize("name", ["sm_75", "sm_90a", "gfx942"])
def test_rows_that_are_strided_and_longer_than_the_registers(name):
    logits, noise = normal((30001, 1), F16).T[:, ::-1], exponential((1, 30001))
    with lw.simulate(dataclasses.replace(TARGETS[name], sm_count=2)):
        check(lambda function, *args, **kwargs: function(*args, **kwargs), logits, noise, top_k=300, top_p=0.2)


@pytest.mark.parametrize("one", [np.int64(1), True])
def test_any_kind_of_integer(machine, one):
    logits, noise = np.array([[0, 2, 1]], F16), np.array([[1e-9, 1, 1e-9]], F32)
    assert machine.call(sample, logits, noise=noise, top_k=one).tolist() == [1]


def test_suppression_on_amd():
    with lw.simulate("gfx942"):
        assert sample(np.array([[0, 2, 1]], F16), suppressed=np.array([1])).tolist() == [2]


def test_no_rows(machine):
    assert machine.call(sample, np.zeros((0, 5), F16)).shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "temperature must be positive"),
        ({"top_k": 2.5}, "top_k must be an integer"),
        ({"top_k": "2"}, "top_k must be an integer"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_p": float("nan")}, "top_p must be from 0 to 1"),
        ({"repetition_penalty": 1.1}, "repetition_penalty needs seen"),
        ({"seed": np.array([1])}, "need steps"),
        ({"seed": np.array([1]), "noise": np.ones((2, 5), F32)}, "give one"),
        ({"seen": np.zeros((2, 4), bool)}, "seen must have shape"),
        ({"suppressed": np.zeros(2, np.int32)}, "suppressed must be i64"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample(np.zeros((2, 5), F16), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dtype"), [((1, 128256), BF16), ((16, 151936), F32), ((5, 262143), F16)])
def test_real_vocabularies(shape, dtype):
    logits, seen = normal(shape, dtype), np.random.default_rng(2).random(shape) < 0.01
    check(Gpu().call, logits, None)
    for settings in SETTINGS:
        check(Gpu().call, logits, exponential(shape), seen=seen, **settings)


@pytest.mark.gpu
def test_the_replays_of_a_graph_follow_the_distribution():
    logits, draws, settings = normal((1, 20000), BF16), 20000, {"temperature": 0.8, "top_k": 30, "top_p": 0.9}
    sequences = torch.zeros(1, draws + 1, dtype=torch.int64, device="cuda")
    state = sequences, sequences.new_zeros(1, dtype=torch.int32), sequences.new_zeros(1, dtype=torch.bool)
    arguments = torch.from_numpy(logits.astype(F32)).cuda(), *state, sequences.new_ones(1)
    sample_and_append(*arguments, **settings)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sample_and_append(*arguments, **settings)
    for _ in range(draws - 1):
        graph.replay()
    counts = np.bincount(sequences[0, 1:].cpu(), minlength=logits.size)
    wanted = draws * torch.from_numpy(processed(logits, **settings)[0]).softmax(0).numpy()
    assert (np.abs(counts - wanted) <= 5 * np.sqrt(wanted)).all()
