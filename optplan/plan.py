"""The plan that users hold: its data, with the methods that read, write, print and explain it."""

import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from optplan.analysis.explain import Explanation, explain
from optplan.display.summary import describe_size, format_gap, format_ms, plan_summary
from optplan.display.text import Block, Printable, as_text
from optplan.files.atomic import atomic_writer
from optplan.files.placements import GivenPlacement, as_placements
from optplan.files.plan_file import parse_plan, read_plan, write_plan
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.costs.checker import check
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.job import Job, sorted_tables
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.models.step.perf_models import PerfModel
from optplan.result.fingerprint import require_same_inputs
from optplan.result.priced_plan import PricedPlan, SolveReport, Status

__all__ = ["Plan", "SolveReport", "Status"]


class Plan(PricedPlan, Printable):
    """Where every table goes, what that costs in the model, and how far from the best possible plan it can be.

    Plans come from `optimize`, `Plan.load` and `Plan.from_placements`. `placements` is in the order of `job.tables`.
    Two plans are equal if they have the same inputs and placements, however they were found.
    """

    @classmethod
    def from_placements(
        cls,
        topology: Topology,
        tables: Iterable[Table],
        placements: Iterable[GivenPlacement] | Mapping[str, Any],
        **job_options: Any,
    ) -> "Plan":
        """Checks and prices a plan made elsewhere. It takes the keywords of `optimize` that describe the job.

        A placement is a `Placement`, or a dict as in a plan file. They come in a list, or in a mapping by table name.
        """
        model, placements = cost_model_of(Job(topology, tables, **job_options)), as_placements(placements)
        job, cost = model.job, check(model, placements)
        return cls(job, tuple(sorted(placements, key=lambda placement: job.table_index[placement.table])), cost)

    @classmethod
    def load(cls, path: FilePath) -> "Plan":
        """Reads a file that `save` wrote. One that was edited or damaged raises `InvalidInput`."""
        return read_plan(path, cls)

    def save(self, path: FilePath) -> None:
        """Writes the plan and its inputs as JSON. A failure leaves any earlier file as it was."""
        with atomic_writer(path) as file:
            write_plan(self, file)

    def validate(self, topology: Topology, tables: Iterable[Table], **job_options: Any) -> None:
        """Raises `PlanMismatch`, with the differences, unless these are the plan's inputs.

        Other keywords of `optimize` that describe the job, such as `batch_size`, are compared only if given.
        """
        tables = sorted_tables(tables)
        if "profile" not in job_options:
            tables = [_as_profiled(table, self.job) for table in tables]
        options: dict[str, Any] = {"inference": True} | job_options  # which lets the tables have any dtype
        today = Job(topology, tables, **options)
        require_same_inputs(self.job, today, ["topology", "tables", *job_options])

    def explain(self, table: str, *, perf_model: PerfModel | None = None) -> Explanation:
        """What the table's other choices would cost if every other table stayed put.

        A loaded plan that was made with your own perf model needs it again, as `perf_model`.
        """
        return explain(self, table, perf_model=perf_model)

    def describe(self, full: bool = False) -> str:
        """What `print` shows. With `full`, it lists every rank and table, however many there are."""
        return as_text(plan_summary(self, full))

    def __repr__(self) -> str:
        figures = f"{format_ms(self.critical_path_ms)} ms, gap {format_gap(self.gap)}, {self.status}"
        return f"<Plan: {describe_size(self.job)}, {figures}>"

    def __getstate__(self) -> dict[str, Any]:
        """A plan pickles as its file. That has only the name of a user's perf model, which other ranks may lack."""
        with io.StringIO() as file:
            write_plan(self, file)
            return {"file": file.getvalue(), "replayed": self.replayed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(parse_plan("a pickled plan", state["file"], Plan)), replayed=state["replayed"])

    def _blocks(self) -> list[Block]:
        return plan_summary(self)


def priced_plan(job: Job, placements: tuple[Placement, ...], report: SolveReport | None = None) -> Plan:
    """A plan whose placements have a legal shape and are in the job's order, but need not fit."""
    model = cost_model_of(job)
    return Plan(model.job, placements, price(model, placements), report=report)


def _as_profiled(table: Table, job: Job) -> Table:
    """With the pooling factors that the job's profile measured, unless the table has changed too much for them."""
    if profile := job.profile_of(table.name):
        with suppress(InvalidInput):
            return profile.applied_to(table)
    return table
