"""The choices that a plan makes only if it is asked to, or if the job does not otherwise fit."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from optplan.models.common.enums import Optimizer
from optplan.models.inputs.job import Job
from optplan.models.inputs.table import Table
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import Split


class LastResort(Enum):
    """In the order in which they are tried: few timings stand behind the first, but the second changes training."""

    OFFLOADING = "offloading"
    COLUMN_SPLITS = "column splits"

    def applies_to(self, job: Job, table: Table) -> bool:
        """Whether this is a last resort for the table, and not a choice like any other."""
        given = job.constraints_of(table.name)
        if self is LastResort.OFFLOADING:
            return not given.asks_for_offloading if given.prefer_fast_memory is None else given.prefer_fast_memory
        if not job.exact_training or job.inference:
            return False
        if given.prefer_whole_columns is not None:
            return given.prefer_whole_columns
        return job.optimizer_of(table) is Optimizer.ROWWISE_ADAGRAD and not given.asks_for_column_splits

    def is_in(self, table: Table, split: Split) -> bool:
        return split.kernel.is_offloaded if self is LastResort.OFFLOADING else split.width < table.dim

    def is_taken_by(self, job: Job, placement: Placement) -> bool:
        table, width = job.table(placement.table), int(placement.shards.widths[0])
        split = Split(placement.sharding_type, placement.compute_kernel, width)
        return self.is_in(table, split) and self.applies_to(job, table)


@dataclass(frozen=True)
class Avoiding:
    """Narrows the candidates to those without a last resort, for each table that has any such."""

    resort: LastResort

    def key(self, job: Job, table: Table) -> bool:
        return self.resort.applies_to(job, table)

    def narrow(self, job: Job, table: Table, splits: tuple[Split, ...]) -> tuple[Split, ...]:
        return tuple(split for split in splits if not self.resort.is_in(table, split)) or splits

    def rules_out(self, job: Job, placement: Placement, left: Callable[[], tuple[Split, ...]]) -> bool:
        return self.resort.is_taken_by(job, placement) and not self.resort.is_in(job.table(placement.table), left()[0])
