"""Prices each split of one table, on its best ranks, beside other tables that stay put."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from optplan.analysis.explain.best_ranks import Spots, best_spots
from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.enums import Memory, ShardingType
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.loads import is_overlapped
from optplan.models.costs.pricing import RankLoads, price, rank_loads
from optplan.models.encoding.encoding import place_split
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import Split, span_of
from optplan.models.step.phases import PhaseKey
from optplan.models.step.step_time import step_ms


class Shortfall(NamedTuple):
    """The rank on which a memory overflows most, and by how much."""

    memory: Memory
    rank: int
    bytes: int


@dataclass(frozen=True)
class Alternative:
    """One placement of a table, and the modelled figures of the whole plan with it.

    One that does not fit is on the ranks where least is missing. `best_ranks` is false in the rare case that the
    search for better ranks was cut short; the figures are exact all the same.
    """

    placement: Placement
    phase_ms: dict[str, float]
    shortfalls: tuple[Shortfall, ...]
    best_ranks: bool = True

    @property
    def critical_path_ms(self) -> float:
        return step_ms([[ms] for ms in self.phase_ms.values()])

    @property
    def fits(self) -> bool:
        return not self.shortfalls


class RestOfPlan:
    """A plan with one table taken out, beside which that table's placements can be priced.

    `used` is the memory that the whole plan is known to take, if that is not what this model says. `rest` is the
    other tables' loads, if they are at hand.
    """

    def __init__(
        self,
        model: CostModel,
        placements: Sequence[Placement],
        name: str,
        used: Mapping[Memory, Sequence[int]] | None = None,
        rest: RankLoads | None = None,
    ) -> None:
        self._model, job = model, model.job
        self._job, self._table, constraints = job, job.table(name), job.constraints_of(name)
        others = [placement for placement in placements if placement.table != name]
        self._rest = rest or rank_loads(model, others)
        self._capacity = np.array([model.room(memory) for memory in Memory], dtype=np.float64)
        if used:
            modelled = price(model, placements).used
            self._capacity += [np.subtract(modelled[m], used[m])[: job.replica.world_size] for m in Memory]

        ranks = np.arange(job.replica.world_size)
        mates = [p for p in others if constraints.group and job.constraints_of(p.table).group == constraints.group]
        self._allowed = np.isin(ranks, [mates[0].shards[0].rank] if mates else constraints.ranks or ranks)

    def priced_with(self, placement: Placement, best_ranks: bool = True) -> Alternative:
        """Prices the whole plan with this placement of the table."""
        loads = self._rest + rank_loads(self._model, [placement])
        over = loads.used - self._capacity
        worst = [Shortfall(m, int(row.argmax()), int(row.max())) for m, row in zip(Memory, over, strict=True)]
        phase_ms = {phase.name: phase.ms for phase in loads.price(self._model).phases}
        if any(is_overlapped(self._job, PhaseKey.of(name)) for name in phase_ms):  # the search for ranks ignores these
            best_ranks = placement.sharding_type.fills_world
        return Alternative(placement, phase_ms, tuple(each for each in worst if each.bytes > 0), best_ranks)

    def best_for(self, split: Split) -> Alternative | None:
        """Prices the plan with this split on its best ranks, unless the table's allowed ranks cannot hold it."""
        span, pieces = span_of(split.sharding_type, self._job.topology), self._table.dim // split.width
        place = partial(place_split, self._job, self._job.table_index[self._table.name], split)
        stacked = place(np.zeros(pieces, np.int64))
        if split.sharding_type.fills_world:
            return self.priced_with(stacked)
        piece = rank_loads(self._model, [replace(stacked, shards=stacked.shards[:span])])
        is_even = self._table.dim % split.width == 0  # or else the search takes every piece for the widest
        spots = self._best_spots(split.sharding_type, piece, span, pieces)
        return self.priced_with(place(spots.places * span), spots.proved and is_even) if spots else None

    def _best_spots(self, kind: ShardingType, piece: RankLoads, span: int, pieces: int) -> Spots | None:
        """Finds the ranks with the least overflow, which is usually none, and among them those with the least time."""
        over = (self._rest.used - self._capacity).reshape(len(Memory), -1, span)
        size = piece.used[:, :span]
        room = np.where(self._allowed.reshape(-1, span).all(axis=1), pieces, 0)
        tightest = self._search(kind, over, size, room, pieces)
        if tightest is None:
            return None
        counts = np.bincount(tightest.places, minlength=len(room))
        excess = (over + counts[:, None] * size[:, None]).max(axis=(1, 2), initial=0)
        spare = excess[:, None, None] - over
        fitting = np.where(size[:, None] > 0, spare // np.maximum(size[:, None], 1), pieces).min(axis=(0, 2))

        exposed = {key: ms for key, ms in piece.times.items() if not is_overlapped(self._job, key)}
        base, idle = self._rest.times, np.zeros(len(self._allowed))
        load = np.reshape([base.get(name, idle) for name in exposed], (-1, len(room), span))
        # What a piece adds to every rank, wherever it is, has no bearing on where it is best.
        times = np.reshape([ms[:span] - ms.min() for ms in exposed.values()], (-1, span))
        fastest = self._search(kind, load, times, np.minimum(room, fitting).astype(np.int64), pieces)
        return fastest and fastest._replace(proved=fastest.proved and tightest.proved)

    def _search(self, kind: ShardingType, load: Floats, piece: Floats, room: Ints, pieces: int) -> Spots | None:
        """Searches all ranks at once, or each host in turn if the pieces must share one."""
        floor = load.max(axis=(1, 2), initial=0)
        one_host = kind is ShardingType.TABLE_COLUMN_WISE and pieces > 1
        stride = self._job.topology.local_world_size if one_host else len(room)
        best, places, proved = np.inf, None, True
        for first in range(0, len(room), stride):
            some = slice(first, first + stride)
            spots = best_spots(load[:, some], piece, floor, room[some], pieces, best)
            proved &= spots.proved
            if spots.cost < best:
                best, places = spots.cost, spots.places + first
        return None if places is None else Spots(best, places, proved)
