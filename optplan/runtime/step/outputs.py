"""The tensors that a step returns, and where each feature's vectors lie in them."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import count

import numpy as np
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.matrix_copy import DIVIDED, WRITTEN_IN_ORDER
from optplan.runtime.comm.runs import Places
from optplan.runtime.comm.tensors import starts_of
from optplan.runtime.inputs.input_dist import Inputs, Sizes
from optplan.runtime.routing.named_outputs import concatenated_outputs
from optplan.runtime.routing.routing import Routing


class Outputs:
    """A step makes one tensor for each list of outputs that it concatenates, and one for each other output.

    The stacks of distinct rows come first, which a caller does not get. They and the next tensors, `assembled` in all,
    are put together by copies. Each of the others is a view of where it was made or arrived. The gradients of all lie
    end to end, in the same order.

    Attributes:
        members: The outputs in each tensor, as indices into `Routing.outputs`, and on from there for the stacks.
        tensor_of: The tensor that each output or stack is in.
        widths: The width of each tensor.
    """

    def __init__(self, routing: Routing, concatenate: Mapping[str, Sequence[str]]) -> None:
        self._routing, outputs = routing, routing.outputs
        self.concatenated = concatenated_outputs(concatenate, routing)
        dims = [*(output.table.dim for output in outputs), *(stack.dim for stack in routing.stacks)]
        taken = {index for indices in self.concatenated.values() for index in indices}
        alone, views = [index for index in range(len(outputs)) if index not in taken], _views(routing, taken)
        promised = [*self.concatenated.values(), *([index] for index in sorted(alone, key=views.__contains__))]
        self.members = [*([index] for index in range(len(outputs), len(dims))), *promised]
        self.assembled = len(self.members) - len(views)

        self.tensor_of, self._first_columns = np.zeros((2, len(dims)), np.int64)
        self.widths = np.zeros(len(self.members), np.int64)
        for tensor, indices in enumerate(self.members):
            for index in indices:
                self.tensor_of[index], self._first_columns[index] = tensor, self.widths[tensor]
                self.widths[tensor] += dims[index]
        self._names = dict(zip(self.concatenated, count(), strict=False))
        self._names |= {outputs[index].key: int(self.tensor_of[index]) - len(routing.stacks) for index in alone}
        self._firsts = np.array([indices[0] for indices in promised])
        self._is_sequence = np.array([outputs[indices[0]].table.is_sequence for indices in promised])
        self._is_mean = np.isin(np.arange(len(outputs)), routing.means)

    def shapes(self, sizes: Sizes) -> Ints:
        """The height and the width of each tensor."""
        heights = np.where(self._is_sequence, sizes.sequence_ids[self._firsts], sizes.bags[self._firsts])
        return np.column_stack([np.append(sizes.stack_rows, heights), self.widths])

    def places(self, chosen: Ints, first_vectors: Ints, sizes: Sizes) -> tuple[Places, Ints]:
        """Where the vectors of these TBE features go if all tensors lie end to end, and what is done to their rows."""
        features = self._routing.tbe_features
        targets, outputs = features.target[chosen], features.output[chosen]
        is_ordered = (targets == outputs) & (features.is_sequence[chosen] > 0) & (features.holders[chosen] > 1)
        tensors, columns = self.tensor_of[targets], self._first_columns[targets] + features.first_column[chosen]
        starts, strides = starts_of(self.shapes(sizes).prod(1))[tensors], self.widths[tensors]
        ways = WRITTEN_IN_ORDER * is_ordered + DIVIDED * self._is_mean[outputs]
        firsts = np.where(is_ordered, first_vectors, starts_of(sizes.bags * self._is_mean)[outputs])
        return Places(starts + first_vectors * ~is_ordered * strides + columns, strides), np.stack([ways, firsts])

    def of_stack(self, number: int, promised: Sequence[Tensor]) -> list[Tensor]:
        """The columns of each output that is made from a stack, in the caller's tensors or in their gradients."""
        stack, first = self._routing.stacks[number], len(self._routing.stacks)
        places = zip(self.tensor_of[stack.outputs].tolist(), self._first_columns[stack.outputs].tolist(), strict=True)
        return [promised[tensor - first].narrow(1, column, stack.dim) for tensor, column in places]

    def finish(self, promised: Sequence[Tensor], inputs: Inputs) -> dict[str, Tensor]:
        """Names the tensors, and expands de-duplicated bags."""
        named = {name: promised[tensor] for name, tensor in self._names.items()}
        for index, rows in inputs.expansions.items():
            key = self._routing.outputs[index].key
            named[key] = named[key].index_select(0, rows)
        return named


class Targets:
    """The memory of one step's tensors, which is taken when it is first written."""

    def __init__(self, stacks: int, assembled: int, buffers: Buffers) -> None:
        self._sizes, self._buffers = (stacks, assembled), buffers
        self.views: dict[int, Tensor] = {}

    @cached_property
    def stacks(self) -> Tensor:
        return self._buffers.take(self._sizes[:1])

    @cached_property
    def assembled(self) -> Tensor:
        return self._buffers.take(self._sizes[1:])


def _views(routing: Routing, concatenated: Collection[int]) -> set[int]:
    """The outputs that need no copy. Each comes whole from one holder, in a buffer that has only such outputs.

    A view would keep anything else in its buffer alive for as long as the caller has it.
    """
    features = routing.tbe_features
    terms = np.bincount(features.target, features.holders)[: len(routing.outputs)]
    whole = set(np.flatnonzero(terms == 1).tolist()) - {*concatenated, *routing.means.tolist()}
    homes: dict[object, set[int]] = {}
    for group in routing.groups:
        targets = set(features.target[group.features].tolist())
        if routing.rank in group.holders:
            serves_peers = routing.world_size > 1 and not group.is_replicated
            homes.setdefault(group.kind, set()).update(targets | {-1} if serves_peers else targets)
        if group.holders != (routing.rank,):
            homes.setdefault("incoming", set()).update(targets)
    return {index for held in homes.values() if held <= whole for index in held}
