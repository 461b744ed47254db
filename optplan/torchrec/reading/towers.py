"""Gives each embedding tower a host, which all of its tables must be on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from optplan.models.inputs.job import table_ids
from optplan.models.inputs.topology import Topology
from optplan.torchrec.reading.model_tables import ModelTable


def tower_ranks(tables: Sequence[ModelTable], topology: Topology, old_ranks: Mapping[str, int]) -> dict[str, range]:
    """The ranks of each table that is in a tower.

    A tower stays on the host of its `old_ranks`. The others go, largest first, to the least busy host that has room,
    or else to the one that has most.
    """
    towers: dict[str, list[ModelTable]] = defaultdict(list)
    for table in tables:
        if table.tower is not None:
            towers[table.tower].append(table)
    size = topology.ranks_per_pod
    room = topology.capacity(topology.fast_memory).reshape(-1, size).sum(axis=1, dtype=np.float64)
    busy, ranks = np.zeros(len(room)), dict[str, range]()

    def old_host(members: list[ModelTable]) -> int | None:
        old = (old_ranks[table.name] // size for table in members if table.name in old_ranks)
        return next((host for host in old if host < len(room)), None)

    for members in sorted(towers.values(), key=lambda each: (old_host(each) is None, -_bytes(each), each[0].name)):
        needed, host = _bytes(members), old_host(members)
        if host is None:
            host = int(np.where(room >= needed, busy, np.inf).argmin() if room.max() >= needed else room.argmax())
        room[host] -= needed
        busy[host] += sum(table_ids(each.table, each.options[0].batch_size) * each.table.dim for each in members)
        ranks |= dict.fromkeys((table.name for table in members), range(host * size, (host + 1) * size))
    return ranks


def is_a_choice(tables: Sequence[ModelTable], topology: Topology) -> bool:
    """Whether other hosts for the towers could give a better plan. To a single tower, equal hosts are all alike."""
    towers = len({table.tower for table in tables} - {None})
    are_alike = not any(isinstance(amount, tuple) for amount in (topology.hbm, topology.ddr, topology.ssd))
    return topology.world_size > topology.ranks_per_pod and towers > are_alike


def _bytes(tables: list[ModelTable]) -> float:
    return sum(t.table.rows * t.table.dim * (t.table.dtype.bits / 8 + 4 * t.optimizer.per_weight) for t in tables)
