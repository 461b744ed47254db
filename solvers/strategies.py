"""What `lp`, `cpsat` and `auto` do on the leading lane. Each step returns at once when the run is over."""

from itertools import count

from optplan.solvers.bounds.neighbourhood import improve_neighbourhood
from optplan.solvers.bounds.placed import solve_placed
from optplan.solvers.bounds.pooled import solve_pooled
from optplan.solvers.bounds.relaxation import Oracle
from optplan.solvers.control.settings import Solver
from optplan.solvers.engines.process import Engine, Worker
from optplan.solvers.heuristics.restarts import first_search, restart
from optplan.solvers.search.searcher import Lane

_EARLY_RESTARTS = 2  # a better plan rules out more candidates before the large programs are built


def lp(lane: Lane, worker: Worker) -> None:
    highs = Oracle(lane, worker, Engine.HIGHS)
    _run(lane, pooled=highs, hosts=highs, ranks=highs)


def cpsat(lane: Lane, worker: Worker) -> None:
    sat = Oracle(lane, worker, Engine.CPSAT)
    _run(lane, pooled=sat, hosts=sat, ranks=sat, neighbourhoods=sat)


def auto(lane: Lane, worker: Worker) -> None:
    """HiGHS has the better relaxations and cuts. CP-SAT is far quicker to refute a packing of a few large pieces."""
    highs, sat = Oracle(lane, worker, Engine.HIGHS), Oracle(lane, worker, Engine.CPSAT)
    _run(lane, pooled=highs, hosts=sat, ranks=highs)


def _run(lane: Lane, pooled: Oracle, hosts: Oracle, ranks: Oracle, neighbourhoods: Oracle | None = None) -> None:
    work = lane.budget.work
    first_search(lane)
    solve_pooled(pooled, 0.2 * work)
    for number in count():
        if lane.done:
            return
        if number == _EARLY_RESTARTS:
            solve_placed(hosts, 0.25 * work, by_rank=False)
            solve_placed(ranks, 0.4 * work, by_rank=True)
        if neighbourhoods:
            improve_neighbourhood(neighbourhoods, 0.01 * work)
        restart(lane, number)


STRATEGIES = {Solver.LP: lp, Solver.CPSAT: cpsat, Solver.AUTO: auto}
