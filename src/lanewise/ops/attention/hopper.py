"""Attention on Hopper. Persistent blocks walk the queries; in each, one thread feeds a ring of key tiles by TMA, and
warpgroups of 64 queries consume it. The blocks of a cluster share a head: one fetches K for both, and the other V.

The tensor cores and the softmax must overlap. Where three or four warpgroups fit, each takes one tile at a time, and
they overlap one another. Two have the registers to overlap their own tiles.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention import softmax
from lanewise.ops.attention.centres import Centres
from lanewise.ops.attention.launches import follow, split
from lanewise.ops.attention.operands import RUNS, TILE
from lanewise.ops.attention.sight import Sight, Sweep
from lanewise.ops.attention.softmax import WORDS, Lines, Rows

ROWS = 64  # of a warpgroup
_REGISTERS = {2: 240, 3: 160, 4: 112}  # of a consuming thread, by the number of their warpgroups


class Plan(NamedTuple):
    teams: int  # warpgroups that consume
    blocks: int  # in a cluster
    overlaps: bool  # whether a team holds two tiles of scores
    is_mixed: bool  # whether half the rows take `softmax.CUBIC`, to relieve the special-function unit


class Preset:
    """Fills an accumulator with `softmax.OFFSET` by one fp8 product, which costs a warp far less than 64 additions.

    Every 16 bytes of its operands hold one 3072 or one 2048. Their descriptors have no strides, so 128 bytes repeat.
    """

    def __init__(self) -> None:
        self.operands, t = lw.shared(lw.e5m2, (2, 128), align=128), lw.thread_idx.x
        values = lw.where(t % 16 == 0, lw.vector([3072.0, 2048.0]), 0.0)
        self.operands[:, t % 128].store(values, mask=t < 128)
        nv.fence_proxy_async("shared")

    def start(self, acc: lw.Accumulator) -> None:
        a, b = (lw.u64(operand.address >> 4 & 0x3FFF) for operand in self.operands)
        nv.wgmma_fence()
        nv.wgmma_mma_async(acc.cells.view(lw.f32), a, b, False, shape=(ROWS, TILE, 32), atype=lw.e5m2)


class Products:
    """One tile's scores, and then the sums of its product with `channels` of V."""

    def __init__(self, team: lw.Group, channels: int, preset: Preset) -> None:
        self.qk = lw.Accumulator(team, lw.i32, (ROWS, TILE), using=nv.wgmma_mma_async, inputs=lw.i8)
        same = self.qk.cells if channels == TILE else None  # sharing just some would have the products serialised
        self.pv = lw.Accumulator(team, lw.i32, (ROWS, channels), using=nv.wgmma_mma_async, inputs=lw.u8, at=same)
        self.preset, self.p_layout = preset, self.pv.a_layout(TILE)

    def start_scores(self, q: lw.Tensor, k: lw.Tensor) -> None:
        self.preset.start(self.qk)
        lw.mma(self.qk, q, k.T, fence=False)

    def scores(self) -> lw.Tile:
        return softmax.by_key(self.qk.load())

    def start_sums(self, p: Any, v: lw.Tensor) -> None:
        lw.mma(self.pv, lw.Tile(p, self.p_layout, self.pv.group), v.T, accumulate=False)


