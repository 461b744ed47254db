"""A bad batch is refused on every rank, names its feature, and changes nothing."""

from dataclasses import replace

import pytest
import torch

from optplan import InvalidInput, ShardingType, Table
from optplan.runtime import Batch, ShardedEmbeddings
from tests.optplan.runtime.plans import plan_of
from tests.optplan.runtime.reference import all_state, this_rank

TABLES = [Table("user", 10, 8), Table("item", 20, 8, weighted=True), Table("few", 15, 8, feature_names=["item"])]


def good():
    return Batch.from_bags({"user": [[1, 2], [9]], "item": [[14], [0, 3]]}, weights={})


def with_ids(*ids):
    return replace(good(), ids=torch.tensor(ids))


def with_lengths(*lengths):
    return replace(good(), lengths=torch.tensor(lengths))


FAULTS = {
    "feature 'user': id 10 is outside": with_ids(1, 2, 10, 14, 0, 3),
    "feature 'item': id -1 is outside": with_ids(1, 2, 9, 14, -1, 3),
    "feature 'item': id 15 is outside table 'few'": with_ids(1, 2, 9, 15, 0, 3),
    "feature 'user': id 4294967297 is outside": with_ids(2**32 + 1, 2, 9, 14, 0, 3),
    "ids must be .* integers": with_ids(1.5, 2, 9, 14, 0, 3),
    "feature 'item': a bag has length -1": with_lengths(2, 1, 4, -1),
    "feature 'user': a bag has length 9223372036854775807": with_lengths(2**63 - 1, 2**63 - 1, 4, 4),
    "add up to 7, but there are 6 ids.* 'item'": with_lengths(2, 1, 1, 3),
    "add up to 5, but there are 6 ids": with_lengths(2, 1, 1, 1),
    "4 bags in all, but 3 lengths": with_lengths(3, 1, 2),
    "3 lengths do not divide": replace(with_lengths(3, 1, 2), batch_sizes=None),
    "feature 'item': its batch size": replace(good(), batch_sizes=[4, -1]),
    "1 batch sizes for the features": replace(good(), batch_sizes=[4]),
    "feature 'item' must be in the batch once, but is there 0": replace(good(), features=["user", "itme"]),
    "feature 'user' must be in the batch once, but is there 2": Batch(["user", "item", "user"], *[torch.zeros(0)] * 2),
    "feature 'item' is weighted": replace(good(), weights=None),
    "needs a weight for each id": replace(good(), weights=torch.ones(5)),
    "feature 'item': inverse_indices points": replace(good(), inverse_indices={"item": torch.tensor([0, 2])}),
    "feature 'user': inverse_indices points": replace(good(), inverse_indices={"user": torch.tensor([-1])}),
    "feature 'x' has inverse_indices": replace(good(), inverse_indices={"x": torch.tensor([0])}),
    "ids must be a one-dimensional tensor": replace(good(), ids=[1, 2, 9, 14, 0, 3]),
    "must be a Batch or a KeyedJaggedTensor": {"user": [[1]]},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(InvalidInput, match=message):
        ShardedEmbeddings(plan_of(1, TABLES, "table_wise"))(FAULTS[message])


CONTRADICTIONS = {
    r"feature 'user': the batch's length_per_key is \[1, 3\], but its lengths give \[2, 2\]": {
        "length_per_key": [1, 3]
    },
    "feature 'item': the batch's offset_per_key": {"offset_per_key": [0, 1, 4]},
    "offsets are not the running sums": {"offsets": torch.tensor([0, 2, 2, 3, 4])},
    "4 lengths, but 3 offsets": {"offsets": torch.tensor([0, 2, 4]), "stride": 2},
    "2 bags in all, but 4 lengths": {"stride": 1},
}


@pytest.mark.parametrize("message", CONTRADICTIONS)
def test_a_keyed_jagged_tensor_that_contradicts_itself_is_refused(message):
    keyed = pytest.importorskip("torchrec").KeyedJaggedTensor
    given = ["user", "item"], torch.tensor([1, 7, 8, 9]), torch.ones(4), torch.ones(4, dtype=torch.int32)
    embeddings, sound = ShardedEmbeddings(plan_of(1, TABLES, "table_wise")), keyed(*given).sync()
    sound.offsets()
    embeddings(sound)
    with pytest.raises(InvalidInput, match=message):
        embeddings(keyed(*given, **CONTRADICTIONS[message]))


def fail_on_the_last_rank(plan):
    embeddings = ShardedEmbeddings(plan, 0.01)
    before, expected = all_state(embeddings), embeddings(good())
    for message in ("feature 'user': id 10 is outside", "feature 'item': a bag has length -1"):
        for prefetch in (False, True):
            batch = FAULTS[message] if this_rank() == plan.job.topology.world_size - 1 else good()
            ids, lengths = batch.ids.clone(), batch.lengths.clone()
            if prefetch:
                embeddings.prefetch(batch)
            with pytest.raises(InvalidInput, match=message):
                embeddings(batch)
            assert torch.equal(batch.ids, ids) and torch.equal(batch.lengths, lengths)
    torch.testing.assert_close(all_state(embeddings), before, atol=0, rtol=0)
    torch.testing.assert_close(embeddings(good()), expected, atol=0, rtol=0)


@pytest.mark.parametrize("sharding_type", ShardingType)
def test_one_bad_rank_stops_all_and_training_can_go_on(on_ranks, sharding_type):
    on_ranks(2, fail_on_the_last_rank, plan_of(2, TABLES, sharding_type, optimizer="adagrad"))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.uint32, torch.uint64])
def test_ids_of_any_integer_type_and_stride_are_taken(dtype):
    embeddings, batch = ShardedEmbeddings(plan_of(1, TABLES, "table_wise")), good()
    odd = replace(batch, ids=batch.ids.repeat_interleave(2).to(dtype)[::2], lengths=batch.lengths.to(torch.uint8))
    torch.testing.assert_close(embeddings(odd), embeddings(batch), atol=0, rtol=0)


def test_lists_of_weights_must_match_their_bags():
    with pytest.raises(InvalidInput, match="feature 'a'"):
        Batch.from_bags({"a": [[1, 2], [3]]}, weights={"a": [[1.0], [1.0, 1.0]]})
