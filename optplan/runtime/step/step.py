"""One batch's way through the sharded tables: lookups and output distribution, forward and backward."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.inputs.input_dist import Inputs
from optplan.runtime.lookups.gradients import BagGradients
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.step.pooling import RowGradients, pool
from optplan.runtime.step.runner import StepRunner

_FORWARD_COMPUTE, _BACKWARD_COMPUTE = PhaseKey(Stage.FORWARD_COMPUTE), PhaseKey(Stage.BACKWARD_COMPUTE)


class Step:
    """The forward of one distributed batch, and any number of backward passes. None of them changes a table.

    Args:
        meanwhile: Is called in backward once the gradients are on their way.
    """

    def __init__(self, runner: StepRunner, inputs: Inputs, meanwhile: Callable[[], None] | None) -> None:
        self._runner, self._inputs, self._meanwhile = runner, inputs, meanwhile
        self._row_gradients: list[RowGradients] = []

    def forward(self, expected: Mapping[str, OptimizerSettings]) -> list[Tensor]:
        """`expected` has the settings with which tables are likely to be updated from this batch."""
        runner, scheduler, made = self._runner, self._runner.scheduler, []
        runner.buffers.start_step()
        with runner.guard(), scheduler.phase(_FORWARD_COMPUTE):
            for kind, lookup in runner.lookups.items():
                settings = next(filter(None, (expected.get(shard.table.name) for shard in lookup.shards)), None)
                made.append(lookup.forward(self._inputs.bags[kind], settings))
            layout = self._layout = runner.layouts.of(self._inputs, [output.shape for output in made])
        assembled, tensors = layout.new_outputs(runner.buffers)
        for phase, output_dist in layout.output_dists(Stage.FORWARD_COMMS, scheduler.separates_phases):
            with scheduler.phase(phase):
                output_dist.forward(made, assembled, tensors, runner.ranks, runner.buffers)
        if runner.routing.stacks:
            with scheduler.phase(_FORWARD_COMPUTE):
                self._pool(tensors)
        tensors = [tensor.data for tensor in tensors[len(runner.routing.stacks) :]]  # autograd forbids changing views
        self._shapes = [tensor.shape for tensor in tensors]
        return tensors

    def finish(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Makes the caller's outputs from what `forward` gave, by operations that autograd follows."""
        return self._layout.finish(tensors, self._inputs)

    def tables_behind(self, gradients: Sequence[Tensor | None]) -> set[str]:
        """The tables that have a part in the tensors whose gradient is given."""
        routing = self._runner.routing
        members = zip(self._layout._outputs.members[len(routing.stacks) :], gradients, strict=True)
        return {routing.outputs[i].table.name for indices, given in members if given is not None for i in indices}

    def backward(self, given: Sequence[Tensor | None]) -> dict[LookupKind, BagGradients]:
        """Takes the gradients of what `forward` gave to the lookups that made it."""
        runner, scheduler = self._runner, self._runner.scheduler
        if runner.is_retired:
            raise OptplanError("the embeddings were resharded or closed between this forward and its backward")
        gradients = [
            torch.zeros(shape, device=runner.context.device) if gradient is None else gradient
            for gradient, shape in zip(given, self._shapes, strict=True)
        ]
        if runner.routing.stacks:
            with scheduler.phase(_BACKWARD_COMPUTE):
                gradients = self._with_stacks(gradients)
        phases = self._layout.output_dists(Stage.BACKWARD_COMMS, scheduler.separates_phases)
        spare = max((output_dist.spare_size for _, output_dist in phases), default=0)
        flat, by_lookup = self._layout.new_gradients(spare, runner.buffers)
        for phase, output_dist in phases:
            with scheduler.phase(phase):
                output_dist.backward(gradients, flat, runner.ranks, runner.buffers)
        if self._meanwhile:
            self._meanwhile()
        return {
            kind: BagGradients(lookup, self._inputs.bags[kind], by_lookup[kind])
            for kind, lookup in runner.lookups.items()
            if not kind.settings.frozen
        }

    def _pool(self, tensors: Sequence[Tensor]) -> None:
        """Makes the outputs of the tables whose distinct rows have arrived."""
        for number, (stack, bags) in enumerate(zip(self._runner.routing.stacks, self._inputs.stack_bags, strict=True)):
            rows = tensors[number]
            gradient_of = pool(rows, bags, self._layout.of_stack(number, tensors), self._runner.buffers)
            # A frozen stack's gradient is never read, but it has its place among the others.
            self._row_gradients.append(partial(_unfilled, rows.shape) if stack.frozen else gradient_of)

    def _with_stacks(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Puts the gradients of the stacks before those of the outputs."""
        tensors = [*[gradients[0]] * len(self._row_gradients), *gradients]
        for number, gradient_of in enumerate(self._row_gradients):
            tensors[number] = gradient_of(self._layout.of_stack(number, tensors))
        return tensors


def _unfilled(shape: torch.Size, gradients: Sequence[Tensor]) -> Tensor:
    return gradients[0].new_empty(shape)
