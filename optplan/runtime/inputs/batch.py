"""The sparse features of one rank's samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optplan.models.common.errors import InvalidInput


@dataclass(frozen=True, eq=False)
class Batch:
    """Bags of ids, feature after feature, laid out as in TorchRec's `KeyedJaggedTensor`.

    Args:
        features: The features' names.
        ids: The ids of all bags, as one tensor.
        lengths: The number of ids in each bag.
        weights: One for each id. Only weighted tables read them.
        batch_sizes: The number of bags of each feature, where these differ.
        inverse_indices: For a feature whose bags are de-duplicated, the bag of each sample.
    """

    features: Sequence[str]
    ids: Tensor
    lengths: Tensor
    weights: Tensor | None = None
    batch_sizes: Sequence[int] | None = None
    inverse_indices: Mapping[str, Tensor] | None = None

    @classmethod
    def from_bags(
        cls,
        bags: Mapping[str, Sequence[Sequence[int]]],
        weights: Mapping[str, Sequence[Sequence[float]]] | None = None,
        inverse_indices: Mapping[str, Sequence[int]] | None = None,
    ) -> "Batch":
        """A batch from plain lists, such as `{"user": [[3, 7], [], [1]]}`. Weights that are left out are 1."""
        for feature, given in (weights or {}).items():
            if feature not in bags or list(map(len, given)) != list(map(len, bags[feature])):
                raise InvalidInput(f"feature {feature!r}: there must be one weight for each id")
        ids = [row for feature in bags.values() for bag in feature for row in bag]
        flat_weights = None
        if weights is not None:
            filled = (weights.get(feature) or [[1.0] * len(bag) for bag in bags[feature]] for feature in bags)
            flat_weights = torch.tensor([weight for feature in filled for bag in feature for weight in bag]).float()
        return cls(
            features=tuple(bags),
            ids=torch.tensor(ids, dtype=None if ids else torch.int64),  # a cast would hide ids that are not whole
            lengths=torch.tensor([len(bag) for feature in bags.values() for bag in feature], dtype=torch.int64),
            weights=flat_weights,
            batch_sizes=[len(feature) for feature in bags.values()],
            inverse_indices={feature: torch.tensor(bag) for feature, bag in (inverse_indices or {}).items()},
        )


@dataclass(frozen=True, eq=False)
class KeyedBatch(Batch):
    """A `KeyedJaggedTensor` may also state what follows from its lengths. TorchRec trusts that, so it is checked."""

    offsets: Tensor | None = None
    length_per_key: Sequence[int] | None = None
    offset_per_key: Sequence[int] | None = None


def as_batch(batch: Any) -> Batch:
    """Returns a `Batch` as it is, and converts a `KeyedJaggedTensor` without importing TorchRec."""
    if isinstance(batch, Batch):
        return batch
    if not hasattr(batch, "stride_per_key"):
        raise InvalidInput(f"a batch must be a Batch or a KeyedJaggedTensor, not {type(batch).__name__}")
    inverse, offsets = batch.inverse_indices_or_none(), batch.offsets_or_none()
    has_lengths, lengths = batch.lengths_or_none() is not None, batch.lengths()
    return KeyedBatch(
        features=batch.keys(),
        ids=batch.values(),
        lengths=lengths if lengths.dim() == 1 else lengths.view(-1),
        weights=batch.weights_or_none(),
        batch_sizes=batch.stride_per_key(),
        inverse_indices=None if inverse is None else dict(zip(*inverse, strict=True)),
        offsets=offsets if has_lengths else None,
        length_per_key=batch.length_per_key_or_none(),
        offset_per_key=batch.offset_per_key_or_none(),
    )
