"""Infers a log's topology: memory from the printed sizes, hosts from the placements, bandwidths from the times."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from optplan.audit.logged_table import GIB, LoggedTable
from optplan.audit.planner_log import PlannerLog
from optplan.models.common.arrays import Floats
from optplan.models.common.enums import ComputeKernel, Device, ShardingType
from optplan.models.common.limits import MAX_BYTES
from optplan.models.common.units import format_bytes
from optplan.models.costs.shard_batch import batches, shard_columns
from optplan.models.costs.torchrec_model import TorchRecModel
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement

_TORCHREC_SSD = 2048 * GIB
_BANDWIDTHS = tuple(f"{link}_bandwidth" for link in ("hbm", "ddr", "ssd", "host_link", "intra_host", "inter_host"))
_COMPONENTS = ("fwd_compute", "fwd_comms", "bwd_compute", "bwd_comms")
_NO_LIMIT = 1e18  # bytes per second
_TABLES_FITTED_OF_EACH_KIND = 40
_MAX_LOG_RATIO = np.log(1000)  # of a fitted bandwidth to its default
_MAX_STANDARD_ERROR = 0.25  # a bandwidth that the times fix less well than this keeps its default


def sized_topology(log: PlannerLog, notes: list[str]) -> Topology:
    """Returns a topology with the log's ranks and memory, and default bandwidths. `notes` gets each assumption."""
    topology = _with_hosts(log, notes)
    if any(table.kernel_name == ComputeKernel.KEY_VALUE for table in log.tables):
        notes.append(f"Each rank is taken to have TorchRec's default SSD of {format_bytes(_TORCHREC_SSD)}.")
        topology = replace(topology, ssd=_TORCHREC_SSD)
    planning = log.amounts("Planning Memory") or log.amounts("Usable Memory")
    if len(planning) < 2:
        notes.append(f"The log gives no memory sizes, so each rank is taken to have {format_bytes(topology.hbm)}.")  # type: ignore[arg-type]
        return topology
    others = [(*log.amounts(f"{part} Storage (per rank)"), 0, 0)[:2] for part in ("Dense", "KJT")]
    hbm, ddr = np.maximum(np.array(planning[:2]) - np.sum(others, axis=0), 0)
    notes.append("Every rank is taken to have rank 0's memory, less the log's reserved, dense and KJT storage.")
    if not planning[0]:
        return replace(topology, device=Device.CPU, ddr=ddr)
    reserved = log.amounts("Reserved Memory")
    total = planning[0] + sum(reserved) if reserved else planning[0] / log.usable_fraction
    return replace(topology, hbm=int(total), ddr=ddr, reserved_fraction=1 - hbm / total)


def with_virtual_store(topology: Topology, log: PlannerLog) -> Topology:
    """Makes room for virtual tables. As in TorchRec, their store has no limit and the speed of the host link."""
    if not any(table.is_virtual for table in log.tables):
        return topology
    uses_ssd = any(table.kernel_name == ComputeKernel.KEY_VALUE for table in log.tables)
    bandwidth = topology.ssd_bandwidth if uses_ssd else topology.host_link_bandwidth
    return replace(topology, ssd=MAX_BYTES, ssd_bandwidth=bandwidth)


def fitted_topology(job: Job, log: PlannerLog, placements: Sequence[Placement], notes: list[str]) -> Topology:
    """Returns the job's topology with the bandwidths that best explain the times that TorchRec printed."""
    tables, placements = zip(*_sample(list(zip(log.tables, placements, strict=True))), strict=True)
    printed = np.array([(table.total_ms, *(*table.rounded_ms, 0, 0, 0, 0, 0)[:5]) for table in tables])
    printed = np.column_stack([printed[:, 0] - printed[:, 5], printed[:, 1:5]])  # without prefetch
    # Totals have three decimals. Their parts are whole, or have one digit below 1.
    rounding = np.minimum(10 ** np.floor(np.log10(np.maximum(printed, 1e-9))), 1) / 2
    rounding[:, 0] = 5e-4
    tolerance = rounding + 0.005 * printed
    sampled = [job.table(placement.table) for placement in placements]
    defaults = np.log([getattr(job.topology, key) for key in _BANDWIDTHS])

    # Before 1.2, which is also the first to print a critical path, the gradients of a table that is split by rows
    # within a host cost nothing between hosts.
    is_free_between_hosts = np.array([table.sharding_type.fills_host and not log.critical_path_ms for table in tables])

    def with_bandwidths(logarithms: Floats) -> Topology:
        return Topology(**vars(job.topology) | dict(zip(_BANDWIDTHS, np.exp(logarithms), strict=True)), warn=False)

    def times_on(topology: Topology) -> Floats:
        return _table_times(Job(topology, sampled, batch_size=job.batch_size, inference=job.inference), placements)

    def residuals(logarithms: Floats) -> Floats:
        topology = with_bandwidths(logarithms)
        times = times_on(topology)
        if is_free_between_hosts.any():
            within_hosts = times_on(replace(topology, inter_host_bandwidth=_NO_LIMIT))
            times[is_free_between_hosts, -1] = within_hosts[is_free_between_hosts, -1]
        errors = (np.column_stack([times.sum(axis=1), times]) - printed) / tolerance
        return np.append(errors, (logarithms - defaults) / _MAX_LOG_RATIO)

    bounds = defaults - _MAX_LOG_RATIO, defaults + _MAX_LOG_RATIO
    fit = least_squares(residuals, defaults, bounds=bounds, loss="soft_l1", max_nfev=60)
    known = np.sqrt(np.diag(np.linalg.pinv(fit.jac.T @ fit.jac))) < _MAX_STANDARD_ERROR
    topology = with_bandwidths(np.where(known, fit.x, defaults))
    _note_bandwidths(topology, dict(zip(_BANDWIDTHS, known, strict=True)), notes)
    return topology


