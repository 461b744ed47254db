import pytest

from optplan import Constraints, InvalidInput, Placement, Plan, Shard, Table, Topology

TOPOLOGY = Topology(4, local_world_size=2, hbm="1 GiB", ddr=0)
TABLE = Table("t", 10, 64)


def placed(kind, *shards, kernel="fused", name="t"):
    return Placement(
        name, kind, kernel, [Shard(rank, (row, col), (rows, width)) for rank, row, col, rows, width in shards]
    )


WHOLE = placed("table_wise", (0, 0, 0, 10, 64))
HALVES = placed("column_wise", (0, 0, 0, 10, 32), (3, 0, 32, 10, 32))


@pytest.mark.parametrize(
    "placement",
    [
        WHOLE,
        HALVES,
        placed("column_wise", (1, 0, 0, 10, 60), (1, 0, 60, 10, 4)),
        placed("row_wise", (0, 0, 0, 9, 64), (2, 9, 0, 0, 64), (3, 9, 0, 1, 64)),
        placed("grid_shard", (2, 0, 0, 5, 32), (3, 5, 0, 5, 32), (2, 0, 32, 5, 32), (3, 5, 32, 5, 32)),
        placed("data_parallel", *[(rank, 0, 0, 10, 64) for rank in range(4)], kernel="dense"),
    ],
)
def test_legal_shapes_are_priced(placement):
    assert Plan.from_placements(TOPOLOGY, [TABLE], [placement]).critical_path_ms > 0


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ([], "placed 0 times"),
        ([WHOLE, WHOLE], "placed 2 times"),
        ([WHOLE, placed("table_wise", (0, 0, 0, 1, 4), name="u")], "no table is named 'u'"),
        ([placed("table_wise")], "no shards"),
        ([placed("table_wise", (4, 0, 0, 10, 64))], "outside the topology"),
        ([placed("table_wise", (0, 0, 0, 9, 64))], "do not cover"),
        ([placed("table_wise", (0, 0, 0, 10, 32), (1, 0, 32, 10, 32))], "does not split columns"),
        ([placed("column_wise", (0, 0, 0, 10, 32), (1, 0, 28, 10, 36))], "gap or overlaps"),
        ([placed("column_wise", (0, 0, 0, 10, 30), (1, 0, 30, 10, 34))], "multiple of 4"),
        ([placed("column_wise", (0, 0, 0, 5, 64), (1, 5, 0, 5, 64))], "does not split rows"),
        ([placed("table_column_wise", (1, 0, 0, 10, 32), (2, 0, 32, 10, 32))], "on one host"),
        ([placed("row_wise", (1, 0, 0, 5, 64), (0, 5, 0, 5, 64))], "in rank order"),
        ([placed("table_row_wise", (1, 0, 0, 5, 64), (2, 5, 0, 5, 64))], "fill one host"),
        ([placed("table_row_wise", (0, 0, 0, 3, 64), (1, 3, 0, 7, 64))], "split evenly"),
        ([placed("table_row_wise", (0, 0, 0, 10, 64))], "needs 2 shards"),
        ([placed("data_parallel", (0, 0, 0, 10, 64), kernel="dense")], "one copy on each rank"),
        ([placed("table_wise", (0, 0, 0, 10, 64), kernel="dense")], "dense kernel"),
        ([placed("table_wise", (0, 0, 0, 10, 64), kernel="quant")], "training cannot use it"),
        ([placed("table_wise", (0, 0, 0, 10, 64), kernel="fused_uvm")], "of ddr and has 0 B: 2,600 bytes short"),
    ],
)
def test_illegal_plans_are_refused(placements, message):
    with pytest.raises(InvalidInput, match=message):
        Plan.from_placements(TOPOLOGY, [TABLE], placements)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (Constraints(sharding_types=["row_wise"]), "sharding_types"),
        (Constraints(compute_kernels=["fused_uvm"]), "compute_kernels"),
        (Constraints(min_partition=64), "min_partition is 64"),
        (Constraints(max_partition=16), "the limit is 16"),
        (Constraints(ranks=[0, 1]), "allows only"),
        (Constraints(group="g"), "whole on one rank"),
    ],
)
def test_constraints_are_checked(constraints, message):
    with pytest.raises(InvalidInput, match=message):
        Plan.from_placements(TOPOLOGY, [TABLE], [HALVES], constraints={"t": constraints})


def test_a_group_on_two_ranks_is_refused():
    placements = [WHOLE, placed("table_wise", (1, 0, 0, 10, 64), name="u")]
    with pytest.raises(InvalidInput, match=r"group 'g' must sit on one rank, but is on ranks \[0, 1\]"):
        Plan.from_placements(
            TOPOLOGY, [TABLE, Table("u", 10, 64)], placements, constraints={"*": Constraints(group="g")}
        )