class Consumer(NamedTuple):
    """One warpgroup's work on 64 queries. All but `q_scale` are in shared memory."""

    ring: lw.Pipeline
    q: lw.Tensor
    k: lw.Tensor
    v: lw.Tensor
    k_scales: lw.Tensor
    q_scale: Any

    def start(self, x: Products, stage: Any, rows: Rows) -> Any:
        """Start a tile's scores, and give their gain."""
        x.start_scores(self.q, self.k[stage])
        return self.q_scale * x.qk.group.load(self.k_scales[stage][:, None], rows.denominator)

    @lw.device
    def one_tile(self, rows: Rows, x: Products, fit: Any) -> Rows:
        stage = self.ring.wait()
        gain = self.start(x, stage, rows)
        nv.wgmma_wait_group(0)
        scores, lines = fit(x.scores(), gain)
        p, weight = softmax.probabilities(scores, lines, x.p_layout), None
        for part in lw.unroll(len(rows.totals)):
            x.start_sums(p, self.v[stage].tile((x.pv.shape[1], TILE), (part, 0)))
            if part == 0:
                rows, weight = rows.weigh(lines.peak, p)
            nv.wgmma_wait_group(0)
            if part == len(rows.totals) - 1:
                self.ring.release()
            rows = rows.add(x.pv.load(), weight, part)
        return rows

    @lw.device
    def overlapped(self, rows: Rows, a: Products, b: Products, tiles: Any, fit: Any) -> Any:
        """An even number of whole tiles.

        The second half of a tile's bytes is made under the next tile's scores, whose maxima are found under its sums.
        """

        def begin(x: Products, lines: Lines) -> Any:
            return nv.pin(softmax.probabilities(x.scores(), lines, x.p_layout, WORDS[:8]))

        def finish(rows: Rows, x: Products, stage: Any, lines: Lines, p: Any) -> Any:
            p = lw.vector([p, softmax.probabilities(x.scores(), lines, x.p_layout, WORDS[8:])])
            x.start_sums(p, self.v[stage])
            return rows.weigh(lines.peak, p)

        def step(x: Products, y: Products, state: Any, has_more: Any) -> Any:
            rows, stage, following, lines, p = state
            gain = self.start(y, following, rows)
            nv.schedule_barrier()  # or the assembler starts the scores only after the exponentials
            rows, weight = finish(rows, x, stage, lines.pinned(), p)
            nv.wgmma_wait_group(1)
            lines, stage = fit(y.scores(), gain)[1].pinned(), following
            if has_more:
                following = self.ring.wait()  # whose loop also keeps the next wait from moving up
            nv.wgmma_wait_group(0)
            self.ring.release()
            return rows.add(x.pv.load(), weight), stage, following, lines, begin(y, lines)

        stage = self.ring.wait()
        gain, following = self.start(a, stage, rows), self.ring.wait()
        nv.wgmma_wait_group(0)
        _, lines = fit(a.scores(), gain)
        state = rows, stage, following, lines, begin(a, lines)
        while True:
            tiles -= 2
            state = step(a, b, state, tiles > 0)
            if tiles <= 0:
                break
            state = step(b, a, state, True)
        rows, weight = finish(state[0], b, state[1], *state[3:])
        nv.wgmma_wait_group(0)
        self.ring.release()
        return rows.add(b.pv.load(), weight)


def ticket(turn: Any, place: Any, clusters: Any) -> Any:
    """The number of the work that a cluster takes. They go in one order and then in the other."""
    return turn * clusters + lw.where(turn % 2 == 0, place, clusters - 1 - place)


def causal_window(number: Any, heads: Any, windows: Any, band: Any) -> tuple[Any, Any]:
    """A head and a window of its queries. Later windows cost more, and this order evens out the clusters' shares.

    Each `band` of heads goes from dear to cheap or from cheap to dear, in turn, so that the last ends with cheap.
    """
    bands, within = split(heads * windows - 1 - number, band * windows)
    window, head = split(within, lw.minimum(band, heads - bands * band))
    return bands * band + head, lw.where(bands % 2 == 0, window, windows - 1 - window)


