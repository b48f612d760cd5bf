"""What a block of the Hopper backward kernel does next. One warp works that out, and tells all the others.

A piece of *work* is a block of keys. In each of its *steps* they meet one block of queries, which they then *visit*.
Work is drawn from a counter, lower keys first. A visitor waits only for lower keys, so whatever it waits for is already
running, however few blocks are resident.
"""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.backward.arguments import BackwardArgs
from lanewise.ops.attention.backward.hopper_config import BackwardConfig
from lanewise.ops.attention.block_lists import KINDS
from lanewise.ops.attention.masks import FIRST_ENTRY, MASK_BLOCK
from lanewise.ops.attention.schedule import Schedule
from lanewise.ops.common.divisor import Divisor

_RECORDS = 8  # enough to span from the loads, which lead, to the sums of dQ, which trail
_IS_MASKED, _IS_LAST_VISIT = 1, 2


class Work(NamedTuple):
    batch: lw.Value
    split_head: lw.Value  # a head of K and V times the splits, plus the split
    key_block: lw.Value
    steps: lw.Value  # at least one, until the work runs out


class Step(NamedTuple):
    head: lw.Value
    query_block: lw.Value
    turn: lw.Value  # how many blocks of keys visit these queries earlier
    flags: lw.Value

    @property
    def is_masked(self) -> lw.Value:
        return self.flags & _IS_MASKED != 0

    @property
    def is_last_visit(self) -> lw.Value:
        return self.flags & _IS_LAST_VISIT != 0

    @property
    def fetches_sum(self) -> lw.Value:
        return self.is_last_visit & (self.turn > 0)


def rejoin() -> None:
    """Follows a branch of one lane that would otherwise end together with a branch or a loop of the whole warp.

    The assembler would take the pipelines' counters to differ by lane from there on, and find no registers for them.
    """
    nv.pin(lw.i32(0))


def release(pipeline: lw.Pipeline) -> None:
    pipeline.release()
    rejoin()


@lw.device
def arrive_as_warp(barrier: lw.Barrier) -> None:
    lw.warp.sync()
    if lw.warp.leader:
        barrier.arrive()
    rejoin()


class StepQueue:
    """Each piece of work, followed by its steps. All threads make it, and then sync. Whole warps use it."""

    def __init__(self, planner: lw.Group, readers: lw.Group) -> None:
        self._requests = lw.Pipeline(1, planner)
        self._records = lw.shared(lw.i32, (_RECORDS, 4))
        self._pipeline = lw.Pipeline(_RECORDS, readers)

    @lw.device
    def put(self, record: Work | Step) -> None:
        stage, full = self._pipeline.acquire()
        lw.warp.sync()
        if lw.warp.leader:
            self._records[stage] = lw.vector(record, lw.i32)
            full.arrive()
        rejoin()

    def ask_for_work(self) -> None:
        """As late as will do. Work that a block has drawn but not begun holds up the keys after it."""
        arrive_as_warp(self._requests.acquire()[1])

    def await_request(self) -> None:
        self._requests.wait()
        release(self._requests)

    def _take(self) -> list[lw.Value]:
        words = [lw.shuffle(word, 0) for word in self._records[self._pipeline.wait()].load()]  # to uniform registers
        release(self._pipeline)
        return words

    def next_work(self) -> Work:
        return Work(*self._take())

    def next_step(self) -> Step:
        return Step(*self._take())


def visitors(
    args: BackwardArgs, config: BackwardConfig, batch: lw.Scalar, head: lw.Scalar, query_block: lw.Scalar
) -> lw.Value:
    """How many blocks of keys visit these queries."""
    first_query = query_block * config.block_m
    if args.query_mask.lists is not None:
        counts = args.query_mask.lists.entries[batch, head, first_query // MASK_BLOCK, :FIRST_ENTRY].load()
        return lw.i32(sum(counts) * (MASK_BLOCK // config.block_n))
    mask = args.query_mask
    first, end = mask.seen_range(first_query, config.block_m, config.block_n)
    if mask.lowest is not None:  # the range may hold the last block for the sake of its padding alone
        end = lw.where(first_query + mask.lowest < mask.keys, end, 0)
    return lw.maximum(end - first, 0)


def _turn(args: BackwardArgs, config: BackwardConfig, work: Work, head: lw.Scalar, query_block: lw.Scalar) -> lw.Value:
    first_query = query_block * config.block_m
    if args.visits is None:
        return work.key_block - args.query_mask.seen_range(first_query, config.block_m, config.block_n)[0]
    parts = MASK_BLOCK // config.block_n
    visit = args.visits[work.batch, head, first_query // MASK_BLOCK, work.key_block // parts]
    return lw.i32(visit // KINDS * parts + work.key_block % parts)


@lw.device
def _draw(schedule: Schedule) -> lw.Value:
    assert schedule.counter is not None
    index = lw.i32(0)
    if lw.warp.leader:
        index = lw.atomic_add(schedule.counter, 0, 1)
    return lw.shuffle(index, 0)


@lw.device
def _plan_work(args: BackwardArgs, config: BackwardConfig, splits: Divisor, work: Work, queue: StepQueue) -> None:
    """Steps go from the last queries down, through all the group's heads at each, and are dealt round the splits.

    So under a causal mask too, each block of keys repeats the start of the path that the one before it took.
    """
    kv_head, split = splits.divmod(work.split_head)
    group = args.group
    first_head = kv_head * group.value
    first_key = work.key_block * config.block_n
    listed_head = first_head + group.divmod(split)[1]  # heads whose lists differ are in different splits
    blocks = args.query_blocks(work.batch, listed_head, first_key, config.block_n, config.block_m)
    first, end = (splits.divmod(n * group.value + splits.value - 1 - split)[0] for n in (blocks.first, blocks.end))
    queue.put(work._replace(steps=lw.maximum(end - first, 1)))
    past_the_queries = lw.cdiv(args.key_mask.keys, config.block_m)
    for i in range(end - 1, first - 1, -1):
        place, member = group.divmod(i * splits.value + split)
        head = first_head + member
        query_block = lw.i32(blocks.block_at(place))
        flags = lw.where(blocks.is_masked(place), _IS_MASKED, 0)
        turn = lw.i32(0)
        is_last_visit = lw.bool_(True)
        if query_block < past_the_queries:
            turn = _turn(args, config, work, head, query_block)
            is_last_visit = turn == visitors(args, config, work.batch, head, query_block) - 1
        queue.put(Step(head, query_block, turn, flags | lw.where(is_last_visit, _IS_LAST_VISIT, 0)))
    if end == first:  # a step that adds nothing spares the other warps a special case
        queue.put(Step(first_head, lw.i32(past_the_queries), lw.i32(0), lw.i32(_IS_MASKED | _IS_LAST_VISIT)))


@lw.device
def plan(args: BackwardArgs, config: BackwardConfig, schedule: Schedule, splits: Divisor, queue: StepQueue) -> None:
    zero = lw.i32(0)
    index = _draw(schedule)
    while index < schedule.length(schedule.heads):
        batch, split_head, from_the_end, _ = schedule.locate(index, schedule.heads)
        key_block = schedule.q_blocks.value - 1 - from_the_end
        _plan_work(args, config, splits, Work(lw.i32(batch), lw.i32(split_head), lw.i32(key_block), zero), queue)
        queue.await_request()
        index = _draw(schedule)
    queue.put(Work(zero, zero, zero, zero))
