"""The drop-in for TorchRec's `EmbeddingShardingPlanner`."""

import gc
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, planners, types
from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.proposers import EmbeddingOffloadScaleupProposer
from torchrec.distributed.planner.types import Enumerator, ShardingOption, StorageReservation
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import DEFAULT_GAP_LIMIT
from optplan.models.common.text_files import FilePath
from optplan.models.common.units import Amount
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.topology import Topology
from optplan.models.problem.moves import move_budget
from optplan.models.step.perf_models import BusiestRank, PerfModel, as_perf_model
from optplan.plan import Plan
from optplan.planning.layouts import checked_keep_layout
from optplan.planning.task import Task
from optplan.runtime.agreement import on_first_rank
from optplan.solvers.control.settings import Settings, Solver
from optplan.store import PlanStore
from optplan.store.replay import as_store
from optplan.torchrec.convert.cluster import Cluster
from optplan.torchrec.convert.sharding_plans import current_placements, previous_plan
from optplan.torchrec.costs.costing import Inputs, costing_of
from optplan.torchrec.errors import Unplannable, as_planner_errors, unplannable
from optplan.torchrec.fallback.stock_search import DEFAULT_WORK, StockSearch
from optplan.torchrec.plan_loading import LazySearchSpace, loaded_options
from optplan.torchrec.planning_run import PlanningRun, left_to_torchrec, plan_of, ranks_to_keep
from optplan.torchrec.reading.default_traffic import Guesses
from optplan.torchrec.reading.model_tables import ModelTable, find_tables, is_standard

logger = logging.getLogger(__name__)

