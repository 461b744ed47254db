"""A table whose rows are sorted by frequency, on real ranks."""

from unittest.mock import patch

import numpy as np

from optplan import Constraints, Profile, Table, Topology, optimize
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.synthetic import random_batch
from tests.optplan.runtime.reference import this_rank
from tests.solvers.tiny import sorted_by_frequency

BY_ROWS = Constraints(sharding_types="row_wise")


def ids_looked_up(plan):
    embeddings, job = ShardedEmbeddings(plan, 0.01), plan.job
    [lookup] = embeddings.lookups
    with patch.object(lookup, "forward", wraps=lookup.forward) as forward:
        embeddings(random_batch(job.tables, job.batch_size, seed=this_rank(), profile=job.profile))
    return len(forward.call_args.args[0].ids)


def test_no_holder_gets_far_more_ids_than_the_mean(on_ranks):
    table = Table("t", 200_000, 16, pooling_factors=100)
    options = {"batch_size": 512, "profile": Profile([sorted_by_frequency(table)]), "work_limit": 0.1}
    plan = optimize(Topology(4, device="cpu"), [table], constraints={"t": BY_ROWS}, **options)
    ids = on_ranks(4, ids_looked_up, plan)
    assert sum(ids) == 4 * 512 * 100 and max(ids) <= 1.5 * np.mean(ids)
