"""The cost model for what our formulas do not cover: TorchRec's enumerator costs every candidate."""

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
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.memory import ShardMemory
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.inputs.job import Job
from optplan.models.sharding.candidates import Split
from optplan.models.sharding.placement import Placement, Shard
from optplan.models.step.perf_models import PerfModel, ShardTimes
from optplan.torchrec.convert.placements import as_option
from optplan.torchrec.costs.estimates import TIMES, estimate, has_stock_estimators, shard_costs
from optplan.torchrec.costs.option_splits import costed_candidates
from optplan.torchrec.reading.model_tables import ModelTable, is_standard, nearest_kernel


def estimated_options(
    tables: Mapping[str, ModelTable], enumerator: Enumerator, placements: Sequence[Placement]
) -> list[ShardingOption]:
    """TorchRec's options for these placements, with their ranks and its estimates."""
    options = [as_option(tables[placement.table], placement) for placement in placements]
    estimate(enumerator, options)
    return options


class EnumeratorModel(CostModel):
    """An enumerator's figures as a cost model. Its `job` only names the tables, and holds a digest of the figures."""

    has_other_kernels = True

    def __init__(self, job: Job, tables: Mapping[str, ModelTable], enumerator: Enumerator, rated_by: str = "") -> None:
        super().__init__(job)
        self._tables, self._enumerator = tables, enumerator
        ordered = [tables[table.name] for table in job.tables]
        self._absorbs = super().types_absorb and not rated_by and _are_types_alike(job, ordered, enumerator)
        self._candidates = costed_candidates(job, ordered, enumerator, self._absorbs)
        self._known: dict[int, dict[tuple[object, ...], Floats]] = {}
        digest = hashlib.blake2b(digest_size=16)
        for candidate in chain.from_iterable(self._candidates):
            digest.update(candidate.costs.astype("<f8").tobytes())
        self.job = replace(job, perf_model=_OfEstimates(job.perf_model, rated_by, digest.hexdigest()))

    def shard_times(self, batch: ShardBatch) -> ShardTimes:
        return batch.times(None, **dict(zip(TIMES, self._figures(batch), strict=False)))

    def memory(self, batch: ShardBatch) -> ShardMemory:
        used = dict(zip(Memory, self._figures(batch)[len(TIMES) :], strict=True))
        return ShardMemory(used, super().memory(batch).state)

    def splits(self) -> list[tuple[Split, ...]]:
        return [tuple(candidate.split for candidate in candidates) for candidates in self._candidates]

    def table_key(self, index: int) -> Hashable:
        table = self.job.tables[index]
        return table.module, table.rows, table.dim, *((c.split, c.costs.tobytes()) for c in self._candidates[index])

    @property
    def types_absorb(self) -> bool:
        return self._absorbs

    @cached_property
    def rows_matter(self) -> Flags:
        return np.full(len(self.job.tables), not has_stock_estimators(self._enumerator))

    def preferring(self, sharding_type: ShardingType) -> Self:
        """The same model, in which a table that may have this sharding type has no other."""
        narrowed = copy.copy(self)
        narrowed._candidates = [
            [c for c in each if c.split.sharding_type is sharding_type] or each for each in self._candidates
        ]
        narrowed._known = {}
        return narrowed

    def options(self, placements: Sequence[Placement]) -> list[ShardingOption]:
        if is_standard(self._enumerator):
            return estimated_options(self._tables, self._enumerator, placements)
        return [self._listed_option(placement) for placement in placements]

    def _figures(self, batch: ShardBatch) -> Floats:
        """Returns `shard_costs` with a column for each shard. One that no candidate has is estimated on first use."""
        shards, found = batch.shards, []
        columns = shards.table, shards.cache_load_factor, shards.first_row, shards.rows, shards.width
        for table, factor, first_row, rows, width in zip(*(column.tolist() for column in columns), strict=True):
            known = self._known_figures(table)
            key = batch.sharding_type, batch.kernel, factor, first_row * self.rows_matter[table], rows, width
            if key not in known:
                name, shard = self.job.tables[table].name, Shard(0, (first_row, 0), (rows, width))
                [option] = self.options([Placement(name, batch.sharding_type, batch.kernel, [shard], factor or None)])
                known[key] = shard_costs(self.job, self._tables[name], option)[0]
            found.append(known[key])
        return np.array(found).T

    def _known_figures(self, table: int) -> dict[tuple[object, ...], Floats]:
        candidates = self._candidates[table]
        if id(candidates) not in self._known:  # tables that cost the same share their candidates
            known = self._known[id(candidates)] = {}
            for split, option, costs in candidates:
                for shard, figures in zip(option.shards, costs, strict=True):
                    first_row = shard.offset[0] * self.rows_matter[table]
                    key = split.sharding_type, split.kernel, split.cache_load_factor, first_row, *shard.size
                    known[key] = np.maximum(known.get(key, 0), figures)
        return self._known[id(candidates)]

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


class _OfEstimates(PerfModel):
    """A perf model under another name, so that a plan is never taken for one that our own costs would give."""

    def __init__(self, model: PerfModel, rated_by: str, digest: str) -> None:
        self._model, self._rated_by, self.version = model, rated_by, f"{model.version}, {digest}"

    @property
    def name(self) -> str:
        return f"{self._model.name} of TorchRec's estimates" + f", rated by {self._rated_by}" * bool(self._rated_by)

    def phases(self, shard: ShardTimes) -> Mapping[str, ArrayLike]:
        return self._model.phases(shard)


def _are_types_alike(job: Job, tables: Sequence[ModelTable], enumerator: Enumerator) -> bool:
    """Whether the same shards are on offer, at the same cost, as table-wise or column-wise, and so on."""
    return (
        is_standard(enumerator)
        and has_stock_estimators(enumerator)
        and not job.inference
        and all(table.has_every_pair and table.column_width in (None, table.table.dim) for table in tables)
        and not any(nearest_kernel(kernel) is ComputeKernel.KEY_VALUE for table in tables for kernel in table.kernels)
    )
