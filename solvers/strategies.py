"""What each solver does on the lane that decides when the run is over."""

from itertools import count

from optplan.solvers.exact.stages import Stages
from optplan.solvers.exact.worker import Engine, Worker
from optplan.solvers.lane import Lane
from optplan.solvers.restarts import restart
from optplan.solvers.search.annealing import Schedule
from optplan.solvers.settings import Solver


def lead(solver: Solver, lane: Lane, worker: Worker) -> None:
    stages, work = Stages(lane, worker), lane.budget.work
    engine = Engine.CPSAT if solver is Solver.CPSAT else Engine.HIGHS
    start = lane.record.assignment or lane.record.closest
    if start and not lane.done:
        lane.search(start, Schedule(first=1e-2), lane.short_work / 3)
    stages.pooled(engine, 0.2 * work)
    for number in range(3):
        if not lane.done:
            restart(lane, number)
    stages.placed(Engine.HIGHS if solver is Solver.LP else Engine.CPSAT, "hosts", 0.2 * work)
    stages.placed(engine, "ranks", 0.5 * work)
    for number in count(3):
        if lane.done:
            return
        restart(lane, number)
