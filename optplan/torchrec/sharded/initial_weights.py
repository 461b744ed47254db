"""Gives values to what a model has on the meta device, without making any table whole."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from optplan.runtime.lookups.base import Context, row_chunks
from optplan.runtime.lookups.initial_weights import key_of
from optplan.runtime.state.blocks import overlap
from optplan.runtime.state.table_state import HeldShard


def initialize(held: Mapping[str, list[HeldShard]], configs: Mapping[str, Any], context: Context) -> None:
    """Calls each config's `init_fn` on blocks of whole rows. A block has its own seed, so the plan does not matter."""
    device = context.device
    for name, config in configs.items():
        for shard in () if _has_default_weights(config) else held.get(name, ()):
            columns = shard.shard.columns
            for start, stop in row_chunks(0, config.num_embeddings, config.embedding_dim):
                if rows := overlap(range(start, stop), shard.rows):
                    block = torch.empty(stop - start, config.embedding_dim, device=device)
                    generator = torch.default_generator if block.is_cpu else torch.cuda.default_generators[device.index]
                    with torch.random.fork_rng([] if block.is_cpu else [device]), torch.no_grad():
                        generator.manual_seed(key_of(f"{context.seed}:{name}:{start}"))
                        config.init_fn(block)
                    shard.write(
                        rows, [block[rows.start - start : rows.stop - start, columns.start : columns.stop]]
                    )


def _has_default_weights(config: Any) -> bool:
    """The runtime has set those already, and a table on disk gets them without being written."""
    bound = config.num_embeddings**-0.5
    given = getattr(config.init_fn, "keywords", {})
    is_uniform = getattr(config.init_fn, "func", None) is nn.init.uniform_ and given.keys() == {"a", "b"}
    return is_uniform and math.isclose(given["a"], -bound) and math.isclose(given["b"], bound)


def materialize(model: nn.Module, device: torch.device) -> None:
    """Allocates the dense part, and starts it as `DistributedModelParallel` does: by `reset_parameters`."""
    made: dict[torch.Tensor, Any] = {}  # so that tied weights stay tied
    unset = []

    def start(module: nn.Module) -> None:
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        missing = {name: tensor for name, tensor in own if tensor.is_meta}
        for name, tensor in missing.items():
            if tensor not in made:
                zeros = torch.zeros_like(tensor, device=device)
                made[tensor] = nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros
            setattr(module, name, made[tensor])
        if missing:
            getattr(module, "reset_parameters", lambda: unset.append(type(module).__name__))()

    model.apply(start)
    if unset:
        warnings.warn(
            f"{', '.join(sorted(set(unset)))}: on the meta device without a reset_parameters, "
            "so the values are zero until you set or load them",
            stacklevel=3,
        )
