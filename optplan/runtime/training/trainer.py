"""Decides when the gradients that backward has kept are applied, and with which settings."""

import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optplan.models.common import enums
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.lookups.table_settings import TableSettings, settings_by_table
from optplan.runtime.step.join import Shadow
from optplan.runtime.step.kept import KeptGradients
from optplan.runtime.step.orders import Call, Order
from optplan.runtime.step.runner import StepRunner
from optplan.runtime.step.step import Step
from optplan.runtime.training import torch_hooks
from optplan.runtime.training.autograd import AfterBackward, StepFunction
from optplan.runtime.training.clamping import Clamp
from optplan.runtime.training.groups import settings_of, tables_in
from optplan.runtime.training.optimizers import FusedOptimizer
from optplan.runtime.training.parameters import TableParameter
from optplan.runtime.training.succession import Succession, zero_states

Settings = dict[str, OptimizerSettings]


class Trainer:
    """A table that has a rate is stepped when backward ends, and any other by the optimizer that holds its parameter.

    Both ways run the same kernels on the same kept gradients.

    Args:
        on_adoption: Is called whenever an optimizer gets the parameter of any table.

    Attributes:
        optimizers: Those optimizers.
        shadow: Within a `Join`, it tells the ranks that have joined what to do.
    """

    runner: StepRunner
    kept: KeptGradients

    def __init__(self, owner: Any, fused_optimizer: FusedOptimizer, on_adoption: Callable[[Optimizer], None]) -> None:
        torch_hooks.install()
        self.owner, self.fused_optimizer, self.on_adoption = weakref.ref(owner), fused_optimizer, on_adoption
        self.parameters: dict[str, TableParameter] = {}
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.shadow: Shadow | None = None
        self.hides_gradients, self.succession = False, Succession()
        self._blank: set[str] = set()  # the tables whose gradient has been set to zeros
        self._factors: dict[str, Tensor | float] = {}  # for each table that has a gradient, what is yet to scale it
        self._norms: tuple[float, dict[str, Tensor]] | None = None  # of one order, before those factors
        self._applied: set[str] = set()  # the tables whose gradient has made a step, and is not yet zeroed
        self._due: Settings = {}  # for the end of the running backward
        self._running_backward: Callable[[], object] = lambda: None
        self._forwards = 0

    def attach(self, runner: StepRunner, per_table: Mapping[str, TableSettings]) -> None:
        """Goes on with another plan. A table keeps its parameter, so that optimizers still hold it."""
        job, old = runner.routing.plan.job, self.parameters
        self.runner, self.kept, self._settings = runner, KeptGradients(runner), settings_by_table(per_table, job)
        self._clamp, self.parameters = Clamp(runner, self._settings), {}
        self._frozen = {name for name, own in self._settings.items() if own.frozen or job.inference}
        # Tables of one kind get the same settings from one group of an optimizer.
        kinds: dict[object, int] = {}
        self._kinds = {
            t.name: kinds.setdefault((job.optimizer_of(t), self._settings[t.name]), len(kinds)) for t in job.tables
        }
        for table in job.tables:
            if (parameter := old.get(table.name)) is None:
                parameter = TableParameter.of_table(table, self, runner.context.device, table.name not in self._frozen)
            parameter.table, self.parameters[table.name] = table, parameter
        self.forget(list(self._factors))
        self.fused_optimizer.regroup(self.parameters.values(), self._settings)

    def set_learning_rate(self, value: float, module: str | None = None) -> None:
        """Sets the rate of the tables that have none of their own, or of those among them that are in one module."""
        if self.fused_optimizer.set_rate(value, module):
            self.fused_optimizer.regroup(self.parameters.values(), self._settings)

    def follow(self, order: Order) -> None:
        """Is called on a rank that has joined, once it has obeyed an order, so that it goes on as the others do."""
        self._factors, self._norms = dict.fromkeys([*order.factors, *order.trained], 1.0), None
        self._applied.clear()
        self.fused_optimizer.follow(order.settings)
        self.succession.follow(order.settings)
        self.forget(order.settings)  # the others zero these next

    @property
    def awaits_step(self) -> bool:
        """Whether some gradient has yet to be applied."""
        return not self._applied.issuperset(self._factors)

    def look_up(self, start_step: Callable[[], Step], tables: Collection[str] | None) -> dict[str, Any]:
        """Runs a forward, and leaves its backward to autograd."""
        with torch._C.DisableTorchFunctionSubclass():
            chosen = self.parameters.values() if tables is None else map(self.parameters.__getitem__, tables)
            inputs = [each for each in chosen if each.requires_grad] if torch.is_grad_enabled() else []
        number = self._forwards = self._forwards + 1
        if inputs and self._applied:  # `zero_grad` may come only after this forward, which needs their memory
            self._release(self._applied)
        trained = {each.table_name for each in inputs} - self._frozen
        expected: Settings = {}
        for optimizer in self.optimizers if inputs else ():
            with suppress(InvalidInput):  # a forward needs no optimizer, and backward will say what is wrong
                expected |= self._settings_from(optimizer, trained)
        admitting = {name for name in self.runner.locator.tables if name in trained and self.is_training(name)}
        with self._ordering(Order(Call.FORWARD if inputs else Call.FORWARD_ONLY, number, trained=admitting)):
            step = start_step()
            if inputs or (step.id_weights is not None and torch.is_grad_enabled()):
                backward = partial(self._backward, step, number, expected)
                forward = partial(step.forward, expected, admitting)
                tensors = StepFunction.apply(forward, backward, step.id_weights, *inputs)
            else:
                with torch.no_grad():
                    tensors = step.forward({})
        outputs = step.finish(tensors)
        self._clamp.watch(outputs)
        return outputs

    def step(self, optimizer: Optimizer) -> None:
        """Steps the tables of one of the user's optimizers."""
        wanted = self._factors.keys() | self._applied
        if optimizer is self.fused_optimizer:
            return
        if self._blank:
            self._count_blank_step(optimizer, wanted)
        if not (settings := self._settings_from(optimizer, wanted)):
            return
        if stale := settings.keys() - self._factors.keys():
            raise _not_zeroed(min(stale))
        # To an optimizer with `fused=True`, a `GradScaler` leaves the skipping and the unscaling.
        if getattr(optimizer, "found_inf", None):
            return
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for name in settings:
                self.scale(name, 1 / scale)
        for name in settings:
            self.succession.note_step(optimizer, self.parameters[name])
        self._apply(settings)
        self._applied.update(settings)

    def apply(self, settings: Mapping[str, OptimizerSettings]) -> None:
        """Steps these tables by their kept gradients. An optimizer's first step starts from a state of zeros."""
        if used := {name for name, own in settings.items() if not own.steps and self.runner.steps[name]}:
            zero_states(self.runner, used)
        self.kept.apply(settings)

    def is_training(self, table: str) -> bool:
        """Whether a table's module is not in `eval()`. After `shard`, the model has that module, but not its owner."""
        return (owner := self.owner()) is not None and owner.table_modules[table].training

    def has_gradient(self, table: str) -> bool:
        return (table in self._factors or table in self._applied) and not self.hides_gradients

    def norm(self, table: str, order: float) -> Tensor:
        if table not in self._factors:
            if table in self._applied:
                raise _not_zeroed(table)
            return torch.zeros([], device=self.runner.context.device)
        if self._norms is None or self._norms[0] != order:
            with self._settled(Call.NORMS, order):
                self._norms = order, self.kept.norms(order)
        return (self._norms[1][table] * self._factors[table]).abs()

    def not_finite(self) -> set[str]:
        with self._settled(Call.CHECK):
            return self.kept.not_finite()

    def scale(self, table: str, factor: Tensor | float) -> None:
        if table in self._factors:
            self._factors[table] = self._factors[table] * factor

    def forget(self, tables: Collection[str]) -> None:
        self._release(tables)
        self._applied.difference_update(tables)
        self._blank.difference_update(tables)

    def set_blank(self, table: str) -> None:
        """Gives a table a gradient of zeros."""
        self.forget([table])
        self._blank.add(table)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _count_blank_step(self, optimizer: Optimizer, stepped: Collection[str]) -> None:
        """`get_state_dict` and TorchRec's `init_state` make a fresh Adam's state by a step on zeros, which counts."""
        for name, own in self._settings_from(optimizer, self._blank).items():
            self._blank.remove(name)
            if own.kind is enums.Optimizer.ADAM and not own.steps and name not in stepped:
                self.succession.note_step(optimizer, self.parameters[name])
                if self.runner.steps[name]:
                    zero_states(self.runner, [name])
                self.runner.steps[name] = 1

    def _release(self, tables: Collection[str]) -> None:
        for name in tables:
            self._factors.pop(name, None)
        if not self._factors:
            self.kept.settle({})

    def _backward(
        self,
        step: Step,
        number: int,
        expected: Settings,
        gradients: Sequence[Tensor | None],
        tables: list[str],
        is_last: bool,
    ) -> Tensor | None:
        """`expected` has the settings as they were at the forward, which are those that backward steps with."""
        trained, self.hides_gradients = set(tables) - self._frozen, False
        # As in torch, a table that no loss has used takes no step. Most optimizers would not move it anyway.
        would_move = any(own.moves_without_gradient or own.has_rate_decay for own in expected.values())
        if would_move or self._applied or not trained <= expected.keys():
            with self._settled(Call.VOTE):
                trained &= self.kept.used_anywhere(step.tables_behind(gradients))
        if unknown := trained - expected.keys():
            expected = expected | self._required_settings(unknown)
        due = {name: expected[name] for name in trained & self.fused_optimizer.tables}
        if due and torch_hooks.is_backward_scaled():
            raise InvalidInput(
                f"backward steps table {min(due)!r}, since it has a rate, so a GradScaler cannot unscale or skip that "
                "step; give the tables no rate, and give their parameters to the optimizer that the scaler steps"
            )
        if stale := trained & self._applied:
            raise _not_zeroed(min(stale))
        if self._running_backward() is None:
            self.forget(self._due)  # of a backward that failed
            self._due = {}
            self._running_backward = weakref.ref(AfterBackward(self._end_backward)) if due else lambda: None
        with self._settled(Call.LAST_BACKWARD if is_last else Call.BACKWARD, number, trained=trained):
            is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
            self.kept.add(step.backward(gradients, is_retained), trained)
        self._factors |= dict.fromkeys(trained, 1.0)
        self._due = due | self._due
        return step.weight_gradient

    @torch._disable_dynamo
    def _end_backward(self) -> None:
        due, self._due, self._running_backward, steps = self._due, {}, lambda: None, self.runner.steps
        try:
            if bad := self.not_finite() & due.keys():
                message = f"the gradient of table {min(bad)!r} is not finite, so backward skips the tables' step"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            else:
                self._apply(
                    {n: own if own.steps == steps[n] else own._replace(steps=steps[n]) for n, own in due.items()}
                )
        finally:
            self.forget(due)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _apply(self, settings: Settings) -> None:
        with self._settled(Call.APPLY, settings=settings):
            self.apply(settings)

    @contextmanager
    def _settled(self, call: Call, number: float = 0, **details: Any) -> Iterator[None]:
        """Brings the kept gradients up to date for the call within."""
        with self._ordering(Order(call, number, self._factors, **details)):
            self.kept.settle(self._factors)
            self._factors, self._norms = dict.fromkeys(self._factors, 1.0), None
            yield

    def _ordering(self, order: Order) -> AbstractContextManager[None]:
        """Every rank must make the call within, also one that has joined."""
        if self.runner.is_retired:
            raise OptplanError("the embeddings were closed since their forward")
        if self.shadow:
            self.shadow.announce(order)
        return self.runner.watchdog.call(order.call.description)

    def _settings_from(self, optimizer: Optimizer, wanted: Collection[str]) -> Settings:
        """For those of these tables that this optimizer steps."""
        job, steps, rated, found = self.runner.routing.plan.job, self.runner.steps, self.fused_optimizer.tables, {}
        is_fused = optimizer is self.fused_optimizer
        for group, parameters in tables_in(optimizer):
            known: dict[tuple[int, int], OptimizerSettings] = {}
            for parameter in parameters:
                name = parameter.table_name
                if name in wanted and (name in rated) == is_fused and self.parameters[name] is parameter:
                    count = 0 if not is_fused and self.succession.starts_anew(optimizer, parameter) else steps[name]
                    if (key := (self._kinds[name], count)) not in known:
                        own = job.optimizer_of(name), self._settings[name], count
                        known[key] = settings_of(optimizer, group, name, *own)
                    found[name] = known[key]
        return found

    def _required_settings(self, tables: set[str]) -> Settings:
        found: Settings = {}
        for optimizer in self.optimizers:
            found |= self._settings_from(optimizer, tables)
        if lacking := tables - found.keys():
            raise InvalidInput(
                f"nothing would step the sharded table {min(lacking)!r}. Either give its parameter to your optimizer, "
                "as in torch.optim.Adagrad(model.parameters(), lr=0.1) after sharding, or pass learning_rate= to shard "
                "or ShardedEmbeddings, so that backward steps it. requires_grad_(False) freezes it"
            )
        return found


def _not_zeroed(table: str) -> OptplanError:
    return OptplanError(
        f"the gradient of table {table!r} has made its step, and lasted only until the next forward; "
        "call zero_grad() on the tables' optimizer between one step() and the next backward()"
    )
