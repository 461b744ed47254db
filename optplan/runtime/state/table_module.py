"""The module that has a sharded table's parameter, where the unsharded model has an `nn.EmbeddingBag`."""

from typing import Any, NoReturn, Self

from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

from optplan.models.common.errors import InvalidInput
from optplan.runtime.state.full_state_dict import gather_in_full_state_dicts
from optplan.runtime.state.live import WEIGHT, live_tensor
from optplan.runtime.state.raw.live import id_tensors
from optplan.runtime.state.raw.table import ANOTHER_SPLIT, BOUNDS, PARTS
from optplan.runtime.state.table_tensor import TableTensor
from optplan.runtime.training.parameters import TableParameter

_OF_TORCH = (WEIGHT, "mode", "padding_idx", "max_norm", "scale_grad_by_freq")


class TableModule(nn.Module):
    """Each is also of torch's class, so that code which picks modules by type does not pass over a table in silence."""

    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(self, weight: TableParameter) -> None:
        nn.Module.__init__(self)
        self.weight = weight
        # FSDP2 passes over the modules that another of torch's wrappers has claimed in this way.
        setattr(self, REGISTRY_KEY, {"replicate": RegistryItem()})

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidInput(f"table {self.weight.table_name!r} is sharded; look it up through its collection")

    def __setattr__(self, name: str, value: Any) -> None:
        """What a job would set on an `nn.EmbeddingBag` would have no effect here."""
        if name in _OF_TORCH and "weight" in self._parameters and value is not self.weight:
            raise InvalidInput(
                f"table {self.weight.table_name!r} is sharded, so its {name} cannot be set; "
                "load_state_dict() sets its weights"
            )
        super().__setattr__(name, value)

    @property
    def num_embeddings(self) -> int:
        return self.weight.table.rows

    @property
    def embedding_dim(self) -> int:
        return self.weight.table.dim

    def __getattr__(self, name: str) -> Any:
        """torch's `get_model_state_dict` looks up each key of a state dict as an attribute."""
        ids = id_tensors(self.weight) if name in PARTS else {}
        return ids[name] if name in ids else super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """The plan decides a table's device and type, so `to` and its like leave it alone."""
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        gather_in_full_state_dicts()
        destination[prefix + WEIGHT] = live_tensor(self.weight)
        destination.update({prefix + part: tensor for part, tensor in id_tensors(self.weight).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others: list[str] = []
        ids = {prefix + part: tensor for part, tensor in id_tensors(self.weight).items()}
        rest = {key: value for key, value in state_dict.items() if key != prefix + WEIGHT and key not in ids}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, others, unexpected_keys, error_msgs)
        own, given = live_tensor(self.weight), state_dict.get(prefix + WEIGHT, self.weight)
        if given is self.weight:  # which `set_state_dict` also puts in for what a full state dict lacks
            missing_keys.append(prefix + WEIGHT)
            self.weight.owner.lone_loads.note()  # a rank may be given only the tables that it holds
        elif fault := _fault_of_ids(ids, state_dict, prefix) or own.fault_of(given):
            error_msgs.append(f"cannot load {prefix + WEIGHT}: {fault}")
        else:
            own.load(given)
            for key, tensor in ids.items():
                tensor.load(state_dict[key])


class ShardedEmbeddingBag(TableModule, nn.EmbeddingBag):  # type: ignore[misc, override]
    include_last_offset = True

    @property
    def mode(self) -> str:  # type: ignore[override]
        return str(self.weight.table.pooling)


class ShardedEmbedding(TableModule, nn.Embedding):  # type: ignore[misc, override]
    pass


def module_of(weight: TableParameter) -> TableModule:
    return ShardedEmbedding(weight) if weight.table.is_sequence else ShardedEmbeddingBag(weight)


def _fault_of_ids(ids: dict[str, TableTensor], state_dict: dict[str, Any], prefix: str) -> str | None:
    """Rows mean nothing without their raw ids, so a table takes all of its entries or none."""
    if lacking := ids.keys() - state_dict.keys():
        return f"its rows need their raw ids, and {min(lacking)} is missing"
    if not ids and prefix + BOUNDS in state_dict:
        return "it was saved with raw ids, and now has none"
    if ids and ids[prefix + BOUNDS][:, 0].tolist() != state_dict[prefix + BOUNDS][:, 0].tolist():
        return ANOTHER_SPLIT
    return next(filter(None, (tensor.fault_of(state_dict[key]) for key, tensor in ids.items())), None)


def add_at(parent: nn.Module, path: str, module: nn.Module) -> None:
    """Registers a module under a path with dots. A table may have any name, even that of a module's attribute."""
    *folders, name = path.split(".")
    for folder in folders:
        parent = parent._modules.get(folder) or parent._modules.setdefault(folder, nn.ModuleDict())  # type: ignore[assignment]
    if (below := parent._modules.get(name)) is not None:
        module._modules.update(below._modules)
    parent._modules[name] = module
