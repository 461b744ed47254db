"""Says why no plan fits, and what to relax."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Device, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import Encoding, encode
from optplan.models.encoding.holdings import Holding
from optplan.models.encoding.split_loads import memory_order
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job
from optplan.models.problem.problem import Assignment, Problem
from optplan.models.problem.shortfall import shortfall

_NAMES_SHOWN = 3


class _Cause(NamedTuple):
    """Why some tables do not fit, and what to do about it."""

    reason: str
    advice: str
    tables: Sequence[int]


def why_infeasible(
    encoding: Encoding, closest: Assignment | None, holdings: list[list[Holding]] | None, tried_all_rows: bool = False
) -> str:
    """For a job whose candidates hold no plan. It says that none exists only where no other shape could fit."""
    job, every_table = encoding.job, range(len(encoding.job.tables))
    whole = too_large_for_any_split(encoding, holdings) if holdings else None
    is_proved = whole is not None or not _untried(encoding, every_table, tried_all_rows)
    together = whole or (None if is_proved and tried_all_rows else _too_large_together(encoding))
    unpacked = f"the tables cannot be packed onto the ranks, although each fits alone{how_close(encoding, closest)}."
    cause = _too_large_alone(encoding) or _Cause(together or unpacked, _advice(job), every_table)
    if is_proved or not _untried(encoding, cause.tables, tried_all_rows=False):
        return f"no plan exists: {cause.reason} {cause.advice}"
    untried = " or ".join(_untried(encoding, every_table, tried_all_rows))
    return f"no plan made of the candidates fits: {cause.reason} That proof does not cover {untried}. {cause.advice}"


def too_large_for_any_split(encoding: Encoding, holdings: list[list[Holding]]) -> str | None:
    """Says so if the tables take more than all the ranks have, whatever their shapes."""
    first = np.cumsum([0] + [len(each) for each in holdings[:-1]])
    least = np.array([holding.least for each in holdings for holding in each])

    def least_of(memories: list[int]) -> Floats:
        by_table = np.minimum.reduceat(least[:, memories].sum(axis=1), first)
        return np.array([by_table[tables].sum() for tables in encoding.items])

    return _short_in_total(encoding, least_of)


def is_too_large(encoding: Encoding) -> bool:
    """Whether the candidates' sizes alone show that none of their plans fits."""
    return bool(_too_large_alone(encoding) or _too_large_together(encoding))


def how_close(encoding: Encoding, closest: Assignment | None) -> str:
    """A clause about the packing that overflows least, if there is one."""
    if closest is None:
        return ""
    problem = encoding.problem
    excess = problem.load_of(closest)[problem.phases :] - problem.capacity
    memory, rank = np.unravel_index(excess.argmax(), excess.shape)
    item, starts = problem.pieces_of(closest)
    here = np.unique(item[(starts <= rank) & (rank < starts + problem.candidates.span[closest.choice[item]])])
    largest = here[np.argsort(-_total_bytes(problem)[memory, closest.choice[here]], kind="stable")]
    return (
        f": the closest packing found is {_bytes(excess.max())} short of {memory_order(encoding.job)[memory]} "
        f"on rank {rank}, which holds {_names(encoding, largest)}"
    )


def _untried(encoding: Encoding, tables: Iterable[int], tried_all_rows: bool) -> list[str]:
    """The kinds of legal shape that are no candidates for these tables, and that might fit where those do not."""
    rows = columns = caches = False
    for index in tables:
        table, splits = encoding.job.tables[index], encoding.splits[index]
        allowed, kernels = encoding.job.constraints_of(table.name), {split.kernel for split in splits}
        rows |= any(split.sharding_type is ShardingType.ROW_WISE for split in splits)
        may_split = any(kind.splits_columns for kind in allowed.sharding_types or ShardingType) and not allowed.group
        columns |= may_split and table.dim % 4 == 0 and table.dim >= 2 * max(allowed.min_partition or 0, 4)
        if ComputeKernel.FUSED_UVM in kernels:  # it takes less of every memory than with any cache
            kernels.discard(ComputeKernel.FUSED_UVM_CACHING)
        caches |= not allowed.cache_load_factor and any(kernel.is_cached for kernel in kernels)
    has_choice = encoding.problem.ranks > 1
    kinds = {
        "other splits of rows": rows and has_choice and not tried_all_rows,
        "unequal or narrower splits of columns": columns and has_choice,
        "smaller caches": caches,
    }
    return [kind for kind, is_untried in kinds.items() if is_untried]


