"""Tensors that are a running table's weights, its optimizer's states and its count of steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.runtime.state.blocks import Rows
from optplan.runtime.state.matrix import HOST, Matrix
from optplan.runtime.state.table_tensor import TableTensor
from optplan.runtime.state.tiles import Tile, layout
from optplan.runtime.training.parameters import TableParameter

WEIGHT, STEP = "weight", "step"


class LiveMatrix(Matrix):
    """It keeps the table's owner alive, as a state dict's tensors do their memory.

    Args:
        value: `WEIGHT`, `STEP`, or torch's name for one of the optimizer's states.
        is_flat: Whether a state by row is one vector, as in TorchRec.
    """

    def __init__(self, parameter: TableParameter, value: str, is_flat: bool) -> None:
        self.parameter, self.owner, self.value, self.is_flat = parameter, parameter.owner, value, is_flat
        table = self.owner.local_table(parameter.table_name)
        self.shape, _ = _layout(parameter, value, is_flat)
        dtype = table.dtype if value == WEIGHT else torch.float32
        if value == STEP and parameter.steps > 2**24:  # torch's own count would stop here
            dtype = torch.float64
        shape, owner = self.shape, self.owner

        def tiles() -> list[Tile]:
            if parameter.table_name in owner.plan and (found := _layout(parameter, value, is_flat))[0] == shape:
                return found[1]
            raise OptplanError(f"reshard has changed table {parameter.table_name!r}; take a new state_dict()")

        height, width = (*shape, 1, 1)[:2]
        super().__init__(height, width, dtype, tiles, None if value == STEP else table.folder)

    @property
    def drift(self) -> int:
        return 0 if self.value == STEP else self.owner.drift(self.parameter.table_name)

    def is_same(self, other: Matrix) -> bool:
        """A count is written even over itself, since that hands the state to the optimizer that loads it."""
        return isinstance(other, LiveMatrix) and other.parameter is self.parameter and other.value == self.value != STEP

    def before_save(self) -> None:
        self.owner.sync()

    def note_load(self, drift: int) -> None:
        if self.value == WEIGHT:
            self.owner.note_load(self.parameter.table_name, drift)


def live_tensor(parameter: TableParameter, value: str = WEIGHT, is_flat: bool = False) -> TableTensor:
    matrix = LiveMatrix(parameter, value, is_flat)
    return TableTensor(matrix, matrix.shape, HOST if value == STEP else parameter.device)


def live_matrix(value: object) -> LiveMatrix | None:
    """What is behind a value of a state dict, if that is a running table's."""
    return value.matrix if isinstance(value, TableTensor) and isinstance(value.matrix, LiveMatrix) else None


def _layout(parameter: TableParameter, value: str, is_flat: bool) -> tuple[tuple[int, ...], list[Tile]]:
    if value == STEP:
        return (), [Tile(range(1), range(1), _Steps(parameter), 0, 0)]
    table = parameter.owner.local_table(parameter.table_name)
    names = [WEIGHT, *table.states]
    return layout(table, names.index(value), is_flat) if value in names else ((), [])


class _Steps:
    rows = columns = range(1)

    def __init__(self, parameter: TableParameter) -> None:
        self._parameter = parameter

    def read(self, rows: Rows) -> list[Tensor]:
        return [torch.tensor([[self._parameter.steps]], dtype=torch.float64, device=HOST)]

    def write(self, rows: Rows, values: Sequence[Tensor]) -> None:
        self._parameter.steps = int(values[0])
