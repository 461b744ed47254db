"""Runs TorchRec's planner on the drop-in's own arguments, or on a job."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology, planners
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.types import Enumerator, PlannerError, PlannerErrorType, ShardingOption
from torchrec.distributed.planner.utils import sharder_name

from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement
from optplan.torchrec.convert.job_model import JobModel, placements_of
from optplan.torchrec.costs.estimates import estimate
from optplan.torchrec.fallback.proposer import PruningProposer
from optplan.torchrec.reading.model_tables import is_standard, uncosted_options

DEFAULT_WORK = 10.0


class StockPlan(NamedTuple):
    options: list[ShardingOption]
    was_cut_short: bool


@dataclass(frozen=True)
class StockSearch:
    """`arguments` are the other keywords of `EmbeddingShardingPlanner` that bear on its plan.

    `work` bounds its default search, which needs that much only for thousands of tables.
    """

    module: nn.Module
    sharders: list[Any]
    enumerator: Enumerator
    reserved: Topology
    arguments: Mapping[str, Any]
    work: float

    def best(self, allows: Callable[[ShardingOption], bool] | None = None) -> StockPlan:
        """The plan that TorchRec's planner makes, of the options that are allowed. It may raise `PlannerError`."""
        enumerator, arguments = copy.copy(self.enumerator), dict(self.arguments)
        enumerator.enumerate = lambda module, sharders: self._search_space(allows)
        rating = arguments["performance_model"]
        if not arguments["proposer"] and (rating is None or type(rating) is NoopPerfModel):
            arguments["proposer"] = PruningProposer(self.reserved, self.work)
        planner = EmbeddingShardingPlanner(**arguments, enumerator=enumerator, stats=NoopEmbeddingStats())
        try:
            with quiet_log():
                planner.plan(self.module, self.sharders)
        except (RuntimeError, ValueError, AssertionError) as error:  # how its enumerator and estimators refuse a job
            raise PlannerError(str(error), PlannerErrorType.INPUT_VALIDATION) from error
        return StockPlan(planner._best_plan or [], getattr(arguments["proposer"], "was_cut_short", False))

    def _search_space(self, allows: Callable[[ShardingOption], bool] | None) -> list[ShardingOption]:
        """Order breaks ties. Before 1.9 TorchRec takes it from a set, so that its plan can change with each start."""
        if is_standard(self.enumerator):
            options = list(filter(allows, uncosted_options(self.module, self.sharders, self.enumerator)))
            estimate(self.enumerator, options)
        else:
            options = list(filter(allows, self.enumerator.enumerate(self.module, self.sharders)))
        device = self.reserved.compute_device
        types = {sharder_name(sharder.module_type): sharder.sharding_types(device) for sharder in self.sharders}
        tables = {fqn: index for index, fqn in enumerate(dict.fromkeys(option.fqn for option in options))}

        def place(option: ShardingOption) -> tuple[int, int, str]:
            offered = [*types.get(option.module_type_key, ()), option.sharding_type]
            return tables[option.fqn], offered.index(option.sharding_type), option.compute_kernel

        return sorted(options, key=place)


def stock_placements(job: Job) -> tuple[Placement, ...]:
    """TorchRec's plan for a job, which is the same at every start. It may raise `PlannerError`."""
    model = JobModel(job)
    arguments, sharders = model.planner_arguments(), model.sharders()
    topology, constraints = arguments["topology"], arguments["constraints"]
    reserved = arguments["storage_reservation"].reserve(topology, job.batch_size, model, sharders, constraints)
    enumerator = EmbeddingEnumerator(topology, job.batch_size, constraints)
    arguments |= {"proposer": None, "performance_model": None}
    options = StockSearch(model, sharders, enumerator, reserved, arguments, DEFAULT_WORK).best().options
    return placements_of(planners.to_sharding_plan(options, topology), job)


@contextmanager
def quiet_log() -> Iterator[None]:
    """TorchRec warns of every data-parallel table that it has no sharding spec, which none has."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Sharding spec not found")

    logging.root.addFilter(is_news)
    try:
        yield
    finally:
        logging.root.removeFilter(is_news)
