import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from optplan import Infeasible, InvalidInput, OptplanError, PlanMismatch, ShardingType, Table, Topology
from optplan.runtime import Batch, ShardedEmbeddings, collective_optimize
from optplan.runtime.lookups.initial_weights import initial_rows
from tests.optplan.runtime.plans import assorted_tables, batch_of, plan_of, random_bags, topology_of
from tests.optplan.runtime.reference import SideBySide, all_state, this_rank

TABLES = [Table("a", 10, 4), Table("b", 10, 4)]
ONES = {"a": torch.ones(10, 4), "b": torch.ones(10, 4)}
BATCH = Batch.from_bags({"a": [[1], [2]], "b": [[3], [3]]})


def small(sharding_type="table_wise", **options):
    return ShardedEmbeddings(plan_of(1, TABLES, sharding_type), **{"learning_rate": 1, "weights": ONES} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"c": torch.ones(10, 4)}}, "no table is named 'c'"),
        ({"weights": {"a": torch.ones(4, 10)}}, "table 'a' must be a 10 x 4 tensor"),
        ({"weights": [torch.ones(10, 4)]}, "weights must map"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"eps": 0}, "eps"),
        ({"betas": (0.9, 1)}, "betas"),
        ({"device": "meta"}, "cannot run on meta"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InvalidInput, match=message):
        small(**options)


def test_a_plan_for_several_ranks_needs_them():
    with pytest.raises(InvalidInput, match="for 2 ranks, but there is no process group"):
        ShardedEmbeddings(plan_of(2, TABLES))


def disagree():
    with pytest.raises(PlanMismatch, match="plans differ"):
        ShardedEmbeddings(plan_of(2, TABLES, ["row_wise", "table_wise"][this_rank()]))
    with pytest.raises(InvalidInput, match="learning_rate is 0 on rank 0, but not on rank 1"):
        ShardedEmbeddings(plan_of(2, TABLES), learning_rate=this_rank())
    with pytest.raises(InvalidInput, match="table 'a' must be"):
        ShardedEmbeddings(plan_of(2, TABLES), weights={"a": torch.ones(10, 4 + this_rank())})
    weights = {"a": torch.full((10, 4), 5.0 + this_rank())}
    return ShardedEmbeddings(plan_of(2, TABLES, "data_parallel"), weights=weights).full_weight("a").unique().tolist()


def test_ranks_that_disagree_are_refused_and_replicas_start_equal(on_ranks):
    assert on_ranks(2, disagree) == [[5.0], [5.0]]


def start_from_the_weights_of(giver, plan):
    try:
        embeddings = ShardedEmbeddings(plan, 0.01, weights={"a": ONES["a"]} if this_rank() == giver else None)
    except InvalidInput as error:
        return str(error)
    return embeddings.full_weight("a").unique().tolist()


@pytest.mark.parametrize(
    ("sharding_type", "giver", "lacking"),
    [("table_row_wise", 0, 1), ("data_parallel", 1, 0), ("data_parallel", 0, None), ("table_wise", None, None)],
)
def test_weights_must_reach_every_rank_that_holds_the_table(on_ranks, sharding_type, giver, lacking):
    plan = plan_of(2, TABLES, sharding_type)
    for found in on_ranks(2, start_from_the_weights_of, plan["a"].shards[0].rank if giver is None else giver, plan):
        assert found == [1] if lacking is None else f"'a' has weights on some ranks but none on rank {lacking}" in found


def solve_once():
    tables = TABLES if this_rank() == 0 else None  # only rank 0 solves
    plan = collective_optimize(topology_of(2), tables, solver="greedy", time_limit=1)
    with pytest.raises(Infeasible):
        collective_optimize(Topology(2, device="cpu", ddr=16), tables, solver="greedy", time_limit=1)
    return ShardedEmbeddings(plan, 0.01).plan


def test_rank_0_solves_and_shares_its_plan_or_its_error(on_ranks):
    first, second = on_ranks(2, solve_once)
    assert first == second


