"""Says why no plan fits, and what to relax."""

from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Device
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import Encoding, encode
from optplan.models.encoding.split_loads import memory_order
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job
from optplan.models.problem.problem import Assignment, Problem
from optplan.models.problem.shortfall import shortfall

_NAMES_SHOWN = 3


def why_infeasible(encoding: Encoding, closest: Assignment | None) -> str:
    return (
        _too_large_alone(encoding)
        or _too_large_together(encoding)
        or (
            f"the tables cannot be packed onto the ranks, although each fits alone{how_close(encoding, closest)}. "
            + _advice(encoding.job)
        )
    )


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


def _too_large_alone(encoding: Encoding) -> str | None:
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
    others = f" {np.count_nonzero(least) - 1:,} more do not fit either." if np.count_nonzero(least) > 1 else ""
    lift = _constraints_to_lift(job, encoding.items[item])
    return (
        f"{_name(encoding, item)} does not fit even alone: at best ({split.sharding_type}, {split.kernel}) a rank is "
        f"{lacks}.{others} " + (f"It would fit without its {lift} constraint." if lift else _advice(job))
    )


def _too_large_together(encoding: Encoding) -> str | None:
    problem, memories = encoding.problem, memory_order(encoding.job)
    total = np.where(shortfall(problem).any(axis=1), np.inf, _total_bytes(problem))
    for some in ([0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]):
        needs = np.minimum.reduceat(total[some].sum(axis=0), problem.first_candidate[:-1])[problem.item_kind]
        if needs.sum() > (room := problem.capacity[some].sum()):
            return (
                f"the tables need at least {format_bytes(needs.sum())} of {' and '.join(memories[m] for m in some)}, "
                f"and the ranks have {format_bytes(room)} for them: {_bytes(needs.sum() - room)} short. The largest "
                f"are {_names(encoding, np.argsort(-needs, kind='stable'))}. {_advice(encoding.job)}"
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
    if job.replica.device is Device.CUDA and job.replica.reserved_fraction:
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
    np.add.at(total, (loads.resource, loads.candidate), loads.amount * (loads.stop - loads.start))
    return total[problem.phases :] * problem.candidates.pieces


def _name(encoding: Encoding, item: int) -> str:
    name = encoding.job.tables[encoding.items[item][0]].name
    group = encoding.job.constraints_of(name).group
    return f"group {group!r}" if group else f"table {name!r}"


def _names(encoding: Encoding, items: np.ndarray) -> str:
    return ", ".join(_name(encoding, item) for item in items[:_NAMES_SHOWN])


def _bytes(amount: float) -> str:
    return f"{format_bytes(amount)} ({amount:,.0f} bytes)"
