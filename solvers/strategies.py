"""What `lp`, `cpsat` and `auto` do on the leading searcher. Each step returns at once when the run is over."""

from itertools import count

from optplan.solvers.bounds.counted import solve_counted
from optplan.solvers.bounds.neighbourhood import improve_neighbourhood
from optplan.solvers.bounds.placed import solve_placed
from optplan.solvers.bounds.pooled import solve_pooled
from optplan.solvers.bounds.subsolver import Subsolver
from optplan.solvers.control.settings import Solver
from optplan.solvers.engines.processes import Engine, EngineProcess
from optplan.solvers.heuristics.restarts import explore_and_restart, first_search
from optplan.solvers.search.searcher import Searcher


def lp(searcher: Searcher, process: EngineProcess) -> None:
    highs = Subsolver(searcher, process, Engine.HIGHS)
    _run(searcher, pooled=highs, counted=highs, hosts=highs, ranks=highs)


def cpsat(searcher: Searcher, process: EngineProcess) -> None:
    sat = Subsolver(searcher, process, Engine.CPSAT)
    _run(searcher, pooled=sat, counted=None, hosts=sat, ranks=sat, neighbourhoods=sat)


def auto(searcher: Searcher, process: EngineProcess) -> None:
    """HiGHS has the better relaxations and cuts. CP-SAT is far quicker to refute a packing of a few large pieces."""
    highs, sat = Subsolver(searcher, process, Engine.HIGHS), Subsolver(searcher, process, Engine.CPSAT)
    _run(searcher, pooled=highs, counted=highs, hosts=sat, ranks=highs)


def _run(
    searcher: Searcher,
    pooled: Subsolver,
    counted: Subsolver | None,
    hosts: Subsolver,
    ranks: Subsolver,
    neighbourhoods: Subsolver | None = None,
) -> None:
    work = searcher.budget.work
    first_search(searcher)
    relaxation = solve_pooled(pooled, 0.2 * work)
    for number in count():
        if searcher.done:
            return
        if number == 1:  # a better plan rules out more candidates before the large programs are built
            if counted and relaxation:
                solve_counted(counted, relaxation, 0.6 * work)
            solve_placed(hosts, 0.25 * work, by_rank=False)
            solve_placed(ranks, 0.4 * work, by_rank=True)
        if neighbourhoods:
            improve_neighbourhood(neighbourhoods, 0.01 * work)
        explore_and_restart(searcher, number)


STRATEGIES = {Solver.LP: lp, Solver.CPSAT: cpsat, Solver.AUTO: auto}
