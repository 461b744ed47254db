"""Every shape that we export trains in DistributedModelParallel as it does unsharded; those we refuse do not."""

import os
import random
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest

from optplan import InvalidInput, Placement, Plan, ShardingType, Table, Topology
from optplan.models.sharding.splits import make_shards, row_shards, span_of

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torchrec.distributed import model_parallel  # noqa: E402

from optplan.models.sharding.torchrec_shapes import DIVIDED_LATER, Collection  # noqa: E402
from optplan.runtime.launch import LocalRanks  # noqa: E402
from optplan.torchrec import JobModel, dmp_collection_arguments, to_sharding_plan  # noqa: E402
from tests.optplan.torchrec.training import largest_difference, random_features, shard_like, train  # noqa: E402

TOPOLOGY = Topology(4, local_world_size=2, device="cpu", ssd="1 GiB")
SEQUENCE_TYPES = ["table_wise", "column_wise", "row_wise", "data_parallel"]


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(TOPOLOGY.world_size) as pool:
        yield pool


def random_plan(seed):
    """Column pieces land anywhere: out of order, or several on one rank or host."""
    rng = random.Random(seed)
    tables, placements, sequence_pieces = [], [], rng.choice([1, 2, 4])
    for index in range(14):
        pooling = rng.choice(["sum", "sum", "mean", "none"])
        features = [f"f{index}_{n}" for n in range(rng.randint(1, 2))] + [f"shared_{pooling}"] * (rng.random() < 0.3)
        dim = 16 if pooling == "none" else rng.choice([4, 16, 24])
        weighted = pooling == "sum" and rng.random() < 0.3
        table = Table(
            f"t{index}", rng.choice([1, 3, 50]), dim, feature_names=features, pooling=pooling, weighted=weighted
        )
        types = SEQUENCE_TYPES if table.is_sequence else ShardingType
        types = [kind for kind in map(ShardingType, types) if not Collection([], 6, TOPOLOGY).type_fault(table, kind)]
        kind = rng.choice([kind for kind in types if pooling != "mean" or kind not in DIVIDED_LATER])
        counts = [sequence_pieces] if table.is_sequence else [n for n in (1, 2, 3, 4) if dim % (4 * n) == 0]
        pieces = rng.choice(counts) if kind.splits_columns else 1
        places = rng.choice([[0, 1], [2, 3]]) if kind == "table_column_wise" else range(0, 4, span_of(kind, TOPOLOGY))
        shards = make_shards(table, kind, TOPOLOGY, rng.choices(places, k=pieces))
        tables.append(table)
        placements.append(Placement(table.name, kind, "dense" if kind == "data_parallel" else "fused", shards))
    return Plan.from_placements(TOPOLOGY, tables, placements, optimizer="sgd")


def plan_of(*choices, kernel="fused"):
    """Each choice is a table, its sharding type, and its shards or where its pieces start."""
    placements = []
    for table, kind, where in choices:
        shards = make_shards(table, ShardingType(kind), TOPOLOGY, where) if isinstance(where, list) else where
        placements.append(Placement(table.name, kind, "dense" if kind == "data_parallel" else kernel, shards))
    return Plan.from_placements(TOPOLOGY, [table for table, _, _ in choices], placements, optimizer="sgd")


def loss_of(model, features):
    outputs = model(features)
    if dist.is_initialized():
        outputs = {key: output.wait() if hasattr(output, "wait") else output for key, output in outputs.items()}
    vectors = {}
    for key, output in outputs.items():
        for feature, values in (output if isinstance(output, dict) else output.to_dict()).items():
            vectors[key, feature] = values.values() if isinstance(output, dict) else values
    # Each column counts differently, so that columns out of order show.
    return sum((vectors[key].sin() * torch.arange(1, vectors[key].shape[1] + 1)).sum() for key in sorted(vectors)) / 50


def error_against_unsharded(plan, refuse_faults=True):
    os.environ["LOCAL_WORLD_SIZE"] = str(TOPOLOGY.local_world_size)
    rows = {}
    for table in plan.job.tables:
        rows |= {feature: min(table.rows, rows.get(feature, table.rows)) for feature in table.feature_names}
    batches = [[random_features(rows, 6, seed=10 * step + rank, weighted=True) for rank in range(4)] for step in (0, 1)]
    torch.manual_seed(0)
    unsharded = JobModel(plan.job, learning_rate=0.1).to_empty(device="cpu")
    for weight in unsharded.parameters():
        torch.nn.init.uniform_(weight, -1, 1)
    model = JobModel(plan.job, learning_rate=0.1)
    with nullcontext() if refuse_faults else mock.patch.object(Collection, "first_fault", return_value=None):
        sharded = shard_like(model, to_sharding_plan(plan, model), model.sharders(), unsharded.state_dict())
    return largest_difference(train(sharded, batches, loss_of), train(unsharded, batches, loss_of))


@pytest.mark.parametrize("seed", range(6))
def test_exported_plans_train_as_the_unsharded_model_does(ranks, seed):
    assert max(ranks.run(error_against_unsharded, random_plan(seed), timeout=60)) < 1e-4


