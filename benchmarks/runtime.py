"""Times a training step of the runtime beside TorchRec's DistributedModelParallel, and beside the bare TBE.

    python benchmarks/runtime.py [--types table_wise row_wise] [--batch-sizes 128 2048] [--pooling 1 10]

Both sides get the same placement, the fused kernel and the same KeyedJaggedTensors. A step is the embeddings' forward
and backward, from a prebuilt gradient for each feature. The sides take turns, and each figure is a median.
optplan runs twice: backward steps the tables, as it does for the peer, or else a torch optimizer does.
The type `dlrm` is a whole training step of TorchRec's DLRM through `shard`, and each side there has its own plan.
"""

import argparse
import logging
import os
import statistics
import time
from collections.abc import Callable
from itertools import cycle, product

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from runtime_dlrm import dlrm_steps
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from optplan import Placement, Plan, ShardingType, Table, Topology
from optplan.models.sharding.splits import make_shards
from optplan.runtime import Batch, RowwiseAdagrad, ShardedEmbeddings
from optplan.runtime.launch import LocalRanks
from optplan.runtime.synthetic import random_batch
from optplan.torchrec import JobModel, to_sharding_plan

Step = Callable[[Batch], None]

BARE = "bare_tbe"
DLRM = "dlrm"
BATCHES = 4
STEPS_PER_TURN = 2
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rowwise_adagrad": RowwiseAdagrad}


def make_plan(args: argparse.Namespace, case: str, batch_size: int, pooling: float) -> Plan:
    topology = Topology(1 if case == BARE else 2, device="cpu")
    kind = ShardingType.TABLE_WISE if case in (BARE, DLRM) else ShardingType(case)
    kernel = "dense" if kind is ShardingType.DATA_PARALLEL else "fused"
    rows = min(args.rows, 1000) if kind is ShardingType.DATA_PARALLEL else args.rows
    tables = [Table(f"t{index}", rows, args.dim, pooling_factors=pooling) for index in range(args.tables)]
    placements = []
    for index, table in enumerate(tables):
        first_ranks = {"table_wise": [index % topology.world_size], "column_wise": [0, 1]}.get(kind, [0])
        placements.append(Placement(table.name, kind, kernel, make_shards(table, kind, topology, first_ranks)))
    return Plan.from_placements(topology, tables, placements, batch_size=batch_size, optimizer=args.optimizer)


def keyed(batch: Batch) -> KeyedJaggedTensor:
    """A new one for each step, as from a data loader, so that no side gains from what it caches."""
    return KeyedJaggedTensor(list(batch.features), batch.ids, lengths=batch.lengths)


def our_step(plan: Plan, gradients: list[torch.Tensor]) -> Step:
    embeddings = ShardedEmbeddings(plan, 0.01)
    return lambda batch: torch.autograd.backward(list(embeddings(keyed(batch)).values()), gradients)


def our_step_by_optimizer(plan: Plan, gradients: list[torch.Tensor]) -> Step:
    embeddings = ShardedEmbeddings(plan)
    optimizer = OPTIMIZERS[plan.job.optimizer](embeddings.parameters(), lr=0.01)

    def step(batch: Batch) -> None:
        torch.autograd.backward(list(embeddings(keyed(batch)).values()), gradients)
        optimizer.step()
        optimizer.zero_grad()

    return step


def torchrec_step(plan: Plan, gradients: list[torch.Tensor]) -> Step:
    os.environ["LOCAL_WORLD_SIZE"] = str(plan.job.topology.local_world_size)
    logging.disable(logging.WARNING)
    model = JobModel(plan.job)
    sharding = to_sharding_plan(plan, model)
    sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=sharding, sharders=model.sharders())
    is_replicated = plan.placements[0].sharding_type is ShardingType.DATA_PARALLEL

    def step(batch: Batch) -> None:
        [pooled] = sharded(keyed(batch)).values()
        torch.autograd.backward(list(pooled.to_dict().values()), gradients)
        if is_replicated:  # TorchRec leaves these tables to the user's optimizer
            dense_optimizer.step()
            dense_optimizer.zero_grad()

    if is_replicated:
        from torchrec.optim import RowWiseAdagrad

        kind = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}.get(plan.job.optimizer, RowWiseAdagrad)
        dense_optimizer = kind(list(sharded.parameters()), lr=0.01)
    return step


