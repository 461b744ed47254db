"""Gives each forward its inputs, which may have been distributed while the step before ran."""

from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optplan.runtime.comm.threads import in_background
from optplan.runtime.inputs.batch import as_batch
from optplan.runtime.inputs.input_dist import BadBatch, Inputs
from optplan.runtime.step.runner import StepRunner

Tables = frozenset[str] | None
"""The tables to look up, where `None` is all."""


@dataclass
class _Prefetch:
    """`result` is `None` until the work has started."""

    runner: StepRunner
    batch: Any
    tables: Tables
    contents: list[Tensor | int]
    result: Future[Inputs | BadBatch] | None = None

    def is_of(self, batch: Any) -> bool:
        """Whether this is the batch that was prefetched, and it has not changed."""
        now = _contents(batch) if batch is self.batch else []
        return 0 < len(now) == len(self.contents) and all(
            torch.equal(old, new) if isinstance(old, Tensor) and isinstance(new, Tensor) else old == new
            for old, new in zip(self.contents, now, strict=True)
        )


class Prefetcher:
    """Holds at most one batch for each table. Their ids travel in a process group of their own.

    On CPU a thread does the work. On CUDA a side stream does, because NCCL needs every rank to start its operations in
    one order, and threads would not. The host must wait for sizes from that stream, so it starts only in `advance`,
    once the stream that trains has the dense model's backward to run, or else in the next forward.

    A distribution that any rank made as a prefetch is followed by a vote on whether it is still wanted. So a rank that
    has no next batch, at the end of an uneven epoch, can take part in the others' prefetch from its `take`.

    Args:
        name: Names that process group.

    Attributes:
        is_uneven: Whether some ranks may have no next batch. They can follow only one prefetch at a time.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device, self.is_uneven = name, device, False
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending: dict[Tables, _Prefetch] = {}
        self._latest: list[Future[Inputs | BadBatch]] = []  # the work that started last, which ends after all other
        self._owed_votes = 0  # on prefetches that were dropped

    def start(self, runner: StepRunner, batch: Any, tables: Tables) -> None:
        self._drop(tables)
        if self.is_uneven and self._pending:
            return
        contents = [each.clone() if isinstance(each, Tensor) else each for each in _contents(batch)]
        pending = self._pending[tables] = _Prefetch(runner, batch, tables, contents)
        if self._stream is None:
            pending.result = in_background("optplan-prefetch", self._prefetch, pending, self._votes(), self._latest)
            self._latest = [pending.result]
        else:
            self.isolate(runner)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))  # which may still be making the batch

    def advance(self) -> None:
        """Runs the prefetches that have not started."""
        for pending in self._pending.values():
            if pending.result is None:
                result: Future[Inputs | BadBatch] = Future()
                with self._side_stream():
                    result.set_result(self._prefetch(pending, self._votes(), []))
                pending.result = result

    def take(self, runner: StepRunner, batch: Any, tables: Tables) -> Inputs | BadBatch:
        """The prefetched inputs, if on every rank this is the batch that was prefetched and it has not changed."""
        self.wait()
        pending = self._pending.pop(tables, None)
        self._drop(None if self.is_uneven else tables)
        is_wanted = pending is not None and pending.is_of(batch)
        if pending is not None and pending.result is not None:
            inputs, needs_vote = pending.result.result(), True
        else:
            with self._side_stream() if is_wanted else nullcontext():
                (inputs, needs_vote), is_wanted = self._distribute(runner, batch, tables, self._votes()), True
        while needs_vote and not self._vote(runner, is_wanted):
            (inputs, needs_vote), is_wanted = self._distribute(runner, batch, tables, self._votes()), True
        if pending is not None and self._stream is not None and isinstance(inputs, Inputs):
            training = torch.cuda.current_stream(self._device)
            training.wait_stream(self._stream)
            for tensor in inputs.tensors():  # or the side stream could reuse their memory while the step reads it
                tensor.record_stream(training)
        return inputs

    def isolate(self, runner: StepRunner) -> None:
        """Makes the process group for ids, unless it exists."""
        runner.input_dist.replicas.within.isolate(self._name, self._device)

    @property
    def is_busy(self) -> bool:
        return any(not result.done() for result in self._latest)

    def wait(self) -> None:
        """Returns once the lookups are free for other calls."""
        wait(self._latest)
        self._latest = []
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def drop(self) -> None:
        self.wait()
        self._drop(None)

    def _drop(self, tables: Tables) -> None:
        """Drops the batches of any of these tables."""
        for own in [own for own in self._pending if own is None or tables is None or own & tables]:
            self._owed_votes += self._pending.pop(own).result is not None

    def _votes(self) -> int:
        votes, self._owed_votes = self._owed_votes, 0
        return votes

    def _prefetch(self, pending: _Prefetch, votes: int, earlier: list[Future[Inputs | BadBatch]]) -> Inputs | BadBatch:
        wait(earlier)
        inputs, _ = self._distribute(pending.runner, pending.batch, pending.tables, votes, is_prefetch=True)
        if isinstance(inputs, Inputs):
            for kind, lookup in pending.runner.lookups.items():
                if pending.tables is None or any(shard.table.name in pending.tables for shard in lookup.shards):
                    lookup.prefetch(inputs.bags[kind])
        return inputs

    def _distribute(
        self, runner: StepRunner, batch: Any, tables: Tables, votes: int, is_prefetch: bool = False
    ) -> tuple[Inputs | BadBatch, bool]:
        for _ in range(votes):
            self._vote(runner, False)
        return runner.input_dist.distribute(batch, is_prefetch, tables)

    def _vote(self, runner: StepRunner, is_wanted: bool) -> bool:
        with self._side_stream():
            return runner.input_dist.replicas.all(is_wanted, self._device)

    def _side_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def _contents(given: Any) -> list[Tensor | int]:
    """A batch's tensors on the host, which NumPy may change unseen, and torch's count of the changes to the others."""
    try:
        batch = as_batch(given)
        tensors = batch.ids, batch.lengths, batch.weights, *(batch.inverse_indices or {}).values()
        present = [tensor.detach() for tensor in tensors if tensor is not None]
        contents = [each if each.is_cpu else 0 if each.is_inference() else each._version for each in present]
        return [*contents, batch.weights is not None and batch.weights.requires_grad]
    except Exception:  # a bad batch, which its forward reports
        return []
