import io
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

from optplan import InvalidInput, OptplanError, Plan, Table
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.launch import LocalRanks
from optplan.runtime.lookups import base
from optplan.runtime.lookups.cache.lookup import KeyValueLookup
from optplan.runtime.state.blocks import Block
from tests.optplan.runtime.plans import batch_of, plan_of
from tests.optplan.runtime.reference import all_state, this_rank
from tests.optplan.runtime.state.jobs import TABLES, Job

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
A = "tables.embedding_bags.a.weight"


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def on_disk(plan):
    placements = [replace(each, compute_kernel="key_value", cache_load_factor=0.1) for each in plan.placements]
    return Plan.from_placements(plan.job.topology, plan.job.tables, placements, optimizer=plan.job.optimizer)


def load_the_unsharded_state(plan):
    plain = Job(None, "adagrad", seed=3)
    plain.train(range(2))
    for strict in (True, False):
        job = Job(plan)
        assert job.model.state_dict().keys() == plain.model.state_dict().keys()
        assert not any(job.model.load_state_dict(plain.model.state_dict(), strict))
        job.optimizer.load_state_dict(plain.optimizer.state_dict())
        for name, table in plain.embeddings.embedding_bags.items():
            expected = {"weight": table.weight, "sum": plain.optimizer.state[table.weight]["sum"]}
            assert_close(job.whole_state()[name], expected, atol=0, rtol=0)
            assert job.embeddings.table_parameters[name].steps == 2


def test_an_unsharded_models_state_loads(on_ranks):
    on_ranks(2, load_the_unsharded_state, plan_of(2, TABLES, seed=1, optimizer="adagrad"))


@pytest.mark.parametrize("sharding_type", ["table_wise", "column_wise"])
def test_one_ranks_file_has_plain_tensors_for_the_unsharded_model(sharding_type):
    job, plain = Job(plan_of(1, TABLES, sharding_type, optimizer="adam")), Job(None, "adam")
    job.train(range(2))
    model, optimizer, schedule = through_a_file(
        [each.state_dict() for each in (job.model, job.optimizer, job.schedule)]
    )
    assert type(model[A]) is torch.Tensor and model[A].untyped_storage().nbytes() == 23 * 8 * 4
    plain.model.load_state_dict(model)
    plain.optimizer.load_state_dict(optimizer)
    plain.schedule.load_state_dict(schedule)
    assert plain.train(range(2, 5)) == pytest.approx(job.train(range(2, 5)), rel=1e-4)


def load_too_little(plan, path):
    job = Job(plan)
    before = job.whole_state()
    if this_rank() == 0:  # and no other rank takes part
        torch.save(job.model.state_dict(), path / "first")
        torch.save(job.optimizer.state_dict(), path / "optimizer")
        dcp.save(job.model.state_dict(), checkpoint_id=path / "folder", no_dist=True)
    dist.barrier()
    if this_rank() == 1:
        with pytest.raises(RuntimeError, match="holds rows 12 to 22, and was not given all"):
            job.model.load_state_dict(torch.load(path / "first"))
        with pytest.raises(InvalidInput, match="optimizer's 'sum' of table 'a'"):
            job.optimizer.load_state_dict(torch.load(path / "optimizer"))
        state = job.model.state_dict()
        dcp.load(state, checkpoint_id=path / "folder", no_dist=True)
        with pytest.raises(RuntimeError, match="lacks some of its rows"):
            job.model.load_state_dict(state)
    with pytest.raises(OptplanError, match="full_weight"):
        job.model.state_dict()[A].sum()
    assert_close(job.whole_state(), before, atol=0, rtol=0)


def test_a_load_that_lacks_some_rows_raises(on_ranks, tmp_path):
    on_ranks(2, load_too_little, plan_of(2, TABLES, "table_row_wise", optimizer="adagrad"), tmp_path)


