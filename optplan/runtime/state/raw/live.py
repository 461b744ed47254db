"""Reads a running table of raw ids: as the tensors of a state dict, and as the source for another plan."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import OptplanError
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.state.blocks import LocalTable, overlap, span
from optplan.runtime.state.matrix import HOST, Matrix
from optplan.runtime.state.raw.table import RawTable
from optplan.runtime.state.table_tensor import TableTensor
from optplan.runtime.state.tiles import Tile, layout
from optplan.runtime.training.parameters import TableParameter


class IdMatrix(Matrix):
    """One of the parts of a running table."""

    def __init__(self, parameter: TableParameter, part: str) -> None:
        self._owner, self._name, self._part = parameter.owner, parameter.table_name, part
        owner, name, shape = self._owner, self._name, self._table.parts[part].shape

        def tiles() -> list[Tile]:
            if name in owner.plan and (matrix := owner.raw_table(name).parts[part]).shape == shape:
                return layout(matrix, 0, is_flat=False)[1]
            raise OptplanError(f"reshard has changed table {name!r}; take a new state_dict()")

        super().__init__(*shape, torch.int64, tiles)

    def gathered(self) -> Tensor:
        """All of it, on every rank."""
        matrix, owner = self._table.parts[self._part], self._owner
        return _shared(matrix, range(self.height), owner.ranks, owner.device)

    @property
    def _table(self) -> RawTable:
        return self._owner.raw_table(self._name)


def id_tensors(parameter: TableParameter) -> dict[str, TableTensor]:
    """What a table has in a state dict beside its weights."""
    parts = parameter.owner.raw_table(parameter.table_name).parts if parameter.table.is_raw else ()
    matrices = {part: IdMatrix(parameter, part) for part in parts}
    return {part: TableTensor(matrix, (matrix.height, matrix.width)) for part, matrix in matrices.items()}


def is_id_tensor(value: object) -> bool:
    return isinstance(value, TableTensor) and isinstance(value.matrix, IdMatrix)


class LiveSource:
    """A `Source` whose reads go to every rank. Without `has_states`, it gives the weights alone."""

    is_collective = True

    def __init__(self, ids: RawTable, old: LocalTable, has_states: bool, ranks: Ranks, device: torch.device) -> None:
        self._ids, self._old, self._ranks, self._device = ids, old, ranks, device
        self._by_row = [False, *(old.states.values() if has_states else ())]
        self.heights, self.dim = {name: part.shape[0] for name, part in ids.parts.items()}, old.shape[1]

    def read(self, part: str, rows: range) -> Ints:
        return _shared(self._ids.parts[part], rows, self._ranks, self._device).numpy()

    def values(self, slots: range, columns: Sequence[range]) -> list[list[Tensor]]:
        """A state by row goes as if each column had it, so that a new shard gets the mean over its own."""
        whole = torch.zeros(len(self._by_row), len(slots), self.dim, device=self._device)
        for shard in self._old.shards:
            if rows := overlap(slots, shard.rows):
                for target, values in zip(whole, shard.read(rows), strict=False):
                    target[span(rows, slots.start), span(shard.columns)] = values
        if self._ranks.size > 1:
            dist.all_reduce(whole, group=self._ranks.group)
        found = [zip(whole[:, :, span(own)], self._by_row, strict=True) for own in columns]
        return [[v.double().mean(1, keepdim=True) if by_row else v for v, by_row in pairs] for pairs in found]


def _shared(matrix: LocalTable, rows: range, ranks: Ranks, device: torch.device) -> Tensor:
    """Some rows of a part, on every rank. Several ranks may have equal copies of them."""
    values = torch.full([len(rows), matrix.shape[1]], -(2**63), device=device)
    for shard in matrix.shards:
        if own := overlap(rows, shard.rows):
            values[span(own, rows.start)] = shard.read(own)[0].to(device)
    if ranks.size > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX, ranks.group)
    return values.to(HOST)
