"""Distinct rows, a narrow wire and replicas, as far as TorchRec has them."""

import warnings

import pytest

import optplan
from optplan import Constraints, Table

torchrec = pytest.importorskip("torchrec")

import numpy as np  # noqa: E402
import torch  # noqa: E402
from torchrec.distributed import fbgemm_qcomm_codec as codecs  # noqa: E402
from torchrec.distributed.embedding import EmbeddingCollectionSharder  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import ParameterConstraints, Topology  # noqa: E402
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator  # noqa: E402

from optplan.torchrec import (  # noqa: E402
    JobModel,
    OptimalShardingPlanner,
    dmp_collection_arguments,
    profile_batches,
    to_sharding_plan,
)
from tests.optplan.torchrec.small_models import META, QUICK, bags, shardings, traffic  # noqa: E402

ROWS = 1_000_000


def history(zipf, use_index_dedup):
    """A sequence table and a pooled one, with the same 100 ids a sample."""
    random = np.random.default_rng(0)
    ids = torch.tensor(random.zipf(zipf, 25_600) % ROWS if zipf else random.integers(0, ROWS, 25_600))
    batch = torchrec.KeyedJaggedTensor(["seen", "a"], torch.cat([ids, ids % 20]), lengths=torch.full((512,), 100))
    sequences = torchrec.EmbeddingCollection(
        [torchrec.EmbeddingConfig(ROWS, 128, "seen", feature_names=["seen"])], META
    )
    model = torch.nn.ModuleDict({"sequences": sequences, "bags": bags({"a": (ROWS, 128)})})
    sharded = {name: ParameterConstraints(["table_wise", "row_wise"]) for name in ("seen", "a")}
    planner = OptimalShardingPlanner(
        Topology(8, "cuda", local_world_size=4),
        256,
        constraints=sharded,
        profile=profile_batches(model, [batch]),
        **QUICK,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        planner.plan(
            model, [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder(use_index_dedup=use_index_dedup)]
        )
    return planner.last_plan, any("use_index_dedup=True" in str(each.message) for each in caught)


def test_index_dedup_is_priced_where_it_is_on_and_recommended_where_it_would_pay():
    (on, advised_on), (off, advised_off), (_, advised_uniform) = (
        history(1.2, True),
        history(1.2, False),
        history(0, False),
    )

    assert [plan[name].exchange for plan in (on, off) for name in ("seen", "a")] == ["distinct_rows", *["outputs"] * 3]
    assert on.critical_path_ms < 0.6 * off.critical_path_ms
    assert (advised_on, advised_off, advised_uniform) == (False, True, False)
    assert {each.placement.exchange for each in off.explain("a").alternatives} == {"outputs"}


def narrow_sharder():
    config = codecs.QCommsConfig(codecs.CommType.BF16, codecs.CommType.BF16)
    return EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs.get_qcomm_codecs_registry(config))


@pytest.mark.parametrize(
    ("pooling", "options", "message", "sharder"),
    [
        (
            "none",
            {"constraints": {"a": Constraints(exchanges="distinct_rows")}},
            "use_index_dedup=True",
            EmbeddingCollectionSharder(use_index_dedup=True),
        ),
        ("sum", {"constraints": {"a": Constraints(exchanges="distinct_rows")}}, "has no distinct rows", None),
        ("sum", {"wire": "bf16"}, "qcomm_codecs_registry", narrow_sharder()),
    ],
)
def test_an_export_warns_unless_the_sharders_send_what_the_plan_counts_on(pooling, options, message, sharder):
    plan = optplan.optimize(optplan.Topology(2), [Table("a", ROWS, 64, pooling=pooling)], **options, **QUICK)

    with pytest.warns(UserWarning, match=f"will send more than this plan counts on: .*{message}"):
        exported = to_sharding_plan(plan, JobModel(plan.job))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "TorchRec will send")
        assert not sharder or to_sharding_plan(plan, JobModel(plan.job), [sharder]) == exported


@pytest.mark.parametrize("enumerator", [None, EmbeddingEnumerator(Topology(4, "cuda"), 512, traffic())])
def test_the_drop_in_plans_one_replica(enumerator):
    cluster = Topology(8, "cuda", local_world_size=4)
    made = OptimalShardingPlanner(cluster, 512, enumerator, constraints=traffic(), replicas=2, sync_every=10, **QUICK)

    sharding_plan = made.plan(bags())

    assert {rank for each in shardings(sharding_plan).values() for rank in each.ranks} == {0, 1, 2, 3}
    assert any("sync" in phase.name for phase in made.last_plan.phases)
    assert to_sharding_plan(made.last_plan, bags()) == sharding_plan
    assert dmp_collection_arguments(made.last_plan) == {
        "world_size": 8, "sharding_group_size": 4, "node_group_size": 4, "use_inter_host_allreduce": True,
    }  # fmt: skip
