"""Bounds a problem of many kinds one module at a time, since each module has collectives and TBEs of its own.

What modules share is priced: a phase at its mean load, and a memory at what a small linear program over the modules'
answers so far makes it worth. This is a Dantzig-Wolfe decomposition, and any prices give a true bound.
"""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.problem.problem import Assignment, Problem
from optplan.solvers.bounds.lagrangian import solve_part
from optplan.solvers.bounds.lagrangian_kernel import Part
from optplan.solvers.presolve.prices import Footprint, price_memory
from optplan.solvers.presolve.reductions import Reduced
from optplan.solvers.search.searcher import Searcher

_TOLERANCE = 5e-4  # of the objective
_MOST_SETUPS = 62  # of a part: the cheaper ones are left out
_ROUNDS = 8
_FEW_PARTS, _MOST_PARTS = 3, 16
_HIGHEST = 1e3  # until there is a plan, the bound is sought only up to this many times the last
_ROUNDING = 1e-6


class _Module(NamedTuple):
    part: Part
    kinds: Ints
    candidates: Ints
    least_lengths: Floats
    memory: Floats  # candidates x the memories that it shares


def solve_by_modules(searcher: Searcher, reduced: Reduced, work: float) -> None:
    """Gives the searcher's incumbent a bound and hints. A few modules are also solved as one, for a better bound."""
    problem, end = reduced.problem, searcher.budget.spent + work
    module = np.zeros(len(problem.kind_count), np.int64)
    module[problem.item_kind] = np.unique(problem.module, return_inverse=True)[1] % _MOST_PARTS
    for parts in (module, 0 * module) if 0 < module.max() < _FEW_PARTS else (module,):
        _solve(searcher, reduced, parts, end)


def _solve(searcher: Searcher, reduced: Reduced, module_of_kind: Ints, end: float) -> None:
    problem, incumbent, budget = reduced.problem, searcher.incumbent, searcher.budget
    scale, footprint = (incumbent.objective if incumbent.assignment else incumbent.bound) or 1.0, Footprint.of(problem)
    modules = _split(footprint, module_of_kind, scale)
    shared = modules[0].memory.shape[1]
    best_prices = prices = price_memory(footprint, footprint.mean_cost).memory[:shared] / scale
    columns: list[tuple[int, float, Floats]] = []
    best, choice, ceiling = -np.inf, problem.first_candidate[:-1].copy(), min(incumbent.objective / scale, _HIGHEST)
    for number in range(_ROUNDS if shared else 1):
        if searcher.done or budget.spent >= end:
            return
        bound, work = -prices.sum(), (end - budget.spent) / (3 if shared and number < _ROUNDS - 1 else 1)
        for index, (part, kinds, candidates, least_lengths, memory) in enumerate(modules):
            priced, share = part._replace(cost=part.cost + memory @ prices), len(kinds) / len(choice)
            cutoff = ceiling + prices.sum()
            answer = solve_part(priced, least_lengths, cutoff, _TOLERANCE / len(modules), work * share, budget)
            bound += answer.bound
            if mix := answer.mix:
                choice[kinds], used = candidates[mix.choices[mix.shares.argmax()]], mix.total(part, memory)
                columns.append((index, answer.cost - float(used @ prices), used))
        incumbent.prove(min(bound, ceiling) * scale * (1 - _ROUNDING))
        incumbent.hint(reduced.lift(Assignment(choice[problem.item_kind], np.full(problem.first_slot[-1], -1))))
        best, best_prices = (bound, prices) if bound > best else (best, best_prices)
        if shared and len({column[0] for column in columns}) == len(modules):
            prices, reachable = _master(columns, len(modules), 3 * best_prices + 0.03)
            if reachable < best + 2 * _TOLERANCE:
                return


