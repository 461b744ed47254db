"""What placements put on each rank, as arrays that can be added up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Memory
from optplan.models.costs.memory import shard_memory
from optplan.models.costs.pricing import price, shard_columns
from optplan.models.costs.shard_batch import batches
from optplan.models.costs.torchrec_model import phase_times, shard_times, shared_phase_times
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement


class Load(NamedTuple):
    """Milliseconds by phase and rank, and bytes as memories x ranks."""

    times: dict[str, Floats]
    used: Floats


def total_load(job: Job, placements: Sequence[Placement]) -> Load:
    if not placements:
        return Load({}, np.zeros((len(Memory), job.topology.world_size)))
    cost = price(job, placements)
    times = {phase.name: np.array(phase.rank_ms) for phase in cost.phases}
    return Load(times, np.array([cost.used[memory] for memory in Memory], dtype=np.float64))


def separate_loads(job: Job, placements: Sequence[Placement]) -> Iterator[Load]:
    """What each adds, but for its collective's fixed cost. One pass serves all, as a pass reads every table."""
    if not placements:
        return
    world_size = job.topology.world_size
    ranks, shards = shard_columns(job, placements)
    held: dict[str, Floats] = defaultdict(lambda: np.zeros(len(ranks)))
    shared: dict[str, Floats] = defaultdict(lambda: np.zeros(len(ranks)))
    used = {memory: np.zeros(len(ranks)) for memory in Memory}
    for index, batch in batches(job, shards):
        for name, times in phase_times(job.perf_model, shard_times(batch)).items():
            held[name][index] = times
        for name, times in shared_phase_times(batch).items():
            shared[name][index] = times
        for memory, amounts in shard_memory(batch).used.items():
            used[memory][index] = amounts
    end = 0
    for placement in placements:
        own = slice(end, end := end + len(placement.shards))
        on_holders: dict[str, Any] = {
            name: np.bincount(ranks[own], ms[own], world_size) for name, ms in held.items() if ms[own].any()
        }
        on_all = {name: np.full(world_size, ms[own].sum()) for name, ms in shared.items() if ms[own].any()}
        memories = [np.bincount(ranks[own], amounts[own], world_size) for amounts in used.values()]
        yield Load(added(on_holders, on_all), np.array(memories))


def added(first: dict[str, Floats], second: dict[str, Floats]) -> dict[str, Floats]:
    return first | {name: ms + first.get(name, 0) for name, ms in second.items()}
