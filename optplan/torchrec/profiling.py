"""Measures a TorchRec model's traffic from the job's own batches, on one rank or on all of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.sharding_plan import get_default_sharders

from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.inputs.profile import Profile
from optplan.models.inputs.table import Table
from optplan.profiling.batches import Bags, KeyedJagged, bags_of
from optplan.profiling.profiler import Profiler, whole_profile
from optplan.torchrec.reading.model_tables import find_tables

T = TypeVar("T")
Step = list[dict[str, Bags]]  # the bags of each KeyedJaggedTensor in one batch

_DEEPEST_NESTING = 4


def profile_batches(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    pg: dist.ProcessGroup | None = None,
    sharders: Sequence[Any] | None = None,
    modulo: bool = False,
) -> Profile:
    """Measures the traffic of a model's tables, for `OptimalShardingPlanner(profile=)`. The model is never run.

    Args:
        model: The model before it is sharded, on any device.
        batches: `KeyedJaggedTensor`s, or objects, tuples or dicts that hold them, in training order. All are read.
        pg: Makes the call collective: every rank of this group gives its own batches, and gets the profile of them
            all. Without it, no other rank takes part.
        sharders: The job's sharders, if TorchRec's default ones do not cover its modules.
        modulo: Whether to take each id modulo its table's rows, as a model that hashes its ids does.
    """
    if pg is None:
        tables, wrapped = _tables(model, sharders, modulo)
        profiler = Profiler(tables, modulo=wrapped)
        for step in _steps(batches, tables):
            _count(profiler, [step])
        return profiler.profile()
    return _profile_together(pg, *_on_all_ranks(pg, partial(_tables, model, sharders, modulo))[0], batches)


def _profile_together(pg: dist.ProcessGroup, tables: list[Table], wrapped: set[str], batches: Iterable[Any]) -> Profile:
    """Deals the tables out to the ranks. Each is sent all ranks' ids for its own, a step at a time, and counts them."""
    size, rank = dist.get_world_size(pg), dist.get_rank(pg)
    shares = [tables[owner::size] for owner in range(min(size, len(tables)))]
    features = [{name for table in share for name in table.feature_names} for share in shares]
    profiler = Profiler(shares[rank], modulo=wrapped) if rank < len(shares) else None
    steps = _steps(batches, tables)
    received: list[Any] = [[]] * size
    mine: Step = []

    def count_and_fetch() -> bool:
        if profiler:
            _count(profiler, received)
        mine[:] = next(steps, [])
        return bool(mine)

    while any(_on_all_ranks(pg, count_and_fetch)):
        for owner, names in enumerate(features):
            part = [{name: bags[name] for name in names & bags.keys()} for bags in mine]
            dist.gather_object(part, received if owner == rank else None, group=pg, group_dst=owner)
    parts = _on_all_ranks(pg, profiler.table_profiles if profiler else list)
    return whole_profile(tables, [table for part in parts for table in part])


def _on_all_ranks(pg: dist.ProcessGroup, function: Callable[[], T]) -> list[T]:
    """Returns every rank's result. If the function fails on any rank, all raise, so that none is left waiting."""
    outcomes: list[Any] = [None] * dist.get_world_size(pg)
    try:
        result = function()
    except Exception as error:
        kind = InvalidInput if isinstance(error, InvalidInput) else OptplanError
        failure = kind(f"profiling failed on rank {dist.get_rank(pg)}: {type(error).__name__}: {error}")
        dist.all_gather_object(outcomes, failure, pg)
        raise
    dist.all_gather_object(outcomes, result, pg)
    for outcome in outcomes:
        if isinstance(outcome, OptplanError):
            raise outcome
    return outcomes


def _tables(model: nn.Module, sharders: Sequence[Any] | None, modulo: bool) -> tuple[list[Table], set[str]]:
    """Returns the model's tables as the planner names them, and the names of those whose ids wrap around."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    enumerator = EmbeddingEnumerator(Topology(world_size=1, compute_device="cuda"), batch_size=1)
    found = find_tables(model, get_default_sharders() if sharders is None else sharders, enumerator, None)
    if not found:
        raise InvalidInput("the sharders find no tables in the model; give it before it is sharded, with its sharders=")
    # Managed-collision and virtual tables take raw ids of any size.
    return [each.table for each in found], {each.name for each in found if modulo or each.has_buckets}


def _steps(batches: Iterable[Any], tables: Sequence[Table]) -> Iterator[Step]:
    features = dict.fromkeys(name for table in tables for name in table.feature_names)
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping):
        batches = [batches]
    for batch in batches:
        tensors = {id(tensor): tensor for tensor in _tensors_in(batch, _DEEPEST_NESTING)}.values()
        if not tensors:
            raise InvalidInput(f"a batch must be or hold a KeyedJaggedTensor, and this {type(batch).__name__} has none")
        step = [bags_of(tensor, features) for tensor in tensors]
        if not any(step):
            keys = [key for tensor in tensors for key in tensor.keys()]  # noqa: SIM118
            raise InvalidInput(f"no table reads a batch's features, {keys[:8]}; they read {list(features)[:8]}")
        yield step


def _tensors_in(holder: Any, depth: int) -> Iterator[KeyedJagged]:
    if isinstance(holder, KeyedJagged):
        yield holder
    elif depth and not isinstance(holder, torch.Tensor):
        if isinstance(holder, Mapping | list | tuple):
            members = holder.values() if isinstance(holder, Mapping) else holder
        else:
            names = [*getattr(holder, "__dict__", ()), *getattr(holder, "__slots__", ())]
            members = [getattr(holder, name, None) for name in names]
        for member in members:
            yield from _tensors_in(member, depth - 1)


def _count(profiler: Profiler, steps: Iterable[Step]) -> None:
    for step in steps:
        for bags in step:
            profiler.add(bags)