def load_on_some_ranks(plan):
    job, state = Job(plan), Job(None, "sgd").model.state_dict()
    for rank in range(2):
        if this_rank() == rank:
            job.model.load_state_dict(state)
        dist.barrier()
    job.train([0])
    if this_rank() == 0:
        job.model.load_state_dict(state)
    job.embeddings(batch_of(TABLES, 0))


def test_ranks_may_load_in_turn_but_a_load_on_one_alone_ends_the_job():
    with LocalRanks(2) as ranks, pytest.raises(OptplanError, match="only 1 of 2 ranks loaded"):
        ranks.run(load_on_some_ranks, plan_of(2, TABLES, "table_row_wise"), timeout=60)


def test_wrong_keys_and_values_are_reported_as_torch_does():
    model = Job(plan_of(1, TABLES)).model
    state = {key: value for key, value in model.state_dict().items() if key != A}
    assert model.load_state_dict(state | {f"{A}s": 1}, strict=False) == ([A], [f"{A}s"])
    wrong = {"size mismatch": torch.ones(1, 8), "a meta one": torch.ones(23, 8, device="meta"), "list": [1.0]}
    for message, value in wrong.items():
        with pytest.raises(RuntimeError, match=f"{A}: .*{message}"):
            model.load_state_dict(state | {A: value}, strict=False)


def edit_through_the_state_dict(plan, path):
    embeddings = ShardedEmbeddings(plan, storage_dir=path)
    expected = np.arange(23.0 * 8).reshape(23, 8)
    embeddings.load_state_dict({"embedding_bags.a.weight": expected}, strict=False)
    table = embeddings.state_dict()["embedding_bags.a.weight"]
    kept, expected = table.detach().cpu().clone(), torch.tensor(expected).float()
    changed = expected.clone()
    for each in (table, changed):
        each[3] = torch.arange(8.0)
        each[10:15, 2:6] = -1
        each[-1].zero_()
        each[:, 7].copy_(torch.arange(23.0))
    assert torch.equal(embeddings.full_weight("a"), changed)
    if not dist.is_initialized():
        table.mul_(2)[[0, 2]] = 5.0
        changed.mul_(2)[[0, 2]] = 5.0
        assert torch.equal(table, changed) and table.tolist() == changed.tolist() and table.numpy()[1, 1] == 18
    table.copy_(kept)
    assert torch.equal(embeddings.full_weight("a"), expected)
    embeddings.close()


@pytest.mark.parametrize("sharding_type", ["table_row_wise", "column_wise"])
def test_a_state_dicts_tensor_is_a_view_and_its_clone_a_copy(on_ranks, tmp_path, sharding_type):
    edit_through_the_state_dict(on_disk(plan_of(1, TABLES, sharding_type)), tmp_path)
    on_ranks(2, edit_through_the_state_dict, plan_of(2, TABLES, sharding_type), tmp_path)


def test_a_table_on_disk_passes_in_blocks_and_its_copies_stay_on_disk(tmp_path):
    plan = on_disk(plan_of(1, [Table("t", 1000, 8)], "table_wise", optimizer="adagrad"))
    first, second = (ShardedEmbeddings(plan, seed=seed, storage_dir=tmp_path / str(seed)) for seed in (0, 1))
    with (
        patch.object(base, "CHUNK_VALUES", 800),
        patch.object(KeyValueLookup, "gather", autospec=True, side_effect=KeyValueLookup.gather) as gather,
        patch.object(KeyValueLookup, "scatter", autospec=True, side_effect=KeyValueLookup.scatter) as scatter,
    ):
        dcp.save(first.state_dict(), checkpoint_id=tmp_path / "saved")
        dcp.load(second.state_dict(), checkpoint_id=tmp_path / "saved")
        first.load_state_dict(through_a_file(second.state_dict()))
        kept = first.state_dict()["embedding_bags.t.weight"].clone()
    assert {len(call.args[2]) for call in gather.call_args_list + scatter.call_args_list} == {100}
    assert torch.equal(kept, second.full_weight("t"))
    if (maps := Path("/proc/self/maps")).exists():
        [line] = [line for line in maps.read_text().splitlines() if line.startswith(f"{kept.data_ptr():x}-")]
        assert str(tmp_path / "0") in line


