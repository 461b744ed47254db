"""What given placements cost: the time of each phase and the bytes of each memory, on each rank."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.enums import Memory, ShardingType
from optplan.models.costs.memory import shard_memory
from optplan.models.costs.shard_batch import KERNELS, SHARDING_TYPES, ShardColumns, batches
from optplan.models.costs.torchrec_model import fixed_times, phase_times, shard_times, shared_phase_times
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import even_rows

_STEP_ORDER = ("input dist", "prefetch", "forward compute", "forward comms", "backward comms", "backward compute")


@dataclass(frozen=True)
class Phase:
    """A part of a step that ends in a barrier, with the modelled milliseconds that each rank spends in it."""

    name: str
    rank_ms: tuple[float, ...]

    @property
    def ms(self) -> float:
        return max(self.rank_ms)

    @property
    def rank(self) -> int:
        """The rank that the others wait for."""
        return self.rank_ms.index(self.ms)


@dataclass(frozen=True)
class Price:
    """`used` has the bytes of each memory on each rank, and `state_bytes` the weights and optimizer state in them."""

    phases: tuple[Phase, ...]
    used: dict[Memory, tuple[int, ...]]
    state_bytes: tuple[int, ...]

    @property
    def critical_path_ms(self) -> float:
        return sum(phase.ms for phase in self.phases)


def price(job: Job, placements: Sequence[Placement]) -> Price:
    """Prices placements of a legal shape, whether or not they fit."""
    world_size = job.topology.world_size
    first_ranks, repeats, shards = _runs(job, placements)
    phases: dict[str, Floats] = defaultdict(lambda: np.zeros(world_size))
    used = {memory: np.zeros(world_size) for memory in Memory}
    state = np.zeros(world_size)
    collectives: dict[tuple[str, ShardingType], None] = {}
    for index, batch in batches(job, shards):
        collectives[batch.module, batch.sharding_type] = None
        by_rank = partial(_by_rank, _ranks_of(first_ranks[index], repeats[index]), repeats[index], world_size)
        for name, times in phase_times(job.perf_model, shard_times(batch)).items():
            phases[name] += by_rank(times)
        for name, times in shared_phase_times(batch).items():
            phases[name] += times @ repeats[index]
        memory_use = shard_memory(batch)
        state += by_rank(memory_use.state)
        for memory, amounts in memory_use.used.items():
            used[memory] += by_rank(amounts)
    for collective in collectives:
        for name, times in phase_times(job.perf_model, fixed_times(job, *collective)).items():
            phases[name] += times
    return Price(
        tuple(Phase(name, tuple(phases[name].tolist())) for name in sorted(phases, key=_place_in_step)),
        {memory: tuple(map(int, amounts)) for memory, amounts in used.items()},
        tuple(map(int, state)),
    )


def shard_columns(job: Job, placements: Sequence[Placement]) -> tuple[Ints, ShardColumns]:
    """Every shard of these placements in order, and its rank."""
    shards, owner = _stacked(placements)
    return shards[:, 0], _columns(job, placements, shards, owner)


def _runs(job: Job, placements: Sequence[Placement]) -> tuple[Ints, Ints, ShardColumns]:
    """A table's like shards on consecutive ranks are priced once. Returns each run's first rank, length and shard."""
    shards, owner = _stacked(placements)
    ranks, _, _, rows, width = shards.T
    continues = (np.diff(owner) == 0) & (np.diff(ranks) == 1) & (np.diff(rows) == 0) & (np.diff(width) == 0)
    if job.profile is not None:  # ids may crowd into some rows
        continues &= np.diff(shards[:, 1]) == 0
    first = np.flatnonzero(np.append(True, ~continues))
    return ranks[first], np.diff(first, append=len(ranks)), _columns(job, placements, shards[first], owner[first])


def _stacked(placements: Sequence[Placement]) -> tuple[Ints, Ints]:
    owner = np.repeat(np.arange(len(placements)), [len(placement.shards) for placement in placements])
    return np.concatenate([placement.shards.array for placement in placements]), owner


def _columns(job: Job, placements: Sequence[Placement], shards: Ints, owner: Ints) -> ShardColumns:
    return ShardColumns(
        table=np.array([job.table_index[p.table] for p in placements])[owner],
        sharding_type=np.array([SHARDING_TYPES.index(p.sharding_type) for p in placements])[owner],
        kernel=np.array([KERNELS.index(p.compute_kernel) for p in placements])[owner],
        first_row=shards[:, 1],
        rows=shards[:, 3],
        width=shards[:, 4],
        cache_load_factor=np.array([p.cache_load_factor or 0.0 for p in placements])[owner],
        uneven=np.array([is_uneven(job, p) for p in placements])[owner],
    )


def _ranks_of(first_ranks: Ints, repeats: Ints) -> Ints:
    return np.repeat(first_ranks - np.cumsum(repeats) + repeats, repeats) + np.arange(repeats.sum())


def _by_rank(ranks: Ints, repeats: Ints, world_size: int, amounts: Floats) -> Floats:
    return np.bincount(ranks, np.repeat(amounts, repeats), world_size).astype(np.float64)


def is_uneven(job: Job, placement: Placement) -> bool:
    """Whether this is a row-wise split other than TorchRec's: sized to memory, or over only some ranks."""
    if placement.sharding_type is not ShardingType.ROW_WISE:
        return False
    even = even_rows(job.table(placement.table).rows, job.topology.world_size)
    return not np.array_equal(placement.shards.rows, even)


def _place_in_step(name: str) -> int:
    return next((place for place, start in enumerate(_STEP_ORDER) if name.startswith(start)), len(_STEP_ORDER))
