import pytest
import torch

from optplan.runtime.inputs.batch_checks import BatchChecker
from optplan.runtime.inputs.bucketize import Bucketizer
from optplan.runtime.routing.id_routes import IdRoutes
from optplan.runtime.routing.routing import Routing
from tests.optplan.runtime.plans import assorted_tables, batch_of, plan_of


@pytest.mark.parametrize("seed", range(12))
def test_the_compiled_loop_agrees_with_the_operator_that_gpus_use(seed):
    tables, cpu = assorted_tables(), torch.device("cpu")
    routing = Routing(plan_of([2, 6, 8][seed % 3], tables, "row_wise", seed=seed), rank=0)
    batch = BatchChecker(routing, {}, cpu).check(batch_of(tables, seed, variable=seed % 2))
    bucketizers = [Bucketizer(split, cpu) for split in IdRoutes(routing).row_splits]
    assert bucketizers
    for bucketizer in bucketizers:
        ours, theirs = bucketizer.split_on_cpu(batch), bucketizer.split_with_fbgemm(batch)
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0, check_dtype=False)
