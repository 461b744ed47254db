"""A base with its deltas is a fresh full version, under every plan."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from optplan import InvalidInput, PlanMismatch, ShardingType, Table
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.lookups import touched
from optplan.runtime.publish import selection
from optplan.runtime.publish.gaps import decode_gaps, encode_gaps
from optplan.serving import Tables
from tests.optplan.runtime.plans import assorted_tables, batch_of, changed, plan_of, random_weights
from tests.optplan.runtime.reference import this_rank
from tests.optplan.serving.jobs import (
    DTYPES,
    PAIR,
    assert_as_fresh,
    assert_same,
    contents,
    digests,
    newest,
    rows_in,
    step_on,
    train,
    trainer,
)

WIDE = [Table("wide", 90, 16), Table("odd", 70, 10, dtype="fp16", pooling="mean", feature_names=["a", "b"])]


def follow(plan, folder, dtypes, room):
    """Files are small, so that there are several rounds."""
    with patch.object(selection, "FILE_VALUES", 800), patch.object(touched, "LEAST_ROOM", room):
        embeddings = ShardedEmbeddings(plan, 0.1, weights=random_weights(plan.job.tables))
        assert [embeddings.publish(folder / dtype, dtype) for dtype in dtypes] == [1] * len(dtypes)
        servers = [Tables(folder / dtype) for dtype in dtypes]
        for step in range(3):
            train(embeddings, step)
            for dtype in dtypes[step % 2 :]:
                embeddings.publish(folder / dtype, dtype)
                assert not newest(folder / dtype).is_full
        for served in servers:
            served.refresh()
            assert_as_fresh(embeddings, served, folder / "fresh")


@pytest.mark.parametrize("kind", ShardingType)
def test_every_sharding_type_and_data_type(on_ranks, tmp_path, kind):
    ranks = 4 if kind is ShardingType.GRID_SHARD else 2
    on_ranks(ranks, follow, plan_of(ranks, WIDE, kind, optimizer="adam"), tmp_path, DTYPES, 10)


@pytest.mark.parametrize(("ranks", "options"), [(2, {"distinct": 0.5}), (4, {"replicas": 2, "sync_every": 3})])
def test_assorted_tables_distinct_rows_and_replicas(on_ranks, tmp_path, ranks, options):
    on_ranks(ranks, follow, plan_of(ranks, assorted_tables(), seed=ranks, **options), tmp_path, ["fp32"], 2**20)


def write_and_publish(plan, folder):
    with patch.object(selection, "FILE_VALUES", 400):
        embeddings = ShardedEmbeddings(plan, weights=random_weights(WIDE))
        embeddings.publish(folder, "int4")
        for table in WIDE:
            embeddings.write_rows(table.name, torch.arange(3, 70, 2), torch.arange(34.0 * table.dim).view(34, -1))
        embeddings.publish(folder, "int4")


def test_the_files_do_not_depend_on_the_plan(on_ranks, tmp_path):
    write_and_publish(plan_of(1, WIDE, "table_wise"), tmp_path / "one")
    assert len(digests(tmp_path / "one")) > 6 and rows_in(tmp_path / "one") == 68
    for kind in ("row_wise", "column_wise", "grid_shard", "data_parallel"):
        on_ranks(4, write_and_publish, plan_of(4, WIDE, kind), tmp_path / kind)
        assert digests(tmp_path / kind) == digests(tmp_path / "one")


def reshard_load_and_resume(plans, folder):
    embeddings, live = ShardedEmbeddings(plans[0], 0.1), folder / "live"
    embeddings.publish(live, "fp32")
    served = Tables(live)
    for action in ("save", "reshard", "load", "load_state_dict", "resume"):
        train(embeddings, len(action))
        if action == "resume":
            embeddings = ShardedEmbeddings(plans[0], 0.1)
        if action == "load_state_dict":
            embeddings.load_state_dict(ShardedEmbeddings(plans[1], seed=5).state_dict())
        elif action == "reshard":
            embeddings.reshard(plans[1])
        else:
            (embeddings.save if action == "save" else embeddings.load)(folder / "checkpoint")
        for step in range(2):
            train(embeddings, step)
            assert embeddings.publish(live, "fp32") == served.refresh() == served.version
            assert newest(live).is_full == (action != "save" and not step)
        assert_as_fresh(embeddings, served, folder / "fresh")


def test_a_server_follows_a_reshard_a_load_and_a_resume(on_ranks, tmp_path):
    on_ranks(2, reshard_load_and_resume, [plan_of(2, WIDE, kind) for kind in ("row_wise", "column_wise")], tmp_path)


def test_rows_on_a_disk(tmp_path):
    plan = changed(plan_of(1, PAIR, "table_wise"), compute_kernel="key_value", cache_load_factor=0.2)
    embeddings = ShardedEmbeddings(plan, 0.1, storage_dir=tmp_path)
    for step in range(3):
        embeddings.publish(tmp_path / "live", "fp32")
        step_on(embeddings, user=[step, 50], item=[7])
    embeddings.publish(tmp_path / "live", "fp32")
    assert rows_in(tmp_path / "live") == 3
    assert_same(contents(Tables(tmp_path / "live")), {t.name: embeddings.full_weight(t.name) for t in PAIR[::-1]})


def test_a_delta_has_only_what_was_stepped_and_nothing_is_recorded_before(tmp_path):
    embeddings = ShardedEmbeddings(plan_of(1, PAIR, "table_wise"))
    optimizer = torch.optim.SGD(embeddings.parameters(), lr=0.1)
    assert not embeddings._runner.records
    embeddings.publish(tmp_path)
    step_on(embeddings, user=[1, 1, 299], item=[0])
    embeddings.publish(tmp_path)
    assert rows_in(tmp_path) == 0
    optimizer.step()
    embeddings.publish(tmp_path)
    assert rows_in(tmp_path) == 3
    embeddings.publish(tmp_path, "fp16")
    assert newest(tmp_path).is_full and rows_in(tmp_path) == 500


@pytest.mark.parametrize("dim", [1, 10, 64])
def test_a_version_is_little_more_than_its_packed_rows(tmp_path, dim):
    (embeddings := trainer([Table("t", 10_000, dim)])).publish(tmp_path)
    assert 1 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) / (10_000 * (dim + 4)) < 1.02
    step_on(embeddings, t=list(range(0, 10_000, 10)))
    embeddings.publish(tmp_path)
    assert 0 < newest(tmp_path).bytes - 1000 * (dim + 4 + 1) < 200


def test_ids_are_written_as_gaps():
    assert encode_gaps(np.array([5, 305])).tolist() == [5, 0xAC, 0x02]
    rng = np.random.default_rng(0)
    some = np.unique(rng.integers(-(2**63), 2**63, 1000) >> rng.integers(0, 64, 1000))
    for ids in (some, np.array([-(2**63), 2**63 - 1]), np.array([0])):
        assert np.array_equal(decode_gaps(encode_gaps(ids)), ids)


@pytest.mark.parametrize(("dtype", "value"), [("fp32", torch.nan), ("fp16", 7e4), ("int8", -torch.inf), ("int4", 1e5)])
def test_a_weight_that_cannot_be_stored_is_named(tmp_path, dtype, value):
    weights = random_weights(PAIR)
    weights["item"][17, 3] = value
    with pytest.raises(InvalidInput, match=f"table 'item' as {dtype}: the row of id 17 has the value"):
        ShardedEmbeddings(plan_of(1, PAIR), weights=weights).publish(tmp_path, dtype)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("given", [{"dtype": "int3"}, {"keep": 0}, {"full": "yes"}, {"dense": {"step": 3}}])
def test_bad_arguments(tmp_path, given):
    with pytest.raises(InvalidInput, match=r"dtype|keep|full|'step'"):
        trainer().publish(tmp_path / "new", **given)
    assert not list(tmp_path.iterdir())


def serve_sharded(kind, folder):
    """Column shards keep their rows' scales, so they give what whole tables do."""
    embeddings = ShardedEmbeddings(plan_of(2, WIDE, "row_wise"), 0.1, weights=random_weights(WIDE))

    def server(dtype, rows=0):
        tables = [
            Table(t.name, t.rows + rows, t.dim, dtype=dtype, pooling=t.pooling, feature_names=t.feature_names)
            for t in WIDE
        ]
        return ShardedEmbeddings(plan_of(2, tables, kind, inference=True))

    cases = [(server(dtype), given, dtype) for given, dtype in [*zip(DTYPES, DTYPES, strict=True), ("fp32", "int8")]]
    for step in range(3):
        train(embeddings, step)
        for dtype in DTYPES:
            embeddings.publish(folder / dtype, dtype, dense={"step": torch.tensor(step)})
        for sharded, given, dtype in cases if step else ():
            assert sharded.refresh(folder / given) == sharded.version == step + 1 == sharded.dense["step"] + 1
            assert_same(
                {t.name: sharded.full_weight(t.name).float() for t in WIDE[::-1]},
                contents(Tables(folder / dtype)),
                1e-6,
            )
            assert_same(sharded(batch := batch_of(WIDE, this_rank())), Tables(folder / dtype)(batch), 1e-5)
    for wrong, message in ((server("int4"), "round it twice"), (server("int8", 1), "has rows=70, but the plan has 71")):
        with pytest.raises(PlanMismatch, match=message):
            wrong.refresh(folder / "int8")
    with pytest.raises(InvalidInput, match="inference=True"):
        embeddings.refresh(folder / "int8")

    sharded, before = cases[2][0], cases[2][0].full_weight("wide")
    train(embeddings, 0, Batch.from_bags({"wide": [[0, 89]], "a": [[]], "b": [[]]}))
    with patch.object(selection, "FILE_VALUES", 16):
        embeddings.publish(folder / "int8")
    if this_rank() == 0:
        (folder / "int8/version-00000004/rows-000001.safetensors").unlink()
    with pytest.raises(InvalidInput, match="rows-000001"):
        sharded.refresh(folder / "int8")
    assert sharded.version == 3 and torch.equal(sharded.full_weight("wide"), before)


@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "data_parallel"])
def test_an_inference_plan_refreshes_from_the_same_folder(on_ranks, tmp_path, kind):
    on_ranks(2, serve_sharded, kind, tmp_path)
