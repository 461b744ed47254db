"""What stands in for a job's data and for the rest of its model while its embeddings are timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle, islice

import torch
from torch import Tensor

from optplan.measure.clock import Task, time_in_turns
from optplan.models.inputs.job import Job
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.embeddings import ShardedEmbeddings
from optplan.runtime.inputs.batch import Batch
from optplan.runtime.synthetic import random_batch

_BATCHES = 11  # with few, a step would find its rows in the processor's cache from the last time round
_MATRIX_SIZES = {"cpu": 192, "cuda": 1024}  # so that a product takes about a tenth of a millisecond
_PRODUCTS_TIMED = 50


class Workload:
    """This rank's synthetic batches for a job, and gradients that are built once for each.

    Args:
        batches: By default a few, over and over.
        dense: By default it is sized now, on all ranks together.
    """

    def __init__(self, job: Job, batches: Iterator[Batch] | None = None, dense: "DenseLayers | None" = None) -> None:
        self.job, self.device = job, torch.device(job.topology.device)
        self.batches = batches or cycle(list(islice(fresh_batches(job), _BATCHES)))
        self._dense = (dense or DenseLayers.of(job)).task(self.device)
        self._noise = torch.empty(0, device=self.device)
        self._gradients: dict[tuple[torch.Size, ...], list[Tensor]] = {}

    def step_of(self, embeddings: ShardedEmbeddings) -> Task:
        """Returns a step on our runtime: forward on the next batch, and backward if the outputs can take it."""
        prefetched: list[Batch] = []

        def step() -> None:
            looked_up = embeddings(prefetched.pop() if prefetched else next(self.batches))
            if self.job.pipelined:
                prefetched.append(next(self.batches))
                embeddings.prefetch(prefetched[0])
            outputs = [output for output in looked_up.values() if output.requires_grad]
            gradients = self.rest_of_model([output.shape for output in outputs])
            if outputs:
                torch.autograd.backward(outputs, gradients)

        return step

    def rest_of_model(self, shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Runs the dense layers, and returns gradients for outputs of these shapes."""
        self._dense()
        if (key := tuple(shapes)) not in self._gradients:  # those of sequence tables differ from batch to batch
            sizes = [shape.numel() for shape in shapes]
            if len(self._noise) < sum(sizes):
                self._noise = torch.rand(sum(sizes) * 9 // 8, device=self.device)
            parts = self._noise[: sum(sizes)].split_with_sizes(sizes)
            self._gradients[key] = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return self._gradients[key]


@dataclass(frozen=True)
class DenseLayers:
    """Matrix products that take about a job's `dense_ms`, behind which a pipelined job sends its next ids.

    Other jobs get none, since nothing overlaps with their dense layers.
    """

    products: int

    @classmethod
    def of(cls, job: Job) -> "DenseLayers":
        """Sizes them by the clock. Every rank must call it."""
        if not timed_dense_ms(job):
            return cls(0)
        device = torch.device(job.topology.device)
        [ms] = time_in_turns([cls(_PRODUCTS_TIMED).task(device)], 1, 5, device)
        return cls(round(_PRODUCTS_TIMED * job.dense_ms / ms))

    def task(self, device: torch.device) -> Task:
        size = _MATRIX_SIZES[device.type]
        matrix, product = torch.ones(2, size, size, device=device)

        def run() -> None:
            for _ in range(self.products):
                torch.mm(matrix, matrix, out=product)

        return run


def timed_dense_ms(job: Job) -> float:
    """The part of a timed step that stands in for the dense layers."""
    return job.dense_ms if job.pipelined else 0.0


def fresh_batches(job: Job) -> Iterator[Batch]:
    """This rank's batches, on its device. None comes twice, and each call gives the same ones."""
    ranks, device = Ranks(), torch.device(job.topology.device)
    for seed in count(ranks.rank, ranks.size):
        batch = random_batch(job.tables, job.batch_size, seed=seed, profile=job.profile)
        weights = None if batch.weights is None else batch.weights.to(device)
        yield replace(batch, ids=batch.ids.to(device), lengths=batch.lengths.to(device), weights=weights)
