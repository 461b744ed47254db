"""What `lp`, `cpsat` and `auto` do on the leading lane. Each step returns at once when the run is over."""

from collections.abc import Callable
from itertools import count

from optplan.solvers.exact.neighbourhood import improve_neighbourhood
from optplan.solvers.exact.oracle import Oracle
from optplan.solvers.exact.placed import solve_placed
from optplan.solvers.exact.pooled import solve_pooled
from optplan.solvers.exact.worker import Engine, Worker
from optplan.solvers.lane import Lane
from optplan.solvers.restarts import first_search, restart
from optplan.solvers.settings import Solver

_EARLY_RESTARTS = 3  # a better plan rules out more candidates before the large programs are built


def lp(lane: Lane, worker: Worker) -> None:
    highs = Oracle(lane, worker, Engine.HIGHS)
    _from_pooled_to_whole(lane, pooled=highs, hosts=highs, ranks=highs)
    _until_done(lane, lambda: None)


def cpsat(lane: Lane, worker: Worker) -> None:
    sat = Oracle(lane, worker, Engine.CPSAT)
    _from_pooled_to_whole(lane, pooled=sat, hosts=sat, ranks=sat)
    _until_done(lane, lambda: improve_neighbourhood(sat, 0.01 * lane.budget.work))


def auto(lane: Lane, worker: Worker) -> None:
    """HiGHS has the better relaxations and cuts. CP-SAT is far quicker to refute a packing of a few large pieces."""
    highs, sat = Oracle(lane, worker, Engine.HIGHS), Oracle(lane, worker, Engine.CPSAT)
    _from_pooled_to_whole(lane, pooled=highs, hosts=sat, ranks=highs)
    _until_done(lane, lambda: None)


def _from_pooled_to_whole(lane: Lane, pooled: Oracle, hosts: Oracle, ranks: Oracle) -> None:
    work = lane.budget.work
    first_search(lane)
    solve_pooled(pooled, 0.2 * work)
    for number in range(_EARLY_RESTARTS):
        restart(lane, number)
    solve_placed(hosts, 0.25 * work, by_rank=False)
    solve_placed(ranks, 0.4 * work, by_rank=True)


def _until_done(lane: Lane, between_searches: Callable[[], None]) -> None:
    for number in count(_EARLY_RESTARTS):
        if lane.done:
            return
        between_searches()
        restart(lane, number)


STRATEGIES = {Solver.LP: lp, Solver.CPSAT: cpsat, Solver.AUTO: auto}