def test_an_optimizers_state_of_another_kind_is_refused_and_none_starts_it_anew():
    job, fresh = Job(plan_of(1, TABLES, optimizer="adam")), Job(None, "adam").optimizer.state_dict()
    job.train(range(2))
    with pytest.raises(InvalidInput, match=r"keeps \['exp_avg', 'exp_avg_sq', 'step'\] for table 'a'"):
        job.optimizer.load_state_dict(Job(None, "adagrad").optimizer.state_dict())
    assert job.whole_state()["a"]["exp_avg"].any()
    job.optimizer.load_state_dict(fresh)
    assert not job.whole_state()["a"]["exp_avg"].any() and job.embeddings.table_parameters["a"].steps == 0


def test_a_state_dict_follows_its_table_to_another_plan_but_not_to_another_shape():
    embeddings = ShardedEmbeddings(plan_of(1, TABLES, "table_wise"))
    table, before = embeddings.state_dict()["embedding_bags.a.weight"], embeddings.full_weight("a")
    embeddings.reshard(plan_of(1, TABLES, "column_wise"))
    assert torch.equal(table, before)
    embeddings.reshard(plan_of(1, [Table("a", 30, 8)]))
    with pytest.raises(OptplanError, match="take a new state_dict"):
        table.clone()


def full_state_dicts(plan):
    job, other = Job(plan), Job(plan, seed=1)
    job.train(range(2))
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    model, optimizer = through_a_file(get_state_dict(job.model, job.optimizer, options=options))
    expected = job.whole_state()
    if this_rank() == 0:
        assert_close({"weight": model[A], "sum": optimizer["state"][A]["sum"]}, expected["a"], atol=0, rtol=0)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(other.model, model, options=options)
    set_optimizer_state_dict(other.model, other.optimizer, optimizer, options=options)
    assert_close(other.whole_state(), expected, atol=0, rtol=0)


def test_a_full_state_dict_has_whole_tables(on_ranks):
    on_ranks(2, full_state_dicts, plan_of(2, TABLES, "table_row_wise", optimizer="adagrad"))


def swap_blocks(plan, path):
    embeddings = ShardedEmbeddings(plan, storage_dir=path)
    table, ids = embeddings.local_table("b"), torch.tensor([8, 0, 3, 5])
    expected, new = all_state(embeddings)["b"], torch.arange(4.0 * 10).view(4, 10)
    table.write(Block(ids, range(2, 12), [new, -new]))
    table.write(Block(range(1, 3), range(16), [torch.ones(2, 16)]))
    expected["weight"][ids, 2:12], expected["sum"][ids, 2:12], expected["weight"][1:3] = new, -new, 1
    assert_close(all_state(embeddings)["b"], expected, atol=0, rtol=0)
    counts = []
    with patch.object(base, "CHUNK_VALUES", 32):
        for blocks in (list(table.blocks()), list(table.blocks(ids))):
            for rows, columns, values in blocks:
                assert values[0].numel() <= 32
                assert_close(values, [each[rows][:, columns] for each in expected.values()], atol=0, rtol=0)
            counts.append(sum(block.values[0].numel() for block in blocks))
    embeddings.close()
    return counts


@pytest.mark.parametrize("plan", [plan_of(2, TABLES, "grid_shard", optimizer="adagrad")])
def test_a_table_yields_and_takes_blocks_of_rows_and_of_ids(on_ranks, tmp_path, plan):
    for each in (plan, on_disk(plan)):
        assert np.sum(on_ranks(2, swap_blocks, each, tmp_path), 0).tolist() == [9 * 16, 4 * 16]
