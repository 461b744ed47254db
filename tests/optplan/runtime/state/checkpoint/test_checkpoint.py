import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

from optplan import InvalidInput, Optimizer, OptplanError, PlanMismatch, Table
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.launch import LocalRanks
from optplan.runtime.lookups import base
from optplan.runtime.lookups.tbe import TbeLookup
from optplan.runtime.state.checkpoint import manifest, writer
from optplan.runtime.state.checkpoint.saved import VERSION_1_FILE
from tests.optplan.runtime.plans import assorted_tables, plan_of
from tests.optplan.runtime.reference import EPS, SideBySide, all_state, this_rank

TABLES = [Table("t", 6, 8)]
VERSION_1 = Path(__file__).parent / "version_1"


def train_and_save(plan, folder):
    run = SideBySide(plan).train(2)
    with patch.object(base, "CHUNK_VALUES", 150):
        run.embeddings.save(folder)
    return all_state(run.embeddings)


def load(plan, folder, **options):
    embeddings = ShardedEmbeddings(plan, 0.01)
    with patch.object(base, "CHUNK_VALUES", 110):
        embeddings.load(folder, **options)
    return all_state(embeddings)


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_data_parallel_on_two_ranks_loads_row_wise_on_four(on_ranks, tmp_path, optimizer):
    tables = assorted_tables()
    saved = on_ranks(2, train_and_save, plan_of(2, tables, "data_parallel", optimizer=optimizer), tmp_path)[0]
    for loaded in on_ranks(4, load, plan_of(4, tables, "row_wise", optimizer=optimizer), tmp_path):
        assert_close(loaded, saved, atol=0, rtol=0)


def test_a_mixed_plan_loads_under_another_and_for_serving(on_ranks, tmp_path):
    tables = assorted_tables()
    saved = on_ranks(4, train_and_save, plan_of(4, tables, optimizer="adagrad"), tmp_path)[0]
    loaded = on_ranks(2, load, plan_of(2, tables, seed=5, optimizer="adagrad"), tmp_path)[1]
    assert_close(loaded, saved, atol=0, rtol=0)
    served = load(plan_of(1, [replace(table, dtype="int8") for table in tables[:3]], inference=True), tmp_path)
    assert_close(served, {name: {"weight": saved[name]["weight"]} for name in served}, atol=0.02, rtol=0)


def resume(plan, folder):
    run = SideBySide(plan).train(2)
    run.embeddings.save(folder, extra={"dense": {"bias": torch.ones(3)}, "epoch": 7})
    extra = {"dense": {"bias": torch.zeros(3)}, "epoch": 0}
    run.embeddings = ShardedEmbeddings(plan, 0.01, eps=EPS)
    run.embeddings.load(folder, extra)
    assert (extra["epoch"], extra["dense"]["bias"].sum(), run.embeddings.learning_rate) == (7, 3, 0.05)
    run.train(2).compare_state()


@pytest.mark.parametrize("optimizer", Optimizer)
def test_training_resumes_with_the_same_numbers(on_ranks, tmp_path, optimizer):
    on_ranks(2, resume, plan_of(2, assorted_tables(), optimizer=optimizer), tmp_path)


def test_row_wise_state_is_averaged_when_column_shards_merge(tmp_path):
    split = plan_of(1, TABLES, "column_wise", optimizer="rowwise_adagrad")
    saved = train_and_save(split, tmp_path)["t"]["sum"]
    assert saved.shape == (6, 2) and saved.any()
    loaded = load(plan_of(1, TABLES, "table_wise", optimizer="rowwise_adagrad"), tmp_path)
    assert_close(loaded["t"]["sum"], saved.mean(1, keepdim=True))


def test_tables_pass_through_in_chunks(tmp_path):
    embeddings = ShardedEmbeddings(plan_of(1, [Table("t", 1000, 8)], "table_wise"))
    with (
        patch.object(base, "CHUNK_VALUES", 800),
        patch.object(TbeLookup, "read", autospec=True, side_effect=TbeLookup.read) as read,
        patch.object(TbeLookup, "write", autospec=True, side_effect=TbeLookup.write) as write,
    ):
        embeddings.save(tmp_path)
        embeddings.load(tmp_path)
    assert max(call.args[3] - call.args[2] for call in read.call_args_list) == 100
    assert max(len(call.args[3][0]) for call in write.call_args_list) == 100


