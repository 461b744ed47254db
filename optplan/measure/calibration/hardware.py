"""Measures the memories and links of the ranks in the default process group. Every rank must call it."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.stats import theilslopes

from optplan.measure.clock import time_in_turns
from optplan.models.common.enums import Device
from optplan.models.inputs.topology import Topology
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.tensors import empty

_COPIED_BYTES = 2**27  # well above a processor's caches
_EXCHANGED_BYTES = {Device.CPU: 2 ** np.arange(18, 25), Device.CUDA: 2 ** np.arange(22, 29)}


def measure_topology(local_world_size: int, device: Device) -> Topology:
    """Bandwidths are what one rank gets while all are at work. A link that these ranks lack takes the other's."""
    ranks = Ranks()
    host = ranks.rank // local_world_size
    peers = [rank for rank in range(ranks.size) if rank != ranks.rank]
    within = _link_bandwidth([peer for peer in peers if peer // local_world_size == host], device)
    across = _link_bandwidth([peer for peer in peers if peer // local_world_size != host], device)
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    figures: dict[str, Any] = {
        "ddr": min(ranks.gather(host_memory)) // local_world_size,
        "ddr_bandwidth": _memory_bandwidth(torch.device("cpu")),
    }
    if device is Device.CUDA:
        figures["hbm"] = min(ranks.gather(torch.cuda.mem_get_info()[1]))
        figures["hbm_bandwidth"] = _memory_bandwidth(torch.device("cuda"))
    if peers:
        figures |= {"intra_host_bandwidth": within or across, "inter_host_bandwidth": across or within}
    return Topology(ranks.size, local_world_size=local_world_size, device=device, warn=False, **figures)


def _memory_bandwidth(device: torch.device) -> float:
    """Bytes read and written per second."""
    source, target = (empty([_COPIED_BYTES], device, torch.uint8).fill_(1) for _ in range(2))
    [ms] = time_in_turns([partial(target.copy_, source)], 1, 5, device)
    return _per_second(2 * _COPIED_BYTES / ms)


def _link_bandwidth(peers: Sequence[int], device: Device) -> float | None:
    """Bytes sent per second in an all-to-all: the slope of time on size, which leaves out the latency."""
    if not peers:
        return None
    sizes, on = _EXCHANGED_BYTES[device], torch.device(device)
    ranks, buffers = Ranks(), empty([2, int(sizes[-1])], on, torch.uint8).fill_(1)

    def exchange(size: int) -> None:
        parts = [size // len(peers) * (rank in peers) for rank in range(ranks.size)]
        ranks.all_to_all(buffers[0, : sum(parts)], buffers[1, : sum(parts)], parts, parts)

    ms = time_in_turns([partial(exchange, size) for size in sizes.tolist()], 2, 3, on)
    slope = theilslopes(ms, sizes).slope
    return _per_second(1 / slope if slope > 0 else sizes[-1] / ms[-1])  # on a busy machine, noise can hide the slope


def _per_second(per_ms: float) -> float:
    return float(f"{1000 * per_ms:.3g}")
