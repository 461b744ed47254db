"""The module that has a sharded table's parameter, where the unsharded model has an `nn.EmbeddingBag`."""

from typing import Any, Self

from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

from optplan.runtime.state.full_state_dict import gather_in_full_state_dicts
from optplan.runtime.state.live import WEIGHT, live_tensor
from optplan.runtime.training.parameters import TableParameter


class TableModule(nn.Module):
    def __init__(self, weight: TableParameter) -> None:
        super().__init__()
        self.weight = weight
        # FSDP2 passes over the modules that another of torch's wrappers has claimed in this way.
        setattr(self, REGISTRY_KEY, {"replicate": RegistryItem()})

    @property
    def num_embeddings(self) -> int:
        return self.weight.table.rows

    @property
    def embedding_dim(self) -> int:
        return self.weight.table.dim

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """The plan decides a table's device and type, so `to` and its like leave it alone."""
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        gather_in_full_state_dicts()
        destination[prefix + WEIGHT] = live_tensor(self.weight)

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
        rest = {key: value for key, value in state_dict.items() if key != prefix + WEIGHT}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, others, unexpected_keys, error_msgs)
        own, given = live_tensor(self.weight), state_dict.get(prefix + WEIGHT, self.weight)
        if given is self.weight:  # which `set_state_dict` also puts in for what a full state dict lacks
            missing_keys.append(prefix + WEIGHT)
            self.weight.owner.lone_loads.note()  # a rank may be given only the tables that it holds
        elif fault := own.fault_of(given):
            error_msgs.append(f"cannot load {prefix + WEIGHT}: {fault}")
        else:
            own.load(given)


def add_at(parent: nn.Module, path: str, module: nn.Module) -> None:
    """Registers a module under a path with dots. A table may have any name, even that of a module's attribute."""
    *folders, name = path.split(".")
    for folder in folders:
        parent = parent._modules.get(folder) or parent._modules.setdefault(folder, nn.ModuleDict())  # type: ignore[assignment]
    if (below := parent._modules.get(name)) is not None:
        module._modules.update(below._modules)
    parent._modules[name] = module
