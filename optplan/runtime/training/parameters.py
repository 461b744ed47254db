"""The parameter that stands for a sharded table."""

import weakref
from typing import Any, cast

import torch
from torch import Tensor, nn

from optplan.models.inputs.table import Table
from optplan.runtime.training.gradients import Keeper, TableGradient
from optplan.runtime.training.stand_ins import StandIn


class TableParameter(StandIn, nn.Parameter):
    """Has the shape `[1, 1]`, so that neither an optimizer nor `DistributedDataParallel` makes anything of its size.

    An optimizer that holds it steps the table, and its `requires_grad` says whether the table trains. It keeps neither
    its owner nor the table's memory alive.
    """

    table: Table
    _trainer: "weakref.ref[Any]"
    _gradient: TableGradient

    @classmethod
    def of_table(cls, table: Table, trainer: Keeper, device: torch.device, requires_grad: bool) -> "TableParameter":
        made = cls.of(table.name, torch.zeros(1, 1, device=device), requires_grad)
        made.table, made._trainer = table, weakref.ref(trainer)
        made._gradient = TableGradient.of(table.name, torch.zeros(1, 1, device=device))
        made._gradient.keeper = cast(Any, made._trainer)
        return made

    @property
    def trainer(self) -> Any:
        """The table's `Trainer`, or `None` once that is gone."""
        return self._trainer()

    @property
    def owner(self) -> Any:
        """The `ShardedEmbeddings` that has the table."""
        return self.trainer.owner()

    @property
    def steps(self) -> int:
        """The number of updates that the table has had. Only a load of its optimizer's state sets it."""
        return self.trainer.runner.steps[self.table_name]

    @steps.setter
    def steps(self, count: int) -> None:
        self.trainer.runner.steps[self.table_name] = count
        self.trainer.succession.note_load(self.table_name)

    @property
    def is_stepped_in_backward(self) -> bool:
        """Whether the table has a rate, so that the user's optimizers pass over it."""
        return self.table_name in self.trainer.fused_optimizer.tables

    # Autograd and `DistributedDataParallel` have a `grad` below Python, which so stays out of sight.
    @property
    def grad(self) -> Tensor | None:
        trainer = self._trainer()
        return self._gradient if trainer is not None and trainer.has_gradient(self.table_name) else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is self._gradient:
            return
        if value is not None and value.any():  # `get_state_dict` sets zeros, to make an optimizer create its state
            raise self._gradient.refusal("an assignment")
        if (trainer := self._trainer()) is None:
            return
        if value is None:
            trainer.forget([self.table_name])
        else:
            trainer.set_blank(self.table_name)
