import pytest

from optplan import InvalidInput, NoPlanFound, compare
from optplan.planning import comparison
from tests.optplan.sample_plans import TABLES, TOPOLOGY, mixed_plan, plan_of, solved


def test_every_solver_gets_the_same_job_and_reports_progress_by_name():
    reporters = set()
    options = {"batch_size": 64, "work_limit": 0.1, "progress": lambda solver, _: reporters.add(solver)}
    result = compare(TOPOLOGY, iter(TABLES), solvers=["greedy", "auto"], **options)
    assert [(plan.report.solver, plan.job.batch_size) for plan in result.values()] == [("greedy", 64), ("auto", 64)]
    assert reporters == {"greedy", "auto"}
    assert result.best.critical_path_ms == min(plan.critical_path_ms for plan in result.values())


def test_a_failure_is_listed_and_an_interruption_ends_the_comparison(monkeypatch):
    plans = {"greedy": solved(plan_of()), "cpsat": solved(mixed_plan(), termination="interrupted")}

    def optimize(job, solver, progress):
        if solver not in plans:
            raise NoPlanFound("<no time>")
        return plans[solver]

    monkeypatch.setattr(comparison, "optimize", optimize)
    result = compare(TOPOLOGY, TABLES)
    assert (dict(result), result.failures) == (plans, {"lp": "<no time>"})
    assert "lp found no plan: <no time>" in str(result) and "50.00%" in str(result)
    assert "&lt;no time&gt;" in result._repr_html_()
    with pytest.raises(NoPlanFound, match="lp: <no time>"):
        compare(TOPOLOGY, TABLES, solvers="lp")


def test_plans_of_two_models_are_ranked_by_the_first():
    result = comparison.Comparison({"ours": mixed_plan(), "released": plan_of(options={"cost_model": "torchrec"})}, {})
    assert result["released"].critical_path_ms == plan_of().critical_path_ms
    assert "of the embeddings alone, by the hardware model" in str(result)
    with pytest.raises(InvalidInput, match="released cannot be priced by the hardware model"):
        comparison.Comparison(
            {"ours": mixed_plan(), "released": plan_of(TABLES[:1], options={"cost_model": "torchrec"})}, {}
        )


def test_a_store_would_blur_the_comparison():
    with pytest.raises(InvalidInput, match="takes no store"):
        compare(TOPOLOGY, TABLES, store="plans.db")
