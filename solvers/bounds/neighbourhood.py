"""Solves the whole program for a few items at a time, while the others stay where they are."""

from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Ints, expand
from optplan.models.problem.problem import Assignment, Candidates, Loads, Problem, slots_for, tidy_loads
from optplan.solvers.bounds.placed import IMPROVEMENT
from optplan.solvers.bounds.subsolver import Subsolver
from optplan.solvers.program.formulation import Formulation
from optplan.solvers.program.program import EngineLimits

_MOST_VARIABLES = 1500
_ALTERNATIVES = 3
_MOST_ITEMS = 12


def improve_neighbourhood(subsolver: Subsolver, work: float) -> None:
    searcher = subsolver.searcher
    if searcher.done or searcher.incumbent.assignment is None:
        return
    reduced, space = searcher.space()
    problem, current = reduced.problem, reduced.lower(searcher.incumbent.assignment, space.prices.cheapest)
    count = np.clip(_MOST_VARIABLES // (problem.ranks * (1 + _ALTERNATIVES)), 2, _MOST_ITEMS)
    items = _items_on_busy_ranks(problem, current, count, searcher.random)
    if not len(items := items[problem.group_size[items] == 1]):  # the search moves the tables of large groups
        return
    options = []
    for item in items:
        first, last = problem.first_candidate[problem.item_kind[item] :][:2]
        appeal = space.prices.priced_cost[first:last] * searcher.random.uniform(1, 2, last - first)
        options.append(np.union1d(first + np.argsort(appeal)[:_ALTERNATIVES], current.choice[item]))
    part = _with_background(problem, current, items, options)

    formulation = Formulation(part, searcher.incumbent.objective, searcher.incumbent.objective)
    formulation.place_pieces(1)
    formulation.objective_is_at_most(searcher.incumbent.objective * (1 - IMPROVEMENT))
    values = subsolver.solve(formulation, EngineLimits(work, IMPROVEMENT), lambda _: None).values
    if values is not None:
        found, choice, starts = formulation.decode(values), current.choice.copy(), current.starts.copy()
        choice[items] = np.concatenate(options)[found.choice[:-1]]
        owner, piece = expand(problem.candidates.pieces[choice[items]])
        starts[np.isin(space.model.slot_item, items)] = -1
        starts[problem.first_slot[items[owner]] + piece] = found.starts[part.first_slot[owner] + piece]
        searcher.incumbent.offer(reduced.lift(Assignment(choice, starts)))


def _items_on_busy_ranks(problem: Problem, current: Assignment, count: int, random: np.random.Generator) -> Ints:
    """Drawn at random, with much better odds for those that have a piece on a rank that sets a phase."""
    load = problem.load_of(current)[: problem.phases]
    busy = np.flatnonzero((load >= load.max(axis=1, keepdims=True))[load.any(axis=1)].any(axis=0))
    item, starts = problem.pieces_of(current)
    span = problem.candidates.span[current.choice[item]]
    on_busy = (np.searchsorted(busy, starts + span) > np.searchsorted(busy, starts)) & (span < problem.ranks)
    favoured = np.bincount(item, on_busy, len(current.choice)) > 0
    odds = 0.5 * favoured / max(favoured.sum(), 1) + 0.5 / len(favoured)
    return np.sort(random.choice(len(odds), min(count, len(odds)), replace=False, p=odds / odds.sum()))


def _with_background(problem: Problem, current: Assignment, items: Ints, options: list[Ints]) -> Problem:
    """These items with these candidates, and one more item with one candidate, which stands for all the others."""
    stays = ~np.isin(np.arange(len(current.choice)), items)
    background = problem.load_of(current, stays)
    resource, rank = np.indices(background.shape).reshape(2, -1)
    paid = np.setdiff1d(problem.candidates.setups[current.choice[stays]], -1)
    fixed_costs = problem.sums(current.choice[stays], np.zeros((problem.phases, 1)))

    chosen = np.concatenate(options)
    own = replace(problem.candidates.take(chosen), kind=expand(np.array([len(each) for each in options]))[0])
    rest = len(items), 1, 0, problem.ranks, False, 0, *fixed_costs, np.full(own.setups.shape[1], -1)
    candidates = own.joined(Candidates(*(np.array([value]) for value in rest)))
    owner, index = expand(np.diff(problem.first_load)[chosen])
    loads = replace(problem.loads.take(problem.first_load[chosen[owner]] + index), candidate=owner)
    amount = background.ravel()
    loads = loads.joined(Loads(np.full_like(rank, len(chosen)), resource, rank, rank + 1, amount, 0 * amount))
    kinds = np.arange(len(items) + 1)
    return replace(
        problem,
        item_kind=kinds,
        leader=kinds,
        module=0 * kinds,
        first_slot=slots_for(kinds, candidates),
        candidates=candidates,
        loads=tidy_loads(loads),
        setup_cost=problem.setup_cost * ~np.isin(np.arange(len(problem.setup_cost)), paid),
    )
