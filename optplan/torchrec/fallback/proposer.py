"""TorchRec's default search, without the proposals that cannot win. It ends in the same plan, many times sooner."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.proposers import GridSearchProposer, UniformProposer
from torchrec.distributed.planner.types import PartitionByType, Proposer, ShardingOption

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.enums import Memory

_ROUNDING = 1e-9
_WORK_PER_SHARD = 4e-5  # of placing a proposal


class PruningProposer(Proposer):
    """Makes the proposals of `EmbeddingShardingPlanner`'s four proposers, in their order.

    It leaves out those that are too large for all ranks together, and those whose busiest rank must take longer than
    that of the best plan so far. So it needs TorchRec's default perf model, which rates a plan by that rank.
    With thousands of tables too many are left, so the two greedy proposers share a limit of `work`.
    """

    def __init__(self, reserved: Topology, work: float) -> None:
        self._room = np.sum([[getattr(device.storage, memory) for memory in Memory] for device in reserved.devices], 0)
        self._ranks, self._work = reserved.world_size, work
        self.was_cut_short = False

    def load(self, search_space: list[ShardingOption], enumerator: object = None) -> None:
        self._best = math.inf
        self._proposals = self._promising(search_space)
        self._proposal = next(self._proposals, None)

    def propose(self) -> list[ShardingOption] | None:
        return self._proposal

    def feedback(self, partitionable: bool, perf_rating: float | None = None, **_: object) -> None:
        self._best = min(self._best, math.inf if perf_rating is None else perf_rating)
        self._proposal = next(self._proposals, None)

    def _promising(self, options: list[ShardingOption]) -> Iterator[list[ShardingOption]]:
        figures = np.array([_figures(option) for option in options])
        total, slowest, on_every_rank, on_one_rank, shards = figures[:, :5].T
        smallest: tuple[list[float], list[int]] | None = None
        for proposals, work in (
            (_proposed_by(GridSearchProposer(), options), math.inf),
            (_greedy(options, scores=slowest), self._work / 2),
            (_greedy(options, scores=total), self._work / 2),
            (_proposed_by(UniformProposer(), options), math.inf),
        ):
            for chosen in proposals:
                least = max(total[chosen].sum() / self._ranks, on_every_rank[chosen].sum() + on_one_rank[chosen].max())
                stored = figures[chosen, 5:].sum(axis=0)
                if (stored > self._room * (1 + _ROUNDING)).any():
                    smallest = min(filter(None, [smallest, (stored.tolist(), chosen.tolist())]))
                elif least <= self._best * (1 + _ROUNDING):
                    if work < 0:
                        self.was_cut_short = True
                        break
                    work -= _WORK_PER_SHARD * shards[chosen].sum()
                    yield [options[index] for index in chosen]
        if smallest and self._best == math.inf:  # TorchRec's error says what the smallest proposal needs
            yield [options[index] for index in smallest[1]]


def _figures(option: ShardingOption) -> list[float]:
    """Its time in all and on its slowest shard; the least it adds to every rank and to one; its shards and bytes."""
    times = [shard.perf.total for shard in option.shards]
    is_uniform = option.partition_by == PartitionByType.UNIFORM.value
    stored = [sum(getattr(shard.storage, memory) for shard in option.shards) for memory in Memory]
    return [sum(times), max(times), min(times) * is_uniform, max(times) * (not is_uniform), len(times), *stored]


def _proposed_by(proposer: Proposer, options: list[ShardingOption]) -> Iterator[Ints]:
    position = {id(option): index for index, option in enumerate(options)}
    proposer.load(options)
    while proposal := proposer.propose():
        yield np.array([position[id(option)] for option in proposal])
        proposer.feedback(partitionable=True)


def _greedy(options: list[ShardingOption], scores: Floats) -> Iterator[Ints]:
    """Each table starts with its fastest option, and the one that takes most memory moves on to its next, in turn.

    `GreedyProposer` does the same, but looks at every shard of every table for each step.
    """
    by_table = defaultdict(list)
    for index, option in enumerate(options):
        by_table[option.fqn].append(index)
    ranked = [sorted(indices, key=scores.__getitem__) for indices in by_table.values()]
    chosen = np.array([indices[0] for indices in ranked])
    waiting: list[tuple[tuple[int, ...], int, int]] = []

    def enqueue(table: int, step: int) -> None:
        shards = options[ranked[table][step]].shards
        hbm, ddr = [shard.storage.hbm for shard in shards], [shard.storage.ddr for shard in shards]
        if step + 1 < len(ranked[table]) and any(hbm + ddr):
            heapq.heappush(waiting, ((-max(hbm), -sum(hbm), -max(ddr), -sum(ddr)), table, step + 1))

    for table in range(len(ranked)):
        enqueue(table, 0)
    yield chosen
    while waiting:
        _, table, step = heapq.heappop(waiting)
        chosen[table] = ranked[table][step]
        enqueue(table, step)
        yield chosen
