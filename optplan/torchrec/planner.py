"""The drop-in for TorchRec's `EmbeddingShardingPlanner`."""

import gc
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology, planners
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.types import Enumerator, PlanDebugStats, ShardingOption, StorageReservation
from torchrec.distributed.planner.types import PerfModel as TorchRecPerfModel
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.common.units import Amount
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.pricing import price
from optplan.models.inputs.profile import Profile
from optplan.models.problem.moves import move_budget
from optplan.models.sharding.placement import Placement
from optplan.models.step.perf_models import BusiestRank, PerfModel, as_perf_model
from optplan.plan import Plan
from optplan.planning.keep_layout import checked_keep_layout, plan_keeping_layout
from optplan.solvers.control.settings import Settings, Solver
from optplan.store import PlanStore, Request
from optplan.store.replay import cost_model_for, replay_or_solve
from optplan.torchrec.collective import on_first_rank
from optplan.torchrec.convert.sharding_plans import current_placements, earlier_plan
from optplan.torchrec.convert.topologies import from_torchrec_topology
from optplan.torchrec.costs.enumerator_model import EnumeratorModel, estimated_options
from optplan.torchrec.errors import as_planner_errors
from optplan.torchrec.layout_changes import report_layout, shard_states
from optplan.torchrec.reading.default_traffic import warn_of_default_traffic
from optplan.torchrec.reading.describe import describe_job, is_modelled
from optplan.torchrec.reading.model_tables import ModelTable, find_tables
from optplan.torchrec.reading.safe_options import with_safe_options

logger = logging.getLogger(__name__)

_LEAST_SHARE_FOR_SEARCH = 0.5  # of the time limit, however long TorchRec takes to cost the options


