"""The calibrated model: the work that the runtime does for a shard, counted in units that each have a measured cost.

No count depends on a sharding type's name, and splitting the columns of a row shard never lowers a total. That is
what lets `candidates` drop the types that others absorb.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Pooling, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.costs import wire
from optplan.models.costs.cache import expected_distinct_rows
from optplan.models.costs.cost_model import CostModel, Setup
from optplan.models.costs.id_map import map_seconds
from optplan.models.costs.shard_batch import ShardBatch
from optplan.models.costs.torchrec_model import TorchRecModel
from optplan.models.inputs.calibration import ACTIVITIES
from optplan.models.inputs.job import Job
from optplan.models.step.perf_models import ShardTimes

Units = Mapping[str, Floats]

COLLECTIVE_UNITS = {"collectives": np.ones(1)}  # what every rank does once for each collective in use
_CACHE_LINE_BYTES = 64


class CalibratedModel(CostModel):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.replica.calibration is None:
            raise InvalidInput("cost_model 'calibrated' needs a topology from `optplan calibrate`")
        self._calibration = job.replica.calibration

    def shard_times(self, batch: ShardBatch) -> ShardTimes:
        times = self._times(batch, holder_units(batch, self._calibration.cache, self._calibration.widest_in_loop))
        if batch.tables.raw.any():  # never in a calibration's own jobs, whose times are vectors of units
            times = replace(times, fwd_compute=times.fwd_compute + 1000 * map_seconds(batch))
        if not batch.kernel.is_offloaded:
            return times
        # A calibration times rows in fast memory, so TorchRec's formulas say what offloading them adds.
        stock = TorchRecModel(self.job).shard_times
        offloaded, resident = stock(batch), stock(replace(batch, kernel=ComputeKernel.FUSED))
        return replace(
            times,
            prefetch=offloaded.prefetch,
            fwd_compute=times.fwd_compute + np.maximum(offloaded.fwd_compute - resident.fwd_compute, 0),
            bwd_compute=times.bwd_compute + np.maximum(offloaded.bwd_compute - resident.bwd_compute, 0),
        )

    def shared_times(self, batch: ShardBatch) -> ShardTimes:
        return self._times(batch, shared_units(batch))

    def fixed_times(self, batch: ShardBatch) -> Mapping[Setup, ShardTimes]:
        return {batch.collective: self._times(batch, COLLECTIVE_UNITS)}

    def milliseconds(self, activity: str, unit: str, amounts: Floats) -> Floats:
        """What these amounts of one unit of work take."""
        return self._calibration.costs[activity][unit] / 1e6 * amounts

    def _times(self, batch: ShardBatch, units: Units) -> ShardTimes:
        times: dict[str, Floats] = {}
        for component, activities in _activities(batch).items():
            for activity in activities:
                for unit in filter(units.__contains__, ACTIVITIES[activity]):
                    times[component] = times.get(component, 0) + self.milliseconds(activity, unit, units[unit])
        return batch.times(next(iter(times.values())).shape, **times)


def holder_units(batch: ShardBatch, cache: int, widest_in_loop: int) -> Units:
    """What the rank that holds each shard does for it. An empty shard is left out of the step."""
    tables, shards = batch.tables, batch.shards
    width, ids = batch.padded_width, batch.ids
    bags, vectors = tables.bags * batch.senders, batch.vectors
    row_bytes = np.ceil(width * tables.element_bytes / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
    size = shards.rows * tables.dim * tables.element_bytes
    cold, rows = size / (size + cache), expected_distinct_rows(batch)
    is_half = tables.element_bytes < 4
    # A grid is priced on the path of its whole width, so that it is never cheaper than row-wise on one host.
    is_wide = (tables.dim if batch.sharding_type.splits_rows else shards.width) > widest_in_loop
    has_kernel = is_wide & ~is_half & ((tables.features == 1) | ~tables.pooled)
    link = _link_nanoseconds_per_byte(batch)
    update = {
        "id_values": ids * width,
        "rows": rows,
        "row_values": rows * width,
        "cold_rows": rows * cold,
        "cold_row_values": rows * width * cold,
    }
    units = {
        "shards": np.ones(len(ids)),
        "features": tables.features,
        "bags": bags,
        "vectors": vectors,
        "ids": ids,
        "weighted_ids": ids * tables.weighted,
        "sequence_ids": ids * ~tables.pooled,
        "cold_ids": ids * cold,
        "id_bytes": ids * row_bytes,
        "cold_bytes": ids * row_bytes * cold,
        **update,
        **{f"kernel_{unit}": amount * has_kernel for unit, amount in update.items()},
        **{f"loop_{unit}": amount * ~has_kernel for unit, amount in update.items()},
        "half_id_values": ids * width * is_half,
        "half_row_values": rows * width * is_half,
        "output_values": vectors * width,
        "sequence_values": vectors * width * ~tables.pooled,
        "table_rows": shards.rows,
        "table_values": shards.rows * width,
        "half_table_values": shards.rows * width * is_half,
        "id_link": (ids * (1 + tables.weighted) + bags) * (link * wire.id_bytes(batch.job)),
        "link": vectors * width * (link * wire.vector_bytes(batch.job)),
        "table_link": shards.rows * width * (link * wire.FP32_BYTES),
    }
    return {unit: amount * (shards.rows > 0) for unit, amount in units.items()}


def shared_units(batch: ShardBatch) -> Units:
    """What every rank does for each shard, wherever it is. A table's work is divided among its shards by their size."""
    job, tables, shards = batch.job, batch.tables, batch.shards
    copies = job.replica.world_size // batch.senders
    of_block = shards.rows / tables.rows / copies
    of_table = of_block * shards.width / tables.dim
    values = np.where(tables.pooled, tables.bags, tables.ids) * tables.dim * of_table
    is_mean = np.array([table.pooling is Pooling.MEAN for table in job.tables])[shards.table]
    lookups = {(table.dtype, table.weighted, table.is_sequence and table.dim) for table in job.tables}
    return {
        "steps": of_table / len(job.tables),
        "lookups": of_table / len(job.tables) * len(lookups),
        "own_features": tables.features * of_table,
        "own_bags": tables.bags * of_table,
        "own_ids": tables.ids * of_table,
        "own_values": values,
        "mean_values": values * is_mean,
        "joined_values": values * (shards.width < tables.dim),
        "blocks": tables.features * of_block,
        "block_ids": tables.ids * of_block,
    }


