"""Every kind of module gives the same outputs under our planner as under TorchRec's, step after step."""

import os
import random
from unittest import mock

import pytest

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torchrec.distributed import embedding_tower_sharding  # noqa: E402
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology  # noqa: E402
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator  # noqa: E402
from torchrec.distributed.types import CacheParams  # noqa: E402

from optplan.models.encoding.encoding import place_split  # noqa: E402
from optplan.models.sharding.legality import check_legal  # noqa: E402
from optplan.runtime.launch import LocalRanks  # noqa: E402
from optplan.torchrec import OptimalShardingPlanner  # noqa: E402
from optplan.torchrec.reading.safe_options import first_fault  # noqa: E402
from tests.optplan.torchrec.module_kinds import FBGEMM_LEARNING_RATE, KINDS, ROWS, Mixed  # noqa: E402
from tests.optplan.torchrec.small_models import QUICK, statistics  # noqa: E402
from tests.optplan.torchrec.training import random_features, shard_like  # noqa: E402

BATCH_SIZE = 512


class OwnRules(EmbeddingEnumerator):
    def enumerate(self, module, sharders):
        return super().enumerate(module, sharders)


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(4) as pool:
        yield pool


def on_the_cpu(device_ids, **arguments):
    """TorchRec gives a tower's interaction a device, which torch takes only for a GPU."""
    return torch.nn.parallel.DistributedDataParallel(**arguments)


def outputs_under(plan, kinds, seed):
    torch.manual_seed(0)
    weights, model = Mixed(kinds, seed, "cpu").state_dict(), Mixed(kinds, seed)
    weights = {name: weight.uniform_(-1, 1) for name, weight in weights.items() if name.endswith(".weight")}
    with mock.patch.object(embedding_tower_sharding, "DistributedDataParallel", on_the_cpu):
        sharded = shard_like(model, plan, model.sharders(), weights)
    outputs = []
    for step in range(2):
        torch.manual_seed(step)  # a managed-collision module starts evicted rows afresh
        outputs.append(sharded(random_features(model.features, 4, 10 * step + dist.get_rank(), weighted=True)))
        sum((each.sin() * torch.arange(len(each)).cos()).sum() for each in outputs[-1].values()).backward()
        for name, weight in sharded.named_parameters():
            if weight.grad is not None and not name.endswith("scale"):  # a table that is not fused
                weight.data -= FBGEMM_LEARNING_RATE * weight.grad
    return outputs


def under_both_planners(kinds, seed):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    model, topology = Mixed(kinds, seed), Topology(4, "cpu", local_world_size=2)
    stock = EmbeddingShardingPlanner(topology, BATCH_SIZE, constraints=model.constraints_for_torchrec())
    cost_model = ["hardware", "torchrec"][seed % 2]
    planner = OptimalShardingPlanner(
        topology, BATCH_SIZE, constraints=model.constraints, cost_model=cost_model, **QUICK
    )
    ours, theirs = (
        outputs_under(each.collective_plan(model, model.sharders()), kinds, seed) for each in (planner, stock)
    )
    steps = list(zip(ours, theirs, strict=True))
    differences = {kind: max((a[kind] - b[kind]).abs().max().item() for a, b in steps) for kind in kinds}
    return differences, planner.last_plan, str(planner.last_plan.explain(next(iter(planner.last_plan))))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 2))))
@pytest.mark.parametrize(
    "kinds",
    [[kind for kind in KINDS if kind != "towers"], ["towers", "tower", "weighted_bags"]],
    ids=["others", "towers"],
)
def test_every_kind_of_module_gives_the_outputs_that_it_has_under_torchrecs_plan(ranks, kinds, seed):
    results = ranks.run(under_both_planners, kinds, seed, timeout=120)

    for differences, plan, explanation in results:
        assert {kind: difference for kind, difference in differences.items() if difference > 1e-4} == {}
        assert plan.report.solver == "greedy"
        assert explanation == results[0][2]
        assert "not saved with it" not in explanation


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 4))))
def test_every_candidate_that_an_enumerator_offers_is_legal_and_safe(seed):
    rng = random.Random(seed)
    model = Mixed(rng.sample(sorted(KINDS), 3), seed)
    topology = Topology(rng.choice([2, 4]), rng.choice(["cpu", "cuda"]), local_world_size=2)
    for name, given in model.constraints.items():
        if name.startswith("managed") and topology.compute_device == "cpu":
            given.compute_kernels = ["fused"]  # TorchRec's estimator fails on the others there
        given.min_partition = rng.choice([None, None, 8, 100, 512])
        given.cache_params = rng.choice([None, CacheParams(load_factor=0.3), CacheParams(stats=statistics(ROWS, 20))])
    enumerator = rng.choice([EmbeddingEnumerator, OwnRules])(topology, BATCH_SIZE, model.constraints)
    planner = OptimalShardingPlanner(topology, enumerator=enumerator, **QUICK)

    planner.plan(model, model.sharders())

    plan, costs = planner.last_plan, planner.last_plan.costs
    assert plan.report.solver == "greedy"
    for index, (table, splits) in enumerate(zip(plan.job.tables, costs.splits(), strict=True)):
        first_rank = (plan.job.constraints_of(table.name).ranks or [0])[0]
        for split in splits:
            placement = place_split(plan.job, index, split, [first_rank] * (table.dim // split.width))
            alone = plan.job.but(tables=(table,), table_index={table.name: 0})
            check_legal(alone, [placement], other_kernels=True)
            assert first_fault([costs._tables[table.name]], alone, {table.name: placement}) is None
