"""The integer program of `literal.py`, built from arrays, and at any level of detail from pooled to whole.

It differs from the literal program in two ways. Identical items are counted together, so `uses[c]` is a count and
not 0 or 1. And it may look at the ranks only in cells: the whole cluster, a host, or one rank. Every constraint
holds for every assignment, so any level gives a true bound, and with cells of one rank the program is exact.
"""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints, expand
from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.presolve.prices import Footprint
from optplan.solvers.program.program import Program, Sums, each, total


class Cut(NamedTuple):
    """A rank holds a whole number of chunks of `size` of a resource, and a piece takes as many as fit inside it."""

    resource: int
    size: float


class Formulation:
    """Builds `program`, which starts as the pooled relaxation: its one cell is the whole cluster.

    Times are in units of `scale`, and memories in units of a mean rank's capacity. No phase is longer than `cutoff`.

    Attributes:
        uses: For each candidate, the variable for how many items use it.
        length: For each phase, the variable for the load of its busiest rank.
        paid: For each setup, the variable for whether any item needs it.
        first_placed: For each candidate, the first of the variables for how many of its pieces sit in each cell. It is
            -1 until `place_pieces` adds them, and for a piece that fills every rank.
        first_larger: Likewise for how many of those are its larger pieces, if it has any.
    """

    def __init__(self, problem: Problem, scale: float, cutoff: float) -> None:
        self.problem, self.scale, self.program = problem, scale, Program()
        self.footprint = footprint = Footprint.of(problem)
        self.cuts: list[Cut] = []
        self.unit = np.append(scale / problem.weight, np.maximum(problem.capacity.mean(axis=1), 1))
        self._items = problem.kind_count[problem.candidates.kind]  # that may use each candidate
        self._most_pieces = self._items * problem.candidates.pieces
        on_one_rank = footprint.piece * self._most_pieces[footprint.candidate]
        worst = np.bincount(footprint.resource, on_one_rank, problem.resources)
        longest = (cutoff + problem.dense_ms * problem.overlapped) / scale
        self.longest = np.minimum((worst / self.unit)[: problem.phases], longest) * (1 + 1e-9)

        self.uses = self.program.add_variables(self._items, cost=problem.candidates.cost / scale)
        self.length = self.program.add_variables(self.longest, cost=~problem.overlapped, whole=False)
        exposed_setups = problem.setup_cost * ~problem.overlapped_setups
        self.paid = self.program.add_variables(np.ones(len(exposed_setups)), cost=exposed_setups / scale)
        self.first_placed = np.full(len(self.uses), -1)
        self.first_larger = np.full(len(self.uses), -1)
        self._cell_size = np.full(len(self.uses), problem.ranks)  # the ranks that each `placed` variable stands for

        self._one_candidate_for_each_table()
        self._setups_in_use_are_paid()
        self._phases_last_as_long_as_their_busiest_rank(problem.ranks)
        self._memories_fit(problem.ranks)
        self._a_group_fits_one_rank()
        if problem.overlaps:
            self._overlapped_phases_count_as_far_as_they_outlast_the_step()

    def place_pieces(self, cell: int, divisible: Flags | bool = False) -> None:
        """Refines the program to cells of this many ranks. The pieces of `divisible` candidates may be split."""
        candidates = self.problem.candidates
        movable = np.flatnonzero(candidates.span < self.problem.ranks)
        self._every_piece_is_placed(movable, cell, np.broadcast_to(divisible, len(self.uses)))
        self._phases_last_as_long_as_their_busiest_rank(cell)
        self._memories_fit(cell)
        self._tables_of_a_group_share_a_rank(cell)
        if cell == 1:
            self._pieces_share_a_host(movable[candidates.one_host[movable]])

    # The constraints of the literal program.

    def _one_candidate_for_each_table(self) -> None:
        self.program.add(total(self.uses, by=self.problem.candidates.kind).equals(self.problem.kind_count))

    def _every_piece_is_placed(self, movable: Ints, cell: int, divisible: Flags) -> None:
        problem, candidates = self.problem, self.problem.candidates
        self._cell_size[movable] = np.maximum(candidates.span[movable], cell)
        row, place = expand(problem.ranks // self._cell_size[movable])
        candidate = movable[row]
        allowed_before = np.cumsum(np.pad(problem.masks, ((0, 0), (1, 0))), axis=1)
        mask, size = candidates.mask[candidate], self._cell_size[candidate]
        is_allowed = allowed_before[mask, (place + 1) * size] > allowed_before[mask, place * size]
        placed = self.program.add_variables(self._most_pieces[candidate] * is_allowed, relaxed=divisible[candidate])
        self.first_placed[movable] = placed[place == 0]
        self.program.add(total(placed, by=row).equals(each(self.uses[movable], times=candidates.pieces[movable])))
        self._some_pieces_are_larger(
            *(column[candidates.larger[candidate] > 0] for column in (candidate, place, placed))
        )

    def _some_pieces_are_larger(self, candidate: Ints, place: Ints, placed: Ints) -> None:
        if not len(placed):
            return
        larger = self.program.add_variables(self.program.upper[placed], relaxed=self.program.relaxed[placed])
        first, row = _rows_by(candidate)
        self.first_larger[candidate[first]] = larger[place == 0]
        count = self.problem.candidates.larger[candidate[first]]
        self.program.add(total(larger, by=row).equals(each(self.uses[candidate[first]], times=count)))
        self.program.add(each(larger) <= each(placed))

    def _phases_last_as_long_as_their_busiest_rank(self, cell: int) -> None:
        """A cell's busiest rank has at least the cell's mean load."""
        lengths = np.repeat(self.length, self.problem.ranks // cell)
        self.program.add(self._mean_loads(range(self.problem.phases), cell) <= each(lengths))

    def _memories_fit(self, cell: int) -> None:
        problem = self.problem
        capacity = problem.capacity.reshape(-1, problem.ranks // cell, cell).mean(axis=2)
        room = capacity / self.unit[problem.phases :, None]
        self.program.add(self._mean_loads(range(problem.phases, problem.resources), cell) <= room.ravel())

    def _setups_in_use_are_paid(self) -> None:
        problem = self.problem
        candidate, column = np.nonzero(np.append(problem.setup_cost, 0)[problem.candidates.setups] > 0)
        setup = problem.candidates.setups[candidate, column]
        # A row covers all of a kind's candidates, which is tighter than a row for each.
        first, row = _rows_by(problem.candidates.kind[candidate] * len(self.paid) + setup)
        users = total(self.uses[candidate], by=row)
        self.program.add(users <= each(self.paid[setup[first]], times=self._items[candidate[first]]))

    def _overlapped_phases_count_as_far_as_they_outlast_the_step(self) -> None:
        problem, exposed_cost = self.problem, self.program.cost
        exposed = total(np.arange(len(exposed_cost)), times=exposed_cost)
        overlapped = (
            total(self.length, times=problem.overlapped)
            + total(self.paid, times=problem.setup_cost * problem.overlapped_setups / self.scale)
            + total(self.uses, times=problem.candidates.overlapped_cost / self.scale)
        )
        overrun = self.program.add_variables(self.program.most(overlapped), cost=1, whole=False)
        self.program.add(overlapped <= exposed + total(overrun) + problem.dense_ms / self.scale)

    def _pieces_share_a_host(self, chosen: Ints) -> None:
        """Each host has all the pieces of a whole number of items."""
        problem, ranks = self.problem, np.arange(self.problem.ranks)
        for candidate in chosen:
            items = self.program.add_variables(np.full(problem.ranks // problem.ranks_per_host, self._items[candidate]))
            for first, count in self._counted_pieces():
                if count[candidate]:
                    pieces = total(first[candidate] + ranks, by=ranks // problem.ranks_per_host)
                    self.program.add(pieces.equals(each(items, times=count[candidate])))

    def _tables_of_a_group_share_a_rank(self, cell: int) -> None:
        problem, cells = self.problem, np.arange(self.problem.ranks // cell)
        followers = np.flatnonzero(problem.leader != np.arange(len(problem.leader)))

        def sits(items: Ints) -> Sums:
            row, index = expand(np.diff(problem.first_candidate)[problem.item_kind[items]])
            first = self.first_placed[problem.first_candidate[problem.item_kind[items[row]]] + index]
            return total(first[:, None] + cells, by=row[:, None] * len(cells) + cells)

        if len(followers) and len(cells) > 1:
            self.program.add(sits(followers).equals(sits(problem.leader[followers])))

    # Inequalities that the literal program implies, and that make its relaxations tighter.

    def _a_group_fits_one_rank(self) -> None:
        """A phase is as long as all that a group adds to it, and a memory must hold as much."""
        footprint, problem = self.footprint, self.problem
        group = np.full(len(problem.kind_count), -1)
        group[problem.item_kind] = np.where(problem.group_size > 1, problem.leader, -1)
        group = group[problem.candidates.kind[footprint.candidate]]
        roomiest = problem.capacity.max(axis=1) / self.unit[problem.phases :]
        for resource in np.unique(footprint.resource[group >= 0]).tolist():
            entry = np.flatnonzero((group >= 0) & (footprint.resource == resource))
            first, row = _rows_by(group[entry])
            load = total(self.uses[footprint.candidate[entry]], footprint.piece[entry] / self.unit[resource], by=row)
            if resource < problem.phases:
                self.program.add(load <= each(np.full(len(first), self.length[resource])))
            else:
                self.program.add(load <= np.full(len(first), roomiest[resource - problem.phases]))

    def phases_outlast_their_pieces(self, wanted: Flags) -> None:
        """A phase is as long as any piece in use. `wanted` marks the footprint's entries that get a row."""
        footprint, problem = self.footprint, self.problem
        key = problem.candidates.kind[footprint.candidate] * problem.resources + footprint.resource
        entry = np.flatnonzero(np.isin(key, key[wanted]) & (footprint.resource < problem.phases))
        candidate, phase = footprint.candidate[entry], footprint.resource[entry]
        first, row = _rows_by(key[entry])
        peak = footprint.peak[entry] / self.unit[phase] / self._items[candidate]
        self.program.add(total(self.uses[candidate], times=peak, by=row) <= each(self.length[phase[first]]))

    def chunks_are_whole(self, cut: Cut, cell: int) -> None:
        """The rounding cut. In each cell, the chunks of the fullest rank sit on top of what all its ranks share."""
        problem, loads, footprint = self.problem, self.problem.loads, self.footprint
        cells, unit = problem.ranks // cell, self.unit[cut.resource]
        self.cuts.append(cut)
        if cut.resource < problem.phases:
            limit, ceiling = each(np.full(cells, self.length[cut.resource])), self.longest[cut.resource]
        else:
            room = problem.capacity[cut.resource - problem.phases].reshape(cells, cell).max(axis=1) / unit
            limit, ceiling = Sums(constant=room), room.max()
        size = cut.size / unit * (1 - 1e-9)
        on_fullest = self.program.add_variables(np.full(cells, np.floor(ceiling / size)))

        counted = loads.resource == cut.resource
        fills_cell = problem.candidates.span[loads.candidate] >= cell
        chunks = self._cell_totals(cell, counted & ~fills_cell, np.floor(loads.least / unit / size))
        self.program.add(chunks <= each(on_fullest, times=cell))
        least = footprint.by_candidate(footprint.least * (footprint.resource == cut.resource))
        shared = self._cell_totals(cell, counted & fills_cell, least[loads.candidate] / unit / cell)
        self.program.add(shared + each(on_fullest, times=size) <= limit)

    def objective_is_at_most(self, objective: float) -> None:
        cost = self.program.cost
        self.program.add(total(np.arange(len(cost)), times=cost) <= objective / self.scale)

    def decode(self, values: Floats) -> Assignment:
        """The assignment nearest to a solution. A piece that the program does not pin to ranks has the start -1."""
        problem, candidates = self.problem, self.problem.candidates
        choice = problem.choice_near(values[self.uses])
        starts = np.full(problem.first_slot[-1], -1)
        pinned = (self.first_placed >= 0) & (self._cell_size == candidates.span)
        for candidate in np.unique(choice[pinned[choice]]).tolist():
            places = np.arange(0, problem.ranks, int(candidates.span[candidate]))
            counts, larger = (
                values[first[candidate] :][: len(places)].round().astype(np.int64) if count[candidate] else 0 * places
                for first, count in self._counted_pieces()
            )
            slots = problem.first_slot[:-1][choice == candidate, None] + np.arange(int(candidates.pieces[candidate]))
            of_larger, others = np.hsplit(slots, [candidates.larger[candidate]])
            if (counts.sum(), larger.sum()) == (slots.size, of_larger.size) and (larger <= counts).all():
                starts[of_larger.ravel()] = np.repeat(places, larger)
                starts[others.ravel()] = np.repeat(places, counts - larger)
        item, piece = expand(candidates.pieces[choice] * (candidates.span[choice] == problem.ranks))
        starts[problem.first_slot[item] + piece] = 0
        return Assignment(choice, starts)

    def _counted_pieces(self) -> tuple[tuple[Ints, Ints], tuple[Ints, Ints]]:
        """The first variable and the number for each candidate: of all its pieces, and of the larger ones."""
        candidates = self.problem.candidates
        return (self.first_placed, candidates.pieces), (self.first_larger, candidates.larger)

    def _mean_loads(self, resources: range, cell: int) -> Sums:
        """A row for each of these resources and each cell: the mean load of the cell's ranks."""
        loads = self.problem.loads
        counted = (resources.start <= loads.resource) & (loads.resource < resources.stop)
        first_row = (loads.resource - resources.start) * (self.problem.ranks // cell)
        unit, has_extra = self.unit[loads.resource] * cell, counted & (loads.extra != 0)
        extras = self._cell_totals(cell, has_extra, loads.extra / unit, first_row, of_larger=True)
        return self._cell_totals(cell, counted, loads.amount / unit, first_row) + extras

    def _cell_totals(
        self, cell: int, counted: Flags, amounts: Floats, first_row: Ints | int = 0, of_larger: bool = False
    ) -> Sums:
        """A row for each cell: the `amounts` of the problem's `counted` loads, summed over the cell's ranks."""
        problem, (first_variable, count) = self.problem, self._counted_pieces()[of_larger]
        loads, amounts = problem.loads.take(counted), amounts[counted]
        is_placed = (self.first_placed[loads.candidate] >= 0) & (cell < problem.ranks)
        size = np.where(is_placed, self._cell_size[loads.candidate], problem.ranks)
        # One term for each load, each place where its piece may sit, and each cell that it then reaches.
        load, place = expand(problem.ranks // size)
        first_cell = loads.start // cell
        pair, step = expand(((loads.stop - 1) // cell + 1 - first_cell)[load])
        load, place = load[pair], place[pair]
        reached, candidate = first_cell[load] + step, loads.candidate[load]
        ranks = np.minimum(loads.stop[load], (reached + 1) * cell) - np.maximum(loads.start[load], reached * cell)
        variable = np.where(is_placed[load], first_variable[candidate] + place, self.uses[candidate])
        pieces = np.where(is_placed[load], 1, count[candidate])
        row = np.broadcast_to(first_row, len(counted))[counted][load] + place * size[load] // cell + reached
        return total(variable, times=amounts[load] * ranks * pieces, by=row)


def _rows_by(key: Ints) -> tuple[Ints, Ints]:
    """Gives each distinct key a row. Returns the first entry of each row, and the row of each entry."""
    _, first, row = np.unique(key, return_index=True, return_inverse=True)
    return first, row
