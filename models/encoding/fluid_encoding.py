"""From a job to a `Fluid`, and from its shares back to placements."""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ShardingType
from optplan.models.encoding.encoding import Encoding, place_split
from optplan.models.encoding.split_loads import split_loads
from optplan.models.problem.fluid import Fluid
from optplan.models.problem.problem import Assignment
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import Split, proportional_rows

_FEWEST_ROWS = 1000  # on a rank; with fewer, rounding to whole rows would matter


def fluid_of(encoding: Encoding) -> Fluid | None:
    """Prices one lopsided split for each even one in the fast memory, and draws a line through its two sizes."""
    job, problem, ranks = encoding.job, encoding.problem, encoding.problem.ranks
    lopsided, found = (3,) + (1,) * (ranks - 1), []
    for kind, item in enumerate(np.unique(problem.item_kind, return_index=True)[1].tolist()):
        for candidate in problem.candidates_of(kind):
            table, split = encoding.splits_for(item, candidate)[0]
            if _is_fluid(encoding, table, split):
                found.append((candidate, table, (split._replace(row_weights=lopsided),)))
    if not found or job.replica.world_size == 1:
        return None
    candidates, tables, splits = zip(*found, strict=True)
    priced = split_loads(encoding.model, tables, splits)
    resource = [*map(encoding.phases.index, priced.phases), *range(problem.phases, problem.resources)]
    large, small = sizes = np.zeros((2, len(found), problem.resources))
    for rank, on_rank in enumerate(sizes):
        loads = priced.loads.take((priced.loads.start <= rank) & (rank < priced.loads.stop))
        np.add.at(on_rank, (loads.candidate, np.take(resource, loads.resource)), loads.amount)
    whole = ((large - small) * sum(lopsided) / 2).clip(0)
    return Fluid(np.array(candidates), (small - whole / sum(lopsided)).clip(0), whole)


def with_shares(encoding: Encoding, assignment: Assignment, shares: dict[int, Floats]) -> list[Placement]:
    """The placements of an assignment in which some items have these shares of their rows on each rank."""
    placements = encoding.decode(assignment)
    for item, share in shares.items():
        ((table, split),) = encoding.splits_for(item, assignment.choice[item])
        rows = proportional_rows(encoding.job.tables[table].rows, share)
        placements[table] = place_split(encoding.job, table, split._replace(row_weights=tuple(rows.tolist())), [0])
    return placements


def _is_fluid(encoding: Encoding, index: int, split: Split) -> bool:
    """Where ids are skewed, a shard's load is not linear in its rows."""
    table = encoding.job.tables[index]
    is_plain = split.sharding_type is ShardingType.ROW_WISE and split.row_weights is None
    is_linear = not (split.kernel.is_offloaded or encoding.model.rows_matter[index])
    return is_plain and is_linear and table.rows >= _FEWEST_ROWS * encoding.problem.ranks
