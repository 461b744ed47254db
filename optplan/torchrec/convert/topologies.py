"""Topologies to and from TorchRec's, whose bandwidths are bytes per millisecond."""

from typing import Any

from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.planner.types import CustomTopologyData

from optplan.models.common.enums import Device, Memory
from optplan.models.inputs.topology import Topology

_BANDWIDTHS = {
    "hbm_bandwidth": "hbm_mem_bw",
    "ddr_bandwidth": "ddr_mem_bw",
    "ssd_bandwidth": "ssd_mem_bw",
    "host_link_bandwidth": "hbm_to_ddr_mem_bw",
    "intra_host_bandwidth": "intra_host_bw",
    "inter_host_bandwidth": "inter_host_bw",
}


def to_torchrec_topology(topology: Topology) -> TorchRecTopology:
    """Gives TorchRec all of each memory. It learns `reserved_fraction` separately, as a storage reservation."""
    memories = [memory for memory in Memory if memory is not Memory.HBM or topology.device is Device.CUDA]
    amounts = {f"{memory}_cap": getattr(topology, memory) for memory in memories}
    unequal = {key: list(amount) for key, amount in amounts.items() if isinstance(amount, tuple)}
    return TorchRecTopology(
        world_size=topology.world_size,
        local_world_size=topology.local_world_size,
        pod_size=topology.pod_size,
        compute_device=topology.device.value,
        custom_topology_data=CustomTopologyData(unequal, topology.world_size) if unequal else None,
        created_by_factory=True,  # or it logs a warning about how it was made
        **{key: amount for key, amount in amounts.items() if key not in unequal},
        **{theirs: getattr(topology, ours) / 1000 for ours, theirs in _BANDWIDTHS.items()},
    )


def from_torchrec_topology(reserved: TorchRecTopology) -> Topology:
    """Keeps nothing back of its memory, as a storage reservation has done that."""
    local_world_size = min(reserved.local_world_size, reserved.world_size)
    figures: dict[str, Any] = {ours: getattr(reserved, theirs) * 1000 for ours, theirs in _BANDWIDTHS.items()}
    figures |= {memory.value: [max(0, getattr(d.storage, memory)) for d in reserved.devices] for memory in Memory}
    return Topology(
        reserved.world_size,
        local_world_size=local_world_size,
        pod_size=reserved.intra_group_size // reserved.local_world_size,
        device=Device.CPU if reserved.compute_device == "cpu" else Device.CUDA,
        reserved_fraction=0,
        warn=False,  # the warnings speak of our units
        **figures,
    )
