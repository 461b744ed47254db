"""Turns the counts of one table into the few points of its profile."""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from optplan.models.common.arrays import Floats, Ints
from optplan.models.inputs.profile import MissCurve
from optplan.profiling.reuse import WINDOWS, ReuseCounter

_LONGEST_WINDOW = 0.8  # of the sample; longer ones have too few ids after them to count
_MOST_SHARE_POINTS = 256
_MOST_CURVES = 16
_MOST_CURVE_POINTS = 48
_WINDOWS_PER_DOUBLING = 4


def id_shares(counter: ReuseCounter) -> tuple[list[int], list[float]]:
    """Returns row edges and the share of ids below each. Noise is smoothed away, so uniform ids give equal shards."""
    shares = counter.ids_below / counter.ids
    kept = _simplified(counter.share_edges, shares, max(2e-4, 2 / counter.ids**0.5), _MOST_SHARE_POINTS)
    return counter.share_edges[kept].tolist(), shares[kept].round(6).tolist()


def miss_curves(counter: ReuseCounter, most: int = _MOST_CURVES) -> list[MissCurve]:
    """Returns a miss-rate curve for each range of rows whose ids are reused differently from its neighbours'."""
    windows = WINDOWS[np.less_equal(WINDOWS, counter.ids * _LONGEST_WINDOW)]
    rates = counter.longer_reuse_times()[:, : len(windows)] / (counter.ids - windows)
    rates[:, 0] = np.diff(counter.ids_below[np.searchsorted(counter.share_edges, counter.block_edges)]) / counter.ids
    rates_below = np.cumsum(np.insert(rates, 0, 0, axis=0), axis=0)
    held_below = _footprint(windows, rates_below)
    tolerance = 0.01 * held_below[-1] + 3 * np.sqrt(held_below[-1] + 1)
    edges = _simplified(counter.block_edges, held_below, tolerance, most + 1)
    return [
        _curve(windows, rates_below[stop] - rates_below[start], *counter.block_edges[[start, stop]].tolist())
        for start, stop in pairwise(edges)
    ]


def _footprint(windows: Ints, rates: Floats) -> Floats:
    """Returns the distinct rows in a window of each length, which is the sum of the miss rates of all shorter ones."""
    added = rates[..., :-1] + (rates[..., :-1] + rates[..., 1:]) / 2 * (np.diff(windows) - 1)
    return np.cumsum(np.insert(added, 0, 0, axis=-1), axis=-1)


def _curve(windows: Ints, rates: Floats, start: int, stop: int) -> MissCurve:
    rows = stop - start
    sizes = _footprint(windows, rates)
    sizes, rates = sizes[sizes < rows], np.minimum.accumulate(rates[sizes < rows].clip(0, 1))
    more_sizes, more_rates = _beyond_sample(sizes, rates, rows)
    # Where a larger window holds no more rows, the cache has reached a cliff: keep its foot.
    points = dict(zip(np.ceil(np.append(sizes, more_sizes)), np.append(rates, more_rates), strict=True))
    sizes, rates = np.array(list(points)), np.array(list(points.values()))
    kept = _simplified(sizes, rates, 0.005 * rates + 1e-5 * rates[0] + 1e-12, _MOST_CURVE_POINTS)
    return MissCurve(sizes[kept], [float(f"{rate:.5g}") for rate in rates[kept]], start)


def _beyond_sample(sizes: Floats, rates: Floats, rows: int) -> tuple[Floats, Floats]:
    """Extends a curve to caches that the sample could not fill, as `(1 - size / rows) * size ** -exponent`.

    That is exact for uniform ids, with an exponent of zero, and close for a power law. The last doubling sets it.
    """
    earlier = max(len(sizes) - 1 - _WINDOWS_PER_DOUBLING, 0)
    (size_before, size), (rate_before, rate) = sizes[[earlier, -1]], rates[[earlier, -1]]
    if not (0 < size_before < size and rate > 0):
        return np.array([rows]), np.zeros(1)
    fall = rate_before / (rows - size_before) * (rows - size) / rate
    exponent = np.clip(np.log(fall) / np.log(size / size_before), 0, 1)
    larger = np.geomspace(size, rows, 64)[1:].clip(max=rows)
    return larger, rate * (rows - larger) / (rows - size) * (larger / size) ** -exponent


def _simplified(x: Ints | Floats, y: Floats, tolerance: ArrayLike, most: int) -> Ints:
    """Picks points so that straight lines between them stay within tolerance (Douglas and Peucker, 1973)."""
    y = y.reshape(len(x), -1)
    allowed = np.asarray(tolerance).reshape(-1, y.shape[1])
    kept = np.array([0, len(x) - 1])
    while len(kept) < most:
        lines = np.column_stack([np.interp(x, x[kept], column[kept]) for column in y.T])
        errors = (np.abs(y - lines) / allowed).max(axis=1)
        if errors.max() <= 1:
            break
        kept = np.union1d(kept, [errors.argmax()])
    return kept
