"""The topology that the drop-in was given, ours or TorchRec's, as each side needs it."""

from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import StorageReservation

from optplan.models.common.enums import Memory
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_RANKS
from optplan.models.common.validation import whole_number
from optplan.models.inputs.topology import Topology
from optplan.torchrec.convert.topologies import from_torchrec_topology, to_torchrec_topology


class Cluster:
    """`topology` and `reservation` are TorchRec's arguments, and are for one replica. Either may be left to it."""

    def __init__(
        self, topology: TorchRecTopology | Topology | None, reservation: StorageReservation | None, replicas: int
    ) -> None:
        self.topology, self.reservation = topology, reservation
        self._whole: Topology | None = None
        self._reserves_itself = False
        if whole_number("replicas", replicas, 1, MAX_RANKS) == 1 and not isinstance(topology, Topology):
            return
        if topology is None:
            raise InvalidInput("replicas needs the topology of the whole cluster")
        self._whole = topology if isinstance(topology, Topology) else from_torchrec_topology(topology)
        self.topology = to_torchrec_topology(self._whole.replica(replicas))
        if isinstance(topology, Topology) and reservation is None:
            self.reservation, self._reserves_itself = (
                FixedPercentageStorageReservation(topology.reserved_fraction),
                True,
            )

    def for_tables(self, reserved: TorchRecTopology) -> Topology:
        """Our topology for all replicas, given what the storage reservation has left of one."""
        left = from_torchrec_topology(reserved)
        if self._whole is None or self._reserves_itself:
            return self._whole or left
        replicas = self._whole.world_size // left.world_size
        amounts = {memory.value: left.capacity(memory).tolist() * replicas for memory in Memory}
        return Topology(**{**vars(self._whole), **amounts, "reserved_fraction": 0}, warn=False)