def fetch(source: Any, head: Any, index: Any, stage: Any, full: lw.Barrier, sharers: Any = None) -> None:
    for j in range(stage.shape[1] // source.box_shape[2]):
        lw.copy(source.box(head, index, j), stage.tile(source.box_shape[1:], (0, j)), barrier=full, multicast=sharers)


@lw.kernel(max_registers=168)
def hopper_attention(
    q: Any, k: Any, v: Any, q_scales: Any, k_scales: Any, v_scales: Any, k_centres: Any, lists: Any, counts: Any,
    mask: Any, out: Any, keys: int, group: int, windows: int, band: int, *, CAUSAL: lw.Const, PLAN: lw.Const,
) -> None:  # fmt: skip
    """`group` query heads share a key head, and each has `windows` windows of a cluster's queries."""
    width, teams, blocks = v.box_shape[1], PLAN.teams, lw.cluster.blocks
    stages, q_stages, channels = (5, 2, width) if width < 256 else (3, 1, width // 2)
    k_stage = lw.shared(lw.i8, (stages, TILE, width), swizzle=k.swizzle)
    v_stage = lw.shared(lw.u8, (stages, width, TILE), swizzle=v.swizzle)
    q_stage = lw.shared(lw.i8, (q_stages, teams * ROWS, width), swizzle=q.swizzle)
    scale_stage, preset, workers = lw.shared(lw.f32, (stages, RUNS)), Preset(), lw.warps(4, 4 + 4 * teams)
    ring, q_ring = lw.Pipeline(stages, workers, across=lw.cluster), lw.Pipeline(q_stages, workers)
    lw.cluster.sync()
    follow(True)

    heads, clusters, together = lw.i32(out.shape[0]), lw.i32(lw.cluster.count), blocks * teams * ROWS

    def for_each_window(work: Any) -> None:
        turn = 0
        while (number := ticket(turn, lw.i32(lw.cluster.index), clusters)) < heads * windows:
            head, window = causal_window(number, heads, windows, band) if CAUSAL else split(number, windows)
            sight = Sight.of(head, keys, counts, lists, mask, CAUSAL)
            sweep = sight.sweep((window + 1) * together)
            work(head, split(head, group)[0], window * blocks + lw.cluster_rank, sight, sweep)
            turn += 1

    def produce(head: Any, k_head: Any, place: Any, sight: Sight, sweep: Sweep) -> None:
        s, full = q_ring.acquire()
        if nv.elect_sync():
            full.arrive(expect_tx=q_stage[0].nbytes)
            fetch(q, head, place, q_stage[s], full)
        for step in range(sweep.steps):
            j = sweep.tile_at(step)
            scales, sharers = k_scales[k_head, j, 0, :RUNS].load(), 0b11 if blocks > 1 else None
            s, full = ring.acquire()
            if nv.elect_sync():
                scale_stage[s] = scales
                full.arrive(expect_tx=k_stage[0].nbytes + v_stage[0].nbytes)
                if lw.cluster_rank == 0:
                    fetch(k, k_head, j, k_stage[s], full, sharers)
                if lw.cluster_rank == blocks - 1:
                    fetch(v, k_head, j, v_stage[s], full, sharers)

    def consume(head: Any, k_head: Any, place: Any, sight: Sight, sweep: Sweep) -> None:
        team = workers.split(128)
        a, b, index = Products(team, channels, preset), Products(team, channels, preset), place * teams + team.index
        rows = Rows.start(team, a.qk.layout, a.pv.layout, width // channels)
        q_scale = functools.partial(team.load, q_scales[head].tile(ROWS, index)[:, None, None], rows.reference)
        own_q = q_stage[q_ring.wait()].tile((ROWS, width), (team.index, 0))
        work = Consumer(ring, own_q, k_stage, v_stage, scale_stage, q_scale())
        centres = Centres.of(k_centres[k_head], k_scales[k_head], sight.keys)
        fit = functools.partial(softmax.fit, curves=softmax.MIXED if PLAN.is_mixed else softmax.EXACT)
        whole, reach = sight.whole(index * ROWS), sight.reach((index + 1) * ROWS)
        quick = lw.where(centres.exist, 0, whole)
        if PLAN.overlaps:
            quick -= quick % 2
            if quick > 0:
                rows = work.overlapped(rows, a, b, quick, fit)
        else:
            for _ in range(quick):
                rows = work.one_tile(rows, a, fit)
        for step in range(quick, sweep.steps):
            if (j := sweep.tile_at(step)) >= reach:  # only later queries see it
                ring.wait()
                ring.release()
                continue
            again = work if teams < 4 else work._replace(q_scale=q_scale())  # four have no registers to keep it in
            shift, window = centres.logits(j, own_q, again.q_scale, rows.denominator), sight.window(ROWS, index, j)
            if window is not None and width < 256:  # there are registers to have it arrive under the scores
                window = team.load(window, softmax.by_key(team.full(0, lw.i32, a.qk.layout)))
            fit_any = sight.fit(window, index, j, shift, step < whole, step >= sweep.length, 1 if width < 256 else 4)
            rows = again.one_tile(rows, a, fit_any)
        nv.fence_proxy_async("shared")  # `centres` may have loaded the queries
        q_ring.release()
        rows.store(v_scales[k_head], out[head], index)

    if workers.active:
        nv.setmaxnreg(_REGISTERS[teams], action="inc")
        for_each_window(consume)
    else:
        nv.setmaxnreg(32 if teams > 2 else 24, action="dec")
        if lw.warp_idx == 0:  # the whole warp, so that its counters go in uniform registers; it has few others
            for_each_window(produce)
    if blocks > 1:  # the peer may still be releasing our stages
        nv.barrier_cluster_arrive(order="relaxed")
        nv.barrier_cluster_wait()
