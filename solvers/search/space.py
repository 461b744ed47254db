"""A problem laid out for the compiled code."""

import numpy as np

from optplan.models.common.arrays import Floats, Ints, expand
from optplan.models.problem.moves import Moves, Stays
from optplan.models.problem.problem import Assignment, Problem
from optplan.models.step.step_time import pipelined_ms
from optplan.solvers.presolve.prices import Footprint, price_memory
from optplan.solvers.presolve.reductions import Reduced
from optplan.solvers.search import kernel
from optplan.solvers.search.arrays import (
    COST,
    MOST_REMOVED,
    OVERLAPPED_COST,
    RESIDENTS,
    TOTALS,
    Model,
    Parameters,
    Scratch,
    State,
)

_DRAWS_PER_ITEM = 8
_MANY_RANKS = 128
_OVERFLOW_SLOPE = 1e3  # while placing, overflowing by a whole rank's memory outweighs the objective this many times


class SearchSpace:
    """What all searches on one problem share. It is read-only, so threads can share it too."""

    def __init__(self, problem: Problem, moves: Moves | None = None) -> None:
        self.problem = problem
        self.footprint = footprint = Footprint.of(problem)
        self.prices = price_memory(footprint, footprint.mean_cost)
        self.scale = float(footprint.mean_cost[self.prices.cheapest] @ problem.kind_count) or 1.0
        if problem.overlaps:
            overlapped = Footprint.of(problem.swapped()).mean_cost[self.prices.cheapest] @ problem.kind_count
            self.scale = pipelined_ms(self.scale, float(overlapped), problem.dense_ms)
        self.rank_capacity = np.maximum(problem.capacity.mean(axis=1), 1e-9)
        self.memory_softness = 1e-12 * self.rank_capacity
        self.model = self._model(moves)

    def _model(self, moves: Moves | None) -> Model:
        problem, footprint = self.problem, self.footprint
        candidates, loads = problem.candidates, problem.loads
        moves = moves or Moves(np.zeros(len(candidates.kind)), Stays.none())
        weight = np.append(problem.weight, np.ones(len(problem.capacity)))
        share = weight / np.append(np.full(problem.phases, self.scale), self.rank_capacity)
        model = Model(
            phases=problem.phases,
            ranks_per_host=int(problem.ranks_per_host),
            item_kind=problem.item_kind,
            leader=problem.leader,
            group_size=problem.group_size,
            first_candidate=problem.first_candidate,
            first_slot=problem.first_slot,
            slot_item=expand(np.diff(problem.first_slot))[0],
            draws=self._draws(),
            **{name: column for name, column in vars(candidates).items() if name != "kind"},
            mean_cost=footprint.mean_cost,
            size=footprint.by_candidate(footprint.total * share[footprint.resource]) / candidates.pieces,
            odds=self._odds(),
            first_load=problem.first_load,
            resource=loads.resource,
            start=loads.start,
            stop=loads.stop,
            amount=loads.amount * weight[loads.resource],
            extra=loads.extra * weight[loads.resource],
            masks=problem.masks,
            setup_cost=problem.setup_cost,
            setup_total=np.where(problem.overlapped_setups, OVERLAPPED_COST, COST),
            overlapped=problem.overlapped,
            dense_ms=float(problem.dense_ms),
            moved=moves.total,
            first_stay=np.searchsorted(moves.stays.candidate, np.arange(len(candidates.kind) + 1)),
            stay_piece=moves.stays.piece,
            stay_start=moves.stays.start,
            stay_stop=moves.stays.stop,
            stay_kept=moves.stays.kept,
        )
        # One layout for every array, or the code would be compiled again for each.
        return Model._make(np.require(v, None, ["C", "W"]) if isinstance(v, np.ndarray) else v for v in model)

    def place(self, choice: Ints, seed: int, starts: Ints | None = None, fallbacks: bool = False) -> State:
        """Places these candidates largest first. Pieces that `starts` places go there, before all others."""
        problem, model = self.problem, self.model
        state = self._empty_state(choice, seed)
        given = np.full(len(state.starts), -1) if starts is None else np.array(starts, np.int64)
        order = np.lexsort((-model.size[choice], model.span[choice] < problem.ranks, given[model.first_slot[:-1]] < 0))
        # With levels at zero and a wide parabola, a piece goes where the resources that it needs most are least used.
        expected = self.expected_loads(choice)
        softness = np.append(100 * expected, self.memory_softness)
        slope = np.append(np.ones(problem.phases), _OVERFLOW_SLOPE * self.scale / self.rank_capacity)
        ranking = np.lexsort((self.prices.priced_cost, problem.candidates.kind)) if fallbacks else order[:0]
        parameters = Parameters(softness, slope, 0.0, 0.0, 0.0)
        kernel.place(model, state, parameters, self.scratch(), order, given, ranking)
        return state

    def expected_loads(self, choice: Ints) -> Floats:
        """For each phase, roughly what these candidates will make it add to the objective. Never zero."""
        footprint, problem = self.footprint, self.problem
        uses = np.bincount(choice, minlength=len(problem.candidates.kind))[footprint.candidate]
        loads = np.bincount(footprint.resource, footprint.total * uses, problem.resources) / problem.ranks
        np.maximum.at(loads, footprint.resource, footprint.peak * (uses > 0))
        return np.maximum(loads[: problem.phases] * problem.weight, 1e-6 * self.scale)

    def scratch(self) -> Scratch:
        resources, ranks = self.problem.resources, self.problem.ranks
        most_pieces = int(self.problem.candidates.pieces.max())
        most_items = MOST_REMOVED * int(self.problem.group_size.max())
        return Scratch(
            score=np.zeros(ranks),
            group_load=np.zeros(resources),
            residents=np.zeros((ranks, RESIDENTS), np.int64),
            touched=np.zeros(resources, bool),
            saved_load=np.zeros((resources, ranks)),
            saved_stats=np.zeros((resources, 3)),
            saved_totals=np.zeros(len(TOTALS)),
            items=np.zeros(most_items, np.int64),
            saved_choice=np.zeros(most_items, np.int64),
            saved_slots=np.zeros((most_items, most_pieces), np.int64),
            loose=np.zeros(most_items * most_pieces, np.int64),
            loose_size=np.zeros(most_items * most_pieces),
        )

    def _empty_state(self, choice: Ints, seed: int) -> State:
        problem = self.problem
        return State(
            choice=np.array(choice, np.int64),
            starts=np.full(problem.first_slot[-1], -1),
            stops=np.full(problem.first_slot[-1], -1),
            load=np.vstack([np.zeros((problem.phases, problem.ranks)), -problem.capacity]),
            level=np.zeros(problem.resources),
            energy=np.zeros(problem.resources),
            top=np.full(problem.resources, np.inf),
            setup_uses=np.zeros(len(problem.setup_cost), np.int64),
            totals=np.zeros(len(TOTALS)),
            random=np.array([seed], np.uint64),
        )

    def _draws(self) -> Ints:
        """Lists the items to draw from, the weightier ones more often, as real jobs have many that hardly matter."""
        cost = self.prices.priced_cost + 0.01 * self.footprint.solo_cost
        weight = np.sqrt(np.minimum.reduceat(cost, self.problem.first_candidate[:-1]))[self.problem.item_kind]
        return expand(np.ceil(_DRAWS_PER_ITEM * (weight + 1e-30) / (weight.mean() + 1e-30)).astype(np.int64))[0]

    def _odds(self) -> Floats:
        """How often to try each candidate. One that costs twice its kind's cheapest is tried a quarter as often."""
        problem, cost = self.problem, self.prices.priced_cost + 1e-12 * self.scale
        kind, first = problem.candidates.kind, problem.first_candidate
        odds = np.maximum((cost[self.prices.cheapest][kind] / cost) ** 2, 0.01)
        running = np.cumsum(odds / np.add.reduceat(odds, first[:-1])[kind]) - kind
        running[first[1:] - 1] = 1.0
        return running


