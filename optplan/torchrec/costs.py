"""A TorchRec model as a job for the solvers, costed by our own model where that covers it, and else by TorchRec."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from torchrec.distributed.planner.types import Enumerator, ShardingOption

from optplan.models import checker, encoding, pricing
from optplan.models.encoding import Encoding
from optplan.models.enums import ComputeKernel, Memory
from optplan.models.errors import InvalidInput
from optplan.models.job import Job
from optplan.models.perf_models import PerfModel, ShardTimes
from optplan.models.placement import Placement
from optplan.models.pricing import Phase, Price
from optplan.torchrec.estimates import estimate, has_stock_estimators
from optplan.torchrec.model_tables import ModelTable, is_standard
from optplan.torchrec.option_loads import shard_costs, shard_loads
from optplan.torchrec.option_problem import option_encoding
from optplan.torchrec.option_splits import Candidate, listed_candidates, widened_candidates
from optplan.torchrec.placements import as_option, nearest_kernel


class OwnCosts:
    """Our model costs every candidate at once, and TorchRec only the plan that is chosen."""

    def __init__(self, job: Job, tables: Sequence[ModelTable], enumerator: Enumerator) -> None:
        self.job = job
        self.tables = {table.name: table for table in tables}
        self._enumerator = enumerator

    def encode(self, job: Job, *, merge_identical: bool = True, keep_groups: bool = True) -> Encoding:
        return encoding.encode(job, merge_identical=merge_identical, keep_groups=keep_groups)

    def price(self, placements: Sequence[Placement]) -> Price:
        return pricing.price(self.job, placements)

    def check(self, job: Job, placements: Sequence[Placement]) -> Price:
        return checker.check(job, placements)

    def options(self, placements: Sequence[Placement]) -> list[ShardingOption]:
        """With their ranks, and TorchRec's estimates."""
        options = [as_option(self.tables[placement.table], placement) for placement in placements]
        estimate(self._enumerator, options)
        return options


class EnumeratorCosts(OwnCosts):
    """The enumerator costs every candidate. `job` then only names the tables, and holds a digest of the costs."""

    def __init__(self, job: Job, tables: Sequence[ModelTable], enumerator: Enumerator, rated_by: str = "") -> None:
        super().__init__(job, tables, enumerator)
        ordered = [self.tables[table.name] for table in job.tables]
        model = _OfEstimates(job.perf_model, rated_by)
        # With a perf model of its own, a job keeps the sharding types that would otherwise be redundant.
        self._rules = (
            job if not rated_by and _are_types_alike(job, ordered, enumerator) else replace(job, perf_model=model)
        )
        self._candidates = self._costed_candidates(ordered)
        self._costs = [
            shard_costs(job, table, [candidate.option for candidate in candidates])
            for table, candidates in zip(ordered, self._candidates, strict=True)
        ]
        digest = hashlib.blake2b(digest_size=16)
        for costs in self._costs:
            digest.update(np.concatenate(costs).astype("<f8").tobytes())
        model.version = f"{job.perf_model.version}, {digest.hexdigest()}"
        self.job = replace(job, perf_model=model)
        self.last_encoding: Encoding

    def encode(self, job: Job, *, merge_identical: bool = True, keep_groups: bool = True) -> Encoding:
        self.last_encoding = option_encoding(self._rules, self._candidates, self._costs, merge_identical)
        return self.last_encoding

    def price(self, placements: Sequence[Placement]) -> Price:
        job, world_size = self.job, self.job.topology.world_size
        tables = [self.tables[placement.table] for placement in placements]
        costs = [shard_costs(job, t, [option])[0] for t, option in zip(tables, self.options(placements), strict=True)]
        loads = shard_loads(job, [(job.table(p.table).module, p.sharding_type) for p in placements], costs)
        ranks = np.concatenate([placement.shards.array[:, 0] for placement in placements])
        phases = [
            Phase(name, tuple(np.sum([np.bincount(ranks[i], ms, world_size) for i, ms in parts], axis=0).tolist()))
            for name, parts in loads.phases.items()
        ]
        used = {memory: tuple(map(int, np.bincount(ranks, loads.used[memory], world_size))) for memory in Memory}
        return replace(pricing.price(job, placements), phases=tuple(phases), used=used)

    def check(self, job: Job, placements: Sequence[Placement]) -> Price:
        if sorted(placement.table for placement in placements) != sorted(self.tables):
            raise InvalidInput("each table must be placed once")
        price = self.price(placements)
        for memory in Memory:
            short = price.used[memory] - job.topology.capacity(memory)
            if short.max() > 0:
                raise InvalidInput(f"rank {short.argmax()} is {short.max():,} bytes short of {memory}")
        return price

    def options(self, placements: Sequence[Placement]) -> list[ShardingOption]:
        if is_standard(self._enumerator):
            return super().options(placements)
        return [self._listed_option(placement) for placement in placements]

    def _costed_candidates(self, tables: list[ModelTable]) -> list[list[Candidate]]:
        if is_standard(self._enumerator):
            candidates = widened_candidates(self._rules, tables, self._enumerator)
        else:
            candidates = [listed_candidates(self.job, table) for table in tables]
        for table in (table for table, each in zip(tables, candidates, strict=True) if not each):
            raise InvalidInput(
                f"table {table.name!r} has no option that can be used: TorchRec gives wrong numbers for uneven row "
                "shards, and optplan places neither unequal column shards nor several of the key_value kernel"
            )
        if is_standard(self._enumerator) or self.job.profile:
            self._enumerator.populate_estimates([candidate.option for each in candidates for candidate in each])
        return candidates

    def _listed_option(self, placement: Placement) -> ShardingOption:
        wanted = placement.sharding_type, placement.compute_kernel, [list(shard.size) for shard in placement.shards]
        for _, listed, _ in self._candidates[self.job.table_index[placement.table]]:
            sizes = [list(shard.size) for shard in listed.shards]
            is_cached_alike = listed.cache_load_factor in (
                None,
                placement.cache_load_factor or listed.cache_load_factor,
            )
            if is_cached_alike and (listed.sharding_type, nearest_kernel(listed.compute_kernel), sizes) == wanted:
                option = copy.copy(listed)
                option.shards = [
                    replace(s, rank=at.rank) for s, at in zip(listed.shards, placement.shards, strict=True)
                ]
                return option
        raise InvalidInput(
            f"table {placement.table!r}: the enumerator does not offer its {placement.sharding_type} split"
        )


class _OfEstimates(PerfModel):
    """A perf model under another name, so that a plan is never taken for one that our own costs would give."""

    def __init__(self, model: PerfModel, rated_by: str) -> None:
        self._model, self._rated_by = model, rated_by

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
