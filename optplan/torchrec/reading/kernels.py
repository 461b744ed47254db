"""A TorchRec table's kernels and caches, in our terms."""

from optplan.models.common.enums import ComputeKernel
from optplan.torchrec.reading.model_tables import ModelTable


def nearest_kernel(name: str) -> ComputeKernel:
    """Our name for a TorchRec kernel. One that we lack is named after ours that keeps rows in the same place."""
    if name.endswith("_virtual_table"):
        return ComputeKernel.KEY_VALUE
    name = name.replace("quant_", "fused_")
    return next((kernel for kernel in ComputeKernel if kernel == name), ComputeKernel.FUSED)


def cache_load_factor(table: ModelTable) -> float | None:
    """What the user asked for, in the table's constraints or its sharder's `fused_params`."""
    return table.options[0].cache_load_factor or table.fused_params.get("cache_load_factor")
