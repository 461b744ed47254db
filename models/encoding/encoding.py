"""From a job to a `Problem`, and from an `Assignment` back to placements."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from optplan.models.common.arrays import Ints, expand
from optplan.models.common.enums import ShardingType
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.loads import is_overlapped
from optplan.models.encoding.groups import allowed_ranks, items_of, mixes
from optplan.models.encoding.split_loads import SplitLoads, memory_order, split_loads, uneven_split
from optplan.models.inputs.job import Job
from optplan.models.problem.problem import Assignment, Candidates, Problem, slots_for, tidy_loads
from optplan.models.sharding.candidates import ABSORBED_BY
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import Split, make_shards, row_shards, span_of
from optplan.models.step.phases import PhaseKey


@dataclass(frozen=True)
class Encoding:
    """A job as a `Problem`. An item is one table, or all the tables of a small group.

    `picks[kind][n, member]` is the split that a kind's nth candidate gives to each of an item's tables.
    """

    model: CostModel
    problem: Problem
    phases: list[PhaseKey]
    setups: list[Setup]
    items: list[list[int]]
    splits: list[tuple[Split, ...]]
    picks: list[Ints]

    @property
    def job(self) -> Job:
        return self.model.job

    def splits_for(self, item: int, candidate: int) -> list[tuple[int, Split]]:
        """Each table of an item, with the split that this candidate gives it."""
        kind = self.problem.item_kind[item]
        picks = self.picks[kind][candidate - self.problem.first_candidate[kind]]
        return [(table, self.splits[table][pick]) for table, pick in zip(self.items[item], picks, strict=True)]

    def tables_with(self, item: int) -> list[int]:
        """The tables of an item and of the rest of its group."""
        leader = self.problem.leader[item]
        return [table for tables in self.items[leader : leader + self.problem.group_size[item]] for table in tables]

    def decode(self, assignment: Assignment) -> list[Placement]:
        """The placements of an assignment, in the order of the job's tables."""
        candidates, placements = self.problem.candidates, {}
        for item, candidate in enumerate(assignment.choice):
            starts = assignment.starts[self.problem.first_slot[item] :][: candidates.pieces[candidate]]
            for index, split in self.splits_for(item, candidate):
                placements[index] = place_split(self.job, index, split, starts)
        return [placements[index] for index in sorted(placements)]


def encode(model: CostModel, *, merge_identical: bool = True) -> Encoding:
    """With `merge_identical`, tables that cost the same are items of one kind, which solvers count together."""
    job, splits = model.job, model.splits()
    items, leader = items_of(job, [len(choices) for choices in splits])
    kinds: dict[object, int] = {}
    merges = [merge_identical and not job.constraints_of(job.tables[item[0]].name).group for item in items]
    keys = [model.table_key(item[0]) if merge else item[0] for item, merge in zip(items, merges, strict=True)]
    item_kind = np.array([kinds.setdefault(key, len(kinds)) for key in keys])
    examples = [items[item] for item in np.unique(item_kind, return_index=True)[1]]

    tables = [table for example in examples for table in example]
    priced = split_loads(model, tables, [splits[table] for table in tables])
    first_split = dict(zip(tables, accumulate((len(splits[table]) for table in tables), initial=0), strict=False))
    picks = [mixes([len(splits[table]) for table in example]) for example in examples]
    parts = [
        own + np.array([first_split[t] for t in example], np.int64)
        for own, example in zip(picks, examples, strict=True)
    ]
    problem = _assemble(model, item_kind, leader, examples, parts, priced)
    return Encoding(model, problem, priced.phases, [setup for setup, _ in priced.setup_cost], items, splits, picks)


def place_split(job: Job, index: int, split: Split, first_ranks: Sequence[int] | Ints) -> Placement:
    """The job's table at this index, with a piece at each of `first_ranks`."""
    table = job.tables[index]
    if split.row_weights is None:
        shards = make_shards(table, split.sharding_type, job.replica, first_ranks)
    else:
        shards = row_shards(table, *uneven_split(job, index, split.row_weights))
    return Placement(table.name, split.sharding_type, split.kernel, shards, split.cache_load_factor, split.exchange)


