"""One run of the drop-in planner: which plan it returns, ours or TorchRec's, and what it tells the user."""

import copy
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from torchrec.distributed.planner.types import PerfModel, PlannerError, ShardingOption
from torchrec.modules.embedding_tower import EmbeddingTowerCollection

from optplan.models.common.enums import Memory
from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound, OptplanError
from optplan.models.costs.checker import check
from optplan.models.costs.cost_model import CostModel
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.legality import check_legal
from optplan.plan import Plan, SolveReport
from optplan.planning.keep_layout import plan_keeping_layout
from optplan.planning.options import plan_with_options
from optplan.solvers.control.result import Termination
from optplan.solvers.control.settings import Settings
from optplan.store import PlanStore, Request
from optplan.store.replay import look_up, replay_or_solve
from optplan.torchrec.convert.placements import as_planned, placement_of_option
from optplan.torchrec.convert.topologies import from_torchrec_topology
from optplan.torchrec.costs.costing import Costing, Inputs
from optplan.torchrec.deduplication import recommend_deduplication
from optplan.torchrec.errors import Unplannable, with_torchrec_advice
from optplan.torchrec.fallback.scenarios import is_never_slower
from optplan.torchrec.fallback.stock_search import StockPlan, StockSearch
from optplan.torchrec.fallback.unproved import stored_plan, without_bound
from optplan.torchrec.layout_changes import report_layout, shard_states
from optplan.torchrec.reading.default_traffic import DefaultTrafficWarning, Guesses
from optplan.torchrec.reading.model_tables import ModelTable
from optplan.torchrec.reading.safe_options import first_fault
from optplan.torchrec.reading.towers import is_a_choice
from optplan.torchrec.released_stores import released_plan

_STOCK = "torchrec"
_TOWER_BOUND_SHARE = 0.25


class Outcome(NamedTuple):
    """A plan, TorchRec's options for it, and a clause that says whose it is."""

    plan: Plan
    options: Callable[[], list[ShardingOption]]
    source: str


