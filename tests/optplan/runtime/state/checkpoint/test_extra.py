import pytest
import torch
from torch.testing import assert_close

from optplan import InvalidInput, Table
from optplan.runtime import ShardedEmbeddings, TableSettings
from tests.optplan.runtime.plans import plan_of
from tests.optplan.runtime.reference import this_rank
from tests.optplan.runtime.state.jobs import TABLES, Job

PLAN = plan_of(1, [Table("t", 6, 8)])


def test_a_fresh_optimizer_gets_its_moments(tmp_path):
    weights = torch.ones(3, requires_grad=True)
    trained, fresh = (torch.optim.Adam([weights], lr) for lr in (0.1, 0.2))
    weights.square().sum().backward()
    trained.step()
    embeddings, extra = ShardedEmbeddings(PLAN), {"optimizer": fresh.state_dict()}
    embeddings.save(tmp_path, extra={"optimizer": trained.state_dict()})

    embeddings.load(tmp_path, extra)

    assert_close(extra["optimizer"]["state"], trained.state_dict()["state"], atol=0, rtol=0)
    assert extra["optimizer"]["param_groups"] == trained.state_dict()["param_groups"]


def test_nesting_and_keys_come_back_as_they_were(tmp_path):
    plain = {"seen": {3: "x", (1, 2): None, "a.b": {}}, "sizes": [1, [2]], "pair": (1, 2), "none": {}}
    embeddings = ShardedEmbeddings(PLAN)
    embeddings.save(tmp_path, plain | {"losses": [torch.ones(2), {"n": 4}], "mask": torch.tensor([True, False])})
    everything, mask = {}, torch.zeros(2, dtype=torch.bool)
    some = {"mask": mask, "losses": []}

    embeddings.load(tmp_path, everything)
    embeddings.load(tmp_path, some)

    assert {key: everything[key] for key in plain} == plain
    assert some.keys() == {"mask", "losses"} and some["mask"] is mask and mask.tolist() == [True, False]
    assert_close(some["losses"], [torch.ones(2), {"n": 4}])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"other": 1}, "lacks 'extra.other'"),
        ({"dense": {"bias": torch.zeros(3), "scale": torch.zeros(1)}}, "lacks 'extra.dense.scale'"),
        ({"dense": {"bias": torch.zeros(4)}}, r"shape \(3,\), and needs \(4,\)"),
        ([1], "must be a dict"),
    ],
)
def test_what_was_not_saved_so_is_refused_and_changes_nothing(tmp_path, extra, message):
    ShardedEmbeddings(PLAN, seed=1).save(tmp_path, {"dense": {"bias": torch.ones(3)}})
    embeddings, text = ShardedEmbeddings(PLAN), str(extra)
    before = embeddings.full_weight("t")
    with pytest.raises(InvalidInput, match=message):
        embeddings.load(tmp_path, extra)
    assert torch.equal(embeddings.full_weight("t"), before) and str(extra) == text


def test_tables_within_extra_are_saved_once(tmp_path):
    job = Job(plan_of(1, [Table("t", 4000, 64)], optimizer="adagrad"))
    job.embeddings.save(tmp_path, {"model": job.model, "optimizer": job.optimizer})
    assert 1 < sum(file.stat().st_size for file in tmp_path.iterdir()) / (2 * 4000 * 64 * 4) < 1.05


def own_values(plan, path, saves):
    embeddings, rank = ShardedEmbeddings(plan), this_rank()
    if saves:
        return embeddings.save(path, {"random": torch.full([2], rank), "place": 10 + rank, f"only{rank}": rank})
    extra = {"random": None, "place": None, "only1": None}
    embeddings.load(path, extra)
    return extra["random"][0].item(), extra["place"], extra["only1"]


def test_each_rank_gets_back_its_own_values(on_ranks, tmp_path):
    on_ranks(2, own_values, plan_of(2, TABLES), tmp_path, True)
    assert on_ranks(4, own_values, plan_of(4, TABLES), tmp_path, False) == [(0, 10, 1), (1, 11, 1), *[(0, 10, 1)] * 2]


def test_the_rates_of_tables_that_backward_steps_are_saved(tmp_path):
    plan, own = plan_of(1, TABLES), {"a": TableSettings(learning_rate=0.5)}
    saved = ShardedEmbeddings(plan, 0.25, per_table=own)
    torch.optim.lr_scheduler.ConstantLR(saved.fused_optimizer, 0.5)
    saved.save(tmp_path)
    for rate, expected in ((0.5, 0.25), (0.75, 0.75)):
        loaded = ShardedEmbeddings(plan, per_table={"a": TableSettings(learning_rate=rate)})
        loaded.load(tmp_path)
        assert [group["lr"] for group in loaded.fused_optimizer.param_groups] == [expected, 0.125]
        assert loaded.learning_rate == 0.125
    ShardedEmbeddings(plan).save(tmp_path)
    unrated = ShardedEmbeddings(plan)
    unrated.load(tmp_path)
    assert unrated.learning_rate is None