def _master(columns: list[tuple[int, float, Floats]], modules: int, most: Floats) -> tuple[Floats, float]:
    """The memories' prices, up to `most`, in the best mix of the modules' answers, and what that mix costs."""
    from scipy.optimize import linprog

    module, cost, used = map(np.array, zip(*columns, strict=True))
    overflow = np.zeros((modules, len(most)))
    mix = linprog(
        np.append(cost, most),
        np.hstack([used.T, -np.eye(len(most))]),
        np.ones(len(most)),
        np.hstack([module == np.arange(modules)[:, None], overflow]),
        np.ones(modules),
    )
    return np.maximum(-mix.ineqlin.marginals, 0), mix.fun


def _split(footprint: Footprint, module_of_kind: Ints, scale: float) -> list[_Module]:
    problem = footprint.problem
    module, is_whole = module_of_kind[problem.candidates.kind], not module_of_kind.any()
    weight = np.append(problem.weight * ~problem.overlapped / scale, 1 / np.maximum(problem.capacity.mean(axis=1), 1))
    is_phase = np.arange(problem.resources) < problem.phases
    entry_mean = footprint.total / problem.ranks * weight[footprint.resource]
    entry_peak = footprint.peak * (weight * is_phase)[footprint.resource]
    users = np.zeros((problem.resources, module.max() + 1), bool)
    users[footprint.resource, module[footprint.candidate]] = True
    is_shared = (users.sum(axis=1) > 1) | (~is_phase & (not is_whole))
    cost = problem.candidates.cost / scale + footprint.by_candidate(
        entry_mean * (is_shared & is_phase)[footprint.resource]
    )
    # A setup that modules share is charged only to the one with the most candidates that need it.
    setup_cost, setups = problem.setup_cost * ~problem.overlapped_setups / scale, problem.candidates.setups
    needs = np.zeros((len(setup_cost) + 1, users.shape[1]))
    np.add.at(needs, (setups, module[:, None]), 1)

    def table(candidates: Ints, resources: Flags, entries: Floats) -> Floats:
        own = resources[footprint.resource] & np.isin(footprint.candidate, candidates)
        dense = np.zeros((len(candidates), resources.sum()))
        row, column = np.searchsorted(candidates, footprint.candidate[own]), np.cumsum(resources) - 1
        dense[row, column[footprint.resource[own]]] = entries[own]
        return dense

    modules = []
    for number in np.unique(module).tolist():
        kinds, candidates = np.flatnonzero(module_of_kind == number), np.flatnonzero(module == number)
        own = users[:, number] & ~is_shared & (weight > 0)
        charged = np.flatnonzero((needs[:-1].argmax(axis=1) == number) & (setup_cost > 0))
        charged = charged[np.argsort(-setup_cost[charged], kind="stable")[:_MOST_SETUPS]]
        bit = np.zeros(len(needs), np.int64)
        bit[charged] = 1 << np.arange(len(charged))
        part = Part(
            first=np.append(0, np.cumsum(np.diff(problem.first_candidate)[kinds])),
            items=problem.kind_count[kinds].astype(np.float64),
            cost=cost[candidates],
            mean=table(candidates, own, entry_mean),
            peak=table(candidates, own, entry_peak),
            setups=np.bitwise_or.reduce(bit[setups[candidates]], axis=1),
            setup_cost=setup_cost[charged],
            weight=is_phase[own].astype(np.float64),
            unit=(footprint.common_unit * weight * is_phase)[own],
        )
        memory = table(candidates, is_shared & ~is_phase, entry_mean)
        modules.append(_Module(part, kinds, candidates, _least_lengths(problem, part, kinds), memory))
    return modules


def _least_lengths(problem: Problem, part: Part, kinds: Ints) -> Floats:
    """No phase is shorter than the least that one item, or one group, puts on a rank."""
    leader = np.zeros(len(problem.kind_count), np.int64)
    leader[problem.item_kind] = problem.leader
    by_group = np.zeros((len(problem.leader), len(part.weight)))
    np.add.at(by_group, leader[kinds], np.minimum.reduceat(part.peak, part.first[:-1]))
    return by_group.max(axis=0)
