"""The state of a `DistributedModelParallel`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn import Parameter
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from optplan.models.common.enums import ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.state.blocks import LocalTable, TensorShard
from optplan.runtime.state.checkpoint.matching import SHARD_STEPS
from optplan.runtime.state.checkpoint.model_state import ModelState, Rates, label_of
from optplan.runtime.state.tiles import local_parts

_IN_MEMORY_KERNELS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")


class ModelParallelState(ModelState):
    def __init__(self, model: DistributedModelParallel) -> None:
        self.module, self.ranks, self._optimizer = model.module, Ranks(model._env.process_group), model.fused_optimizer
        self._model = model
        _require_supported(model)
        self.dense = dict(model.state_dict())  # which flushes the caches
        self._states = self._optimizer.state_dict()["state"]
        weights = {key: self.dense.pop(key) for key, value in list(self.dense.items()) if _is_table(key, value)}
        self.data_parallel = {
            key: name
            for path, shardings in model.plan.plan.items()
            for name, sharding in shardings.items()
            if sharding.sharding_type == ShardingType.DATA_PARALLEL
            for key in self.dense
            if key.startswith(path) and key.endswith(f".{name}.weight")
        }
        states = {key: _by_name(self._states.get(key, {})) for key in weights}
        # A rank knows a table's optimizer only if it has a shard of it.
        known: dict[str, dict[str, bool]] = {}
        starts: dict[str, set[int]] = {key: set() for key in weights}
        for view in self.ranks.gather({key: self._describe(key, weights[key]) for key in weights}):
            for key, (by_row, columns) in view.items():
                starts[key].update(columns)
                if columns:
                    known[key] = by_row
        self.tables = {}
        for key, weight in weights.items():
            by_row, columns = known[key], sorted(starts[key])
            shards = _shards(weight, [states[key][state] for state in by_row] if states[key] else [], columns)
            self.tables[key] = LocalTable(label_of(key), tuple(weight.shape), weight.dtype, columns, by_row, shards)

    def parameters(self) -> dict[str, Parameter]:
        return dict(self._model.named_parameters())

    def step_counts(self) -> dict[str, dict[str, Tensor]]:
        return {
            key: {label: value for label, value in states.items() if label.endswith(f".{SHARD_STEPS}")}
            for key, states in self._states.items()
        }

    def resume(self, steps: Mapping[str, int], rates: Rates) -> None:
        """TorchRec has one count of steps for all tables, and takes their rates from the job's code."""
        for path, module in self.module.named_modules():
            if not isinstance(module, ShardedModule):  # whose `state_dict` may have copies or extra state
                module._load_from_state_dict(self.dense, f"{path}." if path else "", {}, False, [], [], [])
        if steps:
            self._optimizer.set_optimizer_step(max(steps.values()))
        for module in self.module.modules():
            # A module of managed collisions or feature processors wraps the one that has the lookups.
            for inner in (module, *module.children()) if isinstance(module, ShardedModule) else ():
                for lookup in getattr(inner, "_lookups", ()):
                    getattr(lookup, "module", lookup).purge()  # a cache still has the old rows

    def _describe(self, key: str, weight: Any) -> tuple[dict[str, bool], list[int]]:
        saved = self._states.get(key, {})
        by_row = {name: len(state.shape) == 1 for name, state in _by_name(saved).items()}
        return by_row, [offsets[1] for offsets in local_parts(weight)]


def _require_supported(model: DistributedModelParallel) -> None:
    if any(isinstance(module, FullyShardedDataParallel) for module in model._dmp_wrapped_module.modules()):
        raise InvalidInput("the model's dense part is under FSDP, whose checkpoints optplan does not read or write")
    for shardings in model.plan.plan.values():
        for name, sharding in shardings.items():
            if sharding.compute_kernel not in _IN_MEMORY_KERNELS:
                raise InvalidInput(
                    f"table {name!r} has the {sharding.compute_kernel} kernel, whose checkpoints optplan does not "
                    "read or write; plan with keep_layout=True, and use the job's own code"
                )


def _is_table(key: str, value: object) -> bool:
    return isinstance(value, ShardedTensor | DTensor) and len(value.shape) == 2 and key.endswith("weight")


def _by_name(states: Mapping[str, Any]) -> dict[str, Any]:
    """TorchRec labels each state `table.name`."""
    named = {label.rpartition(".")[2]: state for label, state in states.items()}
    return {name: state for name, state in named.items() if name != SHARD_STEPS}


def _shards(weight: Any, states: list[Any], column_starts: list[int]) -> list[TensorShard]:
    """A state by row is one vector, in which each block of columns follows the one to its left."""
    shards = []
    parts = [local_parts(state) for state in states]
    for (row, column), values in local_parts(weight).items():
        along = (column_starts.index(column) * weight.shape[0] + row,)
        own = [
            part[along][:, None] if len(state.shape) == 1 else part[row, column]
            for state, part in zip(states, parts, strict=True)
        ]
        shards.append(
            TensorShard(range(row, row + len(values)), range(column, column + values.shape[1]), [values, *own])
        )
    return shards
