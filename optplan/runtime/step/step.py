"""One step of the sharded tables: lookups and output distribution, forward and backward."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from optplan.models.common.enums import ComputeKernel, Pooling, ShardingType
from optplan.models.common.errors import OptplanError
from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.tensors import offsets_of
from optplan.runtime.comm.timer import Scheduler, Task
from optplan.runtime.inputs.input_dist import InputDist, Inputs
from optplan.runtime.lookups.base import Backward, Context, Lookup
from optplan.runtime.lookups.dense import Replicated
from optplan.runtime.routing.routing import LookupKind, Routing
from optplan.runtime.step.messages import Held, lookup_views
from optplan.runtime.step.output_dist import Columns, OutputDist

Pending = dict[LookupKind, tuple[Backward, torch.Size]]
"""The backward of each lookup, and the shape of the gradient that it takes."""


class StepRunner:
    """Runs the steps of one plan."""

    def __init__(self, routing: Routing, lookups: Mapping[LookupKind, Lookup], ranks: Ranks, context: Context) -> None:
        self.routing, self.lookups = routing, lookups
        self.input_dist = InputDist(routing, ranks, context.device)
        self.is_retired = False
        self._ranks, self._context, self._buffers = ranks, context, Buffers(context.device)
        self._output_dists = {key: OutputDist(groups, ranks, self._buffers) for key, groups in routing.phases.items()}
        self._dense = {kind: lookup for kind, lookup in lookups.items() if isinstance(lookup, Replicated)}
        # A full disk can fail a lookup on one rank alone. Lookups in memory are not worth an exchange to hear of.
        uses_files = any(group.kind.kernel is ComputeKernel.KEY_VALUE for group in routing.groups)
        self._guard: Callable[[], AbstractContextManager[None]] = ranks.together if uses_files else nullcontext
        self._split_outputs = {
            phase: sorted({feature.output for group in groups for feature in group.features if feature.block})
            for phase, groups in routing.phases.items()
        }
        self._keys = [output.key for output in routing.outputs]
        self._means = [output for output in routing.outputs if output.table.pooling is Pooling.MEAN]
        # Backward must run on every rank, even one that holds no shard, so the step depends on this leaf.
        self._anchor = torch.empty(0, device=context.device, requires_grad=True)

    def retire(self, keep: Collection[Lookup]) -> None:
        """Closes the other lookups. Outputs that a caller still has must not keep their memory alive."""
        retired = [lookup for lookup in self.lookups.values() if lookup not in keep]
        self.is_retired, self.lookups, self._dense, self._output_dists = True, {}, {}, {}
        self._buffers = Buffers(self._context.device)
        for lookup in retired:
            lookup.close()

    def run(self, inputs: Inputs, scheduler: Scheduler, training: bool) -> dict[str, Tensor]:
        if training and not self.routing.plan.job.inference:
            vectors = _Step.apply(self._anchor, self, inputs, scheduler)
        else:
            with torch.no_grad():
                vectors = self.forward(inputs, scheduler, training=False)[0]
        outputs = dict(zip(self._keys, vectors, strict=True))
        if self._means or inputs.batch.inverse_indices:
            self._finish(outputs, inputs)
        return outputs

    def forward(self, inputs: Inputs, scheduler: Scheduler, training: bool) -> tuple[list[Tensor], Pending]:
        self._buffers.start_step()
        held: Held = {}
        pending: Pending = {}
        with self._guard(), scheduler.phase(PhaseKey(Stage.FORWARD_COMPUTE)):
            for kind, lookup in self.lookups.items():
                output, backward = lookup.forward(inputs.bags[kind], training)
                held |= lookup_views(output, self.routing.held[kind], inputs)
                if backward is not None:
                    pending[kind] = backward, output.shape
        columns: Columns = [[self._anchor] * len(widths) for widths in self.routing.block_widths]
        scheduler.run(
            (PhaseKey(Stage.FORWARD_COMMS, *phase), self._gather(phase, inputs, held, columns))
            for phase in self._output_dists
        )
        return [parts[0] for parts in columns], pending

    def backward(self, inputs: Inputs, scheduler: Scheduler, pending: Pending, gradients: tuple[Tensor, ...]) -> None:
        columns = [
            [gradient] if len(widths) == 1 else list(gradient.unsafe_split_with_sizes(widths, 1))
            for gradient, widths in zip(gradients, self.routing.block_widths, strict=True)
        ]
        buffers = {kind: self._buffers.take(shape) for kind, (_, shape) in pending.items()}
        held: Held = {}
        for kind, buffer in buffers.items():
            held |= lookup_views(buffer, self.routing.held[kind], inputs)
        compute = PhaseKey(Stage.BACKWARD_COMPUTE)
        scheduler.run(
            (PhaseKey(Stage.BACKWARD_COMMS, *phase), output_dist.backward(inputs, held, columns))
            for phase, output_dist in self._output_dists.items()
        )
        if self._dense:
            with scheduler.phase(compute):
                for kind in self._dense:
                    pending.pop(kind)[0](buffers[kind])
        tasks = [
            (PhaseKey(Stage.BACKWARD_COMMS, kind.module, ShardingType.DATA_PARALLEL), self._all_reduce(lookup))
            for kind, lookup in self._dense.items()
        ]
        with self._guard():
            scheduler.run([*tasks, (compute, self._update(pending, buffers))])  # the kernels overlap the all-reduces
        if self._dense:
            with scheduler.phase(compute):
                for lookup in self._dense.values():
                    lookup.update()
        self._context.optimizer.steps += 1

    def _gather(self, phase: tuple[str, ShardingType], inputs: Inputs, held: Held, columns: Columns) -> Task:
        """Leaves each of this phase's outputs as one tensor."""
        yield from self._output_dists[phase].forward(inputs, held, columns)
        self._join_columns(self._split_outputs[phase], columns)

    def _join_columns(self, outputs: Sequence[int], columns: Columns) -> None:
        """Joins column blocks. Outputs of one height share a copy: in a small batch, calls cost more than bytes."""
        by_height = defaultdict(list)
        for output in outputs:
            by_height[columns[output][0].shape[0]].append(output)
        for height, alike in by_height.items():
            dims = [self.routing.outputs[output].table.dim for output in alike]
            joined = self._buffers.take([height, sum(dims)])
            torch.cat([block for output in alike for block in columns[output]], 1, out=joined)
            for output, vectors in zip(alike, joined.unsafe_split_with_sizes(dims, 1), strict=True):
                columns[output] = [vectors]

    def _all_reduce(self, lookup: Replicated) -> Task:
        for gradient in lookup.to_sum():
            yield from self._ranks.sum(gradient, self._buffers)

    def _update(self, pending: Pending, buffers: dict[LookupKind, Tensor]) -> Task:
        for kind, (backward, _) in pending.items():
            backward(buffers[kind])
        yield

    def _finish(self, outputs: dict[str, Tensor], inputs: Inputs) -> None:
        """Takes means, now that each bag is whole, and expands de-duplicated bags."""
        batch = inputs.batch
        lengths = batch.lengths.split_with_sizes(batch.bags.tolist())
        for key, _, feature in self._means:
            outputs[key] = outputs[key] / lengths[batch.positions[feature]].clamp(min=1)[:, None]
        for key, table, feature in self.routing.outputs if batch.inverse_indices else ():
            index = batch.inverse_indices.get(self.routing.features[feature])
            if index is not None:
                rows = _ids_of_bags(lengths[batch.positions[feature]].long(), index) if table.is_sequence else index
                outputs[key] = outputs[key].index_select(0, rows)


class _Step(torch.autograd.Function):
    """All outputs come from one autograd node, so every rank runs the same exchanges whichever its loss uses."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, runner: StepRunner, inputs: Inputs, scheduler: Scheduler) -> tuple[Tensor, ...]:
        vectors, pending = runner.forward(inputs, scheduler, training=True)
        ctx.step = runner, inputs, scheduler, pending
        return tuple(vector.data for vector in vectors)  # autograd forbids changing a function's views in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        if ctx.step is None:
            raise OptplanError("backward applies the optimizer, so it runs once for each forward; add the losses first")
        (runner, inputs, scheduler, pending), ctx.step = ctx.step, None
        if runner.is_retired:
            raise OptplanError("the embeddings were resharded or closed between this forward and its backward")
        with torch.no_grad():
            runner.backward(inputs, scheduler, pending, gradients)
        return None, None, None, None


def _ids_of_bags(lengths: Tensor, bags: Tensor) -> Tensor:
    """The places of the ids of these bags, among the ids of all."""
    chosen = lengths[bags]
    shifts = (offsets_of(lengths)[bags] - offsets_of(chosen)[:-1]).repeat_interleave(chosen)
    return shifts + torch.arange(len(shifts), device=shifts.device)