def train_in_subgroups():
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][this_rank() % 2]
    embeddings = ShardedEmbeddings(plan_of(2, TABLES, "grid_shard"), 1, weights=ONES, process_group=group)
    (embeddings(BATCH)["a"] * this_rank()).sum().backward()
    return embeddings.full_weight("a")[1, 0].item()


def test_a_process_group_of_some_ranks(on_ranks):
    assert on_ranks(4, train_in_subgroups) == [1 - 1, 1 - 2, 1 - 1, 1 - 2]


def default_weights(plan, seed):
    return all_state(ShardedEmbeddings(plan, 0.01, seed=seed))


def test_default_weights_depend_on_the_seed_and_not_on_the_plan(on_ranks):
    tables = assorted_tables()
    whole = default_weights(plan_of(1, tables, "table_wise"), 0)
    assert_close(on_ranks(2, default_weights, plan_of(2, tables), 0)[1], whole, atol=0, rtol=0)
    assert (default_weights(plan_of(1, tables), 1)["sum"]["weight"] != whole["sum"]["weight"]).all()


def test_default_weights_are_uniform_and_uncorrelated():
    weights = initial_rows(Table("t", 10_000, 64), torch.arange(10_000), range(64), seed=0) * 100
    assert weights.abs().max() <= 1 and weights.mean().abs() < 0.005
    assert_close(weights.var(0), torch.full([64], 1 / 3), atol=0.02, rtol=0)
    assert (weights.T.corrcoef() - torch.eye(64)).abs().max() < 0.05
    assert (weights[1:] * weights[:-1]).mean().abs() < 0.005


@pytest.mark.parametrize("sharding_type", ["table_wise", "data_parallel"])
def test_a_loss_may_use_some_outputs_and_change_them_in_place(sharding_type):
    embeddings = small(sharding_type)
    embeddings(BATCH)["b"].mul_(2).sum().backward()
    assert embeddings.full_weight("b")[3, 0] == 1 - 4
    assert torch.equal(embeddings.full_weight("a"), ONES["a"])


@pytest.mark.parametrize("sharding_type", ["table_wise", "data_parallel"])
def test_one_backward_is_one_step_at_the_rate_of_its_last_forward(sharding_type):
    embeddings = small(sharding_type)
    first = embeddings(BATCH)["a"]
    embeddings.learning_rate = 10
    loss = (first + embeddings(BATCH)["a"]).sum()
    embeddings.learning_rate = 100
    loss.backward()
    assert embeddings.full_weight("a")[1, 0] == 1 - 10 * 2


def test_frozen_tables_stay_as_they_are_while_the_rest_trains():
    embeddings, scale = small().requires_grad_(False), torch.ones((), requires_grad=True)
    (embeddings(BATCH)["a"] * scale).sum().backward()
    assert scale.grad == 8 and torch.equal(embeddings.full_weight("a"), ONES["a"])
    embeddings.requires_grad_()(BATCH)["a"].sum().backward()
    assert embeddings.full_weight("a")[1, 0] == 1 - 1


def use_one_output_on_each_rank(plan):
    embeddings = ShardedEmbeddings(plan, 1, weights=ONES)
    embeddings(BATCH)  # and no backward
    outputs = embeddings(BATCH)
    outputs["ab"[this_rank()]].mul_(2).sum().backward()
    unused = outputs["ba"[this_rank()]].unique().tolist()
    return embeddings.full_weight("a")[1].tolist(), embeddings.full_weight("b")[3].tolist(), unused


@pytest.mark.parametrize("sharding_type", ShardingType)
def test_ranks_may_use_different_outputs(on_ranks, sharding_type):
    plan = plan_of(2, TABLES, sharding_type)
    assert on_ranks(2, use_one_output_on_each_rank, plan) == [([1 - 2 / 2] * 4, [1 - 4 / 2] * 4, [1])] * 2


def test_evaluation_is_not_a_step():
    run = SideBySide(plan_of(1, assorted_tables(), optimizer="adam"))
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            run.embeddings(batch_of(run.tables, seed=5))
        run.train(1)
    run.compare_state()


