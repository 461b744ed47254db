"""Whole tables answer as the trainer does, from one version at a time."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from optplan import InvalidInput, OptplanError, Table
from optplan.runtime import Batch
from optplan.runtime.lookups import touched
from optplan.serving import Tables
from tests.optplan.runtime.plans import assorted_tables, batch_of, random_tables
from tests.optplan.runtime.pretend_device import pretending
from tests.optplan.serving.jobs import PAIR, assert_same, contents, every_row, train, trainer

RELEASED = Path(__file__).parent / "version_1"


@pytest.mark.parametrize("seed", range(8))
def test_fp32_gives_the_trainers_outputs(tmp_path, seed):
    tables = random_tables(seed) if seed else assorted_tables()
    embeddings = trainer(tables, compact=[] if seed else ["clicks"])
    train(embeddings, seed)
    embeddings.publish(tmp_path, "fp32")
    served = Tables(tmp_path)
    for step in range(6):
        batch, some = batch_of(tables, 10 * seed + step, variable=step > 2), [t.name for t in tables[step % 2 :: 2]]
        with torch.inference_mode(step % 2 == 0), torch.no_grad():
            assert_same(served(batch), embeddings.eval()(batch), 1e-6)
            assert_same(served.look_up(batch, some), embeddings.look_up(batch, some), 1e-6)


@pytest.mark.parametrize("keys", [["user", "item"], ["item", "user"], ["item"]])
def test_it_concatenates_what_the_trainer_does(tmp_path, keys):
    embeddings = trainer(concatenate={"all": keys})
    embeddings.publish(tmp_path, "fp32")
    bags = {"item": [[1, 2, 3], []], "user": [[4], [5, 5]]}
    for inverse in ({}, {"item": [1, 0, 0], "user": [0, 0, 1]}):
        batch = Batch.from_bags(bags, inverse_indices=inverse)
        assert_same(Tables(tmp_path)(batch), embeddings(batch))
    assert Tables(tmp_path, concatenate={})(batch).keys() == bags.keys()


def train_and_serve_on_the_device(folder):
    tables = [*assorted_tables(), Table("raw", 50, 8, ids="raw")]
    embeddings = trainer(tables)
    embeddings.publish(folder, "fp32")
    served = Tables(folder, device=embeddings.device)
    for step in range(3):
        train(embeddings, step)
        assert embeddings.publish(folder, "fp32") == served.refresh()
        batch = batch_of(tables, step, variable=step > 0)
        found, expected = served(batch), embeddings.eval()(batch)
        assert all(torch.allclose(found[key], vectors, atol=1e-6) for key, vectors in expected.items())
    return served.device.type


def test_on_a_pretend_gpu(tmp_path):
    with patch.object(touched, "LEAST_ROOM", 10):
        assert pretending(train_and_serve_on_the_device, tmp_path) == "cuda"


def test_a_bad_batch_is_refused(tmp_path):
    trainer().publish(tmp_path)
    served = Tables(tmp_path)
    for bags, message in (({"user": [[300]], "item": [[]]}, "id 300 is outside"), ({"user": [[0]]}, "'item' must be")):
        with pytest.raises(InvalidInput, match=message):
            served(Batch.from_bags(bags))
    with pytest.raises(InvalidInput, match="no table is named 'users'"):
        served.look_up(Batch.from_bags({"user": [[0]]}), ["users"])
    with served.pinned(), pytest.raises(OptplanError, match="within pinned"):
        served.refresh()


def test_a_lookup_sees_one_version_while_another_thread_refreshes(tmp_path):
    """In version n, every weight is n."""
    tables = [Table("a", 2000, 16), Table("b", 2000, 16, module="other")]
    embeddings, batch, done = trainer(tables), every_row(tables), threading.Event()

    def publish(version):
        for table in tables:
            embeddings.write_rows(table.name, torch.arange(2000), torch.full([2000, 16], float(version)))
        embeddings.publish(tmp_path, full=version % 5 == 0, dense={"n": torch.tensor(version)})

    def look_up():
        seen = []
        while not done.is_set():
            [value] = torch.cat(list(served(batch).values())).unique().tolist()
            with served.pinned():
                assert served(batch)["a"][0, 0] == served.version == served.dense["n"] >= value
            seen.append(value)
        return seen

    publish(1)
    served = Tables(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(look_up) for _ in range(2)]
        try:
            for version in range(2, 16):
                publish(version)
                assert served.refresh() == version
        finally:
            done.set()
    assert all(reader.result() == sorted(reader.result()) for reader in readers)
    assert len({value for reader in readers for value in reader.result()}) > 1


def test_a_folder_of_format_1_opens():
    """It has a full version and a delta in each type. The values are those that every type holds exactly."""
    ramp = torch.tensor([0.0, 15, 5, 10, 0])
    for dtype in ("fp32", "fp16", "int8", "int4"):
        scale = 17 if dtype == "int8" else 1
        served = Tables(RELEASED / dtype, version=1)
        assert served.dense["bias"].tolist() == [1] and [table.dtype for table in served.tables] == [dtype] * 2
        assert torch.equal(contents(served)["plain"], scale * ramp + torch.arange(4)[:, None])
        assert served.refresh() == 2 and served.dense["bias"].tolist() == [2]
        found = contents(served, [-(2**63), 7, 2**40])
        assert torch.equal(found["plain"], scale * ramp + torch.tensor([[-1], [1], [2], [-2]]))
        assert torch.equal(found["raw"], torch.stack([0 * ramp, scale * ramp + 7, scale * ramp + 40]))


def test_show_needs_no_torch(tmp_path):
    embeddings = trainer()
    embeddings.publish(tmp_path)
    train(embeddings, 0, Batch.from_bags({table.name: [[1, 2]] for table in PAIR}))
    embeddings.publish(tmp_path)
    script = "import sys; sys.modules['torch'] = None; from optplan.cli.main import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", script, "show", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    sizes = [
        f"{sum(file.stat().st_size for file in each.glob('*.safetensors')):,}" for each in sorted(tmp_path.iterdir())
    ]
    lines = [line.split()[:6] for line in result.stdout.splitlines()]
    assert ["1", "full", "int8", "500", "0", sizes[0]] in lines and ["2", "delta", "int8", "4", "0", sizes[1]] in lines
