import os
import resource

import pytest

from optplan import OptplanError, Table
from optplan.runtime import ShardedEmbeddings
from tests.optplan.runtime.plans import plan_of
from tests.optplan.runtime.reference import this_rank


def save_until_rank_1_has_no_room(plan, folder):
    """A limit on a file's size fails a write just as a full disk does, with another errno."""
    embeddings, limits = ShardedEmbeddings(plan, 0.01), resource.getrlimit(resource.RLIMIT_FSIZE)
    embeddings.save(folder)
    before = sorted(os.listdir(folder))
    if this_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OptplanError, match=r"rank 1 could not save.*File too large"):
            embeddings.save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    embeddings.load(folder)
    return before


def test_every_rank_hears_why_a_write_failed_and_the_last_checkpoint_stays(on_ranks, tmp_path):
    plan = plan_of(2, [Table("t", 10_000, 64)], "row_wise")
    assert on_ranks(2, save_until_rank_1_has_no_room, plan, tmp_path)[0] == sorted(os.listdir(tmp_path))
