"""What given placements cost: the time of each phase and the bytes of each memory, on each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.enums import Memory, Runtime
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.loads import PhaseTimes, batch_loads, is_overlapped, sum_by_phase
from optplan.models.costs.shard_batch import shard_runs
from optplan.models.sharding.placement import Placement
from optplan.models.step.phases import Phase
from optplan.models.step.step_time import outlasting, step_ms


@dataclass(frozen=True)
class Price:
    """The phases of a step, and the bytes of each memory on each rank. `state_bytes` are the weights and their state.

    A phase that a pipelined job overlaps is listed only as far as it outlasts the step before. `runtime` is what
    the figures are for. It is `None` in a plan from before that was an input, whose figures no model gives any more.
    """

    phases: tuple[Phase, ...]
    used: dict[Memory, tuple[int, ...]]
    state_bytes: tuple[int, ...]
    replicas: int = 1
    runtime: Runtime | None = None

    @property
    def critical_path_ms(self) -> float:
        return step_ms([phase.rank_ms for phase in self.phases])


@dataclass(frozen=True)
class RankLoads:
    """What some placements put on each rank. The loads of two sets of placements add up to those of both.

    Attributes:
        times: Milliseconds by phase and rank, without the setups.
        setups: The milliseconds that each setup in use adds to some phases, on every rank.
        used: Bytes, as memories x ranks, without those that every plan needs.
    """

    times: PhaseTimes
    setups: dict[Setup, PhaseTimes]
    used: Floats
    state: Floats

    def __add__(self, other: "RankLoads") -> "RankLoads":
        times = sum_by_phase([self.times, other.times])
        return RankLoads(times, self.setups | other.setups, self.used + other.used, self.state + other.state)

    def __sub__(self, part: "RankLoads") -> "RankLoads":
        """The loads without those of some of their placements. Every setup stays, as others may need it."""
        times = {key: np.maximum(ms - part.times.get(key, 0), 0) for key, ms in self.times.items()}
        return RankLoads(times, self.setups, self.used - part.used, self.state - part.state)

    def with_setups(self) -> PhaseTimes:
        """The milliseconds of every phase on every rank, in the order of a step."""
        ranks = len(self.state)
        fixed = ({key: ms.repeat(ranks, axis=0) for key, ms in times.items()} for times in self.setups.values())
        return dict(sorted(sum_by_phase([self.times, *fixed]).items(), key=lambda item: item[0].place_in_step))

    def price(self, model: CostModel) -> Price:
        """The loads are those of one replica, and the price has them for every rank."""
        job, used = model.job, dict(zip(Memory, self.used, strict=True))
        used[job.replica.fast_memory] = used[job.replica.fast_memory] + model.common_bytes()
        phases = {key: Phase(key, tuple(ms.tolist()) * job.replica_count) for key, ms in self.with_setups().items()}
        overlapped = [phases.pop(key) for key in list(phases) if is_overlapped(job, key)]
        return Price(
            (*outlasting(overlapped, list(phases.values()), job.dense_ms), *phases.values()),
            {memory: tuple(map(int, amounts)) * job.replica_count for memory, amounts in used.items()},
            tuple(map(int, self.state)) * job.replica_count,
            job.replica_count,
            job.runtime,
        )


def price(model: CostModel, placements: Sequence[Placement]) -> Price:
    """Prices placements of a legal shape, whether or not they fit."""
    return rank_loads(model, placements).price(model)


def rank_loads(model: CostModel, placements: Sequence[Placement]) -> RankLoads:
    world_size = model.job.replica.world_size
    times: PhaseTimes = {}
    setups: dict[Setup, PhaseTimes] = {}
    used, state = {memory: np.zeros(world_size) for memory in Memory}, np.zeros(world_size)
    if placements:
        first_ranks, repeats, shards = shard_runs(model.job, placements, model.rows_matter)
        for index, _, held, shared, fixed, memory in batch_loads(model, shards):
            by_rank = partial(_by_rank, first_ranks[index], repeats[index], world_size)
            on_holders = {key: by_rank(ms) for key, ms in held.items()}
            on_all = {key: (repeats[index] @ ms)[None].repeat(world_size, axis=0) for key, ms in shared.items()}
            times = sum_by_phase([times, on_holders, on_all])
            setups |= fixed
            state += by_rank(memory.state)
            used[model.job.replica.fast_memory] += np.sum(repeats[index] * memory.shared)
            for kind, amounts in memory.used.items():
                used[kind] += by_rank(amounts)
    return RankLoads(times, setups, np.array(list(used.values())), state)


def _by_rank(first_ranks: Ints, repeats: Ints, world_size: int, amounts: Floats) -> Floats:
    """Adds each run's amount to each of its ranks. An amount may be a vector, as it is in the calibration's fit."""
    ranks = np.repeat(first_ranks - np.cumsum(repeats) + repeats, repeats) + np.arange(repeats.sum())
    total = np.zeros((world_size, *amounts.shape[1:]))
    np.add.at(total, ranks, np.repeat(amounts, repeats, axis=0))
    return total
