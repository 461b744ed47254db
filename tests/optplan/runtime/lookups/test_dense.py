from unittest.mock import patch

import pytest

from optplan import Optimizer
from optplan.runtime.lookups import base, dense
from tests.optplan.runtime.plans import assorted_tables, plan_of
from tests.optplan.runtime.reference import SideBySide


def train_in_blocks(plan, variable):
    with patch.object(dense, "DENSE_GRADIENT_BYTES", 600), patch.object(base, "CHUNK_VALUES", 100):
        run = SideBySide(plan, variable=variable).train(3)
    assert {type(lookup) for lookup in run.embeddings.lookups} == {dense.DenseLookup, dense.LargeDenseLookup}
    run.compare_state()


@pytest.mark.parametrize(("world_size", "optimizer"), list(zip([1, 4, 2, 2], Optimizer, strict=True)))
def test_a_table_with_no_room_for_its_gradient_trains_in_blocks(on_ranks, world_size, optimizer):
    plan = plan_of(world_size, assorted_tables(), "data_parallel", optimizer=optimizer)
    on_ranks(world_size, train_in_blocks, plan, optimizer == "adam")
