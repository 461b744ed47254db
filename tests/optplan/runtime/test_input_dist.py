from unittest.mock import patch

import torch

from optplan import Placement, Plan, Table, Topology
from optplan.models.sharding.splits import row_shards
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.inputs.input_dist import InputDist
from optplan.runtime.routing.routing import Routing
from tests.optplan.runtime.plans import assorted_tables, plan_of, random_bags
from tests.optplan.runtime.pretend_device import pretending
from tests.optplan.runtime.reference import this_rank


def distribute(plan):
    ranks = Ranks()
    batch = Batch.from_bags({"t": [[2**34 - 1, 2**32 + ranks.rank]]}, weights={"t": [[0.1, 3.0]]})
    cpu = torch.device("cpu")
    [bags] = (
        InputDist(Routing(plan, ranks.rank), {}, Replicas.of(ranks, 1, "ids", cpu), cpu)
        .distribute(batch)[0]
        .bags.values()
    )
    return bags.ids.tolist(), bags.offsets.tolist(), bags.weights.tolist()


def test_ids_past_32_bits_arrive_whole_with_their_weights(on_ranks):
    table = Table("t", 2**34, 4, weighted=True)
    placement = Placement("t", "row_wise", "fused", row_shards(table, [0, 1], [2**33, 2**33]))
    plan = Plan.from_placements(Topology(2, device="cpu", ddr="1 TiB"), [table], [placement])
    assert on_ranks(2, distribute, plan) == [
        ([2**32 + 1, 2**32], [0, 1, 2], [3.0, 3.0]),
        ([2**33 - 1] * 2, [0, 1, 2], torch.tensor([0.1, 0.1]).tolist()),
    ]


def look_up_some_tables(plan):
    embeddings, wanted = ShardedEmbeddings(plan, 0.01), {"twin", "mean", "history"}
    given = random_bags(plan.job.tables, 1 + this_rank(), variable=True)
    expected = embeddings(Batch.from_bags(**given))
    names = ["left", "mean", "clicks", "views"]
    bags, inverse = ({k: v for k, v in given[field].items() if k in names} for field in ("bags", "inverse_indices"))
    distribute = InputDist.distribute
    with patch.object(InputDist, "distribute", lambda self, batch, *_, **__: distribute(self, batch, False, wanted)):
        found = embeddings(Batch.from_bags(bags, inverse_indices=inverse))
    for key, output in found.items():
        torch.testing.assert_close(output, expected[key] if key in ["left@twin", *names] else expected[key][:0])


def test_tables_that_are_not_asked_for_need_no_features_and_get_no_bags(on_ranks):
    for seed in range(3):
        plan = plan_of(2, assorted_tables(), seed=seed, distinct=0.3)
        on_ranks(2, look_up_some_tables, plan)
        on_ranks(2, pretending, look_up_some_tables, plan)
