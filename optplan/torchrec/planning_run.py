"""One run of the drop-in planner: which plan it returns, ours or TorchRec's, and what it tells the user."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torchrec.distributed.planner.types import PerfModel, PlannerError, ShardingOption
from torchrec.modules.embedding_tower import EmbeddingTowerCollection

from optplan.models.common.enums import Memory
from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound, OptplanError
from optplan.models.costs.checker import check
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.legality import check_legal
from optplan.plan import Plan, SolveReport
from optplan.planning.steps import answer
from optplan.planning.task import Task
from optplan.solvers.control.result import Termination
from optplan.store import PlanStore, Request
from optplan.store.replay import look_up
from optplan.torchrec.black_box import rated_by
from optplan.torchrec.convert.placements import as_planned, placement_of_option
from optplan.torchrec.convert.topologies import from_torchrec_topology
from optplan.torchrec.costs.costing import Costing, Inputs
from optplan.torchrec.deduplication import recommend_deduplication
from optplan.torchrec.errors import Unplannable, with_torchrec_advice
from optplan.torchrec.fallback.guessed_traffic import (
    KEPT,
    OURS,
    STORED,
    Outcome,
    covers,
    disclaimed,
    safer,
    stored_outcome,
)
from optplan.torchrec.fallback.stock_search import StockPlan, StockSearch
from optplan.torchrec.layout_changes import report_layout, shard_states
from optplan.torchrec.reading.default_traffic import Guesses
from optplan.torchrec.reading.model_tables import ModelTable
from optplan.torchrec.reading.safe_options import first_fault
from optplan.torchrec.reading.towers import is_a_choice
from optplan.torchrec.released_stores import released_plan

_STOCK = "torchrec"
_NO_PLAN_OF_OURS = (Unplannable, Infeasible, NoPlanFound)
_CALL = "planner = OptimalShardingPlanner(..., profile=profile)"
_ONE_HOT = "For a one-hot table, say so: ParameterConstraints(pooling_factors=[1.0])."


@dataclass(frozen=True)
class PlanningRun:
    """`found` has the tables as TorchRec lists them, and `costing` has them with only the options that are safe."""

    found: list[ModelTable]
    inputs: Inputs
    costing: Costing
    stock: StockSearch
    task: Task
    request: Request
    black_box: PerfModel | None
    store: PlanStore | None
    guesses: Guesses | None

    def result(self) -> tuple[Plan, Callable[[], list[ShardingOption]]]:
        """The plan, and a function that gives TorchRec's options for it."""
        task, costing = self.task, self.costing
        try:
            outcome = self._released() or (self._cautious(self.guesses) if self.guesses else self._ours(self.store))
        except _NO_PLAN_OF_OURS as error:
            outcome = self._last_resort(error)
        plan = disclaimed(outcome, self.guesses, _CALL, _ONE_HOT, stacklevel=4) if self.guesses else outcome.plan
        plan = plan if outcome.options else costing.explainable(plan)
        if task.previous or getattr(plan.report, "solver", None) != _STOCK:
            report_layout(plan, task.previous, costing.tables, task.keep_layout)
        recommend_deduplication(plan, costing.tables)
        return plan, outcome.options or partial(_options_of, plan, costing)

    def _released(self) -> Outcome | None:
        if self.store is None or self.costing.fault or look_up(self.store, self.task.model, self.request)[0]:
            return None
        released = released_plan(self.store, self.request, self.found, self.inputs)
        return Outcome(released[0], STORED, partial(_options_of, *released)) if released else None

    def _ours(self, store: PlanStore | None = None) -> Outcome:
        if self.costing.fault:
            raise self.costing.fault
        task = replace(self.task, has_towers=is_a_choice(self.found, self.task.model.job.replica))
        task = replace(task, shard_states=shard_states(self.costing.tables)) if task.keep_layout else task
        return Outcome(answer(rated_by(self.black_box, task) if self.black_box else task, store, self.request), OURS)

    def _cautious(self, guesses: Guesses) -> Outcome:
        """Keeps the plan that the job has had so far, unless enough is known to be sure of a better one."""
        model, previous = self.task.model, self.task.previous
        if self.store and (stored := stored_outcome(self.store, model, previous)):
            return stored
        usual = self._unchanged(previous) if previous else self._torchrecs()
        outcome = usual or self._ours()
        if usual and not guesses.nothing_is_known:
            with suppress(*_NO_PLAN_OF_OURS):
                outcome = safer(self._ours(), usual, guesses)
        if self.store and not self.costing.fault:
            with suppress(InvalidInput):  # the store holds only plans that pass the checker
                check(model, outcome.plan.placements)
                self.store.put(outcome.plan)
        return outcome

    def _unchanged(self, previous: Plan) -> Outcome | None:
        """The previous plan, if it still suits the job."""
        model = self.task.model
        if self.costing.fault or not covers(previous, model.job):
            return None
        placements = {name: as_planned(table, previous[name]) for name, table in self.costing.tables.items()}
        try:
            check_legal(model.job, list(placements.values()), model.has_other_kernels)
        except InvalidInput:
            return None
        plan = self.costing.priced(placements)
        return Outcome(plan, KEPT) if self._is_safe(plan) else None

    def _torchrecs(self) -> Outcome | None:
        """The plan of TorchRec's planner, or its best among the safe options if TorchRec would get that one wrong."""
        fault: object
        try:
            outcome = self._stock_outcome
            fault = self._fault(outcome.plan)
        except PlannerError as error:
            fault = error
        if fault:
            safe = {_choice(option) for table in self.costing.tables.values() for option in table.options}
            try:
                outcome = self._from_options(lambda: self.stock.best(lambda option: _choice(option) in safe))
            except PlannerError:
                return None
            outcome = outcome._replace(
                source=f"The plan is TorchRec's best among those that it runs correctly ({fault})"
            )
        return outcome if self._is_safe(outcome.plan) else None

    def _last_resort(self, error: OptplanError) -> Outcome:
        """A job that has a plan from TorchRec's planner keeps it, unless the ranks cannot hold it."""
        arguments = self.stock.arguments
        constraints = {table.name: table.constraints for table in self.found}
        error = with_torchrec_advice(error, arguments["topology"], self.inputs.reserved, constraints)
        if self.task.previous:
            raise error from None
        try:
            outcome = self._stock_outcome
        except PlannerError as theirs:
            raise error from theirs
        if not self._fits_the_hardware(outcome.plan):
            raise error from None
        fault = self._fault(outcome.plan)
        _warn_of_fallback(str(error) + (f"\nBeware of that plan: {fault}" if fault else ""), stacklevel=6)
        return outcome

    @cached_property
    def _stock_outcome(self) -> Outcome:
        return self._from_options(self.stock.best)

    def _from_options(self, search: Callable[[], StockPlan]) -> Outcome:
        started, (options, was_cut_short) = time.perf_counter(), search()
        ending = Termination.WORK_LIMIT if was_cut_short else Termination.FINISHED
        report = SolveReport(_STOCK, self.task.settings.time_limit, 0, time.perf_counter() - started, ending.value)
        source = "The plan is TorchRec's " + ("best within the work_limit" if was_cut_short else "own")
        return Outcome(replace(plan_of(options, self.costing), report=report), source, lambda: options)

    def _is_safe(self, plan: Plan) -> bool:
        return not self._fault(plan) and self._fits_the_hardware(plan)

    def _fault(self, plan: Plan) -> str | None:
        return first_fault(list(self.costing.tables.values()), plan.job, {name: plan[name] for name in plan})

    def _fits_the_hardware(self, plan: Plan) -> bool:
        """TorchRec counts less than FBGEMM allocates, and its jobs run as long as the reserved memory makes that up."""
        whole = from_torchrec_topology(self.stock.arguments["topology"])
        return all((np.reshape(plan.price.used[m], (plan.replicas, -1)) <= whole.capacity(m)).all() for m in Memory)


