"""Tells the user when TorchRec's index dedup would pay. It is a switch of the sharder, which a plan cannot set."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from optplan.models.common.enums import Device, Exchange, ShardingType
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.plan import Plan
from optplan.torchrec.reading.model_tables import ModelTable
from optplan.torchrec.reading.sharders import can_deduplicate, deduplicates

_WORTH_A_WARNING = 0.05  # of the critical path


def recommend_deduplication(plan: Plan, tables: Mapping[str, ModelTable]) -> None:
    """Prices the same placements with the switch on, if a profile says how often ids repeat. It needs a GPU."""
    job = plan.job
    names = {name for name, table in tables.items() if can_deduplicate(table) and not deduplicates(table)}
    names -= {each.table for each in plan.placements if each.sharding_type is ShardingType.DATA_PARALLEL}
    if job.topology.device is Device.CPU or not any(getattr(job.profile_of(name), "miss_curves", ()) for name in names):
        return
    switched = [replace(p, exchange=Exchange.DISTINCT_ROWS) if p.table in names else p for p in plan.placements]
    model = cost_model_of(job)
    before, after = (price(model, placements).critical_path_ms for placements in (plan.placements, switched))
    if after < before * (1 - _WORTH_A_WARNING):
        warnings.warn(
            f"Ids repeat within a batch: by the {model.job.priced_by} model, the critical path would be "
            f"{1 - after / before:.0%} shorter with EmbeddingCollectionSharder(use_index_dedup=True), "
            "which changes only the order of sums.",
            stacklevel=5,
        )