def _activities(batch: ShardBatch) -> dict[str, list[str]]:
    """The activities that make up each component of a shard's time."""
    job, sharding_type = batch.job, batch.sharding_type
    replicated, by_rows = sharding_type is ShardingType.DATA_PARALLEL, sharding_type.splits_rows
    forward = {
        "input_dist": ["read_batch", *(["split_ids"] if by_rows else []), *([] if replicated else ["send_ids"])],
        "fwd_compute": ["quant_lookup" if job.inference else "lookup"],
        "fwd_comms": ["hand_over" if replicated else "send_sums" if by_rows else "send_vectors"],
    }
    if job.inference:
        return forward
    if replicated:
        forward["fwd_compute"].append("dense_lookup")
        return forward | {"bwd_comms": ["all_reduce"], "bwd_compute": ["dense_gradients", f"dense_{batch.optimizer}"]}
    update = ["group_gradients", "fused_fp16", f"fused_{batch.optimizer}"]
    return forward | {"bwd_comms": ["spread_gradients" if by_rows else "send_gradients"], "bwd_compute": update}


def _link_nanoseconds_per_byte(batch: ShardBatch) -> float:
    """The time to send a byte of what a shard has for all ranks together, of which its own rank's part stays."""
    topology = batch.job.replica
    ranks, near = topology.world_size, topology.ranks_per_pod
    within, across = (near - 1) / ranks, (ranks - near) / ranks
    if batch.sharding_type.fills_host or batch.sharding_type is ShardingType.DATA_PARALLEL:
        within, across = (near - 1) / near, across / near  # summed within a host before it crosses
    return 1e9 * (within / topology.intra_host_bandwidth + across / topology.inter_host_bandwidth)
