import pytest

from optplan import InvalidInput, examples


def test_the_examples_have_their_published_sizes():
    jobs = {name: examples.load(name) for name in examples.NAMES}
    assert [len(job.tables) for job in jobs.values()] == [26, 26, 7, 177, 55, 107, 311, 11]
    gib = {name: sum(4 * table.rows * table.dim for table in job.tables) / 2**30 for name, job in jobs.items()}
    assert gib["criteo-1tb"] == pytest.approx(420.94, abs=0.01)
    assert sum(table.pooling_factors[0] for table in jobs["mlperf-dlrm"].tables) == 214


def test_dlrmv4_has_the_published_shares_of_distinct_ids():
    job = examples.load("mlperf-dlrmv4")
    distinct = [job.distinct_ids[job.table_index[name]] for name in ("item_id", "album_id", "artist_id")]
    assert [count / 2.69e6 for count in distinct] == pytest.approx([0.024, 0.015, 0.006], rel=0.01)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InvalidInput, match="did you mean 'mlperf-dlrm'"):
        examples.load("mlperf-dlmr")
