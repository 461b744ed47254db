"""Shards a recommendation model's embedding tables over a cluster, with a proof of how good the plan is."""

from optplan import examples, plots, released_pickles
from optplan.analysis.difference import diff
from optplan.display.report import as_page
from optplan.files import read_job, read_tables
from optplan.models.common.enums import ComputeKernel, Optimizer, ShardingType
from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound, OptplanError, PlanMismatch, StorageError
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement, Shard
from optplan.models.step.perf_models import BusiestRank, CriticalPath, PerfModel, ShardTimes
from optplan.plan import Plan
from optplan.planning.capacity import sweep
from optplan.planning.comparison import Comparison, compare
from optplan.planning.optimize import optimize
from optplan.planning.sizing import size_tables
from optplan.store import PlanStore

__all__ = [
    "BusiestRank",
    "Comparison",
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
    "StorageError",
    "Table",
    "Topology",
    "as_page",
    "compare",
    "diff",
    "examples",
    "optimize",
    "plots",
    "read_job",
    "read_tables",
    "size_tables",
    "sweep",
]

released_pickles.install()