SUM, MEAN, ODD, ONE_ROW = (
    Table("sum", 50, 8),
    Table("mean", 50, 8, pooling="mean"),
    Table("odd", 50, 10),
    Table("one", 1, 4),
)
SEQUENCES = [Table(name, 50, 8, pooling="none") for name in "ab"]
VARIABLE = Table("variable", 50, 8, batch_sizes=[3, 6])
SHARERS = [Table(name, 50, 8, feature_names="shared") for name in "ab"]
RUNS = {
    "an unpadded replica": [(ODD, "data_parallel", [0])],
    "a row-wise mean among row splits": [(MEAN, "row_wise", [0]), (SUM, "table_row_wise", [2])],
}
WRONG_NUMBERS = {
    "instead of taking one mean": [(MEAN, "grid_shard", [0, 2])],
    "uneven": [(SUM, "row_wise", row_shards(SUM, range(4), [20, 15, 10, 5]))],
    "neither row-wise nor": [(MEAN, "row_wise", [0]), (SUM, "table_wise", [1])],
    "share a feature": [(MEAN, "row_wise", [0]), *((table, "row_wise", [0]) for table in SHARERS)],
    "leave a shard empty": [(ONE_ROW, "row_wise", [0]), (SUM, "row_wise", [0])],
}
CRASHES = {
    "multiple of 4, not 10": plan_of((ODD, "table_wise", [0])),
    "some ranks have none": plan_of((SUM, "row_wise", row_shards(SUM, [1, 2], [25, 25]))),
    "optplan's own row cache": plan_of((SUM, "table_wise", [0]), kernel="key_value"),
    "neither sequences": plan_of((SEQUENCES[0], "data_parallel", [0])),
    "nor variable batches": plan_of((VARIABLE, "table_wise", [0]), (SUM, "data_parallel", [0])),
    "grid does not take variable": plan_of((VARIABLE, "grid_shard", [0])),
    "one width": plan_of((SEQUENCES[0], "column_wise", [0]), (SEQUENCES[1], "column_wise", [0, 1])),
}


@pytest.mark.parametrize("case", RUNS)
def test_the_neighbours_of_refused_shapes_run(ranks, case):
    assert max(ranks.run(error_against_unsharded, plan_of(*RUNS[case]), timeout=60)) < 1e-4


@pytest.mark.parametrize("reason", WRONG_NUMBERS)
def test_shapes_for_which_torchrec_gives_wrong_numbers_are_refused(ranks, reason):
    plan = plan_of(*WRONG_NUMBERS[reason])

    assert max(ranks.run(error_against_unsharded, plan, False, timeout=60)) > 1e-3
    with pytest.raises(InvalidInput, match=reason):
        to_sharding_plan(plan, JobModel(plan.job))


@pytest.mark.parametrize("reason", CRASHES)
def test_shapes_that_torchrec_cannot_run_are_refused(reason):
    with pytest.raises(InvalidInput, match=reason):
        to_sharding_plan(CRASHES[reason], JobModel(CRASHES[reason].job))


@contextmanager
def dmp_collection_on_the_cpu():
    """It asserts a GPU and gives each shard's device an index. All else that it does here runs on a CPU."""
    construct, remote_device = model_parallel.DMPCollection.__init__, model_parallel._remote_device
    code = construct.__code__
    construct.__code__ = code.replace(co_consts=tuple("cpu" if each == "mtia" else each for each in code.co_consts))
    with mock.patch.object(model_parallel, "_remote_device", lambda name: remote_device(name.rpartition(":")[0])):
        yield
    construct.__code__ = code


def with_replicas(plan):
    """Returns this rank's shards, its loss and the unsharded one, and its weights before and after an averaging."""
    os.environ["LOCAL_WORLD_SIZE"] = str(TOPOLOGY.local_world_size)
    torch.manual_seed(0)
    unsharded, model = JobModel(plan.job).to_empty(device="cpu"), JobModel(plan.job)
    weights = {name: weight.uniform_(-1, 1) for name, weight in unsharded.state_dict().items()}
    arguments = dmp_collection_arguments(plan) | {"plan": to_sharding_plan(plan, model), "global_pg": dist.group.WORLD}
    with dmp_collection_on_the_cpu():
        sharded = model_parallel.DMPCollection(model, torch.device("cpu"), **arguments)
    parts = {}
    for name, tensor in sharded.state_dict().items():
        local = tensor.to_local()
        for part, (row, column) in zip(local.local_shards(), local.local_offsets(), strict=False):
            if part.numel():
                part.detach().copy_(weights[name][row : row + len(part), column : column + part.shape[1]])
                parts[name.split(".")[-2], row, column] = part.detach()
    features = random_features({table.name: table.rows for table in plan.job.tables}, 6, seed=dist.get_rank())
    loss = loss_of(sharded, features)
    loss.backward()
    before = {key: part.clone() for key, part in parts.items()}
    sharded.sync(include_optimizer_state=False)
    return (loss.item(), loss_of(unsharded, features).item()), before, parts


def test_a_plan_with_replicas_runs_in_dmp_collection_on_consecutive_ranks(ranks):
    tables = [Table(name, 50, 8) for name in "abcd"]
    choices = [("table_wise", [1]), ("column_wise", [1, 0]), ("row_wise", [0]), ("table_row_wise", [0])]
    placements = [
        Placement(table.name, kind, "fused", make_shards(table, ShardingType(kind), TOPOLOGY.replica(2), starts))
        for table, (kind, starts) in zip(tables, choices, strict=True)
    ]
    plan = Plan.from_placements(TOPOLOGY, tables, placements, optimizer="adagrad", replicas=2)

    losses, before, after = zip(*ranks.run(with_replicas, plan, timeout=60), strict=True)

    for rank in range(4):
        held = {(each.table, *shard.offset) for each in placements for shard in each.shards if shard.rank == rank % 2}
        assert set(after[rank]) == held
        assert losses[rank][0] == pytest.approx(losses[rank][1], abs=1e-5)
        for key in held:
            assert not torch.equal(before[rank][key], before[rank ^ 2][key])
            torch.testing.assert_close(after[rank][key], (before[rank][key] + before[rank ^ 2][key]) / 2)
