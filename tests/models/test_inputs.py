import dataclasses
import pickle

import numpy as np
import pytest

from optplan import Constraints, InvalidInput, PerfModel, Plan, Table, Topology, optimize
from optplan.models.common.enums import Memory
from optplan.models.common.units import parse_bytes
from optplan.models.inputs.job import Job
from optplan.models.inputs.presets import PLAUSIBLE_BANDWIDTHS, PRESETS
from optplan.models.sharding.candidates import splits_of
from tests.optplan.sample_plans import plan_of

TABLE = Table("user", 1000, 64)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Table("t", 0, 4), "table 't': rows must be between 1"),
        (lambda: Table("t", 1.5, 4), "rows must be a whole number"),
        (lambda: Table("t", True, 4), "rows must be a whole number"),
        (lambda: Table("t", float("inf"), 4), "rows must be a whole number"),
        (lambda: Table(" ", 1, 4), "name must be non-empty text"),
        (lambda: Table("t", 1, 4, pooling_factors=[float("nan")]), "pooling_factors must be between"),
        (lambda: Table("t", 1, 4, pooling_factors=[]), "must not be empty"),
        (lambda: Table("t", 1, 4, pooling_factors=[1, 2], batch_sizes=[8]), "pooling_factors has 2, batch_sizes has 1"),
        (lambda: Table("t", 1, 4, feature_names=["a", "a"]), "repeats a name"),
        (lambda: Table("t", 1, 4, pooling="summ"), "did you mean 'sum'"),
        (lambda: Table("t", 1, 4, pooling="none", weighted=True), "takes no weights"),
        (lambda: Topology(16_385), "between 1 and 16,384"),
        (lambda: Topology(6, local_world_size=4), "does not divide"),
        (lambda: Topology(2, hbm=["1 GiB"]), "lists 1 amounts for 2 ranks"),
        (lambda: Topology(2, hbm="80 Gb"), "could mean bits"),
        (lambda: Topology(2, hbm_bandwith=1e9), "did you mean 'hbm_bandwidth'"),
        (lambda: Topology(2, hbm_bandwidth=0), "at least one byte per second"),
        (lambda: Topology.preset("h101", 2), "did you mean 'h100'"),
        (lambda: Constraints(sharding_types=["rowwise"]), "did you mean 'row_wise'"),
        (lambda: Constraints(min_partition=64, max_partition=32), "above max_partition"),
        (lambda: Constraints(cache_load_factor=0), "above 0"),
        (lambda: Job(Topology(2), []), "no tables"),
        (lambda: Job(Topology(2), [TABLE, TABLE]), "2 tables are named 'user'"),
        (lambda: Job(Topology(2), iter(lambda: TABLE, None)), "more than 100,000 tables"),
        (lambda: Job(Topology(2), [TABLE], constraints={"usr": Constraints()}), "did you mean 'user'"),
        (lambda: Job(Topology(2), [TABLE], constraints={"*": Constraints(ranks=[2])}), "the last rank is 1"),
        (lambda: Job(Topology(2), [Table("t", 1, 8, dtype="int8")]), "needs inference=True"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(InvalidInput, match=message):
        make()


@pytest.mark.parametrize(
    ("topology", "constraints", "message"),
    [
        (Topology(2, device="cpu"), Constraints(compute_kernels=["fused_uvm"]), "needs cuda"),
        (Topology(2), Constraints(compute_kernels=["key_value"]), "needs ssd"),
        (Topology(2), Constraints(sharding_types=["row_wise"], group="g"), "whole on one rank"),
        (Topology(2), Constraints(sharding_types=["data_parallel"], ranks=[0]), "fills a block of 2 ranks"),
        (Topology(2), Constraints(sharding_types=["table_wise"], max_partition=32), "columns must split"),
        (Topology(2), Constraints(min_partition=24, max_partition=28), "no multiple of 4 from 24 to 28"),
    ],
)
def test_constraints_that_allow_nothing_say_why(topology, constraints, message):
    with pytest.raises(InvalidInput, match=f"table 'user'.*{message}"):
        optimize(topology, [TABLE], constraints={"user": constraints}, solver="greedy")


@pytest.mark.parametrize(("phase", "message"), [(-1.0, "negative"), (np.nan, "non-finite"), ("slow", "one number")])
def test_a_perf_model_with_senseless_times_is_refused(phase, message):
    class Broken(PerfModel):
        def phases(self, shard):
            return {"step": phase}

    with pytest.raises(InvalidInput, match=f"Broken: phase 'step'.*{message}"):
        optimize(Topology(2), [TABLE], perf_model=Broken(), solver="greedy")


def test_inputs_are_frozen_and_canonical():
    assert Table("t", 4e7, np.int64(8), pooling_factors=2, pooling="MEAN") == Table(
        "t", 40_000_000, 8, pooling_factors=[2.0], feature_names=["t"], pooling="mean"
    )
    assert Topology(2, hbm=["1 GiB", 2**30]) == Topology(2, hbm="1024 MiB")
    assert parse_bytes("hbm", "1.5 GB") == 1_500_000_000
    with pytest.raises(dataclasses.FrozenInstanceError):
        TABLE.rows = 1


def test_topology_defaults():
    assert [Topology(size, warn=False).local_world_size for size in (4, 12, 16)] == [4, 6, 8]
    assert Topology(1).capacity(Memory.HBM)[0] == 68 * 10**9
    assert Topology(1, device="cpu").capacity(Memory.HBM)[0] == 0
    assert [Topology.preset("gb200", size).ranks_per_pod for size in (16, 144)] == [16, 72]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.filterwarnings("error")
def test_each_bandwidth_warns_when_it_is_a_thousand_times_off(preset):
    for size in (1, 3, 4, 64):
        usual = Topology(size, preset=preset)
    Topology(2, preset=preset, device="cpu", intra_host_bandwidth="0.5 GB/s")
    for field in PLAUSIBLE_BANDWIDTHS:
        for factor in (1e-3, 1e3):
            with pytest.warns(UserWarning, match=f"{field} is .* GB/s, but real hardware has"):
                dataclasses.replace(usual, **{field: factor * getattr(usual, field)})


@pytest.mark.filterwarnings("error")
def test_a_size_that_is_neither_given_nor_the_presets_warns():
    with pytest.warns(UserWarning, match="local_world_size is guessed to be 6, as the preset's 8"):
        assert Topology(12) == Topology(12, local_world_size=6)
    with pytest.warns(UserWarning, match="pod_size is guessed to be 16, as the preset's 18"):
        Topology.preset("gb200", 128)
    dataclasses.replace(Topology(12, local_world_size=6), hbm="1 GiB")


@pytest.mark.filterwarnings("error")
def test_a_stored_plan_does_not_warn_again(tmp_path):
    plan = plan_of(topology=Topology(12, hbm_bandwidth=2039, warn=False))
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == pickle.loads(pickle.dumps(plan)) == plan


def test_a_name_overrides_globs_field_by_field():
    given = {
        "user": Constraints(min_partition=8),
        "*": Constraints(min_partition=64, ranks=[1]),
        "u*": Constraints(ranks=[0]),
    }
    assert Job(Topology(2), [TABLE], constraints=given).constraints == {"user": Constraints(min_partition=8, ranks=[0])}


@pytest.mark.parametrize(
    ("dim", "world_size", "options", "widths"),
    [
        (128, 8, {}, [128, 64, 32]),
        (96, 2, {}, [96, 48, 32]),
        (10, 8, {"min_partition": 4}, [10]),
        (64, 4, {"min_partition": 4}, [64, 32, 16, 8]),
        (64, 16, {"min_partition": 4}, [64, 32, 16, 8, 4]),
        (4096, 2, {"max_partition": 64}, [64]),
        (16_384, 2, {}, [2048]),
    ],
)
def test_column_widths(dim, world_size, options, widths):
    table = Table("t", 100, dim)
    constraints = Constraints(sharding_types=["column_wise"], compute_kernels=["fused"], **options)
    assert [split.width for split in splits_of(Job(Topology(world_size), [table]), table, constraints)] == widths


def test_inference_is_quantised_and_has_no_backward_phases():
    tables = [Table(dtype, 1024, 64, dtype=dtype) for dtype in ("fp16", "int8", "int4")]
    plan = optimize(Topology(1, device="cpu"), tables, inference=True, work_limit=0.1)
    assert {placement.compute_kernel for placement in plan.placements} == {"quant"}
    assert not [phase for phase in plan.phases if "backward" in phase.name]
    assert plan.state_bytes == (1024 * (128 + 68 + 36),)


def test_a_plan_of_too_many_shards_is_refused_before_it_is_built():
    tables = [Table(f"t{index}", 10, 4) for index in range(4000)]
    replicated = {"*": Constraints(sharding_types=["data_parallel"])}
    with pytest.raises(InvalidInput, match="65,536,000 shards"):
        optimize(Topology(16_384), tables, constraints=replicated, solver="greedy")
