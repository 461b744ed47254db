"""What NCCL's collectives take: a latency that grows with the ranks, plus bytes over a share of a link's peak.

docs/reference/costs.md gives each constant's source and error, and `benchmarks/fit_hardware.py` fits them.
"""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.inputs.topology import Topology


class Seconds(NamedTuple):
    """The time of a call, and the time for each byte of a rank's whole buffer."""

    latency: float
    per_byte: float | Floats


class NVLinkFit(NamedTuple):
    latency_us: float
    us_per_rank: float
    share: float  # of the link's peak
    few_peers: float  # a rank with p peers takes 1 + few_peers / p times as long, as it cannot fill the link
    passes: int = 1


ALL_TO_ALL = NVLinkFit(15.2, 0.14, 0.62, 0.29)
REDUCE_SCATTER = NVLinkFit(9.6, 0.90, 0.66, 0.53)
ALL_REDUCE = NVLinkFit(9.9, 2.02, 0.69, 0.22, passes=2)
PACE = {300e9: 1.07, 450e9: 0.87, 900e9: 1.07}  # each generation's time over the common fit's, by its bandwidth

NETWORK_LATENCY_US, NETWORK_US_PER_RANK = 51.0, 1.52
RING_US_PER_RANK = 5.1  # a ring takes one step for each rank
NETWORK_ALL_TO_ALL_SHARE, NETWORK_RING_SHARE = 0.84, 0.87


def all_to_all(topology: Topology) -> Seconds:
    """Each rank gets an equal part of the buffer. NVLink and the NIC carry their parts at the same time."""
    ranks, near = topology.world_size, topology.ranks_per_pod
    within = _within_pod(ALL_TO_ALL, topology, near)
    if near == ranks:
        return within
    across = (ranks - near) / ranks / (NETWORK_ALL_TO_ALL_SHARE * topology.inter_host_bandwidth)
    return Seconds(_network_latency(ranks), max(within.per_byte * near / ranks, across))


def all_to_all_in_pod(topology: Topology) -> Seconds:
    return _within_pod(ALL_TO_ALL, topology, topology.ranks_per_pod)


def ring_reduce_scatter(topology: Topology) -> Seconds:
    """One reduce-scatter over all ranks. Nearly the whole buffer leaves each pod, through all of its NICs."""
    ranks, near = topology.world_size, topology.ranks_per_pod
    within = _within_pod(REDUCE_SCATTER, topology, near)
    if near == ranks:
        return within
    across = (ranks - 1) / ranks / (NETWORK_RING_SHARE * near * topology.inter_host_bandwidth)
    return Seconds(max(_network_latency(ranks), RING_US_PER_RANK * ranks / 1e6), max(within.per_byte, across))


def reduce_scatter(topology: Topology) -> Seconds:
    """Partial sums are added up within each pod, whose ranks then share the sending of one sum to every rank.

    The gradients' all-gather goes the same way backwards, and takes as long.
    """
    near = topology.ranks_per_pod
    within = _within_pod(REDUCE_SCATTER, topology, near)
    if near == topology.world_size:
        return within
    across = all_to_all(topology)
    return Seconds(within.latency + across.latency, within.per_byte + across.per_byte / near)


def all_reduce(topology: Topology, ranks: int, near: int) -> Seconds:
    """Sums over `ranks` ranks, of which each pod has `near`. It uses the NICs of all of those."""
    within = _within_pod(ALL_REDUCE, topology, near)
    if near >= ranks:
        return within
    # Between two pods NCCL takes a tree, which sends each pod's sum once: half of what its ring would.
    passes = 1 if ranks == 2 * near else 2 * (ranks - 1) / ranks
    across = passes / (NETWORK_RING_SHARE * near * topology.inter_host_bandwidth)
    return Seconds(_network_latency(ranks), max(within.per_byte, across))


def _within_pod(fit: NVLinkFit, topology: Topology, ranks: int) -> Seconds:
    if ranks == 1:
        return Seconds(0.0, 0.0)
    link = topology.intra_host_bandwidth
    pace = float(np.interp(np.log(link), np.log(list(PACE)), list(PACE.values())))
    sent = fit.passes * (ranks - 1) / ranks * (1 + fit.few_peers / (ranks - 1))
    return Seconds(pace * (fit.latency_us + fit.us_per_rank * ranks) / 1e6, pace * sent / (fit.share * link))


def _network_latency(ranks: int) -> float:
    return (NETWORK_LATENCY_US + NETWORK_US_PER_RANK * ranks) / 1e6
