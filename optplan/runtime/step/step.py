"""One batch's way through the sharded tables: lookups and output distribution, forward and backward."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.inputs.input_dist import Inputs
from optplan.runtime.inputs.weight_routes import WeightRoutes
from optplan.runtime.lookups.gradients import BagGradients
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.named_outputs import CompactRows
from optplan.runtime.step.locator import Hold
from optplan.runtime.step.pooling import Pooling
from optplan.runtime.step.runner import StepRunner

_FORWARD_COMPUTE, _BACKWARD_COMPUTE = PhaseKey(Stage.FORWARD_COMPUTE), PhaseKey(Stage.BACKWARD_COMPUTE)


class Step:
    """The forward of one distributed batch, and any number of backward passes. None of them updates a table.

    Args:
        meanwhile: Is called in backward once the gradients are on their way.

    Attributes:
        id_weights: The caller's weights of the ids, if they need a gradient. Backward leaves it in `weight_gradient`.
    """

    def __init__(self, runner: StepRunner, inputs: Inputs, meanwhile: Callable[[], None] | None) -> None:
        self._runner, self._inputs, self._meanwhile = runner, inputs, meanwhile
        self._layout, self.id_weights = runner.layouts.of(inputs), inputs.learned_weights
        self._poolings: list[Pooling] = []
        self._bags, self._version = inputs.bags, 0
        self._hold: Hold | None = None
        self.weight_gradient: Tensor | None = None

    def forward(self, expected: Mapping[str, OptimizerSettings], training: Collection[str] = ()) -> list[Tensor]:
        """`expected` has the settings with which tables are likely to be updated from this batch.

        The tables in `training` admit and evict raw ids.
        """
        runner, scheduler, layout, made = self._runner, self._runner.scheduler, self._layout, []
        runner.buffers.start_step()
        runner.buffers.make_room(layout.made_bytes)
        with runner.guard(), scheduler.phase(_FORWARD_COMPUTE):
            self._bags = runner.locator.locate(self._inputs.bags, training, expected)
            self._hold, self._version = runner.locator.hold(self._bags), runner.locator.version
            for kind, lookup in runner.lookups.items():
                settings = next(filter(None, (expected.get(shard.table.name) for shard in lookup.shards)), None)
                made.append(lookup.forward(self._bags[kind], settings))
        stacks, tensors = layout.forward(made, self._inputs, scheduler, runner.ranks, runner.buffers)
        if stacks:
            with scheduler.phase(_FORWARD_COMPUTE):
                parts = zip(runner.routing.stacks, stacks, self._inputs.stack_bags, strict=True)
                self._poolings = [
                    Pooling(*part, layout.outputs.of_stack(number, tensors), self.id_weights is not None)
                    for number, part in enumerate(parts)
                ]
        return [tensor.data for tensor in tensors]  # autograd forbids changing views

    def finish(self, tensors: Sequence[Tensor]) -> dict[str, Tensor | CompactRows]:
        """Makes the caller's outputs from what `forward` gave, by operations that autograd follows."""
        return self._layout.finish(tensors, self._inputs)

    def tables_behind(self, gradients: Sequence[Tensor | None]) -> set[str]:
        """The tables that have a part in the tensors whose gradient is given."""
        routing = self._runner.routing
        members = zip(self._layout.outputs.members[len(routing.stacks) :], gradients, strict=True)
        return {routing.outputs[i].table.name for indices, given in members if given is not None for i in indices}

    def backward(self, given: Sequence[Tensor | None], is_retained: bool = False) -> dict[LookupKind, BagGradients]:
        """Takes the gradients of what `forward` gave to the lookups that made it. If `is_retained`, more will come."""
        runner, scheduler, layout, inputs = self._runner, self._runner.scheduler, self._layout, self._inputs
        if runner.is_retired:
            raise OptplanError("the embeddings were resharded or closed between this forward and its backward")
        gradients = [
            _zeros([], runner).expand(shape) if gradient is None else gradient
            for gradient, shape in zip(given, layout.shapes[len(self._poolings) :], strict=True)
        ]
        of_weights: list[Tensor] = []
        if self._poolings:
            with scheduler.phase(_BACKWARD_COMPUTE):
                gradients, of_weights = self._with_stacks(gradients)
        by_lookup = layout.backward(gradients, inputs, scheduler, runner.ranks, runner.buffers)
        if self._version != runner.locator.version:
            self._bags = runner.locator.confirm(inputs.bags, self._bags)
        self._hold = self._hold if is_retained else None
        found = {kind: BagGradients(each, self._bags[kind], by_lookup[kind]) for kind, each in runner.lookups.items()}
        if inputs.weight_routes:
            self._send_weight_gradients(found, of_weights, inputs.weight_routes)
        if self._meanwhile:
            self._meanwhile()
        return {kind: each for kind, each in found.items() if not kind.settings.frozen}

    def _with_stacks(self, gradients: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Puts the gradients of the stacks before those of the outputs. It also returns those of their ids' weights."""
        outputs, buffers = self._layout.outputs, self._runner.buffers
        found = [each.backward(outputs.of_stack(n, gradients), buffers) for n, each in enumerate(self._poolings)]
        return [*(each[0] for each in found), *gradients], [weights for each in found for weights in each[1:]]

    def _send_weight_gradients(
        self, found: Mapping[LookupKind, BagGradients], of_stacks: Sequence[Tensor], routes: WeightRoutes
    ) -> None:
        runner, weights = self._runner, self.id_weights
        with runner.scheduler.phase(_BACKWARD_COMPUTE):
            with runner.guard():
                parts = [each.of_id_weights() for kind, each in found.items() if kind.weighted]
            terms = routes.send_back(torch.cat([_zeros([0], runner), *parts]), runner.ranks)
            if weights is not None and routes.origins is not None:
                total = terms.new_zeros(len(weights)).index_add_(0, routes.origins, torch.cat([terms, *of_stacks]))
                self.weight_gradient = total.to(weights.device)


def _zeros(shape: list[int], runner: StepRunner) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=runner.context.device)
