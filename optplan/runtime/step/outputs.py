"""The tensors that a step returns, and where each feature's vectors lie in them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.models.common.enums import Pooling
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_SHARDS
from optplan.models.common.validation import listed, mapping, suggestion, text
from optplan.runtime.comm.matrix_copy import Places
from optplan.runtime.comm.tensors import offsets_of, ranges, starts_of, to_device
from optplan.runtime.inputs.input_dist import Inputs, Sizes
from optplan.runtime.routing.routing import Routing


def checked_concatenations(given: object) -> dict[str, list[str]]:
    """Copies the argument `concatenate`."""
    return {
        text("a name in concatenate", name): list(map(str, listed(f"concatenate[{name!r}]", keys, MAX_SHARDS)))
        for name, keys in mapping("concatenate", given).items()
    }


class Outputs:
    """A step makes one tensor for each list of outputs that it concatenates, and one for each other output.

    The first `assembled` tensors lie end to end in one buffer. Each of the others comes whole from one holder, so it is
    not copied, but is a view of where it was made or arrived. The gradients of all lie end to end, in the same order.
    Before them all come the stacks of distinct rows, which a caller does not get.

    Attributes:
        members: The outputs in each tensor, as indices into `Routing.outputs`, and on from there for the stacks.
        tensor_of: The tensor that each output or stack is in.
    """

    def __init__(self, routing: Routing, concatenate: Mapping[str, Sequence[str]]) -> None:
        self._routing, outputs = routing, routing.outputs
        self.concatenated = _indices_of(concatenate, routing)
        dims = [*(output.table.dim for output in outputs), *(stack.dim for stack in routing.stacks)]
        terms = np.zeros(len(dims), np.int64)
        for group in routing.groups:
            np.add.at(terms, routing.tbe_features.target[group.features], len(group.holders))
        taken = {index for indices in self.concatenated.values() for index in indices}
        alone = [index for index in range(len(outputs)) if index not in taken]
        promised = [*self.concatenated.values(), *([index] for index in sorted(alone, key=lambda i: terms[i] == 1))]
        self.members = [*([index] for index in range(len(outputs), len(dims))), *promised]
        self.assembled = len(self.members) - np.count_nonzero(terms[alone] == 1)

        self.tensor_of, self._first_columns = np.zeros((2, len(dims)), np.int64)
        self._widths = np.zeros(len(self.members), np.int64)
        for tensor, indices in enumerate(self.members):
            for index in indices:
                self.tensor_of[index], self._first_columns[index] = tensor, self._widths[tensor]
                self._widths[tensor] += dims[index]
        self._names = dict(zip(self.concatenated, count(len(routing.stacks)), strict=False))
        self._names |= {outputs[index].key: int(self.tensor_of[index]) for index in alone}
        self._firsts = np.array([indices[0] for indices in promised])
        self._is_sequence = np.array([outputs[indices[0]].table.is_sequence for indices in promised])
        self._means = sorted(
            {int(self.tensor_of[index]) for index, output in enumerate(outputs) if output.table.pooling is Pooling.MEAN}
        )

    def shapes(self, sizes: Sizes) -> Ints:
        """The height and the width of each tensor."""
        heights = np.where(self._is_sequence, sizes.sequence_ids[self._firsts], sizes.bags[self._firsts])
        return np.column_stack([np.append(sizes.stack_rows, heights), self._widths])

    def places(self, features: Ints, first_rows: Ints, sizes: Sizes) -> Places:
        """Where the vectors of these TBE features go, from these rows on, if all tensors lie end to end."""
        outputs = self._routing.tbe_features.target[features]
        tensors, columns = self.tensor_of[outputs], self._routing.tbe_features.first_column[features]
        starts, strides = starts_of(self.shapes(sizes).prod(1))[tensors], self._widths[tensors]
        return Places(starts + first_rows * strides + self._first_columns[outputs] + columns, strides)

    def of_stack(self, number: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The columns of each output that is made from a stack, in a step's tensors or in their gradients."""
        stack = self._routing.stacks[number]
        places = zip(self.tensor_of[stack.outputs].tolist(), self._first_columns[stack.outputs].tolist(), strict=True)
        return [tensors[tensor].narrow(1, column, stack.dim) for tensor, column in places]

    def finish(self, promised: Sequence[Tensor], inputs: Inputs) -> dict[str, Tensor]:
        """Orders sequences, takes means now that each bag is whole, expands de-duplicated bags, and names them all."""
        tensors, batch = dict(enumerate(promised, len(self._routing.stacks))), inputs.batch
        for index, places in inputs.places.items():
            tensors[self.tensor_of[index]] = tensors[self.tensor_of[index]].index_select(0, places)
        if self._means or batch.inverse_indices:
            by_position = batch.lengths.split_with_sizes(batch.bags.tolist())
            lengths = [by_position[position] for position in batch.positions.tolist()]
            for tensor in self._means:
                tensors[tensor] = tensors[tensor].div_(self._divisors(tensor, lengths))
            for index, bags in batch.inverse_indices.items():
                is_sequence = self._routing.outputs[index].table.is_sequence
                rows = _ids_of_bags(lengths[index].long(), bags) if is_sequence else bags
                tensors[self.tensor_of[index]] = tensors[self.tensor_of[index]].index_select(0, rows)
        return {name: tensors[tensor] for name, tensor in self._names.items()}

    def _divisors(self, tensor: int, lengths: Sequence[Tensor]) -> Tensor:
        outputs = [self._routing.outputs[index]._replace(feature=index) for index in self.members[tensor]]
        if len(outputs) == 1:
            return lengths[outputs[0].feature].clamp(min=1)[:, None]
        ones = torch.ones_like(lengths[outputs[0].feature])
        by_output = [lengths[feature] if table.pooling is Pooling.MEAN else ones for _, table, feature in outputs]
        by_column = to_device(np.repeat(np.arange(len(outputs)), [table.dim for _, table, _ in outputs]), ones.device)
        return torch.stack(by_output, 1).clamp_(min=1).float().index_select(1, by_column)


def _indices_of(concatenate: Mapping[str, Sequence[str]], routing: Routing) -> dict[str, list[int]]:
    index = {output.key: place for place, output in enumerate(routing.outputs)}
    times = Counter(key for keys in concatenate.values() for key in keys)
    for name, keys in concatenate.items():
        if not keys:
            raise InvalidInput(f"concatenate[{name!r}] lists no outputs")
        if name in index and name not in times:
            raise InvalidInput(f"concatenate[{name!r}] has the name of another output")
        for key in keys:
            if key not in index:
                raise InvalidInput(f"concatenate[{name!r}]: no output is named {key!r}; {suggestion(key, index)}")
            if times[key] > 1:
                raise InvalidInput(f"concatenate[{name!r}]: output {key!r} is listed {times[key]} times")
            if routing.outputs[index[key]].table.is_sequence:
                raise InvalidInput(f"concatenate[{name!r}]: output {key!r} is a sequence, and not one vector a sample")
    return {name: [index[key] for key in keys] for name, keys in concatenate.items()}


def _ids_of_bags(lengths: Tensor, bags: Tensor) -> Tensor:
    """The places of the ids of these bags, among the ids of all."""
    chosen = lengths.index_select(0, bags)
    return ranges(offsets_of(lengths).index_select(0, bags), chosen, int(chosen.sum()))
