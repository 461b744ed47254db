"""`Infeasible` claims no more than is true, and row shards take the room that is left."""

import itertools
import math
import random
from collections import Counter

import pytest

from optplan import Constraints, Infeasible, NoPlanFound, Placement, Plan, Shard, Table, Topology, optimize
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import encode
from optplan.models.encoding.holdings import holdings_of
from optplan.models.encoding.room_encoding import RoomEncoding
from optplan.models.inputs.job import Job
from optplan.models.sharding.splits import is_uneven
from optplan.planning.plan_job import plan_job
from optplan.planning.task import Task
from optplan.solvers.control.settings import Settings
from tests.solvers.test_small_inputs import WHOLE, cluster, gib_table, plan_for

FOUR_RANKS = Topology(4, hbm="40 GB", ddr=0)
PINNED_AND_HUGE = [Table("pinned", 60_000_000, 128), Table("huge", 570_000_000, 32)]
PIN = {"pinned": Constraints(ranks=[0])}


def test_row_shards_go_round_a_pinned_table(solver):
    plan = optimize(FOUR_RANKS, PINNED_AND_HUGE, constraints=PIN, optimizer="sgd", solver=solver, work_limit=1)
    first, *others = plan["huge"].shards.rows
    assert first < min(others) / 5 and max(others) < 1.01 * min(others)
    assert 0 < plan.lower_bound_ms <= plan.critical_path_ms


def test_the_idle_table_is_the_one_that_goes_round():
    tables = [Table("pinned", 40_000_000, 128), Table("busy", 200_000_000, 32, pooling_factors=200)]
    tables.append(Table("idle", 450_000_000, 32))
    by_rows = Constraints(sharding_types=["row_wise"])
    limits = PIN | {"busy": by_rows, "idle": by_rows}
    first, second = (
        optimize(FOUR_RANKS, tables, constraints=limits, optimizer="sgd", work_limit=1, seed=seed) for seed in (0, 1)
    )
    assert first["busy"].shards.rows.max() < 1.02 * 50_000_000
    assert first.critical_path_ms == pytest.approx(second.critical_path_ms, rel=1e-3)


def test_running_out_of_time_for_other_rows_proves_nothing(monkeypatch):
    monkeypatch.setattr("optplan.planning.fastest.pour", lambda *_: None)
    monkeypatch.setattr("optplan.planning.fastest.fill", lambda *_: (None, False))
    with pytest.raises(NoPlanFound):
        optimize(FOUR_RANKS, PINNED_AND_HUGE, constraints=PIN, optimizer="sgd", work_limit=0.2)


def test_a_number_of_replicas_without_a_plan_still_has_a_bound():
    """With two replicas, three tables must share two ranks, which the greedy solver can neither do nor refute."""
    tables = [gib_table(name, 3) for name in "abc"]
    plan = plan_for(cluster(4, "5 GiB"), tables, constraints=WHOLE, replicas="auto", solver="greedy")
    assert 0 < plan.lower_bound_ms <= plan.critical_path_ms


def test_without_uneven_rows_the_proof_names_its_limit():
    model = cost_model_of(Job(FOUR_RANKS, PINNED_AND_HUGE, constraints=PIN, optimizer="sgd", runtime="torchrec"))
    with pytest.raises(Infeasible, match=r"^no plan made of the candidates fits: .*not cover other splits of rows"):
        plan_job(Task(model, Settings(work_limit=1)))


def test_row_shards_fill_a_job_too_large_for_a_proof():
    rng = random.Random(0)
    whole = [gib_table(f"whole{index}", 13 + index / 10) for index in range(8)]
    small = [gib_table(f"small{index}", rng.uniform(0.01, 0.2)) for index in range(150)]
    huge = [gib_table(f"huge{index}", 40 + index) for index in range(8)]
    limits = {"whole*": Constraints(sharding_types=["table_wise"]), "huge*": Constraints(sharding_types=["row_wise"])}
    plan = plan_for(cluster(32, "16 GiB"), whole + small + huge, constraints=limits)
    assert any(is_uneven(plan.job, placement) for placement in plan.placements)


def test_only_a_proof_for_every_shape_says_that_no_plan_exists():
    tables = [gib_table("a", 10), gib_table("b", 10), gib_table("c", 10)]
    columns = {"*": Constraints(sharding_types=["column_wise"], min_partition=64)}
    with pytest.raises(Infeasible, match=r"^no plan exists: the tables need at least 30\.00 GiB"):
        plan_for(cluster(2, "14 GiB"), tables)
    with pytest.raises(Infeasible, match=r"^no plan exists: the tables cannot be packed"):
        plan_for(cluster(2, "16 GiB"), tables, constraints={"*": Constraints(sharding_types=["table_wise"])})
    with pytest.raises(Infeasible, match=r"^no plan made of the candidates fits: .*splits of columns\. To make room"):
        plan_for(cluster(2, ["17 GiB", "14 GiB"]), tables, constraints=columns)


def test_a_plan_in_hand_is_kept_where_no_candidate_fits():
    topology, table = cluster(2, ["7.9 GiB", "2.3 GiB"]), gib_table("t", 10)
    options = {"batch_size": 8, "optimizer": "sgd", "constraints": {"t": Constraints(sharding_types=["column_wise"])}}
    shards = [Shard(0, (0, 0), (table.rows, 100)), Shard(1, (0, 100), (table.rows, 28))]
    previous = Plan.from_placements(topology, [table], [Placement("t", "column_wise", "fused", shards)], **options)
    with pytest.raises(Infeasible, match="candidates"):
        optimize(topology, [table], **options)
    plan = optimize(topology, [table], previous=previous, **options)
    assert (plan.placements, plan.status, plan.report.termination) == (previous.placements, "feasible", "finished")


