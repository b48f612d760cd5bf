import functools
import inspect
import itertools

import numpy as np
import pytest
import torch
from ops.attention.gradients import (
    assert_close,
    differentiated,
    errors,
    in_float64,
    large,
    medium,
    only_on_gpu,
    plain_attention,
    tensors,
)
from sim.expectations import how_many
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from lanewise import ops
from lanewise.ops.attention.varlen.ranges import ranges_of
from lanewise.runtime.arrays.array import describe


def offsets_of(lengths, first=0):
    return list(itertools.accumulate(lengths, initial=first))


def packed_tensors(device, queries, keys, heads=2, k_heads=1, **options):
    return [
        x[0].transpose(0, 1).contiguous()
        for x in tensors(device, queries, keys, heads=heads, k_heads=k_heads, **options)
    ]


def separately(q, k, v, of_queries, of_keys, used=None, **options):
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    lse = q.new_full(q.shape[1::-1], -torch.inf)
    for i, (own, seen) in enumerate(zip(*map(itertools.pairwise, (of_queries, of_keys)), strict=True)):
        own, seen = slice(*own), slice(*seen) if used is None else slice(seen[0], seen[0] + used[i])
        result, own_lse = plain_attention(*(x.transpose(0, 1)[None] for x in (q[own], k[seen], v[seen])), **options)
        out[own], lse[:, own] = result[0].transpose(0, 1), own_lse[0]
    return out, lse


def packed(q, k, v, of_queries, of_keys, window=(-1, -1), function=ops.varlen_attention, **options):
    offsets = [torch.tensor(x, dtype=torch.int32, device=q.device) for x in (of_queries, of_keys)]
    longest = [int(max(np.diff(x), default=0)) for x in (of_queries, of_keys)]
    if q.shape[1] != k.shape[1]:
        options["enable_gqa"] = True
    return function(q, k, v, *offsets, *longest, window_size=window, return_aux=AuxRequest(lse=True), **options)


def both(arrays, of_queries, of_keys, given=None, grad_lse=None, **options):
    """Ours, on the `given` arrays, and separate calls in float64."""
    options |= {"of_queries": of_queries, "of_keys": of_keys}
    given = given or arrays
    found = differentiated(functools.partial(packed, **options), given[:3], given[3], grad_lse)
    return found, in_float64(functools.partial(separately, **options), arrays[:3], arrays[3], grad_lse)


def test_the_arguments_are_pytorchs():
    ours, theirs = (inspect.signature(f).parameters for f in (ops.varlen_attention, varlen_attn))
    described = [[(x.name, x.kind, x.default) for x in parameters.values()] for parameters in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]


@medium
def test_empty_sequences_and_queries_with_no_keys(either_backward, device):
    of_queries, of_keys = offsets_of([0, 1, 0, 1, 2]), offsets_of([2, 3, 0, 5, 0])
    found, wanted = both(packed_tensors(device, 4, 10, dtype=torch.float16), of_queries, of_keys)
    assert_close(found, wanted)
    out, grad_q, grad_k, grad_v = found
    assert not any(x.any() for x in (out[2:], grad_q[2:], grad_k[:2], grad_v[:2]))


@large
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (30, 5)], ids=str)
@pytest.mark.parametrize("size", [64, 128])
def test_sequences_that_share_tiles(either_backward, device, window, size):
    of_queries, of_keys = offsets_of([130, 1, 0, 60, 200, 7], 3), offsets_of([130, 150, 140, 9, 260, 0], 130)
    arrays = packed_tensors(device, 540, 900, size=size)
    grad_lse = torch.randn(2, 540, device=device)
    assert_close(*both(arrays, of_queries, of_keys, grad_lse=grad_lse, window=window, scale=0.1))


@medium
@pytest.mark.parametrize("spoilt", how_many([2], range(4)))
def test_nan_stays_in_its_sequence_and_unused_tokens_may_hold_it(either_backward, device, spoilt):
    """The second sequence has one in Q, K, V or the result's gradient."""
    offsets = [0, 4, 6]
    arrays = packed_tensors(device, 8, 8, dtype=torch.float16)
    given = [x.clone() for x in arrays]
    for x in given:
        x[6:] = torch.nan
    given[spoilt][4, 0, 3] = torch.nan
    found, wanted = both(arrays, offsets, offsets, given, grad_lse=torch.ones(2, 8, device=device))
    assert_close([x[:4] for x in found], [x[:4] for x in wanted])
    assert found[1][4:6].isnan().any() and not any(x[6:].any() for x in found)


@medium
@pytest.mark.parametrize(("spoilt", "junk"), [(2, torch.nan), (3, torch.nan), (2, 3e38)])
def test_an_unused_token_that_spoils_single_rows(either_backward, device, spoilt, junk):
    """Its value, or its row of the result's gradient. The large one overflows with the third query's alone."""
    arrays = packed_tensors(device, 6, 6, heads=1)
    arrays[3][:, 0, 0] = torch.tensor([0, 0, 4, 0, 0, 0])
    given = [x.clone() for x in arrays]
    given[spoilt][5, 0, 0] = junk
    assert_close(*both(arrays, [0, 4], [0, 4], given))


