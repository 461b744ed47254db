"""TorchRec models train on the runtime as they do unsharded, and as they do under `DistributedModelParallel`."""

import os
import sys
from unittest import mock

import pytest

pytest.importorskip("torchrec")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.sharding_plan import get_default_sharders

from optplan import Constraints, InvalidInput, PlanMismatch
from optplan.runtime.inputs.input_dist import InputDist
from optplan.runtime.lookups import base
from optplan.torchrec import load_checkpoint, save_checkpoint, shard
from tests.optplan.torchrec.checkpoints.jobs import EPS, OPTIMIZERS, peak_growth, plan_of, with_warnings
from tests.optplan.torchrec.sharded.models import (
    DLRM_SHAPES,
    QUICK,
    RATE,
    Dlrm,
    Several,
    WeightsApart,
    here,
    seeded,
    train,
    train_unsharded,
    whole_weights,
)


def every_type():
    last = dist.get_world_size() - 1
    kinds = [
        ("grid_shard", 2, 0) if last == 3 else ("column_wise", last, 0),
        ("row_wise",),
        ("table_wise", last),
        ("data_parallel",),
    ]
    return plan_of(dict(zip(DLRM_SHAPES, kinds, strict=True)), DLRM_SHAPES)


def against_unsharded(kind, is_planned, steps_by_rank=None, compiles=False):
    steps_by_rank = steps_by_rank or [3] * dist.get_world_size()
    where, options = (here(), QUICK) if is_planned else (every_type(), {})
    model = shard(seeded(kind), where, optimizer="sgd", learning_rate=RATE, **options)
    wrapped, tables = DistributedDataParallel(model), model.sharded_tables
    run = torch.compile(wrapped, backend="aot_eager") if compiles else wrapped
    with Join([tables, wrapped], enable=len(set(steps_by_rank)) > 1):
        losses = train(run, kind, range(steps_by_rank[dist.get_rank()]), tables.prefetch)
    expected, unsharded = train_unsharded(kind, steps_by_rank)

    assert losses == pytest.approx(expected, abs=1e-5)
    weights = dict(unsharded.named_parameters())
    torch.testing.assert_close(whole_weights(model), weights, rtol=0, atol=1e-5)
    assert all(
        not torch.equal(weights[name], before)
        for name, before in seeded(kind).named_parameters()
        if "embedding" in name
    )
    tables.close()
    return tables.plan


@pytest.mark.parametrize("world_size", [1, 2, 4])
@pytest.mark.parametrize(("kind", "is_planned"), [(Dlrm, False), (Dlrm, True), (Several, True)])
def test_a_model_trains_as_it_does_unsharded(on_ranks, world_size, kind, is_planned):
    assert len(set(on_ranks(world_size, against_unsharded, kind, is_planned))) == 1


@pytest.mark.parametrize(("kind", "steps"), [(Dlrm, [3, 1]), (Several, [0, 2])])
def test_join_ends_an_epoch_whose_length_differs_by_rank(on_ranks, kind, steps):
    on_ranks(2, against_unsharded, kind, True, steps)


def test_a_compiled_model_trains_the_same(on_ranks):
    on_ranks(2, against_unsharded, Dlrm, False, None, True)


def train_and_resume_with_replicas(path):
    """Each rank starts from other weights, and the checkpoint is saved between two averagings."""
    distinct = {"*": Constraints(exchanges="distinct_rows")}
    options = {"optimizer": "adagrad", "learning_rate": RATE, "wire": "fp16", "constraints": distinct, **QUICK}
    torch.manual_seed(dist.get_rank())
    model = shard(Several(), here(), replicas=2, sync_every=3, **options)
    wrapped = DistributedDataParallel(model)
    train(wrapped, Several, range(2), model.sharded_tables.prefetch)
    means = {name: weight.clone() for name, weight in whole_weights(model).items()}
    save_checkpoint(path, wrapped)
    expected = train(wrapped, Several, range(2, 6))
    model.sharded_tables.sync()
    last = whole_weights(model)
    for replicas in (2, 1):
        other = shard(seeded(Several, "meta"), here(), replicas=replicas, sync_every=3, **options)
        load_checkpoint(path, other)
        torch.testing.assert_close(whole_weights(other), means)
        if replicas == 2:
            assert train(DistributedDataParallel(other), Several, range(2, 6)) == pytest.approx(expected, abs=1e-5)
        other.sharded_tables.close()
    model.sharded_tables.close()
    return last