def without_long_pieces(
    reduced: Reduced, space: SearchSpace, start: Assignment, slack: float
) -> tuple[Reduced, SearchSpace]:
    """On many ranks, it drops the pieces that are over `slack` times as long as the start's phases need to be.

    A soft maximum overlooks the few ranks of one such piece. Others then follow it, and none gains by leaving. Likewise
    it drops those that would overflow a memory on top of what all ranks hold in the start.
    """
    problem, footprint = space.problem, space.footprint
    if problem.ranks < _MANY_RANKS:
        return reduced, space
    choice = reduced.lower(start, space.prices.cheapest).choice
    uses = np.bincount(choice, minlength=len(problem.candidates.kind))[footprint.candidate]
    base = np.bincount(footprint.resource, footprint.everywhere * uses, problem.resources)[problem.phases :]
    limit = np.append(space.expected_loads(choice) / problem.weight * slack, problem.capacity.max(axis=1) - base)
    np.maximum.at(limit, footprint.resource, footprint.peak * (uses > 0))
    keep = footprint.by_candidate(footprint.peak > limit[footprint.resource]) == 0
    return (reduced, space) if keep.all() else (fewer := reduced.only(keep), SearchSpace(fewer.problem))


def assignment_of(state: State) -> Assignment:
    return Assignment(state.choice.copy(), state.starts.copy())
