"""Answers a batch from whole tables, as `ShardedEmbeddings` does from shards."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import suggestion
from optplan.models.inputs.table import Table
from optplan.runtime.inputs.batch_checks import BatchChecker
from optplan.runtime.inputs.compaction import Compactor, expansions_of
from optplan.runtime.lookups.base import Lookup
from optplan.runtime.routing.named_outputs import CompactRows, NamedOutputs, compact_outputs, concatenated_outputs
from optplan.serving.kernels import kernels_of


class WholeTables:
    """They start as zeros.

    Attributes:
        places: The lookup of each table, and its place there, by the table's name.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        concatenate: Mapping[str, Sequence[str]],
        compact: Iterable[str],
        device: torch.device,
    ) -> None:
        self._named = named = NamedOutputs(tables)
        self._concatenated, self._compact = concatenated_outputs(concatenate, named), compact_outputs(compact, named)
        self._checker = BatchChecker(named, self._concatenated, device)
        self._compactor = Compactor(named, self._compact, device) if self._compact else None
        self._kernels = kernels_of(named, chain(*self._concatenated.values()), device)
        self._keys = [output.key for output in named.outputs]
        self._order = list(dict.fromkeys([*self._concatenated, *self._keys]))
        self._needs_sorting = len(self._kernels) > 1 or bool(self._concatenated)
        self._kernel_keys = [[self._keys[index] for index in kernel.outputs] for kernel in self._kernels]
        # Where a list is just what one kernel makes, it needs no copy.
        lists = {tuple(indices): name for name, indices in self._concatenated.items()}
        self._lists = [lists.get(tuple(kernel.outputs)) if kernel.is_dense else None for kernel in self._kernels]
        self.places: dict[str, tuple[Lookup, int]] = {
            table.name: (kernel.lookup, place) for kernel in self._kernels for place, table in enumerate(kernel.tables)
        }

    def look_up(self, given: Any, tables: Collection[str] | None) -> dict[str, Any]:
        if tables is not None:
            for name in (tables := frozenset(tables)) - self.places.keys():
                raise InvalidInput(f"no table is named {name!r}; {suggestion(name, self.places)}")
        batch = self._checker.check(given, tables)
        expansions, inverses = expansions_of(batch, self._named), dict[int, Tensor]()
        if self._compactor:
            batch, inverses = self._compactor.run(batch)
        found: dict[str, Any] = {}
        joined: dict[str, Tensor] = {}
        for kernel, keys, list_name in zip(self._kernels, self._kernel_keys, self._lists, strict=True):
            if (is_whole := tables is None or kernel.names <= tables) or not kernel.names.isdisjoint(tables):
                output, heights = kernel.run(batch)
                if list_name and is_whole and heights is None and not expansions:
                    joined[list_name] = output
                    continue
                found.update(zip(keys, kernel.split(output, heights), strict=True))
                for index in () if is_whole else kernel.outputs:
                    if self._named.outputs[index].table.name not in (tables or ()):
                        del found[self._keys[index]]
        for index, inverse in inverses.items():
            if (key := self._keys[index]) in found:
                found[key] = CompactRows(found[key], inverse[expansions.pop(index)] if index in expansions else inverse)
        for index, rows in expansions.items():
            found[self._keys[index]] = found[self._keys[index]].index_select(0, rows)
        for name, indices in self._concatenated.items() if found else ():
            parts = [found.pop(self._keys[index]) for index in indices if self._keys[index] in found]
            if len(parts) == len(indices):
                joined[name] = torch.cat(parts, 1)
        found |= joined
        if self._needs_sorting and len(found) > 1:
            return {key: found[key] for key in self._order if key in found}
        return found