def _too_large_alone(encoding: Encoding) -> _Cause | None:
    problem, job = encoding.problem, encoding.job
    short = shortfall(problem)
    least = np.minimum.reduceat(short.sum(axis=1), problem.first_candidate[:-1])[problem.item_kind]
    if not least.any():
        return None
    item = int(least.argmax())
    first, last = problem.first_candidate[problem.item_kind[item] :][:2]
    nearest = first + int(short[first:last].sum(axis=1).argmin())
    split = encoding.splits_for(item, nearest)[0][1]
    lacks = " and ".join(
        f"{_bytes(n)} short of {m}" for m, n in zip(memory_order(job), short[nearest], strict=True) if n
    )
    more = len(np.unique(problem.leader[least > 0])) - 1
    others = f" {more:,} more do not fit either." if more else ""
    tables = encoding.tables_with(item)
    lift = _constraints_to_lift(job, tables)
    return _Cause(
        f"{_name(encoding, item)} does not fit even alone: at best ({split.sharding_type}, {split.kernel}) a rank is "
        f"{lacks}.{others}",
        f"It would fit without its {lift} constraint." if lift else _advice(job),
        tables,
    )


def _too_large_together(encoding: Encoding) -> str | None:
    problem = encoding.problem
    total = np.where(shortfall(problem).any(axis=1), np.inf, _total_bytes(problem))
    first = problem.first_candidate[:-1]
    return _short_in_total(
        encoding, lambda some: np.minimum.reduceat(total[some].sum(axis=0), first)[problem.item_kind]
    )


def _short_in_total(encoding: Encoding, least_of: Callable[[list[int]], Floats]) -> str | None:
    """`least_of` gives the bytes that each item needs of some memories together."""
    problem, memories = encoding.problem, memory_order(encoding.job)
    for some in ([0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]):
        needs = least_of(some)
        if needs.sum() > (room := problem.capacity[some].sum()):
            return (
                f"the tables need at least {format_bytes(needs.sum())} of {' and '.join(memories[m] for m in some)}, "
                f"and the ranks have {format_bytes(room)} for them: {_bytes(needs.sum() - room)} short. The largest "
                f"are {_names(encoding, np.argsort(-needs, kind='stable'))}."
            )
    return None


def _constraints_to_lift(job: Job, indices: list[int]) -> str:
    """Each constraint that these tables would fit without, or else all of them if that is what it takes."""
    tables = [job.tables[index] for index in indices]
    given = {table.name: vars(job.constraints_of(table.name)) for table in tables}
    fields = list(dict.fromkeys(field for values in given.values() for field, value in values.items() if value))

    def fits_without(*lifted: str) -> bool:
        looser = {name: Constraints(**values | dict.fromkeys(lifted)) for name, values in given.items()}
        try:
            problem = encode(cost_model_of(replace(job, tables=tuple(tables), constraints=looser))).problem
        except InvalidInput:
            return False
        return bool(np.logical_or.reduceat(~shortfall(problem).any(axis=1), problem.first_candidate[:-1]).all())

    enough = " or ".join(field for field in fields if fits_without(field))
    return enough or (" and ".join(fields) if fields and fits_without(*fields) else "")


def _advice(job: Job) -> str:
    ways = ["add ranks or memory"]
    if job.constraints:
        ways.append("loosen the constraints")
    if job.replica.reserved_fraction:
        ways.append("lower reserved_fraction")
    if not job.inference:
        ways.append(
            "give the ranks more " + ("ddr or ssd" if job.replica.device is Device.CUDA else "ssd") + " to offload to"
        )
    return f"To make room, {', '.join(ways)}, or use a smaller dtype, optimizer or batch."


def _total_bytes(problem: Problem) -> Floats:
    """The bytes that each candidate takes on all ranks together, as memories x candidates."""
    loads = problem.loads
    total = np.zeros((problem.resources, len(problem.candidates.kind)))
    np.add.at(total, (loads.resource, loads.candidate), problem.load_totals)
    return total[problem.phases :]


def _name(encoding: Encoding, item: int) -> str:
    name = encoding.job.tables[encoding.items[item][0]].name
    group = encoding.job.constraints_of(name).group
    return f"group {group!r}" if group else f"table {name!r}"


def _names(encoding: Encoding, items: np.ndarray) -> str:
    return ", ".join(list(dict.fromkeys(_name(encoding, item) for item in items))[:_NAMES_SHOWN])


def _bytes(amount: float) -> str:
    return f"{format_bytes(amount)} ({amount:,.0f} bytes)"
