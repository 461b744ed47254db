from unittest.mock import patch

import pytest
import torch

from optplan import InvalidInput, Optimizer, Table
from optplan.runtime import Batch, ShardedEmbeddings, TableSettings
from optplan.runtime.lookups import dense, updates
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.step import messages
from tests.optplan.runtime.lookups import test_managed
from tests.optplan.runtime.lookups.cache.twins import cached_plan
from tests.optplan.runtime.plans import assorted_tables, plan_of
from tests.optplan.runtime.pretend_device import GPU, pretend_device, pretending
from tests.optplan.runtime.reference import SideBySide, this_rank, train_and_compare
from tests.optplan.runtime.traffic import exchanges_by

SETTINGS = {
    "sum": TableSettings(weight_decay=2),
    "mean": TableSettings(learning_rate=0.3),
    "shared": TableSettings(learning_rate=0.2, weight_decay=1),
    "twin": TableSettings(frozen=True),
    "weighted": TableSettings(weight_decay=1),
    "dim10": TableSettings(weight_decay=3),
    "half": TableSettings(weight_decay=2),
    "history": TableSettings(weight_decay=2),
    "more_history": TableSettings(frozen=True, weight_decay=2),
}


@pytest.mark.parametrize("optimizer", Optimizer)
@pytest.mark.parametrize(("world_size", "sharding_type"), [(4, None), (2, "data_parallel")])
def test_rates_decay_and_freezing_match_unsharded_torch(on_ranks, world_size, sharding_type, optimizer):
    plan = plan_of(world_size, assorted_tables(), sharding_type, optimizer=optimizer)
    on_ranks(world_size, train_and_compare, plan, False, 0, True, SETTINGS)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_in_large_data_parallel_tables(optimizer):
    with patch.object(dense, "DENSE_GRADIENT_BYTES", 400):
        train_and_compare(plan_of(1, assorted_tables(), "data_parallel", optimizer=optimizer), per_table=SETTINGS)


@pytest.mark.filterwarnings("ignore:.*scratch pad grows")
@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])
def test_in_the_row_cache(tmp_path, optimizer):
    plan = cached_plan(assorted_tables(), 0.2, optimizer=optimizer)
    SideBySide(plan, per_table=SETTINGS, storage_dir=tmp_path).train(3, prefetch=True).compare_state()


@pytest.mark.parametrize(("kernel", "optimizer"), [("fused", "sgd"), ("fused_uvm_caching", "adagrad")])
def test_on_the_pretend_device(kernel, optimizer):
    with patch.object(updates, "_VALUES_ON_DEVICE", 40):
        pretending(train_and_compare, test_managed.cuda_plan(1, kernel, optimizer), False, 0, True, SETTINGS)


def test_cudas_row_wise_adagrad_decays_in_its_kernel():
    """With two features, the CPU's kernel that stands in for it does too."""
    plan = plan_of(1, [Table("shared", 11, 10, feature_names=["a", "b"])], "table_wise", optimizer="rowwise_adagrad")
    pretending(train_and_compare, plan, False, 0, False, {"shared": SETTINGS["shared"]})


def test_a_row_decays_once_however_often_it_was_looked_up():
    ids, expected = [2, 2, 2, 3, 2], [1, 1, 0.5, 0.5]
    with pretend_device(), patch.object(updates, "_VALUES_ON_DEVICE", 8):
        rows = updates.Rows([torch.ones(4, 4, device=GPU)], 4, 0)
        updates.decay_rows(rows, OptimizerSettings(Optimizer.SGD, 1, weight_decay=0.5), torch.tensor(ids, device=GPU))
    assert rows.values[0][:, 0].tolist() == expected


NAMES = ["user_a", "user_b", "user_c", "item"]
TABLES = [Table(name, 2, 4) for name in NAMES]


def weights_after_a_step(embeddings):
    sum(embeddings(Batch.from_bags(dict.fromkeys(embeddings.plan, ((0,),)))).values()).sum().backward()
    return {name: embeddings.full_weight(name)[:, 0].tolist() for name in embeddings.plan}


def test_names_override_globs_field_by_field_and_settings_outlast_a_move():
    per_table = {
        "user_b": TableSettings(frozen=False),
        "user_*": TableSettings(learning_rate=0.5, weight_decay=1),
        "*_[bc]": TableSettings(learning_rate=0.25, frozen=True),
    }
    weights = dict.fromkeys(NAMES, torch.full([2, 4], 8.0))
    embeddings = ShardedEmbeddings(plan_of(1, TABLES), 1, weights=weights, per_table=per_table)
    assert weights_after_a_step(embeddings) == {
        "user_a": [3.5, 8],
        "user_b": [5.75, 8],
        "user_c": [8, 8],
        "item": [7, 8],
    }
    embeddings.reshard(plan_of(1, TABLES[::3], "data_parallel"))
    embeddings.learning_rate = 2
    assert weights_after_a_step(embeddings) == {"user_a": [1.25, 8], "item": [5, 8]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"usr_*": TableSettings()}, r"'usr_\*' matches no table"),
        (lambda: {"item": {"frozen": True}}, "must be of type TableSettings"),
        (lambda: [TableSettings()], "per_table must map"),
        (lambda: {"item": TableSettings(learning_rate=-1)}, "learning_rate"),
        (lambda: {"item": TableSettings(weight_decay=float("nan"))}, "weight_decay"),
        (lambda: {"item": TableSettings(frozen="no")}, "frozen must be true or false"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(InvalidInput, match=message):
        ShardedEmbeddings(plan_of(1, TABLES), per_table=make())


def freeze_all_but_one(plan):
    with pytest.raises(InvalidInput, match=r"per_table is .* on rank 0, but not on rank 1"):
        ShardedEmbeddings(plan, 0.01, per_table={"item": TableSettings(learning_rate=this_rank())})
    embeddings = ShardedEmbeddings(plan, 0.01, per_table={"user_*": TableSettings(frozen=True)})
    with exchanges_by(messages) as exchanges:
        weights_after_a_step(embeddings)
    return list(map(sum, exchanges))


def test_ranks_must_agree_and_frozen_tables_get_no_gradients(on_ranks):
    assert on_ranks(2, freeze_all_but_one, plan_of(2, TABLES, "table_row_wise")) == [[4 * 16, 16]] * 2
