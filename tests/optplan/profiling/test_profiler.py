import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optplan import InvalidInput, Table
from optplan.models.inputs.traffic import miss_rates
from optplan.profiling import Profiler, profiler
from tests.optplan.profiling.streams import STREAMS, even, power_law

ROWS = 20_000
TABLE = Table("t", ROWS, 8)

pytestmark = pytest.mark.filterwarnings("ignore:these tables have under")


def profile_of(ids, table=TABLE, batches=1, **options):
    measured = Profiler([table], **options)
    for batch in np.array_split(ids, batches):
        measured.add({table.name: batch})
    return measured.profile().tables[0]


def lru_miss_rate(ids, size):
    """Of the second half of the ids."""
    cache, missed = OrderedDict(), []
    for row in ids.tolist():
        missed.append(row not in cache)
        cache[row] = None
        cache.move_to_end(row)
        if len(cache) > size:
            cache.popitem(last=False)
    return np.mean(missed[len(ids) // 2 :])


@pytest.mark.parametrize("most_tracked", [2**18, 1000])
@pytest.mark.parametrize("stream", STREAMS)
def test_the_curve_is_that_of_an_lru_cache_even_when_rows_are_sampled(monkeypatch, stream, most_tracked):
    monkeypatch.setattr(profiler, "_TRACKED_ROWS_PER_TABLE", (most_tracked, most_tracked))
    ids, factors = STREAMS[stream](ROWS, 100_000, np.random.default_rng(0)), [0.002, 0.05, 0.3]

    predicted = miss_rates(profile_of(ids, batches=50), factors)

    assert predicted == pytest.approx([lru_miss_rate(ids, factor * ROWS) for factor in factors], abs=0.015)


@pytest.mark.parametrize("stream", ["power_law", "even"])
def test_a_short_sample_is_extended_to_caches_that_it_cannot_fill(stream):
    ids = STREAMS[stream](ROWS, 200_000, np.random.default_rng(0))

    [predicted] = miss_rates(profile_of(ids[:5000]), [0.5])

    assert predicted == pytest.approx(lru_miss_rate(ids, ROWS // 2), abs=0.015)


def test_how_samples_are_cut_into_batches_does_not_matter():
    ids = power_law(ROWS, (5000, 4), np.random.default_rng(0))

    assert profile_of(ids, batches=1) == profile_of(ids, batches=2000)


def test_even_ids_give_one_curve_and_no_skew():
    profile = profile_of(even(ROWS, 100_000, np.random.default_rng(0)))

    assert (len(profile.miss_curves), profile.row_edges) == (1, (0, ROWS))


@pytest.mark.parametrize("stream", ["power_law", "hashed_power_law"])
def test_the_shares_of_row_shards_are_the_counted_ones(stream):
    ids = STREAMS[stream](ROWS, 200_000, np.random.default_rng(0))
    profile, edges = profile_of(ids), np.linspace(0, ROWS, 9)

    shares = np.diff(np.interp(edges, profile.row_edges, profile.id_shares))

    assert shares == pytest.approx(np.histogram(ids, edges)[0] / len(ids), abs=0.01)


def test_features_that_share_a_table_are_mixed_sample_by_sample():
    rng, table = np.random.default_rng(0), Table("t", ROWS, 8, feature_names=["a", "b"])
    first, second = rng.integers(0, 500, (30_000, 1)), rng.integers(500, 1000, (30_000, 1))
    measured = Profiler([table])
    measured.add({"a": first, "b": second})

    assert measured.profile().tables[0].miss_curves == profile_of(np.hstack([first, second])).miss_curves


def test_pooling_factors_count_empty_bags_and_skip_padding():
    measured = Profiler([Table("t", 10, 4, feature_names=["a", "b", "c"]), Table("twin", 20, 4, feature_names="a")])
    measured.add({"a": ([1, 2, 3], [2, 0, 1, 0]), "b": [[1, -1], [2, 3]]})
    measured.add({"a": ([], [0, 0])})

    with pytest.warns(UserWarning, match="features have no samples.*'c'"):
        table, twin = measured.profile().tables

    assert (table.pooling_factors, twin.pooling_factors) == ({"a": 0.5, "b": 1.5}, {"a": 0.5})
    assert table.miss_curves == ()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    rows=st.sampled_from([1, 2, 33, 5000, 2**40]),
    pattern=st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=50),
    is_sorted=st.booleans(),
)
def test_any_stream_gives_a_valid_curve(rows, pattern, is_sorted):
    ids = np.resize((np.array(pattern) * rows).astype(np.int64), 3000)

    rates = miss_rates(profile_of(np.sort(ids) if is_sorted else ids, Table("t", rows, 4)), [0, 0.01, 0.5, 1])

    assert (np.diff([1, *rates]) <= 1e-9).all()
    assert rates[-1] == pytest.approx(0, abs=0.01)


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    monkeypatch.setattr(profiler, "_TRACKED_ROWS_PER_TABLE", (5000, 5000))
    rng, measured = np.random.default_rng(0), Profiler([Table("t", 10**12, 8)])
    tracemalloc.start()
    for _ in range(100):
        measured.add({"t": rng.integers(0, 10**12, 10_000)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 3 * 2**20  # the ids alone take 8 MB


def test_a_batch_may_be_changed_once_it_is_added():
    ids, measured = power_law(ROWS, 2000, np.random.default_rng(0)), Profiler([TABLE])
    expected = profile_of(ids)
    measured.add({"t": (ids, np.ones(2000, int))})

    ids[:] = 0

    assert measured.profile().tables[0] == expected


def test_modulo_wraps_ids_of_any_sign_and_size():
    ids = power_law(ROWS, 2000, np.random.default_rng(0))
    huge = ids.astype(np.uint64) + np.uint64((2**64 // ROWS - 1) * ROWS)

    assert profile_of(huge, modulo=True) == profile_of(ids - 5 * ROWS, modulo=True) == profile_of(ids)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"t": [ROWS]}, "id 20000, but table 't' has 20,000 rows.*--modulo"),
        ({"t": [-2]}, "id -2"),
        ({"t": [1.5]}, "exact whole numbers"),
        ({"t": np.array([2**25], np.float32)}, "exact whole numbers"),
        ({"t": ["1"]}, "must be whole numbers"),
        ({"t": [[1], [1, 2]]}, "rectangular"),
        ({"t": np.zeros((2, 2, 2), int)}, "one or two dimensions"),
        ({"t": ([1, 2], [1])}, "adds up to its 2 ids"),
        ({"t": ([1, 2], [3, -1])}, "adds up"),
        ({"tt": [1]}, "did you mean 't'"),
        ([1, 2], "must map"),
    ],
)
def test_a_bad_batch_is_refused_and_not_counted(batch, message):
    measured = Profiler([TABLE])

    with pytest.raises(InvalidInput, match=message):
        measured.add(batch)
    with pytest.raises(InvalidInput, match="no samples"):
        measured.profile()
