"""Decides who costs a TorchRec model's options: one of our cost models, TorchRec's enumerator, or the two together."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.distributed.planner.types import Enumerator, ShardingOption

from optplan.models.common.enums import Wire
from optplan.models.common.errors import InvalidInput
from optplan.models.costs.cost_model import CostModel
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.models.costs.torchrec_model import TorchRecModel
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan
from optplan.torchrec.costs.enumerator_model import EnumeratorModel, estimated_options
from optplan.torchrec.costs.estimates import has_stock_estimators
from optplan.torchrec.errors import Unplannable, unplannable
from optplan.torchrec.reading.cache_statistics import with_promotion, with_statistics
from optplan.torchrec.reading.describe import describe_job, is_modelled, own_formulas
from optplan.torchrec.reading.model_tables import ModelTable, is_standard
from optplan.torchrec.reading.safe_options import with_safe_options
from optplan.torchrec.reading.sharders import wire_of
from optplan.torchrec.reading.towers import tower_ranks
from optplan.torchrec.reading.virtual_tables import for_held_rows, with_dram_as_ssd, with_held_rows


@dataclass(frozen=True)
class Inputs:
    """What the planner was told of a job. `topology` is ours for all replicas, and `reserved` TorchRec's for one.

    Attributes:
        rated_by: The name of a TorchRec perf model that rates the plans.
        promotes: Whether a table that has cache statistics may leave its cache for HBM, whatever its constraints.
    """

    topology: Topology
    reserved: TorchRecTopology
    enumerator: Enumerator
    has_own_enumerator: bool
    profile: Profile | None
    job_options: Mapping[str, Any]
    rated_by: str
    promotes: bool

    @property
    def replica(self) -> Topology:
        return self.topology.replica(self.job_options["replicas"])

    def own_times(self, tables: Sequence[ModelTable]) -> str | None:
        """Names what in the job only TorchRec's estimators can put a time to, if there is any."""
        if self.rated_by:
            return f"the perf model {self.rated_by}"
        if not (is_standard(self.enumerator) and has_stock_estimators(self.enumerator)):
            return "the enumerator's own estimates"
        return own_formulas(self.reserved) or (None if wire_of(tables) else "collectives of 8 bits or of mixed widths")


@dataclass(frozen=True)
class Costing:
    """A TorchRec model as a job: its cost model, and its tables by name.

    With a `fault` there are no safe candidates, and the model serves only to price TorchRec's own plan.
    """

    model: CostModel
    tables: dict[str, ModelTable]
    enumerator: Enumerator
    fault: Unplannable | None = None

    def options(self, placements: Sequence[Placement]) -> list[ShardingOption]:
        if isinstance(self.model, EnumeratorModel):
            return self.model.options(placements)
        return estimated_options(self.tables, self.enumerator, placements)

    def priced(self, placements: Mapping[str, Placement]) -> Plan:
        """Prices any placements. If the enumerator cannot cost one, our nearest model prices them all."""
        model, ordered = self.model, tuple(placements[table.name] for table in self.model.job.tables)
        try:
            return self.explainable(Plan(model.job, ordered, price(model, ordered)))
        except InvalidInput:
            return Plan(model.job, ordered, price(cost_model_of(model.job), ordered))

    def explainable(self, plan: Plan) -> Plan:
        return replace(plan, costs=self.model) if isinstance(self.model, EnumeratorModel) else plan


def costing_of(found: Sequence[ModelTable], inputs: Inputs, old_ranks: Mapping[str, int] | None = None) -> Costing:
    """`old_ranks` has a rank for some of the tables that are in towers, which then stay on its host."""
    tables, fault = with_held_rows(found, inputs.replica), None
    try:
        with unplannable():
            tables = with_safe_options(list(map(with_promotion, tables)) if inputs.promotes else tables, inputs.replica)
    except Unplannable as error:
        fault = error
    by_name, wire = {table.name: table for table in tables}, wire_of(tables)
    ours = cost_model_of(
        describe_job(
            tables,
            with_dram_as_ssd(inputs.topology, tables),
            with_statistics(for_held_rows(inputs.profile, tables), tables, inputs.replica.world_size),
            tower_ranks(tables, inputs.replica, old_ranks or {}),
            wire=None if wire is Wire.FP32 else wire,
            **inputs.job_options,
        )
    )
    try:
        with unplannable():
            return Costing(ours if fault else _model(ours, by_name, inputs), by_name, inputs.enumerator, fault)
    except Unplannable as error:
        return Costing(ours, by_name, inputs.enumerator, error)


def _model(ours: CostModel, tables: dict[str, ModelTable], inputs: Inputs) -> CostModel:
    job, cause = ours.job, inputs.own_times(list(tables.values()))
    if not (cause or inputs.has_own_enumerator) and is_modelled(list(tables.values()), job):
        ours.splits()  # raises if a table has none
        return ours
    is_named = inputs.job_options["cost_model"] or job.topology.calibration
    if isinstance(ours, TorchRecModel) or (cause and not is_named):
        return EnumeratorModel(job.naming("torchrec"), tables, inputs.enumerator, None, inputs.rated_by)
    if cause:
        warnings.warn(f"The plan's times are the {job.priced_by} model's, which leaves out {cause}.", stacklevel=5)
    return EnumeratorModel(job, tables, inputs.enumerator, type(ours), inputs.rated_by)
