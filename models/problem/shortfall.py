"""Whether a candidate could fit if it had the cluster to itself."""

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.models.problem.problem import Problem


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
    for index in np.flatnonzero(fixed_ranks & (np.ptp(problem.capacity, axis=1) > 0)[memory]):
        room[index] = problem.capacity[memory[index], loads.start[index] : loads.stop[index]].min()
    short = np.zeros((len(problem.candidates.kind), len(problem.capacity)))
    np.maximum.at(short, (loads.candidate, memory), loads.amount * stacking(problem)[loads.candidate] - room)
    return short
