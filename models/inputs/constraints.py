"""What a user allows for one table."""

from collections.abc import Iterable
from dataclasses import dataclass

from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_DIM, MAX_RANKS, MAX_SHARD_WIDTH
from optplan.models.common.validation import Choice, choice, freeze, number, one_or_many, text, whole_number

DEFAULT_MIN_PARTITION = 32  # the time model undercharges narrower shards, which waste most of a GPU warp
DEFAULT_CACHE_LOAD_FACTOR = 0.2


@dataclass(frozen=True, init=False)
class Constraints:
    """Limits on how one table is sharded. `None` leaves the choice to the solver.

    Args:
        min_partition: The narrowest shard of a column split. Default 32.
        max_partition: The widest shard.
        cache_load_factor: The part of the rows that a cached kernel keeps in fast memory. Default 0.2.
        ranks: The ranks that may hold a shard.
        group: Tables with the same group sit whole on one rank.
    """

    sharding_types: tuple[ShardingType, ...] | None
    compute_kernels: tuple[ComputeKernel, ...] | None
    min_partition: int | None
    max_partition: int | None
    cache_load_factor: float | None
    ranks: tuple[int, ...] | None
    group: str | None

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
    ) -> None:
        if ranks is not None:
            ranks = tuple(sorted({whole_number("ranks", r, 0, MAX_RANKS - 1) for r in one_or_many("ranks", ranks)}))
        if cache_load_factor is not None and number("cache_load_factor", cache_load_factor, 0, 1) == 0:
            raise InvalidInput("cache_load_factor must be above 0")
        freeze(
            self,
            sharding_types=_choices("sharding_types", sharding_types, ShardingType),
            compute_kernels=_choices("compute_kernels", compute_kernels, ComputeKernel),
            min_partition=None if min_partition is None else whole_number("min_partition", min_partition, 1, MAX_DIM),
            max_partition=None if max_partition is None else whole_number("max_partition", max_partition, 1, MAX_DIM),
            cache_load_factor=None if cache_load_factor is None else float(cache_load_factor),
            ranks=ranks,
            group=None if group is None else text("group", group),
        )
        if self.min_partition and self.max_partition and self.min_partition > self.max_partition:
            raise InvalidInput(f"min_partition {min_partition} is above max_partition {max_partition}")

    @property
    def widest(self) -> int:
        """The widest shard allowed."""
        return min(self.max_partition or MAX_SHARD_WIDTH, MAX_SHARD_WIDTH)

    def overridden_by(self, other: "Constraints") -> "Constraints":
        return Constraints(**vars(self) | {key: value for key, value in vars(other).items() if value is not None})


def _choices(field: str, values: object, choices: type[Choice]) -> tuple[Choice, ...] | None:
    if values is None:
        return None
    chosen = {choice(field, value, choices) for value in one_or_many(field, values)}
    return tuple(member for member in choices if member in chosen)


UNCONSTRAINED = Constraints()
