"""The plans that a trial times: TorchRec's, the best by the model, and good ones that are unlike it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optplan.display.saving import priced_like
from optplan.models.common.enums import Memory, Runtime, ShardingType
from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound
from optplan.models.inputs.job import Job, table_ids
from optplan.models.sharding.candidates import splits_of_tables
from optplan.models.sharding.last_resorts import LastResort
from optplan.plan import Plan

STOCK = "TorchRec's"
BEST = "best by the model"

Solve = Callable[[Job, float], Plan]
"""Plans a job in this share of the time limit."""

_SHARE_FOR_VARIANT = 0.2
_SLOWEST = 2.0  # times the best plan's modelled time; a model is seldom that wrong, and such a plan wastes the clock
_BANNED = {
    "no column shards": {kind for kind in ShardingType if kind.splits_columns},
    "no row shards": {kind for kind in ShardingType if kind.splits_rows},
    "no data-parallel": {ShardingType.DATA_PARALLEL},
    "row shards only": {kind for kind in ShardingType if kind.splits_columns or not kind.splits_rows},
}


class Entrant(NamedTuple):
    """A plan, priced for the trial's job. Without one, `absence` says why."""

    name: str
    plan: Plan | None
    absence: str = ""


def choose_entrants(
    job: Job, count: int, solve: Solve, given: Mapping[str, Plan], runtimes: Collection[Runtime]
) -> list[Entrant]:
    """Returns up to `count` plans of ours, then TorchRec's, and then those given.

    Ours are planned for TorchRec's runtime if that is among `runtimes`. If optplan's is too, the best plan for that
    comes first and is not counted.
    """
    own = job.but(runtime=Runtime.OPTPLAN)
    for_torchrec = replace(job, runtime=Runtime.TORCHREC, replicas=job.replica_count)
    job = for_torchrec if Runtime.TORCHREC in runtimes else own
    best = solve(job, 1.0)
    others = [_stock(job, best)]
    for name, plan in given.items():
        alike = priced_like(plan, best)
        others.append(Entrant(name, alike, "" if alike else "it is a plan for other tables or ranks"))
    chosen, extra = {BEST: best}, []
    if len(runtimes) > 1 and (plan := solve(own, 1.0)).placements != best.placements:
        extra = [Entrant("best for optplan's runtime", plan)]
    if len(chosen) < count:
        other_model = "hardware" if best.cost_model == "torchrec" else "torchrec"
        variants = {f"best by the {other_model} model": job.naming(other_model)}
        variants |= {name: _without(job, kinds) for name, kinds in _BANNED.items()}
        slowest = _SLOWEST * best.critical_path_ms
        pool = {
            name: plan
            for name, plan in _solved(variants, solve, _SHARE_FOR_VARIANT, best)
            if plan.critical_path_ms <= slowest
        }
        chosen |= most_unlike([*chosen.values(), *(plan for _, plan, _ in others if plan)], pool, count - len(chosen))
    return [*extra, *(Entrant(*each) for each in chosen.items()), *others]


def fits(plan: Plan) -> bool:
    return all((plan.price.used[memory] <= plan.job.capacity(memory)).all() for memory in Memory)


def most_unlike(taken: list[Plan], pool: dict[str, Plan], count: int) -> dict[str, Plan]:
    """Picks, one by one, the plan that is farthest from all of those so far. It picks none that is split like one."""
    picked: dict[str, Plan] = {}
    fastest_first = sorted(pool, key=lambda name: pool[name].critical_path_ms)
    while len(picked) < count:
        so_far = [*taken, *picked.values()]
        nearest = [min((distance(pool[name], each) for each in so_far), default=1) for name in fastest_first]
        if not any(nearest):
            break
        name = fastest_first[int(np.argmax(nearest))]
        picked[name] = pool[name]
    return picked


def distance(first: Plan, second: Plan) -> float:
    """The part of the values looked up that is in tables which two plans split differently, whatever the ranks."""
    if first.replicas != second.replicas:
        return 1.0
    job = first.job
    values = [(table_ids(table, job.batch_size) + 1) * table.dim for table in job.tables]
    return float(np.average([_split(first, name) != _split(second, name) for name in first], weights=values))


def _split(plan: Plan, name: str) -> object:
    """A whole table is the same whether it is called table-wise or column-wise, and so on."""
    placement = plan[name]
    return len(placement.shards), len(placement.shards.column_starts), placement.compute_kernel, placement.exchange


def _stock(job: Job, like: Plan) -> Entrant:
    """TorchRec's planner has no replicas, and is told of a narrow wire by its sharders."""
    try:
        from optplan.measure.torchrec_step import sharders_for  # TorchRec need not be installed
        from optplan.torchrec import stock_plan

        plan = stock_plan(replace(job, replicas=1), sharders=sharders_for(job))
    except (ImportError, InvalidInput, NoPlanFound) as error:
        return Entrant(STOCK, None, str(error))
    return Entrant(STOCK, replace(priced_like(plan, like) or plan, report=plan.report))


def _solved(jobs: dict[str, Job], solve: Solve, share: float, best: Plan) -> Iterator[tuple[str, Plan]]:
    """Yields each job's plan as one for the job of `best`, whose bound holds for it too."""
    for name, job in jobs.items():
        try:
            plan = priced_like(solve(job, share), best)
        except (Infeasible, InvalidInput, NoPlanFound):
            continue
        if plan is not None and fits(plan):
            yield name, replace(plan, lower_bound_ms=min(best.lower_bound_ms, plan.critical_path_ms))


def _without(job: Job, banned: set[ShardingType]) -> Job:
    """Takes some sharding types from each table that has others. Naming the rest does not ask for column splits."""
    constraints = dict(job.constraints)
    for table, splits in zip(job.tables, splits_of_tables(job, drop_absorbed_types=False), strict=True):
        if left := {split.sharding_type for split in splits} - banned:
            constraints[table.name] = replace(
                job.constraints_of(table.name),
                sharding_types=tuple(left),
                prefer_whole_columns=LastResort.COLUMN_SPLITS.applies_to(job, table),
            )
    return replace(job, constraints=constraints)