@dataclass(frozen=True)
class PlanningRun:
    """`found` has the tables as TorchRec lists them, and `costing` has them with only the options that are safe."""

    found: list[ModelTable]
    inputs: Inputs
    costing: Costing
    stock: StockSearch
    settings: Settings
    request: Request
    black_box: PerfModel | None
    store: PlanStore | None
    previous: Plan | None
    max_moved: int | None
    keep_layout: bool
    guesses: Guesses | None

    def outcome(self) -> Outcome:
        try:
            outcome = self._released() or (self._cautious(self.guesses) if self.guesses else self._ours(self.store))
        except (Unplannable, Infeasible, NoPlanFound) as error:
            outcome = self._last_resort(error)
        if self.guesses:
            call = "planner = OptimalShardingPlanner(..., profile=profile)"
            one_hot = "For a one-hot table, say so: ParameterConstraints(pooling_factors=[1.0])."
            message = self.guesses.message(len(self.found), outcome.source, call, one_hot)
            warnings.warn(message, DefaultTrafficWarning, stacklevel=4)
            outcome = outcome._replace(plan=without_bound(outcome.plan))
        if self.previous or getattr(outcome.plan.report, "solver", None) != _STOCK:
            report_layout(outcome.plan, self.previous, self.costing.tables, self.keep_layout)
        recommend_deduplication(outcome.plan, self.costing.tables)
        return outcome

    def _ours(self, store: PlanStore | None = None) -> Outcome:
        if self.costing.fault:
            raise self.costing.fault
        plan = replay_or_solve(store, self.costing.model, self.request, self._search) if store else self._search(None)
        return _outcome(plan, self.costing, "The plan is for these guesses")

    def _search(self, start: Plan | None) -> Plan:
        # The solvers take a while to import, and a replay needs none.
        from optplan.planning.plan_job import plan_job
        from optplan.torchrec.black_box import best_rated

        model, settings = self.costing.model, self.settings
        search: Callable[..., Plan] = partial(best_rated, self.black_box) if self.black_box else plan_job
        if self.keep_layout:
            search = partial(plan_keeping_layout, search, states=shard_states(self.costing.tables))
        search = partial(search, previous=self.previous, max_moved=self.max_moved)
        if not is_a_choice(self.found, model.job.replica):
            return (
                search(model, settings, start=start)
                if self.black_box
                else plan_with_options(search, model, settings, start)
            )
        # The towers' hosts were chosen beforehand, so only a job without them proves anything.
        bound = plan_job(_on_any_ranks(model), settings.part(_TOWER_BOUND_SHARE)).lower_bound_ms
        try:
            plan = search(model, settings.part(1 - _TOWER_BOUND_SHARE), start=start)
        except Infeasible as error:
            raise NoPlanFound(f"on the hosts that optplan chose for the towers, {error}") from None
        return replace(plan, lower_bound_ms=min(bound, plan.critical_path_ms))

    def _cautious(self, guesses: Guesses) -> Outcome:
        """Keeps the plan that the job has had so far, unless enough is known to be sure of a better one."""
        if self.store and self.previous is None and (stored := stored_plan(self.store, self.costing.model)):
            return _outcome(stored, self.costing, "The plan is the store's")
        outcome = baseline = self._unchanged() if self.previous else self._torchrecs()
        if baseline is None or not guesses.nothing_is_known:
            try:
                ours = self._ours()
                if baseline is None or is_never_slower(ours.plan, baseline.plan, guesses):
                    outcome = ours
            except (Unplannable, Infeasible, NoPlanFound):
                if baseline is None:
                    raise
        assert outcome
        if self.store and not self.costing.fault:
            with suppress(InvalidInput):  # the store holds only plans that pass the checker
                check(self.costing.model, outcome.plan.placements)
                self.store.put(outcome.plan)
        return outcome

    def _released(self) -> Outcome | None:
        if self.store is None or self.costing.fault or self._is_stored():
            return None
        released = released_plan(self.store, self.request, self.found, self.inputs)
        return _outcome(*released, "The plan is the store's") if released else None

    def _is_stored(self) -> bool:
        return bool(self.store and look_up(self.store, self.costing.model, self.request)[0])

    def _unchanged(self) -> Outcome | None:
        """The previous plan, if it still suits the job."""
        previous, tables, job = self.previous, self.costing.tables, self.costing.model.job
        if self.costing.fault or not previous or not all(name in previous for name in tables):
            return None
        placements = {name: as_planned(table, previous[name]) for name, table in tables.items()}
        try:
            check_legal(job, list(placements.values()), self.costing.model.has_other_kernels)
        except InvalidInput:
            return None
        plan = self.costing.priced(placements)
        was_here = (previous.replicas, previous.job.topology.world_size) == (job.replica_count, job.topology.world_size)
        if not was_here or self._fault(plan) or not self._fits_the_hardware(plan):
            return None
        return _outcome(plan, self.costing, "The previous plan is kept")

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
        return outcome if not self._fault(outcome.plan) and self._fits_the_hardware(outcome.plan) else None

    def _last_resort(self, error: OptplanError) -> Outcome:
        """A job that has a plan from TorchRec's planner keeps it, unless the ranks cannot hold it."""
        arguments = self.stock.arguments
        constraints = {table.name: table.constraints for table in self.found}
        error = with_torchrec_advice(error, arguments["topology"], self.inputs.reserved, constraints)
        if self.previous:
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
        report = SolveReport(_STOCK, self.settings.time_limit, 0, time.perf_counter() - started, ending.value)
        source = "The plan is TorchRec's " + ("best within the work_limit" if was_cut_short else "own")
        return Outcome(replace(plan_of(options, self.costing), report=report), lambda: options, source)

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


def _outcome(plan: Plan, costing: Costing, source: str) -> Outcome:
    return Outcome(costing.explainable(plan), lambda: costing.options([plan[name] for name in costing.tables]), source)


def _choice(option: ShardingOption) -> tuple[str, str, str]:
    return option.fqn, option.sharding_type, option.compute_kernel


def _on_any_ranks(model: CostModel) -> CostModel:
    relaxed, constraints = copy.copy(model), model.job.constraints
    relaxed.job = model.job.but(constraints={name: replace(each, ranks=None) for name, each in constraints.items()})
    return relaxed
