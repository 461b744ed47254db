"""Trains a scaled twin of MLPerf's DLRMv4 with compact and with expanded outputs, beside TorchRec.

    python benchmarks/runtime_dlrmv4.py [--batch-size 8] [--distinct 0.025] [--steps 4]

The twin has the 11 tables of `mlperf-dlrmv4`, at their width and with histories of their length, but with fewer rows
and samples, on two CPU ranks. A two-layer MLP takes each vector, and each sample's results are averaged. All sides have
the same placement and batches, and take turns. A time is the median of whole training steps, and a peak is how much
the fullest process grows in a step.
"""

import argparse
import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, softplus
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from optplan import Placement, Plan, ShardingType, Topology, examples
from optplan.measure.peak import peak_growth
from optplan.models.sharding.splits import make_shards
from optplan.runtime import CompactRows, ShardedEmbeddings
from optplan.runtime.launch import LocalRanks
from optplan.torchrec import JobModel, to_sharding_plan

LookUp = Callable[[KeyedJaggedTensor], Mapping[str, Tensor | CompactRows]]

ROWS_SCALE, FEWEST_ROWS, RATE = 1 / 4000, 4000, 0.01
SIDES = ["optplan, compact", "optplan, expanded", "TorchRec"]


def twin_plan(batch_size: int, exchange: str) -> Plan:
    """The tables with histories are split by rows, and have this exchange."""
    topology, tables, placements = Topology(2, device="cpu"), [], []
    for index, table in enumerate(examples.load("mlperf-dlrmv4").tables):
        table = replace(table, rows=max(FEWEST_ROWS, round(table.rows * ROWS_SCALE)), compact=False)
        has_history = len(table.feature_names) > 1
        kind = ShardingType.ROW_WISE if has_history else ShardingType.TABLE_WISE
        shards = make_shards(table, kind, topology, [0 if has_history else index % 2])
        placements.append(Placement(table.name, kind, "fused", shards, exchange=exchange if has_history else "outputs"))
        tables.append(table)
    return Plan.from_placements(topology, tables, placements, batch_size=batch_size, optimizer="rowwise_adagrad")


def twin_batch(plan: Plan, distinct: float, seed: int) -> KeyedJaggedTensor:
    """This share of each history's ids are distinct."""
    random, size, keys, ids, lengths = np.random.default_rng(seed), plan.job.batch_size, [], [], []
    for table in plan.job.tables:
        for name, length in zip(table.feature_names, map(round, table.pooling_factors), strict=True):
            rows = random.choice(table.rows, size if length == 1 else round(distinct * size * length), replace=False)
            keys.append(name)
            ids.append(random.permutation(np.resize(rows, size * length)))
            lengths += [length] * size
    return KeyedJaggedTensor(keys, torch.from_numpy(np.concatenate(ids)), lengths=torch.tensor(lengths))


class Model(nn.Module):
    def __init__(self, look_up: LookUp, dim: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.look_up, self.mlp = look_up, nn.Sequential(nn.Linear(dim, 256), nn.ReLU(), nn.Linear(256, 64))

    def forward(self, batch: KeyedJaggedTensor) -> Tensor:
        total = torch.zeros([])
        for output in self.look_up(batch).values():
            rows, inverse = output if isinstance(output, CompactRows) else (output, torch.arange(len(output)))
            total = total + embedding_bag(inverse.view(batch.stride(), -1), self.mlp(rows), mode="mean")
        return softplus(total).mean()

    def step(self, batch: KeyedJaggedTensor) -> None:
        """Backward steps the tables. The MLP's gradient is made, and its small update is left out."""
        self.mlp.zero_grad()
        self(KeyedJaggedTensor(batch.keys(), batch.values(), lengths=batch.lengths())).backward()


def torchrec_look_up(plan: Plan) -> LookUp:
    """Its `use_index_dedup` has no operator for the CPU, and would expand the rows as well."""
    model, sharders = JobModel(plan.job, RATE), JobModel.sharders()
    sharding = to_sharding_plan(plan, model, sharders)
    sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=sharding, sharders=sharders)
    return lambda batch: {key: each.values() for part in sharded(batch).values() for key, each in part.items()}


def measure(args: argparse.Namespace) -> tuple[list[float], list[int], list[float]]:
    """Each side's seconds and peak, and how far the two ways' first updates of the tables and MLP gradients differ."""
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    ours, theirs = (twin_plan(args.batch_size, exchange) for exchange in ("distinct_rows", "outputs"))
    histories = [name for table in ours.job.tables for name in table.feature_names if name.endswith("history")]
    embeddings = [ShardedEmbeddings(ours, RATE, compact=names) for names in (histories, [])]
    look_ups = [*embeddings, torchrec_look_up(theirs)]
    models = [Model(look_up, ours.job.tables[0].dim) for look_up in look_ups]
    first, *batches = (twin_batch(ours, args.distinct, 2 * step + dist.get_rank()) for step in range(1 + args.steps))

    before = {name: embeddings[0].full_weight(name) for name in ours}
    for model in models:
        model.step(first)
    updates = ([each.full_weight(name) - weight for each in embeddings] for name, weight in before.items())
    gradients = zip(*([each.grad for each in model.mlp.parameters()] for model in models[:2]), strict=True)
    errors = [max(float((a - b).norm() / b.norm()) for a, b in pairs) for pairs in (updates, gradients)]

    seconds = np.zeros((len(batches), len(models)))
    for step, side in np.ndindex(seconds.shape):
        dist.barrier()
        start = time.perf_counter()
        models[side].step(batches[step])
        seconds[step, side] = time.perf_counter() - start
    # New modules, since the old ones have buffers at hand that would not count.
    models[:2] = [
        Model(ShardedEmbeddings(ours, RATE, compact=names), ours.job.tables[0].dim) for names in (histories, [])
    ]
    return np.median(seconds, 0).tolist(), [peak_growth(partial(model.step, first)) for model in models], errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--distinct", type=float, default=0.025, help="the share of a history's ids")
    parser.add_argument("--steps", type=int, default=4)
    with LocalRanks(2) as ranks:
        seconds, peaks, errors = (
            np.max(each, 0) for each in zip(*ranks.run(measure, parser.parse_args()), strict=True)
        )
    print("| Side | Step, ms | Over compact's | Peak, MiB | Over compact's |\n| --- |" + " ---: |" * 4)
    for side, taken, peak in zip(SIDES, seconds, peaks, strict=True):
        print(f"| {side} | {1e3 * taken:.0f} | {taken / seconds[0]:.1f} | {peak / 2**20:.0f} | {peak / peaks[0]:.1f} |")
    print(
        f"\nCompact and expanded differ by {errors[0]:.1e} of a table's update, and {errors[1]:.1e} of an MLP gradient."
    )


if __name__ == "__main__":
    main()
