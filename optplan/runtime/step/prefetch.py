"""Gives each forward its inputs, which may have been distributed while the step before ran."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from optplan.runtime.inputs.batch import as_batch
from optplan.runtime.inputs.input_dist import BadBatch, Inputs
from optplan.runtime.step.step import StepRunner


@dataclass
class _Prefetch:
    """`result` is `None` until the work has started."""

    runner: StepRunner
    batch: Any
    versions: list[int]
    result: Future[Inputs | BadBatch] | None = None


class Prefetcher:
    """Holds at most one batch, whose ids travel in a process group of their own.

    On CPU a thread does the work. On CUDA a side stream does, because NCCL needs every rank to start its operations in
    one order, and threads would not. The host must wait for sizes from that stream, so it starts only in `advance`,
    once the stream that trains has the dense model's backward to run, or else in the next forward.

    A distribution that any rank made as a prefetch is followed by a vote on whether it is still wanted. So a rank that
    has no next batch, at the end of an uneven epoch, can take part in the others' prefetch from its `take`.

    Args:
        name: Names that process group.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="optplan-prefetch")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending: _Prefetch | None = None
        self._owes_vote = False

    def start(self, runner: StepRunner, batch: Any) -> None:
        self._pending = _Prefetch(runner, batch, _versions(batch))
        if self._stream is None:
            self._pending.result = self._thread.submit(self._prefetch, runner, batch)
        else:
            self.isolate(runner)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))  # which may still be making the batch

    def advance(self) -> None:
        """Runs a prefetch that has not started."""
        if self._pending is not None and self._pending.result is None:
            result: Future[Inputs | BadBatch] = Future()
            with self._side_stream():
                result.set_result(self._prefetch(self._pending.runner, self._pending.batch))
            self._pending.result = result

    def take(self, runner: StepRunner, batch: Any) -> Inputs | BadBatch:
        """The prefetched inputs, if on every rank this is the batch that was prefetched and it has not changed."""
        self.wait()
        pending, self._pending = self._pending, None
        is_wanted = pending is not None and batch is pending.batch and _versions(batch) == pending.versions
        if pending is not None and pending.result is not None:
            inputs = pending.result.result()
        else:
            with self._side_stream() if is_wanted else nullcontext():
                inputs, is_wanted = self._distribute(runner, batch), True
        while self._owes_vote and not self._vote(runner, is_wanted):
            inputs, is_wanted = self._distribute(runner, batch), True
        if pending is not None and self._stream is not None and isinstance(inputs, Inputs):
            training = torch.cuda.current_stream(self._device)
            training.wait_stream(self._stream)
            for tensor in inputs.tensors():  # or the side stream could reuse their memory while the step reads it
                tensor.record_stream(training)
        return inputs

    def isolate(self, runner: StepRunner) -> None:
        """Makes the process group for ids, unless it exists. A job that never prefetches does without it."""
        runner.input_dist.replicas.within.isolate(self._name, self._device)

    def wait(self) -> None:
        """Returns once the lookups are free for other calls."""
        if self._pending is not None and self._pending.result is not None:
            wait([self._pending.result])
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def drop(self) -> None:
        self.wait()
        self._pending = None

    def close(self) -> None:
        self.drop()
        self._thread.shutdown()

    def _prefetch(self, runner: StepRunner, batch: Any) -> Inputs | BadBatch:
        self.isolate(runner)
        inputs = self._distribute(runner, batch, is_prefetch=True)
        if isinstance(inputs, Inputs):
            for kind, lookup in runner.lookups.items():
                lookup.prefetch(inputs.bags[kind])
        return inputs

    def _distribute(self, runner: StepRunner, batch: Any, is_prefetch: bool = False) -> Inputs | BadBatch:
        if self._owes_vote:
            self._vote(runner, False)
        inputs, self._owes_vote = runner.input_dist.distribute(batch, is_prefetch)
        return inputs

    def _vote(self, runner: StepRunner, is_wanted: bool) -> bool:
        self._owes_vote = False
        with self._side_stream():
            return runner.input_dist.replicas.all(is_wanted, self._device)

    def _side_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def _versions(given: Any) -> list[int]:
    """Torch's counts of the changes made in place to a batch's tensors."""
    try:
        batch = as_batch(given)
        tensors = batch.ids, batch.lengths, batch.weights, *(batch.inverse_indices or {}).values()
        return [tensor._version for tensor in tensors if tensor is not None]
    except Exception:  # a bad batch, which its forward reports, or tensors of inference mode, which keep no count
        return []
