"""The cluster: its ranks, their memories, and the links between them."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from optplan.models.common.arrays import Ints
from optplan.models.common.checked import Checked
from optplan.models.common.enums import Device, Memory
from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.limits import MAX_RANKS
from optplan.models.common.text_files import FilePath, read_toml
from optplan.models.common.units import Amount, parse_bandwidth, parse_bytes
from optplan.models.common.validation import check_keys, freeze, is_list, number, suggestion, whole_number
from optplan.models.inputs.calibration import Calibration
from optplan.models.inputs.presets import PLAUSIBLE_BANDWIDTHS, PRESETS

Bandwidth = Annotated[float, parse_bandwidth]

_TORCHREC_SSD_BANDWIDTH = 100 * 2**20


@dataclass(frozen=True, init=False)
class Topology(Checked):
    """A cluster of `world_size` ranks. Figures that are left out come from `preset`.

    `hbm`, `ddr` and `ssd` are per rank: one amount, or a list with one for each rank. An amount is bytes, or text such
    as "80 GiB"; a bandwidth is bytes per second, or text such as "25 GB/s".

    Args:
        local_world_size: Ranks per host. By default the most, up to the preset's, that divides `world_size`.
        pod_size: Hosts in one NVLink domain.
        device: "cuda", or "cpu", where tables live in `ddr`.
        reserved_fraction: The part of `hbm`, or on a CPU of `ddr`, that is kept for all but the tables.
        host_link_bandwidth: Between a GPU and its host's memory.
        calibration: Costs that `optplan calibrate` measured, which replace the default cost model.
        warn: Whether to warn of a bandwidth that no hardware has, and of a doubtful guess at a host's or a pod's size.
    """

    world_size: Annotated[int, whole_number, 1, MAX_RANKS]
    local_world_size: int
    pod_size: int
    device: Device
    hbm: int | tuple[int, ...]
    ddr: int | tuple[int, ...]
    ssd: int | tuple[int, ...]
    reserved_fraction: Annotated[float, number, 0, 1]
    hbm_bandwidth: Bandwidth
    ddr_bandwidth: Bandwidth
    ssd_bandwidth: Bandwidth
    host_link_bandwidth: Bandwidth
    intra_host_bandwidth: Bandwidth
    inter_host_bandwidth: Bandwidth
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
        warn: bool = True,
        **bandwidths: Amount,
    ) -> None:
        hardware = PRESETS.get(str(preset).lower())
        if hardware is None:
            raise InvalidInput(f"unknown preset {preset!r}; {suggestion(preset, PRESETS)}")
        defaults = {key: value * 1e9 for key, value in hardware._asdict().items() if key.endswith("_bandwidth")}
        defaults |= {"ddr_bandwidth": 51e9, "ssd_bandwidth": _TORCHREC_SSD_BANDWIDTH}
        check_keys(bandwidths, ["preset", *self.__dataclass_fields__], required=())
        if not isinstance(calibration, Calibration | None):
            calibration = Calibration.from_dict(calibration)
        self._set(
            defaults | bandwidths,
            world_size=world_size,
            device=device,
            reserved_fraction=reserved_fraction,
            calibration=calibration,
        )
        amounts = {"hbm": hardware.hbm * 10**9 if hbm is None else hbm, "ddr": ddr, "ssd": ssd}
        freeze(self, **{memory: _per_rank(memory, amount, self.world_size) for memory, amount in amounts.items()})
        doubts = [] if self.calibration else list(self._implausible_bandwidths())  # a calibration measured its own
        ranks = self.world_size
        local = _divisor("local_world_size", local_world_size, hardware.ranks_per_host, ranks, "ranks", doubts)
        hosts = ranks // local
        if pod_size is not None:  # a job may use only part of one pod
            pod_size = min(whole_number("pod_size", pod_size, 1, MAX_RANKS), hosts)
        pod_size = _divisor("pod_size", pod_size, hardware.hosts_per_pod, hosts, "hosts", doubts)
        freeze(self, local_world_size=local, pod_size=pod_size)
        for doubt in doubts if warn else ():
            warnings.warn(doubt, stacklevel=2)

    @classmethod
    def preset(cls, name: str, world_size: int, **overrides: Any) -> "Topology":
        """Makes a cluster of one kind of GPU: a100-40, a100, h100, h200, b200, gb200 or mi300x."""
        return cls(world_size, preset=name, **overrides)

    @classmethod
    def load(cls, path: FilePath) -> "Topology":
        """Reads the `[topology]` section of a TOML file."""
        section = read_toml(path).get("topology")
        if not isinstance(section, dict) or "world_size" not in section:
            raise InvalidInput(f"{path}: needs a [topology] section with a world_size")
        with about(f"{path}: [topology]"):
            return cls(**section)

    @property
    def ranks_per_pod(self) -> int:
        """The ranks that a table-row-wise table spans: one host's, unless hosts share an NVLink domain."""
        return self.local_world_size * self.pod_size

    @property
    def fast_memory(self) -> Memory:
        """The memory that the kernels read their rows from."""
        return Memory.HBM if self.device is Device.CUDA else Memory.DDR

    @property
    def fast_bandwidth(self) -> float:
        return self.hbm_bandwidth if self.device is Device.CUDA else self.ddr_bandwidth

    def replica(self, count: int) -> "Topology":
        """One of `count` runs of consecutive ranks. Each of its ranks has the least memory that its copies have."""
        if count == 1:
            return self
        size = self.world_size // count
        if self.world_size % count or any(size % n and n % size for n in (self.local_world_size, self.ranks_per_pod)):
            raise InvalidInput(
                f"{count} replicas do not divide {self.world_size} ranks into whole hosts and pods, "
                "or into equal parts of one"
            )
        local = min(self.local_world_size, size)
        amounts = {m.value: np.broadcast_to(getattr(self, m), self.world_size).reshape(count, size) for m in Memory}
        least = {memory: _per_rank(memory, each.min(axis=0).tolist(), size) for memory, each in amounts.items()}
        replica = copy.copy(self)
        freeze(replica, world_size=size, local_world_size=local, pod_size=min(self.pod_size, size // local), **least)
        return replica

    def capacity(self, memory: Memory) -> Ints:
        """Returns the bytes of each rank that are not reserved."""
        amounts = np.broadcast_to(np.array(getattr(self, memory), dtype=np.int64), self.world_size)
        if memory is self.fast_memory:
            return ((1 - self.reserved_fraction) * amounts).astype(np.int64)
        return 0 * amounts if memory is Memory.HBM else amounts

    def _implausible_bandwidths(self) -> Iterator[str]:
        ranges = dict(PLAUSIBLE_BANDWIDTHS)
        if self.device is Device.CPU:  # its ranks talk through sockets, even within a host
            ranges["intra_host_bandwidth"] = ranges["inter_host_bandwidth"][0], ranges["intra_host_bandwidth"][1]
        for field, (low, high) in ranges.items():
            if not low <= (given := getattr(self, field) / 1e9) <= high:
                yield (
                    f"{field} is {given:,.4g} GB/s, but real hardware has {low:g} to {high:,g}; "
                    'a bare number is bytes per second, so give a unit, as in "25 GB/s"'
                )


def _divisor(field: str, given: int | None, usual: int, total: int, noun: str, doubts: list[str]) -> int:
    """Checks the size of a host or a pod, or guesses it. A guess that departs from the preset adds to `doubts`."""
    if given is None:
        guess = max(size for size in range(1, usual + 1) if total % size == 0)
        if guess < min(usual, total):
            doubts.append(f"{field} is guessed to be {guess}, as the preset's {usual} does not divide {total} {noun}")
        return guess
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
