"""Random batches with the traffic that tables declare."""

from collections.abc import Iterable

import numpy as np
import torch

from optplan.models.inputs.table import Table
from optplan.runtime.inputs.batch import Batch


def random_batch(tables: Iterable[Table], batch_size: int, *, seed: int = 0) -> Batch:
    """Uniform ids, in bags whose lengths are the pooling factor rounded up or down at random.

    A feature has one bag for each pooling of each sample.
    """
    tables, random = list(tables), np.random.default_rng(seed)
    features: dict[str, tuple[int, float, int]] = {}
    for table in tables:
        traffic = table.feature_batch_sizes(batch_size), table.num_poolings, table.pooling_factors
        for name, samples, poolings, factor in zip(table.feature_names, *traffic, strict=True):
            if name not in features or table.rows < features[name][2]:  # a shared feature must fit its smallest table
                features[name] = round(samples * poolings), factor, table.rows
    lengths = [np.floor(factor + random.random(bags)).astype(np.int64) for bags, factor, _ in features.values()]
    ids = [
        random.integers(rows, size=bags.sum()) for bags, (_, _, rows) in zip(lengths, features.values(), strict=True)
    ]
    weights = random.random(sum(map(len, ids)), np.float32) if any(table.weighted for table in tables) else None
    return Batch(
        features=tuple(features),
        ids=torch.from_numpy(np.concatenate(ids)),
        lengths=torch.from_numpy(np.concatenate(lengths)),
        weights=None if weights is None else torch.from_numpy(weights),
        batch_sizes=[len(bags) for bags in lengths],
    )
