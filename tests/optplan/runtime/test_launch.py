import os

import pytest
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
