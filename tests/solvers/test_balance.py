import json

import pytest

from optplan import InvalidInput, PlanStore, Table, Topology, optimize
from optplan.cli.main import main
from tests.solvers.test_replan import many_tables
from tests.solvers.tiny import every_plan, tiny_job

UNEQUAL = [Table(f"t{index}", rows, 64) for index, rows in enumerate([4 * 10**7, 10**7, 10**6, 10**5, 10**5, 10**4])]


@pytest.mark.parametrize("seed", [0, 2, 3, 5, 7, 8])
def test_the_peak_is_the_lowest_within_the_tolerance(seed):
    job, solver, tolerance = tiny_job(seed), ["lp", "cpsat", "auto", "greedy"][seed % 4], [0.02, 0.1, 0.5][seed % 3]
    times, _, peaks = every_plan(job)
    fastest = optimize(job, solver=solver, work_limit=0.6, tolerance=0).critical_path_ms
    plan = optimize(job, solver=solver, work_limit=1, tolerance=tolerance, balance_memory=True)
    assert plan.lower_bound_ms <= times.min() * (1 + 1e-9)
    assert plan.critical_path_ms <= fastest * (1 + tolerance)
    assert max(plan.hbm_bytes) <= peaks[times <= fastest * (1 + tolerance) * 0.998].min()
    assert plan.report.termination != "proof" or plan.status == "optimal"


def test_a_larger_job_is_balanced_alike_each_time():
    topology, tables, options = Topology(8, ddr=0), many_tables(40, seed=4), {"solver": "greedy", "work_limit": 0.4}
    options["exact_training"] = False  # column splits let it even out the largest tables
    plain = optimize(topology, tables, **options)
    plan, again = (optimize(topology, tables, balance_memory=True, **options) for _ in range(2))
    assert plan.placements == again.placements
    assert max(plan.hbm_bytes) < 0.9 * max(plain.hbm_bytes)


def test_fewer_replicas_are_taken_for_their_memory():
    topology, tables = Topology(2, local_world_size=1, inter_host_bandwidth="1 GB/s"), [Table("t", 2000, 128)]
    options = {"replicas": "auto", "sync_every": 100, "solver": "greedy", "work_limit": 0.2, "batch_size": 16}
    fastest = optimize(topology, tables, **options)
    plan = optimize(topology, tables, balance_memory=True, tolerance=100, **options)
    assert (fastest.replicas, plan.replicas) == (2, 1)
    assert max(plan.hbm_bytes) < max(fastest.hbm_bytes)
    assert plan.lower_bound_ms <= fastest.critical_path_ms < plan.critical_path_ms


def test_a_replan_moves_to_balance_and_then_stays():
    topology, options = Topology(4, ddr=0), {"work_limit": 0.3, "tolerance": 0.2}
    previous = optimize(topology, UNEQUAL, work_limit=0.2)
    plan = optimize(topology, UNEQUAL, previous=previous, balance_memory=True, **options)
    assert max(plan.hbm_bytes) < 0.6 * max(previous.hbm_bytes)
    assert optimize(topology, UNEQUAL, previous=plan, balance_memory=True, **options).placements == plan.placements
    with pytest.raises(InvalidInput, match=r"max_moved .* balance_memory"):
        optimize(topology, UNEQUAL, previous=plan, max_moved=0, balance_memory=True)


def test_a_store_keeps_balanced_plans_apart_and_takes_a_lower_peak(tmp_path):
    topology, store = Topology(4, ddr=0), PlanStore(tmp_path / "plans.db")
    optimize(topology, UNEQUAL, work_limit=0.2, store=store)
    first = optimize(topology, UNEQUAL, solver="greedy", work_limit=0.1, store=store, balance_memory=True, tolerance=0)
    options = {"solver": "greedy", "work_limit": 0.2, "store": store, "balance_memory": True, "tolerance": 1}
    second, third = (optimize(topology, UNEQUAL, **options) for _ in range(2))
    assert (first.replayed, second.replayed, third.replayed) == (False, False, True)
    assert max(third.hbm_bytes) == max(second.hbm_bytes) < max(first.hbm_bytes)


def test_a_job_file_and_a_flag_ask_for_it(tmp_path, capsys):
    def balances(line, *flags):
        job = tmp_path / "job.toml"
        job.write_text(f'{line}\n[topology]\nworld_size = 2\n[[tables]]\nname = "t"\nrows = 1000\ndim = 64\n')
        main(["plan", str(job), "--json", "--solver", "greedy", "--work-limit", "0.1", *flags])
        return json.loads(capsys.readouterr().out)["inputs"]["balance_memory"]

    assert balances("balance_memory = true") and balances("", "--balance-memory")
    assert not balances("") and not balances("balance_memory = true", "--no-balance-memory")
    with pytest.raises(InvalidInput, match="balance_memory"):
        optimize(Topology(2), UNEQUAL, balance_memory="yes")
