"""What changes from one plan to another, and what must move."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from optplan.display.saving import Saving, time_lines
from optplan.display.summary import describe_kernel, ranks_of
from optplan.display.text import Block, Grid, Printable, as_text, counted
from optplan.models.common.enums import Optimizer, ShardingType
from optplan.models.common.units import format_bytes
from optplan.models.costs.transfers import Transfer, moved_bytes, transfers
from optplan.models.sharding.placement import Placement
from optplan.result.fingerprint import differences
from optplan.result.priced_plan import PricedPlan, require_plan

_MOST_LINES = 20


@dataclass(frozen=True)
class TableChange:
    """A table that was added (`old` is `None`), dropped (`new` is `None`), resized or placed differently."""

    table: str
    old: Placement | None = field(repr=False)
    new: Placement | None = field(repr=False)
    moved_bytes: int = 0


@dataclass(frozen=True, repr=False)
class PlanDiff(Printable):
    """The result of `diff`. It is false when every table keeps its placement."""

    old: PricedPlan
    new: PricedPlan
    changes: tuple[TableChange, ...]

    @cached_property
    def moved_bytes(self) -> int:
        """The weights and optimizer state that change rank. New rows and tables start in place, and count nothing."""
        return sum(change.moved_bytes for change in self.changes)

    @cached_property
    def saving(self) -> Saving | None:
        """What the new plan saves, with the old one priced for its job and by its model. `None` if that cannot be."""
        return Saving.between(self.old, self.new)

    @property
    def added(self) -> tuple[str, ...]:
        return tuple(change.table for change in self.changes if change.old is None)

    @property
    def dropped(self) -> tuple[str, ...]:
        return tuple(change.table for change in self.changes if change.new is None)

    @property
    def resized(self) -> tuple[str, ...]:
        return tuple(name for name, _, _ in self._kept() if _size(self.old, name) != _size(self.new, name))

    @cached_property
    def transfers(self) -> tuple[Transfer, ...]:
        """Every rectangle that must be sent from one rank to another."""
        return tuple(
            transfer for _, old, new in self._kept() for transfer in transfers(self.old.job, old, self.new.job, new)
        )

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """The changes that alter training, lose state or change TorchRec's checkpoint keys."""
        switched = defaultdict(list)
        for name in filter(self.old.__contains__, self.new):
            switched[self.old.job.optimizer_of(name), self.new.job.optimizer_of(name)].append(name)
        found = []
        for (old, new), names in switched.items():
            whose = "" if len(switched) == 1 else f" of {counted(len(names), 'table')}, such as {names[0]!r},"
            if old is not new:
                found.append(f"the optimizer{whose} changes from {old} to {new}, so its state starts again")
        return (*found, *(f"table {name!r} {text}" for name, _, _ in self._kept() for text in self._warnings(name)))

    def describe(self, full: bool = False) -> str:
        """What `print` shows. With `full`, no list is cut short."""
        return as_text(self._blocks(full))

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __repr__(self) -> str:
        return f"<PlanDiff: {counted(len(self.changes), 'table')} changed, {format_bytes(self.moved_bytes)} moved>"

    def _kept(self) -> list[tuple[str, Placement, Placement]]:
        return [(change.table, change.old, change.new) for change in self.changes if change.old and change.new]

    def _warnings(self, name: str) -> Iterator[str]:
        old, new = self.old[name], self.new[name]
        was_replicated, is_replicated = (p.sharding_type is ShardingType.DATA_PARALLEL for p in (old, new))
        if was_replicated != is_replicated:
            yield (
                f"moves {'into' if is_replicated else 'out of'} data-parallel: in TorchRec, that changes its optimizer "
                "between the dense and the fused one, and its checkpoint keys"
            )
        row_wise_state = self.new.job.optimizer_of(name) is Optimizer.ROWWISE_ADAGRAD and not self.new.job.inference
        if row_wise_state and old.shards.column_starts != new.shards.column_starts:
            yield "gets a new column split: row-wise Adagrad keeps a state for each column shard, so training changes"
        if any(now < before for before, now in zip(_size(self.old, name), _size(self.new, name), strict=True)):
            yield "shrinks, and loses the weights that no longer fit"

    def _blocks(self, full: bool = False) -> list[Block]:
        old, new, most = self.old, self.new, None if full else _MOST_LINES
        counts = {"added": self.added, "dropped": self.dropped, "resized": self.resized}
        details = ", ".join(f"{len(names):,} {kind}" for kind, names in counts.items() if names)
        share = self.moved_bytes / max(sum(new.state_bytes), 1)
        blocks: list[Block] = [
            f"{counted(len(self.changes), 'table')} changed{f' ({details})' if details else ''}; "
            f"{format_bytes(self.moved_bytes)} moves, {share:.1%} of all weights and optimizer state",
            *time_lines(old, new, self.saving, ("the old plan", "the new plan")),
            *_cut("Input", differences(old.job, new.job.naming(new.cost_model)), most),
            *_cut("Warning", list(self.warnings), most),
        ]
        changes = sorted(self.changes, key=lambda change: -change.moved_bytes)
        rows = [(c.table, _where(c.old), _where(c.new), format_bytes(c.moved_bytes)) for c in changes[:most]]
        if rows:
            blocks.append(Grid(("table", "before", "after", "moves"), "<<<>", rows))
        if len(rows) < len(changes):
            blocks.append(f"and {len(changes) - len(rows):,} more (--full or describe(full=True) lists everything)")
        return blocks


def diff(old: PricedPlan, new: PricedPlan) -> PlanDiff:
    """Compares two plans, whose tables and world sizes may differ. Tables match by name, and ranks by number."""
    old, new = require_plan("old", old), require_plan("new", new)
    changes = []
    for name in new:
        if name not in old:
            changes.append(TableChange(name, None, new[name]))
        elif old[name] != new[name] or old.replicas != new.replicas:
            moved = moved_bytes(old.job, old[name], new.job, new[name])
            changes.append(TableChange(name, old[name], new[name], moved))
    changes += [TableChange(name, old[name], None) for name in old if name not in new]
    return PlanDiff(old, new, tuple(changes))


def _size(plan: PricedPlan, name: str) -> tuple[int, int]:
    table = plan.job.table(name)
    return table.rows, table.dim


def _where(placement: Placement | None) -> str:
    return f"{placement.sharding_type} {describe_kernel(placement)} on {ranks_of(placement)}" if placement else "-"


def _cut(label: str, lines: list[str], most: int | None) -> list[str]:
    shown = lines[:most]
    if len(shown) < len(lines):
        shown.append(f"and {len(lines) - len(shown):,} more")
    return [f"{label}: {line}" for line in shown]
