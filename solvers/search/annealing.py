"""Cools the compiled search from a soft objective to the true one."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from optplan.models.problem.problem import Assignment, Problem
from optplan.models.step.step_time import pipelined_ms
from optplan.solvers.control.budget import Budget
from optplan.solvers.search import kernel
from optplan.solvers.search.arrays import COST, MOVED, OVERLAPPED_COST, Best, Parameters
from optplan.solvers.search.space import SearchSpace, assignment_of

_FEWEST_STAGES = 50
_STAGE_WORK = 0.01  # between two looks at the clock
_STEPS_PER_ITEM, _FEWEST_STEPS = 400, 30_000
_FEW_ITEMS = 20
_CHANGE_ODDS = 0.3


@dataclass(frozen=True)
class Schedule:
    """How a search cools. Ranks within `first` of a phase's peak count towards it at first, and later within `last`.

    Both are parts of the objective, as is the first price of overflowing by a whole rank's memory, which then adapts.
    `heat` scales the temperature. A `rigid` search never overflows a memory. One that `hurries` skips stages rather
    than be cut short by the clock while it is still warm, so it does not repeat.
    """

    first: float
    last: float = 1e-5
    heat: float = 0.1
    memory_price: float = 0.3
    rigid: bool = False
    hurries: bool = False


@dataclass(frozen=True)
class Limits:
    """The most that the result may cost and move. With a limit on the objective, the result is what moves least."""

    objective: float = np.inf
    moved: float = np.inf
    move_price: float = 0.0  # of one byte, to begin with
    good_enough: float = -np.inf  # an objective at which to stop


def work_per_step(problem: Problem) -> float:
    """The work of one step of the search, as fitted to timings. A step scans the ranks a few times."""
    return 1e-6 * (1.0 + 0.03 * problem.ranks)


def short_work(problem: Problem) -> float:
    """The least work for which a search is worth starting."""
    items = len(problem.item_kind)
    return (min(_FEWEST_STEPS, 5 * _STEPS_PER_ITEM * items) + _STEPS_PER_ITEM * items) * work_per_step(problem)


def draw_schedule(problem: Problem, random: np.random.Generator) -> Schedule:
    """Draws a schedule at random, as none suits every problem. With few items, a step changes much and needs heat."""
    coarseness = max(1.0, _FEW_ITEMS / len(problem.item_kind))
    heat = 10 ** random.uniform(-1.5, -0.5) * coarseness ** random.uniform(0, 2)
    return Schedule(first=10 ** random.uniform(-3.7, -1.5) * coarseness**2, heat=heat)


def anneal(
    space: SearchSpace, start: Assignment, schedule: Schedule, work: float, seed: int, budget: Budget, limits: Limits
) -> Assignment:
    """Returns the best assignment seen that fits and is within the limits, or else the last one."""
    problem, scratch = space.problem, space.scratch()
    state = space.place(start.choice, seed, start.starts)
    best = Best(
        state.choice.copy(), state.starts.copy(), np.full(2, np.inf), np.array([limits.objective, limits.moved])
    )
    stages = max(_FEWEST_STAGES, round(work / _STAGE_WORK))
    steps = max(1, round(work / work_per_step(problem) / stages))
    memory_price = (1e12 if schedule.rigid else schedule.memory_price) * space.scale / space.rank_capacity
    move_price, pace = limits.move_price, _FEWEST_STAGES / stages
    overlap_price = 0.3  # how much a piece minds the overlapped phases when it picks its rank
    # Short phases sharpen sooner, as their pieces are smaller.
    shares = np.sqrt(np.clip(space.expected_loads(state.choice) / space.scale, 0.01, 1))
    for stage in _stages(stages, budget, schedule.hurries):
        progress = stage / (stages - 1)
        band = space.scale * schedule.first * (schedule.last / schedule.first) ** progress
        softness = np.append(band * problem.ranks * shares, space.memory_softness)
        slope = np.append(np.where(problem.overlapped, overlap_price, 1.0), memory_price)
        parameters = Parameters(softness, slope, schedule.heat * band / problem.ranks, move_price, _CHANGE_ODDS)
        fitted = kernel.anneal(space.model, state, parameters, scratch, best, steps) / steps
        if budget.halted() or best.score[0] <= limits.good_enough:
            break
        overflows = state.top[problem.phases :] > 0
        if not schedule.rigid:  # aim to spend about half of the time over the limit, where the short cuts are
            factor = np.where(overflows, 1.5 if fitted < 0.3 else 1.0, 0.85 if fitted > 0.7 else 1.0)
            memory_price *= factor**pace
        lengths = state.top[: problem.phases]
        exposed = state.totals[COST] + lengths[~problem.overlapped].sum()
        overlapped = state.totals[OVERLAPPED_COST] + lengths[problem.overlapped].sum()
        is_outlasting = overlapped - problem.dense_ms > 0.98 * exposed
        overlap_price = float(np.clip(overlap_price * (1.5 if is_outlasting else 0.7) ** pace, 0.01, 10))
        too_slow = pipelined_ms(exposed, overlapped, problem.dense_ms) > limits.objective
        needs_moves = (
            too_slow
            or (overflows.any() and not fitted)
            or (limits.objective == np.inf and state.totals[MOVED] <= limits.moved)
        )
        move_price *= (0.75 if needs_moves else 1.25) ** pace
    return Assignment(best.choice, best.starts) if best.score[0] < np.inf else assignment_of(state)


def _stages(stages: int, budget: Budget, hurries: bool) -> Iterator[int]:
    stage, seconds = 0, budget.left()
    while stage < stages:
        yield stage
        due = stages * (1 - budget.left() / seconds) if hurries and budget.timed and seconds > 0 else 0
        stage = max(stage + 1, min(int(due), stages - 1))
