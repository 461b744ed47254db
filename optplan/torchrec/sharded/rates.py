"""The rates of the tables that backward steps, as TorchRec's optimizers and a job's own code reach them."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torchrec.optim.fused import FusedOptimizer

from optplan.models.common.errors import InvalidInput
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.lookups.table_settings import checked_learning_rate
from optplan.runtime.state.optimizer_state import FusedState
from optplan.runtime.training.parameters import TableParameter
from optplan.torchrec.sharded.found import FoundCollection


class KeyedFusedOptimizer(FusedOptimizer):
    """The runtime's `fused_optimizer` as one of TorchRec's, under the keys that `DistributedModelParallel` gives it.

    Args:
        rated_by_model: The tables whose rate comes from `apply_optimizer_in_backward` or from a sharder.
    """

    def __init__(
        self, runtime: ShardedEmbeddings, collections: Sequence[FoundCollection], rated_by_model: Collection[str]
    ) -> None:
        # Like `CombinedOptimizer`, it has nothing of its own for the constructor of its base class to store.
        self._runtime, self._rated_by_model = runtime, rated_by_model
        self._names = {found.table.name: found.config.name for each in collections for found in each.tables}
        self._keys = {
            found.table.name: f"{each.paths[0]}.{each.key}.{found.config.name}.weight".lstrip(".")
            for each in collections
            for found in each.tables
        }
        self.defaults = runtime.fused_optimizer.defaults | {"_save_param_groups": False}
        self._optimizer_step_pre_hooks: dict[int, Any] = {}
        self._optimizer_step_post_hooks: dict[int, Any] = {}
        self._mark()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._runtime.fused_optimizer.param_groups

    @property
    def params(self) -> dict[str, TableParameter]:
        return {self._keys[each.table.name]: each for group in self.param_groups for each in group["params"]}

    @property
    def state(self) -> dict[TableParameter, FusedState]:
        states = {each: FusedState(each, self._names[each.table.name]) for each in self.params.values()}
        return {parameter: state for parameter, state in states.items() if state}

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Does nothing, since backward has stepped the tables."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Does nothing, since backward leaves these tables no gradient."""

    def rate(self, tables: Collection[str]) -> float | None:
        """The rate that `set_rate` sets."""
        if groups := self._groups_of_model(tables):
            return float(groups[0]["lr"])
        return self._runtime.fused_optimizer.rate(self._runtime.plan.job.table(next(iter(tables))).module)

    def set_rate(self, tables: Collection[str], value: float) -> None:
        """Rates that the model gave keep their ratios to the first, so that a schedule reaches them all."""
        job, value = self._runtime.plan.job, checked_learning_rate(value)
        modules = {job.table(name).module for name in tables}
        for other in (table for table in job.tables if table.module in modules and table.name not in tables):
            raise InvalidInput(
                f"the plan has another collection's table {other.name!r} in module {other.module!r} too, so they share "
                "a rate; plan with one module for each collection, or set sharded_tables.learning_rate"
            )
        if groups := self._groups_of_model(tables):
            for group in groups:
                group["lr"] = value * (group["own_rate"] / groups[0]["own_rate"] if groups[0]["own_rate"] else 1)
        else:
            for module in [None] if len(tables) == len(job.tables) else modules:
                self._runtime.set_learning_rate(value, module)
            self._mark()

    def _groups_of_model(self, tables: Collection[str]) -> list[dict[str, Any]]:
        """Those that started from zero come last."""
        names = set(tables).intersection(self._rated_by_model)
        groups = [group for group in self.param_groups if any(each.table.name in names for each in group["params"])]
        return sorted(groups, key=lambda group: group["own_rate"] == 0)

    def _mark(self) -> None:
        """TorchRec's `in_backward_optimizer_filter` keeps such parameters from the dense optimizer."""
        _hide_marks_from_ddp()
        for parameter in self.params.values():
            parameter._in_backward_optimizers = []  # type: ignore[attr-defined]


@cache
def _hide_marks_from_ddp() -> None:
    """At the sight of one, DDP would take over every optimizer in backward, which works only on CUDA."""

    def hide(parent: nn.Module, name: str, _: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            seen = parent._module_parameters
            seen[:] = [each.detach() if isinstance(each, TableParameter) else each for each in seen]

    register_module_module_registration_hook(hide)
