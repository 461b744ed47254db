"""Sums the gradients of data-parallel tables over the ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.comm.all_reduce import all_reduce
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.timer import Task
from optplan.runtime.lookups.dense import Block, DenseLookup, LargeDenseLookup
from optplan.runtime.lookups.gradients import BagGradients
from optplan.runtime.step.gathered import gather_batches, room_to_gather
from optplan.runtime.step.runner import StepRunner

_COMPUTE = PhaseKey(Stage.BACKWARD_COMPUTE)


class Sum(NamedTuple):
    """The gradients of some data-parallel tables, and what is to be done with each block of their sum."""

    gradients: BagGradients
    marks_rows: bool
    use: Callable[[Block], None]


class _SmallSums(NamedTuple):
    """The whole gradients of the tables that have room for them, end to end, so that one call sums them all."""

    values: Tensor
    uses: Sequence[Callable[[], None]]

    @classmethod
    def of(cls, sums: Sequence[Sum], buffers: Buffers) -> "_SmallSums":
        small = [(each, lookup) for each in sums if isinstance(lookup := each.gradients.lookup, DenseLookup)]
        sizes = [lookup.block_size(each.marks_rows) for each, lookup in small]
        values, uses = buffers.take([sum(sizes)]), []
        for (each, lookup), part in zip(small, values.split_with_sizes(sizes), strict=True):
            uses.append(partial(each.use, lookup.block(each.gradients.bags, each.gradients.values, part)))
        return cls(values, uses)

    def use(self) -> None:
        for use in self.uses:
            use()


def use_sums(
    runner: StepRunner, sums: Mapping[PhaseKey, list[Sum]], meanwhile: Callable[[], None] = lambda: None
) -> None:
    """`meanwhile` overlaps the all-reduce. The timer needs the work before and after that in a phase of its own."""
    scheduler = runner.scheduler
    sums = {phase: each for phase, each in sums.items() if not _use_gathered(runner, phase, each)}

    def overlapping() -> Task:
        meanwhile()
        yield

    with scheduler.phase(_COMPUTE):
        small = {phase: _SmallSums.of(each, runner.buffers) for phase, each in sums.items()}
    exchanges = [(phase, _all_reduce(runner, small[phase].values, each)) for phase, each in sums.items()]
    scheduler.run([*exchanges, (_COMPUTE, overlapping())])
    with scheduler.phase(_COMPUTE):
        for summed in small.values():
            summed.use()


def _use_gathered(runner: StepRunner, phase: PhaseKey, sums: Sequence[Sum]) -> bool:
    """Returns whether it could make these sums from all ranks' batches."""
    own = [each.gradients for each in sums]
    if not (room := room_to_gather(own, runner.routing.plan.job, runner.gathering_share)):
        return False
    with runner.scheduler.phase(phase):
        if (batches := gather_batches(own, runner.ranks, room)) is None:
            return False
    with runner.scheduler.phase(_COMPUTE):
        whole = [each._replace(gradients=batch) for each, batch in zip(sums, batches, strict=True)]
        _SmallSums.of(whole, runner.buffers).use()
    return True


def _all_reduce(runner: StepRunner, small: Tensor, sums: Sequence[Sum]) -> Task:
    """Each block of a large table is also used, before the next is made."""
    over = runner.ranks, runner.routing.plan.job.replica.ranks_per_pod, runner.buffers
    if len(small):
        yield from all_reduce(small, *over)
    for gradients, marks_rows, use in sums:
        if isinstance(gradients.lookup, LargeDenseLookup):
            for block in gradients.lookup.blocks(gradients.bags, gradients.values, marks_rows):
                yield from all_reduce(block.values, *over)
                use(block)
