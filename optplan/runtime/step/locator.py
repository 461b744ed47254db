"""Finds the rows of a step's ids, and keeps those that a step still needs from being evicted."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.tensors import to_device
from optplan.runtime.lookups.base import Bags, Lookup
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.raw.lookup import RawLookup
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.routing import Routing

BagsByLookup = dict[LookupKind, Bags]


@dataclass(eq=False)
class Hold:
    """The rows of some bags keep their ids for as long as anything refers to this."""


class Locator:
    """An ordinary id is its row, and a raw one has a slot. Every rank must make the same calls.

    Attributes:
        tables: The names of the tables of raw ids.
        initial_sums: The first value of each one's optimizer state, as far as it is known.
    """

    def __init__(
        self, routing: Routing, lookups: Mapping[LookupKind, Lookup], ranks: Ranks, device: torch.device
    ) -> None:
        self._ranks, self._device, self.tables = ranks, device, list(routing.key_ranges)
        self._lookups = {kind: lookup for kind, lookup in lookups.items() if isinstance(lookup, RawLookup)}
        self._holds: list[tuple[weakref.ref[Hold], BagsByLookup]] = []
        self._has_copies = any(len(routing.plan[name].shards.column_starts) > 1 for name in self.tables)
        self.initial_sums = dict.fromkeys(self.tables, 0.0)

    @property
    def version(self) -> int:
        """It changes whenever a row of this rank's loses its id."""
        return sum(lookup.version for lookup in self._lookups.values())

    def locate(
        self, bags: BagsByLookup, training: Collection[str], expected: Mapping[str, OptimizerSettings]
    ) -> BagsByLookup:
        """The bags with rows for ids. Only the tables in `training` count lookups, admit and evict."""
        if not self.tables:
            return bags
        self._note_settings(expected)
        sums = {name: self.initial_sums[name] for name in self.agree(training)}
        return bags | {kind: own.locate(bags[kind], sums, self.held(own)) for kind, own in self._lookups.items()}

    def confirm(self, bags: BagsByLookup, located: BagsByLookup) -> BagsByLookup:
        """What `locate` gave for these bags, but for the rows that have since gone to other ids."""
        return located | {kind: own.confirm(bags[kind], located[kind]) for kind, own in self._lookups.items()}

    def hold(self, located: BagsByLookup) -> Hold:
        hold = Hold()
        if self.tables:
            self._holds.append((weakref.ref(hold), {kind: located[kind] for kind in located.keys() & self._lookups}))
        return hold

    def held(self, lookup: Lookup) -> list[Bags]:
        """The bags whose rows were held at the last `agree`."""
        return [each for _, bags in self._holds for kind, each in bags.items() if self._lookups[kind] is lookup]

    def agree(self, training: Collection[str] = ()) -> list[str]:
        """Drops the holds that have ended, and returns the raw tables that train.

        The column shards of a table must make the same choices, though one rank may drop an output before another.
        So if there are any, what is true on one rank counts on all.
        """
        flags = [*(name in training for name in self.tables), *(hold() is not None for hold, _ in self._holds)]
        if self._has_copies and self._ranks.size > 1:
            flags = self._ranks.largest(to_device(np.array(flags, np.uint8), self._device)).tolist()
        self._holds = [each for each, flag in zip(self._holds, flags[len(self.tables) :], strict=True) if flag]
        return [name for name, flag in zip(self.tables, flags, strict=False) if flag]

    def note_step(self, settings: Mapping[str, OptimizerSettings]) -> None:
        """These tables have taken a step, which ages their rows."""
        self._note_settings(settings)
        for lookup in self._lookups.values():
            for shard, directory in zip(lookup.shards, lookup.directories, strict=True):
                if shard.table.name in settings:
                    directory.note_step()

    def _note_settings(self, settings: Mapping[str, OptimizerSettings]) -> None:
        self.initial_sums |= {name: settings[name].initial_sum for name in self.tables if name in settings}
