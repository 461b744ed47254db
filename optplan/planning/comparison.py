"""The solvers, side by side on one job."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from optplan.display.saving import priced_like
from optplan.display.summary import describe_job, describe_model, format_gap, format_ms, peak_bytes
from optplan.display.text import Block, Grid, Printable
from optplan.models.common.errors import InvalidInput, NoPlanFound
from optplan.models.common.units import format_bytes
from optplan.models.common.validation import choice, freeze, one_or_many
from optplan.models.inputs.job import JOB_OPTIONS, Job
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.plan import Plan
from optplan.planning.optimize import as_job, optimize
from optplan.solvers.control.result import Termination
from optplan.solvers.control.settings import Progress, Solver

ALL_SOLVERS = tuple(solver.value for solver in sorted(Solver, key=lambda solver: solver is Solver.AUTO))


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Printable, Mapping[str, Plan]):
    """Each solver's plan, by its name. `failures` has the reason for each solver that found none.

    A plan that was priced by another model than the first plan, or for another runtime, is priced again like that one.
    """

    plans: dict[str, Plan]
    failures: dict[str, str]

    def __post_init__(self) -> None:
        plans = dict(self.plans)
        for name, plan in plans.items():
            first = next(iter(plans.values()))
            if (describe_model(plan.job), plan.price.runtime) != (describe_model(first.job), first.price.runtime):
                if (alike := priced_like(plan, first)) is None:
                    raise InvalidInput(f"the plan of {name} cannot be priced by {describe_model(first.job)}")
                plans[name] = alike
        freeze(self, plans=plans)

    @property
    def best(self) -> Plan:
        return min(self.values(), key=lambda plan: (plan.critical_path_ms, plan.gap))

    def __getitem__(self, solver: str) -> Plan:
        return self.plans[solver]

    def __iter__(self) -> Iterator[str]:
        return iter(self.plans)

    def __len__(self) -> int:
        return len(self.plans)

    def _blocks(self) -> list[Block]:
        best = self.best
        memory = best.job.topology.fast_memory
        titles = ("solver", "critical path ms", "over best", "bound ms", "gap", f"peak {memory}", "shards", "seconds")
        rows = [
            (
                solver,
                format_ms(plan.critical_path_ms),
                f"{plan.critical_path_ms / best.critical_path_ms - 1 if best.critical_path_ms else 0:.2%}",
                format_ms(plan.lower_bound_ms) if plan.lower_bound_ms else "-",
                format_gap(plan.gap),
                format_bytes(peak_bytes(plan)),
                f"{sum(len(placement.shards) for placement in plan.placements):,}",
                f"{plan.report.seconds:.1f}" if plan.report else "-",
            )
            for solver, plan in self.items()
        ]
        return [
            f"Plans for {describe_job(best.job)}",
            f"Modelled times of the embeddings alone, by the {best.cost_model} model",
            Grid(titles, "<>>>>>>>", rows),
            *(f"{solver} found no plan: {reason}" for solver, reason in self.failures.items()),
        ]


def compare(
    topology: Topology | Job,
    tables: Iterable[Table] | None = None,
    *,
    solvers: Iterable[str] = ALL_SOLVERS,
    progress: Callable[[str, Progress], object] | None = None,
    **options: Any,
) -> Comparison:
    """Runs each solver in turn, with the arguments of `optimize`. The time limit is for each.

    `progress` is called with the solver's name and its progress. Ctrl-C returns the plans so far.
    """
    for key in options.keys() & {"solver", "store"}:
        raise InvalidInput(f"compare runs each of `solvers` afresh, and takes no {key}")
    names = dict.fromkeys(choice("solver", name, Solver).value for name in one_or_many("solvers", solvers))
    job = as_job(topology, tables, **{key: options.pop(key) for key in JOB_OPTIONS if key in options})
    result = Comparison({}, {})
    for name in names:
        try:
            plan = optimize(job, solver=name, progress=partial(progress, name) if progress else None, **options)
        except NoPlanFound as error:
            result.failures[name] = str(error)
            continue
        except KeyboardInterrupt:
            if not result:
                raise
            break
        result.plans[name] = plan
        if plan.report and plan.report.termination == Termination.INTERRUPTED:
            break
    if not result:
        raise NoPlanFound("; ".join(f"{name}: {reason}" for name, reason in result.failures.items()))
    return result
