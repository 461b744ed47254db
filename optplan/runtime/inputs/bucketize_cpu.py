"""The compiled loop of `Bucketizer.split_on_cpu`."""

import numpy as np

from optplan.models.common.compiling import cached_njit
from optplan.runtime.comm.hashing import key_of_id


@cached_njit(nogil=True)
def split_ids(
    lengths: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    bag_spans: np.ndarray,
    id_spans: np.ndarray,
    bounds: np.ndarray,
    is_hashed: bool,
    is_sequence: bool,
    tracks: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Sorts ids by holder, with a counting sort. A span is a feature's start and size, and `weights` may be empty."""
    features, holders = bounds.shape[0], bounds.shape[1] - 1
    total_bags, total_ids = bag_spans[:, 1].sum(), id_spans[:, 1].sum()
    holder_of = np.empty(total_ids, np.uint16)
    split_lengths = np.zeros(holders * total_bags, np.int32)
    counts = np.zeros(holders * features, np.int64)
    done_bags = done_ids = 0
    for feature in range(features):
        shift = id_spans[feature, 0] - done_ids
        for bag in range(bag_spans[feature, 1]):
            for _ in range(lengths[bag_spans[feature, 0] + bag]):
                row, holder, span = ids[shift + done_ids], 0, holders
                row = key_of_id(row) if is_hashed else row
                while span > 1:  # a binary search whose steps do not depend on the id
                    half = span >> 1
                    holder += half * (row >= bounds[feature, holder + half])
                    span -= half
                holder_of[done_ids] = holder
                split_lengths[holder * total_bags + done_bags + bag] += 1
                done_ids += 1
        for holder in range(holders):
            first = holder * total_bags + done_bags
            counts[holder * features + feature] = split_lengths[first : first + bag_spans[feature, 1]].sum()
        done_bags += bag_spans[feature, 1]

    split = np.empty(total_ids, np.int64)
    split_weights = np.empty(total_ids if len(weights) else 0, np.float32)
    origins = np.empty(total_ids if tracks else 0, np.int64)
    cursors = np.cumsum(counts) - counts
    done_ids = 0
    for feature in range(features):
        for source in range(id_spans[feature, 0], id_spans[feature, 0] + id_spans[feature, 1]):
            holder = int(holder_of[done_ids])
            place = cursors[holder * features + feature]
            cursors[holder * features + feature] = place + 1
            split[place] = ids[source] if is_hashed else ids[source] - bounds[feature, holder]
            if len(weights):
                split_weights[place] = weights[source]
            if tracks:
                origins[place] = source - id_spans[feature, 0] * is_sequence
            done_ids += 1
    return split_lengths, split, split_weights, counts, origins
