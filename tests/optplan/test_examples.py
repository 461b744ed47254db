import pytest

from optplan import InvalidInput, examples


def test_the_examples_have_their_published_sizes():
    jobs = {name: examples.load(name) for name in examples.NAMES}
    assert [len(job.tables) for job in jobs.values()] == [26, 26, 7, 177, 55, 107, 311]
    gib = {name: sum(4 * table.rows * table.dim for table in job.tables) / 2**30 for name, job in jobs.items()}
    assert gib["criteo-1tb"] == pytest.approx(420.94, abs=0.01)
    assert sum(table.pooling_factors[0] for table in jobs["mlperf-dlrm"].tables) == 214


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InvalidInput, match="did you mean 'mlperf-dlrm'"):
        examples.load("mlperf-dlmr")
