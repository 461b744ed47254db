"""What `Plan.explain` returns, and how it prints."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from optplan.analysis.explain.alternatives import Alternative
from optplan.display.summary import describe_kernel, describe_shards, format_ms, weight_bytes
from optplan.display.text import Block, Grid, Printable, as_text, counted, rank_ranges
from optplan.models.common.units import format_bytes
from optplan.models.inputs.constraints import UNCONSTRAINED, Constraints
from optplan.models.inputs.table import Table
from optplan.models.step.phases import PhaseKey

_FASTEST_SHOWN = 5
_MISFITS_SHOWN = 4


@dataclass(frozen=True, repr=False)
class Explanation(Printable):
    """A table's place in a plan, and its other choices: first those that fit, and each kind fastest first."""

    table: Table
    constraints: Constraints
    current: Alternative
    alternatives: tuple[Alternative, ...]
    priced_by: str = "the plan's model"
    caveat: str = ""

    def describe(self, full: bool = False) -> str:
        """What `print` shows. With `full`, it lists every alternative."""
        return as_text(self._blocks(full))

    def _blocks(self, full: bool = False) -> list[Block]:
        table, shown = self.table, list(self.alternatives) if full else self._highlights()
        blocks: list[Block] = [
            f"Choices for table {table.name} ({table.rows:,} x {table.dim}, {format_bytes(weight_bytes(table))})",
            f"Critical paths of the embeddings, by {self.priced_by},",
            "with each choice on its best ranks and every other table staying put:",
            self._grid([self.current, *(each for each in shown if each.fits)], "mostly", self._cause),
        ]
        if misfits := [each for each in shown if not each.fits]:
            lead = "These do not fit unless other tables move. Each is on the ranks where least is missing:"
            blocks += [lead, self._grid(misfits, "short by", _shortfalls)]
        if not all(each.best_ranks for each in shown):
            blocks.append("* These are the best ranks found; the search for better ones was cut short.")
        if self.constraints != UNCONSTRAINED:
            limits = ", ".join(field for field, value in vars(self.constraints).items() if value is not None)
            blocks.append(f"Only what its constraints ({limits}) allow is listed.")
        if not self.alternatives:
            blocks.append("It has no other choice.")
        if hidden := len(self.alternatives) - len(shown):
            blocks.append(f"--full or .describe(full=True) lists {counted(hidden, 'more choice')}.")
        return [*blocks, self.caveat] if self.caveat else blocks

    def _highlights(self) -> list[Alternative]:
        """The fastest few that fit and that do not, and the best of each sharding type and of each kernel."""
        shown, seen = [], set[object]()
        quota = {True: _FASTEST_SHOWN, False: _MISFITS_SHOWN}
        for each in self.alternatives:
            placement = each.placement
            kinds = {placement.sharding_type, placement.compute_kernel}
            # Two types can give the same shards, as a whole table is also a column-wise table of one piece.
            look = describe_kernel(placement), placement.shards.array.tobytes(), format_ms(each.critical_path_ms)
            if look not in seen and (quota[each.fits] > 0 or not kinds <= seen):
                shown.append(each)
                quota[each.fits] -= 1
            seen |= {look, *kinds}
        return shown

    def _grid(self, choices: list[Alternative], last_title: str, last: Callable[[Alternative], str]) -> Grid:
        now = self.current.critical_path_ms
        rows = [
            (
                each.placement.sharding_type,
                describe_kernel(each.placement),
                describe_shards(each.placement),
                rank_ranges(each.placement.shards.ranks.tolist(), most=3) + ("" if each.best_ranks else "*"),
                format_ms(each.critical_path_ms),
                "" if each is self.current else _change(each.critical_path_ms, now),
                last(each),
            )
            for each in choices
        ]
        return Grid(("sharding type", "kernel", "shards", "ranks", "ms", "change", last_title), "<<><>><", rows)

    def _cause(self, each: Alternative) -> str:
        """The stage of the step that moves most in the direction of the change."""
        if each is self.current:
            return "the plan's choice" if each.fits else f"the plan's choice, short by {_shortfalls(each)}"
        if math.isclose(each.critical_path_ms, self.current.critical_path_ms):
            return "a tie"
        change = each.critical_path_ms - self.current.critical_path_ms
        by_stage: dict[str, float] = defaultdict(float)
        for sign, phases in ((1, each.phase_ms), (-1, self.current.phase_ms)):
            for name, ms in phases.items():
                by_stage[PhaseKey.of(name).stage or name] += sign * ms
        stage = max(by_stage, key=lambda stage: by_stage[stage] * change)
        return f"{stage} {'+' if change > 0 else '-'}{format_ms(abs(by_stage[stage]))} ms"


def _shortfalls(choice: Alternative) -> str:
    return " and ".join(f"{format_bytes(size)} of {memory} on rank {rank}" for memory, rank, size in choice.shortfalls)


def _change(ms: float, now: float) -> str:
    if math.isclose(ms, now):
        return "0"
    if ms >= 2 * now:
        return f"{ms / now:,.1f}x" if now else "-"
    part = ms / now - 1
    return f"{part:+.2%}" if abs(part) >= 1e-4 else "<0.01%" if part > 0 else ">-0.01%"
