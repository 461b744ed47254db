"""What each candidate costs before any rank is chosen, and the quick bound that follows from that."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.problem.problem import Problem
from optplan.models.problem.shortfall import stacking

_BISECTIONS = 18


@dataclass(frozen=True)
class Footprint:
    """A candidate's load on each resource that it touches: one element for each such pair, sorted by candidate."""

    problem: Problem
    candidate: Ints
    resource: Ints
    total: Floats  # over all its pieces and ranks
    piece: Floats  # the most that one piece adds to one rank
    least: Floats  # the least that one piece adds to a rank of its span
    peak: Floats  # the load that the fullest rank is sure to get, where pieces must share ranks

    @classmethod
    def of(cls, problem: Problem) -> "Footprint":
        loads, candidates = problem.loads, problem.candidates
        first = np.flatnonzero(np.diff(loads.candidate * problem.resources + loads.resource, prepend=-1))
        candidate, ranks = loads.candidate[first], loads.stop - loads.start
        total = np.add.reduceat(problem.load_totals, first).astype(np.float64)
        covers_span = np.add.reduceat(ranks, first) == candidates.span[candidate]
        least = np.minimum.reduceat(loads.least, first) * covers_span
        stacked = np.maximum(loads.least * stacking(problem)[loads.candidate], loads.most)
        piece, peak = (np.maximum.reduceat(amounts, first) for amounts in (loads.most, stacked))
        return cls(problem, candidate, loads.resource[first], total, piece, least, peak)

    @cached_property
    def weight(self) -> Floats:
        """The weight of each entry's phase. It is zero for a memory and for an overlapped phase."""
        return np.append(self.problem.weight * ~self.problem.overlapped, np.zeros(len(self.problem.capacity)))[
            self.resource
        ]

    @cached_property
    def everywhere(self) -> Floats:
        """What every rank gets of each entry, wherever the other pieces go."""
        candidates = self.problem.candidates
        return self.least * (candidates.pieces * (candidates.span == self.problem.ranks))[self.candidate]

    @cached_property
    def common_unit(self) -> Floats:
        """Each resource's least load if all others are multiples of that, as a collective's often are, or zero."""
        loads, least = self.problem.loads, np.full(self.problem.resources, np.inf)
        has_extra = loads.extra != 0
        resource = np.append(loads.resource, loads.resource[has_extra])
        amount = np.append(loads.amount, abs(loads.extra[has_extra]))
        np.minimum.at(least, resource, np.where(amount > 0, amount, np.inf))
        multiple = amount / least[resource]
        is_odd = np.bincount(resource, abs(multiple - multiple.round()) > 1e-9 * multiple, len(least)) > 0
        return np.where(is_odd | (least == np.inf), 0.0, least)

    def by_candidate(self, values: Floats | Flags) -> Floats:
        return np.bincount(self.candidate, values, len(self.problem.candidates.kind)).astype(np.float64)

    @cached_property
    def mean_cost(self) -> Floats:
        """What each candidate adds to the objective if all loads balance perfectly."""
        return self.by_candidate(self.weight * self.total) / self.problem.ranks + self.problem.candidates.cost

    @cached_property
    def solo_cost(self) -> Floats:
        """What each candidate would cost on an empty cluster. No assignment that uses it costs less."""
        setups = np.append(self.problem.setup_cost * ~self.problem.overlapped_setups, 0)[self.problem.candidates.setups]
        return self.by_candidate(self.weight * self.peak) + self.problem.candidates.cost + setups.sum(axis=1)

    @cached_property
    def memory_share(self) -> Floats:
        """The part of the whole cluster's memory that a candidate takes, as memories x candidates."""
        pooled = np.maximum(self.problem.capacity.sum(axis=1), 1)
        shares = np.zeros((len(pooled), len(self.problem.candidates.kind)))
        stored = self.resource >= self.problem.phases
        shares[self.resource[stored] - self.problem.phases, self.candidate[stored]] = self.total[stored]
        return shares / pooled[:, None]


@dataclass(frozen=True)
class Prices:
    """A Lagrangian relaxation in which loads balance perfectly, and memory is pooled and paid for."""

    priced_cost: Floats  # of each candidate
    cheapest: Ints  # for each kind
    reduced_cost: Floats  # what using a candidate once adds to `bound`
    bound: float
    memory: Floats  # the price of the whole of each


def cheapest_of_kinds(problem: Problem, cost: Floats) -> Ints:
    first = problem.first_candidate[:-1]
    lowest = np.flatnonzero(cost <= np.minimum.reduceat(cost, first)[problem.candidates.kind])
    return lowest[np.searchsorted(lowest, first)]


def price_memory(footprint: Footprint, cost: Floats, fill: float = 1.0) -> Prices:
    """Raises the price of each memory until the cheapest candidates take at most `fill` of it.

    Any prices give a true bound, provided that `cost` is the mean cost and `fill` is one.
    """
    problem, shares = footprint.problem, footprint.memory_share
    price = np.zeros(len(shares))

    def overfills(memory: int, others: Floats) -> bool:
        cheapest = cheapest_of_kinds(problem, others + price[memory] * shares[memory])
        return bool(shares[memory, cheapest] @ problem.kind_count > fill)

    scale = cost[cheapest_of_kinds(problem, cost)] @ problem.kind_count or 1.0
    for _ in range(2):  # again, as one price pushes tables into another memory
        for memory in range(len(shares)):
            others = cost + price @ shares - price[memory] * shares[memory] if price.any() else cost
            if overfills(memory, others):
                low, high = max(price[memory], 1e-9 * scale), 1e6 * scale
                for _ in range(_BISECTIONS):
                    price[memory] = np.sqrt(low * high)
                    low, high = (price[memory], high) if overfills(memory, others) else (low, price[memory])
                price[memory] = high
        if not price.any():
            break
    priced = cost + price @ shares
    cheapest = cheapest_of_kinds(problem, priced)
    bound = priced[cheapest] @ problem.kind_count - price.sum() * (1 + 1e-12)
    return Prices(priced, cheapest, priced - priced[cheapest][problem.candidates.kind], float(bound), price)


def cannot_fit(footprint: Footprint, prices: Prices) -> bool:
    """Whether one memory is too small in total, or the prices prove a bound that no assignment could reach."""
    problem = footprint.problem
    first = problem.first_candidate[:-1]
    least_fill = np.minimum.reduceat(footprint.memory_share, first, axis=1) @ problem.kind_count
    all_on_one_rank = np.maximum.reduceat(footprint.solo_cost * problem.candidates.pieces, first) @ problem.kind_count
    return bool((least_fill > 1 + 1e-12).any() or prices.bound > 2 * all_on_one_rank + 1)
