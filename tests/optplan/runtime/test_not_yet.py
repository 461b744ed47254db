from dataclasses import replace

import pytest

from optplan import InvalidInput, Plan, Table
from optplan.runtime import ShardedEmbeddings
from tests.optplan.runtime.plans import plan_of, topology_of


@pytest.mark.parametrize(
    ("exchange", "options", "message"),
    [
        ("distinct_rows", {}, "distinct rows"),
        ("outputs", {"wire": "bf16"}, "bf16"),
        ("outputs", {"replicas": 2}, "replicas"),
    ],
)
def test_what_the_runtime_cannot_run_is_refused(on_ranks, exchange, options, message):
    tables = [Table("t", 10, 4)]
    placement = replace(plan_of(1, tables, "table_wise")["t"], exchange=exchange)
    with pytest.raises(InvalidInput, match=message):
        on_ranks(2, ShardedEmbeddings, Plan.from_placements(topology_of(2), tables, [placement], **options))