def tight_job(seed):
    """A few tables of a few rows, on ranks that can only just hold them."""
    rng = random.Random(seed)
    world = rng.choice([2, 3, 3])
    tables = [
        Table(f"t{index}", rng.randint(4, 30), rng.choice([30, 30, 40, 62])) for index in range(rng.randint(2, 4))
    ]
    limits = [
        {},
        {},
        {"sharding_types": ["row_wise"]},
        {"sharding_types": ["table_wise"]},
        {"ranks": [rng.randrange(world)]},
        {"ranks": rng.sample(range(world), 2)},
        {"group": "g"},
        {"group": "g"},
    ]
    constraints = {t.name: Constraints(compute_kernels=["fused"], **rng.choice(limits)) for t in tables}
    mean = sum(shard_bytes(world, table.rows, table.dim, 1) for table in tables) / world * rng.uniform(1, 1.4)
    hbm = [int(mean * rng.uniform(0.7, 1.3)) if seed % 2 else int(mean) for _ in range(world)]
    return Job(
        cluster(world, hbm), tables, batch_size=1, optimizer="sgd", constraints=constraints, cost_model="torchrec"
    )


def shard_bytes(world, rows, width, share_of_ids):
    """Weights, one output for each rank, and ids."""
    return (rows + world) * math.ceil(width / 4) * 16 + math.ceil(8 * world * share_of_ids) if rows else 0


def footprints(job, table, with_columns):
    """The bytes on each rank of a table whole, in any split of its rows, and perhaps in any two blocks of columns."""
    world, allowed = job.topology.world_size, job.constraints_of(table.name)
    ranks, types = allowed.ranks or range(world), allowed.sharding_types or ["table_wise", "row_wise", "column_wise"]

    def on_ranks(*shards):
        return tuple(sum(shard_bytes(world, *size) for at, *size in shards if at == rank) for rank in range(world))

    if "table_wise" in types:
        yield from (on_ranks((rank, table.rows, table.dim, 1)) for rank in ranks)
    if "row_wise" in types and not allowed.group:
        for cuts in itertools.combinations_with_replacement(range(table.rows + 1), len(ranks) - 1):
            rows = [end - begin for begin, end in itertools.pairwise([0, *cuts, table.rows])]
            is_even = len(ranks) == world and rows[:-1] == [math.ceil(table.rows / world)] * (world - 1)
            shares = [1 / world if is_even else each / table.rows for each in rows]
            yield on_ranks(*zip(ranks, rows, itertools.repeat(table.dim), shares))
    if "column_wise" in types and with_columns and table.dim % 4 == 0 and not allowed.group:
        for width, left, right in itertools.product(range(4, table.dim, 4), ranks, ranks):
            yield on_ranks((left, table.rows, width, 1), (right, table.rows, table.dim - width, 1))


def has_plan(job, with_columns):
    """Tries everything, with the memory formula above and no code of the planner's."""
    options = [set(footprints(job, table, with_columns)) for table in job.tables]
    is_grouped = [bool(job.constraints_of(table.name).group) for table in job.tables]

    def fits(index, room, home):
        if index == len(options):
            return True
        for used in options[index]:
            left = tuple(a - b for a, b in zip(room, used, strict=True))
            if min(left) < 0 or (is_grouped[index] and not used[home]) or (index, left, home) in dead_ends:
                continue
            if fits(index + 1, left, home):
                return True
            dead_ends.add((index, left, home))
        return False

    dead_ends, capacity = set(), job.topology.capacity("hbm").tolist()
    return any(fits(0, capacity, home) for home in range(len(capacity) if any(is_grouped) else 1))


def outcome(job, solver):
    try:
        plan = optimize(job, solver=solver, work_limit=0.5)
    except Infeasible as error:
        assert not has_plan(job, with_columns=str(error).startswith("no plan exists"))
        return str(error).split(":")[0]
    except NoPlanFound:
        return "unknown"
    assert has_plan(job, with_columns=False)
    return "fitted" if any(is_uneven(job, placement) for placement in plan.placements) else "usual"


def test_infeasible_agrees_with_brute_force():
    outcomes = Counter(outcome(tight_job(seed), "auto") for seed in range(40))
    assert outcomes.keys() == {"usual", "fitted", "no plan exists", "no plan made of the candidates fits"}
    assert min(outcomes.values()) >= 2


@pytest.mark.parametrize("hosts", [1, 4])
def test_the_room_charges_a_row_split_what_its_candidate_takes(hosts):
    """Every rank needs buffers for the partial sums. Without those, a filling would overflow."""
    by_rows = {"*": Constraints(sharding_types=["row_wise"], compute_kernels=["fused"], exchanges="outputs")}
    job = Job(Topology(4 * hosts, local_world_size=4), [Table("t", 160_000, 128)], constraints=by_rows)
    encoded = encode(cost_model_of(job))
    ((even, any_rows),) = RoomEncoding(encoded, holdings_of(encoded.model, encoded.splits)).room.items
    charged = any_rows.row_size * 160_000 / (4 * hosts) + any_rows.shard_size + any_rows.shared
    assert any_rows.shared[0] > 10**5
    assert even.size[0, 0] - 10**4 < charged[0] <= even.size[0, 0]
