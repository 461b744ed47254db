"""Verifies placements from their shards alone. It trusts no solver, and knows nothing of the encoding."""

from collections.abc import Sequence

from optplan.models.common.enums import Memory
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.pricing import Price, price
from optplan.models.sharding.legality import check_legal
from optplan.models.sharding.placement import Placement


def check(model: CostModel, placements: Sequence[Placement]) -> Price:
    """Prices placements, and raises `InvalidInput` unless they are legal, honour the constraints and fit."""
    check_legal(model.job, placements, model.has_other_kernels)
    cost = price(model, placements)
    for memory in Memory:
        for rank, (used, room) in enumerate(zip(cost.used[memory], model.job.replica_capacity(memory), strict=False)):
            if used > room:
                raise InvalidInput(
                    f"rank {rank} needs {format_bytes(used)} of {memory} and has {format_bytes(int(room))}: "
                    f"{used - int(room):,} bytes short"
                )
    return cost
