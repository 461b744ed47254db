"""Streams of ids of several kinds."""

import numpy as np


def power_law(rows, shape, rng, exponent=1.05):
    below = np.cumsum(np.arange(1, rows + 1) ** -exponent)
    return np.searchsorted(below, rng.random(shape) * below[-1])


def hashed_power_law(rows, count, rng):
    return rng.permutation(rows)[power_law(rows, count, rng)]


def even(rows, count, rng):
    return rng.integers(0, rows, count)


def hot_set(rows, count, rng):
    return rng.permutation(rows)[np.where(rng.random(count) < 0.9, even(rows // 8, count, rng), even(rows, count, rng))]


def drifting(rows, count, rng):
    """Which rows are popular changes over time."""
    return rng.permutation(rows)[(power_law(rows, count, rng) + np.arange(count) // 50) % rows]


STREAMS = {draw.__name__: draw for draw in (power_law, hashed_power_law, even, hot_set, drifting)}