def plan_of(options: list[ShardingOption], costing: Costing) -> Plan:
    by_fqn = {option.fqn: option for option in options}
    tables = costing.tables.values()
    return costing.priced({table.name: placement_of_option(table, by_fqn[table.options[0].fqn]) for table in tables})


def ranks_to_keep(
    found: list[ModelTable], topology: Topology, previous: Plan | None, stock: StockSearch
) -> dict[str, int]:
    """A rank for each table whose tower must stay on its host.

    An `EmbeddingTowerCollection` returns its towers' outputs in the order of their hosts, so other hosts than those of
    TorchRec's planner would shuffle the inputs of the layers after it.
    """
    in_towers = [table for table in found if table.tower is not None]
    if previous:
        return {table.name: int(previous[table.name].shards.ranks[0]) for table in in_towers if table.name in previous}
    ordered = [table for table in in_towers if isinstance(table.module, EmbeddingTowerCollection)]
    if ordered and topology.world_size > topology.ranks_per_pod:
        with suppress(PlannerError):
            ranks = {option.fqn: option.shards[0].rank for option in stock.best().options}
            return {table.name: ranks[table.options[0].fqn] for table in ordered}
    return {}


def left_to_torchrec(stock: StockSearch, error: Unplannable) -> list[ShardingOption]:
    """For a model that optplan cannot even describe."""
    try:
        options = stock.best().options
    except PlannerError as theirs:
        both = dict.fromkeys(map(str, (error, theirs)))
        raise InvalidInput("\nTorchRec's planner has no plan either: ".join(both)) from theirs
    _warn_of_fallback(str(error), stacklevel=5)
    return options


def _warn_of_fallback(reason: str, stacklevel: int) -> None:
    message = f"optplan has no plan for this job, so it returns TorchRec's own, and claims no gap: {reason}"
    warnings.warn(message, stacklevel=stacklevel)


def _options_of(plan: Plan, costing: Costing) -> list[ShardingOption]:
    return costing.options([plan[name] for name in costing.tables])


def _choice(option: ShardingOption) -> tuple[str, str, str]:
    return option.fqn, option.sharding_type, option.compute_kernel
