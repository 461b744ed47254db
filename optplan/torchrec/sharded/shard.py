"""Puts a TorchRec model on the runtime."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection
from torchrec.distributed.planner import Topology as TorchRecTopology

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.common.validation import flag
from optplan.models.inputs.topology import Topology
from optplan.plan import Plan
from optplan.runtime import ShardedEmbeddings, TableSettings
from optplan.runtime.comm.ranks import Ranks
from optplan.torchrec.sharded import dense
from optplan.torchrec.sharded.carried_ids import carry_ids
from optplan.torchrec.sharded.collections import ShardedBags, ShardedSequences, pooled_name
from optplan.torchrec.sharded.dense_gradients import DenseGradients
from optplan.torchrec.sharded.found import FoundCollection, find_collections
from optplan.torchrec.sharded.initial_weights import initialize
from optplan.torchrec.sharded.managed_collisions import remove_maps
from optplan.torchrec.sharded.outputs import Output, compact_outputs, in_order_of, outputs_of
from optplan.torchrec.sharded.pipeline import adapt_pipelines
from optplan.torchrec.sharded.plans import plan_for
from optplan.torchrec.sharded.rates import KeyedFusedOptimizer
from optplan.torchrec.sharded.shared_lookups import SharedLookups
from optplan.torchrec.sharded.tables import ShardedTables
from optplan.torchrec.sharded.training import Training


def shard(
    model: nn.Module,
    topology_or_plan: Topology | TorchRecTopology | Plan,
    *,
    batch_size: int | None = None,
    optimizer: Optimizer | str | None = None,
    learning_rate: float | None = None,
    sharders: Sequence[Any] | None = None,
    per_table: Mapping[str, TableSettings] | None = None,
    eps: float | None = None,
    betas: tuple[float, float] | None = None,
    compact: Sequence[str] | None = None,
    share_lookups: bool = True,
    seed: int = 0,
    storage_dir: FilePath | None = None,
    process_group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
    **planning: Any,
) -> Any:
    """Replaces the model's `EmbeddingBagCollection`s and `EmbeddingCollection`s with modules that run on the runtime.

    Every rank must call it. It returns the model, or the new module if the model is itself a collection. The result's
    `parameters()` include the tables, and it has the new attributes `sharded_tables` and `fused_optimizer`.

    Args:
        topology_or_plan: With a topology, rank 0 plans for all. Without `batch_size`, or a `profile` of every table,
            it warns, claims no gap, and takes TorchRec's plan unless ours is no slower under any traffic that it tries.
        optimizer: The kind whose state the tables have memory for. By default the model's, or the plan's, or SGD.
        learning_rate: Backward steps a table that has a rate, from here, from `apply_optimizer_in_backward` or from its
            sharder. Any other is stepped by the torch optimizer that holds its parameter.
        sharders: TorchRec's sharders, of which only the `fused_params` are read.
        eps, betas: For the tables that backward steps. By default the model's, or FBGEMM's.
        compact: The sequence features that come as their distinct `rows` and an `inverse` index. By default the plan's.
        share_lookups: Whether collections that get the same object in one forward share their collectives.
        per_table, storage_dir, process_group, device: As for `ShardedEmbeddings`.
        seed: Seeds the search, and the weights of tables on the meta device.
        planning: Further keywords of `optimize`, such as `profile`. `previous` may be a `ShardingPlan` too.

    Raises:
        InvalidInput: The runtime cannot run some part of the model, which is then left as it was.
        PlanMismatch: The plan is for other tables, or is not the same on all ranks.
    """
    ranks, rates = Ranks(process_group), {"learning_rate": learning_rate, "eps": eps, "betas": betas}
    with ranks.together():
        found, share_lookups = find_collections(model), flag("share_lookups", share_lookups)
        training, outputs = Training.of(found, sharders or [], optimizer, **rates), outputs_of(found)
        every_output = [output for each in outputs for output in each]
        compacted = compact_outputs(compact, topology_or_plan, every_output)
        if hasattr(model, "sharded_tables"):
            raise InvalidInput("the model has an attribute sharded_tables, which shard needs for itself")
    dense.require_same_shapes(model, ranks)
    expanded = {output.table.name for output in set(every_output).difference(compacted)}
    tables = [
        replace(table, optimizer=training.optimizers.get(table.name), compact=table.name not in expanded)
        for table in (each.table for collection in found for each in collection.tables)
    ]
    if not isinstance(topology_or_plan, Plan):
        planning["seed"] = seed
    planning |= {"batch_size": batch_size, "optimizer": training.optimizer}
    plan = plan_for(found, tables, topology_or_plan, ranks, **planning)
    with ranks.together():
        training = training.with_per_table({} if per_table is None else per_table, plan.job)
    outputs = [in_order_of(plan, each, training.fused_params) for each in outputs]
    options: dict[str, Any] = {key: value for key, value in rates.items() if value is not None}
    options |= {"seed": seed, "storage_dir": storage_dir, "process_group": process_group, "device": device}
    options |= {"compact": [output.name for output in compacted]}
    runtime = _runtime(found, outputs, plan, training, **options)
    return _install(model, found, outputs, runtime, training, share_lookups)


def _runtime(
    found: Sequence[FoundCollection], outputs: Sequence[list[Output]], plan: Plan, training: Training, **options: Any
) -> ShardedEmbeddings:
    """One module for the tables of all collections."""
    tables = {each.table.name: each for collection in found for each in collection.tables}
    ordinary = {name: each for name, each in tables.items() if not each.table.is_raw}
    weights = {name: each.weight for name, each in ordinary.items() if not each.weight.is_meta}
    concatenate = {
        pooled_name(collection.paths[0]): [output.name for output in own]
        for collection, own in zip(found, outputs, strict=True)
        if isinstance(collection.module, EmbeddingBagCollection)
    }
    runtime = ShardedEmbeddings(plan, weights=weights, per_table=training.settings, concatenate=concatenate, **options)
    with ExitStack() as on_failure:
        on_failure.callback(runtime.close)
        initialize(
            runtime, {name: each.config for name, each in ordinary.items() if name not in weights}, options["seed"]
        )
        for each in (each for each in tables.values() if each.table.is_raw):
            carry_ids(runtime, each)
        on_failure.pop_all()
    for name in training.frozen:
        runtime.table_parameters[name].requires_grad_(False)
    return runtime


def _install(
    model: Any,
    found: Sequence[FoundCollection],
    outputs: Sequence[list[Output]],
    runtime: ShardedEmbeddings,
    training: Training,
    share_lookups: bool,
) -> Any:
    """Changes the model, now that nothing can be refused any more."""
    ranks, is_collection = runtime.ranks, found[0].module is model
    lookups = SharedLookups(runtime, {each.paths[0]: [table.table.name for table in each.tables] for each in found})
    fused_optimizer = KeyedFusedOptimizer(runtime, found, training.rated)
    gradients = None if is_collection or ranks.size == 1 else DenseGradients(model, ranks, lambda: runtime.is_joining)
    collections = {}
    for each, own in zip(found, outputs, strict=True):
        kind = ShardedBags if isinstance(each.module, EmbeddingBagCollection) else ShardedSequences
        collections[each.paths[0]] = kind(each, own, lookups, fused_optimizer, gradients)
        for path in filter(None, each.paths):
            model.set_submodule(path, collections[each.paths[0]])
    remove_maps(model)
    model = collections.get("", model)
    model.sharded_tables = ShardedTables(model, lookups, fused_optimizer, collections)
    if not hasattr(model, "fused_optimizer"):
        model.fused_optimizer = fused_optimizer
    dense.place(model, runtime.device, ranks)
    if gradients:
        gradients.watch()
    if share_lookups:
        lookups.share_within(model)
    adapt_pipelines()
    return model
