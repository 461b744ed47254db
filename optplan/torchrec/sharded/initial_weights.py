"""Gives values to the tables that a model has on the meta device, without making any of them whole."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from optplan.models.common.errors import InvalidInput
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.state.blocks import Block, chunks, overlap
from optplan.runtime.state.table_state import held_shards, start_from_first_copy
from optplan.torchrec.sharded.row_blocks import fill_block


def initialize(runtime: ShardedEmbeddings, configs: Mapping[str, Any], seed: int) -> None:
    """Calls each config's `init_fn` for blocks of whole rows. A block has its own seed, so the plan does not matter."""
    names = [name for name, config in configs.items() if not has_default_weights(config)]
    with runtime.ranks.together():
        for table in map(runtime.local_table, names):
            height, width = table.shape
            for rows in chunks(range(height), width):
                if any(overlap(rows, shard.rows) for shard in table.shards):
                    weights = _block(table.name, configs[table.name], rows, seed, runtime.device)
                    table.write(Block(rows, range(width), [weights]))
    # An `init_fn` may draw from NumPy, which has a seed of its own on each rank.
    start_from_first_copy(runtime.plan, held_shards(runtime.lookups), names, runtime._runner.replicas)


def _block(name: str, config: Any, rows: range, seed: int, device: torch.device) -> torch.Tensor:
    block = torch.empty(len(rows), config.embedding_dim, device=device)
    try:
        fill_block(config.init_fn, block, rows.start, config.num_embeddings, f"{seed}:{name}")
    except Exception as error:
        raise InvalidInput(
            f"cannot shard table {name!r}: its init_fn fails on a block of rows ({error}); "
            "build the collection on the CPU, or load its weights after shard"
        ) from error
    return block


def has_default_weights(config: Any) -> bool:
    """The runtime has set those already, and a table on disk gets them without being written."""
    bound = config.num_embeddings**-0.5
    given = getattr(config.init_fn, "keywords", {})
    is_uniform = getattr(config.init_fn, "func", None) is nn.init.uniform_ and given.keys() == {"a", "b"}
    return is_uniform and math.isclose(given["a"], -bound) and math.isclose(given["b"], bound)
