"""The solvers' `Problem`, from an enumerator's costed options."""

from collections.abc import Sequence

import numpy as np

from optplan.models.common.arrays import Floats, expand
from optplan.models.common.enums import ShardingType
from optplan.models.encoding.encoding import Encoding
from optplan.models.encoding.split_loads import memory_order
from optplan.models.inputs.job import Job
from optplan.models.problem.problem import Candidates, Loads, Problem, slots_for, tidy_loads
from optplan.torchrec.costs.option_loads import shard_loads
from optplan.torchrec.costs.option_splits import Candidate, Choices


def option_encoding(job: Job, choices: Sequence[Choices], merge_identical: bool) -> Encoding:
    """`choices` is in the order of the job's tables."""
    candidates, costs = zip(*choices, strict=True)
    splits = [tuple(candidate.split for candidate in each) for each in candidates]
    kinds: dict[object, int] = {}
    keys = [
        (table.module, table.rows, table.dim, splits[i], np.concatenate(costs[i]).tobytes()) if merge_identical else i
        for i, table in enumerate(job.tables)
    ]
    item_kind = np.array([kinds.setdefault(key, len(kinds)) for key in keys])
    examples = np.unique(item_kind, return_index=True)[1]
    kind = expand(np.array([len(splits[example]) for example in examples]))[0]
    listed = [candidate for example in examples for candidate in candidates[example]]
    tables = [job.tables[example] for example in examples[kind]]

    listed_costs = (cost for example in examples for cost in costs[example])
    of_one_piece = [cost[: len(each.edges) - 1] for each, cost in zip(listed, listed_costs, strict=True)]
    collectives = [(table.module, each.split.sharding_type) for table, each in zip(tables, listed, strict=True)]
    loads, phases = _loads(job, listed, collectives, of_one_piece)

    setups = {collective: number for number, collective in enumerate(dict.fromkeys(collectives))}
    pieces = np.array([table.dim // each.split.width for table, each in zip(tables, listed, strict=True)])
    one_host = np.array([each.split.sharding_type is ShardingType.TABLE_COLUMN_WISE for each in listed]) & (pieces > 1)
    columns = Candidates(
        kind=kind,
        pieces=pieces,
        span=np.array([each.edges[-1] for each in listed]),
        one_host=one_host,
        mask=np.zeros_like(kind),
        cost=np.zeros(len(kind)),
        setups=np.array([[setups[collective]] for collective in collectives]),
    )
    problem = Problem(
        ranks_per_host=job.topology.local_world_size,
        weight=np.ones(phases),
        capacity=np.array([job.topology.capacity(memory) for memory in memory_order(job)], dtype=np.float64),
        item_kind=item_kind,
        first_slot=slots_for(item_kind, columns),
        candidates=columns,
        loads=loads,
        masks=np.ones((1, job.topology.world_size), bool),
        setup_cost=np.zeros(len(setups)),
    )
    picks = [np.arange(len(splits[example]))[:, None] for example in examples]
    return Encoding(job, problem, [[index] for index in range(len(splits))], splits, picks)


def _loads(
    job: Job, listed: Sequence[Candidate], collectives: Sequence[tuple[str, ShardingType]], costs: Sequence[Floats]
) -> tuple[Loads, int]:
    """The loads of one piece of each candidate, and the number of phases."""
    candidate = expand(np.array(list(map(len, costs))))[0]
    start = np.array([edge for each in listed for edge in each.edges[:-1]])
    stop = np.array([edge for each in listed for edge in each.edges[1:]])
    added = shard_loads(job, collectives, costs)
    resources = [*added.phases.values(), *([(np.arange(len(start)), added.used[m])] for m in memory_order(job))]
    parts = [(run, np.full(len(run), number), amount) for number, each in enumerate(resources) for run, amount in each]
    run, resource, amount = map(np.concatenate, zip(*parts, strict=True))
    return tidy_loads(Loads(candidate[run], resource, start[run], stop[run], amount)), len(added.phases)
