"""When one rank fails, every process ends, and the cause is there to be seen."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

from optplan.runtime.comm import ranks
from tests.optplan.runtime import failing_jobs


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has started CUDA cannot be forked")
def test_every_rank_ends_with_an_error(tmp_path):
    command, root = [sys.executable, "-m", failing_jobs.__name__, tmp_path], Path(__file__).parents[3]
    endings = json.loads(subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout)
    assert list(endings) == [job.__name__ for job in failing_jobs.JOBS]
    for job, (codes, errors) in endings.items():
        assert codes == [1, 1], (job, codes, errors)
        if job == "by_skipping_a_backward":
            assert all("OptplanError: the ranks are out of step" in error for error in errors), errors
        else:
            assert "ValueError: the cause" in errors[1], (job, errors)


def test_groups_are_shut_down_in_the_order_in_which_they_were_made():
    made, closed = [ranks.Ranks() for _ in range(20)][::-1], []
    with patch.object(ranks, "_ISOLATED", type(ranks._ISOLATED)()), patch.object(ranks, "_group_like") as group_like:
        group_like.side_effect = lambda _, name, *__: Mock(shutdown=lambda: closed.append(name))
        for number, each in enumerate(made):
            each._move_to_own_group(number, torch.device("cpu"))
        ranks._close_isolated()
    assert closed == list(range(20))
