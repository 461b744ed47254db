"""Counts where one table's ids fall, and how long it takes until each is used again."""

import numpy as np

from optplan.models.common.arrays import Floats, Ints

WINDOWS = np.unique(np.append(0, np.round(2 ** np.arange(0, 46, 1 / 4)))).astype(np.int64)

_SHARE_BINS = 4096
_BLOCKS = 32
_PLACE_BITS = 22  # an id and its place in a slice share one 64-bit sort key
_LONGEST_SLICE = 2**20


class ReuseCounter:
    """Keeps a histogram of reuse times. A reuse time is the number of ids from one use of a row to the next.

    The last use of every row is tracked until there are `most_tracked` of them. From then on a random part is, and
    each stands for those that were dropped (priority sampling), so memory is bounded and the counts stay unbiased.
    """

    def __init__(self, rows: int, most_tracked: int) -> None:
        self.rows = rows
        self.ids = 0
        self.share_edges = _edges(rows, _SHARE_BINS, finest=rows)
        self.block_edges = _edges(rows, _BLOCKS, finest=1024)
        self.ids_below = np.zeros(len(self.share_edges), np.int64)
        self._reuse_times = np.zeros((len(self.block_edges) - 1, len(WINDOWS) + 1))
        self._most_tracked = most_tracked
        self._pending: list[Ints] = []
        self._pending_ids = 0
        self._tracked_rows = self._tracked_times = np.zeros(0, np.int64)
        self._tracked_draws = np.zeros(0)
        self._sample_rate = 1.0
        self._random = np.random.default_rng(0)

    def add(self, ids: Ints) -> None:
        """Takes the next ids. Small batches are buffered, because every count passes over all the tracked rows."""
        self._pending.append(ids)
        self._pending_ids += len(ids)
        if self._pending_ids >= self._most_tracked or len(self._pending) >= 1024:
            self.count_pending()

    def count_pending(self) -> None:
        ids = np.concatenate([np.zeros(0, np.int64), *self._pending])
        self._pending, self._pending_ids = [], 0
        for start in range(0, len(ids), _LONGEST_SLICE):
            self._count(ids[start : start + _LONGEST_SLICE])

    def longer_reuse_times(self) -> Floats:
        """Counts, for each block of rows and each of `WINDOWS`, the ids whose row was not reused within that window."""
        still_open = self._histogram(self._tracked_rows, self.ids - self._tracked_times) / self._sample_rate
        return np.cumsum((self._reuse_times + still_open)[:, :0:-1], axis=1)[:, ::-1]

    def _count(self, ids: Ints) -> None:
        tracked = len(self._tracked_rows)
        keys = np.concatenate([self._tracked_rows, ids]) << _PLACE_BITS | np.arange(tracked + len(ids))
        keys.sort()
        rows, places = keys >> _PLACE_BITS, keys & (2**_PLACE_BITS - 1)
        times = np.concatenate([self._tracked_times, self.ids + np.arange(len(ids))])[places]
        self.ids += len(ids)
        self.ids_below += np.searchsorted(rows, self.share_edges) - np.searchsorted(
            self._tracked_rows, self.share_edges
        )

        is_reused = np.append(rows[1:] == rows[:-1], False)
        reused = np.flatnonzero(is_reused)
        weights = np.where(places[reused] < tracked, 1 / self._sample_rate, 1.0)
        self._reuse_times += self._histogram(rows[reused], times[reused + 1] - times[reused], weights)

        last = np.flatnonzero(~is_reused)
        draws = self._random.random(len(last))
        is_old = places[last] < tracked
        draws[is_old] = self._tracked_draws[places[last[is_old]]]
        if len(last) > self._most_tracked:
            self._sample_rate = min(self._sample_rate, np.partition(draws, self._most_tracked)[self._most_tracked])
        kept = draws < self._sample_rate
        self._tracked_rows, self._tracked_times, self._tracked_draws = rows[last[kept]], times[last[kept]], draws[kept]

    def _histogram(self, sorted_rows: Ints, reuse_times: Ints, weights: Floats | None = None) -> Floats:
        blocks, bins = self._reuse_times.shape
        first_cell = np.repeat(np.arange(blocks) * bins, np.diff(np.searchsorted(sorted_rows, self.block_edges)))
        counts = np.bincount(first_cell + np.searchsorted(WINDOWS, reuse_times), weights, blocks * bins)
        return counts.astype(np.float64).reshape(blocks, bins)


def _edges(rows: int, parts: int, finest: int) -> Ints:
    """Cuts the rows into equal parts, and halves the first down to `1 / finest` of them, as low ids are often hot."""
    halvings = 0.5 ** np.arange(np.log2(parts), np.log2(max(finest, parts)) + 1)
    return np.unique(np.ceil(rows * np.concatenate([np.arange(parts + 1) / parts, halvings]))).astype(np.int64)
