"""What a store holds, and how it is laid out in rows."""

import hashlib
import json
import sqlite3
import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from optplan.files.plan_file import plan_header
from optplan.models.common.enums import Exchange
from optplan.models.sharding.placement import Placement
from optplan.plan import Plan
from optplan.result.fingerprint import placement_hash, placements_digest
from optplan.solvers.control.settings import Settings


class Record(NamedTuple):
    """A stored plan in a listing. `current` is whether it is the one that is replayed for its inputs."""

    id: int
    fingerprint: str
    created: datetime
    tables: int
    world_size: int
    solver: str | None
    critical_path_ms: float
    lower_bound_ms: float
    current: bool
    names: tuple[str, ...]


class Request(NamedTuple):
    """A search. `effort` is its seconds or units of work, and `move` identifies a replan's origin and limits."""

    solver: str
    effort: float
    move: str = ""

    @classmethod
    def of(
        cls,
        settings: Settings,
        previous: Plan | None = None,
        max_moved: int | None = None,
        keep_layout: bool = False,
        features_by_name: bool = False,
    ) -> "Request":
        budget = settings.tolerance if max_moved is None else f"{max_moved} B"
        move = ""
        if previous is not None:
            given = {f"x{previous.replicas}": previous.replicas > 1, "layout": keep_layout, "by name": features_by_name}
            move = " ".join([placements_digest(previous.placements), str(budget), *filter(given.__getitem__, given)])
        return cls(str(settings.solver), settings.work_limit or settings.time_limit, move)


@dataclass(frozen=True)
class Entry:
    """A plan as it is stored. `header` is the rest of its plan file, left as JSON because replay needs little of it."""

    fingerprint: str
    placements: tuple[Placement, ...]
    world_size: int
    critical_path_ms: float
    lower_bound_ms: float
    solver: str | None
    header: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, plan: Plan) -> "Entry":
        figures = plan.job.topology.world_size, plan.critical_path_ms, plan.lower_bound_ms
        solver = str(plan.report.solver) if plan.report else None
        return cls(plan.fingerprint, plan.placements, *figures, solver, plan_header(plan))


def insert(database: sqlite3.Connection, entry: Entry) -> int:
    """Adds an entry as the current one for its fingerprint, and returns its id."""
    exchanges = {p.table: p.exchange for p in entry.placements if p.exchange is not Exchange.OUTPUTS}
    header = zlib.compress(json.dumps(entry.header | {"exchanges": exchanges}).encode())
    created = datetime.now(UTC).isoformat(timespec="seconds")
    summary = len(entry.placements), entry.world_size, entry.solver, entry.critical_path_ms, entry.lower_bound_ms
    plan_id = database.execute(
        "INSERT INTO plans VALUES (NULL, ?, 0, ?, ?, ?, ?, ?, ?, ?, ?)",
        (entry.fingerprint, created, *summary, _checksum(entry), header),
    ).lastrowid
    database.executemany(
        "INSERT INTO placements VALUES (?, ?, ?, ?, ?, ?, ?)",
        (
            (plan_id, placement_hash(p), p.table, p.sharding_type, p.compute_kernel, p.cache_load_factor, _packed(p))
            for p in entry.placements
        ),
    )
    promote(database, plan_id or 0)
    return plan_id or 0


def promote(database: sqlite3.Connection, plan_id: int) -> None:
    """Makes a plan the current one for its inputs. Any replan that gave the last one no longer answers for it."""
    database.execute("UPDATE plans SET precedence = (SELECT max(precedence) + 1 FROM plans) WHERE id = ?", (plan_id,))
    database.execute(
        "DELETE FROM searches WHERE move != '' AND fingerprint = (SELECT fingerprint FROM plans WHERE id = ?)",
        (plan_id,),
    )


def current_id(database: sqlite3.Connection, fingerprint: str) -> int | None:
    query = "SELECT id FROM plans WHERE fingerprint = ? ORDER BY precedence DESC LIMIT 1"
    return next((plan_id for (plan_id,) in database.execute(query, (fingerprint,))), None)


def select(database: sqlite3.Connection, plan_id: int) -> Entry:
    fingerprint, world_size, ms, bound, solver, checksum, header = database.execute(
        "SELECT fingerprint, world_size, critical_path_ms, lower_bound_ms, solver, checksum, header "
        "FROM plans WHERE id = ?",
        (plan_id,),
    ).fetchone()
    rows = database.execute(
        "SELECT name, sharding_type, compute_kernel, shards, cache_load_factor FROM placements "
        "WHERE plan = ? ORDER BY rowid",
        (plan_id,),
    )
    try:
        header = json.loads(zlib.decompress(header))
        exchanges = header.pop("exchanges", {})
        placements = tuple(
            Placement(name, kind, kernel, _unpacked(shards), factor, exchanges.get(name, Exchange.OUTPUTS))
            for name, kind, kernel, shards, factor in rows
        )
        entry = Entry(fingerprint, placements, world_size, ms, bound, solver, header)
        if _checksum(entry) != checksum:
            raise ValueError("its checksum is wrong")
    except (ValueError, TypeError, zlib.error) as error:
        raise sqlite3.DatabaseError(f"plan {plan_id}: {error}") from None
    return entry


def listing(database: sqlite3.Connection) -> list[Record]:
    names: dict[int, list[str]] = {}
    for name, plan_id in database.execute("SELECT name, plan FROM names ORDER BY name"):
        names.setdefault(plan_id, []).append(name)
    rows = database.execute(
        "SELECT id, fingerprint, created, tables, world_size, solver, critical_path_ms, lower_bound_ms, "
        "precedence = max(precedence) OVER (PARTITION BY fingerprint) FROM plans ORDER BY id"
    )
    try:
        return [
            Record._make((id_, key, datetime.fromisoformat(created), *rest, bool(current), tuple(names.get(id_, ()))))
            for id_, key, created, *rest, current in rows
        ]
    except (ValueError, TypeError) as error:
        raise sqlite3.DatabaseError(str(error)) from None


def _checksum(entry: Entry) -> str:
    figures = entry.fingerprint, entry.world_size, float(entry.critical_path_ms), float(entry.lower_bound_ms)
    return hashlib.sha256(json.dumps([*figures, placements_digest(entry.placements)]).encode()).hexdigest()[:32]


def _packed(placement: Placement) -> bytes:
    """Each shard as its difference from the one before, which is nearly always the same and so compresses well."""
    return zlib.compress(np.diff(placement.shards.array, axis=0, prepend=0).astype("<i8").tobytes(), level=1)


def _unpacked(shards: bytes) -> np.ndarray:
    return np.frombuffer(zlib.decompress(shards), "<i8").reshape(-1, 5).cumsum(axis=0, dtype=np.int64)
