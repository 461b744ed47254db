"""One calibration from start to end: on ranks that it starts, or on those of the default process group."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from optplan.measure.calibration.fit import Sample, cross_validated_fit
from optplan.measure.calibration.hardware import measure_topology
from optplan.measure.calibration.probes import FEWEST_PROBES, probe_plans
from optplan.measure.calibration.report import Report
from optplan.measure.clock import Progress
from optplan.measure.steal import StealMeter
from optplan.measure.timing import time_plans
from optplan.models.common.enums import Device
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import choice, number
from optplan.models.inputs.topology import Topology
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.launch import LocalRanks
from optplan.runtime.lookups import plain_loop
from optplan.runtime.workers import join_group

DEFAULT_SECONDS = 110
MAX_SECONDS = 3600


def calibrate(
    world_size: int | None = None,
    *,
    device: Device | str | None = None,
    seconds: float = DEFAULT_SECONDS,
    progress: Progress | None = None,
) -> Report:
    """Times random plans on the runtime, and fits a topology to them. The machine should be otherwise idle.

    If `torch.distributed` has a default process group, every rank of it must call this, and gets the same report.

    Args:
        world_size: The ranks to start on this machine, where there is no process group.
        device: By default "cuda" if there is a GPU, and else "cpu".
        seconds: How long to measure for. It takes longer if one job of each kind needs more.
        progress: Called between measurements with the part that is done, from 0 to 1.
    """
    seconds = number("seconds", seconds, 0, MAX_SECONDS)
    device = chosen_device(device)
    if dist.is_initialized():
        ranks = Ranks()
        if world_size not in (None, ranks.size):
            raise InvalidInput(f"world_size is {world_size}, but {ranks.size} ranks are running; leave it out")
        return _calibrate(lambda function, *args: function(*args), _ranks_per_host(ranks), device, seconds, progress)
    if world_size is None:
        raise InvalidInput("give the world size, which is the number of ranks to start, or run under torchrun")
    with LocalRanks(world_size, device) as local:
        return _calibrate(lambda *call: local.run(*call)[0], local.world_size, device, seconds, progress)


@contextmanager
def launched_ranks(device: Device | str | None) -> Iterator[None]:
    """Joins the process group that `torchrun` describes in the environment."""
    join_group(chosen_device(device), int(os.environ.get("LOCAL_RANK", 0)))
    try:
        yield
    finally:
        dist.destroy_process_group()


def chosen_device(given: Device | str | None) -> Device:
    best = Device.CUDA if torch.cuda.is_available() else Device.CPU
    if given is not None and choice("device", given, Device) is Device.CPU:
        return Device.CPU
    if given is not None and best is Device.CPU:
        raise InvalidInput("device cuda needs a GPU, and torch finds none")
    return best


def _calibrate(
    on_ranks: Callable[..., Any], ranks_per_host: int, device: Device, seconds: float, progress: Progress | None
) -> Report:
    topology = on_ranks(measure_topology, ranks_per_host, device)
    probes: list[list[Sample]] = []
    spent, meter = 0.0, StealMeter()
    while spent < seconds or len(probes) < FEWEST_PROBES:
        samples, elapsed = on_ranks(measure_probe, topology, len(probes))
        probes.append(samples)
        spent += elapsed
        if progress is not None:
            progress(min(spent / max(seconds, spent), len(probes) / FEWEST_PROBES))
    steal = meter.read()
    has_loop = device is Device.CPU and on_ranks(plain_loop.is_faster)
    calibration, held_out = cross_validated_fit(probes, plain_loop.WIDEST_IN_PLAIN_LOOP if has_loop else 0)
    return Ranks().share(Report(replace(topology, calibration=calibration), tuple(held_out), steal))


def measure_probe(topology: Topology, index: int) -> tuple[list[Sample], float]:
    """Times one random job's plans. Also returns rank 0's seconds, so that all ranks stop after the same job."""
    start = time.perf_counter()
    plans = probe_plans(topology, index)
    timings = time_plans(plans, rounds=2, steps=2, phase_steps=3)
    return list(map(Sample, plans, timings)), Ranks().share(time.perf_counter() - start)


def _ranks_per_host(ranks: Ranks) -> int:
    """Returns the number of ranks on each host, as `torchrun` reports it."""
    sizes = sorted(set(ranks.gather(int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)))))
    if len(sizes) > 1:
        raise InvalidInput(f"every host must run the same number of ranks, but they run {sizes}")
    return sizes[0]
