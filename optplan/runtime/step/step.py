"""One step of the sharded tables: lookups and output distribution, forward and backward."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.common.errors import OptplanError
from optplan.models.costs.replicas import averages
from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.comm.all_reduce import all_reduce
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Guard
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.comm.timer import Scheduler, Task
from optplan.runtime.inputs.input_dist import InputDist, Inputs
from optplan.runtime.lookups.base import Backward, Context, Lookup
from optplan.runtime.lookups.dense import DenseLookup, LargeDenseLookup
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.routing import Routing
from optplan.runtime.step.averaging import Averager
from optplan.runtime.step.layouts import Layouts
from optplan.runtime.step.outputs import Outputs
from optplan.runtime.step.pooling import RowGradients, pool

Hook = Callable[[], None] | None

_FORWARD_COMPUTE, _BACKWARD_COMPUTE = PhaseKey(Stage.FORWARD_COMPUTE), PhaseKey(Stage.BACKWARD_COMPUTE)
_REPLICA_SYNC = PhaseKey(Stage.REPLICA_SYNC)


class StepRunner:
    """Holds what the steps of one plan share. Ids have ranks of their own, since a prefetch sends them at any time."""

    def __init__(
        self,
        routing: Routing,
        lookups: Mapping[LookupKind, Lookup],
        concatenate: Mapping[str, Sequence[str]],
        replicas: Replicas,
        id_replicas: Replicas,
        context: Context,
    ) -> None:
        self.routing, self.lookups, self.replicas, self.context = routing, lookups, replicas, context
        self.ranks, job = replicas.within, routing.plan.job
        outputs = Outputs(routing, concatenate)
        features = {
            name: [routing.features[routing.outputs[index].feature] for index in indices]
            for name, indices in outputs.concatenated.items()
        }
        self.input_dist = InputDist(routing, features, id_replicas, context.device)
        self.layouts = Layouts(routing, self.input_dist.routes, outputs)
        self.buffers, self.is_retired = Buffers(context.device), False
        # A full disk can fail a lookup on one rank alone. Lookups in memory are not worth an exchange to hear of.
        uses_files = any(group.kind.kernel is ComputeKernel.KEY_VALUE for group in routing.groups)
        self.guard: Guard = replicas.everyone.together if uses_files else nullcontext
        self.averager = Averager(lookups, job, replicas.across, self.guard, context) if averages(job) else None
        # Backward must run on every rank, even one that holds no shard, so the step depends on this leaf.
        self.anchor = torch.empty(0, device=context.device, requires_grad=True)

    @property
    def has_drifted(self) -> bool:
        """Whether the replicas have trained since they were last averaged."""
        return self.averager is not None and self.averager.steps > 0

    def sync(self, scheduler: Scheduler) -> None:
        if self.averager is not None and self.has_drifted:
            with scheduler.phase(_REPLICA_SYNC):
                self.averager.average(self.buffers)

    def retire(self, keep: Collection[Lookup]) -> None:
        """Closes the other lookups. Outputs that a caller still has must not keep their memory alive."""
        retired = [lookup for lookup in self.lookups.values() if lookup not in keep]
        self.is_retired, self.lookups, self.buffers = True, {}, Buffers(self.context.device)
        self.averager = None
        for lookup in retired:
            lookup.close()


class Step:
    """The forward of one distributed batch, and perhaps its backward.

    Args:
        meanwhile: Is called in backward once the gradients are on their way, and before the lookups take them.
    """

    def __init__(self, runner: StepRunner, inputs: Inputs, scheduler: Scheduler, meanwhile: Hook) -> None:
        self._runner, self._inputs, self._scheduler, self._meanwhile = runner, inputs, scheduler, meanwhile
        self._backwards: dict[LookupKind, Backward] = {}
        self._row_gradients: list[RowGradients] = []

    def outputs(self, training: bool, before_backward: Hook) -> dict[str, Tensor]:
        """Runs forward. If `training`, autograd will run backward."""
        if training:
            tensors = _StepFunction.apply(self._runner.anchor, self, before_backward)
        else:
            with torch.no_grad():
                tensors = [tensor.data for tensor in self.forward(training=False)]
        return self._layout.finish(tensors, self._inputs)

    def forward(self, training: bool) -> list[Tensor]:
        runner, made = self._runner, []
        runner.buffers.start_step()
        with runner.guard(), self._scheduler.phase(_FORWARD_COMPUTE):
            for kind, lookup in runner.lookups.items():
                output, backward = lookup.forward(self._inputs.bags[kind], training and not kind.settings.frozen)
                made.append(output)
                if backward is not None:
                    self._backwards[kind] = backward
            layout = self._layout = runner.layouts.of(self._inputs, [output.shape for output in made])
        assembled, tensors = layout.new_outputs(runner.buffers)
        for phase, output_dist in layout.output_dists(Stage.FORWARD_COMMS, self._scheduler.separates_phases):
            with self._scheduler.phase(phase):
                output_dist.forward(made, assembled, tensors, runner.ranks, runner.buffers)
        if runner.routing.stacks:
            with self._scheduler.phase(_FORWARD_COMPUTE):
                self._pool(tensors)
        return tensors[len(runner.routing.stacks) :]

    def backward(self, gradients: Sequence[Tensor]) -> None:
        runner, scheduler, compute = self._runner, self._scheduler, _BACKWARD_COMPUTE
        if runner.is_retired:
            raise OptplanError("the embeddings were resharded or closed between this forward and its backward")
        if runner.averager:
            runner.averager.note(self._inputs.bags)
        if runner.routing.stacks:
            with scheduler.phase(compute):
                gradients = self._with_stacks(gradients)
        phases = self._layout.output_dists(Stage.BACKWARD_COMMS, scheduler.separates_phases)
        spare = max((output_dist.spare_size for _, output_dist in phases), default=0)
        flat, by_lookup = self._layout.new_gradients(spare, runner.buffers)
        for phase, output_dist in phases:
            with scheduler.phase(phase):
                output_dist.backward(gradients, flat, runner.ranks, runner.buffers)
        if self._meanwhile:
            self._meanwhile()
        backwards, self._backwards = self._backwards, {}
        dense: dict[PhaseKey, list[Any]] = defaultdict(list)
        if replicated := [kind for kind in backwards if kind.kernel is ComputeKernel.DENSE]:
            with scheduler.phase(compute):
                for kind in replicated:
                    backwards.pop(kind)(by_lookup[kind])
                    module = kind.module if scheduler.separates_phases else None
                    dense[PhaseKey(Stage.BACKWARD_COMMS, module, ShardingType.DATA_PARALLEL)].append(
                        runner.lookups[kind]
                    )
        all_reduces = [(phase, self._all_reduce(lookups)) for phase, lookups in dense.items()]
        with runner.guard():
            scheduler.run([*all_reduces, (compute, _run_all(backwards, by_lookup))])  # kernels overlap the all-reduce
        if dense:
            with scheduler.phase(compute):
                for lookup in chain(*dense.values()):
                    if isinstance(lookup, DenseLookup):
                        lookup.update()
        runner.context.optimizer.steps += 1
        if runner.averager:
            with scheduler.phase(_REPLICA_SYNC):
                runner.averager.after_step(runner.buffers)

    def _pool(self, tensors: Sequence[Tensor]) -> None:
        """Makes the outputs of the tables whose distinct rows have arrived."""
        for number, (stack, bags) in enumerate(zip(self._runner.routing.stacks, self._inputs.stack_bags, strict=True)):
            rows = tensors[number]
            gradient_of = pool(rows, bags, self._layout.of_stack(number, tensors), self._runner.buffers)
            # A frozen stack's gradient is never read, but it has its place among the others.
            self._row_gradients.append(partial(_unfilled, rows.shape) if stack.frozen else gradient_of)

    def _with_stacks(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Puts the gradients of the stacks before those of the outputs."""
        functions, self._row_gradients = self._row_gradients, []
        tensors = [*[gradients[0]] * len(functions), *gradients]
        for number, gradient_of in enumerate(functions):
            tensors[number] = gradient_of(self._layout.of_stack(number, tensors))
        return tensors

    def _all_reduce(self, lookups: Sequence[DenseLookup | LargeDenseLookup]) -> Task:
        """The gradients of all tables but large ones are summed in one call."""
        runner = self._runner
        over = runner.ranks, runner.routing.plan.job.replica.ranks_per_pod, runner.buffers
        parts = [part for lookup in lookups if isinstance(lookup, DenseLookup) for part in lookup.sums]
        if len(parts) == 1:
            yield from all_reduce(parts[0], *over)
        elif parts and runner.ranks.size > 1:
            sizes = [len(part) for part in parts]
            joined = torch.cat(parts, out=runner.buffers.take([sum(sizes)]))
            yield from all_reduce(joined, *over)
            torch._foreach_copy_(parts, joined.split_with_sizes(sizes))
        for block in chain.from_iterable(lookup.sums() for lookup in lookups if isinstance(lookup, LargeDenseLookup)):
            yield from all_reduce(block, *over)


def _unfilled(shape: torch.Size, gradients: Sequence[Tensor]) -> Tensor:
    return gradients[0].new_empty(shape)


def _run_all(backwards: Mapping[LookupKind, Backward], gradients: Mapping[LookupKind, Tensor]) -> Iterator[None]:
    for kind, backward in backwards.items():
        backward(gradients[kind])
    yield


class _StepFunction(torch.autograd.Function):
    """All outputs come from one autograd node, so every rank runs the same exchanges whichever its loss uses."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, step: Step, before_backward: Hook) -> tuple[Tensor, ...]:
        ctx.step, ctx.before_backward = step, before_backward
        return tuple(tensor.data for tensor in step.forward(training=True))  # autograd forbids changing views in place

    @staticmethod
    @torch._disable_dynamo
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        step, ctx.step = ctx.step, None
        if step is None:
            raise OptplanError("backward applies the optimizer, so it runs once for each forward; add the losses first")
        if ctx.before_backward:
            ctx.before_backward()
        with torch.no_grad():
            step.backward(gradients)
        return None, None, None
