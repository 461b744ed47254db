"""A virtual table's ids may run to 2^50, and it holds only the rows that it has seen. It is planned by those."""

from collections.abc import Sequence
from dataclasses import replace

from optplan.models.common.enums import ComputeKernel, Memory
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.topology import Topology
from optplan.torchrec.reading.model_tables import ModelTable, nearest_kernel


def with_held_rows(tables: Sequence[ModelTable], topology: Topology) -> list[ModelTable]:
    """A virtual table holds at most what fits in its `l2_cache_size` on every rank, or else in the hosts' memory."""
    count = sum(table.is_virtual for table in tables)

    def held(table: ModelTable) -> ModelTable:
        gibibytes = getattr(table.options[0].key_value_params, "l2_cache_size", None)
        room = gibibytes * 2**30 * topology.world_size if gibibytes else sum(topology.capacity(Memory.DDR).tolist())
        rows = int(room / count / table.table.dim / table.options[0].tensor.element_size())
        return replace(table, table=replace(table.table, rows=min(max(rows, topology.world_size), table.table.rows)))

    return [held(table) if table.is_virtual else table for table in tables]


def for_held_rows(profile: Profile | None, tables: Sequence[ModelTable]) -> Profile | None:
    """Where ids fall among a virtual table's rows says nothing of those that it holds. How often they repeat does."""
    if profile is None:
        return None
    known = dict(profile.by_name)
    for table in tables:
        if table.is_virtual and (measured := known.get(table.name)):
            curves, rows = measured.miss_curves, table.table.rows
            holds = len(curves) == 1 and curves[0].cache_rows[-1] <= rows
            known[table.name] = replace(measured, rows=rows, miss_curves=curves * holds, row_edges=(), id_shares=())
    return Profile(known.values())


def with_dram_as_ssd(topology: Topology, tables: Sequence[ModelTable]) -> Topology:
    """Virtual tables are priced as `key_value`. If all keep their rows in DRAM, a miss crosses only the host link."""
    kernels = {k for table in tables for k in table.kernels if nearest_kernel(k) is ComputeKernel.KEY_VALUE}
    if kernels != {"dram_virtual_table"}:
        return topology
    return Topology(**{**vars(topology), "ssd_bandwidth": topology.host_link_bandwidth}, warn=False)
