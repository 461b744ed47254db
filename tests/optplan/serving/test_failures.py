"""A version is whole or absent, and a server refuses any other."""

import errno
import json
import multiprocessing
import os
import random
import resource
import shutil
import time
from itertools import count
from unittest.mock import patch

import pytest
import torch

from optplan import InvalidInput, OptplanError
from optplan.cli.main import main
from optplan.published.folder import Folder
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.publish import selection
from optplan.serving import Tables
from tests.optplan.runtime.plans import plan_of
from tests.optplan.runtime.reference import this_rank
from tests.optplan.serving.jobs import PAIR, assert_as_fresh, assert_same, contents, newest, rows_in, step_on, trainer


def publish_some(embeddings, folder, times, **options):
    for step in range(times):
        step_on(embeddings, user=[step, 299], item=[step])
        embeddings.publish(folder, **options)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def of_another_run(version, full):
    publish_some(trainer(), other := version.parent.with_name("other"), 3, full=full)
    shutil.rmtree(version)
    shutil.copytree(other / version.name, version)


def edit_index(version, **changes):
    (version / "index.json").write_text(json.dumps(json.loads((version / "index.json").read_text()) | changes))


ROWS = "rows-000000.safetensors"
DAMAGE = {
    "version 3 is missing": shutil.rmtree,
    "cannot read it": lambda version: (version / ROWS).unlink(),
    "it has 10 bytes": lambda version: os.truncate(version / ROWS, 10),
    "safetensors: is damaged: it does not match": lambda version: flip(version / ROWS, -1),
    "no longer JSON": lambda version: os.truncate(version / "index.json", 50),
    "json: is damaged: it does not match": lambda version: edit_index(version, files=[]),
    "upgrade it": lambda version: edit_index(version, format_version=2),
    "version 3 is from another run": lambda version: of_another_run(version, False),
    "from another run than version 2": lambda version: of_another_run(version, True),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_version_before_a_bad_one_goes_on_serving_until_a_full_one(tmp_path, message):
    embeddings, folder = trainer(), tmp_path / "live"
    publish_some(embeddings, folder, 4)
    served, expected = Tables(folder, version=1), contents(Tables(folder, version=2))
    DAMAGE[message](folder / "version-00000003")
    for _ in range(2):
        with pytest.raises(InvalidInput, match=message):
            served.refresh()
        assert served.version == 2
        assert_same(contents(served), expected)
    with pytest.raises(InvalidInput):
        Tables(folder)
    assert embeddings.publish(folder, full=message != "version 3 is missing") == served.refresh() == 5
    assert_as_fresh(embeddings, served, tmp_path / "fresh")


@pytest.mark.parametrize("is_emptied", [False, True])
def test_a_job_that_starts_afresh_does_not_take_over_a_server(tmp_path, is_emptied):
    trainer().publish(tmp_path)
    served = Tables(tmp_path)
    if is_emptied:
        shutil.rmtree(tmp_path)
    version = trainer().publish(tmp_path)
    with pytest.raises(InvalidInput, match="another run"):
        served.refresh()
    assert Tables(tmp_path).version == version == 2 - is_emptied


def test_show_and_tables_name_what_is_wrong_with_a_folder(tmp_path, capsys):
    for path, message in ((tmp_path, "no version has been published"), (tmp_path / "none", "cannot read it")):
        with pytest.raises(InvalidInput, match=message):
            Tables(path)
    publish_some(trainer(), tmp_path, 3)
    shutil.rmtree(tmp_path / "version-00000002")
    assert main(["show", str(tmp_path), "--json"]) == 2
    printed = capsys.readouterr()
    assert [each["rows"] for each in json.loads(printed.out)["versions"]] == [500, 3]
    assert "version 2 is missing" in printed.err


@pytest.mark.parametrize("keep", [1, 2, 4])
def test_keep_bounds_the_folder_and_a_slow_server_catches_up(tmp_path, keep):
    embeddings, folder = trainer(), tmp_path / "live"
    (folder / "notes").mkdir(parents=True)
    publish_some(embeddings, folder, 6)
    served, kinds = Tables(folder, version=2), []
    for _ in range(8):
        publish_some(embeddings, folder, 1, keep=keep)
        kinds.append(newest(folder).is_full)
        assert len(list(folder.iterdir())) <= keep + 1 and Tables(folder).version == newest(folder).version
    assert sum(kinds) == 8 // keep and served.refresh() == 14 and (folder / "notes").is_dir()
    assert_as_fresh(embeddings, served, tmp_path / "fresh")


def test_a_server_starts_again_if_what_it_reads_is_removed(tmp_path):
    embeddings, read = trainer(), Folder.read
    embeddings.publish(tmp_path)

    def read_too_late(folder, index, file):
        if index.version == 1:
            embeddings.publish(tmp_path, keep=1)
        return read(folder, index, file)

    with patch.object(Folder, "read", read_too_late):
        assert Tables(tmp_path).version == 2


def test_a_full_disk_at_any_write_loses_no_change(tmp_path):
    embeddings, folder = trainer(), tmp_path / "live"
    embeddings.publish(folder)
    served, full = Tables(folder), OSError(errno.ENOSPC, "No space left on device")
    for sound in range(4):  # the rows, the dense weights, the index and the draft's folder
        step_on(embeddings, user=[sound])
        with patch("os.fsync", side_effect=[*[None] * sound, full]), pytest.raises(InvalidInput, match="No space"):
            embeddings.publish(folder, dense={"bias": torch.ones(1)})
        assert served.refresh() == len(list(folder.iterdir())) == 1
    assert embeddings.publish(folder) == served.refresh() == 2 and rows_in(folder) == 4
    assert_as_fresh(embeddings, served, tmp_path / "fresh")


def publish_until_rank_1_has_no_room(folder):
    """A limit on a file's size fails a write just as a full disk does, with another errno."""
    embeddings, limits = (
        ShardedEmbeddings(plan_of(2, PAIR, "data_parallel"), 0.1),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    embeddings.publish(folder / "live")
    step_on(embeddings, user=[this_rank()], item=list(range(100)))
    if this_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with patch.object(selection, "FILE_VALUES", 800), pytest.raises(OptplanError, match="File too large"):
            embeddings.publish(folder / "live")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(InvalidInput, match="every rank must give publish the same"):
        embeddings.publish(folder / "live", full=this_rank() == 1)
    assert embeddings.publish(folder / "live") == len(os.listdir(folder / "live")) == 2
    assert rows_in(folder / "live") == 102
    assert_as_fresh(embeddings, Tables(folder / "live"), folder / "fresh")


def test_every_rank_hears_of_a_failed_write(on_ranks, tmp_path):
    on_ranks(2, publish_until_rank_1_has_no_room, tmp_path)


def publish_for_ever(folder, started):
    """In a version, every weight is that of its dense tensor."""
    embeddings = trainer()
    with patch.object(selection, "FILE_VALUES", 1000):
        for step in count():
            for table in PAIR:
                embeddings.write_rows(
                    table.name, torch.arange(table.rows), torch.full([table.rows, table.dim], step + 0.0)
                )
            embeddings.publish(folder, keep=3, dense={"step": torch.tensor(step)})
            started.set()


def test_a_kill_at_any_moment_leaves_whole_versions(tmp_path):
    rng, context = random.Random(0), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optplan.runtime.launch", "torch._dynamo"])
    for _ in range(5):
        process = context.Process(target=publish_for_ever, args=(tmp_path, started := context.Event()))
        process.start()
        try:
            assert started.wait(100)
            time.sleep(rng.uniform(0, 0.15))
        finally:
            process.kill()
            process.join()
        for version in Folder(tmp_path).versions():
            served = Tables(tmp_path, version=version)
            assert all((rows == served.dense["step"]).all() for rows in contents(served).values())
    trainer().publish(tmp_path, keep=1)
    assert len(list(tmp_path.iterdir())) == 1
