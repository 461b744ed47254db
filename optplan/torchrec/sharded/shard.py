"""Puts a TorchRec model on the runtime."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection
from torchrec.distributed.planner import Topology as TorchRecTopology

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.inputs.topology import Topology
from optplan.plan import Plan
from optplan.runtime import TableSettings
from optplan.runtime.comm.ranks import Ranks
from optplan.torchrec.sharded.collections import ShardedBags, ShardedCollection, ShardedSequences
from optplan.torchrec.sharded.found import find_collections
from optplan.torchrec.sharded.initial_weights import materialize
from optplan.torchrec.sharded.plans import part_of, plan_for
from optplan.torchrec.sharded.tables import ShardedTables
from optplan.torchrec.sharded.training import Training


def shard(
    model: nn.Module,
    topology_or_plan: Topology | TorchRecTopology | Plan,
    *,
    batch_size: int | None = None,
    optimizer: Optimizer | str | None = None,
    learning_rate: float | None = None,
    per_table: Mapping[str, TableSettings] | None = None,
    eps: float | None = None,
    betas: tuple[float, float] | None = None,
    seed: int = 0,
    storage_dir: FilePath | None = None,
    process_group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
    **planning: Any,
) -> Any:
    """Replaces the model's `EmbeddingBagCollection`s and `EmbeddingCollection`s with modules that run on the runtime.

    Every rank must call it. It returns the model, or the new module if the model is itself a collection. The result's
    `parameters()` are the dense ones, and its `sharded_tables` has the plan, the learning rate and `prefetch`.

    Args:
        topology_or_plan: With a topology, rank 0 plans for all. Without `batch_size`, or a `profile` of every table,
            it warns, claims no gap, and takes TorchRec's plan unless ours is no slower under any traffic that it tries.
        optimizer, learning_rate, eps, betas: By default, what `apply_optimizer_in_backward` was given for the tables,
            or else the plan's optimizer, or else SGD, with FBGEMM's defaults.
        per_table, storage_dir, process_group, device: As for `ShardedEmbeddings`.
        seed: Seeds the search, and the weights of tables on the meta device.
        planning: Further keywords of `optimize`, such as `profile`. `previous` may be a `ShardingPlan` too.

    Raises:
        InvalidInput: The runtime cannot run some part of the model, which is then left as it was.
        PlanMismatch: The plan is for other tables, or is not the same on all ranks.
    """
    ranks = Ranks(process_group)
    with ranks.together():
        found = find_collections(model)
        training = Training.of([table for each in found for table in each.tables], optimizer, learning_rate, eps, betas)
        if hasattr(model, "sharded_tables"):
            raise InvalidInput("the model has an attribute sharded_tables, which shard needs for itself")
    if not isinstance(topology_or_plan, Plan):
        planning["seed"] = seed
    plan = plan_for(found, topology_or_plan, ranks, batch_size=batch_size, optimizer=training.optimizer, **planning)
    with ranks.together():
        settings = training.by_table(per_table, plan.job)
    options = {"learning_rate": training.learning_rate, "eps": training.eps, "betas": training.betas, "seed": seed}
    options |= {"storage_dir": storage_dir, "process_group": process_group, "device": device}
    collections: dict[str, ShardedCollection] = {}
    with ExitStack() as on_failure:
        for each in found:
            kind = ShardedBags if isinstance(each.module, EmbeddingBagCollection) else ShardedSequences
            own = {table.table.name: settings[table.table.name] for table in each.tables}
            collections[each.paths[0]] = kind(each, part_of(plan, own), per_table=own, **options)
            on_failure.callback(collections[each.paths[0]].close)
        on_failure.pop_all()

    result: Any = collections.get("", model)
    for each in found:
        for path in filter(None, each.paths):
            result.set_submodule(path, collections[each.paths[0]])
    result.sharded_tables = ShardedTables(plan, collections)
    materialize(result, result.sharded_tables.join_device)
    return result
