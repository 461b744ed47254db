"""From a job to a `Room`, and from a `Filling` back to placements."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.enums import ShardingType
from optplan.models.encoding.encoding import Encoding, place_split
from optplan.models.encoding.holdings import Holding
from optplan.models.encoding.split_loads import memory_order, split_loads
from optplan.models.problem.problem import tidy_loads
from optplan.models.problem.room import Filling, Pieces, Pool, Room, RowShards
from optplan.models.sharding.candidates import home_memory
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import Split, proportional_rows, span_of

Choice = TypeVar("Choice")

_MOST_VARIABLES = 3000
_LARGE = 0.5  # of a rank's memory: a pooled table above this may well need its rows split


class RoomEncoding:
    """A job as a `Room`. The largest tables and groups are placed, and the others are pooled by their ranks.

    With `is_proof`, a room without a filling shows that no split of rows makes the job fit.
    """

    def __init__(self, encoding: Encoding, holdings: list[list[Holding]]) -> None:
        self.encoding, self.job = encoding, encoding.job
        self.holdings = [
            _smallest(each, lambda h: np.stack([h.whole, h.row_size, h.shard_size, h.shared])) for each in holdings
        ]
        self.is_proof = True
        self.items: list[tuple[int, list[Split]]] = []
        self.pools: list[list[int]] = []
        capacity = encoding.problem.capacity
        self.room = Room(capacity, encoding.problem.ranks_per_host, [], [])

        units = defaultdict(list)
        for index, table in enumerate(self.job.tables):
            units[self.job.constraints_of(table.name).group or index].append(index)
        sizes = [min(holding.whole.sum() for holding in each) for each in self.holdings]
        pooled: dict[Sequence[int], list[int]] = defaultdict(list)
        variables = 0
        for key, tables in sorted(units.items(), key=lambda unit: -sum(sizes[table] for table in unit[1])):
            ranks = self._ranks(tables)
            needed = 3 * len(ranks) + len(tables) if isinstance(key, str) else self._variables(key, len(ranks))
            if variables and variables + needed > _MOST_VARIABLES:
                pooled[ranks] += tables
                continue
            variables += needed
            if isinstance(key, str):
                self._add_pool(tables, ranks, together=True)
            else:
                self._add_item(key, np.array(ranks))
        for ranks, tables in pooled.items():
            self._add_pool(tables, ranks, together=False)

    def decode(self, filling: Filling) -> Iterator[Placement]:
        """The placements of all tables, but for small ones that are pooled."""
        for (table, splits), ways, (way, amounts) in zip(self.items, self.room.items, filling.items, strict=True):
            if isinstance(chosen := ways[way], Pieces):
                starts = np.repeat(chosen.starts, amounts.round().astype(np.int64))
                yield place_split(self.job, table, splits[way], starts)
            else:
                yield self._by_rows(table, splits[way], amounts)
        for tables, pool, (choices, held) in zip(self.pools, self.room.pools, filling.pools, strict=True):
            for table, choice in zip(tables, choices, strict=True):
                holding = self.holdings[table][choice]
                home = memory_order(self.job).index(home_memory(self.job, holding.split.kernel))
                is_large = holding.whole[home] > _LARGE * self.room.capacity[home].max()
                if pool.together:
                    yield place_split(self.job, table, holding.split, [pool.ranks[held.sum(axis=0).argmax()]])
                elif is_large and held[home].any() and (split := self._row_wise(table, holding)):
                    yield self._by_rows(table, split, held[home])

    def _ranks(self, tables: list[int]) -> Sequence[int]:
        limits = [self.job.constraints_of(self.job.tables[table].name).ranks for table in tables]
        lists = [set(ranks) for ranks in limits if ranks]
        return tuple(sorted(set.intersection(*lists))) if lists else range(self.job.replica.world_size)

    def _variables(self, table: int, ranks: int) -> int:
        shapes = {(split.sharding_type, split.width) for split in self.encoding.splits[table]}
        places = (
            2 * ranks if kind is ShardingType.ROW_WISE else 1 + ranks // span_of(kind, self.job.replica)
            for kind, _ in shapes
        )
        return sum(places) * len(self.holdings[table])

    def _add_item(self, table: int, ranks: Ints) -> None:
        ways = _smallest(
            list(zip(self.encoding.splits[table], self._pieces(table, ranks), strict=True)),
            size=lambda way: way[1].size,
            shape=lambda way: (way[1].number, way[1].one_host, way[1].size.shape),
        )
        offers: list[tuple[Split, Pieces | RowShards]] = list(ways)
        for holding in self.holdings[table]:
            if split := self._row_wise(table, holding):
                sizes = holding.row_size, holding.shard_size, holding.shared
                offers.append((split, RowShards(ranks, self.job.tables[table].rows, *sizes)))
                self.is_proof &= holding.is_linear
        self.items.append((table, [split for split, _ in offers]))
        self.room.items.append([way for _, way in offers])

    def _pieces(self, table: int, ranks: Ints) -> Iterator[Pieces]:
        priced = split_loads(self.encoding.model, [table], [self.encoding.splits[table]])
        loads = tidy_loads(priced.loads.take(priced.loads.resource >= len(priced.phases)))
        self.is_proof &= not priced.larger.any()  # every piece counts as a larger one
        allowed = np.isin(np.arange(self.job.replica.world_size), ranks)
        for number, span in enumerate(priced.span.tolist()):
            own, size = loads.take(loads.candidate == number), np.zeros((len(self.room.capacity), span))
            for resource, start, stop, amount in zip(own.resource, own.start, own.stop, own.most, strict=True):
                size[resource - len(priced.phases), start:stop] += amount
            starts = span * np.flatnonzero(allowed.reshape(-1, span).all(axis=1) | (span == len(allowed)))
            yield Pieces(starts, int(priced.pieces[number]), bool(priced.one_host[number]), size)

    def _add_pool(self, tables: list[int], ranks: Sequence[int], together: bool) -> None:
        holdings = [self.holdings[table] for table in tables]
        sizes = [np.array([h.least if h.is_linear and not together else h.whole for h in each]) for each in holdings]
        self.is_proof &= together or all(holding.is_linear for each in holdings for holding in each)
        self.pools.append(tables)
        self.room.pools.append(Pool(np.array(ranks), sizes, together))

    def _row_wise(self, table: int, holding: Holding) -> Split | None:
        """The table's row-wise split with this holding's kernel, if it may have one."""
        wanted = holding.split._replace(sharding_type=ShardingType.ROW_WISE, width=self.job.tables[table].dim)
        offered = (split._replace(row_weights=wanted.row_weights) for split in self.encoding.splits[table])
        return wanted if wanted in offered else None

    def _by_rows(self, table: int, split: Split, shares: Floats) -> Placement:
        rows = proportional_rows(self.job.tables[table].rows, shares)
        return place_split(self.job, table, split._replace(row_weights=tuple(rows.tolist())), [0])


def _smallest(
    choices: list[Choice], size: Callable[[Choice], Floats], shape: Callable[[Choice], Hashable] = lambda _: None
) -> list[Choice]:
    """Leaves out each choice that takes no less of any memory than another of the same shape."""
    kept: list[tuple[Choice, Floats]] = []
    for choice, own in sorted(((choice, size(choice)) for choice in choices), key=lambda pair: pair[1].sum()):
        if not any(shape(other) == shape(choice) and (theirs <= own * (1 + 1e-12)).all() for other, theirs in kept):
            kept.append((choice, own))
    return [choice for choice, _ in kept]
