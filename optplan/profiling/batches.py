"""Checks a batch, in any of the forms that `Profiler.add` takes, and turns it into NumPy arrays."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from optplan.models.common.arrays import Ints
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import suggestion
from optplan.profiling.chunks import Jagged, from_padded, whole_numbers


@runtime_checkable
class KeyedJagged(Protocol):
    """Lists what is used of TorchRec's `KeyedJaggedTensor`, so that the profiler needs no torch."""

    def keys(self) -> Sequence[str]: ...
    def values(self) -> Any: ...
    def lengths(self) -> Any: ...
    def stride_per_key(self) -> Sequence[int]: ...


class Bags(NamedTuple):
    """Holds one feature's ids end to end, and the lengths of its bags, which are known to add up to them."""

    ids: NDArray[Any]
    lengths: Ints


def bags_of(batch: Any, features: Collection[str]) -> dict[str, Bags]:
    """Returns the bags of each of these features that a batch has."""
    if isinstance(batch, KeyedJagged):
        batch = {key: bags for key, bags in _split(batch).items() if key in features}
    if not isinstance(batch, Mapping):
        raise InvalidInput(
            f"a batch must map features to their ids, or be a KeyedJaggedTensor, not a {type(batch).__name__}"
        )
    for feature in batch:
        if feature not in features:
            raise InvalidInput(f"no table has the feature {feature!r}; {suggestion(feature, features)}")
    return {feature: _checked(feature, given) for feature, given in batch.items()}


def _split(batch: KeyedJagged) -> dict[str, Jagged]:
    """Cuts the tensors by key, after one copy of each from its device. Each key may have its own number of bags."""
    ids, lengths = np.ravel(_on_host(batch.values())), np.ravel(_on_host(batch.lengths()))
    strides = batch.stride_per_key()
    if len(strides) != len(batch.keys()) or sum(strides) != len(lengths):
        raise InvalidInput(f"a KeyedJaggedTensor has {len(lengths):,} lengths, which do not suit its keys and strides")
    lengths_of_keys = np.split(lengths, list(accumulate(strides)))[:-1]
    ids_of_keys = np.split(ids, list(accumulate(int(each.sum()) for each in lengths_of_keys)))[:-1]
    return dict(zip(batch.keys(), map(Jagged, ids_of_keys, lengths_of_keys), strict=True))


def _on_host(values: Any) -> Any:
    if getattr(values, "is_meta", False):
        raise InvalidInput("a batch on the meta device holds no ids; give real batches")
    return np.asarray(values.cpu()) if hasattr(values, "cpu") else values


def _checked(feature: str, given: Any) -> Bags:
    what = f"the ids of feature {feature!r}"
    try:
        bags = Jagged(*map(_on_host, given)) if isinstance(given, tuple) else from_padded(what, _on_host(given))
        ids = whole_numbers(what, bags.ids)
        lengths = whole_numbers(f"the lengths of feature {feature!r}", bags.lengths).astype(np.int64)
    except InvalidInput:
        raise
    except (TypeError, ValueError):
        raise InvalidInput(f"feature {feature!r} needs a rectangular array, or a tuple of ids and lengths") from None
    if ids.ndim != 1 or lengths.ndim != 1 or ((lengths < 0) | (lengths > len(ids))).any() or lengths.sum() != len(ids):
        raise InvalidInput(
            f"the lengths of feature {feature!r} must be a flat list that adds up to its {ids.size:,} ids"
        )
    return Bags(ids, lengths)