def bare_step(plan: Plan, gradients: list[torch.Tensor], batches: list[Batch]) -> Step:
    """FBGEMM's defaults, with the offsets and one joined gradient built beforehand."""
    tbe = SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for table in plan.job.tables],
        optimizer=EmbOptimType[f"EXACT_{plan.job.optimizer.name}"],
    )
    tbe.init_embedding_weights_uniform(-0.01, 0.01)
    offsets = {batch: torch.ops.fbgemm.asynchronous_complete_cumsum(batch.lengths) for batch in batches}
    gradient = torch.cat(gradients, 1)
    return lambda batch: tbe(batch.ids, offsets[batch]).backward(gradient)


def measure(plan: Plan, seconds: float, is_dlrm: bool) -> list[float]:
    """This rank's median seconds per step: ours, the peer's, and ours by an optimizer or the DLRM's dense part's."""
    job, rank = plan.job, dist.get_rank()
    torch.set_num_threads(1)
    batches = [random_batch(job.tables, job.batch_size, seed=BATCHES * rank + index) for index in range(BATCHES)]
    gradients = [torch.randn(job.batch_size, table.dim) for table in job.tables]
    if is_dlrm:
        logging.disable(logging.WARNING)
        steps = [lambda batch, step=step: step(keyed(batch)) for step in dlrm_steps(job, list(map(keyed, batches)))]
    else:
        peer = bare_step(plan, gradients, batches) if dist.get_world_size() == 1 else torchrec_step(plan, gradients)
        steps = [our_step(plan, gradients), peer, our_step_by_optimizer(plan, gradients)]
    times: dict[Step, list[float]] = {step: [] for step in steps}
    for step, batch in product(times, batches):
        step(batch)
    stream, deadline, is_done = cycle(batches), time.perf_counter() + seconds, torch.zeros(1)
    while not is_done:
        for step in (steps[0], steps[1], steps[2], steps[1]):  # so that neither of ours warms the caches for the other
            dist.barrier()
            start = time.perf_counter()
            for _ in range(STEPS_PER_TURN):
                step(next(stream))
            times[step].append((time.perf_counter() - start) / STEPS_PER_TURN)
        dist.all_reduce(is_done.fill_(time.perf_counter() > deadline))
    return [float(np.median(samples)) for samples in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--types", nargs="+", default=["table_wise", "column_wise", "row_wise", "data_parallel", DLRM, BARE]
    )
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[128, 2048])
    parser.add_argument("--pooling", nargs="+", type=float, default=[2, 10])
    parser.add_argument("--tables", type=int, default=26)
    parser.add_argument("--rows", type=int, default=50_000, help="data-parallel tables have at most 1,000")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--optimizer", default="rowwise_adagrad", choices=OPTIMIZERS)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each row of the table")
    args = parser.parse_args()
    print("| Plan | Batch | Ids per bag | optplan, ms | Peer, ms | Ratio | By an optimizer, over by backward |")
    print("| --- |" + " ---: |" * 6)
    sharded = []
    with LocalRanks(1) as one, LocalRanks(2) as two:
        for case, batch_size, pooling in product(args.types, args.batch_sizes, args.pooling):
            ranks = one if case == BARE else two
            plan = make_plan(args, case, batch_size, pooling)
            ours, theirs, third = np.max(ranks.run(measure, plan, args.seconds, case == DLRM), 0) * 1e3
            name = f"{case}, whose dense part takes {third:.2f} ms" if case == DLRM else case
            cells = [name, batch_size, f"{pooling:g}", f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"]
            print("|", " | ".join(map(str, [*cells, "" if case == DLRM else f"{third / ours:.2f}"])), "|", flush=True)
            if case not in (BARE, DLRM, "data_parallel"):
                sharded.append(ours / theirs)
    if sharded:
        print(f"\nThe geometric mean of the sharded plans' ratios is {statistics.geometric_mean(sharded):.2f}.")


if __name__ == "__main__":
    main()
