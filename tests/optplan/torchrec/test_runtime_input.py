"""Every plan that is made for TorchRec's runtime converts."""

import random
import warnings

import pytest

pytest.importorskip("torchrec")

from optplan import Constraints, Plan, Table, Topology, optimize, read_job
from optplan.cli.main import main
from optplan.models.inputs.job import Job
from optplan.torchrec import JobModel, stock_plan, to_sharding_plan


def convert(plan):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "TorchRec will send more")
        return to_sharding_plan(plan, JobModel(plan.job), JobModel.sharders())


def test_a_busy_mean_table_on_several_hosts(tmp_path):
    table = '[[tables]]\nname = "{}"\nrows = 10000000\ndim = 128\npooling = "{}"\npooling_factors = {}\n'
    text = 'batch_size = 8192\noptimizer = "sgd"\n[topology]\nworld_size = 16\n'
    (tmp_path / "job.toml").write_text(text + table.format("busy", "mean", 200) + table.format("other", "sum", 1))
    assert optimize(read_job(tmp_path / "job.toml"), work_limit=0.2)["busy"].sharding_type.splits_rows
    flags = ["--runtime", "torchrec", "--work-limit", "0.2", "-o", str(tmp_path / "plan.json")]
    assert not main(["plan", str(tmp_path / "job.toml"), *flags])
    assert convert(Plan.load(tmp_path / "plan.json"))


@pytest.mark.parametrize("seed", range(20))
def test_random_jobs(seed):
    rng = random.Random(seed)
    tables = [
        Table(
            f"t{index}",
            rng.choice([3, 5000, 10**6]),
            rng.choice([64, 256]),
            pooling=rng.choice(["sum", "mean", "none"]),
            pooling_factors=rng.choice([1, 100]),
            batch_sizes=rng.choice([None, None, None, 16]),
            module=rng.choice("aab"),
        )
        for index in range(6)
    ]
    memory = rng.choice([0.6, 1, 9]) * sum(table.rows * table.dim * 4 for table in tables) + 10**8
    sizes = [int(memory * rng.choice([1, 1, 0.7])) for _ in range(4)]
    topology = Topology(
        4, local_world_size=2, **{"hbm": sizes} if seed % 2 else {"device": "cpu", "ddr": sizes, "ssd": 10**10}
    )
    options = {"optimizer": rng.choice(["sgd", "rowwise_adagrad"]), "batch_size": 64, "runtime": "torchrec"}
    assert convert(optimize(topology, tables, **options, solver="greedy", work_limit=0.05))


def test_a_mean_table_that_needs_its_rows_split_takes_its_collection_along():
    tables = [Table("huge", 10**7, 64, pooling="mean"), Table("small", 1000, 64)]
    plan = optimize(Topology(4, hbm="1 GiB"), tables, runtime="torchrec", solver="greedy", work_limit=0.05)
    assert [(each.sharding_type, each.compute_kernel) for each in plan.placements] == [("row_wise", "fused")] * 2
    assert convert(plan)


def test_a_stock_plan_that_torchrec_would_get_wrong_is_replaced():
    tables = [Table("mean", 10**6, 16, pooling="mean", pooling_factors=200), Table("sum", 1000, 16)]
    job = Job(Topology(4), tables, constraints={"sum": Constraints(sharding_types="table_wise")})
    with pytest.warns(UserWarning, match="replaced by its best safe one"):
        plan = stock_plan(job, time_limit=5)
    assert plan.job.runtime == "torchrec" and convert(plan)