@large
def test_the_log_sum_exp_and_a_cache_with_unused_slots(device):
    q, k, v, _ = packed_tensors(device, 3, 1500)
    of_queries, of_keys, used = [0, 1, 1, 3], [0, 500, 1000, 1500], [9, 100, 30]
    wanted = separately(q.double(), k.double(), v.double(), of_queries, of_keys, used, window=(-1, 0))
    k[9:500] = v[1030:] = torch.nan
    found = packed(q, k, v, of_queries, of_keys, (-1, 0), seqused_k=torch.tensor(used, device=device))
    assert_close(found, wanted)
    torch.testing.assert_close(found[1], wanted[1].float())


@pytest.mark.parametrize(("queries", "keys", "offsets"), [(0, 5, [0, 0]), (5, 0, [0, 0]), (5, 5, [0])])
def test_nothing_to_attend(device, queries, keys, offsets):
    *operands, grad = packed_tensors(device, queries, keys)
    found = differentiated(functools.partial(packed, of_queries=offsets, of_keys=offsets), operands, grad)
    assert all(torch.equal(x, torch.zeros_like(like)) for x, like in zip(found, (grad, *operands), strict=True))


@pytest.mark.parametrize("seed", range(6))
def test_queries_and_keys_agree_on_which_blocks_meet(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 12, (2, 9)) * (random.random((2, 9)) < 0.7)
    offsets = np.cumsum(lengths[:, :-1], axis=1, dtype=np.int32)
    tokens = tuple(map(int, lengths.sum(axis=1)))
    window = tuple(map(int, random.integers(-1, 4, 2)))
    ranges = ranges_of(tuple(describe("", x) for x in offsets), tokens, window, wants_keys=True)
    meets = []
    for (first, end), others in zip((x._source for x in ranges), tokens[::-1], strict=True):
        blocks = np.arange(-(-others // 4))
        meets.append([(first[i] // 4 <= blocks) & (4 * blocks < end[i : i + 4][-1]) for i in range(0, len(first), 4)])
    np.testing.assert_array_equal(meets[0], np.transpose(meets[1]))


@only_on_gpu
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0)], ids=str)
def test_the_error_is_at_most_twice_pytorchs(either_backward, window):
    offsets = offsets_of(np.random.default_rng(0).integers(1, 700, 20).tolist())
    arrays = packed_tensors("cuda", offsets[-1], offsets[-1], heads=4, k_heads=4, size=128)
    found, wanted = both(arrays, offsets, offsets, window=window)
    pytorchs = functools.partial(packed, of_queries=offsets, of_keys=offsets, window=window, function=varlen_attn)
    theirs = differentiated(pytorchs, arrays[:3], arrays[3])
    assert all(a <= 2 * b for a, b in zip(errors(found, wanted), errors(theirs, wanted), strict=True))


@pytest.mark.gpu
def test_a_graph_follows_new_offsets():
    *operands, grad = arrays = packed_tensors("cuda", 600, 600, k_heads=2)
    offsets = torch.tensor([0, 100, 600], dtype=torch.int32, device="cuda")
    step = functools.partial(
        differentiated, lambda *x: ops.varlen_attention(*x, offsets, offsets, 600, 600), operands, grad
    )
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    offsets.copy_(torch.tensor([0, 333, 400]))
    graph.replay()
    assert_close(found, both(arrays, offsets.tolist(), offsets.tolist())[1])


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"cu_seq_q": torch.tensor([0, 9, 4])}, AssertionError, "cu_seq_q must rise from 0 to at most 8"),
        ({"cu_seq_k": torch.tensor([-1, 4, 8])}, AssertionError, "cu_seq_k must rise"),
        ({"seqused_k": torch.tensor([4, 5])}, AssertionError, r"seqused_k\[1\] must be from 0 to 4"),
        ({"cu_seq_k": torch.tensor([0, 8])}, ValueError, r"cu_seq_k must have shape \(3,\)"),
        ({"cu_seq_q": torch.zeros(3)}, TypeError, "cu_seq_q must be i32 or i64"),
        ({"query": torch.zeros(8, 4, 16).half()}, ValueError, "pass enable_gqa=True"),
        ({"query": torch.zeros(1, 8, 2, 16).half()}, ValueError, r"query must be \[tokens"),
        ({"window_size": (-2, 0)}, ValueError, "each side of window_size"),
        ({"block_table": torch.zeros(2, 1)}, ValueError, "takes no block_table"),
        ({"num_splits": 1}, ValueError, "takes no num_splits"),
        (
            {"seqused_k": torch.tensor([4, 4]), "key": torch.zeros(8, 2, 16).half().requires_grad_()},
            ValueError,
            "seqused_k is for inference",
        ),
    ],
)
def test_refusals(changes, kind, message):
    arguments = dict.fromkeys(("query", "key", "value"), torch.zeros(8, 2, 16).half())
    arguments |= dict.fromkeys(("cu_seq_q", "cu_seq_k"), torch.tensor([0, 4, 8])) | {"max_q": 4, "max_k": 4}
    with pytest.raises(kind, match=message):
        ops.varlen_attention(**arguments | changes)
