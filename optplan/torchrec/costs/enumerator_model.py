"""The cost model for a job that ours do not cover alone: TorchRec's enumerator lists and sizes every candidate."""

import copy
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from torchrec.distributed.planner.types import Enumerator, ShardingOption

from optplan.models.common.arrays import Flags, Floats
from optplan.models.common.enums import ComputeKernel, Memory, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.memory import ShardMemory, dense_gradient_bytes
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement, Shard
from optplan.models.sharding.splits import Split
from optplan.models.step.perf_models import OF_TORCHREC, CriticalPath, PerfModel, ShardTimes
from optplan.torchrec.convert.placements import as_option
from optplan.torchrec.costs.estimates import TIMES, estimate, has_stock_estimators, shard_costs
from optplan.torchrec.costs.option_splits import Candidate, costed_candidates
from optplan.torchrec.reading.model_tables import ModelTable, is_standard, nearest_kernel


def estimated_options(
    tables: Mapping[str, ModelTable], enumerator: Enumerator, placements: Sequence[Placement]
) -> list[ShardingOption]:
    """TorchRec's options for these placements, with their ranks and its estimates."""
    options = [as_option(tables[placement.table], placement) for placement in placements]
    estimate(enumerator, options)
    return options


class EnumeratorModel(CostModel):
    """An enumerator's options and their memory as a cost model, with the times of `timer`, or else the enumerator's.

    Its `job` is only the nearest one of ours, and holds a digest of the figures. A pickle of it has the figures that
    are known so far, which are enough to explain a plan, and nothing of the TorchRec model.
    """

    has_other_kernels = True

    def __init__(
        self,
        job: Job,
        tables: Mapping[str, ModelTable],
        enumerator: Enumerator,
        timer: type[CostModel] | None = None,
        rated_by: str = "",
    ) -> None:
        super().__init__(job)
        self._tables, self._enumerator = tables, enumerator
        self._timer = timer(job.but(perf_model=CriticalPath())) if timer else None
        self.is_torchrecs = timer is None
        ordered = [tables[table.name] for table in job.tables]
        self._absorbs = super().types_absorb and not rated_by and _are_types_alike(job, ordered, enumerator)
        self._sizes_decide = has_stock_estimators(enumerator)
        self._candidates = costed_candidates(job, ordered, enumerator, self._absorbs, reads_profile=bool(timer))
        distinct = {id(candidates): candidates for candidates in self._candidates}  # alike tables share theirs
        known = {key: self._figures_of(candidates) for key, candidates in distinct.items()}
        self._known = [known[id(candidates)] for candidates in self._candidates]
        digest = hashlib.blake2b(digest_size=16)
        for candidate in chain.from_iterable(self._candidates):
            digest.update(candidate.costs[:, len(TIMES) if timer else 0 :].astype("<f8").tobytes())
        source = "options" if timer else "estimates"
        self.job = job.but(perf_model=_OfEnumerator(job.perf_model, source, rated_by, digest.hexdigest()))

    def shard_times(self, batch: ShardBatch) -> ShardTimes:
        if self._timer:
            return self._timer.shard_times(batch)
        return batch.times(None, **dict(zip(TIMES, self._figures(batch), strict=False)))

    def shared_times(self, batch: ShardBatch) -> ShardTimes | None:
        return self._timer.shared_times(batch) if self._timer else None

    def fixed_times(self, batch: ShardBatch) -> Mapping[Setup, ShardTimes]:
        return self._timer.fixed_times(batch) if self._timer else super().fixed_times(batch)

    def memory(self, batch: ShardBatch) -> ShardMemory:
        used = dict(zip(Memory, self._figures(batch)[len(TIMES) :], strict=True))
        if not self.is_torchrecs:  # its estimate leaves out a data-parallel table's gradient
            used[self.job.replica.fast_memory] = used[self.job.replica.fast_memory] + dense_gradient_bytes(batch)
        return ShardMemory(used, super().memory(batch).state)

    def offered_splits(self) -> list[tuple[Split, ...]]:
        return [tuple(candidate.split for candidate in candidates) for candidates in self._candidates]

    def table_key(self, index: int) -> Hashable:
        return super().table_key(index), *((each.split, each.costs.tobytes()) for each in self._candidates[index])

    @property
    def types_absorb(self) -> bool:
        return self._absorbs

    @cached_property
    def rows_matter(self) -> Flags:
        return super().rows_matter | (not self._sizes_decide)

    def preferring(self, sharding_type: ShardingType) -> Self:
        """The same model, in which a table that may have this sharding type has no other."""
        narrowed = copy.copy(self)
        narrowed._candidates = [
            [c for c in each if c.split.sharding_type is sharding_type] or each for each in self._candidates
        ]
        return narrowed

    def options(self, placements: Sequence[Placement]) -> list[ShardingOption]:
        if is_standard(self._enumerator):
            return estimated_options(self._tables, self._enumerator, placements)
        return [self._listed_option(placement) for placement in placements]

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, object]:
        lists = {id(each): [candidate._replace(option=None) for candidate in each] for each in self._candidates}
        return vars(self) | {
            "job": self.job.but(perf_model=CriticalPath()),  # other ranks may lack the class of a user's
            "_candidates": [lists[id(each)] for each in self._candidates],
            "_tables": None,
            "_enumerator": None,
        }

    def _figures(self, batch: ShardBatch) -> Floats:
        """Returns `shard_costs` with a column for each shard. One that no candidate has is estimated on first use."""
        shards, found = batch.shards, []
        columns = shards.table, shards.cache_load_factor, shards.first_row, shards.rows, shards.width
        for table, factor, first_row, rows, width in zip(*(column.tolist() for column in columns), strict=True):
            known = self._known[table]
            key = batch.sharding_type, batch.kernel, factor, 0 if self._sizes_decide else first_row, rows, width
            if key not in known:
                name, shard = self.job.tables[table].name, Shard(0, (first_row, 0), (rows, width))
                [option] = self.options([Placement(name, batch.sharding_type, batch.kernel, [shard], factor or None)])
                known[key] = shard_costs(self.job, self._tables[name], option)[0]
            found.append(known[key])
        return np.array(found).T

    def _figures_of(self, candidates: list[Candidate]) -> dict[tuple[object, ...], Floats]:
        known: dict[tuple[object, ...], Floats] = {}
        for split, option, costs in candidates:
            for shard, figures in zip(option.shards, costs, strict=True):
                first_row = 0 if self._sizes_decide else shard.offset[0]
                key = split.sharding_type, split.kernel, split.cache_load_factor, first_row, *shard.size
                known[key] = np.maximum(known.get(key, 0), figures)
        return known

    def _listed_option(self, placement: Placement) -> ShardingOption:
        kind, sizes = placement.sharding_type, [list(shard.size) for shard in placement.shards]
        wanted = kind, placement.compute_kernel, placement.cache_load_factor or 0, sizes
        for split, listed, _ in self._candidates[self.job.table_index[placement.table]]:
            offered = split.sharding_type, split.kernel, split.cache_load_factor, [list(s.size) for s in listed.shards]
            if offered == wanted:
                option, ranks = copy.copy(listed), [shard.rank for shard in placement.shards]
                option.shards = [replace(shard, rank=rank) for shard, rank in zip(listed.shards, ranks, strict=True)]
                return option
        raise InvalidInput(f"table {placement.table!r}: the enumerator does not offer its {kind} split")


class _OfEnumerator(PerfModel):
    """A perf model under another name, so that a plan is never taken for one that our own costs would give."""

    def __init__(self, model: PerfModel, source: str, rated_by: str, digest: str) -> None:
        self._model, self.version = model, f"{model.version}, {digest}"
        self._name = f"{model.name}{OF_TORCHREC}{source}" + (f", rated by {rated_by}" if rated_by else "")

    @property
    def name(self) -> str:
        return self._name

    def phases(self, shard: ShardTimes) -> Mapping[str, ArrayLike]:
        return self._model.phases(shard)


def _are_types_alike(job: Job, tables: Sequence[ModelTable], enumerator: Enumerator) -> bool:
    """Whether the same shards are on offer, at the same cost, as table-wise or column-wise, and so on."""
    return (
        is_standard(enumerator)
        and has_stock_estimators(enumerator)
        and not job.inference
        and all(table.takes_any_columns or table.id_map_bytes for table in tables)  # the latter are only row-wise
        and all(table.has_every_pair and table.column_width in (None, table.table.dim) for table in tables)
        and not any(nearest_kernel(kernel) is ComputeKernel.KEY_VALUE for table in tables for kernel in table.kernels)
    )
