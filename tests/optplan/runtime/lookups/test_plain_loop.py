from unittest.mock import patch

import pytest
import torch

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


@pytest.mark.parametrize(("kernel", "loop", "is_taken"), [(457, 232, True), (105, 117, False), (120, 110, False)])
def test_the_loop_is_taken_only_where_it_clearly_wins(kernel, loop, is_taken):
    with patch.object(plain_loop, "_least_seconds", return_value=[kernel / 1e6, loop / 1e6]):
        assert plain_loop.is_faster.__wrapped__() is is_taken


def test_the_trial_draws_none_of_the_users_random_numbers():
    before = torch.get_rng_state()
    plain_loop.is_faster.__wrapped__()
    assert torch.equal(torch.get_rng_state(), before)
