from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optplan import InvalidInput, Placement, Plan, Table, Topology, diff
from optplan.models.costs.transfers import Transfer
from optplan.models.sharding.splits import row_shards
from tests.optplan.sample_plans import TABLES, mixed_plan, place, plan_of

USER_WEIGHTS = 1000 * 64 * 4
SGD = {"optimizer": "sgd"}


def test_the_same_plan_has_no_changes():
    result = diff(mixed_plan(), mixed_plan())
    assert (bool(result), result.moved_bytes, result.transfers, result.warnings) == (False, 0, (), ())


@pytest.mark.parametrize(
    ("optimizer", "moved"),
    [
        ("sgd", USER_WEIGHTS),
        ("rowwise_adagrad", USER_WEIGHTS + 4000),
        ("adagrad", 2 * USER_WEIGHTS),
        ("adam", 3 * USER_WEIGHTS),
    ],
)
def test_weights_move_with_their_optimizer_state(optimizer, moved):
    options = {"optimizer": optimizer}
    result = diff(plan_of(options=options), plan_of(options=options, user=("table_wise", [2])))
    assert result.moved_bytes == result.new.state_bytes[2] == moved
    assert result.transfers == (Transfer("user", 0, 2, (0, 0), (1000, 64)),)


def test_a_replica_already_in_place_does_not_move():
    whole, replicated = plan_of(options=SGD), plan_of(options=SGD, user=("data_parallel",))
    wider = plan_of(topology=Topology(6), options=SGD, user=("data_parallel",))
    assert diff(whole, replicated).moved_bytes == 3 * USER_WEIGHTS
    assert diff(replicated, whole).moved_bytes == diff(wider, replicated).moved_bytes == 0
    assert [(t.source, t.destination) for t in diff(replicated, wider).transfers] == [(0, 4), (1, 5)]


def test_added_dropped_and_grown_tables():
    tables = [replace(TABLES[0], rows=5000), TABLES[1], Table("ad", 7, 4)]
    result = diff(plan_of(options=SGD), plan_of(tables, options=SGD, user=("table_wise", [1])))
    assert (result.added, result.dropped, result.resized) == (("ad",), ("country",), ("user",))
    assert result.moved_bytes == USER_WEIGHTS
    assert "3 tables changed (1 added, 1 dropped, 1 resized); 250.00 KiB moves" in str(result)
    assert "rows was 1,000, and is now 5,000" in str(result)
    assert "table_wise fused on 1" in result._repr_html_()


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        (plan_of(), plan_of(user=("data_parallel",)), "'user' moves into data-parallel"),
        (plan_of(user=("data_parallel",)), plan_of(), "'user' moves out of data-parallel"),
        (plan_of(), plan_of(user=("column_wise", [0, 0])), "'user' gets a new column split"),
        (plan_of(), plan_of([replace(TABLES[0], rows=10)]), "'user' shrinks"),
        (plan_of(), plan_of(options=SGD), "optimizer changes"),
        (plan_of(options=SGD), plan_of(options=SGD, user=("column_wise", [0, 1])), None),
        (plan_of(user=("column_wise", [0, 1])), plan_of(user=("grid_shard", [2, 0])), None),
    ],
)
def test_warnings(old, new, warning):
    assert [warning in found for found in diff(old, new).warnings] == ([True] if warning else [])


def test_only_plans_are_compared():
    with pytest.raises(InvalidInput, match="must be a Plan"):
        diff("old.json", mixed_plan())


@st.composite
def plans(draw):
    topology = Topology(draw(st.sampled_from([2, 4, 6])), local_world_size=2)
    table = Table("t", draw(st.integers(1, 9)), draw(st.sampled_from([24, 48])))
    kind = draw(st.sampled_from(["table_wise", "column_wise", "row_wise", "grid_shard", "data_parallel", "uneven"]))
    if kind == "uneven":
        cuts = [draw(st.integers(0, table.rows)) for _ in range(topology.world_size - 1)]
        rows = np.diff([0, *sorted(cuts), table.rows])
        placement = Placement("t", "row_wise", "fused", row_shards(table, range(topology.world_size), rows))
    else:
        starts = {"table_wise": 1, "column_wise": 1, "grid_shard": 2}.get(kind, topology.world_size)
        ranks = st.sampled_from(range(0, topology.world_size, starts))
        pieces = draw(st.integers(1, 3)) if kind in ("column_wise", "grid_shard") else 1
        placement = place(table, kind, [draw(ranks) for _ in range(pieces)], topology)
    return Plan.from_placements(topology, [table], [placement], **SGD)


def cells(offset, size):
    return np.s_[offset[0] : offset[0] + size[0], offset[1] : offset[1] + size[1]]


def held(plan):
    mask = np.zeros((6, 9, 48), int)
    for rank, offset, size in plan["t"].shards:
        mask[rank][cells(offset, size)] = 1
    return mask


@settings(derandomize=True, deadline=None, max_examples=200)
@given(plans(), plans())
def test_transfers_bring_each_rank_exactly_what_it_lacks(old, new):
    result, before = diff(old, new), held(old)
    received = np.zeros_like(before)
    for _, source, destination, offset, size in result.transfers:
        assert min(size) > 0 and before[source][cells(offset, size)].all()
        received[destination][cells(offset, size)] += 1
    lacking = held(new) * (1 - before) * before.any(axis=0)
    assert np.array_equal(received, lacking)
    assert result.moved_bytes == 4 * lacking.sum()
