"""Shrinks a problem without changing the objective of any assignment that could still be the best."""

from dataclasses import dataclass, replace

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_SHARDS
from optplan.models.problem.problem import Assignment, Problem, tidy_loads
from optplan.models.problem.shortfall import shortfall
from optplan.solvers.presolve.prices import Footprint, cannot_fit, price_memory

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Reduced:
    """A presolved problem, which has the candidates of the original that `keep` marks."""

    problem: Problem
    keep: Flags

    def only(self, keep: Flags) -> "Reduced":
        of_original = self.keep.copy()
        of_original[self.keep] = keep
        return Reduced(self.problem.only(keep), of_original)

    def kept_of(self, candidates: Ints) -> Ints:
        """Those of the original's candidates that were kept, by their new numbers."""
        return np.flatnonzero(np.isin(np.flatnonzero(self.keep), candidates))

    def lift(self, assignment: Assignment) -> Assignment:
        """Turns an assignment of the presolved problem into one of the original."""
        return Assignment(np.flatnonzero(self.keep)[assignment.choice], assignment.starts)

    def lower(self, assignment: Assignment, substitutes: Ints) -> Assignment:
        """Undoes `lift`. An item whose candidate was dropped gets its kind's substitute, not yet placed."""
        kept, problem = self.keep[assignment.choice], self.problem
        choice = np.where(kept, np.cumsum(self.keep)[assignment.choice] - 1, substitutes[problem.item_kind])
        return Assignment(choice, np.where(np.repeat(kept, np.diff(problem.first_slot)), assignment.starts, -1))


def fitting(problem: Problem) -> Flags:
    return shortfall(problem).sum(axis=1) == 0


def candidate_bounds(problem: Problem) -> Floats:
    """For each candidate, a lower bound on any assignment that uses it. It is infinite if the candidate cannot fit."""
    bound = _exposed_bounds(problem)
    return np.maximum(bound, _exposed_bounds(problem.swapped()) - problem.dense_ms) if problem.overlaps else bound


def _exposed_bounds(problem: Problem) -> Floats:
    fits = fitting(problem)
    candidate_bound = np.full(len(fits), np.inf)
    if np.logical_or.reduceat(fits, problem.first_candidate[:-1]).all():
        footprint = Footprint.of(problem.only(fits))
        if not cannot_fit(footprint, prices := price_memory(footprint, footprint.mean_cost)):
            candidate_bound[fits] = np.maximum(footprint.solo_cost, prices.bound + prices.reduced_cost)
    return candidate_bound


def refuse_too_many_shards(problem: Problem) -> None:
    """Raises if the cheapest candidates make more shards than a plan may have, as any good plan then would."""
    if len(problem.item_kind) * (problem.candidates.pieces * problem.candidates.span).max() <= MAX_SHARDS:
        return
    footprint = Footprint.of(problem)
    if (
        count := problem.shards_of(price_memory(footprint, footprint.mean_cost).cheapest[problem.item_kind])
    ) > MAX_SHARDS:
        raise InvalidInput(
            f"a good plan has about {count:,} shards, and the limit is {MAX_SHARDS:,}. Constrain the small tables' "
            "sharding_types, so that they do not have a shard on every rank."
        )


def quick_bound(problem: Problem, candidate_bound: Floats) -> float:
    """Bounds the problem without an engine: every kind must use one of its candidates."""
    return float(np.minimum.reduceat(candidate_bound, problem.first_candidate[:-1]).max())


def promising(candidate_bound: Floats, cutoff: float = np.inf) -> Flags:
    """The candidates that may be part of an assignment that fits and costs no more than `cutoff`."""
    return (candidate_bound < np.inf) & (candidate_bound <= cutoff * (1 + _ROUNDING))


def reduce(problem: Problem, keep: Flags) -> Reduced:
    """Presolves the problem with only these candidates, of which every kind must keep one."""
    flat = _flatten_shared_loads(problem.only(keep))
    flat = _flatten_shared_loads(flat.swapped()).swapped() if flat.overlapped.any() else flat
    return Reduced(merge_setups(merge_phases(_drop_roomy_memories(flat))), keep)


