"""What is to be planned, as each step of planning hands it to the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optplan.models.costs.cost_model import CostModel
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan, Status
from optplan.planning.layouts import ShardState
from optplan.solvers.control.result import Termination
from optplan.solvers.control.settings import Settings
from optplan.store import Request

Rating = Callable[[Sequence[Placement]], float]

_SECONDS_PER_TABLE, _SECONDS_PER_SHARD = 1e-4, 1e-7


def pricing_seconds(job: Job) -> float:
    """About how long it takes to decode and check a plan, which a time limit must leave room for."""
    return len(job.tables) * (_SECONDS_PER_TABLE + _SECONDS_PER_SHARD * job.replica.world_size)


@dataclass(frozen=True)
class Task:
    """A job with its costs and candidates, and what is asked of its plan.

    Attributes:
        shard_states: For `keep_layout`, where tables have an optimizer that is not one of ours.
        has_towers: Some tables' `ranks` constraints are not the user's, but were chosen for their towers.
        rating: Rates whole plans for the greedy solver, in place of their critical path. Lower is better.
        variants: Models of the same job with fewer candidates, in which a rating gets a search each.
        start: A plan for the same job. The result is no worse, unless that has a last resort that it can do without.
        patience: The part of its time after which a solve that has found no plan gives up.
        time_left: The part of the time limit that it really has. The limit still sizes its steps, so that they repeat.
        is_survey: Only the fastest plan is wanted, even if the job balances memory.
    """

    model: CostModel
    settings: Settings
    previous: Plan | None = None
    max_moved: int | None = None
    keep_layout: bool = False
    shard_states: Mapping[str, ShardState] | None = None
    has_towers: bool = False
    rating: Rating | None = None
    variants: tuple[CostModel, ...] = ()
    start: Plan | None = None
    patience: float = 1.0
    time_left: float = 1.0
    is_survey: bool = False

    @property
    def request(self) -> Request:
        """What a store notes of this search."""
        by_name = self.model.job.features_by_name
        return Request.of(self.settings, self.previous, self.max_moved, self.keep_layout, by_name)

    @property
    def balances(self) -> bool:
        """Whether a stage lowers the peak memory. Under a rating, the greedy solver does that itself."""
        return self.model.job.balance_memory and not (self.rating or self.is_survey)

    def part(self, share: float, **changes: Any) -> "Task":
        """The task with this share of the time and the work, and these other changes."""
        return replace(self, settings=self.settings.part(share), **changes)

    def reported(self, plan: Plan, seconds: float, **changes: Any) -> Plan:
        """The plan with a report of the whole task. A part's proof counts only if the plan is optimal in the end."""
        assert plan.report is not None
        report = replace(plan.report, time_limit=self.settings.time_limit, seconds=seconds, **changes)
        if report.termination == Termination.PROOF and plan.status is not Status.OPTIMAL:
            report = replace(report, termination=Termination.FINISHED.value)
        return replace(plan, report=report)
