"""The phases of a step. Each ends in a barrier, so it lasts as long as its busiest rank."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from optplan.models.common.enums import ShardingType


class Stage(StrEnum):
    """The parts of a step, in the order in which they run."""

    INPUT_DIST = "input dist"
    PREFETCH = "prefetch"
    FORWARD_COMPUTE = "forward compute"
    FORWARD_COMMS = "forward comms"
    BACKWARD_COMMS = "backward comms"
    BACKWARD_COMPUTE = "backward compute"
    REPLICA_SYNC = "replica sync"


OVERLAPPED = (Stage.INPUT_DIST, Stage.PREFETCH)
"""The stages that a pipelined job runs during the step before."""


class PhaseKey(str):
    """Identifies a phase by its stage and, for a collective, by its module and sharding type.

    It is also the phase's name, such as "forward comms (ebc, row_wise)", since perf models and plan files use names.
    A perf model may invent a phase that belongs to no stage.
    """

    stage: Stage | None
    module: str | None
    sharding_type: ShardingType | None

    def __new__(cls, stage: Stage | str, module: str | None = None, sharding_type: ShardingType | None = None) -> Self:
        key = super().__new__(cls, stage if module is None else f"{stage} ({module}, {sharding_type})")
        key.stage = next((known for known in Stage if stage.startswith(known)), None)
        key.module, key.sharding_type = module, sharding_type
        return key

    @classmethod
    def of(cls, name: object) -> "PhaseKey":
        """The key for a name that comes from a plan file or from a user's perf model."""
        if isinstance(name, PhaseKey):
            return name
        stage, _, collective = str(name).partition(" (")
        module, comma, sharding_type = collective.rpartition(", ")
        known = {f"{kind})": kind for kind in ShardingType}
        return cls(stage, module, known[sharding_type]) if comma and sharding_type in known else cls(str(name))

    @property
    def place_in_step(self) -> int:
        """Sorts phases by their stage, with those that have none last."""
        return [*Stage, None].index(self.stage)

    def merged(self) -> "PhaseKey":
        """The phase that this is part of, where all modules and sharding types share their collectives."""
        return self if self.sharding_type is None else PhaseKey(self.partition(" (")[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return PhaseKey.of, (str(self),)


@dataclass(frozen=True)
class Phase:
    """A part of a step that ends in a barrier, with the milliseconds that each rank spends in it."""

    name: str
    rank_ms: tuple[float, ...]

    @property
    def stage(self) -> Stage | None:
        return PhaseKey.of(self.name).stage

    @property
    def sharding_type(self) -> ShardingType | None:
        """The sharding type whose collective this is, if it is one."""
        return PhaseKey.of(self.name).sharding_type

    @property
    def ms(self) -> float:
        return max(self.rank_ms)

    @property
    def rank(self) -> int:
        """The rank that the others wait for."""
        return self.rank_ms.index(self.ms)
