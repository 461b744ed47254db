"""What the map from raw ids to rows takes. It is on the host, and every shard has its own."""

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Device
from optplan.models.costs.shard_batch import ID_BYTES, ShardBatch

# A row has its id, a third of a bucket, its last use and count, and a place in the queue for eviction. As much again
# is for an id that waits to be admitted, since a plan does not know `admit_after`.
BYTES_PER_ROW = 2 * 42
# In benchmarks/raw_ids.py, an id adds 10 to a step if few are new, and 35 if one in six evicts another.
NANOSECONDS_PER_ID = 24.0

_FEWEST_WAITING_BYTES = 42 * 2**14


def map_bytes(batch: ShardBatch) -> Floats:
    return batch.shards.rows * (BYTES_PER_ROW + _FEWEST_WAITING_BYTES / batch.tables.rows) * batch.tables.raw


def map_seconds(batch: ShardBatch) -> Floats:
    """A GPU's ids go to the host, and their rows' numbers come back."""
    topology = batch.job.replica
    crossing = 2 * ID_BYTES / topology.host_link_bandwidth if topology.device is Device.CUDA else 0.0
    return batch.ids * (NANOSECONDS_PER_ID / 1e9 + crossing) * batch.tables.raw