def test_a_model_that_sends_less_trains_and_resumes(on_ranks, tmp_path):
    first, *others = on_ranks(4, train_and_resume_with_replicas, tmp_path)
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def distributions():
    model = shard(seeded(Several), here(), learning_rate=RATE, **QUICK)
    with mock.patch.object(InputDist, "distribute", autospec=True, side_effect=InputDist.distribute) as spy:
        train(DistributedDataParallel(model), Several, range(3), model.sharded_tables.prefetch)
    model.sharded_tables.close()
    return [call.args[2] for call in spy.call_args_list]


def test_each_prefetched_batch_is_distributed_once(on_ranks):
    assert on_ranks(2, distributions) == [[False, True, True]] * 2


def marked(kind, optimizer, device="meta"):
    model = seeded(kind, device)
    tables = [weight for name, weight in model.named_parameters() if "embedding" in name]
    torchrec.optim.apply_optimizer_in_backward(
        OPTIMIZERS[optimizer], tables, {"lr": RATE} | ({} if optimizer == "sgd" else {"eps": EPS})
    )
    return model


def model_parallel(kind, optimizer):
    """No table is data-parallel, since TorchRec would train it with the dense optimizer."""
    os.environ["LOCAL_WORLD_SIZE"] = str(dist.get_world_size())
    model, whole = marked(kind, optimizer), ParameterConstraints(sharding_types=["table_wise"])
    constraints = dict.fromkeys([*DLRM_SHAPES, "user", "item", "tag", "c"], whole)
    constraints["wide"] = ParameterConstraints(sharding_types=["column_wise"], min_partition=8)
    planner = EmbeddingShardingPlanner(TorchRecTopology(dist.get_world_size(), "cpu"), 8, constraints=constraints)
    return DistributedModelParallel(model, plan=planner.plan(model, get_default_sharders()))


def there_and_back(kind, optimizer, path):
    def state(model):
        return {"model": model.state_dict()} | (
            {} if optimizer == "sgd" else {"optimizer": model.fused_optimizer.state_dict()}
        )

    theirs = model_parallel(kind, optimizer)
    train(theirs, kind, range(2))
    dcp.save(state(theirs), checkpoint_id=path / "theirs")
    expected = train(theirs, kind, range(2, 8))

    by_rows = {"busy" if kind is Dlrm else "tag": Constraints(sharding_types="row_wise")}
    ours = shard(marked(kind, optimizer), here(), previous=theirs.plan, keep_layout=True, constraints=by_rows, **QUICK)
    wrapped = DistributedDataParallel(ours)
    with mock.patch.object(base, "CHUNK_VALUES", 1000):
        _, warning = with_warnings(load_checkpoint, path / "theirs", wrapped)
        losses = train(wrapped, kind, range(2, 5))
        save_checkpoint(path / "ours", wrapped)
    ours.sharded_tables.close()

    by_us, by_torch = model_parallel(kind, optimizer), model_parallel(kind, optimizer)
    load_checkpoint(path / "ours", by_us)
    dcp.load(state(by_torch), checkpoint_id=path / "ours")
    assert not warning
    for back in (by_us, by_torch):
        assert losses + train(back, kind, range(5, 8)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "optimizer"), [*((Dlrm, name) for name in OPTIMIZERS), (WeightsApart, "rowwise_adagrad")]
)
def test_a_job_comes_from_torchrec_and_goes_back_with_the_same_losses(on_ranks, tmp_path, kind, optimizer):
    on_ranks(2, there_and_back, kind, optimizer, tmp_path)


