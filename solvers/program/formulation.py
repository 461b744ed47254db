"""The integer program, at any level of detail from pooled to whole.

    x[c]     how many items use candidate c
    T[p]     the length of phase p
    y[c,u]   how many of c's pieces sit in cell u, where a cell is a host or a rank

Every constraint holds for every assignment, so any subset of them gives a true bound. With a `y` by rank for every
candidate, the program is exact.
"""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints, expand
from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.presolve.prices import Footprint
from optplan.solvers.program.program import Program


class Cut(NamedTuple):
    """A rank holds a whole number of chunks of `size` of a resource, and a piece takes as many as fit inside it."""

    resource: int
    size: float


class Formulation:
    """Builds `program`. Times are in units of `scale`, and memories in units of a mean rank's capacity."""

    def __init__(self, problem: Problem, scale: float, cutoff: float, dust: Flags | bool = False) -> None:
        """Candidates that are `dust` may be used in fractions, and count only in the totals."""
        self.problem, self.scale = problem, scale
        self.dust = np.broadcast_to(dust, len(problem.candidates.kind))
        self.footprint = footprint = Footprint.of(problem)
        self.program = program = Program()
        self.unit = np.append(scale / problem.weight, np.maximum(problem.capacity.mean(axis=1), 1))
        self.count = problem.kind_count[problem.candidates.kind]
        self.x = program.add_variables(self.count, problem.candidates.cost / scale, relaxed=dust)
        worst = np.bincount(
            footprint.resource, footprint.piece * self._most_pieces[footprint.candidate], problem.resources
        )
        self.longest = np.minimum(worst / self.unit, cutoff / scale)[: problem.phases] * (1 + 1e-9)
        self.T = program.add_variables(self.longest, 1, whole=False)
        self.y_first = np.full(len(self.x), -1)
        self.y_cell = np.full(len(self.x), problem.ranks)
        self._one_candidate_each()
        self._setups()
        self._loads_within_cells(problem.ranks)

    @property
    def _most_pieces(self) -> Ints:
        return self.count * self.problem.candidates.pieces

    def _one_candidate_each(self) -> None:
        self.program.add_rows(self.problem.kind_count, (self.problem.candidates.kind, self.x, 1), equal=True)

    def _setups(self) -> None:
        problem = self.problem
        candidate, column = np.nonzero(np.append(problem.setup_cost, 0)[problem.candidates.setups] > 0)
        setup = problem.candidates.setups[candidate, column]
        used = self.program.add_variables(np.ones(len(problem.setup_cost)), problem.setup_cost / self.scale)
        _, first, row = np.unique(
            problem.candidates.kind[candidate] * len(used) + setup, return_index=True, return_inverse=True
        )
        uses = np.arange(len(first)), used[setup[first]], -self.count[candidate[first]]
        self.program.add_rows(np.zeros(len(first)), (row, self.x[candidate], 1), uses)

    def add_cutoff(self, objective: float) -> None:
        cost = self.program.cost
        self.program.add_rows(objective / self.scale, (0, np.arange(len(cost)), cost))

    def add_peaks(self, wanted: Flags) -> None:
        """A phase is as long as any piece in use. `wanted` marks the footprint's entries whose rows to add."""
        footprint, problem = self.footprint, self.problem
        key = problem.candidates.kind[footprint.candidate] * problem.resources + footprint.resource
        entry = np.flatnonzero(np.isin(key, key[wanted]) & (footprint.resource < problem.phases))
        _, first, row = np.unique(key[entry], return_index=True, return_inverse=True)
        candidate, phase = footprint.candidate[entry], footprint.resource[entry]
        peaks = row, self.x[candidate], footprint.peak[entry] / self.unit[phase] / self.count[candidate]
        self.program.add_rows(np.zeros(len(first)), peaks, (np.arange(len(first)), self.T[phase[first]], -1))

    def add_cells(self, cell: int, divisible: Flags | bool = False) -> None:
        """Says how many pieces of each candidate sit in each cell of this many ranks. `divisible` ones may split."""
        problem, candidates = self.problem, self.problem.candidates
        chosen = np.flatnonzero(candidates.span < problem.ranks)
        self.y_cell[chosen] = np.maximum(candidates.span[chosen], cell)
        row, place = expand(problem.ranks // self.y_cell[chosen])
        candidate = chosen[row]
        allowed = np.cumsum(np.pad(problem.masks, ((0, 0), (1, 0))), axis=1)
        mask, size = candidates.mask[candidate], self.y_cell[candidate]
        is_open = allowed[mask, (place + 1) * size] > allowed[mask, place * size]
        relaxed = np.broadcast_to(divisible, len(self.x))[candidate]
        y = self.program.add_variables(self._most_pieces[candidate] * is_open, relaxed=relaxed)
        self.y_first[chosen] = y[place == 0]
        all_pieces = np.arange(len(chosen)), self.x[chosen], -candidates.pieces[chosen]
        self.program.add_rows(np.zeros(len(chosen)), (row, y, 1), all_pieces, equal=True)
        self._loads_within_cells(cell)
        if cell == 1:
            self._pieces_share_a_host(chosen[candidates.one_host[chosen]])

    def decode(self, values: Floats) -> Assignment:
        """A piece that the program does not pin to ranks has the start -1."""
        problem, candidates = self.problem, self.problem.candidates
        by_kind = np.argsort(problem.item_kind, kind="stable")
        choice = np.empty_like(by_kind)
        choice[by_kind] = np.searchsorted(np.cumsum(values[self.x]), np.arange(len(choice)) + 0.5)
        choice = choice.clip(
            problem.first_candidate[problem.item_kind], problem.first_candidate[problem.item_kind + 1] - 1
        )
        starts = np.full(problem.first_slot[-1], -1)
        pinned = (self.y_first >= 0) & (self.y_cell == candidates.span)
        for candidate in np.unique(choice[pinned[choice]]).tolist():
            places = np.arange(0, problem.ranks, int(candidates.span[candidate]))
            counts = values[self.y_first[candidate] :][: len(places)].round().astype(np.int64)
            slots = problem.first_slot[:-1][choice == candidate, None] + np.arange(int(candidates.pieces[candidate]))
            if counts.sum() == slots.size:
                starts[slots.ravel()] = np.repeat(places, counts)
        item, piece = expand(candidates.pieces[choice] * (candidates.span[choice] == problem.ranks))
        starts[problem.first_slot[item] + piece] = 0
        return Assignment(choice, starts)

    def _pieces_share_a_host(self, chosen: Ints) -> None:
        problem = self.problem
        hosts, ranks = np.arange(problem.ranks // problem.ranks_per_host), np.arange(problem.ranks)
        for candidate in chosen:
            items = self.program.add_variables(np.full(len(hosts), self.count[candidate]))
            pieces = ranks // problem.ranks_per_host, self.y_first[candidate] + ranks, 1
            whole_items = hosts, items, -problem.candidates.pieces[candidate]
            self.program.add_rows(np.zeros(len(hosts)), pieces, whole_items, equal=True)

    def _cell_terms(self, cell: int, entries: Flags, amounts: Floats) -> tuple[Ints, Ints, Ints, Floats]:
        """Spreads some of the problem's loads over cells: the resource, cell, variable and total of each term."""
        problem = self.problem
        loads, amounts = problem.loads.take(entries), amounts[entries]
        by_y = (self.y_first[loads.candidate] >= 0) & (cell < problem.ranks)
        size = np.where(by_y, self.y_cell[loads.candidate], problem.ranks)
        load, place = expand(problem.ranks // size)
        first_cell = loads.start // cell
        inner, step = expand(((loads.stop - 1) // cell + 1 - first_cell)[load])
        load, place = load[inner], place[inner]
        within = first_cell[load] + step
        overlap = np.minimum(loads.stop[load], (within + 1) * cell) - np.maximum(loads.start[load], within * cell)
        candidate = loads.candidate[load]
        variable = np.where(by_y[load], self.y_first[candidate] + place, self.x[candidate])
        pieces = np.where(by_y[load], 1, problem.candidates.pieces[candidate])
        return loads.resource[load], place * size[load] // cell + within, variable, amounts[load] * overlap * pieces

    def _loads_within_cells(self, cell: int) -> None:
        """A cell's mean load is at most the phase's length, or its mean capacity."""
        problem, cells = self.problem, self.problem.ranks // cell
        amounts = problem.loads.amount / self.unit[problem.loads.resource] / cell
        resource, where, variable, total = self._cell_terms(cell, amounts > 0, amounts)
        room = (
            problem.capacity.reshape(len(problem.capacity), cells, cell).mean(axis=2)
            / self.unit[problem.phases :, None]
        )
        lengths = np.arange(problem.phases * cells), np.repeat(self.T, cells), -1
        limits = np.append(np.zeros(problem.phases * cells), room)
        self.program.add_rows(limits, (resource * cells + where, variable, total), lengths)

    def add_cut(self, cut: Cut, cell: int) -> None:
        """In each cell, the chunks that the fullest rank holds sit on top of what all its ranks share."""
        problem, loads, footprint = self.problem, self.problem.loads, self.footprint
        cells, unit, is_phase = problem.ranks // cell, self.unit[cut.resource], cut.resource < problem.phases
        span = problem.candidates.span
        entries = (loads.resource == cut.resource) & ~self.dust[loads.candidate]
        least = np.zeros(len(span))
        least[footprint.candidate[footprint.resource == cut.resource]] = footprint.least[
            footprint.resource == cut.resource
        ]
        covers = span[loads.candidate] >= cell
        if is_phase:
            room, ceiling = np.zeros(cells), self.longest[cut.resource]
        else:
            room = problem.capacity[cut.resource - problem.phases].reshape(cells, cell).max(axis=1) / unit
            ceiling = room.max()
        size, rows = cut.size / unit * (1 - 1e-9), np.arange(cells)
        k = self.program.add_variables(np.full(cells, np.floor(ceiling / size)))
        chunks = np.floor(loads.amount / unit / size)
        self.program.add_rows(np.zeros(cells), self._cell_terms(cell, entries & ~covers, chunks)[1:], (rows, k, -cell))
        base = self._cell_terms(cell, entries & covers, least[loads.candidate] / unit / cell)[1:]
        length = [(rows, self.T[cut.resource], -1)] if is_phase else []
        self.program.add_rows(room, base, (rows, k, size), *length)
