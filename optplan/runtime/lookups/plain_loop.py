"""Whether row-wise Adagrad on this CPU is faster in FBGEMM's plain loop than in its generated kernel.

FBGEMM uses the generated kernel for an FP32 table with one feature. On some processors that takes 300 ns or more for a
row of any width, which is several times as long as the loop takes for a narrow one. On others the kernel is faster.
"""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

from optplan.models.common.enums import Optimizer
from optplan.runtime.lookups.base import Bags
from optplan.runtime.lookups.cpu_operators import CpuBackward
from optplan.runtime.lookups.optimizers import OptimizerSettings

WIDEST_IN_PLAIN_LOOP = 192  # the loop's time grows with the width, and at 256 it is level with a slow kernel

_TRIAL_SHAPE = (4096, 16)  # enough rows that the cost of a call does not count
_TRIALS = 7
_CLEAR_GAIN = 1.5  # processors show at most 1.1 or at least 2, so that a machine always decides alike


@cache
def is_faster() -> bool:
    """Whether the plain loop clearly wins on a small table. A processor's vendor does not tell, so this times both."""
    rows, width = _TRIAL_SHAPE
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # a TBE draws its first weights
        tbe = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, width, EmbeddingLocation.HOST, ComputeDevice.CPU)],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            device="cpu",
        )
        bags = Bags(torch.arange(rows), torch.arange(rows + 1), np.array([rows]))
        step = bags, torch.ones(rows, width), OptimizerSettings(Optimizer.ROWWISE_ADAGRAD, 0.01)
        kernel, loop = _least_seconds([partial(CpuBackward(tbe, widest), *step) for widest in (0, width)])
    return kernel > _CLEAR_GAIN * loop


def _least_seconds(tasks: Sequence[Callable[[], None]]) -> list[float]:
    """Runs on one thread. On a busy machine, several would spend nearly all of the time waiting for each other."""
    least, threads = [float("inf")] * len(tasks), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for index, task in [*enumerate(tasks)] * _TRIALS:
            start = time.perf_counter()
            task()
            least[index] = min(least[index], time.perf_counter() - start)
    finally:
        torch.set_num_threads(threads)
    return least
