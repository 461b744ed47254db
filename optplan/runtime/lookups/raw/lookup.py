"""Runs an ordinary lookup over the slots of raw ids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Flags, Ints
from optplan.models.common.errors import InvalidInput
from optplan.runtime.comm.tensors import starts_of, to_device
from optplan.runtime.lookups.base import Bags, Context, LocalShard, Lookup, row_chunks
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.raw.directory import Directory, waiting_per_row
from optplan.runtime.lookups.raw.first_rows import FirstRows
from optplan.runtime.lookups.raw.residents import NONE_PINNED
from optplan.runtime.lookups.table_settings import TableSettings

_MOST_SLOTS = 2**31 - 3  # the map has 32 bits for a bucket's number


class RawLookup(Lookup):
    """`locate` turns ids into slots, and all other methods take slots for rows.

    Each shard has one more row, of zeros, whose number stands for every id that has no row.

    Args:
        make: Makes the lookup that has the rows, which is `inner`.
    """

    def __init__(
        self,
        shards: Sequence[LocalShard],
        context: Context,
        settings: TableSettings,
        make: Callable[[Sequence[LocalShard]], Lookup],
    ) -> None:
        super().__init__(shards, context)
        for shard in (shard for shard in shards if shard.rows > _MOST_SLOTS):
            raise InvalidInput(
                f"table {shard.table.name!r}: a rank maps at most {_MOST_SLOTS:,} raw ids; split it by rows"
            )
        self.inner = make([replace(shard, rows=shard.rows + 1) for shard in shards])
        self.directories = [Directory(s.rows, s.rows * waiting_per_row(s.table.rows), settings) for s in shards]
        self._first_rows = [FirstRows(self.inner, n, each.rows.map.ids) for n, each in enumerate(self.directories)]
        self._pins = [np.zeros(shard.rows + 1, bool) for shard in shards]
        self._first_features = [0, *accumulate(len(shard.table.feature_names) for shard in shards)]
        self._blank = [self._zeros(shard, 1) for shard in shards]
        self._has_given_blanks = False
        self._clear_blank_rows()

    @property
    def version(self) -> int:
        """It changes whenever a slot loses its id."""
        return sum(directory.version for directory in self.directories)

    def locate(self, bags: Bags, training: Mapping[str, float], held: Sequence[Bags]) -> Bags:
        """The same bags with slots for ids.

        Args:
            training: The tables that admit ids, each with the first value of its optimizer's state.
            held: Earlier results, whose rows must stay.
        """
        ids, parts = bags.ids.cpu().numpy(), []
        for place, span in enumerate(self._spans(bags)):
            shard, directory = self.shards[place], self.directories[place]
            missed = directory.stats.missed
            if shard.table.name in training:
                with self.pinned(place, held) as pinned:
                    slots, new = directory.look_up(ids[span], pinned)
                self.start(place, new, training[shard.table.name])
            else:
                slots = directory.find(ids[span])
            if shard.table.name not in training or directory.stats.missed > missed:
                np.minimum(slots.view(np.uint64), shard.rows, out=slots.view(np.uint64))  # for `NOWHERE`
                self._has_given_blanks = True
            parts.append(slots)
        return bags._replace(ids=to_device(np.concatenate(parts) if parts[1:] else parts[0], bags.ids.device))

    def confirm(self, bags: Bags, located: Bags) -> Bags:
        """What `locate` gave for these bags, but for the rows that have since gone to other ids."""
        ids, slots = bags.ids.cpu().numpy(), located.ids.cpu().numpy().copy()
        self._has_given_blanks = True
        for shard, directory, span in zip(self.shards, self.directories, self._spans(bags), strict=True):
            present, is_used = directory.ids_at(slots[span].clip(max=shard.rows - 1))
            slots[span][(present != ids[span]) | ~is_used] = shard.rows
        return located._replace(ids=to_device(slots, bags.ids.device))

    @contextmanager
    def pinned(self, shard: int, held: Sequence[Bags]) -> Iterator[Flags]:
        """Marks the slots of a shard that these bags use."""
        parts, pins = [bags.ids[self._spans(bags)[shard]].cpu().numpy() for bags in held], self._pins[shard]
        try:
            for slots in parts:
                pins[slots] = True
            yield pins[:-1] if parts else NONE_PINNED
        finally:
            for slots in parts:
                pins[slots] = False

    def start(self, shard: int, slots: Ints, initial_sum: float) -> None:
        """Gives these slots the first values of their ids."""
        if len(slots):
            self._first_rows[shard].start(slots, initial_sum)
            if self.note_rows:
                self.note_rows(shard, to_device(slots, self.context.device))

    def forward(self, bags: Bags, expected: OptimizerSettings | None = None) -> Tensor:
        return self.inner.forward(bags, expected)

    def update(self, bags: Bags, gradient: Tensor, settings: OptimizerSettings) -> None:
        self.inner.update(bags, gradient, settings)
        if self._has_given_blanks:
            self._clear_blank_rows()

    def read(self, shard: int, start: int, stop: int) -> list[Tensor]:
        return self.inner.read(shard, start, stop)

    def write(self, shard: int, start: int, values: Sequence[Tensor]) -> None:
        self.inner.write(shard, start, values)

    def gather(self, shard: int, rows: Tensor) -> list[Tensor]:
        return self.inner.gather(shard, rows)

    def scatter(self, shard: int, rows: Tensor, values: Sequence[Tensor]) -> None:
        self.inner.scatter(shard, rows, values)

    def initialize(self, shard: int) -> None:
        """A row gets its first values with its id, and has zeros until then."""
        local = self.shards[shard]
        for start, stop in row_chunks(0, local.rows, local.width):
            self.write(shard, start, self._zeros(local, stop - start)[:1])

    def close(self) -> None:
        self.inner.close()

    def _spans(self, bags: Bags) -> list[slice]:
        """Where each shard's ids are."""
        return [slice(*span) for span in pairwise(starts_of(bags.counts)[self._first_features].tolist())]

    def _zeros(self, shard: LocalShard, rows: int) -> list[Tensor]:
        widths = shard.width, *shard.state_widths(shard.width)
        return [torch.zeros([], device=self.context.device).expand(rows, width) for width in widths]

    def _clear_blank_rows(self) -> None:
        for place, (shard, zeros) in enumerate(zip(self.shards, self._blank, strict=True)):
            self.write(place, shard.rows, zeros)
