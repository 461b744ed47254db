"""Runs a plan on FBGEMM's kernels, over `torch.distributed`."""

try:
    import fbgemm_gpu  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"optplan.runtime needs torch and FBGEMM: in optplan's clone, pip install '.[cpu]' or '.[cuda]' ({error})"
    ) from error

from optplan.runtime.agreement import collective_optimize
from optplan.runtime.embeddings import ShardedEmbeddings
from optplan.runtime.inputs.batch import Batch
from optplan.runtime.lookups.table_settings import TableSettings
from optplan.runtime.training.optimizers import RowwiseAdagrad

__all__ = ["Batch", "RowwiseAdagrad", "ShardedEmbeddings", "TableSettings", "collective_optimize"]
