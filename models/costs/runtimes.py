"""What differs between the runtimes: their collectives, kernel calls, bytes, buffers and legal shapes.

The shapes are in `sharding/torchrec_shapes.py`, as optplan's runtime runs them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Runtime, ShardingType
from optplan.models.costs import buffers, collectives, wire
from optplan.models.costs.collectives import Seconds
from optplan.models.costs.memory import ShardMemory, dense_gradient_bytes, shard_memory
from optplan.models.costs.shard_batch import ID_BYTES, ShardBatch, TableColumns
from optplan.models.inputs.job import Job

Setup = tuple[str, ...]
"""Names something that every rank pays for once if any table needs it, such as a collective."""


class RuntimeModel(ABC):
    """How a runtime goes through a step, as far as that bears on what a plan costs."""

    merges_collectives: bool
    adds_sums_itself: bool  # whether partial sums take a pass of their own, and are not added up by the collective

    @abstractmethod
    def exchanges(self, batch: ShardBatch) -> Mapping[Setup, Seconds]:
        """The collectives that carry these sharded tables' vectors, one after the other."""

    @abstractmethod
    def id_exchanges(self, batch: ShardBatch) -> tuple[Setup, int]:
        """What sends their ids, and the number of all-to-alls that this takes."""

    @abstractmethod
    def lookup(self, batch: ShardBatch) -> Setup:
        """The kernel call that looks them up."""

    @abstractmethod
    def scope(self, batch: ShardBatch) -> Setup:
        """Names the tables with which they share an all-reduce, or the work of asking for distinct rows."""

    @abstractmethod
    def input_bytes(self, batch: ShardBatch) -> Floats:
        """The ids, weights and lengths that each shard receives."""

    @abstractmethod
    def memory(self, batch: ShardBatch) -> ShardMemory: ...

    @abstractmethod
    def common_bytes(self, job: Job, tables: TableColumns) -> float:
        """What every rank needs of its fast memory, however the tables are sharded."""

    @abstractmethod
    def rings(self, batch: ShardBatch) -> bool:
        """Whether the shards' partial sums go around a ring of all ranks, and are not added up within pods first."""


class _Optplan(RuntimeModel):
    """One all-to-all carries the vectors of all modules and sharding types. Partial sums go to a relay before that."""

    merges_collectives = adds_sums_itself = True

    def exchanges(self, batch: ShardBatch) -> Mapping[Setup, Seconds]:
        topology = batch.job.replica
        vectors, near = collectives.all_to_all(topology), topology.ranks_per_pod
        if not batch.sends_sums or near in (1, topology.world_size):
            return {("vectors",): vectors}
        # One sum leaves each pod, through all of its NICs. The pod's holders bear that in equal parts.
        shared = vectors._replace(per_byte=vectors.per_byte / batch.shards.pod_shards)
        return {("relays",): collectives.all_to_all_in_pod(topology), ("vectors",): shared}

    def id_exchanges(self, batch: ShardBatch) -> tuple[Setup, int]:
        return ("ids",), 2  # one for the sizes, and one for the ids

    def lookup(self, batch: ShardBatch) -> Setup:
        return "lookup", batch.kernel, batch.optimizer, "pooled" if batch.tables.pooled[0] else "rows"

    def scope(self, batch: ShardBatch) -> Setup:
        return ()

    def input_bytes(self, batch: ShardBatch) -> Floats:
        return wire.input_bytes(batch)

    def memory(self, batch: ShardBatch) -> ShardMemory:
        return shard_memory(batch, buffers.held_bytes(batch))._replace(shared=np.ceil(buffers.shared_bytes(batch)))

    def common_bytes(self, job: Job, tables: TableColumns) -> float:
        return buffers.common_bytes(job, tables)

    def rings(self, batch: ShardBatch) -> bool:
        return False


class _TorchRec(RuntimeModel):
    """Each module and sharding type has collectives and kernel calls of its own."""

    merges_collectives = adds_sums_itself = False

    def exchanges(self, batch: ShardBatch) -> Mapping[Setup, Seconds]:
        topology = batch.job.replica
        if not batch.sends_sums:
            return {(*batch.collective, "vectors"): collectives.all_to_all(topology)}
        collective = collectives.ring_reduce_scatter if self.rings(batch) else collectives.reduce_scatter
        return {(*batch.collective, "sums"): collective(topology)}

    def id_exchanges(self, batch: ShardBatch) -> tuple[Setup, int]:
        return (*batch.collective, "ids"), 3  # for the sizes, the lengths and the ids

    def lookup(self, batch: ShardBatch) -> Setup:
        return *batch.collective, batch.kernel, batch.optimizer

    def scope(self, batch: ShardBatch) -> Setup:
        return (batch.module,)

    def input_bytes(self, batch: ShardBatch) -> Floats:
        """A `KeyedJaggedTensor` travels as it is, with ids of 64 bits, and lengths even for sequences."""
        if batch.sharding_type is ShardingType.DATA_PARALLEL:
            return np.zeros(len(batch.ids))
        return batch.ids * (ID_BYTES + wire.FP32_BYTES * batch.tables.weighted) + 4 * batch.tables.bags * batch.senders

    def memory(self, batch: ShardBatch) -> ShardMemory:
        """A kernel writes its outputs in FP32, however narrow they are on the wire."""
        outputs = batch.vectors * batch.padded_width * wire.FP32_BYTES
        return shard_memory(batch, batch.ids * ID_BYTES + outputs + dense_gradient_bytes(batch))

    def common_bytes(self, job: Job, tables: TableColumns) -> float:
        """The outputs that the user gets, and their gradients."""
        return float(buffers.output_bytes(tables).sum()) * (1 if job.inference else 2)

    def rings(self, batch: ShardBatch) -> bool:
        return batch.sends_sums and batch.sharding_type is ShardingType.ROW_WISE


_RUNTIMES = {Runtime.OPTPLAN: _Optplan(), Runtime.TORCHREC: _TorchRec()}


def runtime_of(job: Job) -> RuntimeModel:
    return _RUNTIMES[job.runtime]
