"""A table's own optimizer, compact tables and the gap limit, from files to stores."""

import pickle

import pytest

from optplan import InvalidInput, Plan, Table, Topology, diff, optimize, read_job
from optplan.cli.main import main

TOPOLOGY = Topology(2)


def test_each_table_has_the_state_of_its_own_optimizer(tmp_path):
    tables = [Table("a", 10**6, 16, optimizer="adam"), Table("b", 10**6, 16)]
    plan = optimize(TOPOLOGY, tables, optimizer="sgd", work_limit=0.1)
    assert [plan.job.optimizer_of(table) for table in (tables[0], "b")] == ["adam", "sgd"]
    assert sum(plan.state_bytes) == 10**6 * 16 * 4 * (3 + 1)
    assert "adam and sgd" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))

    alike = optimize(TOPOLOGY, [Table(name, 10**6, 16) for name in "ab"], optimizer="sgd", work_limit=0.1)
    assert alike.fingerprint != plan.fingerprint
    assert "of 1 table, such as 'a', changes from sgd to adam" in diff(alike, plan).warnings[0]


def test_only_a_sequence_table_is_compact():
    with pytest.raises(InvalidInput, match="compact is for a sequence table"):
        Table("t", 10, 4, compact=True)


def test_files_and_flags(tmp_path):
    (tmp_path / "t.csv").write_text("name,rows,dim,pooling,optimizer,compact\na,99,8,none,adam,yes\nb,99,8,,,\n")
    (tmp_path / "job.toml").write_text('tables = "t.csv"\ngap_limit = 0.05\n[topology]\nworld_size = 2\n')
    job = read_job(tmp_path / "job.toml")
    assert [(table.optimizer, table.compact) for table in job.tables] == [("adam", True), (None, False)]
    assert job.gap_limit == 0.05

    main(["plan", str(tmp_path / "job.toml"), "--gap-limit", "0.5", "-o", str(tmp_path / "plan.json")])
    plan = Plan.load(tmp_path / "plan.json")
    assert plan.job.gap_limit == 0.5
    assert plan.fingerprint == optimize(job, work_limit=0.1).fingerprint
