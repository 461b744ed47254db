"""What the runtime asks of a compute kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import DataType, Optimizer
from optplan.models.inputs.table import Table
from optplan.runtime.lookups.initial_weights import initial_rows
from optplan.runtime.lookups.optimizers import OptimizerSettings, state_widths

CHUNK_VALUES = 2**22  # the most weights that are read, written or sent at once


@dataclass(frozen=True)
class LocalShard:
    """A rectangle of a table, never empty, that this rank holds. The load factor and scratch rows size its cache."""

    table: Table
    first_row: int
    first_column: int
    rows: int
    width: int
    cache_load_factor: float | None = None
    scratch_rows: int = 0
    optimizer: Optimizer = Optimizer.SGD

    @property
    def padded_width(self) -> int:
        return padded(self.width, self.table.dtype)

    @property
    def columns(self) -> range:
        return range(self.first_column, self.first_column + self.width)

    @property
    def is_rowwise(self) -> bool:
        return self.optimizer is Optimizer.ROWWISE_ADAGRAD

    def state_widths(self, width: int) -> list[int]:
        """The columns of each FP32 state that goes with this many of its columns."""
        return state_widths(self.optimizer, width)


@dataclass(frozen=True)
class Context:
    """What all of a rank's lookups share."""

    device: torch.device
    rank: int = 0
    seed: int = 0
    storage_dir: Path | None = None


class Bags(NamedTuple):
    """A lookup's input. Ids are checked, and count from the first row of their shard.

    The TBE has one feature for each feature of each shard, in order. All have the same number of bags, so `offsets`
    has `features * bags + 1` entries; for sequence tables, all of a feature's ids are one bag. `ids` and `offsets`
    are both int32 or both int64. `counts` has the number of each feature's ids, on the host.
    """

    ids: Tensor
    offsets: Tensor
    counts: Ints
    weights: Tensor | None = None


class Lookup(ABC):
    """Some of a rank's shards behind one TBE.

    They agree in kernel, data type, optimizer, and whether they are weighted or sequence tables. Sequence tables and
    cached kernels also agree in padded width, and under row-wise Adagrad all agree in the part of it that is padding.

    Attributes:
        note_rows: If it is set, it must be told the shard and the rows of whatever changes weights outside a step.
    """

    def __init__(self, shards: Sequence[LocalShard], context: Context) -> None:
        self.shards = tuple(shards)
        self.context = context
        self.note_rows: Callable[[int, Tensor], None] | None = None

    @abstractmethod
    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        """The FP32 output, outside autograd.

        It is `[bags, padded widths of all features]`, summed over each bag, or `[ids, padded width]` for sequence
        tables. `expected` says that an `update` of these very bags is likely to follow, with these settings, which a
        kernel may prepare for.
        """

    def update(self, bags: Bags, gradient: Tensor, settings: OptimizerSettings) -> None:
        """Takes one step from the gradient of the output for any bags. It neither changes nor keeps the gradient.

        The settings are for the shards' own optimizer, or for SGD, which leaves the state alone.
        """
        raise NotImplementedError(f"{type(self).__name__} does not train by itself")

    @abstractmethod
    def read(self, shard: int, start: int, stop: int) -> list[Tensor]:
        """The weights and then each optimizer state of these rows, without padding. They may be views.

        Each is `[rows, width]`, but for the state of row-wise Adagrad, which is `[rows, 1]`.
        """

    @abstractmethod
    def write(self, shard: int, start: int, values: Sequence[Tensor]) -> None:
        """Stores values like those of `read`, from any device and data type. Weights alone leave the state as it is."""

    @abstractmethod
    def gather(self, shard: int, rows: Tensor) -> list[Tensor]:
        """Copies of values like those of `read`, for any distinct rows. It may overlap a `prefetch`."""

    @abstractmethod
    def scatter(self, shard: int, rows: Tensor, values: Sequence[Tensor]) -> None:
        """Stores values with the types and the device that `gather` gave. It may overlap a `prefetch`."""

    def prefetch(self, bags: Bags) -> None:  # noqa: B027
        """Announces the bags of a coming `forward`. If that gets another object, these bags were dropped.

        It runs on the prefetch thread, so it may block, and may overlap an `update`, `gather` and `scatter`, but no
        other call.
        """

    def initialize(self, shard: int) -> None:
        """Gives a new shard its default weights."""
        local, device = self.shards[shard], self.context.device
        for start, stop in row_chunks(0, local.rows, local.width):
            rows = torch.arange(local.first_row + start, local.first_row + stop, device=device)
            self.write(shard, start, [initial_rows(local.table, rows, local.columns, self.context.seed)])

    def flush(self) -> None:  # noqa: B027
        """Writes cached rows back to where the table lives."""

    def close(self) -> None:  # noqa: B027
        """Releases files and threads."""


def padded(width: int, dtype: DataType) -> int:
    return width + -width % dtype.width_multiple


def row_chunks(start: int, stop: int, width: int, values: int | None = None) -> Iterator[tuple[int, int]]:
    """Cuts a range of rows into ranges of at most this many values, by default few enough to copy."""
    step = max(1, (values or CHUNK_VALUES) // width)
    return ((first, min(first + step, stop)) for first in range(start, stop, step))