def test_the_caller_may_reuse_its_tensors_before_backward():
    embeddings, batch = small(), Batch(["a", "b"], torch.tensor([1, 2]).int(), torch.tensor([1, 1]).int())
    output = embeddings(batch)["a"]
    batch.ids.fill_(-1), batch.lengths.fill_(7)
    output.sum().backward()
    assert embeddings.full_weight("a")[:3, 0].tolist() == [1, 0, 1]


def keep_outputs(plan):
    embeddings = ShardedEmbeddings(plan, 0.01, weights={"t": torch.arange(4.0)[:, None].expand(4, 64)})
    outputs = [embeddings(Batch.from_bags({"t": [[row]] * 4096}))["t"][:2] for row in range(4)]
    return [output.unique().tolist() for output in outputs]


@pytest.mark.parametrize("sharding_type", ["table_wise", "column_wise"])
def test_later_steps_do_not_overwrite_outputs_that_are_kept(on_ranks, sharding_type):
    assert on_ranks(2, keep_outputs, plan_of(2, [Table("t", 4, 64)], sharding_type)) == [[[0], [1], [2], [3]]] * 2


def test_weights_may_be_memory_mapped(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40.0).reshape(10, 4))
    embeddings = small(weights={"a": np.load(tmp_path / "a.npy", mmap_mode="r")})
    assert torch.equal(embeddings.full_weight("a"), torch.arange(40.0).view(10, 4))


def train_under_ddp():
    embeddings = ShardedEmbeddings(plan_of(2, TABLES, "table_row_wise"), 1, weights=ONES)
    model = torch.nn.ModuleDict({"sparse": embeddings, "dense": torch.nn.Linear(4, 1, bias=False)})
    model.forward = lambda batch: model["dense"](model["sparse"](batch)["a"])
    torch.nn.init.constant_(model["dense"].weight, 3)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        wrapped(BATCH).sum().backward()
    return embeddings.full_weight("a")[1, 0].item()


def test_distributed_data_parallel_may_wrap_the_tables(on_ranks):
    assert on_ranks(2, train_under_ddp) == [1 - 2 * 3] * 2


def test_memory_is_freed_without_the_garbage_collector():
    gc.collect()
    embeddings = small()
    embeddings(BATCH)["a"].sum().backward()
    embeddings.prefetch(BATCH)
    embeddings(BATCH)
    lookup = weakref.ref(embeddings.lookups[0])
    del embeddings
    assert lookup() is None


def test_a_wrong_name_is_refused_even_without_optimizer_state():
    with pytest.raises(InvalidInput, match="no table is named 'c'"):
        small().full_optimizer_state("c")


def test_a_copy_of_the_model_is_refused_with_the_way_out():
    with pytest.raises(OptplanError, match=r"use save\(\) and load"):
        copy.deepcopy(torch.nn.Sequential(small()))


def test_closed_embeddings_say_so():
    embeddings = small()
    embeddings.close()
    embeddings.close()
    with pytest.raises(OptplanError, match="closed"):
        embeddings(BATCH)


@pytest.mark.parametrize("variable", [False, True])
def test_a_keyed_jagged_tensor_gives_the_same_as_a_batch(variable):
    torchrec = pytest.importorskip("torchrec")
    tables = assorted_tables()
    given = random_bags(tables, seed=4, variable=variable)
    inverse = {name: [len(bags) - 1, 0, 0] for name, bags in given["bags"].items() if bags and variable}
    batch = Batch.from_bags(**given | {"inverse_indices": inverse})
    keyed = torchrec.KeyedJaggedTensor(
        list(batch.features),
        batch.ids,
        batch.weights,
        offsets=torch.ops.fbgemm.asynchronous_complete_cumsum(batch.lengths).int(),
        stride_per_key_per_rank=[[size] for size in batch.batch_sizes] if variable else None,
        inverse_indices=(list(inverse), torch.tensor(list(inverse.values()))) if variable else None,
    )
    embeddings = ShardedEmbeddings(plan_of(1, tables))
    assert len(batch.ids) and bool(inverse) == variable
    assert_close(embeddings(keyed), embeddings(batch), atol=0, rtol=0)
