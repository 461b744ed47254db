"""The order of a `KeyedTensor`'s keys, against TorchRec's own sharded modules."""

import random
import warnings
from unittest.mock import patch

import pytest

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints  # noqa: E402
from torchrec.distributed.planner import Topology as TorchRecTopology  # noqa: E402
from torchrec.distributed.types import ShardingEnv  # noqa: E402

from optplan import InvalidInput, Placement, Plan, ShardingType, Table, Topology, optimize  # noqa: E402
from optplan.models.sharding.splits import make_shards, span_of  # noqa: E402
from optplan.result.key_order import in_key_order, seats_of  # noqa: E402
from optplan.torchrec import CheckpointWarning, OptimalShardingPlanner, to_sharding_plan  # noqa: E402

QUICK = {"solver": "greedy", "work_limit": 0.05}
HOSTS = Topology(4, local_world_size=2)


def collection_of(tables):
    configs = [
        torchrec.EmbeddingBagConfig(
            name=table.name,
            num_embeddings=table.rows,
            embedding_dim=table.dim,
            feature_names=[table.name],
            data_type=torchrec.DataType[table.dtype.name],
        )
        for table in tables
    ]
    return torch.nn.ModuleDict({"bags": torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))})


def keys_under(sharding_plan, model, topology):
    """What TorchRec's shardings name their outputs, in the order in which it joins them. No rank is started."""
    bags, plan = model["bags"], sharding_plan.plan["bags"]
    by_type = ShardedEmbeddingBagCollection.create_grouped_sharding_infos(bags, plan, "embedding_bags.", None)
    env, local = ShardingEnv.from_local(topology.world_size, 0), topology.local_world_size
    names = []
    for infos in by_type.values():
        module = "torchrec.distributed.sharding." + (
            "grid" if "grid" in infos[0].param_sharding.sharding_type else "twrw"
        )
        with (
            patch(f"{module}_sharding.intra_and_cross_node_pg", return_value=(None, None)),
            patch(f"{module}_sharding.get_local_size", return_value=local),
            patch("torch.distributed.get_backend"),
        ):
            sharding = ShardedEmbeddingBagCollection.create_embedding_bag_sharding(
                infos, env, torch.device("meta"), permute_embeddings=True
            )
        names += sharding.embedding_names()
    return names


def random_plan(seed):
    rng = random.Random(seed)
    tables = [
        Table(name, 1000, 64, pooling_factors=rng.choice([1, 50]), dtype=rng.choice(["fp32", "fp32", "fp16"]))
        for name in rng.sample("abcdefgh", 8)
    ]
    placements, kinds = [], rng.sample(list(ShardingType), 3)
    for table in tables:
        kind = rng.choice(kinds)
        places = range(0, 2 if kind is ShardingType.TABLE_COLUMN_WISE else 4, span_of(kind, HOSTS))
        shards = make_shards(table, kind, HOSTS, rng.sample(places, 2 if kind.splits_columns else 1))
        placements.append(Placement(table.name, kind, "dense" if kind == "data_parallel" else "fused", shards))
    return tables, Plan.from_placements(HOSTS, tables, placements, runtime="torchrec", optimizer="sgd")


@pytest.mark.parametrize("seed", range(12))
def test_the_order_is_torchrecs_and_keep_layout_keeps_it(seed):
    tables, previous = random_plan(seed)
    model, declared = collection_of(tables), [table.name for table in tables]
    before = keys_under(to_sharding_plan(previous, model), model, HOSTS)
    assert in_key_order(seats_of(previous.job, previous.placements), previous.job, declared) == before

    topology = Topology(8, local_world_size=4) if seed % 2 else HOSTS
    options = {"optimizer": "sgd", "previous": previous, "keep_layout": True, **QUICK}
    kept = optimize(topology, tables, runtime="torchrec", **options)
    assert keys_under(to_sharding_plan(kept, model), model, topology) == before

    for_shard = optimize(topology, tables, **options)
    assert in_key_order(for_shard.key_order, for_shard.job, declared) == before


def test_the_order_goes_with_the_plan_through_files_stores_and_replans(tmp_path):
    tables, previous = random_plan(0)
    options = {"optimizer": "sgd", "store": tmp_path / "plans.db", **QUICK}
    plan = optimize(HOSTS, tables, previous=previous, **options)
    plan.save(tmp_path / "plan.json")
    later = optimize(Topology(2), tables, previous=Plan.load(tmp_path / "plan.json"), **QUICK)
    restart = optimize(HOSTS, tables, **options)
    assert plan.key_order == later.key_order == restart.key_order == seats_of(previous.job, previous.placements)
    assert optimize(HOSTS, tables, previous=previous, features_by_name=True, **QUICK).key_order is None


def test_the_drop_in_keeps_it_or_warns_and_says_what_it_costs(capsys):
    tables = [Table(name, 10**5, 64) for name in "abc"]
    model, sharders = collection_of(tables), [EmbeddingBagCollectionSharder()]
    topology = TorchRecTopology(world_size=2, compute_device="cuda")
    whole = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in "abc"}
    previous = EmbeddingShardingPlanner(topology, constraints=whole).plan(model, sharders)
    busy = {name: ParameterConstraints(pooling_factors=[300.0 if name != "b" else 2.0]) for name in "abc"}

    def keys(**options):
        planner = OptimalShardingPlanner(topology, 4096, constraints=busy, previous=previous, **QUICK, **options)
        return keys_under(planner.plan(model, sharders), model, Topology(2))

    assert keys(keep_layout=True) == keys_under(previous, model, Topology(2)) == ["a", "c", "b"]
    assert "features_by_name=True would give" in capsys.readouterr().out
    with warnings.catch_warnings(action="error", category=CheckpointWarning):
        assert keys(keep_layout=True, features_by_name=True) != ["a", "c", "b"]
    with pytest.warns(CheckpointWarning, match="reorders the keys"):
        keys()


def test_too_few_ranks_for_the_order_is_an_error_that_says_what_to_do():
    tables = [Table(name, 1000, 64) for name in "abcd"]
    placements = [Placement(t.name, "table_wise", "fused", [(3 - i, (0, 0), (1000, 64))]) for i, t in enumerate(tables)]
    previous = Plan.from_placements(HOSTS, tables, placements, runtime="torchrec")
    with pytest.raises(InvalidInput, match=r"need 4 places, and there are 2.*features_by_name=True"):
        optimize(Topology(2), tables, runtime="torchrec", previous=previous, keep_layout=True, **QUICK)
