"""The state of a model that `shard` has put on the runtime, under the keys that TorchRec would give it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optplan.models.common.enums import Optimizer
from optplan.runtime.state.table_state import HeldShard, read_all, weight_type
from optplan.torchrec.checkpoints.model_state import ADAM_STATES, FIRST_STATE, STEPS, FusedTable, ModelState, States
from optplan.torchrec.sharded.collections import ShardedCollection

_STATES: dict[Optimizer, States] = {
    Optimizer.SGD: {},
    Optimizer.ADAGRAD: {FIRST_STATE: False},
    Optimizer.ROWWISE_ADAGRAD: {FIRST_STATE: True},
    Optimizer.ADAM: ADAM_STATES,
}


class RuntimeState(ModelState):
    """Every table is a fused one here, even if it is data-parallel."""

    def __init__(self, model: nn.Module) -> None:
        self.module, self.tables = model, {}
        self._parameters: list[Any] = []
        modules = dict(model.named_modules(remove_duplicate=False))
        collections = {path: module for path, module in modules.items() if isinstance(module, ShardedCollection)}
        seen = set()
        for path, collection in collections.items():
            (held, self.ranks), plan = collection.table_state(), collection.plan
            # TorchRec saves a shared collection's weights under each of its paths, and its state under the first.
            states = {} if plan.job.inference or collection in seen else _STATES[plan.job.optimizer]
            seen.add(collection)
            self._parameters += collection.table_parameters.values()
            for name, config in collection.configs.items():
                table, key = plan.job.table(name), f"{path}.{collection.tables_key}.{config.name}.weight".lstrip(".")
                layout = (table.rows, table.dim), weight_type(table), plan[name].shards.column_starts
                self.tables[key] = FusedTable(config.name, *layout, states, [_Shard(each) for each in held[name]])
        with ExitStack() as stack:
            for collection in seen:
                stack.enter_context(collection.saved_apart())
            self.dense = dict(model.state_dict())

    def step_counts(self) -> dict[str, Any]:
        """Only Adam's steps depend on the count."""
        steps = [each.steps for each in self._parameters if each.owner.plan.job.optimizer is Optimizer.ADAM]
        return {STEPS: torch.tensor([max(steps)])} if steps else {}

    def resume(self, steps: int | None) -> None:
        for each in self._parameters:
            each.steps = each.steps if steps is None else steps


class _Shard(NamedTuple):
    held: HeldShard

    @property
    def rows(self) -> range:
        return self.held.rows

    @property
    def columns(self) -> range:
        return self.held.shard.columns

    def read(self, rows: range) -> list[Tensor]:
        return read_all([self.held], rows, self.columns)[0].values

    def write(self, rows: range, values: Sequence[Tensor]) -> None:
        self.held.write_values(rows, values)
