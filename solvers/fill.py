"""Fits a `Room` on HiGHS, or proves that it cannot be done."""

import numpy as np

from optplan.models.common.arrays import Floats, Ints, expand
from optplan.models.problem.room import Filling, Pieces, Pool, Room, RowShards
from optplan.solvers.control.budget import Budget
from optplan.solvers.engines import processes
from optplan.solvers.engines.processes import Engine, EngineDied
from optplan.solvers.program.program import EngineLimits, Outcome, Program, Solution, Sums, each, total

# Parts of a memory that are better left free, for rounding and for pooled items. Each costs the same to use up.
_MARGINS = np.array([1e-5, 1e-3, 0.01, 0.03, 0.1, 0.3])
_UNEVENNESS_COST = 0.05
_FEW_ROWS = 10_000  # above this, rounding to whole rows hardly changes a shard
_UNITS = 1000  # in the largest memory, so that the engine's tolerances are a few bytes
_GAP = 0.1


def fill(room: Room, budget: Budget) -> tuple[Filling | None, bool]:
    """Returns a filling if it finds one, and whether it is proved that there is none. It spends from the budget."""
    program = _RoomProgram(room)
    found: list[Solution] = []
    process = processes.borrow(Engine.HIGHS)
    try:
        limits = EngineLimits(budget.work, _GAP)
        solution = process.solve(Engine.HIGHS, program.program, limits, found.append, budget.halted)
    except EngineDied:
        solution = None
    except BaseException:
        process.close()
        raise
    processes.give_back(process)
    solved = [report for report in found if report.values is not None]
    solution = solution or (solved[-1] if solved else Solution(Outcome.STOPPED, -np.inf))
    budget.spent += solution.work
    if solution.values is None:
        return None, solution.outcome is Outcome.INFEASIBLE
    return program.decode(solution.values), False


class _RoomProgram:
    """Leaves as much of every memory free as it can, and then splits rows as evenly as it can."""

    def __init__(self, room: Room) -> None:
        self.room, self.program = room, Program()
        largest = room.capacity.max(axis=1)
        self.unit = np.where(largest > 0, largest, max(largest.max(), 1)) / _UNITS
        self.used: list[Sums] = []  # a row for each memory of each rank
        self.items = [self.one_way_for_the_item(ways) for ways in room.items]
        self.pools = [self.pool_is_held(pool) for pool in room.pools]
        self.memories_fit()

    def one_way_for_the_item(self, ways: list[Pieces | RowShards]) -> tuple[Ints, list[tuple[Ints, Ints]]]:
        """Returns the variable of each way, and for each those of its amounts and of whether they count."""
        uses = self.program.add_variables(np.ones(len(ways)))
        self.program.add(total(uses).equals(1))
        return uses, [
            self.every_piece_is_placed(way, used) if isinstance(way, Pieces) else self.every_row_is_placed(way, used)
            for way, used in zip(ways, uses, strict=True)
        ]

    def every_piece_is_placed(self, way: Pieces, used: Ints) -> tuple[Ints, Ints]:
        placed = self.program.add_variables(np.full(len(way.starts), way.number))
        self.program.add(total(placed).equals(total(used, way.number)))
        if way.one_host:
            host = np.unique(way.starts // self.room.ranks_per_host, return_inverse=True)[1]
            has_all = self.program.add_variables(np.ones(host.max() + 1))
            self.program.add(total(placed, by=host).equals(each(has_all, way.number)))
        self._take(placed[:, None], way.starts[:, None] + np.arange(way.size.shape[1]), way.size[:, None, :])
        return placed, placed

    def every_row_is_placed(self, way: RowShards, used: Ints) -> tuple[Ints, Ints]:
        is_whole, ones = way.rows <= _FEW_ROWS, np.ones(len(way.ranks))
        steps = way.rows if is_whole else _UNITS
        held, is_shard = self.program.add_variables(steps * ones, whole=is_whole), self.program.add_variables(ones)
        self.program.add(total(held).equals(total(used, steps)))
        self.program.add(each(held) <= each(is_shard, steps))
        self._take(held, way.ranks, way.row_size[:, None] * way.rows / steps)
        self._take(is_shard, way.ranks, way.shard_size[:, None])
        self._take(used, np.arange(self.room.capacity.shape[1]), way.shared[:, None])
        self._prefer_even(held, steps, steps / len(held))
        return held, is_shard

    def pool_is_held(self, pool: Pool) -> tuple[Ints, Ints]:
        """Returns the variables of the items' choices, and those of the pool's bytes as memories x ranks."""
        item, sizes = expand(np.array([len(each) for each in pool.sizes]))[0], np.concatenate(pool.sizes) / self.unit
        uses = self.program.add_variables(np.ones(len(item)), whole=pool.together)
        self.program.add(total(uses, by=item).equals(1))
        room = self.room.capacity[:, pool.ranks] / self.unit[:, None]
        held = self.program.add_variables(room.ravel(), whole=False).reshape(room.shape)
        memory = np.arange(len(room))[:, None]
        self.program.add(total(uses, sizes.T, by=memory).equals(total(held, by=memory)))
        self.used.append(total(held, by=memory * self.room.capacity.shape[1] + pool.ranks))
        if pool.together:
            is_home = self.program.add_variables(np.ones(len(pool.ranks)))
            self.program.add(total(is_home).equals(1))
            self.program.add(each(held.ravel()) <= each(np.tile(is_home, len(room)), room.ravel()))
        for spread in () if pool.together else held:
            self._prefer_even(spread, _UNITS, _UNITS)
        return uses, held

    def memories_fit(self) -> None:
        room = (self.room.capacity / self.unit[:, None]).ravel()
        row, margin = np.repeat(np.flatnonzero(room), len(_MARGINS)), np.tile(_MARGINS, np.count_nonzero(room))
        used_up = self.program.add_variables(np.ones(len(row)), 1 / self.room.capacity.shape[1], whole=False)
        used = Sums(*(term for sums in self.used for term in sums.terms))
        self.program.add(used <= total(used_up, margin * room[row], by=row) + (1 - _MARGINS.sum()) * room)

    def decode(self, values: Floats) -> Filling:
        values = np.where(self.program.whole, values.round(), values.clip(0))
        filling = Filling([], [])
        for uses, amounts in self.items:
            held, counts = amounts[way := int(values[uses].argmax())]
            filling.items.append((way, values[held] * (values[counts] > 0)))
        for pool, (uses, held) in zip(self.room.pools, self.pools, strict=True):
            shares = np.split(values[uses], np.cumsum([len(each) for each in pool.sizes[:-1]], dtype=np.int64))
            filling.pools.append(([int(each.argmax()) for each in shares], values[held] * self.unit[:, None]))
        return filling

    def _take(self, variables: Ints, ranks: Ints, size: Floats) -> None:
        """Each variable takes some bytes on some ranks. `size` has the memories as its first axis."""
        for memory, (amounts, unit) in enumerate(zip(size, self.unit, strict=True)):
            self.used.append(total(variables, amounts / unit, by=memory * self.room.capacity.shape[1] + ranks))

    def _prefer_even(self, amounts: Ints, most: float, usual: float) -> None:
        largest = self.program.add_variables(most, _UNEVENNESS_COST / usual / len(self.room.items or [0]), whole=False)
        self.program.add(each(amounts) <= each(largest.repeat(len(amounts))))
