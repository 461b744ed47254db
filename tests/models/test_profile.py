import json
from pathlib import Path

import pytest

from optplan import InvalidInput, Profile, Table, Topology
from optplan.models.inputs.job import Job
from optplan.profiling import MissCurve, TableProfile, save_profile

FIXTURE = Path(__file__).parent / "fixtures" / "profile_v1.json"


def test_format_1_is_read_and_written_unchanged(tmp_path):
    profile = Profile.load(FIXTURE)
    save_profile(profile, tmp_path / "again.json")

    assert profile.by_name["crowded"].miss_curves[1] == MissCurve([0], [0.1], first_row=250_000)
    assert (tmp_path / "again.json").read_text() == FIXTURE.read_text()
    assert {profile} == {Profile(reversed(profile.tables))}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2, "more": 0', "has format_version 2.*upgrade"),
        ('"tables"', '"placements"', "not a profile"),
        ("\n]}", "", "cut short"),
        ('"rows": 1000000', '"height": 1000000', "malformed.*height"),
        ('"even", "rows"', '"crowded", "rows"', "'crowded' twice"),
        ("[0.9, 0.3, 0.05]", "[0.9, 0.03, 0.05]", "must not rise"),
        ("[0.9, 0.3, 0.05]", "[0.5, 0.3, 0.05]", "miss every id of an empty cache"),
        ("[0.9, 0.3, 0.05]", "[0.9, NaN, 0.05]", "miss_rates must be between"),
        ("[0.9, 0.3, 0.05]", "[0.9, 0.3]", "3 entries, but miss_rates has 2"),
        ("[0, 1000, 20000]", "[0, 1000, 1000]", "cache_rows must rise"),
        ("[0, 1000, 20000]", "[1, 1000, 20000]", "must start at 0"),
        ("[0, 1000, 20000]", "[0, 1000, 300000]", "caches rows that it lacks"),
        ("[0, 250000, 1000000]", "[0, 250000, 900000]", "row_edges must run from 0 to 1,000,000"),
        ('{"even": 2.0}', "[2.0]", "pooling_factors must map"),
        ('{"even": 2.0}', '{"even": -2}', "table 'even': pooling_factors must be between"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text(FIXTURE.read_text().replace(old, new))

    with pytest.raises(InvalidInput, match=f"bad.json: .*{message}"):
        Profile.load(tmp_path / "bad.json")


@pytest.mark.parametrize("data", [None, [], 3, {"format_version": 1, "tables": [1]}, {"format_version": "x"}])
def test_other_json_is_refused(data):
    with pytest.raises(InvalidInput):
        Profile.from_dict(json.loads(json.dumps(data)))


def test_a_job_takes_the_measured_pooling_factors_and_keeps_the_others():
    tables = [Table("t", 10, 4, feature_names=["a", "b"], pooling_factors=[5, 6]), Table("u", 10, 4, pooling_factors=7)]
    profile = Profile([TableProfile("t", 10, pooling_factors={"b": 2.5}), TableProfile("of another model", 3)])

    job = Job(Topology(1), tables, profile=profile)

    assert [table.pooling_factors for table in job.tables] == [(5, 2.5), (7,)]
    assert list(job.profile.by_name) == ["t"]


@pytest.mark.parametrize(
    ("table", "profile", "message"),
    [
        (Table("even", 999, 4), FIXTURE, "has 999 rows, but its profile is of 1,000,000"),
        (Table("even", 10**6, 4, feature_names="renamed"), str(FIXTURE), "has no feature 'even'"),
        (Table("other", 10, 4), FIXTURE, "other tables than these"),
        (Table("even", 10, 4), {"even": 1}, "must be a Profile or the path of one"),
        (Table("even", 10, 4), "absent.json", "absent.json: cannot read it"),
    ],
)
def test_a_profile_of_other_tables_is_refused(table, profile, message):
    with pytest.raises(InvalidInput, match=message):
        Job(Topology(1), [table], profile=profile)
