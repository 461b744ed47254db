"""Plans that keep the keys and shapes of a TorchRec checkpoint."""

import random

import pytest

from optplan import (
    Constraints,
    Infeasible,
    InvalidInput,
    Placement,
    Plan,
    Shard,
    ShardingType,
    Table,
    Topology,
    diff,
    optimize,
)
from optplan.cli.main import main
from optplan.files.job_file import read_job
from optplan.models.sharding.splits import make_shards

QUICK = {"solver": "greedy", "work_limit": 0.05}
TOPOLOGY = Topology.preset("a100", world_size=4)
TABLES = [Table("busy", 100_000, 512, pooling_factors=[200]), Table("tiny", 10, 16)]


def placed(choices, tables=TABLES, topology=TOPOLOGY, **options):
    placements = []
    for table, (kind, *ranks) in zip(tables, choices, strict=True):
        shards = make_shards(table, ShardingType(kind), topology, ranks or [0])
        placements.append(Placement(table.name, kind, "dense" if kind == "data_parallel" else "fused", shards))
    return Plan.from_placements(topology, tables, placements, **options)


def layout(plan, with_columns=True):
    return [(p.sharding_type == "data_parallel", with_columns and p.shards.column_starts) for p in plan.placements]


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_are_kept_and_the_bound_covers_every_layout(seed):
    generator = random.Random(seed)
    sizes = [(generator.choice([50, 10**5]), generator.choice([64, 256]), generator.choice([1, 80])) for _ in range(4)]
    tables = [Table(f"t{i}", rows, dim, pooling_factors=[ids]) for i, (rows, dim, ids) in enumerate(sizes * 2)]
    kinds = [("table_wise", 0), ("row_wise",), ("data_parallel",), ("column_wise", 1, 1), ("column_wise", *[0] * 16)]
    optimizer = "adagrad" if seed % 4 == 3 else "rowwise_adagrad"
    previous = placed([generator.choice(kinds) for _ in tables], tables, optimizer=optimizer)
    topology = Topology.preset("a100", world_size=generator.choice([2, 4, 16]))
    limit = {"max_moved": "1 TiB"} if seed % 2 else {}

    kept = optimize(topology, tables, optimizer=optimizer, previous=previous, keep_layout=True, **limit, **QUICK)
    free = optimize(topology, tables, optimizer=optimizer, **QUICK)

    assert layout(kept, optimizer != "adagrad") == layout(previous, optimizer != "adagrad")
    assert not diff(previous, kept).warnings
    assert 0 < kept.lower_bound_ms <= free.critical_path_ms
    assert kept.fingerprint == free.fingerprint


def test_the_layout_is_kept_whatever_number_of_replicas_is_chosen():
    previous = placed([("column_wise", 0, 0), ("row_wise",)])

    kept = optimize(
        Topology.preset("a100", world_size=16),
        TABLES,
        replicas="auto",
        sync_every=10**6,
        previous=previous,
        keep_layout=True,
        **QUICK,
    )

    assert kept.replicas > 1 and layout(kept) == layout(previous)


def test_only_a_state_by_row_ties_the_columns():
    def kept(optimizer):
        previous = placed([("column_wise", 0, 0), ("table_wise", 0)], optimizer=optimizer)
        return optimize(previous.job, previous=previous, keep_layout=True, **QUICK)["busy"].shards.column_starts

    assert kept("rowwise_adagrad") == [0, 256] != kept("adagrad")


def test_the_cost_is_against_the_same_request_without_it():
    previous = placed([("data_parallel",), ("table_wise", 0)])
    kept, free = (
        optimize(previous.job, previous=previous, keep_layout=keep, solver="lp", work_limit=1) for keep in (True, False)
    )

    assert kept.report.any_layout_ms == pytest.approx(free.critical_path_ms, rel=0.02)
    assert kept.gap > 0.5 and kept.status == "feasible" and kept.report.termination != "proof"
    assert f"costs {kept.critical_path_ms / kept.report.any_layout_ms - 1:.1%}, by the hardware model" in str(kept)
    assert "layout" not in str(free)


