"""Which of a rank's shards share a TBE."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import ComputeKernel, DataType, Optimizer
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.runtime.lookups.base import padded
from optplan.runtime.lookups.dense import is_large
from optplan.runtime.lookups.table_settings import TableSettings
from optplan.runtime.lookups.tbe import most_bags, most_features

_ROOM_FOR_BAGS = 4  # a TBE takes batches at least this many times as large as those that the job declares


class LookupKind(NamedTuple):
    """Shards share a TBE if they agree in all of these fields. A field that does not matter to them is `None`.

    `part` numbers the TBEs of shards that agree in all else, but have too many features for one.
    """

    kernel: ComputeKernel
    settings: TableSettings
    optimizer: Optimizer
    is_sequence: bool
    weighted: bool
    is_raw: bool
    dtype: DataType | None
    padded_width: int | None
    unpadded_part: float | None
    module: str | None
    large_table: str | None
    batch_octave: int | None
    part: int = 0


class LookupKinds:
    """Gives column blocks their kinds of lookup, one after the other, in the same way on every rank."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._features: dict[LookupKind, Ints] = defaultdict(lambda: np.zeros(job.replica.world_size, np.int64))

    def assign(
        self, table: Table, width: int, kernel: ComputeKernel, settings: TableSettings, holders: list[int]
    ) -> LookupKind:
        kind, added = _lookup_kind(self._job, table, width, kernel, settings), len(table.feature_names)
        if kind.batch_octave is not None:
            bags = _ROOM_FOR_BAGS * self._job.batch_size * 2**kind.batch_octave * self._consumers(kind)
            while (used := self._features[kind][holders].max()) and used + added > most_features(math.ceil(bags)):
                kind = kind._replace(part=kind.part + 1)
            self._features[kind][holders] += added
        return kind

    def largest_batch(self, kind: LookupKind) -> int:
        """The most bags of a feature that one rank may send to any rank's TBE of this kind, on CUDA."""
        return most_bags(1 if kind.is_sequence else int(self._features[kind].max())) // self._consumers(kind)

    def _consumers(self, kind: LookupKind) -> int:
        return 1 if kind.kernel is ComputeKernel.DENSE or kind.is_sequence else self._job.replica.world_size


def _lookup_kind(job: Job, table: Table, width: int, kernel: ComputeKernel, settings: TableSettings) -> LookupKind:
    padded_width = padded(width, table.dtype)
    is_fused = kernel not in (ComputeKernel.DENSE, ComputeKernel.QUANT)
    return LookupKind(
        kernel=kernel,
        settings=settings,
        optimizer=job.optimizer_of(table.name),
        is_sequence=table.is_sequence,
        weighted=table.weighted,
        is_raw=table.is_raw,
        dtype=None if kernel is ComputeKernel.QUANT and not table.is_sequence else table.dtype,
        padded_width=padded_width if table.is_sequence or kernel.is_cached else None,
        unpadded_part=width / padded_width
        if is_fused and job.optimizer_of(table.name) is Optimizer.ROWWISE_ADAGRAD
        else None,
        module=table.module if kernel is ComputeKernel.DENSE else None,
        large_table=table.name if kernel is ComputeKernel.DENSE and is_large(table) else None,
        batch_octave=None if table.is_sequence else _batch_octave(table, job.batch_size),
    )


def _batch_octave(table: Table, batch_size: int) -> int:
    """A TBE pads every feature to its largest batch, so tables that declare very different ones are kept apart."""
    bags = max(size * n for size, n in zip(table.feature_batch_sizes(batch_size), table.num_poolings, strict=True))
    return round(math.log2(max(bags, 1) / batch_size))
