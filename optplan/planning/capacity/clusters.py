"""Moves a job to another cluster, and says what that assumes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import mode
from typing import Any

import numpy as np

from optplan.models.common.enums import Device, Memory
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes
from optplan.models.inputs.job import Job
from optplan.models.inputs.presets import PRESETS
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology

_KEPT = ("reserved_fraction", "ddr_bandwidth", "ssd_bandwidth")


def preset_of(topology: Topology) -> str | None:
    """The preset that a topology was made from, if it changes none of that one's figures."""
    return next((name for name in PRESETS if resized(topology, name, topology.world_size) == topology), None)


def resized(topology: Topology, preset: str | None, world_size: int) -> Topology:
    """A preset replaces the GPUs, their links and their hosts. The other memories and `reserved_fraction` stay."""
    figures: dict[str, Any] = {memory.value: _for_ranks(topology, memory, world_size) for memory in Memory}
    if preset is None:
        local = _largest_divisor(world_size, topology.local_world_size)
        pod_size = _largest_divisor(world_size // local, topology.pod_size)
        figures.update(world_size=world_size, local_world_size=local, pod_size=pod_size)
        return Topology(**vars(topology) | figures, warn=False)
    missing = np.max(topology.hbm) - np.array(figures["hbm"]) if topology.device is Device.CUDA else 0
    figures["hbm"] = np.maximum(np.max(Topology(1, preset=preset).hbm) - missing, 0).tolist()
    return Topology(world_size, preset=preset, warn=False, **figures, **{key: getattr(topology, key) for key in _KEPT})


def tables_for(job: Job, batch_size: int) -> tuple[Table, ...]:
    """A feature's own batch size keeps its ratio to the job's, rounded up."""
    return tuple(
        replace(table, batch_sizes=tuple(-(-size * batch_size // job.batch_size) for size in table.batch_sizes))
        if table.batch_sizes
        else table
        for table in job.tables
    )


def moved(job: Job, topology: Topology, batch_size: int) -> Job:
    """Raises `InvalidInput` if the job's constraints or replicas rule out this many ranks."""
    constraints, ranks = dict(job.constraints), topology.replica(job.replica_count).world_size
    for name, own in job.constraints.items():
        if own.ranks:
            if own.ranks[0] >= ranks:
                raise InvalidInput(f"table {name!r} may be only on ranks from {own.ranks[0]}, and there are {ranks}")
            constraints[name] = replace(own, ranks=tuple(rank for rank in own.ranks if rank < ranks))
    return replace(
        job,
        topology=topology,
        tables=tables_for(job, batch_size),
        batch_size=batch_size,
        constraints=constraints,
        cost_model=None if job.cost_model == "calibrated" and not topology.calibration else job.cost_model,
        dense_ms=job.dense_ms * batch_size / job.batch_size,
    )


def assumptions(job: Job, presets: list[str | None], world_sizes: list[int], global_batch: int) -> Iterator[str]:
    """Yields what is left for the dense part, and a sentence for each rule that these clusters need."""
    topology, is_resized = job.topology, world_sizes != [job.topology.world_size]
    yield _left_for_the_rest(job)
    if uneven := [f"{size:,}" for size in world_sizes if global_batch % size]:
        yield f"The global batch does not divide among {', '.join(uneven)} ranks, so a rank's share is rounded up."
    if any(math.ceil(global_batch / size) != job.batch_size for size in world_sizes):
        scaled = ["each feature's own batch size"] if any(table.batch_sizes for table in job.tables) else []
        if job.dense_ms:
            scaled.append("dense_ms, on every kind of GPU")
        if scaled:
            yield f"In proportion to a rank's batch, from {job.batch_size:,} in the job: {' and '.join(scaled)}."
    if is_resized and any(each.ranks for each in job.constraints.values()):
        yield "A ranks constraint keeps its numbers, less those that a cluster lacks."
    for memory in Memory:
        if is_resized and isinstance(getattr(topology, memory), tuple):
            rule = "repeats on every host" if _repeats(topology, memory) else "goes on with its most common amount"
            yield f"The job's list of {memory} for each rank {rule}."
    if any(presets) and preset_of(topology) is None:
        dropped = "" if topology.calibration is None else ", and the calibration is not used"
        yield f"A preset replaces the job's own hbm, links and hosts{dropped}."
    if any(presets) and isinstance(topology.hbm, tuple):
        yield "Under a preset, a rank with less hbm than the job's largest lacks as many bytes."
    if is_resized and None in presets and topology.calibration is not None:
        yield f"The calibration is of {topology.world_size:,} ranks, and other sizes extrapolate from it."


def _left_for_the_rest(job: Job) -> str:
    reserved = f"{job.topology.reserved_fraction:.0%} of each rank's {job.topology.fast_memory} (reserved_fraction)"
    counted = "The tables' outputs and their gradients are counted."
    if job.dense_bytes:
        left = f"{format_bytes(job.dense_bytes)} (dense_bytes) at every batch size, and {reserved}"
        return f"The dense part of the model is left {left}. {counted}"
    return (
        f"The dense part of the model, with its activations, is assumed to fit in {reserved}; "
        f"give its size as dense_bytes. {counted}"
    )


def _for_ranks(topology: Topology, memory: Memory, world_size: int) -> int | list[int]:
    amounts = getattr(topology, memory)
    if not isinstance(amounts, tuple):
        return amounts
    if _repeats(topology, memory):
        return np.resize(amounts, world_size).tolist()
    return [*amounts[:world_size], *[mode(reversed(amounts))] * (world_size - len(amounts))]


def _repeats(topology: Topology, memory: Memory) -> bool:
    """Whether there are several hosts, and all have the same list of amounts."""
    by_host = np.reshape(getattr(topology, memory), (-1, topology.local_world_size))
    return len(by_host) > 1 and bool((by_host == by_host[0]).all())


def _largest_divisor(total: int, most: int) -> int:
    return max(size for size in range(1, most + 1) if total % size == 0)