def _with_hosts(log: PlannerLog, notes: list[str]) -> Topology:
    world_size = log.world_size
    for table in log.tables:
        if table.sharding_type.fills_host:
            return Topology(world_size, local_world_size=len(table.ranks) // max(table.dim // table.width, 1))
    within_host = [table.ranks for table in log.tables if table.sharding_type is ShardingType.TABLE_COLUMN_WISE]
    sizes = (n for n in range(Topology(world_size, warn=False).local_world_size, world_size) if world_size % n == 0)
    size = next((n for n in sizes if all(min(ranks) // n == max(ranks) // n for ranks in within_host)), world_size)
    notes.append(f"No table is split by rows within a host, so a host is taken to have {size} ranks.")
    return Topology(world_size, local_world_size=size)


def _sample(logged: Sequence[tuple[LoggedTable, Placement]]) -> list[tuple[LoggedTable, Placement]]:
    """Picks the tables to fit: some of every sharding type and kernel, from the slowest to the quickest."""
    kinds: dict[object, list[tuple[LoggedTable, Placement]]] = {}
    exact = [pair for pair in logged if _has_known_inputs(pair[0])]
    for pair in sorted(exact or logged, key=lambda pair: -pair[0].total_ms):
        kinds.setdefault((pair[0].sharding_type, pair[0].kernel), []).append(pair)
    return [pair for pairs in kinds.values() for pair in pairs[:: -(-len(pairs) // _TABLES_FITTED_OF_EACH_KIND)]]


def _has_known_inputs(table: LoggedTable) -> bool:
    """Tells whether a table's time can be computed as TorchRec did, for any bandwidths."""
    return not (
        len(set(table.batch_sizes or ())) > 1  # the log does not say which feature has the ids
        or table.kernel_name.startswith("quant_uvm")  # it is priced as if it were in HBM
        or (table.kernel.is_cached and table.kernel.is_managed and table.stored_bytes is None)  # 0.5: no load factor
    )


def _table_times(job: Job, placements: Sequence[Placement]) -> Floats:
    """Returns each placement's four components of time, summed over its shards as in the log."""
    owner = np.repeat(np.arange(len(placements)), [len(placement.shards) for placement in placements])
    parts = np.zeros((len(placements), len(_COMPONENTS)))
    for index, batch in batches(job, shard_columns(job, placements)[1]):
        times = TorchRecModel(job).shard_times(batch)
        np.add.at(parts, owner[index], np.column_stack([getattr(times, component) for component in _COMPONENTS]))
    return parts


def _note_bandwidths(topology: Topology, known: dict[str, bool], notes: list[str]) -> None:
    used = {"ddr_bandwidth"} if topology.device is Device.CPU else {"hbm_bandwidth", "host_link_bandwidth"}
    used |= {"intra_host_bandwidth", "inter_host_bandwidth"} | ({"ssd_bandwidth"} if topology.ssd else set())
    for is_known, source in ((True, "Fitted to the log's times"), (False, "Not shown by the log, so an A100's")):
        keys = [key for key in _BANDWIDTHS if key in used and known[key] == is_known]
        if keys:
            notes.append(f"{source}: {', '.join(f'{key} {getattr(topology, key) / 1e9:,.1f} GB/s' for key in keys)}.")
