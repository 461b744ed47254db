import multiprocessing
import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from optplan import OptplanError
from optplan.runtime.launch import LocalRanks


def fail_on_rank_1(fault):
    if dist.get_rank() == 1 and fault == "raise":
        raise KeyError("lost")
    if dist.get_rank() == 1 and fault == "die":
        os._exit(1)
    dist.barrier()
    return dist.get_rank()


def test_a_failed_rank_is_reported_and_the_next_run_starts_anew():
    with LocalRanks(2) as ranks:
        with pytest.raises(KeyError, match="lost"):
            ranks.run(fail_on_rank_1, "raise")
        with pytest.raises(OptplanError, match="rank 1 died"):
            ranks.run(fail_on_rank_1, "die")
        assert ranks.run(fail_on_rank_1, None) == [0, 1]


def how_this_rank_started():
    return type(multiprocessing.current_process()).__name__


def test_ranks_are_spawned_where_there_is_a_gpu(on_ranks):
    with patch.object(torch.cuda, "is_available", return_value=True), LocalRanks(1) as ranks:
        assert ranks.run(how_this_rank_started) == ["SpawnProcess"]
    assert on_ranks(1, how_this_rank_started) == ["ForkServerProcess"]
