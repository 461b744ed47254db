"""Lets a rank that has run out of batches go on serving its shards, within `torch.distributed.algorithms.Join`."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms import Join, JoinHook

from optplan.models.common.errors import OptplanError
from optplan.runtime.comm.tensors import to_device
from optplan.runtime.comm.threads import in_background
from optplan.runtime.inputs.batch import Batch
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.step.kept import KeptGradients
from optplan.runtime.step.orders import Call, Order
from optplan.runtime.step.runner import StepRunner
from optplan.runtime.step.step import Step

_OPEN_STEPS = 16  # a joined rank keeps this many forwards ready for their backward


class Shadow(JoinHook):
    """Ranks that still train announce each call. One that has joined makes the same calls, with an empty batch.

    It does so on a thread, since the hooks of a `Join` run one after the other, while the collectives of the embeddings
    and of `DistributedDataParallel` alternate within a step.

    Args:
        start_step: Distributes a batch, as a forward does.
        apply: Steps tables by their kept gradients.
        follow: Hears of each order on gradients that this rank has obeyed.
    """

    def __init__(
        self,
        runner: StepRunner,
        kept: KeptGradients,
        start_step: Callable[[Batch], Step],
        apply: Callable[[Mapping[str, OptimizerSettings]], None],
        follow: Callable[[Order], None],
    ) -> None:
        self._runner, self._kept, self._start_step = runner, kept, start_step
        self._apply, self._follow = apply, follow
        self._tables, self._device = list(runner.routing.plan), runner.context.device
        self._steps: dict[float, tuple[Step, list[Tensor]]] = {}
        self._served: Future[None] | None = None
        self.is_announcing = False
        self.error: BaseException | None = None

    def announce(self, order: Order) -> None:
        if self.is_announcing:
            self._exchange(order)

    def leave(self, serves: bool) -> None:
        """Is called when this rank leaves the `with` block."""
        self.is_announcing = False
        if serves:
            training = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
            self._served = in_background("optplan-join", self._run, training)

    def main_hook(self) -> None:
        if self._served is not None and self._served.done():
            self._served.result()

    def post_hook(self, is_last_joiner: bool) -> None:
        self.wait()

    def wait(self) -> None:
        """Returns once no rank needs this one's shards."""
        if self._served is not None:
            self._served.result()

    def _exchange(self, order: Order) -> tuple[Tensor, Any]:
        message = to_device(order.encode(self._tables), self._device)
        return message, dist.all_reduce(message, dist.ReduceOp.MAX, self._runner.replicas.everyone.group, async_op=True)

    def _run(self, training: torch.cuda.Stream | None) -> None:
        """Waiting for a collective holds up a stream. On a shared one, the two threads would wait for each other."""
        stream = None
        if training is not None:
            torch.cuda.set_device(self._device)
            stream = torch.cuda.Stream(self._device)
            stream.wait_stream(training)
        try:
            with nullcontext() if stream is None else torch.cuda.stream(stream), torch.no_grad():
                self._serve()
        except BaseException as error:
            self.error = error
            self._runner.watchdog.abort()  # the others wait for this thread, and this rank's main thread for them
            raise
        if stream is not None:
            stream.synchronize()

    def _serve(self) -> None:
        call = None
        while call != Call.NONE:
            message, work = self._exchange(Order(Call.NONE))
            work.wait()
            order = Order.decode(message.cpu().numpy(), self._tables)
            call = order.call
            with (
                suppress(OptplanError),
                self._runner.watchdog.call(call.description),
            ):  # the ranks that train raise it too, and may go on
                self._obey(order)
        self._steps.clear()

    def _obey(self, order: Order) -> None:
        call, number, kept = order.call, order.number, self._kept
        if call <= Call.FORWARD:
            nothing = torch.empty(0, dtype=torch.int64)
            # After the last order, this ends a prefetch that only some ranks began.
            step = self._start_step(Batch(self._runner.routing.features, nothing, nothing, nothing.float()))
            if call != Call.NONE:
                self._steps[number] = step, step.forward({}, order.trained)
                self._steps.pop(number - _OPEN_STEPS, None)
            return
        kept.settle(order.factors)
        if call <= Call.BACKWARD:
            step, outputs = self._steps[number] if call == Call.BACKWARD else self._steps.pop(number)
            kept.add(step.backward(outputs), order.trained)  # outputs without rows serve as their own gradients
        elif call == Call.VOTE:
            kept.used_anywhere(set())
        elif call == Call.NORMS:
            kept.norms(number)
        elif call == Call.CHECK:
            kept.not_finite()
        else:
            self._apply(order.settings)
        self._follow(order)


@functools.cache
def adapt_join() -> None:
    """Wraps the methods of `Join`, which tells a joinable neither that its block has begun nor that it has ended.

    A joinable that has `join_parts` is replaced by those.
    """
    start, enter, leave = Join.__init__, Join.__enter__, Join.__exit__

    def shadows(join: Join) -> list[Shadow]:
        return [hook for hook in join._join_hooks if isinstance(hook, Shadow)]

    @functools.wraps(start)
    def in_running_order(join: Join, joinables: list[Any], *args: Any, **options: Any) -> None:
        """The first joinable tells joined ranks that a step follows, so a model must come before tables within it."""
        parts = list(dict.fromkeys(part for each in joinables for part in getattr(each, "join_parts", [each])))
        tables = [part for part in parts if hasattr(part, "join_parts")]
        start(
            join, sorted(parts, key=lambda part: not any(_is_within(each, part) for each in tables)), *args, **options
        )

    @functools.wraps(enter)
    def announcing(join: Join) -> Any:
        for shadow in shadows(join):
            shadow.is_announcing = join._enable
        return enter(join)

    @functools.wraps(leave)
    def shadowing(join: Join, kind: Any, error: Any, traceback: Any) -> None:
        """Shadows start before `Join` waits for anything, so that the order of its joinables does not matter."""
        for shadow in shadows(join):
            shadow.leave(serves=join._enable and (kind is None or join._throw_on_early_termination))
        try:
            leave(join, kind, error, traceback)
        except RuntimeError:
            if cause := next((shadow.error for shadow in shadows(join) if shadow.error), None):
                raise cause from None
            raise

    Join.__init__, Join.__enter__, Join.__exit__ = in_running_order, announcing, shadowing  # type: ignore[method-assign, assignment]


def _is_within(tables: Any, other: Any) -> bool:
    """Whether another joinable is a module that has the parameters of these tables."""
    own = set(tables.table_parameters.values())
    return other is not tables and isinstance(other, torch.nn.Module) and not own.isdisjoint(other.parameters())
