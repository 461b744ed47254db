"""`load_checkpoint` and `save_checkpoint` under `DistributedModelParallel`."""

import os
import random
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest

pytest.importorskip("torchrec")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

from optplan import InvalidInput, OptplanError
from optplan.runtime.lookups import base
from optplan.runtime.state.checkpoint import writer
from optplan.torchrec import load_checkpoint, save_checkpoint
from tests.optplan.torchrec.checkpoints.jobs import SHAPES, Job, contents, peak_growth, with_warnings
from tests.optplan.torchrec.test_training import ManagedCollision
from tests.optplan.torchrec.training import random_features

MIXED = {
    "wide": ("column_wise", 1, 0, 1, 1),
    "busy": ("row_wise",),
    "plain": ("table_wise", 1),
    "tiny": ("data_parallel",),
}
OTHER = {"wide": ("row_wise",), "busy": ("column_wise", 0, 1), "plain": ("data_parallel",), "tiny": ("table_wise", 0)}
ADAM = partial(torch.optim.Adam, eps=1e-3)  # FP16 holds no smaller one
WIDE_STATE = "optimizer.state.bags.embedding_bags.wide.weight.wide.momentum1"


def random_choices(seed, world_size):
    generator = random.Random(seed)

    def choice(name):
        pieces = [generator.randrange(world_size) for _ in range(generator.choice([2, 4]))]
        kinds = [("table_wise", pieces[0]), ("column_wise", *pieces), ("row_wise",), ("data_parallel",)]
        if world_size == 4:
            kinds += [("table_row_wise", 2), ("grid_shard", 2, 0)]
        return ("grid_shard", 2, 0) if (name, world_size) == ("wide", 4) else generator.choice(kinds)

    return {name: choice(name) for name in SHAPES}


def train_and_save(optimizer, choices, path):
    job = Job(optimizer, choices)
    job.train(range(2))
    job.save(path)


def load_and_save(optimizer, choices, source, target):
    job = Job(optimizer, choices, seed=5)
    with mock.patch.object(base, "CHUNK_VALUES", 5000):
        load_checkpoint(source, job.model, dense_optimizer=job.dense)
        save_checkpoint(target / "ours", job.model, dense_optimizer=job.dense)
    job.save(target / "torch's")


