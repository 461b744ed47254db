"""Measures the peak of real steps on CPU ranks, to hold a plan's estimate of its buffers against."""

import random
from collections.abc import Callable, Sequence
from contextlib import closing

import torch
import torch.distributed as dist

from optplan.measure.peak import peak_growth
from optplan.models.common.enums import ComputeKernel, Exchange, ShardingType
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.sharding.splits import make_shards, span_of
from optplan.plan import Plan
from optplan.runtime import Batch, RowwiseAdagrad, ShardedEmbeddings
from optplan.runtime.synthetic import random_batch

_STEPS = 3
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "adam": torch.optim.Adam,
}


def random_plan(seed: int, world_size: int, mebibytes: float, bag_factor: float = 1) -> Plan:
    """Consecutive seeds go through every sharding type and exchange. A rank's outputs have about this size.

    Pooled bags have up to ten ids, times `bag_factor`.
    """
    rng, kinds = random.Random(seed), list(ShardingType)
    kind, exchange = kinds[seed % len(kinds)], list(Exchange)[seed // len(kinds) % len(Exchange)]
    is_replicated = kind is ShardingType.DATA_PARALLEL
    replicas = rng.choice([1, 1, 2])
    topology = Topology(world_size, local_world_size=min(rng.choice([2, 4]), world_size), device="cpu")
    replica, tables, placements = topology.replica(replicas), [], []
    takes_sequences = not kind.fills_host and kind is not ShardingType.TABLE_COLUMN_WISE
    for index in range(rng.randint(3, 8)):
        pooling = rng.choice(["sum", "sum", "mean", "none" if takes_sequences else "sum"])
        table = Table(
            f"t{index}",
            rng.choice([500, 20_000] if is_replicated else [500, 20_000, 100_000]),
            rng.choice([32, 64, 128]),
            pooling=pooling,
            pooling_factors=rng.choice([1, 1, 3] if pooling == "none" else [bag_factor * n for n in (1, 1, 3, 10)]),
            weighted=pooling == "sum" and rng.random() < 0.2,
            dtype=rng.choice(["fp32", "fp32", "fp16"]),
        )
        ranks = replica.local_world_size if kind is ShardingType.TABLE_COLUMN_WISE else replica.world_size
        places = range(0, ranks, span_of(kind, replica))
        shards = make_shards(table, kind, replica, rng.choices(places, k=2 if kind.splits_columns else 1))
        kernel, sent = (ComputeKernel.DENSE, Exchange.OUTPUTS) if is_replicated else (ComputeKernel.FUSED, exchange)
        tables.append(table)
        placements.append(Placement(table.name, kind, kernel, shards, exchange=sent))
    sample_bytes = sum(4 * table.dim * (table.pooling_factors[0] if table.is_sequence else 1) for table in tables)
    return Plan.from_placements(
        topology,
        tables,
        placements,
        constraints={"*": Constraints(exchanges=placements[0].exchange)} if rng.random() < 0.5 else None,
        batch_size=round(mebibytes * 2**20 / sample_bytes),
        optimizer=rng.choice(["sgd", "adagrad"] if kind.splits_columns else list(_OPTIMIZERS)),
        wire=rng.choice(["fp32", "fp32", "fp16", "bf16"]),
        replicas=replicas,
    )


def step_peak(plan: Plan, is_full: bool = True) -> int:
    """How much this rank grows over some steps.

    If `is_full` they prefetch, a torch optimizer steps the tables, and each step's outputs last until the next has its.
    """
    job, rank = plan.job, dist.get_rank() if dist.is_initialized() else 0
    seeds = range(rank * _STEPS, (rank + 1) * _STEPS)
    batches = [random_batch(job.tables, job.batch_size, seed=seed, profile=job.profile) for seed in seeds]

    def growth(some: Sequence[Batch]) -> int:
        with closing(ShardedEmbeddings(plan, None if is_full else 0.01)) as embeddings:
            optimizers = [_OPTIMIZERS[job.optimizer](embeddings.parameters(), lr=0.01)] if is_full else []
            return peak_growth(lambda: _train(embeddings, optimizers, some))

    # This loads the compiled loops. It has tables of its own, or the buffers that it leaves would go uncounted.
    growth([random_batch(job.tables, 8, seed=seed) for seed in range(2)])
    return growth(batches)


def _train(
    embeddings: ShardedEmbeddings, optimizers: Sequence[torch.optim.Optimizer], batches: Sequence[Batch]
) -> None:
    for batch, following in zip(batches, [*batches[1:], None], strict=True):
        outputs = list(embeddings(batch).values())
        if optimizers and following is not None:
            embeddings.prefetch(following)
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if not optimizers:
            del outputs


def buffer_ratios(plan: Plan, peaks: Sequence[int]) -> tuple[list[float], float]:
    """Each rank's peak over its estimate without weights and state, and the largest peak over the largest of those."""
    estimates = [used - state for used, state in zip(plan.ddr_bytes, plan.state_bytes, strict=True)]
    return [peak / estimate for peak, estimate in zip(peaks, estimates, strict=True)], max(peaks) / max(estimates)
