"""A table has memory for the state of one optimizer. This knows whose it is, so that a new one starts from zero."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping

from torch.optim import SGD, Optimizer

from optplan.models.common.errors import InvalidInput
from optplan.runtime.lookups.base import row_chunks
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.step.runner import StepRunner
from optplan.runtime.training.parameters import TableParameter


class Succession:
    """The state is that of the optimizer that last stepped or loaded it. One from a checkpoint goes to the next."""

    def __init__(self) -> None:
        self._holders: dict[str, weakref.ref[Optimizer]] = {}
        self._newest: dict[str, weakref.ref[Optimizer]] = {}
        self._former: dict[str, weakref.WeakSet[Optimizer]] = defaultdict(weakref.WeakSet)
        self._entered: set[str] = set()  # the tables that the holder's `state` has, until the user clears that

    def is_of_another(self, optimizer: Optimizer, table: str) -> bool:
        return table in self._holders and self._holders[table]() is not optimizer

    def starts_anew(self, optimizer: Optimizer, parameter: TableParameter) -> bool:
        """Whether the state is another's, or was cleared. SGD uses none."""
        name = parameter.table_name
        is_cleared = name in self._entered and parameter not in optimizer.state
        return (is_cleared or self.is_of_another(optimizer, name)) and not isinstance(optimizer, SGD)

    def note_adoption(self, optimizer: Optimizer, table: str) -> None:
        self._newest[table] = weakref.ref(optimizer)

    def note_step(self, optimizer: Optimizer, parameter: TableParameter) -> None:
        name, has_state = parameter.table_name, not isinstance(optimizer, SGD)
        if self.is_of_another(optimizer, name):
            if has_state and optimizer in self._former[name]:
                raise InvalidInput(
                    f"two optimizers take turns to step the sharded table {name!r}, which has memory for the state of "
                    "only one; give its parameter to one of them"
                )
            if (holder := self._holders[name]()) is not None:
                self._former[name].add(holder)
        self._hand_over(name, weakref.ref(optimizer))
        if has_state:
            optimizer.state[parameter]  # which makes the entry
            self._entered.add(name)

    def note_load(self, table: str, optimizer: Optimizer | None = None) -> None:
        self._former.pop(table, None)
        self._hand_over(table, None if optimizer is None else weakref.ref(optimizer))

    def follow(self, settings: Mapping[str, OptimizerSettings]) -> None:
        """A rank that has joined does not hear which optimizer took a first step, and takes it to be the newest."""
        for name, own in settings.items():
            if not own.steps or name not in self._holders:
                self._hand_over(name, self._newest.get(name))

    def _hand_over(self, table: str, holder: weakref.ref[Optimizer] | None) -> None:
        self._entered.discard(table)
        if holder is None:
            self._holders.pop(table, None)
        else:
            self._holders[table] = holder


def zero_states(runner: StepRunner, tables: Collection[str]) -> None:
    """Zeroes the optimizer's state in this rank's shards of these tables."""
    with runner.guard():
        for lookup in runner.lookups.values():
            for index, shard in enumerate(lookup.shards):
                for start, stop in row_chunks(0, shard.rows, shard.width) if shard.table.name in tables else ():
                    weights, *states = lookup.read(index, start, stop)
                    lookup.write(index, start, [weights, *(state.new_zeros(state.shape) for state in states)])
