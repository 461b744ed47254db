"""What a checkpoint holds of a model, as one rank sees it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.state.blocks import LocalTable
from optplan.runtime.state.live import STEP, live_matrix
from optplan.runtime.state.optimizer_state import FUSED_NAMES, FusedState
from optplan.runtime.state.raw.live import is_id_tensor
from optplan.runtime.state.raw.table import RawTable
from optplan.runtime.training.parameters import TableParameter

Rates = Mapping[str, tuple[float, float | None]]


class DenseState(NamedTuple):
    """A parameter, and the optimizer's own dict of its state, which may be empty until the first step."""

    parameter: nn.Parameter
    values: dict[str, Any]
    is_adam: bool


class DenseOptimizer(NamedTuple):
    """The states by their parameters' names, as TorchRec saves them, the optimizer's own groups, and itself."""

    states: Mapping[str, DenseState] = {}
    groups: Sequence[dict[str, Any]] = ()
    whole: object = None


class ModelState(ABC):
    """A model's tables and all of its other state, each by its key in TorchRec's `state_dict`.

    Attributes:
        tables: Their states have TorchRec's names. A table with several keys has its states under the first.
        dense: It includes TorchRec's `data_parallel` tables, whose names `data_parallel` gives by key.
        table_parameters: Of the tables on the runtime, each under its first key.
        raw_tables: Those among `tables` that have raw ids.
        has_only_tables: Whether the model is a `ShardedEmbeddings`.
    """

    module: nn.Module
    ranks: Ranks
    tables: dict[str, LocalTable]
    dense: dict[str, Any]
    data_parallel: Mapping[str, str] = {}
    table_parameters: Mapping[str, TableParameter] = {}
    raw_tables: Mapping[str, RawTable] = {}
    has_only_tables = False

    @abstractmethod
    def step_counts(self) -> dict[str, dict[str, Tensor]]:
        """The counts of steps in the fused optimizer's `state_dict`, by a table's key and TorchRec's label."""

    @abstractmethod
    def resume(self, steps: Mapping[str, int], rates: Rates) -> None:
        """Is called once `tables` and `dense` are filled, with whatever else the checkpoint says of each table."""

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.module.named_parameters())

    def settle(self) -> None:  # noqa: B027
        """Makes all copies of each table equal. Every rank must call it."""

    def groups(self) -> dict[str, dict[str, Any]]:
        """The group that has the rate of each table that backward steps on the runtime."""
        return {}


class RuntimeState(ModelState):
    """That of a module with tables on the runtime, where even a data-parallel table has the tables' optimizer."""

    def __init__(self, model: nn.Module, has_only_tables: bool, tables: Collection[str] | None = None) -> None:
        """`tables` chooses among those of a `ShardedEmbeddings`."""
        self.module, self.has_only_tables, self.tables, self.dense = model, has_only_tables, {}, {}
        tables = None if tables is None else {cast(Any, model).plan.job.table(name).name for name in tables}
        first_keys: dict[TableParameter, str] = {}
        self.raw_tables = raw_tables = dict[str, RawTable]()
        for key, value in model.state_dict().items():
            if (matrix := live_matrix(value)) and (tables is None or matrix.parameter.table_name in tables):
                table = matrix.owner.local_table(matrix.parameter.table_name)
                is_first = first_keys.setdefault(matrix.parameter, key) == key
                states = {FUSED_NAMES.get(name, name): by_row for name, by_row in table.states.items() if is_first}
                self.tables[key] = replace(table, states=states)
                if matrix.parameter.table.is_raw:
                    raw_tables[key] = matrix.owner.raw_table(table.name)
            elif not has_only_tables and not is_id_tensor(value):
                self.dense[key] = value
        self.table_parameters = {key: parameter for parameter, key in first_keys.items()}
        self._owners = list(dict.fromkeys(parameter.owner for parameter in first_keys))
        if not self._owners:
            kinds = "a DistributedModelParallel, or have tables from shard or ShardedEmbeddings"
            raise InvalidInput(f"model must be {kinds}; this {type(model).__name__} has none")
        self.ranks = self._owners[0].ranks

    def settle(self) -> None:
        for owner in self._owners:
            owner.sync()

    def step_counts(self) -> dict[str, dict[str, Tensor]]:
        states = {key: FusedState(parameter, label_of(key)) for key, parameter in self.table_parameters.items()}
        labels = {key: f"{label_of(key)}.{STEP}" for key in states}
        return {key: {label: states[key][label]} for key, label in labels.items() if label in states[key]}

    def resume(self, steps: Mapping[str, int], rates: Rates) -> None:
        if self.dense:  # for FSDP, and for modules whose `state_dict` has copies or extra state
            self.module.load_state_dict(self.dense, strict=False)
        for key, parameter in self.table_parameters.items():
            if key in steps:
                parameter.steps = steps[key]
            parameter.owner.note_load(parameter.table_name, 0)
        for owner in self._owners:
            own = {key: each for key, each in self.table_parameters.items() if each.owner is owner}
            shared = {
                each.table.module: rates[key][0] for key, each in own.items() if rates.get(key, (0, 0))[1] is None
            }
            if (
                shared
                and owner.learning_rate is None
                and sum(key in rates for key in own) == len(owner.table_parameters)
            ):
                owner.learning_rate = next(iter(shared.values()))
            for module, rate in shared.items():
                owner.set_learning_rate(rate, module)
        for key, group in self.groups().items():
            if key in rates and rates[key][1] == group["own_rate"]:  # or the user has given it another
                group["lr"] = rates[key][0]

    def groups(self) -> dict[str, dict[str, Any]]:
        groups = [group for owner in self._owners for group in owner.fused_optimizer.param_groups]
        found = {parameter: group for group in groups for parameter in group["params"]}
        return {key: found[parameter] for key, parameter in self.table_parameters.items() if parameter in found}


def label_of(key: str) -> str:
    """TorchRec puts a table's name before that of each of its states."""
    return key.split(".")[-2]
