"""Counts where one table's ids fall, and how long it takes until each is used again."""

import numpy as np

from optplan.models.common.arrays import Floats, Ints

WINDOWS = np.unique(np.append(0, np.round(2 ** np.arange(0, 46, 1 / 4)))).astype(np.int64)

_SHARE_BINS = 4096
_BLOCKS = 32
_PLACE_BITS = 22  # an id and its place in a slice share one 64-bit sort key
_LONGEST_SLICE = 2**20


class ReuseCounter:
    """A gap is the number of ids from one use of a row to the next.

    The last use of every row is watched until there are `most_watched` of them. From then on a random part is, and
    each stands for those that were dropped (priority sampling), so memory is bounded and the counts stay unbiased.
    """

    def __init__(self, rows: int, most_watched: int) -> None:
        self.rows = rows
        self.ids = 0
        self.share_edges = _edges(rows, _SHARE_BINS, finest=rows)
        self.block_edges = _edges(rows, _BLOCKS, finest=1024)
        self.ids_below = np.zeros(len(self.share_edges), np.int64)
        self._gaps = np.zeros((len(self.block_edges) - 1, len(WINDOWS) + 1))
        self._most_watched = most_watched
        self._pending: list[Ints] = []
        self._pending_ids = 0
        self._watched_rows = self._watched_times = np.zeros(0, np.int64)
        self._watched_draws = np.zeros(0)
        self._watch_rate = 1.0
        self._random = np.random.default_rng(0)

    def add(self, ids: Ints) -> None:
        """Small batches wait for more, because every count passes over all the watched rows."""
        self._pending.append(ids)
        self._pending_ids += len(ids)
        if self._pending_ids >= self._most_watched or len(self._pending) >= 1024:
            self.count_pending()

    def count_pending(self) -> None:
        ids = np.concatenate([np.zeros(0, np.int64), *self._pending])
        self._pending, self._pending_ids = [], 0
        for start in range(0, len(ids), _LONGEST_SLICE):
            self._count(ids[start : start + _LONGEST_SLICE])

    def longer_gaps(self) -> Floats:
        """Blocks x `WINDOWS`: the ids whose row went unused for the whole of the window that followed."""
        still_open = self._histogram(self._watched_rows, self.ids - self._watched_times) / self._watch_rate
        return np.cumsum((self._gaps + still_open)[:, :0:-1], axis=1)[:, ::-1]

    def _count(self, ids: Ints) -> None:
        watched = len(self._watched_rows)
        keys = np.concatenate([self._watched_rows, ids]) << _PLACE_BITS | np.arange(watched + len(ids))
        keys.sort()
        rows, places = keys >> _PLACE_BITS, keys & (2**_PLACE_BITS - 1)
        times = np.concatenate([self._watched_times, self.ids + np.arange(len(ids))])[places]
        self.ids += len(ids)
        self.ids_below += np.searchsorted(rows, self.share_edges) - np.searchsorted(
            self._watched_rows, self.share_edges
        )

        is_reused = np.append(rows[1:] == rows[:-1], False)
        reused = np.flatnonzero(is_reused)
        weights = np.where(places[reused] < watched, 1 / self._watch_rate, 1.0)
        self._gaps += self._histogram(rows[reused], times[reused + 1] - times[reused], weights)

        last = np.flatnonzero(~is_reused)
        draws = self._random.random(len(last))
        is_old = places[last] < watched
        draws[is_old] = self._watched_draws[places[last[is_old]]]
        if len(last) > self._most_watched:
            self._watch_rate = min(self._watch_rate, np.partition(draws, self._most_watched)[self._most_watched])
        kept = draws < self._watch_rate
        self._watched_rows, self._watched_times, self._watched_draws = rows[last[kept]], times[last[kept]], draws[kept]

    def _histogram(self, sorted_rows: Ints, gaps: Ints, weights: Floats | None = None) -> Floats:
        blocks, bins = self._gaps.shape
        first_cell = np.repeat(np.arange(blocks) * bins, np.diff(np.searchsorted(sorted_rows, self.block_edges)))
        counts = np.bincount(first_cell + np.searchsorted(WINDOWS, gaps), weights, blocks * bins)
        return counts.astype(np.float64).reshape(blocks, bins)


def _edges(rows: int, parts: int, finest: int) -> Ints:
    """Equal parts, the first of them halved down to `1 / finest` of the rows: ids are often sorted by popularity."""
    halvings = 0.5 ** np.arange(np.log2(parts), np.log2(max(finest, parts)) + 1)
    return np.unique(np.ceil(rows * np.concatenate([np.arange(parts + 1) / parts, halvings]))).astype(np.int64)
