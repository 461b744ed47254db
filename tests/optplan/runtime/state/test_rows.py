"""`read_rows`, `write_rows`, and loading a table that has grown."""

import pytest
import torch

from optplan import InvalidInput, Table
from optplan.runtime import Batch, ShardedEmbeddings, TableSettings
from optplan.runtime.lookups import base
from tests.optplan.runtime.plans import changed, four_types, plan_of, topology_of
from tests.optplan.runtime.reference import this_rank


def _read_and_write(folder):
    rank, chunk, base.CHUNK_VALUES = this_rank(), base.CHUNK_VALUES, 40
    plans = (
        four_types(4),
        four_types(4, replicas=2),
        changed(four_types(4), topology_of(4), compute_kernel="key_value", cache_load_factor=0.5),
    )
    for plan in plans:
        embeddings = ShardedEmbeddings(plan, 0.1, storage_dir=folder)
        sum(embeddings(Batch.from_bags({name: [[rank]] for name in plan})).values()).sum().backward()
        for table in plan.job.tables:
            whole, ids = embeddings.full_weight(table.name), [7, rank, 7, 0][:rank]
            assert torch.equal(embeddings.read_rows(table.name, ids), whole[ids])
            embeddings.write_rows(
                table.name, [rank, 6, 6], torch.tensor([[rank], [8], [9 + rank]]).expand(3, table.dim)
            )
            whole[[0, 1, 2, 3, 6]] = torch.tensor([[0.0], [1], [2], [3], [12]])
            assert torch.equal(embeddings.full_weight(table.name), whole)
            with pytest.raises(InvalidInput, match="id -1 is outside"):
                embeddings.read_rows(table.name, [rank - 1])
        embeddings.close()
    base.CHUNK_VALUES = chunk


def test_ranks_read_and_write_their_own_ids_under_any_plan(on_ranks, tmp_path):
    on_ranks(4, _read_and_write, tmp_path)


def _write_raw_ids():
    for kind in ("row_wise", "column_wise"):
        plan = plan_of(2, [Table("t", 40, 8, ids="raw")], kind, seed=1)
        embeddings = ShardedEmbeddings(plan, 0.1, per_table={"t": TableSettings(admit_after=5)})
        ids, values = torch.tensor([-(2**63), 2**63 - 1, 5]), torch.arange(24.0).view(3, 8)
        embeddings.write_rows("t", ids, values)
        assert torch.equal(embeddings(Batch.from_bags({"t": ids[:, None].tolist()}))["t"], values)
        with pytest.raises(InvalidInput, match="give the table more rows"):
            embeddings.write_rows("t", range(41), torch.ones(41, 8))
        assert embeddings.id_stats("t").used == 3 and torch.equal(embeddings.read_rows("t", ids), values)


def test_written_raw_ids_are_admitted_all_or_none(on_ranks):
    on_ranks(2, _write_raw_ids)


def test_written_raw_ids_evict_none_that_a_step_needs():
    embeddings = ShardedEmbeddings(plan_of(1, [Table("t", 2, 8, ids="raw")], "table_wise"), 0.1)
    output = embeddings(Batch.from_bags({"t": [[1]]}))["t"]
    for each in (2, 3):
        embeddings.write_rows("t", [each], torch.ones(1, 8))
    with pytest.raises(InvalidInput, match="room for 1"):
        embeddings.write_rows("t", [4, 5], torch.ones(2, 8))
    assert torch.equal(embeddings.read_rows("t", [1, 2, 3]), torch.cat([output, torch.zeros(1, 8), torch.ones(1, 8)]))


def test_written_rows_are_quantised_and_bad_ones_refused():
    embeddings = ShardedEmbeddings(plan_of(1, [Table("t", 5, 8, dtype="int8")], "table_wise", inference=True))
    values = torch.linspace(-1, 1, 16).view(2, 8)
    embeddings.write_rows("t", [4, 1], values)
    torch.testing.assert_close(embeddings.read_rows("t", [4, 1]), values, atol=0.005, rtol=0)
    for ids, given, message in [([1.5], values[:1], "integers"), ([1], values, "1 x 8"), ([1], "x", "numbers")]:
        with pytest.raises(InvalidInput, match=message):
            embeddings.write_rows("t", ids, given)


def test_a_table_that_has_grown_loads_if_it_is_told_to(tmp_path):
    small, large = (
        ShardedEmbeddings(plan_of(1, [Table("t", rows, 8)], "column_wise", optimizer="rowwise_adagrad"), 0.1)
        for rows in (5, 9)
    )
    small(Batch.from_bags({"t": [[0, 4]]}))["t"].sum().backward()
    small.save(tmp_path)
    first = large.full_weight("t")
    with pytest.raises(InvalidInput, match="grow=True"):
        large.load(tmp_path)
    large.load(tmp_path, grow=True)
    assert torch.equal(large.full_weight("t"), torch.cat([small.full_weight("t"), first[5:]]))
    sums = large.full_optimizer_state("t")["sum"]
    assert torch.equal(sums[:5], small.full_optimizer_state("t")["sum"]) and not sums[5:].any()
    large.save(tmp_path)
    with pytest.raises(InvalidInput, match="shape"):
        small.load(tmp_path, grow=True)
