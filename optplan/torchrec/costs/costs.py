"""A TorchRec model as a job for the solvers, costed by our own model where that covers it, and else by TorchRec."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from torchrec.distributed.planner.types import Enumerator, ShardingOption

from optplan.models.common.enums import ComputeKernel, Memory, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.costs import checker, pricing
from optplan.models.costs.pricing import Phase, Price
from optplan.models.encoding import encoding
from optplan.models.encoding.encoding import Encoding
from optplan.models.inputs.job import Job
from optplan.models.sharding.placement import Placement
from optplan.models.step.perf_models import PerfModel, ShardTimes
from optplan.torchrec.convert.placements import as_option
from optplan.torchrec.costs.estimates import estimate, has_stock_estimators
from optplan.torchrec.costs.option_loads import shard_costs, shard_loads
from optplan.torchrec.costs.option_problem import option_encoding
from optplan.torchrec.costs.option_splits import costed_choices
from optplan.torchrec.reading.kernels import nearest_kernel
from optplan.torchrec.reading.model_tables import ModelTable, is_standard


class OwnCosts:
    """Our model costs every candidate at once, and TorchRec only the plan that is chosen."""

    def __init__(self, job: Job, tables: Sequence[ModelTable], enumerator: Enumerator) -> None:
        self.job = job
        self.tables = {table.name: table for table in tables}
        self._enumerator = enumerator

    def encode(self, job: Job, *, merge_identical: bool = True) -> Encoding:
        return encoding.encode(job, merge_identical=merge_identical)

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
        are_alike = not rated_by and _are_types_alike(job, ordered, enumerator)
        self._rules = job if are_alike else replace(job, perf_model=model)
        self._choices = costed_choices(self._rules, ordered, enumerator)
        digest = hashlib.blake2b(digest_size=16)
        for choices in self._choices:
            digest.update(np.concatenate(choices.costs).astype("<f8").tobytes())
        model.version = f"{job.perf_model.version}, {digest.hexdigest()}"
        self.job = replace(job, perf_model=model)

    def encode(self, job: Job, *, merge_identical: bool = True, preferred: ShardingType | None = None) -> Encoding:
        """With `preferred`, a table that may have that sharding type is offered no other."""
        choices = [each.of_type(preferred) or each for each in self._choices] if preferred else self._choices
        return option_encoding(self._rules, choices, merge_identical)

    def price(self, placements: Sequence[Placement]) -> Price:
        job, world_size = self.job, self.job.topology.world_size
        tables = [self.tables[placement.table] for placement in placements]
        costs = [shard_costs(job, t, [option])[0] for t, option in zip(tables, self.options(placements), strict=True)]
        loads = shard_loads(job, [(job.table(p.table).module, p.sharding_type) for p in placements], costs)
        ranks = np.concatenate([placement.shards.ranks for placement in placements])
        phases = [
            Phase(name, tuple(np.sum([np.bincount(ranks[i], ms, world_size) for i, ms in parts], axis=0).tolist()))
            for name, parts in loads.phases.items()
        ]
        used = {memory: tuple(map(int, np.bincount(ranks, loads.used[memory], world_size))) for memory in Memory}
        return replace(pricing.price(job, placements), phases=tuple(phases), used=used)

    def check(self, job: Job, placements: Sequence[Placement]) -> Price:
        if sorted(placement.table for placement in placements) != sorted(self.tables):
            raise InvalidInput("each table must be placed once")
        return checker.check_fits(job, self.price(placements))

    def options(self, placements: Sequence[Placement]) -> list[ShardingOption]:
        if is_standard(self._enumerator):
            return super().options(placements)
        return [self._listed_option(placement) for placement in placements]

    def _listed_option(self, placement: Placement) -> ShardingOption:
        kind, sizes = placement.sharding_type, [list(shard.size) for shard in placement.shards]
        wanted = kind, placement.compute_kernel, placement.cache_load_factor or 0, sizes
        for split, listed, _ in self._choices[self.job.table_index[placement.table]].candidates:
            offered = split.sharding_type, split.kernel, split.cache_load_factor, [list(s.size) for s in listed.shards]
            if offered == wanted:
                option, ranks = copy.copy(listed), [shard.rank for shard in placement.shards]
                option.shards = [replace(shard, rank=rank) for shard, rank in zip(listed.shards, ranks, strict=True)]
                return option
        raise InvalidInput(f"table {placement.table!r}: the enumerator does not offer its {kind} split")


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
