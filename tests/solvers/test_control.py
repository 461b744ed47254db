"""Time limits, interrupts and engines that misbehave."""

import _thread
import itertools
import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
from numba import njit

from optplan import OptplanError, examples, optimize
from optplan.models.common.compiling import cached_njit
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import encode
from optplan.models.problem.problem import Assignment
from optplan.solvers.control.budget import Budget
from optplan.solvers.control.settings import Settings
from optplan.solvers.engines import processes
from optplan.solvers.search import kernel
from optplan.solvers.search.annealing import Limits, Schedule, anneal
from optplan.solvers.search.space import SearchSpace
from optplan.solvers.solve import solve


@pytest.fixture
def job():
    return examples.load("mlperf-dlrm")


@pytest.fixture
def on_request(monkeypatch):
    """Calls a function with the engine's process just as a program is sent to it."""

    def install(action):
        send = processes.EngineProcess._send

        def act_and_send(process, request):
            action(process._process)
            send(process, request)

        monkeypatch.setattr(processes.EngineProcess, "_send", act_and_send)

    return install


def test_an_engine_that_never_answers_is_killed_at_the_time_limit(job, exact_solver, on_request):
    frozen = []
    on_request(lambda process: (frozen.append(process), os.kill(process.pid, signal.SIGSTOP)))
    plan = optimize(job, solver=exact_solver, time_limit=1.5)
    assert plan.report.termination == "time_limit"
    assert [process.returncode for process in frozen] == [-signal.SIGKILL]


def test_an_engine_that_dies_leaves_a_plan_and_a_warning(job, on_request):
    on_request(lambda process: process.kill())
    with pytest.warns(RuntimeWarning, match="highs engine ended"):
        plan = optimize(job, solver="lp", work_limit=0.2)
    assert 0 < plan.lower_bound_ms < plan.critical_path_ms


@pytest.mark.parametrize(("solver", "other", "package"), [("lp", "cpsat", "pulp"), ("cpsat", "lp", "ortools")])
def test_each_solver_needs_its_own_engine_and_no_other(job, solver, other, package, tmp_path, monkeypatch):
    job = job.naming("torchrec")  # whose relaxation an engine finishes in so little work
    (tmp_path / f"{package}.py").write_text("raise ImportError('not today')")
    monkeypatch.syspath_prepend(tmp_path)
    processes._close_idle()
    try:
        with pytest.raises(OptplanError, match="not today"):
            optimize(job, solver=solver, work_limit=0.3)
        assert (
            optimize(job, solver=other, work_limit=0.3).lower_bound_ms > optimize(job, solver="greedy").lower_bound_ms
        )
    finally:
        processes._close_idle()


def test_ctrl_c_returns_the_best_plan_so_far(job, exact_solver):
    seen = []

    def interrupt_once(progress):
        if progress.critical_path_ms and not seen:
            seen.append(progress)
            _thread.interrupt_main()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs would ignore it
    plan = optimize(job, solver=exact_solver, time_limit=600, progress=interrupt_once)
    assert plan.report.termination == "interrupted"
    assert plan.critical_path_ms <= seen[0].critical_path_ms * (1 + 1e-9)


def test_a_work_limit_gives_the_same_plan_every_time(exact_solver):
    first, second = (optimize(examples.load("nvidia-small"), solver=exact_solver, work_limit=0.3) for _ in range(2))
    assert (first.placements, first.lower_bound_ms) == (second.placements, second.lower_bound_ms)


def test_the_shortest_time_limit_still_gives_a_plan(job, solver):
    assert optimize(job, solver=solver, time_limit=1e-6).critical_path_ms > 0


