"""The module that has a sharded table's parameter, where the unsharded model has an `nn.EmbeddingBag`."""

from typing import Any, Self

from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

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

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass


def add_at(parent: nn.Module, path: str, module: nn.Module) -> None:
    """Registers a module under a path with dots. A table may have any name, even that of a module's attribute."""
    *folders, name = path.split(".")
    for folder in folders:
        parent = parent._modules.get(folder) or parent._modules.setdefault(folder, nn.ModuleDict())  # type: ignore[assignment]
    if (below := parent._modules.get(name)) is not None:
        module._modules.update(below._modules)
    parent._modules[name] = module
