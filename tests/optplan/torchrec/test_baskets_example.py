"""examples/train_baskets.py, on a few made-up purchases in Complete Journey's columns."""

import os
import runpy
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("torchrec")

import pyarrow.parquet
import torch.distributed.checkpoint as dcp

from optplan import OptplanError

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_baskets.py"


def write_purchases(path):
    """A household buys only ten of the items."""
    random, baskets = np.random.default_rng(0), np.arange(4000) // 4
    households = random.integers(20, size=1000)[baskets]
    columns = {"household_id": households, "store_id": households % 3, "basket_id": baskets}
    columns |= {
        "product_id": 10**9 + 10 * households + random.integers(10, size=4000),
        "transaction_timestamp": baskets,
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def train(folder, data, is_plain, is_killed=False):
    finish = dcp.FileSystemWriter.finish

    def finish_or_die(writer, *args, **options):
        if is_killed and writer.path.name == "step-000008":
            os.kill(os.getpid(), signal.SIGKILL)
        finish(writer, *args, **options)

    example, said = runpy.run_path(str(EXAMPLE))["train"], []
    with mock.patch.object(dcp.FileSystemWriter, "finish", finish_or_die):
        example.__globals__["say"] = said.append
        return example(folder, data, is_plain, steps=12, save_every=4), said[0]


def test_it_is_killed_in_a_save_resumes_on_other_ranks_and_ends_with_the_plain_loss(on_ranks, tmp_path):
    data = tmp_path / "purchases.parquet"
    write_purchases(data)
    [(expected, _)] = on_ranks(1, train, tmp_path / "plain", data, True)

    with pytest.raises(OptplanError, match="died"):
        on_ranks(1, train, tmp_path / "sharded", data, False, True)
    (loss, first_line), _ = on_ranks(2, train, tmp_path / "sharded", data, False)

    assert first_line == "resumed after step 4 on 2 ranks"
    assert loss == pytest.approx(expected, abs=1e-5) and loss < 0.6