def adam_job(path, saves):
    """Every rank has rank 0's batches, so that the world size does not matter."""
    model = shard(seeded(Dlrm, "cpu" if saves else "meta"), every_type(), optimizer="adam", learning_rate=0.01, eps=EPS)

    def run(steps):
        for step in steps:
            model(Dlrm.batch(step, 0)).backward()

    if saves:
        run(range(3))
        save_checkpoint(path, model)
    else:
        load_checkpoint(path, model)
    run(range(3, 5))
    return whole_weights(model)


def test_adam_goes_on_from_its_step_on_another_number_of_ranks(on_ranks, tmp_path):
    expected, *_ = on_ranks(4, adam_job, tmp_path, True)

    torch.testing.assert_close(on_ranks(2, adam_job, tmp_path, False)[1], expected, rtol=0, atol=1e-5)


def disagreements():
    plan = every_type() if dist.get_rank() else plan_of(dict.fromkeys(DLRM_SHAPES, ("row_wise",)), DLRM_SHAPES)
    model = seeded(Dlrm)
    with pytest.raises(PlanMismatch, match="the ranks' plans differ"):
        shard(model, plan)
    with pytest.raises(InvalidInput, match="has no EmbeddingBagCollection"):
        shard(torch.nn.Linear(1, 1) if dist.get_rank() else model, here(), **QUICK)
    for wrapped in (DistributedDataParallel(model), model_parallel(Dlrm, "sgd")):
        with pytest.raises(InvalidInput, match=f"cannot shard the model .{type(wrapped).__name__}"):
            shard(wrapped, here(), **QUICK)


def test_a_fault_on_one_rank_is_an_error_on_all(on_ranks):
    on_ranks(2, disagreements)


def meta_tables(kind):
    configs = [
        torchrec.EmbeddingBagConfig(300, 16, "wide", weight_init_min=2, weight_init_max=3),
        torchrec.EmbeddingBagConfig(201, 16, "busy", init_fn=lambda weight: weight.normal_(-5, 0.5)),
        torchrec.EmbeddingBagConfig(100, 16, "plain"),
        torchrec.EmbeddingBagConfig(4, 16, "tiny", weight_init_min=-1, weight_init_max=-0.5),
    ]
    plan = every_type() if kind is None else plan_of(dict.fromkeys(DLRM_SHAPES, kind), DLRM_SHAPES)
    torch.manual_seed(dist.get_rank())
    with mock.patch.object(base, "CHUNK_VALUES", 1000):
        bags = shard(torchrec.EmbeddingBagCollection(configs, device=torch.device("meta")), plan)
    return {name: bags.full_weight(name) for name in DLRM_SHAPES}


def test_tables_on_the_meta_device_start_as_their_configs_say_under_any_plan(on_ranks):
    first, *others = on_ranks(4, meta_tables, None) + on_ranks(2, meta_tables, ("data_parallel",))

    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    assert 2 <= first["wide"].min() < 2.01 and 2.99 < first["wide"].max() <= 3
    assert (first["busy"].mean(), first["busy"].std()) == pytest.approx((-5, 0.5), abs=0.05)
    assert 0.09 < first["plain"].abs().max() <= 0.1
    assert len(first["wide"].unique(dim=0)) == 300 and first["tiny"].max() <= -0.5


def memory_of_a_meta_table():
    config = torchrec.EmbeddingBagConfig(800_000, 128, "wide", weight_init_min=0, weight_init_max=1)
    plan, made = plan_of({"wide": ("row_wise",)}, {"wide": (800_000, 128)}, optimizer="sgd"), []
    bags = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    growth = peak_growth(lambda: made.append(shard(bags, plan)))
    made[0].close()
    return growth


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_table_of_391_mib_on_the_meta_device_is_never_whole(on_ranks):
    assert all(60 < growth < 300 for growth in on_ranks(4, memory_of_a_meta_table))
