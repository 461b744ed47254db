"""Perf models: how the times of shards add up to the time of a step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import suggestion
from optplan.models.step.phases import PhaseKey, Stage

COMPONENTS = ("input_dist", "prefetch", "fwd_compute", "fwd_comms", "bwd_comms", "bwd_compute")
OF_TORCHREC = " of TorchRec's "  # follows a perf model's name in a plan whose candidates TorchRec's enumerator costed


@dataclass(frozen=True)
class ShardTimes:
    """Milliseconds per step for some shards of one module and sharding type, with one array element for each shard.

    `input_dist` is for sending ids, and `prefetch` for cache misses. In a pipelined job a perf model sees both as zero,
    because they run during the step before.
    """

    module: str
    sharding_type: ShardingType
    input_dist: Floats
    prefetch: Floats
    fwd_compute: Floats
    fwd_comms: Floats
    bwd_comms: Floats
    bwd_compute: Floats


class PerfModel(ABC):
    """Maps the times of shards to named phases. A phase lasts as long as its busiest rank, and a step is their sum.

    `name` and `version` identify the model in fingerprints, so raise `version` whenever `phases` changes.
    """

    version: int | str = 1

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def phases(self, shard: ShardTimes) -> Mapping[str, ArrayLike]:
        """The milliseconds that each shard adds to each phase on its rank. None may be negative."""


class CriticalPath(PerfModel):
    """Compute, and each collective, ends in a barrier. This is the critical path that TorchRec prints."""

    name = "critical_path"

    def phases(self, shard: ShardTimes) -> Mapping[str, ArrayLike]:
        return {
            PhaseKey(Stage.INPUT_DIST): shard.input_dist,
            PhaseKey(Stage.PREFETCH): shard.prefetch,
            PhaseKey(Stage.FORWARD_COMPUTE): shard.fwd_compute,
            PhaseKey(Stage.FORWARD_COMMS, shard.module, shard.sharding_type): shard.fwd_comms,
            PhaseKey(Stage.BACKWARD_COMMS, shard.module, shard.sharding_type): shard.bwd_comms,
            PhaseKey(Stage.BACKWARD_COMPUTE): shard.bwd_compute,
        }


class BusiestRank(PerfModel):
    """No barriers: the total of the rank with the most to do. This is what TorchRec's planner optimises."""

    name = "busiest_rank"

    def phases(self, shard: ShardTimes) -> Mapping[str, ArrayLike]:
        return {"total": sum(getattr(shard, component) for component in COMPONENTS)}


BUILT_IN: dict[str, type[PerfModel]] = {CriticalPath.name: CriticalPath, BusiestRank.name: BusiestRank}


def as_perf_model(model: object) -> PerfModel:
    if model is None:
        return CriticalPath()
    if isinstance(model, PerfModel):
        return model
    if not isinstance(model, str):
        raise InvalidInput(f"perf_model must be a name or an instance of a PerfModel subclass, not {model!r}")
    if model not in BUILT_IN:
        raise InvalidInput(f"unknown perf_model {model!r}; {suggestion(model, BUILT_IN)}")
    return BUILT_IN[model]()


def phase_times(model: PerfModel, times: ShardTimes) -> dict[PhaseKey, Floats]:
    """Applies a perf model, which may be a user's, and leaves out the phases that it adds nothing to."""
    phases = {}
    for name, given in model.phases(times).items():
        try:
            values = np.broadcast_to(np.asarray(given, dtype=np.float64), times.fwd_compute.shape)
        except (TypeError, ValueError):
            raise InvalidInput(f"perf model {model.name}: phase {name!r} needs one number for each shard") from None
        if not (np.isfinite(values) & (values >= 0)).all():
            raise InvalidInput(f"perf model {model.name}: phase {name!r} has a negative or non-finite time")
        if values.any():
            phases[PhaseKey.of(name)] = values
    return phases
