"""What a user allows for one table."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

from optplan.models.common.checked import Checked
from optplan.models.common.enums import ComputeKernel, Exchange, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_RANKS, MAX_SHARD_WIDTH
from optplan.models.common.validation import freeze, number, one_or_many, whole_number
from optplan.models.inputs.table import Width

Rank = Annotated[int, whole_number, 0, MAX_RANKS - 1]

DEFAULT_MIN_PARTITION = 32  # the time model undercharges narrower shards, which waste most of a GPU warp
DEFAULT_CACHE_LOAD_FACTOR = 0.2


@dataclass(frozen=True, init=False)
class Constraints(Checked):
    """Limits on how one table is sharded. `None` leaves the choice to the solver.

    Args:
        min_partition: The narrowest shard of a column split. Default 32.
        max_partition: The widest shard.
        cache_load_factor: The part of the rows that a cached kernel keeps in fast memory. Default 0.2.
        ranks: The ranks that may hold a shard.
        group: Tables with the same group sit whole on one rank.
        exchanges: Of "outputs" and "distinct_rows". By default the latter is tried on optplan's runtime, where a
            profile sizes it or a bag has about one id.
        prefer_whole_columns: Whether `exact_training` applies. By default it does under row-wise Adagrad, unless
            `sharding_types` names a type that splits columns, or there is a `min_partition`.
        prefer_fast_memory: Whether the table is offloaded only where the job does not otherwise fit. By default it
            is, unless `compute_kernels` names a kernel that offloads.
    """

    sharding_types: Annotated[tuple[ShardingType, ...], one_or_many] | None
    compute_kernels: Annotated[tuple[ComputeKernel, ...], one_or_many] | None
    min_partition: Width | None
    max_partition: Width | None
    cache_load_factor: Annotated[float, number, 0, 1] | None
    ranks: Annotated[tuple[Rank, ...], one_or_many] | None
    group: str | None
    exchanges: Annotated[tuple[Exchange, ...], one_or_many] | None
    prefer_whole_columns: bool | None
    prefer_fast_memory: bool | None

    def __init__(
        self,
        *,
        sharding_types: Iterable[ShardingType | str] | str | None = None,
        compute_kernels: Iterable[ComputeKernel | str] | str | None = None,
        min_partition: int | None = None,
        max_partition: int | None = None,
        cache_load_factor: float | None = None,
        ranks: Iterable[int] | int | None = None,
        group: str | None = None,
        exchanges: Iterable[Exchange | str] | str | None = None,
        prefer_whole_columns: bool | None = None,
        prefer_fast_memory: bool | None = None,
    ) -> None:
        self._set(locals())
        freeze(self, **{field: _in_order(value) for field, value in vars(self).items() if isinstance(value, tuple)})
        if self.cache_load_factor == 0:
            raise InvalidInput("cache_load_factor must be above 0")
        if self.min_partition and self.max_partition and self.min_partition > self.max_partition:
            raise InvalidInput(f"min_partition {min_partition} is above max_partition {max_partition}")

    @property
    def widest(self) -> int:
        """The widest shard that both these constraints and FBGEMM allow."""
        return min(self.max_partition or MAX_SHARD_WIDTH, MAX_SHARD_WIDTH)

    @property
    def asks_for_column_splits(self) -> bool:
        return bool(self.min_partition) or any(kind.splits_columns for kind in self.sharding_types or ())

    @property
    def asks_for_offloading(self) -> bool:
        return any(kernel.is_offloaded for kernel in self.compute_kernels or ())

    def overridden_by(self, other: "Constraints") -> "Constraints":
        return Constraints(**vars(self) | {key: value for key, value in vars(other).items() if value is not None})


def _in_order(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drops repeats, and sorts numbers by size and an enum's members as it declares them."""
    kind = type(values[0])
    return tuple(sorted(set(values), key=list(kind).index if issubclass(kind, Enum) else None))


UNCONSTRAINED = Constraints()
