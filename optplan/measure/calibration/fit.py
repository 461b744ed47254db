"""Finds the costs under which the model best gives some measured times."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from optplan.measure.calibration.report import Prediction
from optplan.measure.timing import Timing
from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.models.costs.calibrated_model import CalibratedModel
from optplan.models.costs.pricing import price, rank_loads
from optplan.models.inputs.calibration import ACTIVITIES, Calibration
from optplan.models.inputs.job import Job
from optplan.models.step.phases import Stage
from optplan.plan import Plan

_COLUMNS = {key: i for i, key in enumerate((name, unit) for name, units in ACTIVITIES.items() for unit in units)}
_CACHE_SIZES = (2**20, 2**22, 2**24, 2**26)
_FOLDS = 5
_ROUNDS = 6
_RIDGE = 1e-3
_OUTLIER = 0.1  # a greater relative error counts in proportion, and not by its square
_PHASE_WEIGHT = 0.75
_DRIFT_SHARE = 0.85
_MOST_DRIFT = 0.5  # as a logarithm


class Sample(NamedTuple):
    plan: Plan
    timing: Timing


Work = dict[str, Floats]
"""For each phase, its units of work by rank and cost, scaled so that nanoseconds times units are milliseconds."""


def cross_validated_fit(jobs: Sequence[Sequence[Sample]], widest_in_loop: int) -> tuple[Calibration, list[Prediction]]:
    """Fits the samples of all jobs. It also predicts each job's from a fit to which that job was unknown."""
    systems = {cache: _System(jobs, cache, widest_in_loop) for cache in _CACHE_SIZES}

    def fit(is_used: Flags) -> Calibration:
        fits = {cache: system.fit(is_used) for cache, system in systems.items()}
        cache = min(fits, key=lambda size: fits[size][1])
        return Calibration(cache, widest_in_loop, _by_activity(fits[cache][0]))

    folds = np.random.default_rng(0).permutation(len(jobs)) % _FOLDS
    without = {fold: fit(folds != fold) for fold in set(folds)}
    held_out = [
        Prediction(_predict(plan, without[fold]), timing)
        for job, fold in zip(jobs, folds, strict=True)
        for plan, timing in job
    ]
    return fit(np.ones(len(jobs), bool)), held_out


class _Equation(NamedTuple):
    """Some phases, each on its busiest rank, took `ms` together. An error in that is relative to `scale`."""

    phases: list[Floats]
    ms: float
    scale: float
    is_step: bool = False


class _System:
    """What the samples say about the costs: one equation for each step, and one or two for each of its phases."""

    def __init__(self, jobs: Sequence[Sequence[Sample]], cache: int, widest_in_loop: int) -> None:
        rows = [
            (*equation, index)
            for index, job in enumerate(jobs)
            for plan, timing in job
            for equation in _equations(_work(plan, cache, widest_in_loop), timing)
        ]
        phases, *columns = zip(*rows, strict=True)
        self._columns = [np.array(column) for column in columns]
        self._work = np.array([work for each in phases for work in each])
        self._first_phase = np.cumsum([0, *map(len, phases[:-1])])

    def fit(self, is_used: Flags) -> tuple[Floats, float]:
        """Non-negative least squares on these jobs: the costs, and their loss.

        Each phase's busiest rank, the outliers and the machine's drift all depend on the costs, so it goes in rounds.
        """
        used = is_used[self._columns[-1]]
        ms, scale, is_step, job = (column[used] for column in self._columns)
        costs, damping, drift = np.ones(len(_COLUMNS)), np.ones(1), np.ones(1)
        for _ in range(_ROUNDS):
            busiest = self._work[np.arange(len(self._work)), np.argmax(self._work @ costs, axis=1)]
            units = np.add.reduceat(busiest, self._first_phase)[used]
            costs = _solve(units * (damping * drift / scale)[:, None], damping * ms / scale)
            slowdown = ms[is_step] / (units[is_step] @ costs)
            drift = _drift(slowdown / np.median(slowdown), job[is_step])[job]
            errors = np.abs(units @ costs * drift - ms) / scale
            damping = np.sqrt(_OUTLIER / np.maximum(errors, _OUTLIER))
        # Relative errors favour low predictions, so the median step is set right afterwards.
        return costs * np.median(slowdown), float(np.sum((errors * damping) ** 2))


def _drift(slowdown: Floats, job: Ints) -> Floats:
    """How slow the machine was during each job. What a job's plans have in common is mostly that."""
    mean = np.bincount(job, np.log(slowdown)) / np.maximum(np.bincount(job), 1)
    return np.exp(_DRIFT_SHARE * np.clip(mean, -_MOST_DRIFT, _MOST_DRIFT))


def _equations(work: Work, timing: Timing) -> Iterator[_Equation]:
    """Phases are timed with barriers between them, so they only say how a real step divides."""
    yield _Equation(list(work.values()), timing.step_ms, timing.step_ms, is_step=True)
    stretch = timing.step_ms / sum(phase.ms for phase in timing.phases)
    for phase in timing.phases:
        units, scale = work[phase.name], math.sqrt(stretch * phase.ms * timing.step_ms) / _PHASE_WEIGHT
        if phase.stage not in (Stage.FORWARD_COMPUTE, Stage.BACKWARD_COMPUTE):
            yield _Equation([units], stretch * phase.ms, scale)
            continue
        for rank in (np.argmin(phase.rank_ms), phase.rank):  # no rank waits for another here, so each tells its own
            yield _Equation([np.broadcast_to(units[rank], units.shape)], stretch * phase.rank_ms[rank], scale)


def _predict(plan: Plan, calibration: Calibration) -> Timing:
    cost = price(CalibratedModel(_with_calibration(plan.job, calibration)), plan.placements)
    return Timing(cost.critical_path_ms, cost.phases)


def _by_activity(costs: Floats) -> dict[str, dict[str, float]]:
    by_activity: dict[str, dict[str, float]] = defaultdict(dict)
    for (activity, unit), cost in zip(_COLUMNS, costs, strict=True):
        by_activity[activity][unit] = float(f"{cost:.4g}")
    return by_activity


def _solve(units: Floats, measured: Floats) -> Floats:
    """Costs that the measurements cannot tell apart share their time equally."""
    norms = np.linalg.norm(units, axis=0)
    norms[norms == 0] = np.inf  # what was never measured gets no cost
    scaled = units / norms
    square = cholesky(scaled.T @ scaled + _RIDGE * np.eye(len(norms)))
    return nnls(square, solve_triangular(square, scaled.T @ measured, trans="T"))[0] / norms


class _UnitCounts(CalibratedModel):
    """The calibrated model with its costs left open: each time is a vector, with the units of work for each cost."""

    def milliseconds(self, activity: str, unit: str, amounts: Floats) -> Floats:
        units = np.zeros((len(amounts), len(_COLUMNS)))
        units[:, _COLUMNS[activity, unit]] = amounts / 1e6
        return units


def _work(plan: Plan, cache: int, widest_in_loop: int) -> Work:
    unknown = Calibration(cache, widest_in_loop, _by_activity(np.zeros(len(_COLUMNS))))
    work = rank_loads(_UnitCounts(_with_calibration(plan.job, unknown)), plan.placements).with_setups()
    return defaultdict(lambda: np.zeros((plan.job.topology.world_size, len(_COLUMNS))), work.items())


def _with_calibration(job: Job, calibration: Calibration) -> Job:
    return replace(job, topology=replace(job.topology, calibration=calibration))
