import numpy as np
import pytest

from optplan.runtime.bench.timing import steady_medians


def test_a_machine_that_slows_down_in_mid_round_favours_no_task():
    ms = np.full((2, 5, 3), 10.0)
    ms[:, 3:] = ms[1, 2] = 20  # plain medians would be 10 and 20
    first, second = steady_medians(ms)
    assert first == pytest.approx(second)
    assert steady_medians(ms * [[[1]], [[3]]]) == pytest.approx([first, 3 * first])
