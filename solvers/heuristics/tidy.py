"""Among assignments of equal cost, prefers fewer setups, fewer shards, less offloading, and a lower peak memory."""

from dataclasses import replace

import numpy as np

from optplan.models.problem.problem import Assignment, Problem, tidy_loads
from optplan.solvers.control.budget import Budget
from optplan.solvers.presolve.reductions import Reduced, fitting
from optplan.solvers.search.annealing import Limits, Schedule, anneal
from optplan.solvers.search.space import SearchSpace

_ROUNDING = 1e-10
_OFFLOAD_COST, _FULL_MEMORY_COST = 0.6, 0.3  # against 1 for a shard


def tidy(problem: Problem, assignment: Assignment, work: float, budget: Budget) -> Assignment:
    """Searches a second problem, in which each phase's length is a capacity and the preferences are the objective."""
    load, candidates, loads = problem.load_of(assignment), problem.candidates, problem.loads
    lengths = load[: problem.phases].max(axis=1, keepdims=True)
    exposed, overlapped = problem.sums(assignment.choice, lengths)
    slack = max(exposed + problem.dense_ms - overlapped, 0) / max(problem.overlapped.sum(), 1)
    lengths = np.broadcast_to(lengths + slack * problem.overlapped[:, None], (problem.phases, problem.ranks))
    first_memory = loads.take(loads.resource == problem.phases)
    peak = replace(first_memory, resource=0 * first_memory.resource)
    shards = (candidates.pieces * candidates.span).astype(np.float64)
    offloads = np.bincount(loads.candidate, loads.resource > problem.phases, len(shards)) > 0
    second = replace(
        problem,
        weight=np.array([_FULL_MEMORY_COST / max(problem.capacity[0].max(), 1)]),
        capacity=np.vstack([lengths.clip(0) * (1 + _ROUNDING), problem.capacity]),
        candidates=replace(candidates, cost=shards + _OFFLOAD_COST * offloads, overlapped_cost=0 * shards),
        loads=tidy_loads(peak.joined(replace(loads, resource=loads.resource + 1))),
        setup_cost=np.full(len(problem.setup_cost), len(assignment.choice) * shards.max()),
        overlapped=np.zeros(1, bool),
        overlapped_setups=np.zeros(len(problem.setup_cost), bool),
    )
    in_use = np.append(candidates.setups[assignment.choice], -1)
    keep = fitting(second) & np.isin(candidates.setups, in_use).all(axis=1)
    keep[assignment.choice] = True
    reduced = Reduced(second.only(keep), keep)
    space = SearchSpace(reduced.problem)
    schedule = Schedule(first=0.01 / space.scale, last=1e-5 / space.scale, heat=0.01, rigid=True)
    start = reduced.lower(assignment, space.prices.cheapest)
    tidier = reduced.lift(anneal(space, start, schedule, work, 0, budget, Limits()))
    return tidier if problem.objective(tidier) <= problem.objective(assignment) * (1 + 2 * _ROUNDING) else assignment
