"""Works out where a step's vectors lie, and keeps that for as long as batches have the same sizes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.tensors import starts_of
from optplan.runtime.comm.timer import Scheduler
from optplan.runtime.inputs.input_dist import Inputs, Sizes
from optplan.runtime.routing.id_routes import IdRoutes
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.named_outputs import CompactRows
from optplan.runtime.routing.routing import Routing, ShardGroup
from optplan.runtime.routing.vector_routes import VectorRoutes
from optplan.runtime.step.output_dist import LookupLayout, OutputDist
from optplan.runtime.step.outputs import Outputs, Targets

_LAYOUTS = 4  # such as those of training, of evaluation, and of the short last batch of each


class Exchanges:
    """The routes of a plan's vectors: of all shard groups together, or of each phase's apart."""

    def __init__(self, routing: Routing, id_routes: IdRoutes) -> None:
        self.routing, self._id_routes = routing, id_routes
        self._by_groups: dict[tuple[ShardGroup, ...], VectorRoutes] = {}
        self._by_stage: dict[tuple[Stage, bool, bool], dict[PhaseKey, VectorRoutes]] = {}

    def routes(self, stage: Stage, by_phase: bool, learns_weights: bool) -> dict[PhaseKey, VectorRoutes]:
        """Frozen tables get no gradients, unless the weights of their ids need them."""
        if (key := (stage, by_phase, learns_weights)) not in self._by_stage:
            phases = defaultdict(list)
            for group in self.routing.groups:
                kind = group.kind
                if stage is Stage.FORWARD_COMMS or not kind.settings.frozen or (learns_weights and kind.weighted):
                    phases[PhaseKey(stage, group.module if by_phase else None, group.sharding_type)].append(group)
            self._by_stage[key] = {phase: self._of(tuple(groups)) for phase, groups in phases.items()}
        return self._by_stage[key]

    def _of(self, groups: tuple[ShardGroup, ...]) -> VectorRoutes:
        if groups not in self._by_groups:
            self._by_groups[groups] = VectorRoutes(self.routing, self._id_routes, groups)
        return self._by_groups[groups]


class Layout:
    """The buffers and copies of the steps whose batches have these sizes.

    Args:
        outputs: The tensors that the exchanges fill.
        promised: The tensors that the caller asked for.

    Attributes:
        shapes: The shape of each of those that the exchanges fill.
        made_bytes: The size of the lookups' outputs.
    """

    def __init__(self, exchanges: Exchanges, sizes: Sizes, outputs: Outputs, promised: Outputs) -> None:
        self._exchanges, self._sizes, self.outputs, self._promised = exchanges, sizes, outputs, promised
        self._routing, self._lookups = exchanges.routing, LookupLayout(exchanges.routing, sizes)
        shapes, stacks = outputs.shapes(sizes), len(self._routing.stacks)
        self.shapes, self.made_bytes = shapes.tolist(), 4 * int(self._lookups.starts[-1])
        self._stack_starts = starts_of(shapes[:stacks].prod(1)).tolist()
        self._starts = starts_of(shapes[stacks : outputs.assembled].prod(1)).tolist()
        self._output_dists: dict[VectorRoutes, OutputDist] = {}

    def forward(
        self, made: list[Tensor], inputs: Inputs, scheduler: Scheduler, ranks: Ranks, buffers: Buffers
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the stacks, and the other tensors. It empties `made`, the list of the lookups' outputs."""
        targets = Targets(self._stack_starts[-1], self._starts[-1], buffers)
        for phase, output_dist in self._phases(Stage.FORWARD_COMMS, inputs, scheduler):
            with scheduler.phase(phase):
                output_dist.forward(made, targets, inputs.by_row, ranks, buffers)
        made.clear()
        first, last = len(self._routing.stacks), self.outputs.assembled
        stacks = _matrices(targets.stacks, self.shapes[:first], self._stack_starts) if first else []
        assembled = _matrices(targets.assembled, self.shapes[first:last], self._starts) if last > first else []
        return stacks, assembled + [targets.views[tensor] for tensor in range(last, len(self.shapes))]

    def backward(
        self, gradients: Sequence[Tensor], inputs: Inputs, scheduler: Scheduler, ranks: Ranks, buffers: Buffers
    ) -> dict[LookupKind, Tensor]:
        """From the gradients of the stacks and of the other tensors, makes that of each lookup's output."""
        starts = self._lookups.starts.tolist()
        taken: list[Tensor] = []

        def made() -> Tensor:
            if not taken:
                flat = buffers.take(starts[-1:])
                taken.append(flat.zero_() if self._routing.has_padding else flat)  # whose gradient is not written
            return taken[0]

        for phase, output_dist in self._phases(Stage.BACKWARD_COMMS, inputs, scheduler):
            with scheduler.phase(phase):
                output_dist.backward(gradients, made, inputs.by_row, ranks, buffers)
        return dict(zip(self._routing.held, _matrices(made(), self._lookups.shapes, starts), strict=True))

    def finish(self, tensors: Sequence[Tensor], inputs: Inputs) -> dict[str, Tensor | CompactRows]:
        named, outputs = self.outputs.finish(tensors, inputs), self._routing.outputs
        if self.outputs is not self._promised:
            lists = self._promised.concatenated.items()
            named = {
                name: torch.cat([named.pop(outputs[i].key) for i in indices], 1) for name, indices in lists
            } | named
        compact = {outputs[i].key: CompactRows(named[outputs[i].key], each) for i, each in inputs.inverses.items()}
        return {**named, **compact}

    def _phases(self, stage: Stage, inputs: Inputs, scheduler: Scheduler) -> Iterator[tuple[PhaseKey, OutputDist]]:
        phases = self._exchanges.routes(stage, scheduler.separates_phases, inputs.weight_routes is not None)
        for phase, routes in phases.items():
            if routes not in self._output_dists:
                self._output_dists[routes] = OutputDist(self._routing, routes, self._sizes, self._lookups, self.outputs)
            yield phase, self._output_dists[routes]


class Layouts:
    """Keeps the latest layouts. The sizes of sequences seldom come again, so with those it keeps one."""

    def __init__(self, routing: Routing, id_routes: IdRoutes, outputs: Outputs) -> None:
        self._exchanges, self._outputs = Exchanges(routing, id_routes), outputs
        self._room = 1 if id_routes.is_sequence.any() else _LAYOUTS
        self._latest: dict[object, Layout] = {}

    def of(self, inputs: Inputs) -> Layout:
        """De-duplicated bags are concatenated only once they are expanded."""
        outputs = self._apart if inputs.expansions and self._outputs.concatenated else self._outputs
        key = outputs, *(array.tobytes() for array in inputs.sizes)
        layout = self._latest.pop(key, None) or Layout(self._exchanges, inputs.sizes, outputs, self._outputs)
        if len(self._latest) == self._room:
            del self._latest[next(iter(self._latest))]
        self._latest[key] = layout
        return layout

    @cached_property
    def _apart(self) -> Outputs:
        return Outputs(self._exchanges.routing, {})


def _matrices(flat: Tensor, shapes: Sequence[Sequence[int]], starts: Sequence[int]) -> list[Tensor]:
    return [flat.as_strided(shape, (shape[1], 1), start) for shape, start in zip(shapes, starts, strict=False)]
