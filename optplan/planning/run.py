"""What the stages of planning one job share: the clock, the solver and the checker."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from optplan.models.common.enums import Runtime
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.costs.checker import check
from optplan.models.encoding.encoding import Encoding, with_plainest_types
from optplan.models.problem.problem import Assignment
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan
from optplan.planning.last_resorts import offloading_candidates
from optplan.planning.task import Task, pricing_seconds
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.result import Result
from optplan.solvers.heuristics.bring_back import needless
from optplan.solvers.solve import solve


class Run:
    """A stage of a run goes from `begin` to `end`, which are fractions of it, and starts sooner if it can.

    Attributes:
        patience: The part of its time after which a solve that has found no plan gives up.
        uneven_rows: Whether the plan may split rows in ways that TorchRec cannot run.
        checking: The seconds that it takes to decode and check a plan.
        set_aside: The seconds that later stages need before they can search.
    """

    def __init__(self, task: Task) -> None:
        model, settings = task.model, task.settings
        self.model, self.settings, self.rating, self.patience = model, settings, task.rating, task.patience
        self.job = job = model.job
        self.uneven_rows = job.runtime is Runtime.OPTPLAN
        self.work = settings.work_limit or settings.time_limit
        self._time_limit = settings.time_limit * task.time_left
        self.started, self.set_aside = time.perf_counter(), 0.0
        self.checking = pricing_seconds(job)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def solve(
        self, encoded: Encoding, begin: float, end: float, start: Assignment | None, patience: float = 1.0
    ) -> Result:
        settings = self.settings
        if rate := self.rating:
            settings = replace(settings, rating=lambda found: rate(self._placements(encoded, found)))
        part = settings.part(end - begin)
        unused = needless(encoded.problem, offloading_candidates(encoded))
        spent = part.time_limit - (self._last_second(end) - self.seconds)
        return solve(
            encoded.problem, part, start=start, spent=spent, patience=patience * self.patience, needless=unused
        )

    def budget(self, begin: float, end: float) -> Budget:
        deadline = math.inf if self.settings.work_limit else self.started + self._last_second(end)
        return Budget((end - begin) * self.work, deadline)

    def checked(self, encoded: Encoding, assignment: Assignment) -> Plan:
        placements = self._placements(encoded, assignment)
        try:
            price = check(self.model, placements)
        except InvalidInput as fault:
            raise OptplanError(f"the solver's plan failed its check, which is a fault in optplan: {fault}") from fault
        # A plainer type may join two collectives, and only that may lower the price.
        objective = encoded.problem.objective(assignment)
        is_lower = price.critical_path_ms < objective * (1 - 1e-7)
        joined = is_lower and self._collectives(placements) < self._collectives(encoded.decode(assignment))
        if not (joined or math.isclose(price.critical_path_ms, objective, rel_tol=1e-7)):
            raise OptplanError(
                f"the solver rated its plan {objective} ms and the checker {price.critical_path_ms} ms. "
                "A perf model must give each shard a time that depends on that shard alone."
            )
        return Plan(self.job, placements, price)

    def if_still_legal(self, previous: Plan) -> Plan | None:
        """The placements of another job's plan as a plan for this job, if they are one."""
        if previous.replicas != self.job.replica_count:
            return None
        placements = tuple(previous[table.name] for table in self.job.tables if table.name in previous)
        try:
            plan = Plan(self.job, placements, check(self.model, placements))
        except InvalidInput:
            return None
        return plan if self.model.allows(placements) else None

    def _last_second(self, end: float) -> float:
        return end * (self._time_limit - self.set_aside) - self.checking

    def _placements(self, encoded: Encoding, assignment: Assignment) -> tuple[Placement, ...]:
        return tuple(with_plainest_types(self.model, encoded.decode(assignment)))

    def _collectives(self, placements: Sequence[Placement]) -> int:
        return len({(self.job.table(each.table).module, each.sharding_type) for each in placements})
