"""The order of the keys in a `KeyedTensor` from TorchRec's sharded `EmbeddingBagCollection`.

It follows from the plan, and a model that takes `values()` whole has learned it. Sharding types come in the order of
their first tables. Within a type, ranks come in order; within a rank, its TBEs in the order of their first tables; and
within a TBE, the tables as they are declared. A table of several column shards comes where the first of those does.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement


@dataclass(frozen=True)
class Seat:
    """What a placement decides of a table's place in that order: the first rank and the width of each piece."""

    table: str
    sharding_type: ShardingType
    compute_kernel: ComputeKernel
    ranks: tuple[int, ...]
    widths: tuple[int, ...]

    @classmethod
    def of(cls, placement: Placement) -> "Seat":
        shards = placement.shards.array
        pieces = shards[:1] if placement.sharding_type.fills_world else shards[shards[:, 1] == 0]
        ranks = (0,) if placement.sharding_type.fills_world else tuple(pieces[:, 0].tolist())
        return cls(
            placement.table, placement.sharding_type, placement.compute_kernel, ranks, tuple(pieces[:, 4].tolist())
        )


KeyOrder = tuple[Seat, ...]
"""The seats of a job's pooled tables. They give the order once it is known how the model declares its tables."""


def seats_of(job: Job, placements: Sequence[Placement]) -> KeyOrder:
    return tuple(Seat.of(placement) for placement in placements if not job.table(placement.table).is_sequence)


def in_key_order(
    order: KeyOrder | None,
    job: Job,
    declared: Sequence[str],
    settings: Mapping[str, Hashable] | None = None,
    prefetches: bool = False,
) -> list[str]:
    """Sorts the tables of one collection, which are given as it declares them. Those without a seat come last.

    Args:
        settings: For each table, whatever else kept it from sharing a TBE, such as a learning rate of its own.
        prefetches: Whether the sharder's `fused_params` had `prefetch_pipeline`, which parts cached tables by width.
    """
    seats = {seat.table: seat for seat in order or ()}
    by_type: dict[ShardingType, dict[int, dict[Hashable, list[str]]]] = defaultdict(lambda: defaultdict(dict))
    for name in filter(seats.__contains__, declared):
        seat, table = seats[name], job.table(name)
        kernel = seat.compute_kernel
        is_apart = kernel is ComputeKernel.KEY_VALUE or (prefetches and kernel.is_cached)
        for rank, width in zip(seat.ranks, seat.widths, strict=True):
            kind = table.dtype, table.pooling, job.optimizer_of(table), (settings or {}).get(name)
            by_type[seat.sharding_type][rank].setdefault((*kind, is_apart and (kernel, width)), []).append(name)
    tbes = (tbe for ranks in by_type.values() for rank in sorted(ranks) for tbe in ranks[rank].values())
    return list(dict.fromkeys([*(name for tbe in tbes for name in tbe), *declared]))
