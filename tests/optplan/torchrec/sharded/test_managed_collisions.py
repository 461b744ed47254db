"""`shard` takes managed collisions as tables of raw ids."""

import copy

import pytest

pytest.importorskip("torchrec")

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

from optplan import Constraints, InvalidInput, PlanMismatch, Table, optimize
from optplan.torchrec import load_checkpoint, profile_batches, save_checkpoint, serve, shard
from tests.optplan.torchrec.sharded.models import QUICK, bags, here

ROWS = 16
IDS = [-5, 0, 2**62, *(index << 40 for index in range(1, ROWS - 3))]


def managed(name, device="cpu", policy=mc_modules.LFU_EvictionPolicy, pooled=True, id_map=None, **options):
    device, remapped = torch.device(device), options.pop("return_remapped_features", False)
    configs = [(EmbeddingBagConfig if pooled else EmbeddingConfig)(ROWS, 8, name, feature_names=[name])]
    id_map = id_map or mc_modules.MCHManagedCollisionModule(ROWS, device, policy(), 1, buckets=2, **options)
    maps = mc_modules.ManagedCollisionCollection({name: id_map}, configs)
    if pooled:
        return ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs, device=device), maps, remapped)
    return ManagedCollisionEmbeddingCollection(EmbeddingCollection(configs, device), maps, remapped)


class Model(nn.Module):
    def __init__(self, device="cpu", **options):
        super().__init__()
        torch.manual_seed(0)
        self.pooled = managed("a", device, **options)
        self.sequences = managed("b", device, mc_modules.LRU_EvictionPolicy, pooled=False)

    def forward(self, features):
        (pooled, _), (sequences, _) = self.pooled(features), self.sequences(features)
        return torch.cat([pooled["a"], sequences["b"].values()], 1)


def keyed(ids, names="ab"):
    values = torch.tensor(list(ids) * len(names))
    return KeyedJaggedTensor(list(names), values, lengths=torch.ones(len(values)).int())


def _carry_over(sharding_type):
    unsharded = Model(input_hash_func=lambda ids, size: ids ^ 1)
    unsharded(keyed(IDS))
    profile, constraints = profile_batches(unsharded, [keyed(IDS)]), {"*": Constraints(sharding_types=[sharding_type])}
    model = shard(copy.deepcopy(unsharded), here(), profile=profile, constraints=constraints, **QUICK)
    expected = unsharded.eval()(keyed(IDS))
    assert torch.equal(model.eval()(keyed(IDS)), expected) and not model(keyed([77])).any()
    assert [model.sharded_tables.id_stats(name).used for name in "ab"] == [len(IDS)] * 2
    optimizer = torch.optim.SGD(model.train().parameters(), 1.0)
    model(keyed(IDS)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.sharded_tables.read_rows("b", IDS), expected[:, 8:] - 1)
    assert model(keyed([77])).all()
    model.sharded_tables.close()


def test_mapped_ids_carry_over_with_their_rows(on_ranks):
    _carry_over("table_wise")
    on_ranks(2, _carry_over, "row_wise")


@pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
def test_each_map_keeps_its_policy_and_what_that_knows():
    model = Model()
    for ids in (IDS, IDS[1:], IDS[1:], IDS[:1]):
        model(keyed(ids))
    model = shard(model, here(), learning_rate=0.1, **QUICK)
    model(keyed([70, 71]))
    gone = [(~model.sharded_tables.read_rows(name, IDS).any(1)).nonzero().ravel().tolist() for name in "ab"]
    assert gone[0] == [0] and len(gone[1]) == 1 and gone[1] != [0]


@pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
def test_a_hashing_map_carries_over_too():
    id_map = HashZchManagedCollisionModule(ROWS, torch.device("cpu"), total_num_buckets=2)
    id_map._hash_zch_identities.data[[3, 9], 0] = torch.tensor([2**50, 6])  # FBGEMM inserts only on CUDA
    model = managed("a", id_map=id_map)
    expected = model._embedding_module.embedding_bags["a"].weight[[3, 9]]
    model = shard(model, here(), **QUICK)
    assert torch.equal(model(keyed([2**50, 6], "a"))[0]["a"], expected)


@pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
def test_a_collection_that_is_not_called_admits_nothing():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.raw = bags("b"), managed("a", "meta")

        def forward(self, features):
            return self.plain(features)

    model = shard(Skipping(), here(), **QUICK)
    model(keyed([1]))
    assert model.sharded_tables.id_stats("a").used == 0


@pytest.mark.filterwarnings("ignore::optplan.torchrec.DefaultTrafficWarning")
def test_the_unsharded_model_serves_what_was_published(tmp_path):
    model = shard(Model("meta"), here(), learning_rate=0.1, **QUICK)
    model(keyed(IDS[:5])).sum().backward()
    model.sharded_tables.publish(tmp_path, dtype="fp32")
    assert torch.equal(serve(Model("meta"), tmp_path)(keyed(IDS)), model.eval()(keyed(IDS)))


def _load_torchrecs_checkpoint(folder):
    def build():
        return nn.Sequential(managed("a", "meta", pooled=False))

    def rows(model, ids):
        return model(keyed(ids, "a"))[0]["a"].values()

    model, fused = build(), {"a": ParameterConstraints(compute_kernels=["fused"])}
    planner = EmbeddingShardingPlanner(Topology(2, "cpu", local_world_size=2), constraints=fused, batch_size=8)
    plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    theirs = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    rows(theirs, IDS[1 + 3 * dist.get_rank() :][:3]).sum().backward()
    save_checkpoint(folder, theirs)
    ours, again = (shard(build(), here(), learning_rate=0.1, **QUICK) for _ in range(2))
    load_checkpoint(folder, ours)
    save_checkpoint(folder, ours)
    load_checkpoint(folder, again)
    assert ours.sharded_tables.id_stats("a").used == 6
    assert torch.equal(rows(again.eval(), IDS[1:7]), rows(theirs.eval(), IDS[1:7]))


def test_a_checkpoint_of_torchrecs_maps_loads(on_ranks, tmp_path):
    on_ranks(2, _load_torchrecs_checkpoint, tmp_path)


def test_what_raw_ids_cannot_stand_for_is_refused():
    model = Model(return_remapped_features=True)
    with pytest.raises(InvalidInput, match=r"'pooled'.*return_remapped_features"):
        shard(model, here(), **QUICK)
    assert type(model.sequences._managed_collision_collection) is mc_modules.ManagedCollisionCollection
    with pytest.raises(PlanMismatch, match="no managed collisions"):
        shard(bags("a"), optimize(here(), [Table("a", 10, 4, ids="raw")], **QUICK))
