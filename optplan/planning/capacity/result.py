"""What a sweep found, as figures, text and a plot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from optplan.display.summary import format_gap, format_ms, peak_bytes, weight_bytes
from optplan.display.text import Block, Grid, Printable, counted
from optplan.models.common.units import format_bytes
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology
from optplan.plan import Plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OWN = "the job's own"


@dataclass(frozen=True, repr=False)
class SweepRow:
    """One cluster. `preset` is `None` for the job's own hardware.

    `plan` offloads tables only if their constraints ask for it, or if no plan was found without.
    `fits` and `fits_without_offloading` are true if such a plan was found, false if it is proved that there is none,
    and otherwise `None`. `reason` says why there is no `plan`.
    """

    preset: str | None
    topology: Topology
    global_batch: int
    plan: Plan | None = None
    plan_without_offloading: Plan | None = None
    fits: bool | None = None
    fits_without_offloading: bool | None = None
    reason: str = ""

    @property
    def world_size(self) -> int:
        return self.topology.world_size

    @property
    def batch_size(self) -> int:
        """The samples of the ranks that have most."""
        return -(-self.global_batch // self.world_size)

    @property
    def status(self) -> str:
        return str(self.plan.status) if self.plan else "no_plan_found" if self.fits is None else "infeasible"

    @property
    def samples_per_gpu_second(self) -> float | None:
        """Counts the global batch, and not what rounding each rank's share up would add to it."""
        samples = self.global_batch / self.world_size / self.batch_size
        return self.plan.samples_per_second * samples / self.world_size if self.plan else None

    @property
    def offloaded(self) -> list[str]:
        """The tables whose rows are outside the fast memory."""
        return offloaded_tables(self.plan) if self.plan else []

    @property
    def offloaded_bytes(self) -> int | None:
        """Their weights, for one replica."""
        return sum(weight_bytes(self.plan.job.table(name)) for name in self.offloaded) if self.plan else None

    def __repr__(self) -> str:
        return f"{self.world_size:,} x {self.preset}" if self.preset else counted(self.world_size, "rank")


