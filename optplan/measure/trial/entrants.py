"""The plans that a trial times: TorchRec's, the best by the model, and good ones that are unlike it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optplan.display.saving import priced_like
from optplan.models.common.enums import Exchange, Memory, Pooling, ShardingType
from optplan.models.common.errors import Infeasible, InvalidInput, NoPlanFound
from optplan.models.inputs.job import Job, table_ids
from optplan.models.inputs.table import Table
from optplan.models.sharding.candidates import splits_of_tables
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


def choose_entrants(job: Job, count: int, solve: Solve, given: Mapping[str, Plan], for_torchrec: bool) -> list[Entrant]:
    """Returns up to `count` plans of ours, then TorchRec's, and then those given.

    With `for_torchrec` ours suit its runtime. If the best by the model does not, it comes first and is not counted.
    """
    best = solve(job, 1.0)
    others = [_stock(job, best)]
    for name, plan in given.items():
        alike = priced_like(plan, best)
        others.append(Entrant(name, alike, "" if alike else "it is a plan for other tables or ranks"))
    chosen, unsuited = {BEST: best}, []
    if for_torchrec:
        job = _for_torchrec(job)
        if not _suits_torchrec(best):
            unsuited = [Entrant(BEST, best)]
            chosen = dict(_solved({"best for TorchRec's runtime": job}, solve, 1.0, best))
    if len(chosen) < count:
        other_model = "hardware" if best.cost_model == "torchrec" else "torchrec"
        variants = {f"best by the {other_model} model": job.naming(other_model)}
        variants |= {name: _without(job, [kinds] * len(job.tables)) for name, kinds in _BANNED.items()}
        slowest = _SLOWEST * next(iter(chosen.values()), best).critical_path_ms
        pool = {
            name: plan
            for name, plan in _solved(variants, solve, _SHARE_FOR_VARIANT, best)
            if plan.critical_path_ms <= slowest and (not for_torchrec or _suits_torchrec(plan))
        }
        chosen |= most_unlike([*chosen.values(), *(plan for _, plan, _ in others if plan)], pool, count - len(chosen))
    return [*unsuited, *(Entrant(*each) for each in chosen.items()), *others]


def fits(plan: Plan) -> bool:
    return all((plan.price.used[memory] <= plan.job.topology.capacity(memory)).all() for memory in Memory)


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


def _without(job: Job, banned: list[set[ShardingType]]) -> Job:
    """Takes some sharding types from each table that has others."""
    constraints = dict(job.constraints)
    for table, splits, kinds in zip(job.tables, splits_of_tables(job, drop_absorbed_types=False), banned, strict=True):
        if left := {split.sharding_type for split in splits} - kinds:
            constraints[table.name] = replace(job.constraints_of(table.name), sharding_types=tuple(left))
    return replace(job, constraints=constraints)


def _for_torchrec(job: Job) -> Job:
    """Rules out what TorchRec's runtime lacks or gets wrong, as far as constraints can say it."""
    from optplan.torchrec.reading.shapes import DIVIDED_LATER, Collection

    collection = Collection(job.tables, job.batch_size, job.topology)
    sequences = sum(table.is_sequence for table in job.tables)  # which must agree on the width of their column shards

    def faulty(table: Table) -> set[ShardingType]:
        kinds = {kind for kind in ShardingType if collection.type_fault(table, kind)}
        kinds |= set(DIVIDED_LATER if table.pooling is Pooling.MEAN else ())
        return kinds | ({ShardingType.COLUMN_WISE} if table.is_sequence and sequences > 1 else set())

    constraints = {
        table.name: replace(job.constraints_of(table.name), exchanges=(Exchange.OUTPUTS,))
        for table in job.tables
        if not (table.is_sequence or job.constraints_of(table.name).exchanges == (Exchange.DISTINCT_ROWS,))
    }
    replicas = 1 if job.replicas == "auto" else job.replicas
    narrowed = replace(job, constraints={**job.constraints, **constraints}, replicas=replicas)
    return _without(narrowed, list(map(faulty, job.tables)))


def _suits_torchrec(plan: Plan) -> bool:
    from optplan.measure.torchrec_step import sharders_for, sharding_plan_for
    from optplan.torchrec import JobModel

    try:
        sharding_plan_for(plan, JobModel(plan.job), sharders_for(plan.job, deduplicates=True))
    except InvalidInput:
        return False
    return True
