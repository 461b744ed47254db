"""Runs a plan's embeddings under a small MLP, and measures them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor, nn

from optplan.models.job import Job
from optplan.plan import Plan
from optplan.runtime.batch import Batch
from optplan.runtime.bench.memory import allocated_bytes, peak_bytes
from optplan.runtime.embeddings import ShardedEmbeddings
from optplan.runtime.ranks import Ranks, synchronize
from optplan.runtime.synthetic import random_batch

_BATCHES = 4
_HIDDEN_UNITS = 32
_LEARNING_RATE = 0.01


@dataclass(frozen=True)
class Measurement:
    """One rank's median seconds per step, and its bytes.

    `embeddings_seconds` is what the planner models: their forward, and their backward from a prebuilt gradient.
    `peak_bytes` is how far the process grew in running them.
    """

    embeddings_seconds: float
    network_seconds: float
    state_bytes: int
    peak_bytes: int


class Head(nn.Module):
    """A score for each sample. A feature without one vector for each sample is averaged first."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._samples = job.batch_size
        width = sum(table.dim * len(table.feature_names) for table in job.tables)
        self.layers = nn.Sequential(nn.Linear(width, _HIDDEN_UNITS), nn.ReLU(), nn.Linear(_HIDDEN_UNITS, 1))

    def forward(self, features: list[Tensor]) -> Tensor:
        return self.layers(torch.cat([self._per_sample(vectors) for vectors in features], 1)).squeeze(1)

    def _per_sample(self, vectors: Tensor) -> Tensor:
        if len(vectors) == self._samples:
            return vectors
        return (vectors.sum(0) / max(len(vectors), 1)).expand(self._samples, -1)


def measure(plan: Plan, steps: int) -> Measurement:
    """Run it on every rank of a process group."""
    job, ranks = plan.job, Ranks()
    batches = [random_batch(job.tables, job.batch_size, seed=_BATCHES * ranks.rank + n) for n in range(_BATCHES)]
    before = peak_bytes(torch.device(job.topology.device))
    embeddings = ShardedEmbeddings(plan, _LEARNING_RATE)
    alone = _median_seconds(_embeddings_step(embeddings, batches), batches, steps, ranks, embeddings.device)
    peak = peak_bytes(embeddings.device) - before
    whole = _median_seconds(_network_step(embeddings, ranks), batches, steps, ranks, embeddings.device)
    return Measurement(alone, whole, allocated_bytes(embeddings), peak)


def _embeddings_step(embeddings: ShardedEmbeddings, batches: Sequence[Batch]) -> Callable[[Batch], object]:
    if embeddings.plan.job.inference:
        return embeddings
    sizes = {batch: [output.shape for output in embeddings(batch).values()] for batch in batches}
    noise = torch.randn(max(size.numel() for batch in batches for size in sizes[batch]), device=embeddings.device)
    gradients = {batch: [noise[: size.numel()].view(size) for size in sizes[batch]] for batch in batches}
    return lambda batch: torch.autograd.backward(list(embeddings(batch).values()), gradients[batch])


def _network_step(embeddings: ShardedEmbeddings, ranks: Ranks) -> Callable[[Batch], object]:
    job = embeddings.plan.job
    head = Head(job).to(embeddings.device)
    if job.inference:
        return torch.no_grad()(lambda batch: head(list(embeddings(batch).values())))
    replicated = nn.parallel.DistributedDataParallel(head, process_group=ranks.group)
    optimizer = torch.optim.SGD(head.parameters(), _LEARNING_RATE)
    labels = torch.randint(2, [job.batch_size], device=embeddings.device).float()

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(replicated(list(embeddings(batch).values())), labels).backward()
        optimizer.step()

    return step


def _median_seconds(
    step: Callable[[Batch], object], batches: Sequence[Batch], steps: int, ranks: Ranks, device: torch.device
) -> float:
    seconds = []
    for index in range(-2, steps):  # two steps warm up
        ranks.barrier()
        start = time.perf_counter()
        step(batches[index % len(batches)])
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return median(seconds[2:])