def state_by_weight(values, name):
    """A table's state, spread out to one value for each weight."""
    rows, dim = SHAPES[name]
    prefix = f"optimizer.state.bags.embedding_bags.{name}.weight"
    state = values.get(f"{prefix}.{name}.momentum1", values.get(f"{prefix}.sum"))
    if state.shape == (rows, dim):
        return state, dim
    blocks = state.view(-1, rows).T
    return blocks.repeat_interleave(dim // blocks.shape[1], dim=1), blocks.shape[1]


@pytest.mark.parametrize(
    ("seed", "optimizer", "before", "after"),
    [
        (0, "rowwise_adagrad", 4, 2),
        (1, "rowwise_adagrad", 2, 4),
        (2, "adagrad", 4, 1),
        (3, "adagrad", 2, 4),
        (4, "rowwise_adagrad", 2, 2),
    ],
)
def test_all_state_carries_over_between_random_plans(on_ranks, tmp_path, seed, optimizer, before, after):
    on_ranks(before, train_and_save, optimizer, random_choices(seed, before), tmp_path / "old")
    on_ranks(after, load_and_save, optimizer, random_choices(seed + 100, after), tmp_path / "old", tmp_path)

    old, new, torchs = (contents(tmp_path / name) for name in ("old", "ours", "torch's"))
    torch.testing.assert_close(new, torchs, rtol=0, atol=0)
    for key in old:
        if key.startswith("model.") or ".top." in key:
            assert torch.equal(old[key], new[key])
    for name, (rows, _) in SHAPES.items():
        (saved, _), (loaded, blocks) = state_by_weight(old, name), state_by_weight(new, name)
        assert saved.any()
        torch.testing.assert_close(
            loaded.view(rows, blocks, -1).mean(2), saved.view(rows, blocks, -1).mean(2), rtol=1e-5, atol=0
        )


def move_without_the_dense_state(path):
    job = Job("adagrad", MIXED)
    job.train(range(2))
    save_checkpoint(path, job.model, "net", "fused")
    other = Job("adagrad", OTHER, seed=5)
    other.train([9])
    _, warning = with_warnings(load_checkpoint, path, other.model, "net", "fused")
    torch.testing.assert_close(other.weights(), job.weights(), rtol=0, atol=0)
    other.save(path / "after")
    return warning


def test_state_that_cannot_follow_a_table_into_or_out_of_data_parallel_is_named(on_ranks, tmp_path):
    for warning in on_ranks(2, move_without_the_dense_state, tmp_path):
        assert "starts anew for 1 table ('tiny')" in warning
        assert "state of 1 table ('plain') is not loaded" in warning
    assert not state_by_weight(contents(tmp_path / "after"), "tiny")[0].any()


def resume_with_dense_adam(path, choices, **options):
    job = Job("sgd", MIXED, dense=ADAM, **options)
    job.train(range(2))
    job.save(path)
    other = Job("sgd", choices, seed=5, dense=ADAM, **options)
    load_checkpoint(path, torch.compile(other.model, backend="eager"), dense_optimizer=other.optimizer)
    return job.train(range(2, 5)), other.train(range(2, 5))


@pytest.mark.parametrize("options", [{}, {"data_type": torchrec.DataType.FP16}, {"output_dtensor": True}], ids=str)
def test_a_dense_optimizer_that_has_taken_no_step_gets_its_state(on_ranks, tmp_path, options):
    choices = MIXED | {"wide": ("row_wise",), "busy": ("column_wise", 0, 1)}
    for expected, losses in on_ranks(2, partial(resume_with_dense_adam, **options), tmp_path, choices):
        assert losses == pytest.approx(expected, rel=2e-3 if "data_type" in options else 1e-5)


def refusals(path):
    train_and_save("adagrad", MIXED, path / "good")
    train_and_save("sgd", MIXED, path / "sgd")
    if dist.get_rank() == 0:
        shutil.copytree(path / "good", path / "short")
        with open(path / "short/__1_0.distcp", "r+b") as file:
            file.truncate(1000)
    dist.barrier()
    same = Job("adagrad", OTHER, seed=5)
    fewer, more = {name: SHAPES[name] for name in ("wide", "busy", "plain")}, SHAPES | {"new": (9, 8)}
    cases = {
        "(100, 32), and needs (101, 32)": (Job("adagrad", OTHER, shapes=SHAPES | {"plain": (101, 32)}), "good"),
        "the model lacks 'bags.embedding_bags.tiny.weight'": (Job("adagrad", OTHER, shapes=fewer), "good"),
        "it lacks 'bags.embedding_bags.new.weight'": (
            Job("adagrad", OTHER | {"new": ("row_wise",)}, shapes=more),
            "good",
        ),
        "by Adagrad, and is now by row-wise Adagrad": (Job("rowwise_adagrad", OTHER), "good"),
        "by Adagrad, and is now by SGD": (Job("sgd", OTHER), "good"),
        "by SGD, and is now by Adagrad": (same, "sgd"),
        "nothing under model_key 'net'": (same, "good", "net"),
        "nothing under optimizer_key 'optim'": (same, "good", "model", "optim"),
        "missing or cut short": (same, "short"),
        "no .metadata file": (same, "good" if dist.get_rank() == 0 else "absent"),
    }
    for expected, (job, name, *keys) in cases.items():
        before = job.weights()
        with pytest.raises(InvalidInput) as error:
            load_checkpoint(path / name, job.model, *keys)
        assert expected in str(error.value)
        torch.testing.assert_close(job.weights(), before, rtol=0, atol=0)
    load_checkpoint(path / "sgd", same.model, optimizer_key=None)
    return same.weights()


def test_a_checkpoint_that_does_not_match_is_refused_on_every_rank_and_changes_nothing(on_ranks, tmp_path):
    weights, _ = on_ranks(2, refusals, tmp_path)

    saved = contents(tmp_path / "sgd")
    assert all(torch.equal(value, saved[f"model.{key}"]) for key, value in weights.items())


def test_only_a_sharded_model_has_a_checkpoint(tmp_path):
    with pytest.raises(InvalidInput, match="must be a DistributedModelParallel"):
        load_checkpoint(tmp_path, torch.nn.Linear(1, 1))


def save_over(path):
    job = Job("adagrad", MIXED)
    job.save(path)
    first, files = contents(path), sorted(path.iterdir())
    job.train([0])
    full_disk = mock.patch.object(writer, "_archive", side_effect=OSError("No space left on device"))
    with full_disk if dist.get_rank() == 1 else nullcontext(), pytest.raises(OptplanError, match="No space left"):
        save_checkpoint(path, job.model)
    dist.barrier()
    torch.testing.assert_close(contents(path), first, rtol=0, atol=0)
    assert sorted(path.iterdir()) == files
    dist.barrier()
    save_checkpoint(path, job.model)
    return len(list(path.iterdir())), contents(path)[WIDE_STATE].any()


def test_the_last_checkpoint_stays_until_the_next_is_complete(on_ranks, tmp_path):
    assert on_ranks(2, save_over, tmp_path) == [(3, True)] * 2


def managed_collisions(path, is_saving):
    case, world_size = ManagedCollision(), dist.get_world_size()
    os.environ["LOCAL_WORLD_SIZE"] = str(world_size)

    def build():
        model = case.model("meta")
        torchrec.optim.apply_optimizer_in_backward(torch.optim.Adagrad, model.second.parameters(), {"lr": 0.1})
        plan = EmbeddingShardingPlanner(Topology(world_size, "cpu"), **case.planner_arguments()).plan(
            model, case.sharders()
        )
        return DistributedModelParallel(model, plan=plan)

    def step(model, seed):
        torch.manual_seed(1)
        loss = case.loss(model, random_features(case.features, 8, seed + dist.get_rank()))
        loss.backward()
        return loss.item()

    first = build()
    if not is_saving:
        return load_checkpoint(path, first)
    step(first, 0)
    save_checkpoint(path, first)
    second = build()
    load_checkpoint(path, second)
    return [step(first, 10), step(first, 0)], [step(second, 10), step(second, 0)]


def test_a_map_of_managed_collisions_loads_only_on_as_many_ranks(on_ranks, tmp_path):
    for expected, losses in on_ranks(2, managed_collisions, tmp_path, True):
        assert losses == expected
    with pytest.raises(InvalidInput, match="another number of ranks"):
        on_ranks(1, managed_collisions, tmp_path, False)


def memory_used(path):
    shapes = {"wide": (500_000, 128), "tiny": (4, 16)}
    job = Job("rowwise_adagrad", {"wide": ("table_wise", 0), "tiny": ("table_wise", 0)}, shapes=shapes)
    job.save(path / "whole")
    job = Job("rowwise_adagrad", {"wide": ("column_wise", 0, 0), "tiny": ("table_wise", 0)}, shapes=shapes)
    with mock.patch.object(base, "CHUNK_VALUES", 2**20):
        loading = peak_growth(load_checkpoint, path / "whole", job.model)
        saving = peak_growth(save_checkpoint, path / "ours", job.model)
    return loading, saving, peak_growth(dcp.load, {"model": job.model.state_dict()}, checkpoint_id=path / "whole")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_shard_of_244_mib_moves_in_pieces(on_ranks, tmp_path):
    [(loading, saving, by_torch)] = on_ranks(1, memory_used, tmp_path)
    shutil.rmtree(tmp_path)

    assert max(loading, saving) < 60 < 200 < by_torch
