"""The cluster: its ranks, their memories, and the links between them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import Device, Memory
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_RANKS
from optplan.models.common.text_files import FilePath, read_toml
from optplan.models.common.units import Amount, parse_bandwidth, parse_bytes
from optplan.models.common.validation import choice, freeze, is_list, number, suggestion, whole_number
from optplan.models.inputs.calibration import Calibration
from optplan.models.inputs.presets import PRESETS

_TORCHREC_SSD_BANDWIDTH = 100 * 2**20


@dataclass(frozen=True, init=False)
class Topology:
    """A cluster of `world_size` ranks. Figures that are left out come from `preset`.

    `hbm`, `ddr` and `ssd` are per rank: one amount, or a list with one for each rank. An amount is bytes, or text such
    as "80 GiB"; a bandwidth is bytes per second, or text such as "25 GB/s".

    Args:
        local_world_size: Ranks per host. By default the most, up to the preset's, that divides `world_size`.
        pod_size: Hosts in one NVLink domain.
        device: "cuda", or "cpu", where tables live in `ddr`.
        reserved_fraction: The part of `hbm` that is kept for the rest of the model.
        host_link_bandwidth: Between a GPU and its host's memory.
        calibration: Costs that `optplan calibrate` measured, which replace TorchRec's formulas for time.
    """

    world_size: int
    local_world_size: int
    pod_size: int
    device: Device
    hbm: int | tuple[int, ...]
    ddr: int | tuple[int, ...]
    ssd: int | tuple[int, ...]
    reserved_fraction: float
    hbm_bandwidth: float
    ddr_bandwidth: float
    ssd_bandwidth: float
    host_link_bandwidth: float
    intra_host_bandwidth: float
    inter_host_bandwidth: float
    calibration: Calibration | None

    def __init__(
        self,
        world_size: int,
        *,
        preset: str = "a100",
        local_world_size: int | None = None,
        pod_size: int | None = None,
        device: Device | str = Device.CUDA,
        hbm: Amount | Iterable[Amount] | None = None,
        ddr: Amount | Iterable[Amount] = "128 GiB",
        ssd: Amount | Iterable[Amount] = 0,
        reserved_fraction: float = 0.15,
        calibration: Calibration | Mapping[str, Any] | None = None,
        **bandwidths: Amount,
    ) -> None:
        hardware = PRESETS.get(str(preset).lower())
        if hardware is None:
            raise InvalidInput(f"unknown preset {preset!r}; {suggestion(preset, PRESETS)}")
        world_size = whole_number("world_size", world_size, 1, MAX_RANKS)
        local = _divisor("local_world_size", local_world_size, hardware.ranks_per_host, world_size, "ranks")
        hosts = world_size // local
        if pod_size is not None:  # a job may use only part of one pod
            pod_size = min(whole_number("pod_size", pod_size, 1, MAX_RANKS), hosts)
        freeze(
            self,
            world_size=world_size,
            local_world_size=local,
            pod_size=_divisor("pod_size", pod_size, hardware.hosts_per_pod, hosts, "hosts"),
            device=choice("device", device, Device),
            hbm=_per_rank("hbm", hardware.hbm * 10**9 if hbm is None else hbm, world_size),
            ddr=_per_rank("ddr", ddr, world_size),
            ssd=_per_rank("ssd", ssd, world_size),
            reserved_fraction=number("reserved_fraction", reserved_fraction, 0, 1),
            calibration=calibration
            if isinstance(calibration, Calibration | None)
            else Calibration.from_dict(calibration),
        )
        defaults = {key: value * 1e9 for key, value in hardware._asdict().items() if key.endswith("_bandwidth")}
        defaults |= {"ddr_bandwidth": 51e9, "ssd_bandwidth": _TORCHREC_SSD_BANDWIDTH}
        for key in bandwidths.keys() - defaults.keys():
            known = ["preset", *(field.name for field in fields(self))]
            raise InvalidInput(f"unknown topology key {key!r}; {suggestion(key, known)}")
        freeze(self, **{key: parse_bandwidth(key, value) for key, value in (defaults | bandwidths).items()})

    @classmethod
    def preset(cls, name: str, world_size: int, **overrides: Any) -> "Topology":
        """A cluster of one kind of GPU: a100-40, a100, h100, h200, b200, gb200 or mi300x."""
        return cls(world_size, preset=name, **overrides)

    @classmethod
    def load(cls, path: FilePath) -> "Topology":
        """Reads the `[topology]` section of a TOML file."""
        section = read_toml(path).get("topology")
        if not isinstance(section, dict) or "world_size" not in section:
            raise InvalidInput(f"{path}: needs a [topology] section with a world_size")
        try:
            return cls(**section)
        except InvalidInput as error:
            raise InvalidInput(f"{path}: [topology]: {error}") from None

    @property
    def ranks_per_pod(self) -> int:
        """The ranks that a table-row-wise table spans: one host's, unless hosts share an NVLink domain."""
        return self.local_world_size * self.pod_size

    @property
    def fast_memory(self) -> Memory:
        """Where the kernels read their rows from."""
        return Memory.HBM if self.device is Device.CUDA else Memory.DDR

    def capacity(self, memory: Memory) -> Ints:
        """The bytes that tables may take on each rank."""
        amounts = np.broadcast_to(np.array(getattr(self, memory), dtype=np.int64), self.world_size)
        if memory is not Memory.HBM:
            return amounts
        usable = 1 - self.reserved_fraction if self.device is Device.CUDA else 0
        return (usable * amounts).astype(np.int64)


def _divisor(field: str, given: int | None, default_limit: int, total: int, noun: str) -> int:
    if given is None:
        return max(size for size in range(1, default_limit + 1) if total % size == 0)
    size = whole_number(field, given, 1, MAX_RANKS)
    if total % size:
        raise InvalidInput(f"{field} {size} does not divide the {total} {noun}")
    return size


def _per_rank(field: str, value: Any, world_size: int) -> int | tuple[int, ...]:
    if not is_list(value):
        return parse_bytes(field, value)
    amounts = tuple(parse_bytes(field, amount) for amount in value)
    if len(amounts) != world_size:
        raise InvalidInput(f"{field} lists {len(amounts)} amounts for {world_size} ranks")
    return amounts if len(set(amounts)) > 1 else amounts[0]
