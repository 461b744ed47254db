"""The SQLite file: its schema, its transactions, and the refusal of any file that is not a sound store."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from optplan.models.common.errors import InvalidInput, OptplanError

STORE_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"OPLN")
_LOCK_TIMEOUT_SECONDS = 120
_SMALLEST_DATABASE_BYTES = 512

_SCHEMA = (
    # Of the plans with one fingerprint, the one with the highest `precedence` is replayed.
    """CREATE TABLE plans (
        id INTEGER PRIMARY KEY AUTOINCREMENT, fingerprint TEXT NOT NULL, precedence INTEGER NOT NULL,
        created TEXT NOT NULL, tables INTEGER NOT NULL, world_size INTEGER NOT NULL, solver TEXT,
        critical_path_ms REAL NOT NULL, lower_bound_ms REAL NOT NULL, checksum TEXT NOT NULL, header BLOB NOT NULL)""",
    "CREATE INDEX plans_by_fingerprint ON plans (fingerprint, precedence)",
    """CREATE TABLE placements (
        plan INTEGER NOT NULL REFERENCES plans ON DELETE CASCADE, hash INTEGER NOT NULL, name TEXT NOT NULL,
        sharding_type TEXT NOT NULL, compute_kernel TEXT NOT NULL, cache_load_factor REAL, shards BLOB NOT NULL,
        PRIMARY KEY (plan, hash))""",
    "CREATE TABLE names (name TEXT PRIMARY KEY, plan INTEGER NOT NULL REFERENCES plans ON DELETE CASCADE)",
    # The searches that need not be run again. `move` is empty, or identifies the replan that gave the current plan.
    """CREATE TABLE searches (
        fingerprint TEXT NOT NULL, solver TEXT NOT NULL, move TEXT NOT NULL, effort REAL NOT NULL,
        PRIMARY KEY (fingerprint, solver, move))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {STORE_VERSION}",
)


def prepare(path: Path) -> None:
    """Makes a store if there is none at `path`, and otherwise checks the one there without writing to it."""
    if path.exists() and (not path.is_file() or 0 < path.stat().st_size < _SMALLEST_DATABASE_BYTES):
        raise InvalidInput(f"{path}: is not a plan store")  # SQLite would overwrite a file of one byte
    if not path.parent.is_dir():
        raise InvalidInput(f"{path}: cannot make a plan store: there is no folder {path.parent}")
    with _transaction(path, "rwc", "DEFERRED") as database:
        if not _is_blank(database):
            _check_identity(path, database)
            if (verdict := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])
            return
    with _transaction(path, "rw", "IMMEDIATE") as database:
        if _is_blank(database):  # another process may have got here first
            for statement in _SCHEMA:
                database.execute(statement)


@contextmanager
def opened(path: Path, write: bool = False) -> Iterator[sqlite3.Connection]:
    """Runs the block as one transaction, committed whole or not at all. With `write`, it waits for other writers."""
    # The mode is never "ro", as a reader may have to undo a killed write.
    with _transaction(path, "rw", "IMMEDIATE" if write else "DEFERRED") as database:
        _check_identity(path, database)
        yield database


@contextmanager
def _transaction(path: Path, mode: str, lock: str) -> Iterator[sqlite3.Connection]:
    """Each transaction has a connection of its own, so a store can be shared by threads, forks and pickles.

    A `DatabaseError` in the block is reported as damage. The journal is SQLite's default one: unlike a write-ahead
    log, it needs no shared memory and no writable folder for reading.
    """
    try:
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={mode}", timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True
        )
        with closing(connection):
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute(f"BEGIN {lock}")
            yield connection
            connection.execute("COMMIT")
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
        if name.startswith(("CANTOPEN", "READONLY", "PERM")):
            raise InvalidInput(f"{path}: cannot use the plan store: {error}") from None
        if name.startswith(("BUSY", "LOCKED", "FULL", "IOERR")):
            raise OptplanError(f"{path}: cannot use the plan store: {error}") from None
        raise InvalidInput(
            f"{path}: is not a plan store, or is a damaged one ({error}); it was left as it is"
        ) from None


def _is_blank(database: sqlite3.Connection) -> bool:
    return not database.execute("SELECT 1 FROM sqlite_master").fetchone() and not any(_identity(database))


def _identity(database: sqlite3.Connection) -> list[int]:
    return [database.execute(f"PRAGMA {key}").fetchone()[0] for key in ("application_id", "user_version")]


def _check_identity(path: Path, database: sqlite3.Connection) -> None:
    application, version = _identity(database)
    if application != _APPLICATION_ID:
        raise InvalidInput(f"{path}: is a SQLite database, but not a plan store; it was left as it is")
    if version > STORE_VERSION:
        raise InvalidInput(
            f"{path}: is a plan store of version {version}, and this optplan reads up to {STORE_VERSION}; upgrade it"
        )
