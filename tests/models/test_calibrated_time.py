import itertools
import math

import pytest

from optplan import Constraints, Placement, ShardingType, Table, Topology, optimize
from optplan.models.costs.calibrated_model import COLLECTIVE_UNITS, holder_units, shared_units
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.models.costs.shard_batch import batches, shard_columns
from optplan.models.inputs.calibration import ACTIVITIES
from optplan.models.inputs.job import Job
from optplan.models.sharding.splits import make_shards
from tests.models.calibrations import calibrated, only, random_calibration
from tests.solvers.tiny import optimum, placements_of, tiny_job

TABLE = Table("t", 1000, 64, pooling_factors=5)
DISTINCT_ROWS = 1000 * (1 - 1 / math.e)  # of its 1,000, among the 1,000 ids of two ranks


def placed(job, kind, first_ranks=(0,), kernel=None, table=0):
    kind, table = ShardingType(kind), job.tables[table]
    kernel = kernel or ("dense" if kind is ShardingType.DATA_PARALLEL else "fused")
    return Placement(table.name, kind, kernel, make_shards(table, kind, job.topology, first_ranks))


def job_of(calibration, tables=(TABLE,), world_size=2, **topology):
    return Job(Topology(world_size, calibration=calibration, **topology), tables, batch_size=100)


def ms(job, *placement, **options):
    return price(cost_model_of(job), [placed(job, *placement, **options)]).critical_path_ms


@pytest.mark.parametrize(
    ("activity", "unit", "kind", "first_ranks", "phase", "units_by_rank"),
    [
        ("lookup", "ids", "table_wise", [1], "forward compute", (0, 1000)),
        ("lookup", "ids", "column_wise", [0, 0], "forward compute", (2000, 0)),
        ("lookup", "ids", "row_wise", [0], "forward compute", (500, 500)),
        ("lookup", "output_values", "row_wise", [0], "forward compute", (12800, 12800)),
        ("lookup", "output_values", "data_parallel", [0], "forward compute", (6400, 6400)),
        ("send_ids", "ids", "column_wise", [0, 1], "input dist", (1000, 1000)),
        ("split_ids", "block_ids", "row_wise", [0], "input dist", (500, 500)),
        (
            "send_vectors",
            "joined_values",
            "column_wise",
            [0, 0],
            "forward comms (embeddings, column_wise)",
            (6400,) * 2,
        ),
        ("send_vectors", "link", "table_wise", [0], "forward comms (embeddings, table_wise)", (25600, 0)),
        ("all_reduce", "collectives", "data_parallel", [0], "backward comms (embeddings, data_parallel)", (1, 1)),
        ("fused_rowwise_adagrad", "kernel_rows", "table_wise", [0], "backward compute", (DISTINCT_ROWS, 0)),
        ("fused_rowwise_adagrad", "loop_rows", "column_wise", [0, 1], "backward compute", (DISTINCT_ROWS,) * 2),
    ],
)
def test_units_are_counted_on_the_ranks_that_do_the_work(activity, unit, kind, first_ranks, phase, units_by_rank):
    job = job_of(only(activity, unit, 1e6), intra_host_bandwidth="1 GB/s")
    [priced] = price(cost_model_of(job), [placed(job, kind, first_ranks)]).phases
    assert (priced.name, priced.rank_ms) == (phase, pytest.approx(units_by_rank))


def test_every_unit_with_a_cost_is_counted_in_one_way():
    job = job_of(None)
    [(_, batch)] = batches(job, shard_columns(job, [placed(job, "table_wise")])[1])
    counted = [*holder_units(batch, 1, 0), *shared_units(batch), *COLLECTIVE_UNITS]
    assert sorted(counted) == sorted({unit for units in ACTIVITIES.values() for unit in units})


def test_the_overhead_of_a_step_is_paid_once_whatever_the_plan():
    job = job_of(only("read_batch", "steps", 3e6), [Table("a", 3, 64), Table("b", 999, 64)], 4, local_world_size=2)
    for first, second in itertools.product(ShardingType, repeat=2):
        placements = [placed(job, first, [0, 2] if first.splits_columns else [0]), placed(job, second, table=1)]
        assert price(cost_model_of(job), placements).critical_path_ms == pytest.approx(3)


