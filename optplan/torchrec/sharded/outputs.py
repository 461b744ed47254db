"""The names of a model's outputs, as its collections give them and as the runtime does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torchrec.modules.embedding_modules import get_embedding_names_by_table

from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_SHARDS
from optplan.models.common.validation import listed, suggestion
from optplan.models.inputs.table import Table
from optplan.plan import Plan
from optplan.result.key_order import in_key_order
from optplan.torchrec.sharded.found import FoundCollection


class Output(NamedTuple):
    """`key` is TorchRec's name, which is unique in its collection, and `name` is the runtime's."""

    key: str
    name: str
    feature: str
    table: Table


def outputs_of(collections: Sequence[FoundCollection]) -> list[list[Output]]:
    """Those of each collection, in the order of its configs."""
    readers = Counter(name for each in collections for found in each.tables for name in found.table.feature_names)
    return [
        [
            Output(key, feature if readers[feature] == 1 else f"{feature}@{found.table.name}", feature, found.table)
            for found, keys in zip(
                each.tables, get_embedding_names_by_table([t.config for t in each.tables]), strict=True
            )
            for key, feature in zip(keys, found.table.feature_names, strict=True)
        ]
        for each in collections
    ]


def compact_outputs(compact: object, given: object, outputs: Sequence[Output]) -> list[Output]:
    """The outputs that the argument `compact` names, by their keys or their features, or else a given plan does."""
    sequences = [output for output in outputs if output.table.is_sequence]
    if compact is None:
        planned = {table.name for table in given.job.tables if table.compact} if isinstance(given, Plan) else ()
        return [output for output in sequences if output.table.name in planned]
    names = list(map(str, listed("compact", compact, MAX_SHARDS)))
    known = {name: None for output in sequences for name in (output.key, output.feature)}
    for name in (name for name in names if name not in known):
        raise InvalidInput(f"compact: no EmbeddingCollection has a feature {name!r}; {suggestion(name, known)}")
    return [output for output in sequences if output.key in names or output.feature in names]


def in_order_of(plan: Plan, outputs: Sequence[Output], fused_params: Mapping[str, Mapping[str, Any]]) -> list[Output]:
    """A collection's outputs in the order that TorchRec gave them, if the plan keeps one. Its TBEs decide that."""
    given = {output.table.name: fused_params[output.table.name] for output in outputs}
    settings = {name: repr(sorted(own.items())) for name, own in given.items()}
    prefetches = any(own.get("prefetch_pipeline") for own in given.values())
    order = in_key_order(plan.key_order, plan.job, list(given), settings, prefetches)
    places = {name: place for place, name in enumerate(order)}
    return sorted(outputs, key=lambda output: places[output.table.name])
