"""Jobs on two ranks, of which one fails. `python -m` runs them all, and prints how each rank of each has ended.

Each rank is a fork that leaves through Python's own shutdown, since that is where a failed job may hang.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo  # once, and not in each fork
import torch.distributed as dist
from numba.core.registry import cpu_target
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

from optplan import Table
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.comm import watchdog
from optplan.runtime.lookups.fused import CpuLookup
from tests.optplan.runtime.plans import even_plan, topology_of

PLAN = even_plan(topology_of(2), [(Table("t", 8, 4), "row_wise", [0])])
SECONDS_TO_END = 60


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.top = ShardedEmbeddings(PLAN, 0.1), torch.nn.Linear(4, 1)

    def forward(self, batch):
        return self.top(self.tables(batch)["t"]).sum()


def epoch(model, tables, steps, at=lambda step, point: None):
    batches = [Batch.from_bags({"t": [[1, 7]]}) for _ in range(steps)]
    for step, (batch, upcoming) in enumerate(itertools.pairwise([*batches, None])):
        loss = model(batch)
        at(step, "forward")
        if upcoming is not None:
            tables.prefetch(upcoming)
        if at(step, "prefetch") != "skip":
            loss.backward()


def failing(rank, *place):
    def at(*here):
        if rank == 1 and here == place:
            raise ValueError("the cause")

    return at


def after_a_prefetch_in_a_join(rank, model):
    wrapped = DistributedDataParallel(model)
    with Join([wrapped, model.tables]):
        epoch(wrapped, model.tables, 2 + rank, failing(rank, 1, "prefetch"))


def and_then_closes(rank, model):
    try:
        after_a_prefetch_in_a_join(rank, model)
    finally:
        model.tables.close()
        dist.destroy_process_group()


def before_the_first_prefetch(rank, model):
    epoch(model, model.tables, 3, failing(rank, 0, "forward"))


def while_it_serves_the_others(rank, model):
    with patch.object(CpuLookup, "update", side_effect=ValueError("the cause") if rank else None), Join([model.tables]):
        epoch(model, model.tables, 0 if rank else 3)


def by_skipping_a_backward(rank, model):
    epoch(model, model.tables, 4, lambda *here: "skip" if rank == 1 and here == (1, "prefetch") else None)


JOBS = [
    after_a_prefetch_in_a_join,
    and_then_closes,
    before_the_first_prefetch,
    while_it_serves_the_others,
    by_skipping_a_backward,
]


def run_rank(job, rank, folder):
    signal.alarm(SECONDS_TO_END)
    os.dup2(os.open(folder / f"{job.__name__}-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    watchdog.PATIENCE_SECONDS = 0.2
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / job.__name__), 2), rank=rank, world_size=2)
    job(rank, Model())


def main(folder):
    endings = {}
    cpu_target.target_context.refresh()  # or each rank would spend a second on it
    for job in JOBS:
        children = []
        for rank in range(2):
            children.append(os.fork())
            if not children[-1]:
                return run_rank(job, rank, folder)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        endings[job.__name__] = codes, [(folder / f"{job.__name__}-{rank}").read_text() for rank in range(2)]
    return print(json.dumps(endings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
