"""Lets a rank that has run out of batches go on serving its shards, within `torch.distributed.algorithms.Join`."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from enum import IntEnum
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms import Join, Joinable, JoinHook

from optplan.models.common.errors import OptplanError
from optplan.runtime.comm.tensors import to_device
from optplan.runtime.inputs.batch import Batch
from optplan.runtime.step.step import Step, StepRunner

_OPEN_STEPS = 16  # a joined rank keeps this many forwards ready for their backward


class Call(IntEnum):
    NONE = 0
    FORWARD_ONLY = 1
    FORWARD = 2
    BACKWARD = 3


class Shadow(JoinHook):
    """Ranks that still train announce each call. One that has joined makes the same calls, with an empty batch.

    It does so on a thread, since the hooks of a `Join` run one after the other, while the collectives of the embeddings
    and of `DistributedDataParallel` alternate within a step.

    Args:
        start_step: Distributes a batch, as a forward does.
    """

    def __init__(self, runner: StepRunner, start_step: Callable[[Batch], Step]) -> None:
        self._runner, self._start_step = runner, start_step
        self._forwards = 0
        self._served: Future[None] | None = None
        self.is_announcing = True

    def announce_forward(self, training: bool) -> Callable[[], None]:
        """Returns a function that announces this forward's backward."""
        number = self._forwards = self._forwards + 1
        self._announce(Call.FORWARD if training else Call.FORWARD_ONLY, number)
        return lambda: self._announce(Call.BACKWARD, number)

    def leave(self, serves: bool) -> None:
        """Is called when this rank leaves the `with` block."""
        self.is_announcing = False
        if serves:
            self._served = Future()
            threading.Thread(target=self._run, args=[self._served], name="optplan-join", daemon=True).start()

    def main_hook(self) -> None:
        if self._served is not None and self._served.done():
            self._served.result()

    def post_hook(self, is_last_joiner: bool) -> None:
        self.wait()

    def wait(self) -> None:
        """Returns once no rank needs this one's shards."""
        if self._served is not None:
            self._served.result()

    def _announce(self, call: Call, number: int) -> None:
        if self.is_announcing:
            self._exchange(call, number, self._runner.context.optimizer.learning_rate)

    def _exchange(self, *values: float) -> tuple[Tensor, Any]:
        """Starts to find the largest of each value, so that those of a joined rank, all zero, do not count."""
        message = to_device(np.array(values, np.float64), self._runner.context.device)
        return message, dist.all_reduce(message, dist.ReduceOp.MAX, self._runner.replicas.everyone.group, async_op=True)

    def _run(self, served: Future[None]) -> None:
        try:
            if self._runner.context.device.type == "cuda":
                torch.cuda.set_device(self._runner.context.device)
            with torch.no_grad():
                self._serve()
            served.set_result(None)
        except Exception as error:
            served.set_exception(error)

    def _serve(self) -> None:
        nothing = torch.empty(0, dtype=torch.int64)
        batch = Batch(self._runner.routing.features, nothing, nothing, nothing.float())
        steps: dict[int, tuple[Step, list[Tensor]]] = {}
        call = None
        while call != Call.NONE:
            message, work = self._exchange(Call.NONE, 0, 0)
            work.wait()
            call, number, learning_rate = message.tolist()
            if call != Call.NONE:
                self._runner.context.optimizer.learning_rate = learning_rate
            with suppress(OptplanError):  # the ranks that train raise it too, and may go on
                if call == Call.BACKWARD:
                    step, outputs = steps.pop(number)
                    step.backward(outputs)  # they have no rows, and so serve as their own gradients
                    continue
                step = self._start_step(batch)  # the last one ends a prefetch that only some ranks began
                if call != Call.NONE:
                    steps[number] = step, step.forward(training=call == Call.FORWARD)
                    steps.pop(number - _OPEN_STEPS, None)


class _Hooks(JoinHook):
    def __init__(self, parts: Sequence[JoinHook]) -> None:
        self.parts = parts

    def main_hook(self) -> None:
        for hook in self.parts:
            hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        for hook in self.parts:
            hook.post_hook(is_last_joiner)


class _ShadowingJoin(Join):
    """Starts the shadows before `Join` waits for anything, so that the order of its joinables does not matter."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        for hook in (part for each in self._join_hooks for part in getattr(each, "parts", [each])):
            if isinstance(hook, Shadow):
                hook.leave(serves=self._enable and (kind is None or self._throw_on_early_termination))
        super().__exit__(kind, error, traceback)


def adapt_calling_join(module: torch.nn.Module) -> None:
    """Prepares the `Join` that is asking a module for its hook. Torch gives a joinable no other way to reach it.

    The first joinable tells joined ranks that another step follows, so it must be the first to run: the one that wraps
    the module, if there is any.
    """
    join = _calling_join()
    if not isinstance(join, _ShadowingJoin):
        join.__class__ = _ShadowingJoin if type(join) is Join else type("Join", (_ShadowingJoin, type(join)), {})

    def wraps(other: object) -> bool:
        return other is not module and isinstance(other, torch.nn.Module) and module in other.modules()

    join._joinables = sorted(join._joinables, key=wraps, reverse=True)


def hook_of_parts(whole: Joinable, parts: Sequence[Joinable], **options: Any) -> JoinHook:
    """The hook of a joinable that stands for several others, which take its place in the calling `Join`."""
    join = _calling_join()
    join._joinables = [part for each in join._joinables for part in (parts if each is whole else [each])]
    return _Hooks([part.join_hook(**options) for part in parts])


def _calling_join() -> Join:
    selves = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
    join = next((found for found in selves if isinstance(found, Join)), None)
    if join is None:
        raise OptplanError("join_hook is for torch.distributed.algorithms.Join to call")
    return join
