"""Distributes the next batch while the current step runs."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.inputs.batch import as_batch
from optplan.runtime.inputs.input_dist import BadBatch, Inputs
from optplan.runtime.step.step import StepRunner


class Prefetcher:
    """Holds at most one batch.

    On CPU a thread does the work. On CUDA a side stream does, because NCCL needs every rank to start its operations in
    one order, and threads would not.
    """

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="optplan-prefetch")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending: tuple[Any, list[int], Future[Inputs | BadBatch]] | None = None

    def start(self, runner: StepRunner, batch: Any) -> None:
        self.drop()
        if self._stream is None:
            self._pending = batch, _versions(batch), self._thread.submit(_distribute, runner, batch)
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))  # which also makes freed memory safe to reuse
        done: Future[Inputs | BadBatch] = Future()
        with torch.cuda.stream(self._stream):
            done.set_result(_distribute(runner, batch))
        self._pending = batch, _versions(batch), done

    def take(self, batch: Any) -> Inputs | BadBatch | None:
        """The prefetched inputs, if on every rank this is the batch that was prefetched and it has not changed."""
        if self._pending is None:
            return None
        self.wait()
        (prefetched, versions, future), self._pending = self._pending, None
        is_same = batch is prefetched and _versions(batch) == versions
        return future.result() if self._ranks.all(is_same) else None

    def wait(self) -> None:
        """Returns once the lookups are free for other calls."""
        if self._pending is not None:
            wait([self._pending[2]])
            if self._stream is not None:
                torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def drop(self) -> None:
        self.wait()
        self._pending = None

    def close(self) -> None:
        self.drop()
        self._thread.shutdown()


def _distribute(runner: StepRunner, batch: Any) -> Inputs | BadBatch:
    inputs = runner.input_dist.distribute(batch)
    if isinstance(inputs, Inputs):
        for kind, lookup in runner.lookups.items():
            lookup.prefetch(inputs.bags[kind])
    return inputs


def _versions(given: Any) -> list[int]:
    """Torch's counts of the changes made in place to a batch's tensors."""
    try:
        batch = as_batch(given)
        tensors = batch.ids, batch.lengths, batch.weights, *(batch.inverse_indices or {}).values()
        return [tensor._version for tensor in tensors if tensor is not None]
    except Exception:  # a bad batch, which its forward reports, or tensors of inference mode, which keep no count
        return []
