"""Keeps what backward brought to a rank's lookups, until it is applied or dropped."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial, reduce

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.step.phases import PhaseKey, Stage
from optplan.runtime.comm.tensors import to_device
from optplan.runtime.lookups.base import Lookup, row_chunks
from optplan.runtime.lookups.dense import Block
from optplan.runtime.lookups.gradients import BagGradients
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.routing.lookup_kinds import LookupKind
from optplan.runtime.step.locator import Hold
from optplan.runtime.step.runner import StepRunner
from optplan.runtime.step.sums import Sum, use_sums

Factors = Mapping[str, Tensor | float]
"""The tables whose kept gradients still count, each with what it is to be multiplied by."""

_COMPUTE, _REPLICA_SYNC = PhaseKey(Stage.BACKWARD_COMPUTE), PhaseKey(Stage.REPLICA_SYNC)
_SORTING_BYTES = 24  # that a kernel takes for each id


class KeptGradients:
    """Has each batch's ids and output gradient for each lookup. Every rank must make the same calls."""

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self._batches: dict[LookupKind, list[BagGradients]] = {}
        self._tables: set[str] = set()
        self._holds: dict[str, list[Hold]] = {}  # for each table of raw ids whose gradient has yet to be applied

    def add(self, batch: Mapping[LookupKind, BagGradients], tables: Collection[str]) -> None:
        """Keeps these tables' part of a batch."""
        self._tables.update(tables)
        locator = self._runner.locator
        hold = locator.hold({kind: gradients.bags for kind, gradients in batch.items()})
        for name in filter(tables.__contains__, locator.tables):
            self._holds.setdefault(name, []).append(hold)
        for kind, gradients in _only(batch, tables):
            self._batches.setdefault(kind, []).append(gradients)

    def settle(self, factors: Factors) -> None:
        """Scales the gradients of these tables, and drops those of the others. It needs no other rank."""
        if not factors:
            self._batches, self._tables = {}, set()
            return
        if len(factors) < len(self._tables):
            self._batches = {kind: [gradients] for kind, gradients in _only(self._joined(), factors)}
        self._tables, self._holds = set(factors), {name: own for name, own in self._holds.items() if name in factors}
        if changes := {name: factor for name, factor in factors.items() if isinstance(factor, Tensor) or factor != 1}:
            for gradients in self._joined().values():
                gradients.scale(changes)

    def used_anywhere(self, used: set[str]) -> set[str]:
        """The tables that any rank names. A rank that names all has no need to wait for the others."""
        everyone, tables = self._runner.replicas.everyone, list(self._runner.routing.plan)
        if everyone.size == 1:
            return used
        votes = to_device(np.array([name in used for name in tables], np.uint8), self._runner.context.device)
        work = dist.all_reduce(votes, dist.ReduceOp.MAX, everyone.group, async_op=True)
        if len(used) == len(tables):
            return used
        work.wait()
        return {name for name, vote in zip(tables, votes.tolist(), strict=True) if vote}

    def norms(self, order: float) -> dict[str, Tensor]:
        """The norm of each table's whole gradient, the same on every rank. Replicas' powers are averaged."""
        runner, is_largest = self._runner, math.isinf(order)
        places = {name: place for place, name in enumerate(sorted(self._tables))}
        powers = torch.zeros(len(places), dtype=torch.float64, device=runner.context.device)

        def count(name: str, values: Tensor, share: float) -> None:
            if values.numel() and name in places:
                norm, total = torch.linalg.vector_norm(values, order).double(), powers[places[name]]
                if is_largest:
                    total.clamp_(min=norm.nan_to_num(math.inf, math.inf))  # a reduction over ranks may lose a NaN
                else:
                    total.add_(norm**order, alpha=share / runner.routing.plan.replicas)

        def count_block(lookup: Lookup, block: Block) -> None:
            for shard, values in zip(lookup.shards, block.values.split_with_sizes(block.sizes), strict=True):
                count(shard.table.name, values, 1 / runner.ranks.size)

        sums = []
        for kind, gradients in self._joined().items():
            if kind.kernel is ComputeKernel.DENSE:
                sums.append(Sum(gradients, False, partial(count_block, gradients.lookup)))
            else:
                for shard, (_, totals) in zip(gradients.lookup.shards, gradients.by_row(), strict=True):
                    count(shard.table.name, totals, 1)
        use_sums(runner, {_COMPUTE: sums})
        if (everyone := runner.replicas.everyone).size > 1:
            dist.all_reduce(powers, dist.ReduceOp.MAX if is_largest else dist.ReduceOp.SUM, everyone.group)
        return dict(zip(places, (powers if is_largest else powers ** (1 / order)).float().unbind(), strict=True))

    def not_finite(self) -> set[str]:
        """The tables whose gradient has an infinity or a NaN, the same on every rank."""
        runner = self._runner
        with runner.scheduler.phase(_COMPUTE):
            filled = [each for batches in self._batches.values() for each in batches if len(each.bags.ids)]
            tensors = [(each.values, each.bags.weights) for each in filled]
            sums = [tensor.sum() for pair in tensors for tensor in pair if tensor is not None]
            is_finite = reduce(torch.add, sums).abs() < math.inf if sums else True
            if runner.replicas.all(is_finite, runner.context.device):
                return set()
        # That was quick, but it also saw the gradients of empty bags, which reach no row.
        norms = self.norms(math.inf)
        return {
            name
            for name, norm in zip(norms, torch.stack(list(norms.values())).tolist(), strict=True)
            if math.isinf(norm)
        }

    def apply(self, settings: Mapping[str, OptimizerSettings]) -> None:
        """Takes one step on each of these tables. The gradients stay."""
        runner, updates = self._runner, []
        sums: dict[PhaseKey, list[Sum]] = defaultdict(list)
        with runner.guard():
            for kind, gradients, own in self._by_settings(settings):
                for record in runner.records:
                    record.note_bags(gradients.lookup, gradients.bags)
                if own.initial_sum and not own.steps:
                    _start_sums(gradients.lookup, settings, own)
                if kind.kernel is ComputeKernel.DENSE:
                    module = kind.module if runner.scheduler.separates_phases else None
                    phase = PhaseKey(Stage.BACKWARD_COMMS, module, ShardingType.DATA_PARALLEL)
                    sums[phase].append(Sum(gradients, own.moves_without_gradient, partial(_apply_block, own)))
                else:
                    updates.append((gradients, own))

        def run_kernels() -> None:
            for gradients, own in updates:
                runner.buffers.make_room(_SORTING_BYTES * len(gradients.bags.ids))
                gradients.lookup.update(gradients.bags, gradients.values, own)

        with runner.guard():
            use_sums(runner, sums, run_kernels)
        for name, own in settings.items():
            runner.steps[name] = own.steps + 1
            self._holds.pop(name, None)
        runner.locator.note_step(settings)
        if runner.averager:
            with runner.scheduler.phase(_REPLICA_SYNC):
                runner.averager.after_step(settings, runner.buffers)

    def _by_settings(
        self, settings: Mapping[str, OptimizerSettings]
    ) -> Iterator[tuple[LookupKind, BagGradients, OptimizerSettings]]:
        """Tables that share a lookup take one call of its kernel for each of their distinct settings."""
        for kind, gradients in self._joined().items():
            by_shard = [settings.get(shard.table.name) for shard in gradients.lookup.shards]
            for own in filter(None, dict.fromkeys(by_shard)):
                chosen = gradients.of_shards([each == own for each in by_shard])
                yield kind, chosen.negated() if own.maximize else chosen, own

    def _joined(self) -> dict[LookupKind, BagGradients]:
        """Each lookup's batches as one, in an order that all ranks share."""
        for batches in self._batches.values():
            batches[:] = [BagGradients.joined(batches)]
        return {kind: self._batches[kind][0] for kind in self._runner.lookups if kind in self._batches}


def _only(
    batch: Mapping[LookupKind, BagGradients], tables: Collection[str]
) -> Iterator[tuple[LookupKind, BagGradients]]:
    for kind, gradients in batch.items():
        if any(chosen := [shard.table.name in tables for shard in gradients.lookup.shards]):
            yield kind, gradients.of_shards(chosen)


def _apply_block(settings: OptimizerSettings, block: Block) -> None:
    block.apply(settings)


def _start_sums(lookup: Lookup, by_table: Mapping[str, OptimizerSettings], settings: OptimizerSettings) -> None:
    """Gives Adagrad's state its first value, in the shards that have these settings."""
    for index, shard in enumerate(lookup.shards):
        for start, stop in row_chunks(0, shard.rows, shard.width) if by_table.get(shard.table.name) == settings else ():
            weights, sums = lookup.read(index, start, stop)
            lookup.write(index, start, [weights, torch.full_like(sums, settings.initial_sum)])
