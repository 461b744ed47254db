"""Finds the costs under which the model best gives some measured times."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from optplan.models.calibrated_time import Units, collective_units, holder_units, shared_units, terms
from optplan.models.calibration import ACTIVITIES, Calibration
from optplan.models.enums import ShardingType
from optplan.models.perf_models import COMPONENTS, CriticalPath, ShardTimes
from optplan.models.pricing import price, shard_columns
from optplan.models.shard_batch import Flags, Floats, batches
from optplan.plan import Plan
from optplan.runtime.calibration.measure import Timing
from optplan.runtime.calibration.report import Prediction
from optplan.runtime.timer import Stage

_COLUMNS = {key: i for i, key in enumerate((name, unit) for name, units in ACTIVITIES.items() for unit in units)}
_IS_IN_A_PHASE = np.array([name != "return_outputs" for name, _ in _COLUMNS])  # the timer does not see that one
_CACHE_SIZES = 2 ** np.arange(20, 27, 2)
_FOLDS = 5
_ROUNDS = 5
_RIDGE = 1e-3
_OUTLIER = 0.1  # a greater relative error counts in proportion, and not by its square
_PHASE_WEIGHT = 0.5


class Sample(NamedTuple):
    plan: Plan
    timing: Timing


Work = dict[str, Floats]
"""For each phase, its units of work by rank and cost, scaled so that nanoseconds times units are milliseconds."""


def cross_validated_fit(jobs: Sequence[Sequence[Sample]]) -> tuple[Calibration, list[Prediction]]:
    """Fits the samples of all jobs. It also predicts each job's from a fit to which that job was unknown."""
    samples = [sample for job in jobs for sample in job]
    folds = np.repeat(np.random.default_rng(0).permutation(len(jobs)) % _FOLDS, [len(job) for job in jobs])
    systems = {int(cache): _System(samples, cache) for cache in _CACHE_SIZES}

    def fit(is_used: Flags) -> Calibration:
        fits = {cache: system.fit(is_used) for cache, system in systems.items()}
        cache = min(fits, key=lambda size: fits[size][1])
        return _as_calibration(cache, fits[cache][0])

    without = {fold: fit(folds != fold) for fold in set(folds)}
    held_out = [
        Prediction(_predict(plan, without[fold]), timing) for (plan, timing), fold in zip(samples, folds, strict=True)
    ]
    return fit(np.ones(len(samples), bool)), held_out


class _Equation(NamedTuple):
    """Some of a sample's phases, each on its busiest rank, took `ms` together. Its error is relative to `scale`."""

    sample: int
    phases: list[Floats]
    ms: float
    scale: float


class _System:
    """What the samples say about the costs: one equation for each step, and one or two for each of its phases."""

    def __init__(self, samples: Sequence[Sample], cache: float) -> None:
        equations = [
            equation
            for index, (plan, timing) in enumerate(samples)
            for equation in _equations(index, _work(plan, cache), timing)
        ]
        owners, phases, ms, scales = zip(*equations, strict=True)
        self._sample, self._ms, self._scale = np.array(owners), np.array(ms), np.array(scales)
        self._work = np.array([work for each in phases for work in each])
        self._first_phase = np.cumsum([0, *map(len, phases[:-1])])

    def fit(self, is_used: Flags) -> tuple[Floats, float]:
        """Non-negative least squares on these samples: the costs, and their loss.

        A phase's busiest rank depends on the costs, so the two are found in turns.
        """
        used = is_used[self._sample]
        ms, scale = self._ms[used], self._scale[used]
        costs, damping = np.ones(len(_COLUMNS)), np.ones(1)
        for _ in range(_ROUNDS):
            busiest = self._work[np.arange(len(self._work)), np.argmax(self._work @ costs, axis=1)]
            units = np.add.reduceat(busiest, self._first_phase)[used]
            costs = _solve(units * (damping / scale)[:, None], ms * damping / scale)
            errors = np.abs(units @ costs - ms) / scale
            damping = np.sqrt(_OUTLIER / np.maximum(errors, _OUTLIER))
        return costs, float(np.sum((errors * damping) ** 2))


def _equations(sample: int, work: Work, timing: Timing) -> Iterator[_Equation]:
    yield _Equation(sample, list(work.values()), timing.step_ms, timing.step_ms)
    for phase in timing.phases:
        units, scale = work[phase.name] * _IS_IN_A_PHASE, math.sqrt(phase.ms * timing.step_ms) / _PHASE_WEIGHT
        if phase.name not in (Stage.FORWARD_COMPUTE, Stage.BACKWARD_COMPUTE):
            yield _Equation(sample, [units], phase.ms, scale)
            continue
        for rank in (np.argmin(phase.rank_ms), phase.rank):  # no rank waits for another here, so each tells its own
            yield _Equation(sample, [np.broadcast_to(units[rank], units.shape)], phase.rank_ms[rank], scale)


def _predict(plan: Plan, calibration: Calibration) -> Timing:
    cost = price(replace(plan.job, topology=replace(plan.job.topology, calibration=calibration)), plan.placements)
    return Timing(cost.critical_path_ms, cost.phases)


def _as_calibration(cache: int, costs: Floats) -> Calibration:
    by_activity: dict[str, dict[str, float]] = defaultdict(dict)
    for (activity, unit), cost in zip(_COLUMNS, costs, strict=True):
        by_activity[activity][unit] = float(f"{cost:.4g}")
    return Calibration(cache, by_activity)


def _solve(units: Floats, measured: Floats) -> Floats:
    """Costs that the measurements cannot tell apart share their time equally."""
    norms = np.linalg.norm(units, axis=0)
    norms[norms == 0] = np.inf  # what was never measured gets no cost
    scaled = units / norms
    square = cholesky(scaled.T @ scaled + _RIDGE * np.eye(len(norms)))
    return nnls(square, solve_triangular(square, scaled.T @ measured, trans="T"))[0] / norms


def _work(plan: Plan, cache: float) -> Work:
    """Counts what `price` charges for."""
    job, world_size = plan.job, plan.job.topology.world_size
    work: Work = defaultdict(lambda: np.zeros((world_size, len(_COLUMNS))))

    def add(module: str, sharding_type: ShardingType, units_by_rank: Units) -> None:
        components = {component: np.zeros((world_size, len(_COLUMNS))) for component in COMPONENTS}
        for component, activity, unit, amount in terms(job, sharding_type, units_by_rank):
            components[component][:, _COLUMNS[activity, unit]] = amount / 1e6
        for name, amounts in CriticalPath().phases(ShardTimes(module, sharding_type, **components)).items():
            work[name] += amounts

    ranks, shards = shard_columns(job, plan.placements)
    for index, batch in batches(job, shards):
        held = {unit: np.bincount(ranks[index], n, world_size) for unit, n in holder_units(batch, cache).items()}
        shared = {unit: amount.sum(keepdims=True) for unit, amount in shared_units(batch).items()}
        add(batch.module, batch.sharding_type, held | shared)
    for collective in dict.fromkeys((job.table(p.table).module, p.sharding_type) for p in plan.placements):
        add(*collective, collective_units())
    return work
