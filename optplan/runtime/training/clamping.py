"""FBGEMM's `max_gradient`, applied to the outputs' gradients, so that it means the same under every plan."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from torch import Tensor

from optplan.runtime.comm.tensors import to_device
from optplan.runtime.lookups.table_settings import TableSettings
from optplan.runtime.routing.named_outputs import CompactRows
from optplan.runtime.step.runner import StepRunner


class Clamp:
    """Has a bound for each column of each output that has any."""

    def __init__(self, runner: StepRunner, settings: Mapping[str, TableSettings]) -> None:
        self._bounds: dict[str, Tensor] = {}
        for key, tables in runner.output_tables.items():
            bounds = [math.inf if (most := settings[table.name].max_gradient) is None else most for table in tables]
            if min(bounds) < math.inf:  # the gradients that this sees are yet to be divided by the ranks
                by_column = np.repeat(np.array(bounds, np.float32) * runner.ranks.size, [table.dim for table in tables])
                self._bounds[key] = to_device(by_column, runner.context.device)

    def watch(self, outputs: Mapping[str, Tensor | CompactRows]) -> None:
        for key, bound in self._bounds.items():
            output = outputs.get(key)
            vectors = output.rows if isinstance(output, CompactRows) else output
            if vectors is not None and vectors.requires_grad:
                vectors.register_hook(partial(_clamped, bound))


def _clamped(bound: Tensor, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clamp(-bound, bound)
