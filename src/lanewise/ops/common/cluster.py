"""Synchronisation of a cluster's blocks."""

from __future__ import annotations

import lanewise as lw
from lanewise import nv


def cluster_sync_relaxed() -> None:
    """A barrier that publishes only new mbarriers, which saves the fence of `lw.cluster.sync()`."""
    if lw.cluster.blocks == 1:
        lw.sync_threads()
    else:
        nv.barrier_cluster_arrive(order="relaxed")
        nv.barrier_cluster_wait()
