"""Puts a TorchRec model on published tables, in one process."""

from collections.abc import Mapping, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.models.common.text_files import FilePath
from optplan.published.index import Index
from optplan.serving import Tables
from optplan.torchrec.sharded.collections import jagged_outputs, pooled_name
from optplan.torchrec.sharded.found import FoundCollection, find_collections
from optplan.torchrec.sharded.managed_collisions import remove_maps
from optplan.torchrec.sharded.outputs import Output, outputs_of


def serve(model: nn.Module, folder: FilePath, *, version: int | None = None, device: torch.device | str = "cpu") -> Any:
    """Gives an unsharded model the tables and the dense weights that `model.sharded_tables.publish` wrote.

    The model may be on the meta device. It is returned in `eval()` mode, or the new module is if the model is itself a
    collection. The result's `served_tables` is a `optplan.serving.Tables`, whose `refresh()` also loads dense weights.

    Raises:
        InvalidInput: The folder has no sound version. The model is then left as it was.
        PlanMismatch: It was published from another model. Likewise.
    """
    found = find_collections(model)
    outputs = outputs_of(found)
    tables = ServedTables(model, found, outputs, folder, version, device)
    for each, own in zip(found, outputs, strict=True):
        kind = ServedBags if isinstance(each.module, EmbeddingBagCollection) else ServedSequences
        served = kind(each, own, tables)
        for path in each.paths:
            if path:
                model.set_submodule(path, served)
            else:
                model = served
    remove_maps(model)
    tables.attach(model)
    vars(model)["served_tables"] = tables
    return model.eval().requires_grad_(False)


class ServedTables(Tables):
    """Keeps a model's dense weights at the tables' version. A forward of the model sees one version of both."""

    def __init__(
        self,
        model: nn.Module,
        found: Sequence[FoundCollection],
        outputs: Sequence[list[Output]],
        folder: FilePath,
        version: int | None,
        device: torch.device | str,
    ) -> None:
        self._expected = [each.table for collection in found for each in collection.tables]
        # The parent of a collection of raw ids has TorchRec's maps, which are replaced too.
        paths = (path.rpartition(".")[0] if each.tables[0].id_map else path for each in found for path in each.paths)
        prefixes = tuple(f"{path}.".lstrip(".") for path in paths)
        state = {key: value for key, value in model.state_dict().items() if not key.startswith(prefixes)}
        self._shapes = {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}
        for key, buffer in model.named_buffers():
            if buffer.is_meta and key not in state and not key.startswith(prefixes):
                raise InvalidInput(f"buffer {key!r} is not in the state_dict, so build it on a real device")
        self._model: nn.Module | None = None
        concatenate = {
            pooled_name(each.paths[0]): [output.name for output in own]
            for each, own in zip(found, outputs, strict=True)
            if isinstance(each.module, EmbeddingBagCollection)
        }
        super().__init__(folder, version=version, concatenate=concatenate, device=device)

    def attach(self, model: nn.Module) -> None:
        model._apply(lambda t: torch.empty_like(t, device=self.device) if t.is_meta else t.to(self.device))
        self._model, forward = model, model.forward
        self._adopt(self.dense)

        @wraps(forward)
        def forward_of_one_version(*args: Any, **kwargs: Any) -> Any:
            with self.pinned():
                return forward(*args, **kwargs)

        vars(model)["forward"] = forward_of_one_version

    def _check(self, index: Index, dense: Mapping[str, Tensor]) -> None:
        published, faults = {table.name: table for table in index.tables}, []
        for table in self._expected:
            if (own := published.get(table.name)) is None:
                faults.append(f"it has no table {table.name!r}")
                continue
            for field in ("dim", "feature_names", "pooling", "weighted"):
                if getattr(own, field) != getattr(table, field):
                    faults.append(
                        f"table {table.name!r} has {field}={getattr(own, field)}, not {getattr(table, field)}"
                    )
        faults += [f"the model has no table {name!r}" for name in published.keys() - {t.name for t in self._expected}]
        faults += [f"the model has no {key!r}" for key in dense if key not in self._shapes]
        for key, shape in self._shapes.items():
            if key not in dense:
                faults.append(f"it has no {key!r}")
            elif tuple(dense[key].shape) != shape:
                faults.append(f"{key!r} has the shape {list(dense[key].shape)}, not {list(shape)}")
        if faults:
            raise PlanMismatch(
                f"{self.folder.path}: version {index.version} is of another model: {'; '.join(faults[:5])}"
            )

    def _adopt(self, dense: Mapping[str, Tensor]) -> None:
        if self._model is not None:
            self._model.load_state_dict(dense)


class _ServedCollection(nn.Module):
    def __init__(self, found: FoundCollection, outputs: Sequence[Output], tables: Tables) -> None:
        super().__init__()
        self._tables, self._outputs, self._configs = tables, outputs, [each.config for each in found.tables]
        self._names = frozenset(each.table.name for each in found.tables)
        vars(self).update({key: value for key, value in vars(found.module).items() if key.startswith("_forward_")})


class ServedBags(_ServedCollection):
    """Stands for an `EmbeddingBagCollection`."""

    unsharded_module_type = EmbeddingBagCollection

    def __init__(self, found: FoundCollection, outputs: Sequence[Output], tables: Tables) -> None:
        super().__init__(found, outputs, tables)
        self._is_weighted, self._name = found.module.is_weighted(), pooled_name(found.paths[0])
        self._keys, self._widths = [output.key for output in outputs], [output.table.dim for output in outputs]
        self._offsets = list(accumulate(self._widths, initial=0))
        self._places = {key: place for place, key in enumerate(self._keys)}

    def forward(self, features: Any) -> KeyedTensor:
        values = self._tables.look_up(maybe_td_to_kjt(features, None), self._names)[self._name]
        return KeyedTensor(self._keys, self._widths, values, 1, self._offsets, self._places)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted


class ServedSequences(_ServedCollection):
    """Stands for an `EmbeddingCollection`."""

    unsharded_module_type = EmbeddingCollection

    def __init__(self, found: FoundCollection, outputs: Sequence[Output], tables: Tables) -> None:
        super().__init__(found, outputs, tables)
        self._need_indices = found.module.need_indices()

    def forward(self, features: Any) -> dict[str, Any]:
        features = maybe_td_to_kjt(features, None)
        return jagged_outputs(features, self._tables.look_up(features, self._names), self._outputs, self._need_indices)

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return self._configs[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return get_embedding_names_by_table(self._configs)

    def need_indices(self) -> bool:
        return self._need_indices
