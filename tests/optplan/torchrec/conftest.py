import pytest


@pytest.fixture(params=["own costs", "enumerator's options", "enumerator's costs"])
def planner(request):
    """Makes planners. Two kinds have the constraints inside an enumerator, which in the last gives the times."""
    from torchrec.distributed.planner import Topology
    from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
    from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation

    from optplan.torchrec import OptimalShardingPlanner
    from tests.optplan.torchrec.small_models import traffic

    def make(topology=None, constraints=None, **options):
        topology, constraints = topology or Topology(4, "cuda", local_world_size=2), constraints or traffic()
        if request.param == "own costs":
            options["constraints"] = constraints
        else:
            options["enumerator"] = EmbeddingEnumerator(topology, 512, constraints)
        if request.param == "enumerator's costs":
            options["cost_model"] = "torchrec"
        defaults = {"storage_reservation": FixedPercentageStorageReservation(0), "solver": "greedy", "work_limit": 0.05}
        return OptimalShardingPlanner(topology, 512, **defaults | options)

    return make