def test_torch_reads_a_checkpoint_without_optplan(tmp_path):
    saved = train_and_save(plan_of(1, TABLES, "column_wise"), tmp_path)
    state = {"model": {"embedding_bags.t.weight": torch.zeros(6, 8)}}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=tmp_path)
    assert torch.equal(state["model"]["embedding_bags.t.weight"], saved["t"]["weight"])


def save_and_fail(plan, folder, fault):
    def fail(*_):
        if fault.startswith("die"):
            os._exit(1)
        raise OSError(28, "No space left on device")

    owner, name = (writer, "_switch" if fault == "die at the switch" else "_archive")
    embeddings = ShardedEmbeddings(plan, 0.01)
    is_failing = this_rank() == (name != "_switch")
    with (
        patch.object(owner, name, fail if is_failing else getattr(owner, name)),
        pytest.raises(OptplanError, match=r"rank 1 could not save: .*No space left"),
    ):
        embeddings.save(folder)


@pytest.mark.parametrize("fault", ["disk full", "die while writing", "die at the switch"])
def test_an_interrupted_save_leaves_the_last_one_usable(on_ranks, tmp_path, fault):
    single, double = plan_of(1, TABLES), plan_of(2, TABLES, "table_row_wise")
    saved = train_and_save(single, tmp_path)
    if fault == "disk full":
        on_ranks(2, save_and_fail, double, tmp_path, fault)
    else:
        with LocalRanks(2) as ranks, pytest.raises(OptplanError, match="died"):
            ranks.run(save_and_fail, double, tmp_path, fault, timeout=60)
    assert_close(load(single, tmp_path), saved, atol=0, rtol=0)
    (tmp_path / "notes").mkdir()
    train_and_save(single, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {".metadata", next(tmp_path.glob("*.distcp")).name, "notes"}


def test_version_1_still_loads():
    """One step of row-wise Adagrad at rate 1, from zeros, with a gradient of 2 in row 4, in two column shards."""
    loaded = load(plan_of(1, TABLES, "table_wise", optimizer="rowwise_adagrad"), VERSION_1)["t"]
    row_4 = (torch.arange(6) == 4).float()[:, None]
    assert_close(loaded, {"weight": -row_4.expand(6, 8), "sum": 4 * row_4})


def test_version_2_still_loads():
    """It has the same, and some extra state."""
    plan, extra = plan_of(1, TABLES, "table_wise", optimizer="rowwise_adagrad"), {}
    assert_close(load(plan, VERSION_1.with_name("version_2"), extra=extra), load(plan, VERSION_1), atol=0, rtol=0)
    assert_close(extra, {"seen": {4: torch.ones(2)}})


def test_a_ranks_file_of_version_1_still_loads():
    """It has the last three rows of the table."""
    table = torch.load(VERSION_1.with_name("rank_file_1.pt"))["t"]
    assert table.shape == (6, 8) and torch.equal(table[3:], torch.arange(24.0).view(3, 8))


def edit_manifest(folder, **changes):
    (folder / VERSION_1_FILE).write_text(json.dumps(json.loads((folder / VERSION_1_FILE).read_text()) | changes))


DAMAGE = {
    "no complete checkpoint": lambda folder: (folder / VERSION_1_FILE).unlink(),
    "damaged .JSONDecodeError": lambda folder: (folder / VERSION_1_FILE).write_text('{"format_version": 1, "sa'),
    "format_version 2.*upgrade": lambda folder: edit_manifest(folder, format_version=2),
    "not the name of a save": lambda folder: edit_manifest(folder, save="../elsewhere"),
    "cut short": lambda folder: os.truncate(next(folder.glob("*/tables/*.distcp")), 100),
    "missing or cut": lambda folder: next(folder.glob("*/tables/*.distcp")).unlink(),
    "damaged .EOFError": lambda folder: os.truncate(next(folder.glob("*/tables/.metadata")), 0),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(tmp_path, message):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    DAMAGE[message](folder)
    embeddings = ShardedEmbeddings(plan_of(1, TABLES, optimizer="rowwise_adagrad"))
    before = all_state(embeddings)
    with pytest.raises(InvalidInput, match=message):
        embeddings.load(folder)
    assert_close(all_state(embeddings), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (Table("u", 6, 8), "no table 'u'"),
        (Table("t", 7, 8), r"\(6, 8\), and needs \(7, 8\)"),
        (TABLES[0], "weights_only"),
    ],
)
def test_a_checkpoint_of_other_tables_or_state_is_refused(table, message):
    with pytest.raises(PlanMismatch, match=message):
        load(plan_of(1, [table], optimizer="adam"), VERSION_1)


def zero_4_kib(folder):
    with open(max(folder.rglob("*.distcp"), key=lambda file: file.stat().st_size), "r+b") as file:
        file.seek(20_000)
        file.write(bytes(4096))


def load_zeroed(plan, folder):
    train_and_save(plan, folder)
    if this_rank() == 0:
        zero_4_kib(folder)
    embeddings = ShardedEmbeddings(plan)
    before = all_state(embeddings)
    with pytest.raises(InvalidInput, match=r"damaged; 'model.embedding_bags.t.weight' does not match its checksum"):
        embeddings.load(folder)
    assert_close(all_state(embeddings), before, atol=0, rtol=0)


def test_zeroed_weights_are_refused_on_every_rank_and_change_nothing(on_ranks, tmp_path):
    on_ranks(2, load_zeroed, plan_of(2, [Table("t", 1000, 16)], "table_wise"), tmp_path)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_flipped_bit_is_refused_unless_it_is_in_a_released_files_padding(tmp_path, is_released):
    plan, rng = plan_of(1, TABLES, optimizer="rowwise_adagrad"), random.Random(0)
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    embeddings, refused = ShardedEmbeddings(plan), 0
    embeddings.load(folder)
    if not is_released:
        embeddings.save(folder)
    saved = all_state(embeddings)
    for file in [*folder.rglob("*.distcp"), *folder.glob(".metadata")]:
        intact = file.read_bytes()
        for place in rng.sample(range(len(intact)), 40):
            file.write_bytes(intact[:place] + bytes([intact[place] ^ 1 << rng.randrange(8)]) + intact[place + 1 :])
            try:
                embeddings.load(folder)
            except InvalidInput:
                refused += 1
            assert_close(all_state(embeddings), saved, atol=0, rtol=0)
        file.write_bytes(intact)
    assert refused > 10 if is_released else refused == 80


def test_a_later_format_is_refused(tmp_path):
    embeddings = ShardedEmbeddings(plan_of(1, TABLES))
    with patch.object(manifest, "FORMAT_VERSION", 3):
        embeddings.save(tmp_path)
    with pytest.raises(InvalidInput, match=r"format_version 3.*upgrade"):
        embeddings.load(tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_tables_alone_do_not_replace_a_jobs_own_checkpoint(tmp_path):
    dcp.save({"dense": torch.ones(3)}, checkpoint_id=tmp_path)
    with pytest.raises(InvalidInput, match="a folder of their own"):
        ShardedEmbeddings(plan_of(1, TABLES)).save(tmp_path)


def test_some_tables_may_be_saved_or_loaded_alone(tmp_path):
    plan = plan_of(1, [Table(name, 6, 8) for name in "abc"])
    saved, loaded = ShardedEmbeddings(plan, seed=1), ShardedEmbeddings(plan)
    expected = all_state(loaded) | {"a": all_state(saved)["a"]}
    saved.save(tmp_path, tables=["a", "b"])
    with pytest.raises(PlanMismatch, match="no table 'c'"):
        loaded.load(tmp_path)
    loaded.load(tmp_path, tables=["a"])
    assert_close(all_state(loaded), expected, atol=0, rtol=0)


def test_weights_only_starts_the_optimizer_anew():
    embeddings = ShardedEmbeddings(plan_of(1, TABLES, optimizer="adam"), 0.01)
    embeddings(Batch.from_bags({"t": [[1]]}))["t"].sum().backward()
    embeddings.load(VERSION_1, weights_only=True)
    state = all_state(embeddings)["t"]
    assert state["weight"].sum() == -8 and not state["exp_avg"].any()


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInput, match="file: cannot write a checkpoint there"):
        ShardedEmbeddings(plan_of(1, TABLES)).save(tmp_path / "file")


def save_to_a_folder_for_each_rank(plan, folder):
    embeddings = ShardedEmbeddings(plan, 0.01)
    embeddings.save(folder / "0")
    saved = all_state(embeddings)
    embeddings(Batch.from_bags({"t": [[0, 5]]}))["t"].sum().backward()
    with pytest.raises(InvalidInput, match="all ranks must share one"):
        embeddings.save(folder / str(this_rank()))
    assert_close(load(plan, folder / "0"), saved, atol=0, rtol=0)


def test_a_folder_that_the_ranks_do_not_share_is_refused_and_the_last_save_kept(on_ranks, tmp_path):
    on_ranks(2, save_to_a_folder_for_each_rank, plan_of(2, TABLES, "table_row_wise"), tmp_path)
    assert len(list(tmp_path.glob("*/*"))) == 3