@dataclass(frozen=True, repr=False)
class Sweep(Printable):
    """The `rows` are by preset, and then from the smallest cluster up. `notes` says what they assume."""

    job: Job
    rows: tuple[SweepRow, ...]
    notes: tuple[str, ...]

    def smallest(self, preset: str | None, *, offloading: bool = True) -> SweepRow | None:
        """A preset's smallest cluster for which a plan was found, or one without `offloading`."""
        return next((row for row in self._by_preset().get(preset, ()) if _fits(row, offloading)), None)

    def figures(self) -> list[dict[str, Any]]:
        """Returns what `--json` prints."""
        return [
            {
                **{key: getattr(row, key) for key in ("preset", "world_size", "batch_size", "global_batch", "status")},
                "local_world_size": row.topology.local_world_size,
                **{key: plan and getattr(plan, key) for key in ("critical_path_ms", "lower_bound_ms", "cost_model")},
                "replicas": plan and plan.replicas,
                "dense_ms": plan and plan.job.dense_ms,
                "samples_per_gpu_second": _finite(row.samples_per_gpu_second),
                "peak_bytes": plan and peak_bytes(plan),
                **{key: getattr(row, key) for key in ("offloaded", "offloaded_bytes", "fits_without_offloading")},
                "critical_path_without_offloading_ms": within and within.critical_path_ms,
                "smallest": row is self.smallest(row.preset),
                "smallest_without_offloading": row is self.smallest(row.preset, offloading=False),
                "reason": row.reason or None,
            }
            for row, plan, within in ((row, row.plan, row.plan_without_offloading) for row in self.rows)
        ]

    def plot(self, figure: "Figure | None" = None) -> "Figure":
        """Draws the critical path, throughput, peak memory and offloaded weights against the number of ranks."""
        from optplan.display.charts.capacity import Point, draw_capacity  # only now, as it imports matplotlib

        series = {
            preset or _OWN: [
                Point(row.plan, row.samples_per_gpu_second or 0, row.offloaded_bytes or 0, self._mark(row))
                for row in rows
                if row.plan
            ]
            for preset, rows in self._by_preset().items()
        }
        return draw_capacity(figure, series, sorted({row.world_size for row in self.rows}))

    def _by_preset(self) -> dict[str | None, list[SweepRow]]:
        return {row.preset: [each for each in self.rows if each.preset == row.preset] for row in self.rows}

    def _mark(self, row: SweepRow) -> str:
        mark = "*" if row is self.smallest(row.preset) else ""
        return f"{mark}+" if row is self.smallest(row.preset, offloading=False) else mark

    def _blocks(self) -> list[Block]:
        models = " and ".join(sorted({row.plan.cost_model for row in self.rows if row.plan}))
        scope = "count dense_ms" if self.job.dense_ms else "are of the embeddings alone"
        memory = self.rows[0].topology.fast_memory
        titles = ("", "preset", "ranks", "hosts", "batch", "critical path ms", "gap", "samples/s/GPU", f"peak {memory}")
        return [
            f"{counted(len(self.job.tables), 'table')} at a global batch of {self.rows[0].global_batch:,}",
            *([f"Times are by the {models} model, and samples a second {scope}"] if models else []),
            Grid((*titles, "offloaded", "ms without"), "<<>>>>>>>>>", [self._cells(row) for row in self.rows]),
            *(line for preset, rows in self._by_preset().items() for line in self._verdicts(preset, rows)),
            *(f"{row}: {row.reason}" for row in self._last_failures()),
            *self.notes,
        ]

    def _cells(self, row: SweepRow) -> tuple[str, ...]:
        hosts, plan = f"{row.world_size // row.topology.local_world_size:,}", row.plan
        cluster = self._mark(row), row.preset or _OWN, f"{row.world_size:,}", hosts, f"{row.batch_size:,}"
        if plan is None:
            return *cluster, row.status.replace("_", " "), *"-----"
        offloaded = f"{counted(len(row.offloaded), 'table')}, {format_bytes(row.offloaded_bytes or 0)}"
        times = format_ms(plan.critical_path_ms), format_gap(plan.gap), f"{row.samples_per_gpu_second:,.0f}"
        within = row.plan_without_offloading
        without = format_ms(within.critical_path_ms) if within else "?" if row.fits_without_offloading is None else "-"
        return *cluster, *times, format_bytes(peak_bytes(plan)), offloaded if row.offloaded else "nothing", without

    def _verdicts(self, preset: str | None, rows: list[SweepRow]) -> Iterator[str]:
        for mark, offloading, fit in (("*", True, "fit"), ("+", False, "fit without offloading")):
            smallest = self.smallest(preset, offloading=offloading)
            smaller = rows if smallest is None else [row for row in rows if row.world_size < smallest.world_size]
            parts = [f"{counted(smallest.world_size, 'rank')} {fit}" if smallest else f"none was found to {fit}"]
            for answer, words in ((False, "proved not to"), (None, "not settled")):
                if sizes := [f"{row.world_size:,}" for row in smaller if _fits(row, offloading) is answer]:
                    parts.append(f"{words}: {', '.join(sizes)}")
            yield f"{mark} {preset or _OWN}: {'; '.join(parts if smaller else [*parts, 'no fewer were tried'])}"

    def _last_failures(self) -> Iterator[SweepRow]:
        """Yields each preset's largest cluster without a plan, whose reason says how much is missing."""
        for rows in self._by_preset().values():
            yield from [row for row in rows if row.reason][-1:]


def offloaded_tables(plan: Plan) -> list[str]:
    return [placement.table for placement in plan.placements if placement.compute_kernel.is_offloaded]


def _fits(row: SweepRow, offloading: bool) -> bool | None:
    return row.fits if offloading else row.fits_without_offloading


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
