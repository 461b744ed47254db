"""A job that was trained and saved under TorchRec's planner goes on under ours."""

import pytest

pytest.importorskip("torchrec")

import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch.distributed.checkpoint import CheckpointException
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from optplan.torchrec import CheckpointWarning, OptimalShardingPlanner, load_checkpoint
from tests.optplan.torchrec.checkpoints.jobs import OPTIMIZERS, Job, meta_model, sharders, with_warnings

POOLING_FACTORS = {"wide": 300.0, "busy": 100.0, "plain": 2.0, "tiny": 2.0}
QUICK = {"solver": "greedy", "work_limit": 0.05, "cost_model": "torchrec"}
QUICK |= {"features_by_name": True, "exact_training": False}  # so that a plan may change all that a checkpoint has


def arguments(device="cpu", **own):
    constraints = {name: ParameterConstraints(pooling_factors=[factor]) for name, factor in POOLING_FACTORS.items()}
    return {"topology": Topology(2, device), "batch_size": 512, "constraints": constraints | own}


def stock_plan(optimizer):
    """It was made for other traffic, and has a column split and a data-parallel table."""
    wide, plain = (ParameterConstraints(sharding_types=[kind]) for kind in ("column_wise", "data_parallel"))
    return EmbeddingShardingPlanner(**arguments(wide=wide, plain=plain)).plan(meta_model(optimizer), sharders())


def layouts(plan):
    return {name: len(s.sharding_spec.shards) if s.sharding_spec else 0 for name, s in plan.plan["bags"].items()}


def swap(optimizer, path):
    previous = stock_plan(optimizer)
    job = Job(optimizer, previous)
    job.train(range(3))
    job.save(path)
    result = {"stock": job.train(range(3, 6)), "previous": previous}

    def planned(keep_layout, **own):
        planner = OptimalShardingPlanner(**arguments(**own), **QUICK, previous=previous, keep_layout=keep_layout)
        return with_warnings(planner.collective_plan, meta_model(optimizer), sharders(), dist.group.WORLD)

    result["kept plan"], result["kept warning"] = planned(keep_layout=True)
    job = Job(optimizer, result["kept plan"], seed=7)
    job.load(path)
    result["kept"] = job.train(range(3, 6))

    result["free plan"], result["planner's warning"] = planned(
        False, plain=ParameterConstraints(sharding_types=["table_wise"])
    )
    job = Job(optimizer, result["free plan"], seed=7)
    try:
        job.load(path)
    except CheckpointException:
        result["own code fails"] = True
    _, result["loader's warning"] = with_warnings(load_checkpoint, path, job.model, dense_optimizer=job.dense)
    return result | {"free": job.train(range(3, 6))}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_job_goes_on_with_the_same_losses(on_ranks, tmp_path, optimizer):
    first, second = on_ranks(2, swap, optimizer, tmp_path)

    assert len({str(first[name]) for name in ("previous", "kept plan", "free plan")}) == 3
    assert not first["kept warning"]
    assert "data-parallel" in first["planner's warning"]
    assert first.get("own code fails", False) == (optimizer != "sgd")
    for result in (first, second):
        assert result["kept"] == pytest.approx(result["stock"], rel=1e-5)
        if optimizer != "rowwise_adagrad":
            assert result["free"] == pytest.approx(result["stock"], rel=1e-5)
            assert "column split" not in result["planner's warning"] and not result["loader's warning"]
        else:
            assert result["free"][0] == pytest.approx(result["stock"][0], rel=1e-5)
            assert result["free"] != pytest.approx(result["stock"], rel=1e-5)
            assert "new column split" in first["planner's warning"] and "new column split" in result["loader's warning"]


def test_a_swap_without_the_previous_plan_warns_only_where_columns_matter():
    planner = OptimalShardingPlanner(**arguments(), **QUICK)

    with pytest.warns(CheckpointWarning, match="'wide'.*previous=, with keep_layout=True") as caught:
        planner.plan(meta_model("rowwise_adagrad"), sharders())

    assert "'tiny'" not in str(caught.pop(CheckpointWarning).message)
    assert not with_warnings(planner.plan, meta_model("adagrad"), sharders())[1]


def test_the_drop_in_prints_the_cost_and_a_restart_replays(planner, tmp_path, capsys):
    previous, found = stock_plan("rowwise_adagrad"), []
    for _ in range(2):
        ours = planner(
            Topology(2, "cpu"), arguments()["constraints"], previous=previous, keep_layout=True, store=tmp_path / "db"
        )
        kept = ours.plan(meta_model("rowwise_adagrad"), sharders())
        found.append((ours.last_plan, ours.last_plan.replayed, capsys.readouterr().out))

    (first, _, text), again = found
    assert again == (first, True, text)
    assert f"by the {first.cost_model} model" in text and "Keeping the checkpoint's layout costs" in text
    assert [len(first[name].shards.column_starts) for name in ("wide", "busy")] == [2, 1]
    assert layouts(kept)["plain"] == 0


def test_a_table_whose_shards_each_save_their_steps_keeps_their_number():
    previous = stock_plan("rowwise_adagrad")

    def kept(**fused_params):
        planner = OptimalShardingPlanner(**arguments("cuda"), **QUICK, previous=previous, keep_layout=True)
        return layouts(planner.plan(meta_model("rowwise_adagrad"), sharders(**fused_params)))

    assert kept(weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL) == layouts(previous) != kept()
