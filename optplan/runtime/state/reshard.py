"""Moves live weights and optimizer state from one plan's lookups to another's."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple, cast

import torch
from torch import Tensor

from optplan.analysis.difference import PlanDiff
from optplan.models.common.errors import InvalidInput
from optplan.plan import Plan
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.lookups.base import Context, row_chunks
from optplan.runtime.lookups.initial_weights import initial_rows
from optplan.runtime.lookups.optimizers import state_widths
from optplan.runtime.state.blocks import Block, overlap, span
from optplan.runtime.state.table_state import HeldShard, optimizer_of, weight_type

Held = Mapping[str, list[HeldShard]]


class _Chunk(NamedTuple):
    """Some rows of a new shard, which are written at once."""

    destination: int
    table: str
    first_column: int
    rows: range


class _Message(NamedTuple):
    """The part of a transfer that lies in one chunk."""

    source: int
    rows: range
    columns: range


class Move:
    """Sends the diff's transfers and nothing else. In each round, every rank fills at most one chunk.

    The old plan's replicas must be equal, since a rank takes its rows from whichever it was part of. The `skipped`
    tables start anew.
    """

    def __init__(
        self, change: PlanDiff, old: Held, new: Held, ranks: Ranks, context: Context, skipped: Collection[str] = ()
    ) -> None:
        self._skipped = skipped
        self._change, self._old, self._new, self._ranks, self._context = change, old, new, ranks, context
        self._messages = self._cut_transfers()

    def run(self) -> None:
        by_destination = defaultdict(list)
        for chunk in self._messages:
            by_destination[chunk.destination].append(chunk)
        for chunks in zip_longest(*by_destination.values()):
            self._run_round([chunk for chunk in chunks if chunk])
        with self._ranks.together():
            for name, shards in self._new.items():
                for shard in shards:
                    self._fill_locally(name, shard)

    def _cut_transfers(self) -> dict[_Chunk, list[_Message]]:
        messages, replica_size = defaultdict(list), self._change.new.job.replica.world_size
        for name, source, destination, (row, column), (height, width) in self._change.transfers:
            if name in self._skipped:
                continue
            shards = self._change.new[name].shards.array
            ranks, _, lefts, _, widths = shards.T
            is_target = (ranks == destination % replica_size) & (lefts <= column) & (column < lefts + widths)
            [[_, first_row, first_column, rows, shard_width]] = shards[is_target].tolist()
            for bounds in row_chunks(first_row, first_row + rows, shard_width):
                if common := overlap(range(*bounds), range(row, row + height)):
                    chunk = _Chunk(destination, name, first_column, range(*bounds))
                    messages[chunk].append(_Message(source, common, range(column, column + width)))
        return messages

    def _run_round(self, chunks: Sequence[_Chunk]) -> None:
        rank, size = self._ranks.rank, self._ranks.size
        outgoing: list[list[Tensor]] = [[] for _ in range(size)]
        incoming: list[list[Tensor]] = [[] for _ in range(size)]
        arriving: dict[_Chunk, list[Block]] = defaultdict(list)
        with self._ranks.together():
            for chunk in chunks:
                for part in self._messages[chunk]:
                    if chunk.destination == rank:
                        arriving[chunk].append(self._empty_block(chunk.table, part))
                        incoming[part.source] += arriving[chunk][-1].values
                    elif part.source == rank:
                        [block] = self._own_blocks(chunk.table, part.rows, part.columns)
                        copies = self._empty_block(chunk.table, part).values
                        for copy, values in zip(copies, block.values, strict=True):
                            outgoing[chunk.destination].append(copy.copy_(values))
        self._exchange(incoming, outgoing)
        with self._ranks.together():
            for (_, name, first_column, rows), blocks in arriving.items():
                [shard] = (shard for shard in self._new[name] if shard.shard.first_column == first_column)
                _fill(shard, rows, [*blocks, *self._own_blocks(name, rows, shard.columns)])

    def _exchange(self, incoming: list[list[Tensor]], outgoing: list[list[Tensor]]) -> None:
        """Swaps tensors of any type in one all-to-all. NCCL would hang on sends among some ranks of a new group."""
        received, sent = ([sum(tensor.nbytes for tensor in peer) for peer in side] for side in (incoming, outgoing))
        targets, sources = ([t.view(-1).view(torch.uint8) for t in chain(*side)] for side in (incoming, outgoing))
        arrived = torch.empty(sum(received), dtype=torch.uint8, device=self._context.device)
        self._ranks.all_to_all(arrived, torch.cat([arrived[:0], *sources]), received, sent)
        for target, values in zip(targets, arrived.split_with_sizes(list(map(len, targets))), strict=True):
            target.copy_(values)

    def _fill_locally(self, name: str, shard: HeldShard) -> None:
        """Fills the chunks that need nothing from another rank."""
        if name not in self._change.old or name in self._skipped:
            shard.lookup.initialize(shard.place)
            return
        for rows in shard.chunks():
            if _Chunk(self._ranks.rank, name, shard.shard.first_column, rows) not in self._messages:
                _fill(shard, rows, list(self._own_blocks(name, rows, shard.columns)))

    def _own_blocks(self, name: str, rows: range, columns: range) -> Iterator[Block]:
        for shard in self._old.get(name, ()):
            if (down := overlap(rows, shard.rows)) and (across := overlap(columns, shard.columns)):
                weights, *states = shard.read(down)[: 1 + len(self._state_widths(name, 1))]
                within = span(across, shard.columns.start)
                states = states if shard.shard.is_rowwise else [state[:, within] for state in states]
                yield Block(down, across, [weights[:, within], *states])

    def _empty_block(self, name: str, part: _Message) -> Block:
        height, width, device = len(part.rows), len(part.columns), self._context.device
        weights = torch.empty(height, width, dtype=weight_type(self._change.old.job.table(name)), device=device)
        states = [torch.empty(height, columns, device=device) for columns in self._state_widths(name, width)]
        return Block(part.rows, part.columns, [weights, *states])

    def _state_widths(self, name: str, width: int) -> list[int]:
        """Of the state that moves. Another optimizer starts anew."""
        old, new = (optimizer_of(plan, name) for plan in (self._change.old, self._change.new))
        return state_widths(new, width) if old is new else []


def recut_tables(old: Plan, new: Plan) -> set[str]:
    """The tables of raw ids whose rows are split anew, so that their ids leave their slots."""
    recut = set()
    for after in (table for table in new.job.tables if table.name in old):
        name, before = after.name, old.job.table(after.name)
        if (before.is_raw or after.is_raw) and (before.ids, before.dim) != (after.ids, after.dim):
            raise InvalidInput(f"table {name!r}: reshard cannot change whether ids are raw, nor a raw table's dim")
        if after.is_raw and _heights(old, name) != _heights(new, name):
            recut.add(name)
    return recut


def _heights(plan: Plan, table: str) -> list[int]:
    return plan[table].shards.column_blocks()[0][:, 3].tolist()


def _fill(held: HeldShard, rows: range, blocks: Sequence[Block]) -> None:
    """Sets some rows from blocks that lie within them. Whatever these lack starts anew.

    Row-wise state is a mean over columns, so that of several blocks is averaged by their widths.
    """
    shard, context = held.shard, held.lookup.context
    if sum(block.values[0].numel() for block in blocks) < len(rows) * shard.width:
        numbers = torch.arange(rows.start, rows.stop, device=context.device)
        weights = initial_rows(shard.table, numbers, shard.columns, context.seed)
    else:
        weights = torch.empty(len(rows), shard.width, device=context.device)
    states = [weights.new_zeros(len(rows), width) for width in shard.state_widths(shard.width)]
    for some, columns, (given_weights, *given_states) in blocks:
        down, across = span(cast(range, some), rows.start), span(columns, shard.first_column)
        weights[down, across] = given_weights
        for state, given in zip(states, given_states, strict=False):
            if shard.is_rowwise:
                state[down].add_(given.to(context.device), alpha=len(columns) / shard.width)
            else:
                state[down, across] = given
    held.write(rows, [weights, *states])
