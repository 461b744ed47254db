"""What a checkpoint holds of a model, as one rank sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule

from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.lookups.base import row_chunks

States = Mapping[str, bool]
"""TorchRec's name for each state of a table's optimizer, and whether it has one value for each row of a shard."""

FIRST_STATE = "momentum1"  # whatever the optimizer
ADAM_STATES = {FIRST_STATE: False, "exp_avg_sq": False}
SHARD_STEPS = "iter"  # under some kinds of weight decay, each shard saves the number of steps
STEPS = "steps"  # our key for that number, which TorchRec does not save for Adam


class Block(Protocol):
    """A rectangle of a table, never empty, that this rank holds. Rows and columns are those of the whole table.

    Its values are the weights and then each state, all `[rows, width]` but for a state by row, which is `[rows, 1]`.
    """

    @property
    def rows(self) -> range: ...

    @property
    def columns(self) -> range: ...

    def read(self, rows: range) -> list[Tensor]: ...

    def write(self, rows: range, values: Sequence[Tensor]) -> None:
        """Takes the weights alone, or with all of the states."""


@dataclass(frozen=True)
class FusedTable:
    """A table that is trained in backward. All but `blocks` is the same on every rank.

    Several ranks may hold the same block, of which a checkpoint has one copy.
    """

    name: str
    shape: tuple[int, int]
    dtype: torch.dtype
    column_starts: list[int]
    states: States
    blocks: list[Block]

    def pieces(self) -> Iterator[tuple[Block, range]]:
        """Each block with a few of its rows: few enough to copy, even from a piece that has all columns."""
        for block in self.blocks:
            for start, stop in row_chunks(block.rows.start, block.rows.stop, self.shape[1]):
                yield block, range(start, stop)


class ModelState(ABC):
    """A model's fused tables and all of its other state, each by its key in TorchRec's `state_dict`.

    Making one takes all ranks. `dense` includes TorchRec's `data_parallel` tables, whose names are given by key.
    """

    module: nn.Module
    ranks: Ranks
    tables: dict[str, FusedTable]
    dense: dict[str, Any]
    data_parallel: Mapping[str, str] = {}

    @abstractmethod
    def step_counts(self) -> dict[str, Any]:
        """What the optimizer saves besides its tables' states, nested as in its `state_dict`."""

    @abstractmethod
    def resume(self, steps: int | None) -> None:
        """Is called once the tables are loaded, with the number of steps if that was saved."""

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.module.named_parameters())

    def commit_dense(self) -> None:
        """Hands `dense` back to its modules, for those whose `state_dict` has copies or extra state."""
        for path, module in self.module.named_modules():
            if not isinstance(module, ShardedModule):
                module._load_from_state_dict(self.dense, f"{path}." * bool(path), {}, False, [], [], [])
