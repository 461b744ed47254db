"""Random batches with the traffic that tables declare, or that a profile measured."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.limits import MAX_TABLES
from optplan.models.inputs.profile import MissCurve, Profile, TableProfile
from optplan.models.inputs.table import Table
from optplan.models.inputs.traffic import footprint
from optplan.runtime.inputs.batch import Batch

_GOLDEN_SECTION = 0.618034
_TINY = 1e-100
_COLDEST = 2**-8  # of the chance of an average row
_STEP = 1 / 3  # of a doubling, between the chances of two tiers
_SLACK = 0.02  # of a footprint; the fit need not follow growth below this


def random_batch(tables: Iterable[Table], batch_size: int, *, seed: int = 0, profile: Profile | None = None) -> Batch:
    """Random ids, in bags whose lengths are the pooling factor rounded up or down at random.

    A feature has one bag for each pooling of each sample. Ids are uniform, unless a `profile` has their table. They
    then fall on its rows and repeat as measured, and the same rows are popular for every seed.
    """
    measured, random = {} if profile is None else profile.by_name, np.random.default_rng(seed)
    tables = [measured[table.name].applied_to(table) if table.name in measured else table for table in tables]
    features: dict[str, tuple[int, float, Table]] = {}
    for table in tables:
        traffic = table.feature_batch_sizes(batch_size), table.num_poolings, table.pooling_factors
        for name, samples, poolings, factor in zip(table.feature_names, *traffic, strict=True):
            if name not in features or table.rows < features[name][2].rows:  # a shared one must fit its smallest table
                features[name] = round(samples * poolings), factor, table

    def draw(table: Table, count: int) -> Ints:
        if table.name in measured:
            return _Popularity.of(measured[table.name]).draw(count, random)
        return random.integers(table.rows, size=count)

    lengths = [np.floor(factor + random.random(bags)).astype(np.int64) for bags, factor, _ in features.values()]
    ids = [draw(table, bags.sum()) for bags, (_, _, table) in zip(lengths, features.values(), strict=True)]
    weights = random.random(sum(map(len, ids)), np.float32) if any(table.weighted for table in tables) else None
    return Batch(
        features=tuple(features),
        ids=torch.from_numpy(np.concatenate(ids)),
        lengths=torch.from_numpy(np.concatenate(lengths)),
        weights=None if weights is None else torch.from_numpy(weights),
        batch_sizes=[len(bags) for bags in lengths],
    )


class _Popularity(NamedTuple):
    """Each row's chance of being an id. Ids are drawn independently, with chances that give a profile's miss curves.

    The rows are cut into ranges at all of the profile's edges. A tier is some equally popular rows of one range, and
    each field has an element for each tier. A range's rows are dealt out to its tiers in steps of `stride`, which
    spreads the popular ones over it.
    """

    chance: Floats
    rows: Ints
    rows_dealt_before: Ints
    range_start: Ints
    range_rows: Ints
    stride: Ints

    @staticmethod
    @lru_cache(MAX_TABLES)
    def of(table: TableProfile) -> "_Popularity":
        edges = np.unique([0, *table.row_edges, *table.curve_edges])
        sizes = np.diff(edges)
        shares = np.diff(np.interp(edges, table.row_edges or (0, table.rows), table.id_shares or (0, 1)))
        strides = np.array([_stride(size) for size in sizes.tolist()])
        if not table.miss_curves:
            return _Popularity(shares, sizes, np.zeros_like(sizes), edges[:-1], sizes, strides)
        parts = []
        for curve, (first, last) in zip(
            table.miss_curves, pairwise(edges.searchsorted(table.curve_edges)), strict=True
        ):
            if curve.miss_rates[0]:
                rows, chances = _tiers(curve, int(edges[last] - edges[first]))
                dealt = _dealt(rows, chances, sizes[first:last], shares[first:last])
                place, tier = dealt.nonzero()
                before = (dealt.cumsum(axis=1) - dealt)[place, tier]
                own = (each[first + place] for each in (edges, sizes, strides))
                parts.append(((dealt * chances / rows)[place, tier], dealt[place, tier], before, *own))
        return _Popularity(*map(np.concatenate, zip(*parts, strict=True)))

    def draw(self, count: int, random: np.random.Generator) -> Ints:
        tier = random.choice(len(self.chance), count, p=self.chance / self.chance.sum())
        place = self.rows_dealt_before[tier] + random.integers(self.rows[tier])
        return np.add(self.range_start[tier], place * self.stride[tier] % self.range_rows[tier])


def _tiers(curve: MissCurve, rows: int) -> tuple[Ints, Floats]:
    """Returns the rows and the total chance of each tier of a curve, from the most popular to the least.

    Among w ids, n rows that each have a chance of p show n (1 - exp(-p w)) distinct ones. That is linear in n, so the
    sizes of the tiers are a least-squares fit to the growth of the curve's footprint.
    """
    from scipy.optimize import nnls  # slow to import, and every rank imports this file

    share = curve.miss_rates[0]
    each = share / rows * 2 ** np.arange(math.log2(_COLDEST), math.log2(rows) + _STEP, _STEP)[::-1]
    windows = np.append(0, 1 / each)
    wanted = footprint(curve, rows, windows)
    growth, scale = np.diff(-np.expm1(-np.outer(windows, each)), axis=0), np.diff(wanted) + _SLACK * wanted[1:]
    sizes = nnls(growth / scale[:, None] / each, np.diff(wanted) / scale, maxiter=100 * len(each))[0] / each
    # A tier needs whole rows, so each edge between two moves to the nearest.
    rows_before, chance_before = np.append(0, sizes.cumsum()), np.append(0, (sizes * each).cumsum())
    edges = np.unique(np.append(1, rows_before.round().clip(max=rows)))
    chances = np.diff(np.interp(edges, rows_before, chance_before))
    return np.diff(edges).astype(np.int64), chances * share / chances.sum()


def _dealt(rows: Ints, chances: Floats, sizes: Ints, shares: Floats) -> Ints:
    """Returns how many of each tier's rows each range gets, so that the ranges have these shares of the ids.

    A range asks for so many of a tier that, with average rows of the later tiers in its other places, it has its share.
    Of those that ask for a whole row, the one that needs the most popular rows is served first.
    """
    lacking = chances.sum() * (shares / shares.sum() if shares.any() else sizes / sizes.sum())
    dealt = np.zeros((len(sizes), len(rows)), np.int64)
    for tier, (count, each) in enumerate(zip(rows, chances / rows, strict=True)):
        free = (sizes - dealt.sum(axis=1)).clip(0)
        later = chances[tier + 1 :].sum() / max(free.sum() - count, 1)
        asked = np.clip((lacking - free * later) / max(each - later, _TINY), 0, free)
        asked += (free - asked) * max(count - asked.sum(), 0) / max((free - asked).sum(), _TINY)
        order = np.lexsort((-lacking / free.clip(1), -asked.clip(max=1)))
        dealt[order, tier] = np.diff(asked[order].cumsum().round().clip(max=count), prepend=0)
        lacking -= dealt[:, tier] * each
    return dealt


def _stride(rows: int) -> int:
    """Returns a step that reaches every row of a range once, and spreads any run of them evenly."""
    return next(step for step in range(round(rows * _GOLDEN_SECTION), 2 * rows) if math.gcd(step, rows) == 1)
