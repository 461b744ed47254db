"""Bounds a problem of many kinds one module at a time, since each module has collectives and TBEs of its own.

What modules share is priced, at what a small linear program over the modules' answers so far makes it worth. This is a
Dantzig-Wolfe decomposition, and any prices give a true bound. A tree above it branches on the shared phases' lengths.
"""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.problem.problem import Assignment
from optplan.solvers.bounds.lagrangian import RULED_OUT, Answer, Node, branch_and_bound, solve_part
from optplan.solvers.bounds.parts import split
from optplan.solvers.control.budget import Budget
from optplan.solvers.presolve.prices import Footprint, price_memory
from optplan.solvers.presolve.reductions import Reduced
from optplan.solvers.search.searcher import Searcher

_TOLERANCE = 5e-4  # of the objective
_ROUNDS = 8
_FEW_PARTS, _MOST_PARTS = 3, 16
_HIGHEST = 1e3  # until there is a plan, the bound is sought only up to this many times the last
_WORK_PER_MASTER = 3e-3
_ROUNDING = 1e-6


class _Column(NamedTuple):
    """A module's answer: its own cost, its mean loads on what is shared, and the candidates that it uses."""

    module: int
    cost: float
    loads: Floats
    candidates: Ints
    uses: Floats


def solve_by_modules(searcher: Searcher, reduced: Reduced, work: float) -> None:
    """Gives the searcher's incumbent a bound and hints. A few modules are also solved as one, for a better bound."""
    problem, incumbent, end = reduced.problem, searcher.incumbent, searcher.budget.spent + work
    module = np.zeros(len(problem.kind_count), np.int64)
    module[problem.item_kind] = np.unique(problem.module, return_inverse=True)[1] % _MOST_PARTS
    footprint = Footprint.of(problem)
    users = np.zeros((problem.resources, _MOST_PARTS), bool)
    users[footprint.resource, module[problem.candidates.kind[footprint.candidate]]] = True
    module *= (users[: problem.phases].sum(axis=1) == 1).any()  # without phases of their own, modules are no parts
    splits = [module, 0 * module] if 0 < module.max() < _FEW_PARTS else [module]
    for number, parts in enumerate(splits):
        if searcher.done:
            return
        scale = (incumbent.objective if incumbent.assignment else incumbent.bound) or 1.0
        share = (end - searcher.budget.spent) / (len(splits) - number)
        decomposition = _Decomposition(footprint, parts, scale, searcher.budget, share)
        answer = decomposition.solve(min(incumbent.objective / scale, _HIGHEST))
        incumbent.prove(answer.bound * scale * (1 - _ROUNDING))
        if answer.uses is not None:
            unplaced = Assignment(problem.choice_near(answer.uses), np.full(problem.first_slot[-1], -1))
            incumbent.hint(reduced.lift(unplaced))


class _Decomposition:
    def __init__(self, footprint: Footprint, module_of_kind: Ints, scale: float, budget: Budget, work: float) -> None:
        self.shared, self.modules = split(footprint, module_of_kind, scale)
        self.budget, self.end = budget, budget.spent + work
        self.columns: list[_Column] = []
        part = self.shared.part
        self.first_prices, is_memory = part.weight.copy(), (part.weight[part.phase] == 0) & ~part.is_base
        if is_memory.any():
            self.first_prices[is_memory] = price_memory(footprint, footprint.mean_cost).memory / scale

    def solve(self, cutoff: float) -> Answer:
        part, _, low = self.shared
        work = self.end - self.budget.spent
        return branch_and_bound(part, self._relax, low, self.first_prices, cutoff, 2 * _TOLERANCE, work, self.budget)

    def _relax(self, node: Node, enough: float) -> Answer:
        part, prices, best = self.shared.part, node.prices.copy(), Answer(-np.inf)
        is_out = (part.peak > node.largest_peaks(part)).sum(axis=1) > 0
        for _ in range(_ROUNDS):
            gain = part.weight - prices
            lengths = float(gain @ np.where(gain > 0, node.low, node.high))
            if (bound := lengths + self._price(prices, is_out, enough - lengths)) > best.bound:
                best, node.prices[:] = best._replace(bound=bound), prices
            columns = [column for column in self.columns if not is_out[column.candidates].any()]
            if best.bound >= enough or len({column.module for column in columns}) < len(self.modules):
                break
            shares, prices, reachable = self._master(columns, node)
            uses = np.zeros(len(is_out))
            for share, column in zip(shares, columns, strict=True):
                uses[column.candidates] += share * column.uses
            best = Answer(best.bound, uses, float(shares @ [column.cost for column in columns]))
            if reachable < best.bound + 2 * _TOLERANCE or self.budget.spent >= self.end or self.budget.halted():
                break
        return best

    def _price(self, prices: Floats, is_out: Flags, cutoff: float) -> float:
        """Solves each module with its use of what is shared paid for. Keeps the answers, and adds up the bounds."""
        shared, total, tolerance = self.shared.part, 0.0, _TOLERANCE / len(self.modules)
        work = (self.end - self.budget.spent) / (3 if len(prices) else 1) / len(shared.items)
        for index, (part, candidates, low) in enumerate(self.modules):
            loads, setups = shared.mean[candidates], part.setups | RULED_OUT * is_out[candidates]
            priced = part._replace(cost=part.cost + loads @ prices, setups=setups)
            bound, uses, cost = solve_part(priced, low, cutoff, tolerance, work * len(part.items), self.budget)
            total += bound
            if uses is not None:
                used, load = np.flatnonzero(uses > 1e-9), uses @ loads
                self.columns.append(_Column(index, cost - float(load @ prices), load, candidates[used], uses[used]))
        return total

    def _master(self, columns: list[_Column], node: Node) -> tuple[Floats, Floats, float]:
        """The best mix of the columns: their shares, the prices in it, and its cost. Overflow keeps prices near."""
        from scipy.optimize import linprog

        self.budget.spent += _WORK_PER_MASTER
        weight, modules, slack = self.shared.part.weight, len(self.modules), -np.eye(len(node.low))
        is_own = np.array([column.module for column in columns]) == np.arange(modules)[:, None]
        mix = linprog(
            np.concatenate([[column.cost for column in columns], weight, weight + 3 * node.prices + 0.03]),
            np.hstack([np.array([column.loads for column in columns]).T, slack, slack]),
            np.zeros(len(weight)),
            np.hstack([is_own, np.zeros((modules, 2 * len(weight)))]),
            np.ones(modules),
            [(0, None)] * len(columns) + list(zip(node.low, node.high, strict=True)) + [(0, None)] * len(weight),
        )
        return mix.x[: len(columns)], np.maximum(-mix.ineqlin.marginals, 0), mix.fun