class _Costs(NamedTuple):
    """A TorchRec model as a job: its cost model, its tables by name, and TorchRec's options for any placements."""

    model: CostModel
    tables: dict[str, ModelTable]
    options: Callable[[Sequence[Placement]], list[ShardingOption]]


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Each full collection walks all of torch's objects, and making many small records would set off several."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class OptimalShardingPlanner(EmbeddingShardingPlanner):
    """Takes `EmbeddingShardingPlanner`'s arguments, and finds the plan with the shortest critical path.

    After planning, `last_plan` is the result as an `optplan.Plan`, with its lower bound.

    Args:
        performance_model: One of ours, or a TorchRec `PerfModel`, which the greedy solver uses as a black box.
        timeout_seconds: Caps `time_limit`.
        solver: "auto", "greedy", "lp" or "cpsat".
        time_limit: Seconds.
        work_limit: Replaces the clock with a fixed amount of work, so that the plan is the same on any machine.
        store: Replays the plan that it holds for these inputs, or else keeps the new one.
        previous: The plan in use: ours, the path of one, or a `ShardingPlan`. The result moves least from it, among
            those within 2% of the best.
        max_moved: With `previous`: the result is the best plan that moves at most this, such as "10 GiB".
        keep_layout: With `previous`: each table keeps its checkpoint's keys and shapes. It prints what that costs.
        profile: Measured traffic, or the path of its file. It replaces the constraints' pooling factors.
        cost_model, pipelined, dense_ms: As for `optplan.optimize`.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        enumerator: Enumerator | None = None,
        storage_reservation: StorageReservation | None = None,
        proposer: Any = None,
        partitioner: Any = None,
        performance_model: TorchRecPerfModel | PerfModel | str | None = None,
        stats: Any = None,
        constraints: dict[str, ParameterConstraints] | None = None,
        debug: bool = True,
        callbacks: Any = None,
        timeout_seconds: int | None = None,
        plan_loader: Any = None,
        *,
        solver: str = "auto",
        time_limit: float = 10.0,
        seed: int = 0,
        work_limit: float | None = None,
        store: PlanStore | FilePath | None = None,
        previous: Plan | ShardingPlan | FilePath | None = None,
        max_moved: Amount | None = None,
        keep_layout: bool = False,
        profile: Profile | FilePath | None = None,
        cost_model: str | None = None,
        pipelined: bool = False,
        dense_ms: float = 0.0,
    ) -> None:
        super().__init__(
            topology=topology,
            batch_size=batch_size,
            enumerator=enumerator,
            storage_reservation=storage_reservation,
            stats=stats,
            constraints=constraints,
            debug=debug,
            callbacks=callbacks,
            timeout_seconds=timeout_seconds,
            plan_loader=plan_loader,
        )
        for name, setting in (("proposer", proposer), ("partitioner", partitioner)):
            if setting:
                warnings.warn(f"{name} is ignored: optplan's solver chooses and places the shards", stacklevel=2)
        if type(performance_model) is NoopPerfModel:
            performance_model = BusiestRank()  # the same rating, in a form that every solver can use
        self._black_box = performance_model if hasattr(performance_model, "rate") else None
        with as_planner_errors():
            self._objective = as_perf_model(None if self._black_box else performance_model)
            self._settings = self._checked(Settings(solver, time_limit, seed, work_limit))
            self._max_moved = move_budget(previous, max_moved)
            self._keep_layout = checked_keep_layout(keep_layout, previous)
        # Files are opened when planning starts, so that only rank 0 needs them.
        self._store, self._previous, self._profile = store, previous, profile
        self._job_options = {"cost_model": cost_model, "pipelined": pipelined, "dense_ms": dense_ms}
        self._has_own_enumerator = enumerator is not None
        self._guessed_batch_size = None if batch_size or self._has_own_enumerator else self._batch_size
        self.last_plan: Plan | None = None

    def collective_plan(
        self, module: nn.Module, sharders: Sequence[Any] | None = None, pg: dist.ProcessGroup | None = None
    ) -> ShardingPlan:
        """Plans on the group's first rank. Every rank gets the plan, or the error."""
        if pg is None and not dist.is_initialized():
            with as_planner_errors():
                raise InvalidInput("collective_plan needs a process group; call init_process_group, or use plan")
        group = dist.group.WORLD if pg is None else pg
        sharding_plan, self.last_plan = on_first_rank(group, lambda: (self.plan(module, sharders), self.last_plan))  # type: ignore[arg-type]
        return sharding_plan

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> ShardingPlan:
        """Errors that it raises on purpose are both TorchRec's `PlannerError` and an `OptplanError`."""
        started = time.perf_counter()
        sharders = get_default_sharders() if sharders is None else list(sharders)
        self.last_plan = None
        if self.plan_loader is not None and self.plan_loader.load():
            return super().plan(module, sharders)
        with as_planner_errors():
            costs = self._costs(module, sharders)
            if costs is None:
                return ShardingPlan({})
            warn_of_default_traffic(list(costs.tables.values()), self._guessed_batch_size)
            self.last_plan = self._solve(costs, time.perf_counter() - started)
            logger.info("%r", self.last_plan)
        with _garbage_collection_paused():
            options = costs.options([self.last_plan[name] for name in costs.tables])
            return self._finish(options, module, sharders, started)

    def from_sharding_plan(
        self, sharding_plan: ShardingPlan, module: nn.Module, sharders: Sequence[Any] | None = None
    ) -> Plan:
        """A TorchRec plan as one of ours, priced as this planner's own would be, whether or not it fits."""
        with as_planner_errors():
            costs = self._costs(module, get_default_sharders() if sharders is None else list(sharders))
            if costs is None:
                raise InvalidInput("these sharders find no tables in the module")
            placements = current_placements(sharding_plan, costs.model.job, costs.tables)
            return Plan(costs.model.job, tuple(placements), price(costs.model, placements))

    def _checked(self, settings: Settings) -> Settings:
        if self._black_box and settings.solver not in (Solver.AUTO, Solver.GREEDY):
            raise InvalidInput(
                f"solver {settings.solver} cannot see inside a TorchRec PerfModel; "
                'use solver="greedy", or write the model as an optplan.PerfModel'
            )
        time_limit = min(settings.time_limit, self._timeout_seconds or settings.time_limit)
        return replace(settings, solver=Solver.GREEDY if self._black_box else settings.solver, time_limit=time_limit)

    @_garbage_collection_paused()
    def _costs(self, module: nn.Module, sharders: list[Any]) -> _Costs | None:
        reserved = self._storage_reservation.reserve(
            topology=self._topology,
            batch_size=self._batch_size,
            module=module,
            sharders=sharders,
            constraints=self._constraints,
        )
        profile = self._profile if isinstance(self._profile, Profile | None) else Profile.load(self._profile)
        tables = find_tables(module, sharders, self._enumerator, self._constraints, profile)
        if not tables:
            return None
        topology = from_torchrec_topology(reserved)
        tables = with_safe_options(tables, topology)
        job = describe_job(tables, topology, perf_model=self._objective, profile=profile, **self._job_options)
        by_name = {table.name: table for table in tables}
        if not (self._black_box or self._has_own_enumerator) and is_modelled(tables, reserved, sharders):
            ours = cost_model_for(self._opened_store(), job)
            ours.tries_distinct_rows = False  # TorchRec cannot choose an exchange for each table
            return _Costs(
                ours,
                by_name,
                partial(estimated_options, by_name, self._enumerator),
            )
        rated_by = type(self._black_box).__qualname__ if self._black_box else ""
        model = EnumeratorModel(job.naming(None), by_name, self._enumerator, rated_by)
        return _Costs(model, by_name, model.options)

    def _solve(self, costs: _Costs, seconds_spent: float) -> Plan:
        previous, limit = self._previous_plan(costs), self._settings.time_limit
        settings = replace(self._settings, time_limit=max(limit - seconds_spent, limit * _LEAST_SHARE_FOR_SEARCH))

        def solve(start: Plan | None) -> Plan:
            # The solvers take a while to import, and a replay needs none.
            from optplan.planning.plan_job import plan_job
            from optplan.torchrec.black_box import best_rated

            options: dict[str, Any] = {"start": start, "previous": previous, "max_moved": self._max_moved}
            search: Callable[..., Plan] = partial(best_rated, self._black_box) if self._black_box else plan_job
            if self._keep_layout:
                search = partial(plan_keeping_layout, search, states=shard_states(costs.tables))
            return search(costs.model, settings, **options)

        store, request = self._opened_store(), Request.of(self._settings, previous, self._max_moved, self._keep_layout)
        plan = solve(None) if store is None else replay_or_solve(store, costs.model, request, solve)
        report_layout(plan, previous, costs.tables, self._keep_layout)
        return plan

    def _opened_store(self) -> PlanStore | None:
        return self._store if isinstance(self._store, PlanStore | None) else PlanStore(self._store)

    def _previous_plan(self, costs: _Costs) -> Plan | None:
        if isinstance(self._previous, ShardingPlan):
            return earlier_plan(self._previous, costs.model.job, costs.tables)
        if isinstance(self._previous, str | os.PathLike):
            return Plan.load(self._previous)
        if not isinstance(self._previous, Plan | None):
            raise InvalidInput(
                f"previous must be a Plan, a ShardingPlan or a path, not {type(self._previous).__name__}"
            )
        return self._previous

    def _finish(
        self, options: list[ShardingOption], module: nn.Module, sharders: list[Any], started: float
    ) -> ShardingPlan:
        for callback in self._callbacks:
            options = callback(options)
        self._best_plan = options
        sharding_plan = planners.to_sharding_plan(options, self._topology)
        for stats in self._stats:
            stats.log(
                sharding_plan=sharding_plan,
                topology=self._topology,
                batch_size=self._batch_size,
                storage_reservation=self._storage_reservation,
                num_proposals=1,
                num_plans=1,
                run_time=time.perf_counter() - started,
                best_plan=options,
                constraints=self._constraints,
                enumerator=self._enumerator,
                sharders=sharders,
                debug=self._debug,
                debug_stats=PlanDebugStats(planner_type=type(self).__name__, timeout_seconds=self._timeout_seconds),
            )
        planners.validate_modules_inclusion_in_sharding_plan(sharding_plan, module, sharders)
        planners.validate_compute_kernels(options)
        return sharding_plan
