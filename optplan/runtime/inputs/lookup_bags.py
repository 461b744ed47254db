"""Makes the input of each of a rank's lookups from the segments that it has gathered."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.tensors import offsets_of, starts_of, to_device
from optplan.runtime.lookups.base import Bags
from optplan.runtime.routing.id_routes import Field, IdRoutes, fields_of
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.routing.routing import Routing


class LookupBags:
    """`weight_type` is the type in which weights lie among the ids."""

    def __init__(self, routing: Routing, routes: IdRoutes, weight_type: torch.dtype) -> None:
        self._routes, self._weight_type = routes, weight_type
        spans = pairwise(starts_of(routing.features_per_lookup).tolist())
        self._lookups = [(kind, fields_of(kind), slice(*span)) for kind, span in zip(routing.held, spans, strict=True)]
        self._paddings: dict[LookupKind, tuple[bytes, Tensor | None]] = {}

    def of(self, gathered: Tensor, by_segment: Ints, vectors: Ints) -> dict[LookupKind, Bags]:
        """`by_segment` has the size of each segment, and `vectors` the number that each held feature makes."""
        routes, counts, bags = self._routes, by_segment[self._routes.id_segments].sum(1), {}
        sizes = np.diff(starts_of(by_segment[routes.lookup_order])[routes.lookup_starts]).tolist()
        # CUDA numbers all tables' rows as one, and FBGEMM's sum of 32-bit lengths would wrap around silently.
        wide = gathered if gathered.is_cpu and len(gathered) < 2**31 else gathered.long()
        parts = gathered.split_with_sizes(sizes)
        arrays = zip(parts, parts if wide is gathered else wide.split_with_sizes(sizes), strict=True)
        for kind, names, held in self._lookups:
            fields = {name: next(arrays)[name is not Field.WEIGHTS] for name in names}
            ids, weights = fields[Field.IDS], fields.get(Field.WEIGHTS)
            if kind.is_sequence:
                offsets = to_device(starts_of(counts[held]), ids.device).to(ids.dtype)
            else:
                offsets = self._with_empty_bags(kind, offsets_of(fields[Field.LENGTHS]), vectors[held])
            bags[kind] = Bags(
                ids, offsets, counts[held], None if weights is None else weights.view(self._weight_type).float()
            )
        return bags

    def _with_empty_bags(self, kind: LookupKind, offsets: Tensor, bags: Ints) -> Tensor:
        """Gives every feature as many bags as the fullest, and at least one.

        FBGEMM's own variable batch sizes are missing from its dense, quantised and Adagrad kernels.
        """
        key, index = self._paddings.get(kind, (None, None))
        if key != bags.tobytes():
            index = None if bags.min() == bags.max() > 0 else padding_index(bags, offsets.device)
            self._paddings[kind] = bags.tobytes(), index
        return offsets if index is None else offsets.index_select(0, index)


def padding_index(bags: Ints, device: torch.device) -> Tensor:
    """Which offsets give each feature as many bags as the fullest."""
    starts = to_device(starts_of(bags), device)
    index = torch.minimum(starts[:-1, None] + torch.arange(max(bags.max(), 1), device=device), starts[1:, None])
    return torch.cat([index.view(-1), starts[-1:]])
