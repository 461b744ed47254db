"""Tells the user where a plan changes how a table trains, or what its checkpoint holds."""

import warnings
from collections.abc import Mapping

from torchrec.distributed.planner.constants import MIN_CW_DIM

from optplan.display.summary import layout_cost_lines, option_lines
from optplan.display.text import some_tables
from optplan.models.common.enums import ShardingType
from optplan.plan import Plan
from optplan.planning.layouts import Layout, ShardState
from optplan.result.key_order import in_key_order, seats_of
from optplan.torchrec.reading.model_tables import ModelTable, by_collection

_ROW_STATE = "row-wise Adagrad keeps a state for each column shard, so that changes training and the state's shape"


class CheckpointWarning(UserWarning):
    """A job that resumes from a checkpoint will not go on exactly as it would have under its old plan."""


def shard_states(tables: Mapping[str, ModelTable]) -> dict[str, ShardState]:
    return {name: _shard_state(table) for name, table in tables.items()}


def report_layout(plan: Plan, previous: Plan | None, tables: Mapping[str, ModelTable], keep_layout: bool) -> None:
    if keep_layout:
        for line in [*layout_cost_lines(plan), *option_lines(plan, only="features_by_name")]:
            print(f"optplan: {line}")
    elif message := _changes(plan, previous, tables) if previous else _possible_changes(plan, tables):
        warnings.warn(message, CheckpointWarning, stacklevel=5)


def _shard_state(table: ModelTable) -> ShardState:
    """Under two kinds of weight decay, each shard also saves its count of steps."""
    given = {**table.fused_params, **getattr(table.options[0].tensor, "_optimizer_kwargs", [{}])[0]}
    decay = getattr(given.get("weight_decay_mode"), "name", None)
    counter = getattr(given.get("counter_based_regularization"), "counter_weight_decay_mode", None)
    if decay == "DECOUPLE_GLOBAL" or (decay == "COUNTER" and getattr(counter, "name", None) == "ADAGRADW"):
        return ShardState.SHARD
    is_by_row = table.optimizer.per_row or given.get("use_rowwise_bias_correction") or table.table.dtype.is_integer
    return ShardState.ROW if is_by_row else ShardState.NONE


def _changes(plan: Plan, previous: Plan, tables: Mapping[str, ModelTable]) -> str | None:
    moved, cut = [], []
    for name, table in tables.items():
        if name in previous and not plan.job.inference:
            old, new = (Layout.of(each[name], _shard_state(table)) for each in (previous, plan))
            if old.is_data_parallel != new.is_data_parallel:
                moved.append(name)
            if old.widths != new.widths and len({*(old.widths or ()), *(new.widths or ()), table.table.dim}) > 1:
                cut.append(name)
    found = [f"The plan has a new column split for {some_tables(cut)}: {_ROW_STATE}."] if cut else []
    if moved:
        found.append(
            f"The plan moves {some_tables(moved)} into or out of data-parallel, which TorchRec trains with the dense "
            "optimizer and not the fused one."
        )
    if reordered := _reordered(plan, previous, tables):
        found.append(
            f"The plan reorders the keys of the KeyedTensor with {some_tables(reordered)}, so a model that takes its "
            "values() whole will predict otherwise. If yours reads them by name, say so with features_by_name=True."
        )
    advice = "Pass keep_layout=True to avoid this, or resume with optplan.torchrec.load_checkpoint."
    advice = advice if cut or moved else "Pass keep_layout=True to avoid this."
    return " ".join([*found, advice]) if found else None


def _reordered(plan: Plan, previous: Plan, tables: Mapping[str, ModelTable]) -> list[str]:
    """The tables of the first collection whose keys change their order."""
    old, new = (each.key_order or seats_of(each.job, each.placements) for each in (previous, plan))
    for members in [] if plan.job.features_by_name else by_collection(list(tables.values())):
        declared = [table.name for table in members if table.name in previous]
        prefetches = bool(members[0].fused_params.get("prefetch_pipeline"))
        before, after = (in_key_order(order, plan.job, declared, prefetches=prefetches) for order in (old, new))
        if before != after:
            return declared
    return []


def _possible_changes(plan: Plan, tables: Mapping[str, ModelTable]) -> str | None:
    """The old plan is not known, so any table counts that either planner may cut."""
    cut = [
        name
        for name, table in tables.items()
        if table.optimizer.per_row and (len(plan[name].shards.column_starts) > 1 or _torchrec_may_cut(table))
    ]
    if not cut:
        return None
    return (
        f"The plan may have another column split than TorchRec's planner gave {some_tables(cut)}: {_ROW_STATE}. "
        "To resume a job, pass its plan as previous=, with keep_layout=True. A new job may ignore this."
    )


def _torchrec_may_cut(table: ModelTable) -> bool:
    may_split = any(ShardingType(option.sharding_type).splits_columns for option in table.options)
    return may_split and table.table.dim >= 2 * (table.constraints.min_partition or MIN_CW_DIM)
