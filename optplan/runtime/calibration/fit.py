"""Finds the costs under which the model best gives some measured times."""

from collections import defaultdict
from collections.abc import Sequence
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
from optplan.models.shard_batch import Floats, Ints, batches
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
    works = {int(cache): [_work(plan, cache) for plan, _ in samples] for cache in _CACHE_SIZES}

    def fit(chosen: Ints) -> Calibration:
        timings = [samples[index].timing for index in chosen]
        fits = {cache: _fit_costs(timings, [work[index] for index in chosen]) for cache, work in works.items()}
        cache = min(fits, key=lambda size: fits[size][1])
        return _as_calibration(cache, fits[cache][0])

    without = {fold: fit(np.flatnonzero(folds != fold)) for fold in set(folds)}
    held_out = [
        Prediction(_predict(plan, without[fold]), timing) for (plan, timing), fold in zip(samples, folds, strict=True)
    ]
    return fit(np.arange(len(samples))), held_out


def _predict(plan: Plan, calibration: Calibration) -> Timing:
    cost = price(replace(plan.job, topology=replace(plan.job.topology, calibration=calibration)), plan.placements)
    return Timing(cost.critical_path_ms, cost.phases)


def _as_calibration(cache: int, costs: Floats) -> Calibration:
    by_activity: dict[str, dict[str, float]] = defaultdict(dict)
    for (activity, unit), cost in zip(_COLUMNS, costs, strict=True):
        by_activity[activity][unit] = float(f"{cost:.4g}")
    return Calibration(cache, by_activity)


def _fit_costs(timings: Sequence[Timing], works: Sequence[Work]) -> tuple[Floats, float]:
    """Non-negative least squares on the relative errors of whole steps and of each phase: the costs, and their loss.

    A phase's busiest rank depends on the costs, so the two are found in turns.
    """
    costs, damping = np.ones(len(_COLUMNS)), np.ones(1)
    for _ in range(_ROUNDS):
        equations = [row for pair in zip(works, timings, strict=True) for row in _equations(*pair, costs)]
        units, measured, scale = map(np.array, zip(*equations, strict=True))
        costs = _solve(units * (damping / scale)[:, None], measured * damping / scale)
        errors = np.abs(units @ costs - measured) / scale
        damping = np.sqrt(_OUTLIER / np.maximum(errors, _OUTLIER))
    return costs, float(np.sum((errors * damping) ** 2))


def _solve(units: Floats, measured: Floats) -> Floats:
    """Costs that the measurements cannot tell apart share their time equally."""
    norms = np.linalg.norm(units, axis=0)
    norms[norms == 0] = np.inf  # what was never measured gets no cost
    scaled = units / norms
    square = cholesky(scaled.T @ scaled + _RIDGE * np.eye(len(norms)))
    return nnls(square, solve_triangular(square, scaled.T @ measured, trans="T"))[0] / norms


def _equations(work: Work, timing: Timing, costs: Floats) -> list[tuple[Floats, float, float]]:
    """Units of work, the milliseconds that they took, and what an error in those is relative to."""
    busiest = {name: units[np.argmax(units @ costs)] for name, units in work.items()}
    equations = [(np.sum(list(busiest.values()), axis=0), timing.step_ms, timing.step_ms)]
    for phase in timing.phases:
        scale = float(np.sqrt(phase.ms * timing.step_ms)) / _PHASE_WEIGHT
        if phase.name in (Stage.FORWARD_COMPUTE, Stage.BACKWARD_COMPUTE):  # here no rank waits for another
            for rank in (np.argmin(phase.rank_ms), phase.rank):
                equations.append((work[phase.name][rank] * _IS_IN_A_PHASE, phase.rank_ms[rank], scale))
        else:
            equations.append((busiest[phase.name], phase.ms, scale))
    return equations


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
