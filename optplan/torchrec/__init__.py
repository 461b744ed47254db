"""optplan inside a TorchRec job: a drop-in planner, the runtime, serving, and plans and checkpoints that convert."""

from optplan.torchrec import versions  # noqa: F401
from optplan.torchrec.checkpoints.calls import load_checkpoint, save_checkpoint
from optplan.torchrec.convert.export import dmp_collection_arguments, to_sharding_plan
from optplan.torchrec.convert.job_model import JobModel
from optplan.torchrec.layout_changes import CheckpointWarning
from optplan.torchrec.planner import OptimalShardingPlanner
from optplan.torchrec.profiling import profile_batches
from optplan.torchrec.reading.default_traffic import DefaultTrafficWarning
from optplan.torchrec.served import serve
from optplan.torchrec.sharded.shard import shard
from optplan.torchrec.stock import stock_plan

__all__ = [
    "CheckpointWarning",
    "DefaultTrafficWarning",
    "JobModel",
    "OptimalShardingPlanner",
    "dmp_collection_arguments",
    "load_checkpoint",
    "profile_batches",
    "save_checkpoint",
    "serve",
    "shard",
    "stock_plan",
    "to_sharding_plan",
]
