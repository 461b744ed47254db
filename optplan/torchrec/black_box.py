"""Planning for a TorchRec `PerfModel`, which can only rate whole plans."""

from dataclasses import replace

from torchrec.distributed.planner.types import PerfModel

from optplan.models.common.enums import ShardingType
from optplan.planning.task import Task
from optplan.torchrec.costs.enumerator_model import EnumeratorModel


def rated_by(model: PerfModel, task: Task) -> Task:
    """The task with the model as its rating. Unless it is a replan, each sharding type alone gets a search too."""
    costs = task.model
    assert isinstance(costs, EnumeratorModel)
    offered = {kind for allowed in costs.job.constraints.values() for kind in allowed.sharding_types or ()}
    alone = [kind for kind in ShardingType if kind in offered and len(offered) > 1 and not task.previous]
    variants = tuple(map(costs.preferring, alone))
    return replace(task, rating=lambda placements: model.rate(costs.options(placements)), variants=variants)
