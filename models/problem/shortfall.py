"""Whether a candidate could fit if it and its group had the cluster to itself."""

from functools import cache

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.problem.problem import Loads, Problem


def stacking(problem: Problem) -> Ints:
    """For each candidate, the fewest of its pieces that the fullest rank must take."""
    candidates = problem.candidates
    places = np.maximum(problem.masks.sum(axis=1)[candidates.mask] // candidates.span, 1)
    places = np.where(candidates.one_host, np.minimum(places, problem.ranks_per_host), places)
    return -(-candidates.pieces // places)


def shortfall(problem: Problem) -> Floats:
    """The bytes by which some rank is sure to overflow, or zero, as candidates x memories."""
    loads = problem.loads.take(problem.loads.resource >= problem.phases)
    memory = loads.resource - problem.phases
    roomiest = np.array([problem.capacity[:, allowed].max(axis=1, initial=0) for allowed in problem.masks])
    room = roomiest[problem.candidates.mask[loads.candidate], memory]
    fixed_ranks = problem.candidates.span[loads.candidate] == problem.ranks
    least = cache(lambda memory, start, stop: problem.capacity[memory, start:stop].min())
    own = np.flatnonzero(fixed_ranks & (np.ptp(problem.capacity, axis=1) > 0)[memory])
    room[own] = list(map(least, *(column[own].tolist() for column in (memory, loads.start, loads.stop))))
    short = np.zeros((len(problem.candidates.kind), len(problem.capacity)))
    needed = np.maximum(loads.least * stacking(problem)[loads.candidate], loads.most)
    needed += _beside_it(problem, loads)[loads.candidate, memory]
    np.maximum.at(short, (loads.candidate, memory), needed - room)
    return short


def _beside_it(problem: Problem, loads: Loads) -> Floats:
    """The least that the other items of a candidate's group put on its rank, as candidates x memories."""
    own = np.zeros((len(problem.candidates.kind), len(problem.capacity)))
    own[loads.candidate, loads.resource - problem.phases] = loads.amount
    least = np.minimum.reduceat(own, problem.first_candidate[:-1])[problem.item_kind]
    of_group, of_kind = np.zeros_like(least), np.zeros((len(problem.kind_count), len(problem.capacity)))
    np.add.at(of_group, problem.leader, least)
    of_kind[problem.item_kind] = of_group[problem.leader] - least
    return of_kind[problem.candidates.kind]
