"""`ops.sample`, and `ops.sample_and_append`, which is the whole end of a decoder's step in one launch."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.common import pdl
from lanewise.ops.common.checks import FLOATS, output, require_array
from lanewise.ops.common.results import AnyArray, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.decode.sampling_choice import VECTOR, Chooser, Row, Settings
from lanewise.ops.decode.state import require_writable
from lanewise.ops.registry import implementation, operator

_FLAGS = (lw.bool_, lw.u8)
_THREADS = 512
_MOST_VECTORS = 3  # that a thread holds
_MOST_BLOCKS = 16  # for a row
_SMALLEST, _LARGEST = 1e-30, 1e30  # a temperature or a penalty, so that scores stay within f32


class Sequences(NamedTuple):
    tokens: lw.Tensor
    finished: lw.Tensor
    seen: lw.Tensor | None
    pad_id: lw.i64  # type: ignore[valid-type]
    embedding: lw.Tensor | None
    embedded: lw.Tensor | None


@lw.kernel(min_blocks=1)
def sample_kernel(settings: Settings, out: lw.Tensor) -> None:
    chooser = Chooser(settings)
    pdl.wait_and_launch_dependents()
    token = chooser.choose(Row(settings, lw.cluster.index))
    out.at(lw.cluster.index).store(token, mask=lw.cluster.leader)


@lw.kernel(min_blocks=1)
def sample_and_append_kernel(settings: Settings, sequences: Sequences) -> None:
    """The steps are the positions, and the suppressed tokens, if `suppress_until` is given, the EOS ids."""
    batch = lw.cluster.index
    eos_ids, positions = settings.suppressed, settings.steps
    assert positions is not None
    chooser = Chooser(settings)
    pdl.wait_and_launch_dependents()
    was_finished = sequences.finished[batch] != 0
    row = Row(settings._replace(suppressed=None) if settings.suppress_until is None else settings, batch)
    token = lw.where(was_finished, sequences.pad_id, lw.i64(chooser.choose(row)))
    if sequences.embedding is not None and sequences.embedded is not None and lw.cluster_rank == 0:
        has_row = token >= 0 and token < len(sequences.embedding)  # a pad id may have none
        layout = blocked(lw.block.size * VECTOR, lw.block.size, vector=VECTOR)
        for i in range(lw.cdiv(sequences.embedding.shape[1], layout.size)):
            piece = lw.block.load(sequences.embedding[token].tile(layout.size, i), layout, mask=has_row)
            piece.store(sequences.embedded[batch].tile(layout.size, i))
    if lw.cluster.rank == lw.cluster.size - 1:  # beside the fetch of the embedding
        position = row.step + 1
        positions[batch] = position
        sequences.tokens.at(batch, position).store(token, mask=position >= 0 and position < sequences.tokens.shape[1])
        if sequences.seen is not None:
            sequences.seen.at(batch, token).store(True, mask=token >= 0 and token < sequences.seen.shape[1])
        if eos_ids is not None:
            for i in range(len(eos_ids)):
                sequences.finished.at(batch).store(True, mask=eos_ids[i] == token)


def _require_settings(
    logits: AnyArray,
    seed: AnyArray | None,
    noise: AnyArray | None,
    seen: AnyArray | None,
    suppress_until: AnyArray | None,
    temperature: float,
    top_k: int | None,
    top_p: float,
    repetition_penalty: float,
) -> None:
    require_array("logits", logits, FLOATS)
    if logits.ndim != 2 or surely(logits.shape[1] == 0) or surely(logits.shape[1] > 2**30):
        raise ValueError(f"logits must have shape (B, V), with V from 1 to 2^30; found {logits.shape}")
    require_array("seed", seed, [lw.i64], (1,))
    require_array("noise", noise, [lw.f32], logits.shape)
    require_array("seen", seen, _FLAGS, logits.shape)
    require_array("suppress_until", suppress_until, [lw.i32], logits.shape[:1])
    if seed is not None and noise is not None:
        raise ValueError("seed and noise are two sources of randomness; give one, or none for the greedy choice")
    for name, value in (("temperature", temperature), ("repetition_penalty", repetition_penalty)):
        if not _SMALLEST <= value <= _LARGEST:
            raise ValueError(f"{name} must be positive, from {_SMALLEST:g} to {_LARGEST:g}; found {value}")
    if top_k is not None and surely(top_k < 1):
        raise ValueError(f"top_k must be at least 1, or None; found {top_k}")
    if not 0 <= top_p <= 1:
        raise ValueError(f"top_p must be from 0 to 1; found {top_p}")
    if repetition_penalty != 1 and seen is None:
        raise ValueError("repetition_penalty needs seen, the flags of the tokens that it applies to")


def _require_ids(name: str, ids: AnyArray | None) -> None:
    require_array(name, ids, [lw.i64])
    if ids is not None and ids.ndim != 1:
        raise ValueError(f"{name} must have one axis; found {ids.shape}")


def _prepare(
    kernel: lw.Kernel,
    logits: lw.Array,
    temperature: float,
    top_k: int | None,
    top_p: float,
    penalty: float,
    /,
    *,
    seed: lw.Array | None,
    noise: lw.Array | None,
    seen: lw.Array | None,
    **others: lw.Array | None,
) -> tuple[lw.Launch, Settings]:
    rows, vocabulary = logits.shape
    target = lw.target_of(logits)
    vectors = lw.cdiv(vocabulary, _THREADS * VECTOR)
    room = max(min(target.sm_count // rows, target.max_cluster, _MOST_BLOCKS, vectors), 1)
    blocks = 1 << room.bit_length() - 1
    own_vectors = lw.cdiv(vectors, blocks)
    chunks = lw.cdiv(own_vectors, _MOST_VECTORS)
    chunk = blocks * _THREADS * VECTOR * lw.cdiv(own_vectors, chunks)
    draws = seed is not None or noise is not None
    settings = pack(
        Settings,
        logits=logits,
        seen=seen if penalty != 1 else None,
        penalty=penalty,
        seed=seed,
        noise=noise,
        inverse_temperature=1 / temperature,
        top_k=top_k if draws and top_k is not None and top_k < vocabulary else None,
        top_p=top_p if draws and top_p < 1 else None,
        chunk=chunk,
        has_more_chunks=chunks > 1,
        **others,
    )
    return pdl.launch(kernel, target, rows * blocks, _THREADS, blocks), settings


@operator()
def sample(
    logits: AnyArray,
    seed: AnyArray | None = None,
    steps: AnyArray | None = None,
    *,
    noise: AnyArray | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seen: AnyArray | None = None,
    suppressed: AnyArray | None = None,
    suppress_until: AnyArray | None = None,
    out: AnyArray | None = None,
) -> AnyArray:
    """An i64 token for each row of `logits` of [B, V], after transformers' processors of the same names, in its order.

    With neither `seed` nor `noise` it is the lowest of the likeliest tokens. A draw depends on the i64 `seed` of [1],
    the row, and its i32 `steps[b]`. Or it is the largest `probability / noise`, for f32 `noise` of [B, V] from Exp(1).

    The penalty applies where the flags `seen` of [B, V] are set. The i64 ids `suppressed` are never chosen, or with
    `suppress_until` only once `steps[b]` has reached `suppress_until[b]`.
    """
    _require_settings(logits, seed, noise, seen, suppress_until, temperature, top_k, top_p, repetition_penalty)
    _require_ids("suppressed", suppressed)
    require_array("steps", steps, [lw.i32], logits.shape[:1])
    if steps is None and (seed is not None or suppress_until is not None):
        raise ValueError("seed and suppress_until need steps, an i32 for each row")
    return output(out, logits.shape[:1], lw.i64, like=logits)


@implementation(sample)
def _launch_sample(
    logits: lw.Array,
    seed: lw.Array | None,
    steps: lw.Array | None,
    noise: lw.Array | None,
    temperature: float,
    top_k: int | None,
    top_p: float,
    repetition_penalty: float,
    seen: lw.Array | None,
    suppressed: lw.Array | None,
    suppress_until: lw.Array | None,
    result: lw.Array,
) -> None:
    if not result.size:
        return
    numbers = temperature, top_k, top_p, repetition_penalty
    suppression = {"steps": steps, "suppressed": suppressed, "suppress_until": suppress_until}
    launch, settings = _prepare(sample_kernel, logits, *numbers, seed=seed, noise=noise, seen=seen, **suppression)
    launch(settings, result)


@operator(mutates=("sequences", "positions", "finished", "seen", "embedded"))
def sample_and_append(
    logits: AnyArray,
    sequences: AnyArray,
    positions: AnyArray,
    finished: AnyArray,
    seed: AnyArray | None = None,
    *,
    noise: AnyArray | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seen: AnyArray | None = None,
    eos_ids: AnyArray | None = None,
    suppress_until: AnyArray | None = None,
    pad_id: int = 0,
    embedding: AnyArray | None = None,
    embedded: AnyArray | None = None,
) -> None:
    """`sample`, with `positions` as its steps, and then all that a decoder does before its next step.

    A row that is `finished` takes `pad_id` instead. `positions[b]` grows by 1, and the token goes to that place of the
    i64 `sequences` of [B, L], if it has one. It is marked as `seen`, and finishes its row if it is among `eos_ids`.
    `embedded[b]` becomes its row of `embedding`. With `suppress_until`, it is the `eos_ids` that are suppressed.
    """
    _require_settings(logits, seed, noise, seen, suppress_until, temperature, top_k, top_p, repetition_penalty)
    _require_ids("eos_ids", eos_ids)
    rows = logits.shape[0]
    require_array("sequences", sequences, [lw.i64], (rows, *sequences.shape[-1:]))
    require_array("positions", positions, [lw.i32], (rows,))
    require_array("finished", finished, _FLAGS, (rows,))
    if (embedding is None) != (embedded is None):
        raise ValueError("embedding and embedded must be given together")
    if embedding is not None:
        require_array("embedding", embedding, FLOATS)
        if embedding.ndim != 2 or surely(embedding.shape[0] < logits.shape[1]):
            raise ValueError(f"embedding must have a row for each of {logits.shape[1]} tokens; found {embedding.shape}")
        require_array("embedded", embedded, FLOATS, (rows, embedding.shape[1]))


@implementation(sample_and_append)
def _launch_sample_and_append(
    logits: lw.Array,
    sequences: lw.Array,
    positions: lw.Array,
    finished: lw.Array,
    seed: lw.Array | None,
    noise: lw.Array | None,
    temperature: float,
    top_k: int | None,
    top_p: float,
    repetition_penalty: float,
    seen: lw.Array | None,
    eos_ids: lw.Array | None,
    suppress_until: lw.Array | None,
    pad_id: int,
    embedding: lw.Array | None,
    embedded: lw.Array | None,
) -> None:
    if not logits.size:
        return
    written = {"sequences": sequences, "positions": positions, "finished": finished, "seen": seen, "embedded": embedded}
    read = {"logits": logits, "eos_ids": eos_ids, "suppress_until": suppress_until, "embedding": embedding}
    require_writable(written | read | {"seed": seed, "noise": noise}, written)
    numbers = temperature, top_k, top_p, repetition_penalty
    suppression = {"steps": positions, "suppressed": eos_ids, "suppress_until": suppress_until}
    kernel = sample_and_append_kernel
    launch, settings = _prepare(kernel, logits, *numbers, seed=seed, noise=noise, seen=seen, **suppression)
    state = pack(
        Sequences, tokens=sequences, finished=finished, seen=seen, pad_id=pad_id, embedding=embedding, embedded=embedded
    )
    launch(settings, state)
