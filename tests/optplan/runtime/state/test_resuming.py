"""Every way to save a job, and to go on from there."""

import copy
import io
import random
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from optplan import InvalidInput, Plan
from tests.optplan.runtime.plans import place, plan_of, topology_of
from tests.optplan.runtime.state.jobs import OPTIMIZERS, TABLES, Job

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state_dicts(job):
    return {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict(), "rate": job.schedule.state_dict()}


def load_state_dicts(job, state):
    job.model.load_state_dict(state["model"])
    job.optimizer.load_state_dict(state["optimizer"])
    job.schedule.load_state_dict(state["rate"])


class TorchSave:
    def save(self, job, path):
        self.file = io.BytesIO()
        torch.save(state_dicts(job), self.file)

    def load(self, job, path):
        load_state_dicts(job, torch.load(io.BytesIO(self.file.getvalue())))


class DeepCopy:
    def save(self, job, path):
        self.state = copy.deepcopy(state_dicts(job))

    def load(self, job, path):
        load_state_dicts(job, self.state)


class GetStateDict:
    def state(self, job):
        model, optimizer = get_state_dict(job.model, job.optimizer)
        return {"model": model, "optimizer": optimizer, "epoch": job.schedule.last_epoch}

    def save(self, job, path):
        dcp.save(self.state(job), checkpoint_id=path)

    def load(self, job, path):
        state = self.state(job)
        dcp.load(state, checkpoint_id=path)
        set_state_dict(job.model, job.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        job.schedule.last_epoch = state["epoch"]


class Statefuls:
    """torch makes no state for a fresh Adam this way, so it takes one step first, as it would without sharding."""

    def save(self, job, path):
        dcp.save({"model": job.model, "optimizer": job.optimizer, "rate": job.schedule}, checkpoint_id=path)

    def load(self, job, path):
        job.train([0])
        state = {"model": job.model, "optimizer": job.optimizer, "rate": {"last_epoch": 0}}
        dcp.load(state, checkpoint_id=path)
        job.schedule.last_epoch = state["rate"]["last_epoch"]


class AsyncSave(GetStateDict):
    """The job trains on, and so changes its tables, before they are written."""

    def __init__(self, stages_itself):
        self.stages_itself = stages_itself

    def save(self, job, path):
        job.embeddings.sync()
        where = {"storage_writer": dcp.FileSystemWriter(path)} if self.stages_itself else {"checkpoint_id": path}
        group = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self.saving = dcp.async_save(self.state(job), process_group=group, **where)

    def load(self, job, path):
        self.saving.result()
        super().load(job, path)


class OwnWithStateDicts:
    def save(self, job, path):
        job.embeddings.save(path, state_dicts(job))

    def load(self, job, path):
        state = state_dicts(job)
        job.embeddings.load(path, state)
        load_state_dicts(job, state)


class OwnWithObjects:
    def save(self, job, path):
        job.embeddings.save(path, {"model": job.model, "optimizer": job.optimizer, "rate": job.schedule})

    def load(self, job, path):
        job.embeddings.load(path, {"model": job.model, "optimizer": job.optimizer, "rate": job.schedule})


ANY_PLAN = [GetStateDict(), OwnWithStateDicts(), OwnWithObjects()]
WAYS = [TorchSave(), DeepCopy(), AsyncSave(False), AsyncSave(True), Statefuls(), *ANY_PLAN]


def random_plan(world_size, seed, optimizer, **options):
    """It has FP16 tables, whose rounding depends on the step, and perhaps some on disk."""
    rng, topology = random.Random(seed), topology_of(world_size)
    tables = [replace(table, dtype=dtype) for table, dtype in zip(TABLES, ["fp16", "fp32", "fp16"], strict=True)]
    replica, placements = topology.replica(options.get("replicas", 1)), []
    for table, kind in zip(tables, rng.sample(["row_wise", "column_wise", "data_parallel"], 3), strict=True):
        placements.append(place(table, kind, replica, rng))
        if kind != "data_parallel" and rng.random() < 0.5:
            placements[-1] = replace(placements[-1], compute_kernel="key_value", cache_load_factor=0.3)
    return Plan.from_placements(topology, tables, placements, optimizer=optimizer, batch_size=8, **options)


def resume_exactly(plan, path):
    options = {"by_rank": True, "wrap": DistributedDataParallel if dist.is_initialized() else None}
    for number, way in enumerate(WAYS):
        first, second = (Job(plan, seed=seed, storage_dir=path / f"rows{seed}", **options) for seed in (0, 1))
        first.train(range(2))
        way.save(first, path / str(number))
        expected = first.train(range(2, 5))
        way.load(second, path / str(number))
        assert second.train(range(2, 5)) == expected, way
        assert_close(second.whole_state(), first.whole_state(), atol=0, rtol=0)
        first.embeddings.close()
        second.embeddings.close()


@pytest.mark.parametrize(("seed", "optimizer"), enumerate(OPTIMIZERS))
def test_a_resumed_run_equals_the_unbroken_one(on_ranks, tmp_path, seed, optimizer):
    on_ranks(2, resume_exactly, random_plan(2, seed, optimizer), tmp_path)


def test_on_one_rank_too(tmp_path):
    resume_exactly(random_plan(1, 1, "adam"), tmp_path)


def test_and_between_two_averagings_of_replicas(on_ranks, tmp_path):
    on_ranks(2, resume_exactly, random_plan(2, 4, "adagrad", replicas=2, sync_every=3), tmp_path)


def test_tables_that_backward_steps_resume_from_their_fused_optimizer(tmp_path):
    first, second = (Job(plan_of(1, TABLES, optimizer="adam"), "adagrad", seed, learning_rate=0.1) for seed in (0, 1))
    first.embeddings.learning_rate = 0.03
    first.train(range(2))
    way, fused = TorchSave(), copy.deepcopy(first.embeddings.fused_optimizer.state_dict())
    way.save(first, tmp_path)
    way.load(second, tmp_path)
    second.embeddings.fused_optimizer.load_state_dict(fused)
    assert second.train(range(2, 5)) == first.train(range(2, 5))
    both = [first.optimizer, first.embeddings.fused_optimizer]
    model, optimizers = get_state_dict(first.model, both)
    with pytest.raises(InvalidInput, match="a key of its own"):
        set_state_dict(first.model, both, model_state_dict=model, optim_state_dict=optimizers)


def run_part(plan, kind, way, path, saves, wrap=None):
    job = Job(plan, kind, seed=0 if saves else 1, wrap=wrap)
    with warnings.catch_warnings(action="ignore"):
        if saves:
            job.train(range(2))
            way.save(job, path)
        else:
            way.load(job, path)
    return job.train(range(2, 5))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_torchs_own_checkpoints_go_between_the_unsharded_model_and_any_plan(on_ranks, tmp_path, optimizer):
    kind = "row_wise" if optimizer == "rowwise_adagrad" else None  # which a split of columns would change
    two, one = (plan_of(size, TABLES, kind, seed=size, optimizer=optimizer) for size in (2, 1))
    expected = run_part(None, optimizer, GetStateDict(), tmp_path / "plain", True)
    for losses in on_ranks(2, run_part, two, optimizer, GetStateDict(), tmp_path / "plain", False):
        assert losses == pytest.approx(expected, rel=1e-4)
    expected = on_ranks(2, run_part, two, optimizer, GetStateDict(), tmp_path / "sharded", True)[0]
    for plan in (one, None):
        losses = run_part(plan, optimizer, GetStateDict(), tmp_path / "sharded", False)
        assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("number", "way"), enumerate(ANY_PLAN))
def test_a_dense_part_under_fsdp2_resumes_with_and_without_it(on_ranks, tmp_path, number, way):
    two, one = (plan_of(size, TABLES, seed=number, optimizer="adam") for size in (2, 1))
    expected = on_ranks(2, run_part, two, "adam", way, tmp_path / "two", True, fully_shard)
    assert on_ranks(2, run_part, two, "adam", way, tmp_path / "two", False, fully_shard) == expected
    assert run_part(one, "adam", way, tmp_path / "two", False) == pytest.approx(expected[0], rel=1e-4)
    expected = run_part(one, "adam", way, tmp_path / "one", True)
    losses = on_ranks(2, run_part, two, "adam", way, tmp_path / "one", False, fully_shard)[1]
    assert losses == pytest.approx(expected, rel=1e-4)
