"""What the ranks that still train tell those that have joined."""

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from optplan.models.common.enums import Optimizer
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.step.kept import Factors

_KINDS = list(Optimizer)
_VALUES = 2 + len(OptimizerSettings._fields) + 1  # of each table; there are two betas


class Call(IntEnum):
    NONE = 0
    FORWARD_ONLY = 1
    FORWARD = 2
    LAST_BACKWARD = 3
    BACKWARD = 4
    VOTE = 5
    NORMS = 6
    CHECK = 7
    APPLY = 8

    @property
    def description(self) -> str:
        if self <= Call.BACKWARD:
            return "a forward" if self <= Call.FORWARD else "a backward"
        return {Call.VOTE: "a backward", Call.APPLY: "an update"}.get(self, "a check of the gradients")


class Order(NamedTuple):
    """One call of a step.

    Attributes:
        number: That of the forward, also for its backward; or the order of the norms.
        factors: How the kept gradients are to be settled first.
        trained: The tables whose gradients a backward keeps, or that admit raw ids in a forward.
        settings: Of the tables to update.
    """

    call: Call
    number: float = 0
    factors: Factors = MappingProxyType({})
    trained: Collection[str] = ()
    settings: Mapping[str, OptimizerSettings] = MappingProxyType({})

    def encode(self, tables: Sequence[str]) -> np.ndarray:
        """What is absent is minus infinity, so the largest values over the ranks are those of the ranks that train."""
        rows = np.full((1 + len(tables), _VALUES), -np.inf)
        rows[0, :2] = self.call, self.number
        for row, name in zip(rows[1:], tables, strict=True):
            row[:2] = float(self.factors.get(name, -np.inf)), name in self.trained
            if own := self.settings.get(name):
                row[2:] = _KINDS.index(own.kind), own.learning_rate, own.eps, *own.betas, *own[4:]
        return rows

    @classmethod
    def decode(cls, rows: np.ndarray, tables: Sequence[str]) -> "Order":
        by_table = dict(zip(tables, rows[1:].tolist(), strict=True))
        return cls(
            Call(int(rows[0, 0])),
            float(rows[0, 1]),
            {name: row[0] for name, row in by_table.items() if row[0] != -np.inf},
            {name for name, row in by_table.items() if row[1]},
            {name: _settings(*row[2:]) for name, row in by_table.items() if row[2] >= 0},
        )


def _settings(
    kind: float, rate: float, eps: float, beta1: float, beta2: float, steps: float, *rest: float
) -> OptimizerSettings:
    return OptimizerSettings._make([_KINDS[int(kind)], rate, eps, (beta1, beta2), int(steps), *rest])
