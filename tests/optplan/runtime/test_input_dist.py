import torch

from optplan import Placement, Plan, Table, Topology
from optplan.models.sharding.splits import row_shards
from optplan.runtime import Batch
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.inputs.input_dist import InputDist
from optplan.runtime.routing.routing import Routing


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
