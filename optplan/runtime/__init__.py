"""Runs a plan on FBGEMM's kernels, over `torch.distributed`."""

from optplan.runtime import versions  # noqa: F401
from optplan.runtime.agreement import collective_optimize
from optplan.runtime.embeddings import ShardedEmbeddings
from optplan.runtime.inputs.batch import Batch
from optplan.runtime.launch import LocalRanks
from optplan.runtime.lookups.raw.stats import IdStats
from optplan.runtime.lookups.table_settings import TableSettings
from optplan.runtime.routing.named_outputs import CompactRows
from optplan.runtime.synthetic import random_batch
from optplan.runtime.training.optimizers import RowwiseAdagrad

__all__ = [
    "Batch",
    "CompactRows",
    "IdStats",
    "LocalRanks",
    "RowwiseAdagrad",
    "ShardedEmbeddings",
    "TableSettings",
    "collective_optimize",
    "random_batch",
]
