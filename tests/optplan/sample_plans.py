"""Small plans, made without a solver."""

from dataclasses import replace

from optplan import CriticalPath, PerfModel, Placement, Plan, ShardingType, Table, Topology
from optplan.models.sharding.splits import make_shards
from optplan.plan import SolveReport
from optplan.solvers.control.settings import Progress

TOPOLOGY = Topology(4, local_world_size=2)
TABLES = [
    Table("user", 1000, 64, pooling_factors=20),
    Table("item", 400, 32, pooling_factors=[1, 2.5]),
    Table("country", 10, 8),
]


class ComputeOnly(PerfModel):
    version = "2"

    def phases(self, shard):
        return {"compute": shard.fwd_compute + shard.bwd_compute}


class Doubled(CriticalPath):
    def phases(self, shard):
        return {name: 2 * times for name, times in super().phases(shard).items()}


def place(table, sharding_type="table_wise", ranks=(0,), topology=TOPOLOGY):
    kernel = "dense" if sharding_type == "data_parallel" else "fused"
    return Placement(
        table.name, sharding_type, kernel, make_shards(table, ShardingType(sharding_type), topology, ranks)
    )


def plan_of(tables=TABLES, topology=TOPOLOGY, options=None, **choices):
    """Each choice is a table's sharding type and the first rank of each piece. Other tables sit whole on rank 0."""
    placements = [place(table, *choices.get(table.name, ()), topology=topology) for table in tables]
    return Plan.from_placements(topology, tables, placements, **options or {})


def mixed_plan(**options):
    return plan_of(options=options, user=("column_wise", [3, 1]), item=("row_wise",), country=("data_parallel",))


def solved(plan, gap=0.5, termination="time_limit"):
    bound = plan.critical_path_ms / (1 + gap)
    history = (Progress(0.1, None, 0.0), Progress(0.5, plan.critical_path_ms, bound))
    return replace(plan, lower_bound_ms=bound, report=SolveReport("auto", 10.0, 0, 0.5, termination, history))
