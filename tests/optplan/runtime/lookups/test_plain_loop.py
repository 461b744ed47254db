from unittest.mock import patch

import pytest

from optplan import Table
from optplan.runtime.lookups import plain_loop
from tests.optplan.runtime.plans import assorted_tables, plan_of
from tests.optplan.runtime.reference import train_and_compare


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("is_faster", [False, True])
def test_both_of_fbgemms_loops_give_row_wise_adagrad_on_any_processor(is_faster, variable):
    plan = plan_of(1, [*assorted_tables(), Table("wide", 5, 256)], "table_wise", optimizer="rowwise_adagrad")
    with patch.object(plain_loop, "is_faster", return_value=is_faster):
        train_and_compare(plan, variable)
