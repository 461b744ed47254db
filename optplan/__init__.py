"""Shards a recommendation model's embedding tables over a cluster, with a proof of how good the plan is."""

from optplan import examples, plots
from optplan.api import optimize
from optplan.comparison import compare
from optplan.difference import diff
from optplan.files import read_job, read_tables
from optplan.models.constraints import Constraints
from optplan.models.enums import ComputeKernel, Optimizer, ShardingType
from optplan.models.errors import Infeasible, InvalidInput, NoPlanFound, OptplanError, PlanMismatch
from optplan.models.perf_models import BusiestRank, CriticalPath, PerfModel, ShardTimes
from optplan.models.placement import Placement, Shard
from optplan.models.profile import Profile
from optplan.models.table import Table
from optplan.models.topology import Topology
from optplan.plan import Plan
from optplan.store import PlanStore

__all__ = [
    "BusiestRank",
    "ComputeKernel",
    "Constraints",
    "CriticalPath",
    "Infeasible",
    "InvalidInput",
    "NoPlanFound",
    "Optimizer",
    "OptplanError",
    "PerfModel",
    "Placement",
    "Plan",
    "PlanMismatch",
    "PlanStore",
    "Profile",
    "Shard",
    "ShardTimes",
    "ShardingType",
    "Table",
    "Topology",
    "compare",
    "diff",
    "examples",
    "optimize",
    "plots",
    "read_job",
    "read_tables",
]