@pytest.mark.parametrize("order", ["highs, cpsat", "cpsat, highs"])
def test_both_engines_work_in_one_process_without_torch(order):
    program = f"""
import sys
import optplan.planning.plan_job
from optplan.solvers.engines import {order}
from optplan.solvers.program.program import EngineLimits, Program, total
program = Program()
x = program.add_variables([5, 5], cost=[2, 3])
program.add(-total(x, times=[2, 3]) <= -7)
for engine in ({order}):
    print(engine.solve(program, EngineLimits(1, 0), lambda _: None).values.round().tolist())
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split("\n")[:3] == ["[2.0, 1.0]"] * 2 + [
        "False"
    ]


def test_the_engine_starts_with_a_path_object_on_the_import_path(job, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    processes._close_idle()
    assert optimize(job, solver="lp", work_limit=0.1).gap < 0.1


def test_an_engine_that_runs_far_past_its_work_is_given_up(job, monkeypatch):
    monkeypatch.setattr(processes, "_CPU_SECONDS", 1e-3)
    monkeypatch.setattr(processes, "_CPU_SECONDS_PER_WORK", 0)

    with pytest.warns(RuntimeWarning, match="ran far past its share of the work"):
        plan = optimize(job, work_limit=0.3)

    assert plan.report.termination == "work_limit"


def test_a_function_compiles_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", Mock(side_effect=PermissionError))

    def double(value):
        return 2 * value

    with pytest.raises(RuntimeError, match="cannot cache"):
        njit(cache=True)(double)
    assert cached_njit()(double)(21) == 42


@pytest.mark.parametrize(
    "step", ["strategies.solve_pooled", "strategies.solve_placed", "strategies.explore_and_restart", "solve.tidy"]
)
def test_a_fault_in_one_step_leaves_a_plan_and_a_warning(job, step, monkeypatch):
    monkeypatch.setattr(f"optplan.solvers.{step}", Mock(side_effect=OverflowError("too large")))
    with pytest.warns(RuntimeWarning, match="going on without it. OverflowError: too large"):
        plan = optimize(job, work_limit=0.3)
    assert 0 < plan.lower_bound_ms <= plan.critical_path_ms


@pytest.mark.parametrize("limit", [{"work_limit": 600}, {"time_limit": 600}])
def test_a_solve_stops_within_its_gap_limit(limit, monkeypatch):
    monkeypatch.setattr("optplan.solvers.solve._TRY_FOR_PROOF", 0)
    problem = encode(cost_model_of(examples.load("nvidia-medium"))).problem
    result = solve(problem, Settings(gap_limit=0.3, **limit))
    assert result.termination == "gap_limit"
    assert result.objective <= 1.3 * result.bound


def test_a_run_that_its_gap_limit_ends_does_not_depend_on_the_second_core(monkeypatch):
    monkeypatch.setattr("optplan.solvers.solve._TRY_FOR_PROOF", 0)
    problem = encode(cost_model_of(examples.load("nvidia-medium"))).problem
    better = solve(problem, Settings(work_limit=0.5)).assignment
    results = []
    for assist in (lambda searcher: None, lambda searcher: searcher.incumbent.offer(better)):
        monkeypatch.setattr("optplan.solvers.solve.restart_until_stopped", assist)
        results.append(solve(problem, Settings(time_limit=600, gap_limit=0.1)))
    alone, assisted = results
    assert (alone.termination, alone.objective, alone.bound) == ("gap_limit", assisted.objective, assisted.bound)
    assert problem.objective(better) < alone.objective


def test_a_slow_clock_skips_stages_only_in_a_search_that_hurries(job, monkeypatch):
    space = SearchSpace(encode(cost_model_of(job)).problem)
    start = Assignment(space.prices.cheapest[space.problem.item_kind], np.full(space.problem.first_slot[-1], -1))
    stages = []
    monkeypatch.setattr(kernel, "anneal", lambda *arguments: stages.append(1) or 0)

    def stages_of(schedule):
        stages.clear()
        budget, seconds = Budget(1, time.perf_counter() + 1000), (1000 / 2**turn for turn in itertools.count())
        monkeypatch.setattr(budget, "left", lambda: next(seconds))
        anneal(space, start, schedule, 0.5, 0, budget, Limits())
        return len(stages)

    assert stages_of(Schedule(1e-2, hurries=True)) < 10 < stages_of(Schedule(1e-2)) == 50
