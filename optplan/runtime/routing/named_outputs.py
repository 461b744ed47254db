"""The outputs that some tables give under any plan, and the arguments that shape them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_SHARDS
from optplan.models.common.validation import listed, mapping, suggestion, text
from optplan.models.inputs.table import Table


class Output(NamedTuple):
    """An output is the vectors of one feature from one table. `feature` is an index into `Routing.features`."""

    key: str
    table: Table
    feature: int


class NamedOutputs:
    """A feature that several tables read has an output for each, named as TorchRec names them.

    Attributes:
        features: The names of the features that a batch must have.
        largest_batches: The most bags that the feature of each output may have in a rank's batch, on CUDA.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        readers = Counter(name for table in tables for name in table.feature_names)
        index = {name: place for place, name in enumerate(readers)}
        self.features = list(readers)
        self.outputs = [
            Output(name if readers[name] == 1 else f"{name}@{table.name}", table, index[name])
            for table in tables
            for name in table.feature_names
        ]
        if len({output.key for output in self.outputs}) < len(self.outputs):
            raise InvalidInput("two outputs would have the same name, of the form feature@table; rename a feature")
        self.largest_batches = np.full(len(self.outputs), np.iinfo(np.int64).max)


class CompactRows(NamedTuple):
    """A sequence feature's vectors, with each distinct one once. `rows[inverse]` has a vector for each id.

    Attributes:
        rows: `[distinct ids, dim]`, in no particular order. The table's gradient goes through them.
        inverse: For each id of the feature, the number of its row.
    """

    rows: Tensor
    inverse: Tensor


def checked_concatenations(given: object) -> dict[str, list[str]]:
    """Copies the argument `concatenate`."""
    return {
        text("a name in concatenate", name): list(map(str, listed(f"concatenate[{name!r}]", keys, MAX_SHARDS)))
        for name, keys in mapping("concatenate", given).items()
    }


def compact_outputs(given: object, routing: NamedOutputs) -> list[int]:
    """The outputs that the argument `compact` names, as indices into `Routing.outputs`."""
    if given is None:
        return [index for index, output in enumerate(routing.outputs) if output.table.compact]
    named: dict[str, list[int]] = {}
    for index, output in enumerate(routing.outputs):
        for name in {output.key, routing.features[output.feature]}:
            named.setdefault(name, []).append(index)
    chosen = set()
    for name in listed("compact", given, MAX_SHARDS):
        if text("a name in compact", name) not in named:
            raise InvalidInput(f"compact: no feature or output is named {name!r}; {suggestion(name, named)}")
        if not (sequences := [index for index in named[name] if routing.outputs[index].table.is_sequence]):
            raise InvalidInput(f"compact: {name!r} is pooled, and only a table with pooling='none' gives a sequence")
        chosen.update(sequences)
    return sorted(chosen)


def concatenated_outputs(concatenate: Mapping[str, Sequence[str]], routing: NamedOutputs) -> dict[str, list[int]]:
    """The outputs in each list of the argument `concatenate`, as indices into `Routing.outputs`."""
    index = {output.key: place for place, output in enumerate(routing.outputs)}
    times = Counter(key for keys in concatenate.values() for key in keys)
    for name, keys in concatenate.items():
        if not keys:
            raise InvalidInput(f"concatenate[{name!r}] lists no outputs")
        if name in index and name not in times:
            raise InvalidInput(f"concatenate[{name!r}] has the name of another output")
        for key in keys:
            if key not in index:
                raise InvalidInput(f"concatenate[{name!r}]: no output is named {key!r}; {suggestion(key, index)}")
            if times[key] > 1:
                raise InvalidInput(f"concatenate[{name!r}]: output {key!r} is listed {times[key]} times")
            if routing.outputs[index[key]].table.is_sequence:
                raise InvalidInput(f"concatenate[{name!r}]: output {key!r} is a sequence, and not one vector a sample")
    return {name: [index[key] for key in keys] for name, keys in concatenate.items()}
