"""What `lp`, `cpsat` and `auto` do on the leading searcher. Each step returns at once when the run is over."""

from itertools import count, takewhile

from optplan.solvers.bounds.counted import solve_counted
from optplan.solvers.bounds.neighbourhood import improve_neighbourhood
from optplan.solvers.bounds.patterns import Patterns
from optplan.solvers.bounds.placed import solve_placed
from optplan.solvers.bounds.pooled import solve_pooled
from optplan.solvers.bounds.subsolver import Subsolver
from optplan.solvers.control.faults import survived
from optplan.solvers.control.settings import Solver
from optplan.solvers.engines.processes import Engine, EngineProcess
from optplan.solvers.heuristics.restarts import explore_and_restart, first_search, search_from_hint
from optplan.solvers.search.searcher import Searcher

_LONG_SEARCH = 0.03  # of the run
_WIDE_GAP = 0.2  # patterns then miss something, such as shards of unequal sizes
_NARROW_GAP = 0.01  # settled patterns that leave more are blind to which rank is which, as under uneven rows
_FEW_RANKS, _FEW_KINDS = 8, 16  # with more of both, an engine that places pieces proves nothing that patterns do not
_FEW_ITEMS = 6  # the search is soon done with so few, and leaves its time to the engine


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
    problem, budget, work = searcher.problem, searcher.budget, searcher.budget.work
    relaxation, patterns, is_rising = None, Patterns(searcher), False
    if not (budget.timed and searcher.cannot_settle):
        with survived("the first search"):
            first_search(searcher)
    with survived("the pooled bound"):
        relaxation = solve_pooled(pooled, 0.2 * work)
    # A better plan rules out more candidates before the large programs are built. But where that takes long, and the
    # other core searches, the bound needs the time more.
    if not (searcher.cannot_settle or (relaxation and budget.timed and searcher.short_work > _LONG_SEARCH * work)):
        with survived("the search from the pooled choice"):
            for hint in searcher.incumbent.hints[-1:]:
                search_from_hint(searcher, hint)
            explore_and_restart(searcher, 0)
    with survived("the bound by patterns"):
        patterns.climb(0.05 * work)
    if not searcher.incumbent.is_within(_WIDE_GAP):
        with survived("the bound by ranks"):
            solve_placed(ranks, 0.05 * work, by_rank=True)
    with survived("the bound by patterns"):
        is_rising = patterns.climb(0.2 * work)
    needs_the_time = is_rising and patterns.places_on_hosts
    if len(problem.kind_count) <= _FEW_KINDS or (problem.ranks <= _FEW_RANKS and not needs_the_time):
        if counted and relaxation:
            with survived("the bound by counts"):
                solve_counted(counted, relaxation, 0.15 * work)
        with survived("the bound by hosts"):
            solve_placed(hosts, 0.1 * work, by_rank=False)
        with survived("the bound by ranks"):
            solve_placed(ranks, (0.6 if len(problem.item_kind) <= _FEW_ITEMS else 0.2) * work, by_rank=True)
    has_tried_ranks = False
    with survived("the search"):
        for number in takewhile(lambda _: not searcher.done, count(1)):
            if patterns.is_settled and not (has_tried_ranks or searcher.incumbent.is_within(_NARROW_GAP)):
                has_tried_ranks = True
                with survived("the bound by ranks"):
                    solve_placed(hosts, 0.45 * work, by_rank=True)
            with survived("the bound by patterns"):
                is_rising = patterns.climb((0.3 if budget.timed and is_rising else 0.05) * work)
            if neighbourhoods:
                improve_neighbourhood(neighbourhoods, 0.01 * work)
            explore_and_restart(searcher, number)


STRATEGIES = {Solver.LP: lp, Solver.CPSAT: cpsat, Solver.AUTO: auto}
