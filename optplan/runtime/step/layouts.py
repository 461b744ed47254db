"""Works out where a step's vectors lie, and keeps that for as long as batches have the same sizes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.tensors import starts_of
from optplan.runtime.inputs.input_dist import Inputs, Sizes
from optplan.runtime.routing.id_routes import IdRoutes
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.routing import Routing, ShardGroup
from optplan.runtime.routing.vector_routes import VectorRoutes
from optplan.runtime.step.output_dist import LookupLayout, OutputDist
from optplan.runtime.step.outputs import Outputs


class Exchanges:
    """The routes of a plan's vectors: of all shard groups together, or of each phase's apart."""

    def __init__(self, routing: Routing, id_routes: IdRoutes) -> None:
        self.routing, self._id_routes = routing, id_routes
        self._by_groups: dict[tuple[ShardGroup, ...], VectorRoutes] = {}
        self._by_stage: dict[tuple[Stage, bool], dict[PhaseKey, VectorRoutes]] = {}

    def routes(self, stage: Stage, by_phase: bool) -> dict[PhaseKey, VectorRoutes]:
        """Frozen tables get no gradients. Without any, both stages have the same routes."""
        if (stage, by_phase) not in self._by_stage:
            phases = defaultdict(list)
            for group in self.routing.groups:
                if stage is Stage.FORWARD_COMMS or not group.kind.settings.frozen:
                    phases[PhaseKey(stage, group.module if by_phase else None, group.sharding_type)].append(group)
            self._by_stage[stage, by_phase] = {phase: self._of(tuple(groups)) for phase, groups in phases.items()}
        return self._by_stage[stage, by_phase]

    def _of(self, groups: tuple[ShardGroup, ...]) -> VectorRoutes:
        if groups not in self._by_groups:
            self._by_groups[groups] = VectorRoutes(self.routing, self._id_routes, groups)
        return self._by_groups[groups]


class Layout:
    """The buffers and copies of the steps whose batches have these sizes.

    Args:
        outputs: The tensors that the exchanges fill.
        promised: The tensors that the caller asked for.
    """

    def __init__(
        self, exchanges: Exchanges, sizes: Sizes, shapes: Sequence[torch.Size], outputs: Outputs, promised: Outputs
    ) -> None:
        self._exchanges, self._sizes, self._outputs, self._promised = exchanges, sizes, outputs, promised
        self._routing, self._lookups = exchanges.routing, LookupLayout(exchanges.routing, sizes, shapes)
        assembled = outputs.shapes(sizes)[: outputs.assembled]
        self._shapes, self._starts = assembled.tolist(), starts_of(assembled.prod(1)).tolist()
        self._output_dists: dict[VectorRoutes, OutputDist] = {}

    def output_dists(self, stage: Stage, by_phase: bool) -> list[tuple[PhaseKey, OutputDist]]:
        phases = self._exchanges.routes(stage, by_phase)
        for routes in phases.values():
            if routes not in self._output_dists:
                self._output_dists[routes] = OutputDist(
                    self._routing, routes, self._sizes, self._lookups, self._outputs
                )
        return [(phase, self._output_dists[routes]) for phase, routes in phases.items()]

    def new_outputs(self, buffers: Buffers) -> tuple[Tensor, list[Tensor]]:
        """An unfilled buffer, and a list of all tensors in which those that are assembled are views of it."""
        flat = buffers.take(self._starts[-1:])
        views = _matrices(flat, self._shapes, self._starts)
        return flat, views + [flat] * (len(self._outputs.members) - len(views))

    def new_gradients(self, spare: int, buffers: Buffers) -> tuple[Tensor, dict[LookupKind, Tensor]]:
        """A buffer for the gradients of all lookups and `spare` more values, and each lookup's view of it."""
        starts = self._lookups.starts.tolist()
        flat = buffers.take([starts[-1] + spare])
        if self._routing.has_padding:  # whose gradient is zero, and is not written
            flat[: starts[-1]].zero_()
        return flat, dict(zip(self._routing.held, _matrices(flat, self._lookups.shapes, starts), strict=True))

    def of_stack(self, number: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._outputs.of_stack(number, tensors)

    def finish(self, tensors: Sequence[Tensor], inputs: Inputs) -> dict[str, Tensor]:
        results = self._outputs.finish(tensors, inputs)
        if self._outputs is self._promised:
            return results
        keys, concatenated = [output.key for output in self._routing.outputs], self._promised.concatenated.items()
        return {name: torch.cat([results.pop(keys[i]) for i in indices], 1) for name, indices in concatenated} | results


class Layouts:
    """Keeps the latest layout, which with one batch size and no sequence table serves every step."""

    def __init__(self, routing: Routing, id_routes: IdRoutes, outputs: Outputs) -> None:
        self._exchanges, self._outputs = Exchanges(routing, id_routes), outputs
        self._latest: tuple[object, Layout] | None = None

    def of(self, inputs: Inputs, shapes: Sequence[torch.Size]) -> Layout:
        """`shapes` are those of the lookups' outputs. De-duplicated bags are concatenated only once expanded."""
        outputs = self._apart if inputs.batch.inverse_indices and self._outputs.concatenated else self._outputs
        key = outputs, [array.tobytes() for array in inputs.sizes]
        if self._latest is None or self._latest[0] != key:
            self._latest = key, Layout(self._exchanges, inputs.sizes, shapes, outputs, self._outputs)
        return self._latest[1]

    @cached_property
    def _apart(self) -> Outputs:
        return Outputs(self._exchanges.routing, {})


def _matrices(flat: Tensor, shapes: Sequence[Sequence[int]], starts: Sequence[int]) -> list[Tensor]:
    return [flat.as_strided(shape, (shape[1], 1), start) for shape, start in zip(shapes, starts, strict=False)]