def test_the_store_tells_the_requests_apart_and_a_restart_replays(tmp_path):
    previous, options = placed([("data_parallel",), ("table_wise", 0)]), {"store": tmp_path / "plans.db", **QUICK}

    free = optimize(previous.job, previous=previous, **options)
    kept, again = (optimize(previous.job, previous=previous, keep_layout=True, **options) for _ in range(2))
    restart = optimize(previous.job, **options)
    free_again = optimize(previous.job, previous=previous, **options)

    assert layout(kept) == layout(previous) != layout(free) == layout(free_again)
    assert kept == again == restart
    assert [plan.replayed for plan in (kept, again, restart, free_again)] == [False, True, True, False]
    assert again.report.any_layout_ms == kept.report.any_layout_ms
    assert max(kept.lower_bound_ms, free_again.lower_bound_ms) <= free.critical_path_ms


def test_columns_too_large_for_a_rank_stay_a_grid_on_one_host():
    tables = [Table("huge", 4_000_000, 256)]
    previous = placed([("grid_shard", 0, 2)], tables, Topology(4, local_world_size=2))

    kept = optimize(Topology(4, hbm="1.5 GiB", ddr=0), tables, previous=previous, keep_layout=True, **QUICK)

    assert (kept["huge"].sharding_type, kept["huge"].shards.column_starts) == ("grid_shard", [0, 128])


def test_new_tables_are_free_and_resized_ones_are_named():
    previous = placed([("column_wise", 0, 0), ("table_wise", 0)])
    tables = [Table("busy", 200_000, 512, pooling_factors=[200]), Table("new", 10, 8)]

    with pytest.warns(UserWarning, match="cannot keep the shapes of 1 resized table, such as 'busy'"):
        assert optimize(TOPOLOGY, tables, previous=previous, keep_layout=True, **QUICK)["busy"].shards.widths[0] == 256


def test_a_layout_that_cannot_be_kept_is_refused_with_its_cause():
    previous = placed([("column_wise", 0, 0), ("data_parallel",)])
    shards = [Shard(0, (0, 0), (100_000, 128)), Shard(1, (0, 128), (100_000, 384))]
    uneven = Plan.from_placements(
        TOPOLOGY, TABLES, [Placement("busy", "column_wise", "fused", shards), previous["tiny"]]
    )
    cases = {
        "needs the previous plan": {"previous": None},
        "keep_layout must be": {"keep_layout": "no"},
        "none of these tables": {"tables": [Table("other", 5, 8)]},
        "'tiny' was data-parallel, and its constraints": {
            "constraints": {"tiny": Constraints(sharding_types="row_wise")}
        },
        "'busy' was in shards of width 256, and its constraints": {
            "constraints": {"busy": Constraints(max_partition=128)}
        },
        "width 128 and 384, and optplan cuts only equal widths": {"previous": uneven},
    }
    for message, options in cases.items():
        with pytest.raises(InvalidInput, match=message):
            optimize(previous.job, **{"previous": previous, "keep_layout": True} | options, **QUICK)


def test_a_layout_that_no_longer_fits_blames_keep_layout():
    tables = [Table("large", 4_000_000, 128)]
    previous, small = placed([("data_parallel",)], tables), Topology(4, hbm="1.5 GiB", ddr=0)

    assert optimize(small, tables, previous=previous, **QUICK)
    with pytest.raises(Infeasible, match="with keep_layout"):
        optimize(small, tables, previous=previous, keep_layout=True, **QUICK)


def test_the_command_prints_the_cost_and_a_job_file_points_to_the_flag(tmp_path, capsys):
    job, text = tmp_path / "job.toml", '[topology]\nworld_size = 4\n[[tables]]\nname = "t"\nrows = 1000000\ndim = 64\n'
    job.write_text(text)
    placed([("data_parallel",)], read_job(job).tables, read_job(job).topology).save(tmp_path / "old.json")
    flags = ["--previous", str(tmp_path / "old.json"), "--keep-layout", "--solver", "greedy", "--work-limit", "0.05"]

    assert not main(["plan", str(job), *flags, "-o", str(tmp_path / "new.json")])

    kept = Plan.load(tmp_path / "new.json")
    assert kept["t"].sharding_type == "data_parallel" and kept.report.any_layout_ms < kept.critical_path_ms
    assert "Keeping the checkpoint's layout costs" in capsys.readouterr().out
    job.write_text("keep_layout = true\n" + text)
    with pytest.raises(InvalidInput, match="give it on the command line, as --keep-layout"):
        read_job(job)
