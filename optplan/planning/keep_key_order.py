"""Keeps the order of a `KeyedTensor`'s keys on TorchRec's runtime, where the placements decide it.

Nearly any move changes that order. So the tables of a collection that has several keep their sharding types and their
ranks, and only the other tables are planned.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from optplan.models.common.enums import ComputeKernel, Runtime, ShardingType
from optplan.models.common.errors import InvalidInput, NoPlanFound
from optplan.models.costs.checker import check
from optplan.models.costs.cost_model import CostModel
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.placement import Placement, Shards
from optplan.models.sharding.splits import Split, make_shards, span_of
from optplan.models.sharding.torchrec_shapes import collections_of
from optplan.plan import Plan
from optplan.result.key_order import Seat, seats_of

ADVICE = "If the model reads its features by name, pass features_by_name=True. `shard` keeps the order under any plan."

_IN_ONE_TBE = {ComputeKernel.FUSED, ComputeKernel.FUSED_UVM}  # a cache may have a TBE of its own, which comes later


@dataclass(frozen=True)
class Seating:
    """Narrows the candidates of some tables to their seats, which are on the ranks of today's job."""

    seats: Mapping[str, Seat]

    @classmethod
    def of(cls, job: Job, previous: Plan) -> "Seating":
        if job.features_by_name or job.runtime is not Runtime.TORCHREC:
            return cls({})
        old = {seat.table: seat for seat in previous.key_order or seats_of(previous.job, previous.placements)}
        seats: dict[str, Seat] = {}
        for tables in collections_of(job):
            same = [t for t in tables if t.name in old and sum(old[t.name].widths) == t.dim]
            if len(same) < 2:
                continue
            if len(same) < len(tables):
                name = next(table.name for table in tables if table not in same)
                warnings.warn(
                    f"keep_layout: the new or wider table {name!r} may shift its collection's keys", stacklevel=3
                )
            seats |= _on_these_ranks(job, previous.job, [old[table.name] for table in same])
        return cls(seats)

    def applied_to(self, model: CostModel) -> CostModel:
        job, constraints = model.job, dict(model.job.constraints)
        for name, seat in self.seats.items():
            if not seat.sharding_type.fills_world:
                ranks = np.add.outer(seat.ranks, np.arange(span_of(seat.sharding_type, job.replica))).ravel().tolist()
                if not set(job.constraints_of(name).ranks or ranks).issuperset(ranks):
                    raise _cannot_keep(seat, "its ranks constraint now rules that out")
                constraints[name] = replace(job.constraints_of(name), ranks=tuple(ranks))
        return model.but(constraints=constraints).narrowed(self)

    def restored(self, model: CostModel, plan: Plan) -> Plan:
        """The plan for the model's own job. A search may have swapped a table's pieces, or renamed its type."""
        model, placements = model.with_replicas(plan.replicas), list(plan.placements)
        for name, seat in self.seats.items():
            index, job = model.job.table_index[name], model.job
            if not seat.sharding_type.fills_world:
                shards = make_shards(job.tables[index], seat.sharding_type, job.replica, seat.ranks).array.copy()
                columns = np.column_stack([np.cumsum(seat.widths) - seat.widths, seat.widths])
                shards[:, [2, 4]] = columns.repeat(len(shards) // len(columns), axis=0)
                placements[index] = replace(placements[index], sharding_type=seat.sharding_type, shards=Shards(shards))
        try:
            return replace(plan, job=model.job, placements=tuple(placements), price=check(model, placements))
        except InvalidInput as error:
            raise NoPlanFound(f"the tables cannot stay on their ranks: {error}") from None

    def key(self, job: Job, table: Table) -> Seat | None:
        return self.seats.get(table.name)

    def narrow(self, job: Job, table: Table, splits: tuple[Split, ...]) -> tuple[Split, ...]:
        seat = self.seats[table.name]
        kind, allowed = seat.sharding_type, job.constraints_of(table.name)
        alike = [s for s in splits if s.kernel is seat.compute_kernel or {s.kernel, seat.compute_kernel} <= _IN_ONE_TBE]
        if kind.fills_world:
            kept = [split for split in alike if split.sharding_type is kind]
        else:  # the candidates leave out a type that another absorbs, and widths that are seldom worth trying
            width = table.dim // len(seat.ranks)
            kept = [split._replace(sharding_type=kind, width=width, row_weights=None) for split in alike]
        if not kept or kind not in (allowed.sharding_types or [kind]) or max(seat.widths) > allowed.widest:
            raise _cannot_keep(seat, "its constraints, or what TorchRec runs correctly, now rule that out")
        return tuple(dict.fromkeys(kept))

    def rules_out(self, job: Job, placement: Placement, left: Callable[[], tuple[Split, ...]]) -> bool:
        return placement.table in self.seats and Seat.of(placement) != self.seats[placement.table]


def _on_these_ranks(job: Job, old_job: Job, seats: list[Seat]) -> dict[str, Seat]:
    """Only the order of a sharding type's ranks matters, so on another cluster they spread out or close up."""
    by_type: dict[ShardingType, list[Seat]] = defaultdict(list)
    for seat in seats:
        by_type[seat.sharding_type].append(seat)
    moved: dict[str, Seat] = {}
    for kind, alike in by_type.items():
        used = sorted({rank for seat in alike for rank in seat.ranks})
        span, old_span = span_of(kind, job.replica), span_of(kind, old_job.replica)
        places = job.replica.world_size // span
        old_places = max(old_job.replica.world_size // old_span, used[-1] // old_span + 1)
        if len(used) > places:
            raise _cannot_keep(
                alike[0], f"its collection's {kind} tables need {len(used)} places, and there are {places}"
            )
        stride = 1 if kind is ShardingType.TABLE_COLUMN_WISE else places // old_places  # its pieces share a host
        fits = stride and used[-1] // old_span < places
        new = {rank: span * (rank // old_span * stride if fits else index) for index, rank in enumerate(used)}
        moved |= {seat.table: replace(seat, ranks=tuple(new[rank] for rank in seat.ranks)) for seat in alike}
    return moved


def _cannot_keep(seat: Seat, cause: str) -> InvalidInput:
    return InvalidInput(
        f"keep_layout cannot keep the order of a KeyedTensor's keys: table {seat.table!r} was {seat.sharding_type} "
        f"({seat.compute_kernel}), and {cause}. {ADVICE}"
    )
