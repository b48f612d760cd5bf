"""What each lane knows to be over.

A clock is a row of one table, and is never changed once it is in use, so the lanes of a warp or a block that know the
same share one. Row 0 knows nothing. What a lane knows of its own columns is kept beside the table, in `own`, so that
a lane needs no row to itself. What a row knows of other clusters, which is mostly nothing, is a `Known`.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.sim.checker.columns import WRITTEN, Columns, Plane
from lanewise.sim.checker.epochs import Epochs
from lanewise.sim.checker.keys import distinct, matches, run_starts
from lanewise.sim.lanes import Lanes

_ALWAYS = np.iinfo(np.int32).max
_MOST_RECENT = 64
_NOTHING: dict[int, Array] = {}


def _union(some: dict[int, Array], others: dict[int, Array]) -> dict[int, Array]:
    if len(some) < len(others):
        some, others = others, some
    if not others or some is others:
        return some
    result = dict(some)
    for cluster, times in others.items():
        if (have := result.setdefault(cluster, times)) is not times:
            result[cluster] = np.maximum(have, times)
    return result


class Known(NamedTuple):
    """Clocks of any clusters, by their numbers. Those along a chain of atomics share all but their `recent` part."""

    settled: dict[int, Array] = _NOTHING
    recent: dict[int, Array] = _NOTHING

    def union(self, other: Known) -> Known:
        if other is self or other is UNKNOWN:
            return self
        if self is UNKNOWN:
            return other
        settled = _union(self.settled, other.settled)
        recent = _union(self.recent, other.recent)
        return Known(_union(settled, recent)) if len(recent) > _MOST_RECENT else Known(settled, recent)

    def of(self, cluster: int) -> Array | None:
        old = self.settled.get(cluster)
        new = self.recent.get(cluster)
        return new if old is None else old if new is None else np.maximum(old, new)


UNKNOWN = Known()


class Source(NamedTuple):
    """What some lanes have to tell."""

    lanes: Array
    rows: Array
    own: Array

    def among(self, chosen: Array) -> Source:
        return Source(self.lanes[chosen], self.rows[chosen], self.own[chosen])


class VectorClocks:
    def __init__(self, columns: Columns, lanes: Lanes, epochs: Epochs) -> None:
        self.columns = columns
        self.epochs = epochs
        self.now = 1
        self._lanes = lanes
        self.rank = np.arange(lanes.count) % columns.threads  # in the cluster
        self.cluster = np.zeros(lanes.count, np.int64)
        self.own = np.zeros((lanes.count, columns.owned.shape[1]), np.int32)
        self.own[:, : columns.immediate] = _ALWAYS
        self.table = np.zeros((64, columns.width), np.int32)
        self._abroad: dict[int, Known] = {}
        self._free = np.arange(1, len(self.table))
        self._held: list[Array] = []
        self._allowance = 32  # rows that may be made before the unused ones are collected
        self.row = self.holder(lanes.count)

    def holder(self, shape: Any) -> Array:
        """An array whose rows stay alive."""
        self._held.append(np.zeros(shape, np.int64))
        return self._held[-1]

    def start(self, lanes: Array, clusters: Array) -> None:
        self.row[lanes] = 0
        self.own[lanes, self.columns.immediate :] = 0
        self.cluster[lanes] = clusters

    def epoch(self, lanes: Array, plane: Plane, site: int) -> Any:
        """For accesses that these lanes make now."""
        actors = self.columns.owned[:, plane.number][self.rank[lanes]]
        return (self.cluster[lanes] << self.epochs.cluster_shift) + actors + self.epochs.make(self.now, site)

    # Rows

    def collect(self) -> None:
        """Free the rows that no holder has. Call it only where no others are in use."""
        if self._allowance <= 0:
            live = np.zeros(len(self.table), bool)
            live[0] = True
            for rows in self._held:
                live[rows] = True
            self._free = (~live).nonzero()[0]
            self._allowance = max(int(live.sum()) // 4, 32)
            self._abroad = {row: known for row, known in self._abroad.items() if live[row]}

    def add(self, clocks: Array) -> Array:
        count = len(clocks)
        size = len(self.table)
        if count > len(self._free):
            grown = np.zeros((2 * size + count, self.columns.width), np.int32)
            grown[:size] = self.table
            self.table = grown
            self._free = np.concatenate([self._free, np.arange(size, len(grown))])
        rows = self._free[:count]
        self._free = self._free[count:]
        self.table[rows] = clocks
        self._allowance -= count
        return rows

    def _inherit(self, heirs: Array, rows: Array) -> None:
        if not self._abroad:
            return
        made: dict[tuple[int, int], tuple[Known, Known]] = {}  # keeps the first operand, and so its id, alive
        for heir, row in zip(heirs.tolist(), rows.tolist(), strict=True):
            if known := self._abroad.get(row):
                had = self._abroad.get(heir, UNKNOWN)
                if (key := (id(had), id(known))) not in made:
                    made[key] = had, had.union(known)
                self._abroad[heir] = made[key][1]

    def joined(self, some: Array, others: Array) -> Array:
        """Rows that know what either of each pair does."""
        firsts, numbers = distinct(some * len(self.table) + others)
        some = some[firsts]
        others = others[firsts]
        if not some.any() or not others.any():
            found: Array = (some + others)[numbers]
            return found
        clocks = self.table[some]
        rows = self.add(np.maximum(clocks, self.table[others], out=clocks))
        self._inherit(rows, some)
        self._inherit(rows, others)
        return rows[numbers]

    def weakened(self, rows: Array, strength: int) -> Array:
        firsts, numbers = distinct(rows)
        return self.add(self.table[rows[firsts]] & self.columns.carried[strength])[numbers]

    def source(self, lanes: Array) -> Source:
        return Source(lanes, self.row[lanes], np.minimum(self.own.take(lanes, axis=0), self.now))

    def pooled(self, pools: Array, which: Array, source: Source, strength: int = WRITTEN) -> Array:
        """New rows: each of `pools`, with what its lanes tell it. `which` numbers each lane's pool, and omits none."""
        firsts, _ = distinct(which * len(self.table) + source.rows)
        targets = which[firsts]
        rows = source.rows[firsts]
        if len(targets) == len(pools):
            clocks = self.table[rows]
        else:
            turns = np.arange(len(targets)) - targets.searchsorted(targets)
            clocks = self.table[rows[turns == 0]]
            for turn in range(1, turns.max() + 1):
                now = turns == turn
                clocks[targets[now]] = np.maximum(clocks[targets[now]], self.table[rows[now]])
        places = self.columns.owned.take(self.rank[source.lanes], axis=0)
        places += (which * self.columns.width).repeat(places.shape[1]).reshape(places.shape)
        np.maximum.at(clocks.reshape(-1), places.reshape(-1), source.own.reshape(-1))
        if strength < WRITTEN:
            clocks &= self.columns.carried[strength]
        if pools.any():
            np.maximum(clocks, self.table[pools], out=clocks)
        made = self.add(clocks)
        self._inherit(made, pools)
        if strength == WRITTEN:
            self._inherit(made[targets], rows)
        return made

    def pour(self, holder: Array, places: Array, source: Source, strength: int = WRITTEN) -> None:
        """Add what each lane tells to the row at its place of a holder."""
        if len(places):
            firsts, which = distinct(places)
            holder[places[firsts]] = self.pooled(holder[places[firsts]], which, source, strength)

    def learn(self, lanes: Array, rows: Array) -> None:
        self.row[lanes] = self.joined(self.row[lanes], rows)

    def fence_proxy(self, lanes: Array, spaces: list[str]) -> None:
        old = self.row[lanes]
        firsts, numbers = distinct(old)
        clocks = self.table[old[firsts]]
        for twins in map(self.columns.twins.__getitem__, spaces):
            for column, twin in twins.columns:
                np.maximum(clocks[:, twin], clocks[:, column], out=clocks[:, twin])
            for plane, twin_plane in twins.planes:
                self.own[lanes, twin_plane] = np.minimum(self.own[lanes, plane], self.now)
        rows = self.add(clocks)
        self._inherit(rows, old[firsts])
        self.row[lanes] = rows[numbers]

    # Other clusters

    def export(self, row: int, cluster: int) -> Known:
        return self._abroad.get(row, UNKNOWN).union(Known(recent={cluster: self.table[row].copy()}))

    def export_all(self, rows: Array, clusters: Array) -> Known:
        """The union of each row's `export`, in time that grows with the rows and not with their square."""
        at_home: dict[int, Array] = {}
        for row, cluster in zip(rows.tolist(), clusters.tolist(), strict=True):
            at_home[cluster] = np.maximum(self.table[row], at_home.get(cluster, 0))
        abroad = {id(known): known for row in rows.tolist() if (known := self._abroad.get(row))}
        return functools.reduce(Known.union, abroad.values(), Known(at_home))

    def imported(self, news: list[Known], clusters: list[int]) -> Array:
        """A row for each, as a lane of that cluster has it."""
        clocks = np.zeros((len(news), self.columns.width), np.int32)
        for clock, known, cluster in zip(clocks, news, clusters, strict=True):
            if (times := known.of(cluster)) is not None:
                clock[:] = times
        rows = self.add(clocks)
        self._abroad.update(
            (row, known) for row, known in zip(rows.tolist(), news, strict=True) if known is not UNKNOWN
        )
        return rows

    # Looking up

    def unknown(self, lanes: Array, columns: Any, times: Any) -> Array:
        """The positions at which a lane does not know its cluster's column up to that time."""
        doubts: Array = (self.table.reshape(-1)[self.row[lanes] * self.columns.width + columns] < times).nonzero()[0]
        if len(doubts):
            lanes = lanes[doubts]
            columns = columns[doubts]
            times = times[doubts]
            planes = self.columns.plane_of[columns]
            count = self.own.shape[1]
            is_own = self.columns.owned.take(self.rank[lanes] * count + planes) == columns
            doubts = doubts[~is_own | (self.own.take(lanes * count + planes) < times)]
        return doubts

    def unordered(self, epochs: Array, lanes: Array, twins: Array | None = None, group_size: int = 0) -> Array:
        """The positions at which an epoch's access is not known to be over.

        With `twins` the lanes look through the async proxy. With `group_size`, each lane stands for that many
        threads, who must all know.
        """
        if group_size:
            everyone = (lanes[run_starts(lanes)][:, None] + np.arange(group_size)).reshape(-1)
            starts = run_starts(self.row[everyone], np.arange(len(everyone)) // group_size)
            members = (starts | np.roll(starts, -1)).nonzero()[0]  # the two ends of each run stand for it
            found = [
                ours[self.unordered(epochs[ours], everyone[members[theirs]], twins)]
                for ours, theirs in matches(lanes, everyone[members - members % group_size])
            ]
            return np.unique(np.concatenate(found))
        columns = self.epochs.column(epochs)
        times = self.epochs.time(epochs)
        if twins is not None:
            columns = np.where(self.epochs.in_async_proxy[self.epochs.site_number(epochs)], columns, twins[columns])
        clusters = self.epochs.cluster(epochs)
        abroad = (clusters != self.cluster[lanes]) & (times > 0)
        if not abroad.any():
            return self.unknown(lanes, columns, times)
        home = (~abroad).nonzero()[0]
        away = abroad.nonzero()[0]
        away = away[self._known_abroad(self.row[lanes[away]], clusters[away], columns[away]) < times[away]]
        return np.sort(np.concatenate([home[self.unknown(lanes[home], columns[home], times[home])], away]))

    def _known_abroad(self, rows: Array, clusters: Array, columns: Array) -> Array:
        times = np.zeros(len(rows), np.int32)
        if self._abroad:
            keys = clusters * len(self.table) + rows
            order = np.argsort(keys, kind="stable")
            for part in np.split(order, run_starts(keys[order]).nonzero()[0][1:]):
                if (clock := self._abroad.get(int(rows[part[0]]), UNKNOWN).of(int(clusters[part[0]]))) is not None:
                    times[part] = clock[columns[part]]
        return times

    def distance(self, epochs: Array, lanes: Array) -> Any:
        """Between the threads that made the epochs and these lanes: BLOCK, CLUSTER or GRID."""
        threads = self._lanes.function.threads
        apart = self.columns.first_owner[self.epochs.column(epochs)] // threads != self.rank[lanes] // threads
        return np.where(self.epochs.cluster(epochs) != self.cluster[lanes], 2, apart)