def _assemble(
    model: CostModel, item_kind: Ints, leader: Ints, examples: list[list[int]], parts: list[Ints], priced: SplitLoads
) -> Problem:
    """Adds up the splits' loads into candidates. `parts[kind][n]` lists the splits of a kind's nth candidate."""
    job = model.job
    kind = expand(np.array([len(each) for each in parts]))[0]
    sizes = np.array([len(example) for example in examples])[kind]
    part_candidate, part_position = expand(sizes)
    part_split = np.concatenate([each.ravel() for each in parts])
    lead = part_split[part_position == 0]

    loads = tidy_loads(priced.loads)
    if sizes.max() > 1:
        first_load = np.searchsorted(loads.candidate, np.arange(len(priced.span) + 1))
        part, index = expand(np.diff(first_load)[part_split])
        loads = tidy_loads(replace(loads.take(first_load[part_split[part]] + index), candidate=part_candidate[part]))

    needed = priced.setups[part_split]
    pairs = np.unique((part_candidate[:, None] * len(priced.setup_cost) + needed)[needed >= 0])
    owner, column = expand(np.bincount(pairs // len(priced.setup_cost)))
    setups = np.full((len(kind), column.max() + 1), -1)
    setups[owner, column] = pairs % len(priced.setup_cost)

    span = priced.span[lead]
    masks, mask = _masks(job, examples, kind, span)
    cost, overlapped_cost = (np.bincount(part_candidate, each[part_split]).astype(np.float64) for each in priced.cost)
    pieces, larger, one_host = priced.pieces[lead], priced.larger[lead], priced.one_host[lead]
    candidates = Candidates(kind, pieces, larger, span, one_host, mask, cost, overlapped_cost, setups)
    return Problem(
        ranks_per_host=job.replica.local_world_size,
        weight=np.ones(len(priced.phases)),
        capacity=np.array([model.room(memory) for memory in memory_order(job)], dtype=np.float64),
        item_kind=item_kind,
        leader=leader,
        module=np.unique([job.tables[example[0]].module for example in examples], return_inverse=True)[1][item_kind],
        first_slot=slots_for(item_kind, candidates),
        candidates=candidates,
        loads=loads,
        masks=masks,
        setup_cost=np.array(list(priced.setup_cost.values()), dtype=np.float64),
        overlapped=np.array([is_overlapped(job, phase) for phase in priced.phases], bool),
        overlapped_setups=np.array([overlapped for _, overlapped in priced.setup_cost]),
        dense_ms=job.dense_ms,
    )


def _masks(job: Job, examples: list[list[int]], kind: Ints, span: Ints) -> tuple[np.ndarray, Ints]:
    world_size = job.replica.world_size
    rows = {np.ones(world_size, bool).tobytes(): 0}
    mask = np.zeros(len(kind), np.int64)
    first = np.searchsorted(kind, np.arange(len(examples) + 1))
    limited = allowed_ranks(job)
    for index, example in enumerate(examples):
        if example[0] not in limited:
            continue
        allowed = np.isin(np.arange(world_size), list(limited[example[0]]))
        for candidate in range(first[index], first[index + 1]):
            if span[candidate] < world_size:  # a row-wise split has loads only on the ranks that it may use
                starts = np.repeat(allowed.reshape(-1, span[candidate]).all(axis=1), span[candidate])
                mask[candidate] = rows.setdefault(starts.tobytes(), len(rows))
    return np.array([np.frombuffer(row, bool) for row in rows]), mask


def with_plainest_types(model: CostModel, placements: Sequence[Placement]) -> list[Placement]:
    """Where no table of a module splits its columns, calls them table-wise or table-row-wise, which costs no more."""
    job, renamed = model.job, list(placements)
    if not model.types_absorb:
        return renamed
    collectives = defaultdict(list)
    for index, placement in enumerate(placements):
        collectives[job.tables[index].module, placement.sharding_type].append(index)
    for plain in (ShardingType.TABLE_WISE, ShardingType.TABLE_ROW_WISE):
        span = span_of(plain, job.replica)
        for (_, sharding_type), indices in collectives.items():
            if sharding_type is ABSORBED_BY[plain] and all(
                len(placements[index].shards) == span
                and plain in (job.constraints_of(placements[index].table).sharding_types or [plain])
                for index in indices
            ):
                for index in indices:
                    renamed[index] = replace(placements[index], sharding_type=plain)
    return renamed