def _flatten_shared_loads(problem: Problem) -> Problem:
    """Time that every rank spends alike raises a phase by just that much, so it is a plain cost."""
    footprint, loads = Footprint.of(problem), problem.loads
    shared = footprint.least * (footprint.weight > 0) * (problem.candidates.span[footprint.candidate] == problem.ranks)
    cost = problem.candidates.cost + footprint.by_candidate(shared * footprint.weight) * problem.candidates.pieces
    pair = np.cumsum(np.diff(loads.candidate * problem.resources + loads.resource, prepend=-1) > 0) - 1
    loads = replace(loads, amount=loads.amount - shared[pair])
    return replace(problem, candidates=replace(problem.candidates, cost=cost), loads=loads.take(loads.most > 0))


def _drop_roomy_memories(problem: Problem) -> Problem:
    """A memory that could hold every item's largest candidate on one rank never binds."""
    footprint = Footprint.of(problem)
    largest = np.zeros((len(problem.kind_count), problem.resources))
    on_one_rank = footprint.piece * problem.candidates.pieces[footprint.candidate]
    np.maximum.at(largest, (problem.candidates.kind[footprint.candidate], footprint.resource), on_one_rank)
    binds = problem.kind_count @ largest[:, problem.phases :] > problem.capacity.min(axis=1)
    kept = np.append(np.ones(problem.phases, bool), binds)
    return _renumbered(replace(problem, capacity=problem.capacity[binds]), np.flatnonzero(kept), problem.resources)


def merge_phases(problem: Problem) -> Problem:
    """Phases whose loads are proportional, as forward and backward compute often are, peak on the same rank."""
    loads = problem.loads
    order = np.argsort(loads.resource, kind="stable")
    edges = np.searchsorted(loads.resource[order], np.arange(problem.phases + 1))
    leaders: dict[bytes, list[tuple[int, np.ndarray]]] = {}
    weight = np.zeros(problem.phases)
    for phase in np.flatnonzero(np.diff(edges)).tolist():
        own = loads.take(order[edges[phase] : edges[phase + 1]])
        alike = leaders.setdefault(
            np.stack([own.candidate, own.start, own.stop]).tobytes() + problem.overlapped[phase].tobytes(), []
        )
        amounts = np.append(own.amount, own.amount + own.extra)
        for leader, others in alike:
            ratio = amounts[others > 0] / others[others > 0]
            if np.ptp(ratio) <= 1e-11 * ratio.min() and not amounts[others <= 0].any():
                weight[leader] += problem.weight[phase] * ratio.min()
                break
        else:
            alike.append((phase, amounts))
            weight[phase] = problem.weight[phase]
    merged = replace(problem, weight=weight[weight > 0], overlapped=problem.overlapped[weight > 0])
    kept = np.append(weight > 0, np.ones(len(problem.capacity), bool))
    return _renumbered(merged, np.flatnonzero(kept), problem.resources)


def merge_setups(problem: Problem) -> Problem:
    """Setups that the same candidates need, such as a collective and its only TBE, are paid together."""
    setups, cost = problem.candidates.setups, problem.setup_cost.copy()
    leaders: dict[object, int] = {}
    candidate, column = np.nonzero(np.append(cost, 0)[setups] > 0)
    order = np.argsort(setups[candidate, column], kind="stable")
    needed, first = np.unique(setups[candidate, column][order], return_index=True)
    number = np.append(np.arange(len(cost)), -1)
    for setup, users in zip(needed.tolist(), np.split(candidate[order], first[1:]), strict=False):
        if (leader := leaders.setdefault((users.tobytes(), problem.overlapped_setups[setup]), setup)) != setup:
            cost[leader], cost[setup], number[setup] = cost[leader] + cost[setup], 0, -1
    return replace(problem, candidates=replace(problem.candidates, setups=number[setups]), setup_cost=cost)


def _renumbered(problem: Problem, kept_resources: Ints, resources: int) -> Problem:
    number = np.full(resources, -1)
    number[kept_resources] = np.arange(len(kept_resources))
    loads = replace(problem.loads, resource=number[problem.loads.resource])
    return replace(problem, loads=tidy_loads(loads.take(loads.resource >= 0)))
