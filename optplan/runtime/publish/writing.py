"""Writes the chosen rows, a file at a time on each rank. The same rows give the same files under every plan."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch

from optplan.models.common.enums import DataType
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.inputs.table import Table
from optplan.published.folder import Draft
from optplan.published.index import File
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.lookups.packing import pack
from optplan.runtime.publish import selection
from optplan.runtime.publish.exchange import Arrays, swap
from optplan.runtime.publish.rows import Update, write_updates
from optplan.runtime.publish.selection import Selection

_FIELDS = ("ids", "evicted", "weights")


@dataclass
class _Job:
    """A file to write. `shares` has the number of its weights that each rank holds."""

    name: str
    buckets: range
    shares: Counter[int] = field(default_factory=Counter)


def write_rows(
    draft: Draft, tables: Sequence[Table], selections: Sequence[Selection], ranks: Ranks, device: torch.device
) -> tuple[File, ...]:
    """Every rank must call it, and gets all files."""
    own: Counter[int] = Counter()
    for each in selections:
        own.update(
            dict(zip(each.buckets.tolist(), (np.diff(each.starts) * len(each.shard.columns)).tolist(), strict=True))
        )
    jobs, files = _jobs(ranks.gather(own)), {}
    for by_writer in _rounds(jobs):
        with ranks.together():
            outgoing = {writer: _read(selections, job) for writer, job in by_writer.items() if ranks.rank in job.shares}
        incoming = swap(outgoing, ranks, device)
        del outgoing
        with ranks.together():
            if job := by_writer.get(ranks.rank):
                files[job.name] = write_updates(draft, job.name, list(_updates(tables, incoming)))
        del incoming
    files = {name: file for each in ranks.gather(files) for name, file in each.items()}
    return tuple(files[job.name] for job in jobs)


def _jobs(by_rank: Sequence[Counter[int]]) -> list[_Job]:
    """Fills each file with as many buckets in turn as fit."""
    shares: dict[int, Counter[int]] = defaultdict(Counter)
    for rank, own in enumerate(by_rank):
        for bucket, values in own.items():
            shares[bucket][rank] = values
    jobs: list[_Job] = []
    for bucket, own in sorted(shares.items()):
        if not jobs or jobs[-1].shares.total() + own.total() > selection.FILE_VALUES:
            jobs.append(_Job(f"rows-{len(jobs):06}.safetensors", range(bucket, bucket)))
        jobs[-1].buckets = range(jobs[-1].buckets.start, bucket + 1)
        jobs[-1].shares.update(own)
    return jobs


def _rounds(jobs: Sequence[_Job]) -> list[dict[int, _Job]]:
    """In a round a rank writes at most one file, of which it has a large share, and reads about two files' worth."""
    rounds: dict[int, dict[int, _Job]] = defaultdict(dict)
    loads: dict[int, Counter[int]] = defaultdict(Counter)
    free: Counter[int] = Counter()  # the round after each rank's last
    for job in jobs:
        largest = max(job.shares.values())
        writer = min((rank for rank, share in job.shares.items() if 2 * share > largest), key=free.__getitem__)
        turn = next(n for n in count(free[writer]) if all(loads[n][r] <= selection.FILE_VALUES for r in job.shares))
        rounds[turn][writer], free[writer] = job, turn + 1
        loads[turn].update(job.shares)
    return [rounds[turn] for turn in sorted(rounds)]


def _read(selections: Sequence[Selection], job: _Job) -> Arrays:
    return {
        f"{each.table}.{each.shard.columns.start}.{each.shard.rows.start}.{name}": array
        for each in selections
        if each.buckets[0] < job.buckets.stop and job.buckets.start <= each.buckets[-1]
        for name, array in each.read(job.buckets).items()
    }


def _updates(tables: Sequence[Table], incoming: Sequence[Arrays]) -> Iterator[tuple[int, Update]]:
    """Puts whole rows together from their shards' pieces, and packs them."""
    arrays = {key: array for each in incoming for key, array in each.items()}
    pieces: dict[int, dict[int, list[list[np.ndarray]]]] = defaultdict(lambda: defaultdict(list))
    for place, column, row in sorted({tuple(map(int, key.split(".")[:3])) for key in arrays}):
        pieces[place][column].append([arrays[f"{place}.{column}.{row}.{name}"] for name in _FIELDS])
    for place, by_column in pieces.items():
        table, blocks = tables[place], [_stacked(tables[place], each) for each in by_column.values()]
        (ids, evicted, _), columns = blocks[0], [weights for _, _, weights in blocks]
        if sum(each.shape[1] for each in columns) != table.dim or not all(np.array_equal(ids, b[0]) for b in blocks):
            raise OptplanError(f"the column shards of table {table.name!r} do not have the same ids")
        if len(ids) or len(evicted):
            weights = _joined(columns, 1)
            _require_storable(table, ids, weights)
            yield place, Update(table, ids, pack(torch.from_numpy(weights), table.dtype), evicted)


def _stacked(table: Table, pieces: Sequence[Sequence[np.ndarray]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One block of columns, in the order of its ids."""
    ids, evicted, weights = (_joined(arrays, 0) for arrays in zip(*pieces, strict=True))
    order = ids.argsort() if table.is_raw else slice(None)
    return ids[order], np.sort(evicted), weights[order]


def _joined(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _require_storable(table: Table, ids: np.ndarray, weights: np.ndarray) -> None:
    """An integer row's scale and bias are FP16."""
    limit = float(np.finfo(np.float32 if table.dtype is DataType.FP32 else np.float16).max)
    if len(ids) and not all(abs(extreme.item()) <= limit for extreme in torch.from_numpy(weights).aminmax()):
        row, column = np.argwhere(~(abs(weights.astype(np.float32)) <= limit))[0]
        raise InvalidInput(
            f"cannot publish table {table.name!r} as {table.dtype}: the row of id {ids[row]} has the value "
            f"{weights[row, column]}, and weights must be finite and within ±{limit:g}"
        )
