"""What the planner makes of a table of raw ids."""

import numpy as np
import pytest

from optplan import Constraints, InvalidInput, Plan, Table, Topology, optimize, read_tables
from optplan.profiling import Profiler

TABLES = [Table("tiny", 10, 8, ids="raw"), Table("plain", 10, 8)]


def test_it_has_no_copies_where_an_ordinary_table_does(tmp_path):
    everywhere = {"*": Constraints(sharding_types=["data_parallel", "row_wise"])}
    plan = optimize(Topology(4), TABLES, constraints=everywhere, solver="greedy")
    assert plan["tiny"].sharding_type == "row_wise"
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").job.table("tiny").is_raw
    copied = optimize(Topology(4), TABLES[1:], constraints={"*": Constraints(sharding_types=["data_parallel"])})
    with pytest.raises(InvalidInput, match="raw ids has no copies"):
        Plan.from_placements(Topology(4), [Table("plain", 10, 8, ids="raw")], copied.placements)


@pytest.mark.parametrize(
    ("options", "message"), [({"runtime": "torchrec"}, "TorchRec's runtime has no"), ({"replicas": 2}, "no copies")]
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(InvalidInput, match=message):
        optimize(Topology(4), TABLES, solver="greedy", **options)


def test_replicas_are_not_chosen_for_it():
    assert optimize(Topology(4, local_world_size=1), TABLES, replicas="auto", solver="greedy").replicas == 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_its_map_takes_time_and_the_hosts_memory(device):
    whole = {"*": Constraints(sharding_types=["table_wise"], exchanges=["outputs"])}
    plain, raw = (
        optimize(Topology(1, device=device), [Table("t", 10**6, 8, ids=ids)], constraints=whole)
        for ids in ("rows", "raw")
    )
    assert 84e6 <= raw.ddr_bytes[0] - plain.ddr_bytes[0] <= 85e6 and raw.critical_path_ms > plain.critical_path_ms


def test_a_tables_file_says_which_ids_are_raw(tmp_path):
    (tmp_path / "tables.csv").write_text("name,rows,dim,ids\ntiny,10,8,raw\nplain,10,8,\n")
    assert read_tables(tmp_path / "tables.csv") == TABLES


def test_one_profile_serves_every_capacity():
    profiler, ids = Profiler(TABLES[:1]), np.random.default_rng(0).integers(-(2**63), 2**63, 500)
    profiler.add({"tiny": (np.tile(ids, 8), np.full(1000, 4))})
    for rows in (1, 100, 10**6):
        table = Table("tiny", rows, 8, ids="raw")
        job = optimize(Topology(2), [table], profile=profiler.profile(), batch_size=1000, solver="greedy").job
        assert job.tables[0].pooling_factors == (4,) and job.distinct_ids[0] == pytest.approx(min(rows, 500), rel=0.15)
    with pytest.raises(InvalidInput, match="its profile is of raw ids"):
        optimize(Topology(2), [Table("tiny", 10, 8)], profile=profiler.profile())
