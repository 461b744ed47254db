import numpy as np
import pytest

from optplan import InvalidInput, Profile, Table
from optplan.profiling import MissCurve, Profiler, TableProfile
from optplan.runtime.synthetic import random_batch
from tests.optplan.profiling.streams import STREAMS

ROWS, IDS = 30_000, 300_000


def drawn(table, count, seed=0):
    batch = random_batch([Table(table.name, table.rows, 4)], count, seed=seed, profile=Profile([table]))
    return batch.ids.numpy()


def distinct(ids, window):
    return np.mean([len(np.unique(part)) for part in ids[: len(ids) // window * window].reshape(-1, window)])


@pytest.mark.parametrize("stream", STREAMS)
def test_ids_drawn_from_a_profile_fall_and_repeat_as_the_real_ones(stream):
    real = STREAMS[stream](ROWS, IDS, np.random.default_rng(0))
    profiler = Profiler([Table("t", ROWS, 4)])
    profiler.add({"t": real[:, None]})
    [table] = profiler.profile().tables
    ids = np.concatenate([drawn(table, IDS // 10, seed) for seed in range(10)])  # as from ten ranks

    for window in (300, 10_000, 150_000):
        assert distinct(ids, window) == pytest.approx(distinct(real, window), rel=0.03)
    shares = [np.bincount(each * 8 // ROWS, minlength=8) / IDS for each in (ids, real)]
    # Popular rows stay put here, so where the real ones drift, the most popular one's share is in one place.
    assert shares[0] == pytest.approx(shares[1], abs=0.1 if stream == "drifting" else 0.02)


def test_shares_alone_place_the_ids_and_pooling_factors_set_the_bags():
    table = TableProfile("t", 100, pooling_factors={"t": 4}, row_edges=[0, 10, 90, 100], id_shares=[0, 0.75, 0.75, 1])
    ids = drawn(table, 5000)
    assert len(ids) == 20_000
    assert set(ids) == {*range(10), *range(90, 100)}
    assert (ids < 10).mean() == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    ("rows", "curves", "expected"),
    [
        (1, [MissCurve([0], [1])], 1),
        (2**40, [MissCurve([0], [1])], 5000),
        (2**40, [MissCurve([0, 50], [1, 0])], 50),
        (1000, [MissCurve([0], [0]), MissCurve([0], [1], first_row=990)], 10),
    ],
)
def test_curves_at_the_limits_give_ids_within_the_table(rows, curves, expected):
    ids = drawn(TableProfile("t", rows, miss_curves=curves), 5000)
    assert curves[-1].first_row <= ids.min() <= ids.max() < rows
    assert len(set(ids)) == pytest.approx(expected, rel=0.05)


def test_the_profile_of_another_table_is_refused():
    with pytest.raises(InvalidInput, match="its profile is of 20"):
        random_batch([Table("t", 10, 4)], 8, profile=Profile([TableProfile("t", 20)]))