@pytest.mark.parametrize("seed", range(5))
def test_the_types_that_the_planner_drops_are_never_cheaper(seed):
    hosts, host = (job_of(random_calibration(seed), world_size=4, local_world_size=size) for size in (2, 4))
    assert ms(hosts, "table_wise") == ms(hosts, "column_wise")
    assert ms(hosts, "table_column_wise", [0, 1]) == ms(hosts, "column_wise", [0, 1])
    assert ms(hosts, "table_row_wise") == ms(hosts, "grid_shard")
    assert ms(host, "row_wise") == ms(host, "table_row_wise") < ms(host, "grid_shard", [0, 0])


@pytest.mark.parametrize("kernel", ["fused_uvm", "fused_uvm_caching", "key_value"])
def test_offloading_adds_what_it_adds_without_a_calibration(kernel):
    jobs = job_of(None).naming("torchrec"), job_of(random_calibration(0))
    stock, measured = (ms(job, "table_wise", kernel=kernel) - ms(job, "table_wise") for job in jobs)
    assert measured == pytest.approx(stock) and stock > 0


def test_inference_has_no_backward_phases():
    job = Job(Topology(2, calibration=random_calibration(0)), [TABLE], inference=True)
    names = [phase.name for phase in price(cost_model_of(job), [placed(job, "row_wise", kernel="quant")]).phases]
    assert names == ["input dist", "forward compute", "forward comms (embeddings, row_wise)"]


def assert_solved(job, solver, best):
    plan = optimize(job, solver=solver, work_limit=3)
    assert plan.lower_bound_ms <= best * (1 + 1e-9) <= plan.critical_path_ms * (1 + 2e-9)
    assert solver == "greedy" or plan.critical_path_ms <= best * (1 + 1e-4)


@pytest.mark.parametrize("seed", [0, 2, 3, 5, 7])  # no plan fits the others
def test_bound_and_plan_enclose_the_optimum_of_a_calibrated_job(seed):
    job = calibrated(tiny_job(seed).naming(None), random_calibration(seed))
    assert_solved(job, ["greedy", "lp", "cpsat", "auto"][seed % 4], optimum(job))


@pytest.mark.parametrize("solver", ["greedy", "lp", "cpsat"])
def test_solvers_weigh_the_fixed_cost_of_a_collective(solver):
    tables = [Table("small", 10, 32), Table("busy", 50_000, 32, pooling_factors=20), Table("third", 900, 8)]
    kinds = Constraints(sharding_types=["table_wise", "row_wise", "data_parallel"])
    job = Job(
        Topology(2, device="cpu", calibration=random_calibration(1)), tables, batch_size=8, constraints={"*": kinds}
    )
    plans = itertools.product(*(placements_of(job, table) for table in job.tables))
    assert_solved(job, solver, min(price(cost_model_of(job), plan).critical_path_ms for plan in plans))


@pytest.mark.parametrize(
    "difference",
    [{"pooling": "mean"}, {"pooling": "none"}, {"weighted": True}, {"dtype": "fp16"}, {"num_poolings": 2}],
    ids=str,
)
def test_tables_that_differ_in_one_way_are_not_priced_as_one(difference):
    tables = [TABLE, Table("u", 1000, 64, pooling_factors=5, **difference)]
    job = job_of(random_calibration(0), tables, world_size=1)
    assert_solved(job, "auto", optimum(job))


@pytest.mark.parametrize(
    ("kind", "activity", "unit", "bytes_between_hosts"),
    [
        ("table_wise", "send_vectors", "link", 2 * 100 * 64 * 4),  # the vectors of the other host's two ranks
        ("table_wise", "send_ids", "id_link", 2 * (500 + 100) * 4),  # their ids and lengths
        ("table_row_wise", "send_sums", "link", 100 * 64 * 4),  # each of two holders sends one rank's sums
        ("data_parallel", "all_reduce", "table_link", 1000 * 64 * 4 / 4),
    ],
)
def test_traffic_between_hosts_pays_for_the_network(kind, activity, unit, bytes_between_hosts):
    links = {"local_world_size": 2, "intra_host_bandwidth": 1e18, "inter_host_bandwidth": 1e6}
    job = job_of(only(activity, unit, 1), world_size=4, **links)
    assert ms(job, kind) == pytest.approx(bytes_between_hosts / 1e3)
