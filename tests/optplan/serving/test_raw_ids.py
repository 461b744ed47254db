"""Admissions and evictions reach the servers."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from optplan import InvalidInput, Plan, Table, Topology
from optplan.runtime import Batch, ShardedEmbeddings, TableSettings
from optplan.runtime.publish import selection
from optplan.serving import Tables
from tests.optplan.runtime.plans import even_plan
from tests.optplan.runtime.reference import this_rank
from tests.optplan.serving.jobs import assert_as_fresh, assert_same, every_row, newest, train

IDS = [-(2**63), 2**63 - 1, *range(-40, 40), *range(2**40, 2**46, 2**40)]
TABLES = [Table("bag", 40, 16, ids="raw", pooling="mean"), Table("list", 40, 16, ids="raw", pooling="none")]


def plan_for(kind, tables=TABLES):
    first_ranks = {"table_wise": [1], "row_wise": [0], "column_wise": [0, 1]}[kind]
    return even_plan(Topology(2, device="cpu"), [(table, kind, first_ranks) for table in tables])


def some_ids(step):
    rng = random.Random(10 * step + this_rank())
    return Batch.from_bags({table.name: [rng.sample(IDS, 3), [], rng.sample(IDS, 2)] for table in TABLES})


def churn(kind, other, dtype, folder):
    def start(kind):
        return ShardedEmbeddings(plan_for(kind), 0.1, per_table={"list": TableSettings(max_age=3)})

    def sharded_server(rows):
        plan = plan_for(other, [replace(table, rows=rows) for table in TABLES])
        tables = [replace(table, dtype=dtype) for table in plan.job.tables]
        placements = [replace(each, compute_kernel="quant") for each in plan.placements]
        return ShardedEmbeddings(Plan.from_placements(plan.job.topology, tables, placements, inference=True))

    embeddings, live, sharded, evicted = start(kind), folder / "live", sharded_server(100), 0
    embeddings.publish(live, dtype)
    served = Tables(live)
    with patch.object(selection, "FILE_VALUES", 200):
        for step in range(14):
            train(embeddings, step, some_ids(step))
            if step % 3 == 0:
                embeddings(some_ids(100 + step))  # which admits ids that no step touches
            if step == 5:
                embeddings.write_rows("bag", torch.tensor(IDS[:3]), torch.ones(3, 16))
            if step == 8:
                embeddings.save(folder / "checkpoint")
                (embeddings := start(other)).load(folder / "checkpoint", drop_coldest=True)
            if step % 2:
                assert embeddings.publish(live, dtype) == served.refresh() == sharded.refresh(live)
                assert newest(live).is_full == (step == 9)
                evicted += sum(part.evicted for part in newest(live).parts)
                assert_as_fresh(embeddings, served, folder / "fresh", IDS)
                assert_same(sharded(every_row(TABLES, IDS)), served(every_row(TABLES, IDS)))
    assert evicted > 40
    if dtype == "fp32":
        assert_same(served(some_ids(0)), embeddings.eval()(some_ids(0)), 1e-6)
    with pytest.raises(InvalidInput, match="raw ids; plan the table with more rows"):
        sharded_server(10).refresh(live)


@pytest.mark.parametrize(
    ("kind", "other", "dtype"),
    [("table_wise", "row_wise", "fp32"), ("row_wise", "column_wise", "int8"), ("column_wise", "table_wise", "int4")],
)
def test_through_evictions_and_a_resume_on_another_plan(on_ranks, tmp_path, kind, other, dtype):
    on_ranks(2, churn, kind, other, dtype, tmp_path)
