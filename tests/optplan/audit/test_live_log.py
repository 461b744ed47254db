"""Audits what TorchRec logs on the spot."""

import logging

import pytest

from optplan import Constraints, Table, Topology
from optplan.audit import read_logged_plan
from optplan.models.inputs.job import Job

pytest.importorskip("torchrec")

from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.stats import EmbeddingStats

from optplan.torchrec import stock_plan

GPU_CHOICES = {
    "tw": Constraints(sharding_types="table_wise", compute_kernels="fused_uvm"),
    "cw": Constraints(sharding_types="column_wise", compute_kernels="fused_uvm_caching", cache_load_factor=0.3),
    "twcw": Constraints(sharding_types="table_column_wise", min_partition=64),
    "rw": Constraints(sharding_types="row_wise"),
    "twrw": Constraints(sharding_types="table_row_wise"),
    "grid": Constraints(sharding_types="grid_shard"),
}
JOBS = {
    "gpu": (Topology.preset("h200", 8, local_world_size=4), "adam", GPU_CHOICES),
    "cpu": (Topology(2, device="cpu", ddr_bandwidth="20 GB/s", intra_host_bandwidth="3 GB/s"), "sgd", {}),
}


def geometry(placement):
    """The log sorts a table's ranks, so it does not say which has which columns."""
    shards = placement.shards
    return sorted(s.rank for s in shards), [(s.offset, s.size) for s in shards], placement.cache_load_factor


@pytest.mark.parametrize("machine", JOBS)
def test_the_audit_recovers_the_job_that_torchrec_planned(tmp_path, caplog, machine):
    topology, optimizer, constraints = JOBS[machine]
    tables = [
        Table(name, 2_000_000 + index, 256, pooling_factors=3.5 * index + 0.5, dtype="fp16" if index % 2 else "fp32")
        for index, name in enumerate(GPU_CHOICES)
    ]
    tables.append(Table("clicks", 5_000_000, 64, pooling_factors=9, num_poolings=3, weighted=True, module="scored"))
    job = Job(topology, tables, batch_size=4096, optimizer=optimizer, constraints=constraints, cost_model="torchrec")
    with caplog.at_level(logging.INFO, "torchrec.distributed.planner.stats"):
        planned = stock_plan(job, stats=EmbeddingStats(), proposer=GreedyProposer())
    (tmp_path / "job.log").write_text(caplog.text)

    found = read_logged_plan(tmp_path / "job.log").plan

    assert [vars(table) | {"module": ""} for table in found.job.tables] == [
        vars(t) | {"module": ""} for t in job.tables
    ]
    for ours, theirs in zip(found.placements, planned.placements, strict=True):
        assert (ours.sharding_type, ours.compute_kernel) == (theirs.sharding_type, theirs.compute_kernel)
        assert geometry(ours) == geometry(theirs)
    assert (found.job.optimizer, found.job.topology.device) == (optimizer, topology.device)
    assert found.job.topology.local_world_size == topology.local_world_size
    assert found.critical_path_ms == pytest.approx(planned.critical_path_ms, rel=0.01)
