"""Runs a plan's embeddings under a small MLP, and measures them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from optplan.measure.bench.memory import allocated_bytes, peak_bytes
from optplan.measure.clock import time_in_turns
from optplan.measure.timing import Timing, time_phases
from optplan.measure.workload import Workload
from optplan.models.inputs.job import Job
from optplan.plan import Plan
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.embeddings import ShardedEmbeddings
from optplan.runtime.inputs.batch import Batch

_HIDDEN_UNITS = 32
_LEARNING_RATE = 0.01


@dataclass(frozen=True)
class Measurement:
    """The median times of a step, and one rank's bytes.

    `embeddings` is what the planner models: their forward, and their backward from a prebuilt gradient.
    `peak_bytes` is how far the process grew in running them.
    """

    embeddings: Timing
    network_ms: float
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
    """Times the plan's steps, and measures this rank's memory. Every rank of the process group must call it."""
    workload = Workload(plan.job)
    before = peak_bytes(workload.device)
    embeddings = ShardedEmbeddings(plan, _LEARNING_RATE)

    def median_ms(step: Callable[[], object]) -> float:
        return float(time_in_turns([step], 1, steps, workload.device)[0])

    step = workload.step_of(embeddings)
    alone = Timing(median_ms(step), time_phases(embeddings, step, steps))
    peak = peak_bytes(workload.device) - before
    network_step = _network_step(embeddings, Ranks())
    whole = median_ms(lambda: network_step(next(workload.batches)))
    return Measurement(alone, whole, allocated_bytes(embeddings), peak)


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