_CANNOT_HASH: Any = getattr(types, "PlannerContextFingerprintError", ())  # from 1.9 on, when TorchRec then plans afresh
_LEAST_SHARE_FOR_SEARCH = 0.5  # of the time limit, however long TorchRec takes to cost the options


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

    After planning, `last_plan` is the result as an `optplan.Plan`, with its lower bound. Where too little is known of
    the traffic, or optplan has no safe plan, it warns and returns the plan of TorchRec's planner, without a bound.

    Args:
        topology: TorchRec's, or one of ours, whose `reserved_fraction` is then the default storage reservation.
        performance_model: One of ours, or a TorchRec `PerfModel`, which the greedy solver uses as a black box.
        timeout_seconds: Caps `time_limit`, or else the default `work_limit`.
        solver: "auto", "greedy", "lp" or "cpsat".
        time_limit: Seconds. A search against the clock may end in another plan each time.
        work_limit: A fixed amount of work, which gives the same plan on any machine. Without either limit it is 10,
            which takes about as many seconds.
        store: Replays the plan that it holds for these inputs, or else keeps the new one.
        previous: The plan in use: ours, the path of one, or a `ShardingPlan`. The result moves least from it, among
            those within 2% of the best.
        max_moved: With `previous`: the result is the best plan that moves at most this, such as "10 GiB".
        keep_layout: With `previous`: each table keeps its checkpoint's keys and shapes, and each `KeyedTensor` the
            order of its keys. It prints what that costs.
        features_by_name: The model reads its pooled features by name, so that order may change.
        profile: Measured traffic, or the path of its file. It replaces the constraints' pooling factors.
        gap_limit, cost_model, pipelined, dense_ms, sync_every, balance_memory, exact_training: As for `optimize`.
        dense_bytes: Is kept free on each rank, on top of what the storage reservation keeps.
        replicas: With more than one, `topology` is the whole cluster's, and the plan is for `DMPCollection`.
    """

    def __init__(
        self,
        topology: TorchRecTopology | Topology | None = None,
        batch_size: int | None = None,
        enumerator: Enumerator | None = None,
        storage_reservation: StorageReservation | None = None,
        proposer: Any = None,
        partitioner: Any = None,
        performance_model: types.PerfModel | PerfModel | str | None = None,
        stats: Any = None,
        constraints: dict[str, ParameterConstraints] | None = None,
        debug: bool = True,
        callbacks: Any = None,
        timeout_seconds: int | None = None,
        plan_loader: Any = None,
        *,
        solver: str = "auto",
        time_limit: float | None = None,
        seed: int = 0,
        work_limit: float | None = None,
        gap_limit: float = DEFAULT_GAP_LIMIT,
        store: PlanStore | FilePath | None = None,
        previous: Plan | ShardingPlan | FilePath | None = None,
        max_moved: Amount | None = None,
        keep_layout: bool = False,
        features_by_name: bool = False,
        profile: Profile | FilePath | None = None,
        cost_model: str | None = None,
        pipelined: bool = False,
        dense_ms: float = 0.0,
        replicas: int = 1,
        sync_every: int = 1,
        balance_memory: bool = False,
        exact_training: bool = True,
        dense_bytes: Amount = 0,
    ) -> None:
        with as_planner_errors():
            self._cluster = Cluster(topology, storage_reservation, replicas)
        super().__init__(
            topology=self._cluster.topology,
            batch_size=batch_size,
            enumerator=enumerator,
            storage_reservation=self._cluster.reservation,
            stats=stats,
            constraints=constraints,
            debug=debug,
            callbacks=callbacks,
            timeout_seconds=timeout_seconds,
            plan_loader=plan_loader,
        )
        for name, setting in (("proposer", proposer), ("partitioner", partitioner)):
            if setting:
                warnings.warn(f"{name} is ignored, unless the plan is left to TorchRec's planner", stacklevel=2)
        rating = performance_model if hasattr(performance_model, "rate") else None
        if type(rating) is NoopPerfModel:
            performance_model = BusiestRank()  # the same rating, in a form that every solver can use
        self._black_box = performance_model if hasattr(performance_model, "rate") else None
        proposers = proposer if isinstance(proposer, list) else [proposer]
        self._promotes = any(isinstance(each, EmbeddingOffloadScaleupProposer) for each in proposers)
        with as_planner_errors():
            if replicas > 1 and getattr(enumerator, "_world_size", None) not in (None, self._topology.world_size):
                raise InvalidInput(f"the enumerator's topology must be one replica's {self._topology.world_size} ranks")
            objective = as_perf_model(None if self._black_box else performance_model)
            self._settings = replace(self._checked(solver, time_limit, seed, work_limit), gap_limit=gap_limit)
            self._max_moved = move_budget(previous, max_moved)
            self._keep_layout = checked_keep_layout(keep_layout, previous)
        self._stock_arguments = {
            "topology": self._topology,
            "batch_size": self._batch_size,
            "storage_reservation": self._storage_reservation,
            "constraints": constraints,
            "proposer": proposer,
            "partitioner": partitioner,
            "performance_model": rating,
            # Its default search is short once pruned, and without the clock it always ends in the same plan.
            "timeout_seconds": timeout_seconds if proposer or self._black_box else None,
        }
        # Files are opened when planning starts, so that only rank 0 needs them.
        self._store, self._previous, self._profile = store, previous, profile
        self._job_options: dict[str, Any] = {"cost_model": cost_model, "pipelined": pipelined, "dense_ms": dense_ms}
        self._job_options |= {"perf_model": objective, "replicas": replicas, "sync_every": sync_every}
        self._job_options |= {"balance_memory": balance_memory, "gap_limit": gap_limit}
        self._job_options |= {"exact_training": exact_training, "dense_bytes": dense_bytes}
        self._job_options["features_by_name"] = features_by_name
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

        def plan() -> tuple[ShardingPlan, Plan | None, Any]:
            return self.plan(module, sharders), self.last_plan, self.last_plan and self.last_plan.costs

        sharding_plan, last_plan, costs = on_first_rank(group, plan, names_rank=False)
        self.last_plan = last_plan and replace(last_plan, costs=costs)
        return sharding_plan

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> ShardingPlan:
        """Errors that it raises on purpose are both TorchRec's `PlannerError` and an `OptplanError`."""
        started = time.perf_counter()
        sharders = get_default_sharders() if sharders is None else list(sharders)
        self.last_plan = None
        with as_planner_errors():
            options = self._best_options(module, sharders, started)
        with _garbage_collection_paused():
            return self._finish(options, module, sharders, started) if options else ShardingPlan({})

    def from_sharding_plan(
        self, sharding_plan: ShardingPlan, module: nn.Module, sharders: Sequence[Any] | None = None
    ) -> Plan:
        """A TorchRec plan as one of ours, priced as this planner's own would be, whether or not it fits."""
        sharders = get_default_sharders() if sharders is None else list(sharders)
        with as_planner_errors(), _garbage_collection_paused():
            found, inputs = self._read(module, sharders, self._reserved(module, sharders))
            if not found:
                raise InvalidInput("these sharders find no tables in the module")
            costing = costing_of(found, inputs)
            placements = {p.table: p for p in current_placements(sharding_plan, costing.model.job, costing.tables)}
            if ranks := {t.name: int(placements[t.name].shards.ranks[0]) for t in found if t.tower is not None}:
                costing = costing_of(found, inputs, ranks)
            return costing.priced(placements)

    def _checked(self, solver: str, time_limit: float | None, seed: int, work_limit: float | None) -> Settings:
        settings = Settings(solver, DEFAULT_WORK if time_limit is None else time_limit, seed, work_limit)
        if self._black_box and settings.solver not in (Solver.AUTO, Solver.GREEDY):
            raise InvalidInput(
                f"solver {settings.solver} cannot see inside a TorchRec PerfModel; "
                'use solver="greedy", or write the model as an optplan.PerfModel'
            )
        seconds = min(settings.time_limit, self._timeout_seconds or settings.time_limit)
        return replace(
            settings,
            solver=Solver.GREEDY if self._black_box else settings.solver,
            time_limit=seconds,
            work_limit=work_limit or (seconds if time_limit is None else None),
        )

    def _reserved(self, module: nn.Module, sharders: list[Any]) -> TorchRecTopology:
        return self._storage_reservation.reserve(
            topology=self._topology,
            batch_size=self._batch_size,
            module=module,
            sharders=sharders,
            constraints=self._constraints,
        )

    def _read(
        self, module: nn.Module, sharders: list[Any], reserved: TorchRecTopology
    ) -> tuple[list[ModelTable], Inputs]:
        profile = self._profile if isinstance(self._profile, Profile | None) else Profile.load(self._profile)
        with unplannable():
            found = find_tables(module, sharders, self._enumerator, self._constraints, profile)
            topology = self._cluster.for_tables(reserved)
        rated_by = type(self._black_box).__qualname__ if self._black_box else ""
        return found, Inputs(
            topology,
            reserved,
            self._enumerator,
            self._has_own_enumerator,
            profile,
            self._job_options,
            rated_by,
            self._promotes,
        )

    def _best_options(self, module: nn.Module, sharders: list[Any], started: float) -> list[ShardingOption]:
        reserved = self._reserved(module, sharders)
        work = max(self._settings.work_limit or self._settings.time_limit, DEFAULT_WORK)
        stock = StockSearch(module, sharders, self._enumerator, reserved, self._stock_arguments, work)
        try:
            with _garbage_collection_paused():
                found, inputs = self._read(module, sharders, reserved)
        except Unplannable as error:
            theirs = self._loaded(module, sharders) or left_to_torchrec(stock, error)
            self._enumerator.enumerate(module, sharders)  # for the context hash
            return theirs
        if not found:
            return []
        if is_standard(self._enumerator):  # TorchRec's context hash reads what its planner would have left there
            self._enumerator._last_stored_search_space = LazySearchSpace(found, sharders, self._enumerator)
            self._enumerator._last_stored_module = None
        with _garbage_collection_paused():
            costing = costing_of(found, inputs)
            previous = previous_plan(self._previous, costing.model.job, costing.tables)
            if ranks := ranks_to_keep(found, inputs.replica, previous, stock):
                costing = costing_of(found, inputs, ranks)
        if loaded := self._loaded(module, sharders):
            self.last_plan = plan_of(loaded, costing)
            return loaded
        task = Task(costing.model, self._settings, previous, self._max_moved, self._keep_layout)
        request, limit = task.request, self._settings.time_limit
        if not self._settings.work_limit:
            left = max(limit - (time.perf_counter() - started), limit * _LEAST_SHARE_FOR_SEARCH)
            task = replace(task, settings=replace(self._settings, time_limit=left))
        store, guesses = as_store(self._store), Guesses.of(found, self._guessed_batch_size)
        run = PlanningRun(found, inputs, costing, stock, task, request, self._black_box, store, guesses)
        self.last_plan, options = run.result()
        logger.info("%r", self.last_plan)
        with _garbage_collection_paused():
            return options()

    def _loaded(self, module: nn.Module, sharders: list[Any]) -> list[ShardingOption] | None:
        if self.plan_loader is None:
            return None
        search_space = self._enumerator.enumerate(module, sharders)
        with suppress(_CANNOT_HASH):
            self._loader_plan_validation(self.hash_planner_context_inputs_str(), self.plan_loader.plan_context_hash())
            return loaded_options(search_space, self.plan_loader.load() or {})
        return None

    def _finish(
        self, options: list[ShardingOption], module: nn.Module, sharders: list[Any], started: float
    ) -> ShardingPlan:
        for callback in self._callbacks:
            options = callback(options)
        self._best_plan, self._num_proposals, self._num_plans = options, 1, 1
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
                debug_stats=types.PlanDebugStats(
                    planner_type=type(self).__name__, timeout_seconds=self._timeout_seconds
                ),
            )
        planners.validate_modules_inclusion_in_sharding_plan(sharding_plan, module, sharders)
        planners.validate_compute_kernels(options)
        return sharding_plan
