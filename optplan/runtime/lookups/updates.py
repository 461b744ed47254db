"""FBGEMM's update rules, for where its kernels cannot apply them. FP16 weights are rounded stochastically."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optplan.models.common.enums import Optimizer
from optplan.runtime.lookups import update_cpu
from optplan.runtime.lookups.base import LocalShard, row_chunks
from optplan.runtime.lookups.gradients import BagGradients
from optplan.runtime.lookups.initial_weights import hashed_bits, key_of
from optplan.runtime.lookups.optimizers import OptimizerSettings

_VALUES_ON_DEVICE = 2**23  # a step on this many has temporaries of about the room that a plan keeps for a gradient


class Rows(NamedTuple):
    """Some rows to train.

    Attributes:
        values: The weights and then each optimizer state, with their padding.
        width: The number of columns that are not padding.
        key: Seeds the noise of rounding. It is the same in every run, and for all copies of a table, which stay equal.
    """

    values: Sequence[Tensor]
    width: int
    key: int

    @classmethod
    def of(cls, values: Sequence[Tensor], shard: LocalShard) -> "Rows":
        return cls(values, shard.width, key_of(f"{shard.table.name}:{shard.first_row}:{shard.columns}"))

    def between(self, start: int, stop: int) -> "Rows":
        return Rows([tensor[start:stop] for tensor in self.values], self.width, self.key ^ start)

    def key_after(self, steps: int) -> int:
        """The seed for one step's noise."""
        return key_of(f"{self.key}:{steps}")

    def for_loop(self, steps: int) -> list[int]:
        """These rows as `update_cpu.step_rows` takes them."""
        weights, addresses = self.values[0], [*(tensor.data_ptr() for tensor in self.values), 0, 0][:3]
        key = 0 if weights.dtype == torch.float32 else self.key_after(steps)
        return [weights.shape[1], self.width, weights.itemsize, *addresses, key]


def update_by_rows(gradients: BagGradients, optimizer: OptimizerSettings) -> None:
    """Takes one step on copies of the rows. That suits any kernel and any settings, but is slower than a fused one."""
    lookup = gradients.lookup
    for index, (rows, totals) in enumerate(gradients.by_row()):
        if len(rows):
            values = [tensor.contiguous() for tensor in lookup.gather(index, rows)]
            update_all(Rows.of(values, lookup.shards[index]), optimizer, totals.contiguous(), None)
            lookup.scatter(index, rows, values)


def loop_settings(optimizer: OptimizerSettings) -> tuple[int, np.ndarray]:
    """An optimizer as `update_cpu.step_rows` takes it."""
    rates = optimizer.learning_rate, optimizer.decay_factor, optimizer.l2_penalty, optimizer.eps
    constants = np.array([*rates, *(1 - beta for beta in optimizer.betas), *optimizer.bias_corrections], np.float32)
    return getattr(update_cpu, optimizer.kind.name), constants


def update_all(rows: Rows, optimizer: OptimizerSettings, gradient: Tensor, looked_up: Tensor | None) -> None:
    """Takes one step from a contiguous gradient of all rows, which may have more columns than they do.

    If `looked_up` is given, the rows for which it is zero stay as they are.
    """
    is_plain, weights = not optimizer.decays and rows.values[0].dtype == torch.float32, rows.values[0]
    if is_plain and optimizer.kind is Optimizer.SGD:
        weights.add_(gradient, alpha=-optimizer.learning_rate)
    elif is_plain and optimizer.is_rowwise:
        own, sums = gradient[:, : weights.shape[1]], rows.values[1]
        sums.add_(torch.linalg.vector_norm(own, dim=1, keepdim=True).square_(), alpha=1 / rows.width)
        weights.addcmul_(own, sums.sqrt().add_(optimizer.eps).reciprocal_(), value=-optimizer.learning_rate)
    elif gradient.is_cpu:
        chosen = np.arange(len(gradient)) if looked_up is None else np.flatnonzero(looked_up.numpy())
        entries = chosen, np.arange(len(chosen) + 1), chosen * gradient.shape[1], np.ones(len(chosen), np.float32)
        table = np.array(rows.for_loop(optimizer.steps))
        update_cpu.step_rows(table, entries, gradient.data_ptr(), *loop_settings(optimizer))
    else:
        for start, stop in row_chunks(0, len(gradient), gradient.shape[1], _VALUES_ON_DEVICE):
            some, own = rows.between(start, stop), gradient[start:stop, : weights.shape[1]]
            if is_plain and optimizer.kind is Optimizer.ADAGRAD:
                sums = some.values[1].addcmul_(own, own)
                some.values[0].addcdiv_(own, sums.sqrt().add_(optimizer.eps), value=-optimizer.learning_rate)
                continue
            for tensor, new in zip(some.values, _updated(some, optimizer, own), strict=True):
                tensor.copy_(new if looked_up is None else torch.where(looked_up[start:stop, None] > 0, new, tensor))


def decay_rows(rows: Rows, optimizer: OptimizerSettings, ids: Tensor) -> None:
    """Decays each of these rows once, however often it is listed, and without a stall."""
    if not len(ids):
        return
    weights, done = rows.values[0], ids.new_full([], -1)
    ids = ids.long().sort().values
    for start, stop in row_chunks(0, len(ids), weights.shape[1], _VALUES_ON_DEVICE):
        factors, chosen = torch.where(ids[start:stop] > done, optimizer.decay_factor, 1.0), ids[start:stop]
        decayed = weights.index_select(0, chosen) * factors[:, None]
        weights.index_copy_(0, chosen, rounded(decayed, weights.dtype, rows.key_after(optimizer.steps), chosen))
        done = ids[stop - 1]


def _updated(rows: Rows, optimizer: OptimizerSettings, gradient: Tensor) -> list[Tensor]:
    weights, *states = rows.values
    if optimizer.l2_penalty:
        gradient = gradient.add(weights, alpha=optimizer.l2_penalty)
    if optimizer.kind is Optimizer.ADAM:
        mean_bias, square_bias = optimizer.bias_corrections
        terms = zip(states, (gradient, gradient.square()), optimizer.betas, strict=True)
        states = [state.lerp(term, 1 - beta) for state, term, beta in terms]
        gradient = states[0] / (states[1] / square_bias).sqrt_().add_(optimizer.eps).mul_(mean_bias)
    elif optimizer.kind is not Optimizer.SGD:
        squares = gradient.square()
        states = [states[0] + (squares.sum(1, keepdim=True) / rows.width if optimizer.is_rowwise else squares)]
        gradient = gradient / states[0].sqrt().add_(optimizer.eps)
    stepped = (weights.float() * optimizer.decay_factor).sub_(gradient, alpha=optimizer.learning_rate)
    numbers = torch.arange(len(weights), device=weights.device)
    return [rounded(stepped, weights.dtype, rows.key_after(optimizer.steps), numbers), *states]


def rounded(values: Tensor, dtype: torch.dtype, key: int, rows: Tensor) -> Tensor:
    """Rounds to one of the two nearest numbers of a type, with the chances that keep the mean."""
    if dtype == torch.float32:
        return values
    spacing = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(2**-14, 2**15).mul_(2**-10)
    exact, noise = values / spacing, (hashed_bits(key, rows, range(values.shape[1])) & (2**24 - 1)) * 2**-24
    below = exact.floor()
    return below.add_(noise < exact.sub_(below)).mul_(spacing).to(dtype)
