"""The plan store."""

import re
import sqlite3
from pathlib import Path

from optplan.files.plan_file import plan_from
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath, require_path
from optplan.models.common.validation import suggestion, text
from optplan.plan import Plan
from optplan.result.priced_plan import require_plan
from optplan.solvers.control.result import Termination
from optplan.store import records
from optplan.store.database import opened, prepare
from optplan.store.records import Entry, Record, Request

Reference = int | str

_SHORTEST_PREFIX = 6
ROUNDING = 1e-9  # the relative difference below which two times are the same


class PlanStore:
    """Plans in a SQLite file, which is made if it is missing. Any number of processes may share it.

    Every plan is kept until it is removed. Of those for the same inputs, one is current, and `optimize` replays it.
    A reference to a plan is its id, a name, or a fingerprint (six digits are enough), which means the current plan.
    """

    def __init__(self, path: FilePath) -> None:
        require_path(path)
        self.path = Path(path).absolute()
        prepare(self.path)

    def put(self, plan: Plan, name: str | None = None) -> int:
        """Stores a plan as the current one for its inputs, whether or not it is better. Returns its id."""
        entry, report = Entry.of(require_plan("plan", plan)), plan.report
        with opened(self.path, write=True) as database:
            plan_id = records.insert(database, entry)
            if report and report.termination != Termination.INTERRUPTED:
                # Under a work limit, the time limit says nothing of how long the search was.
                effort = report.seconds if report.termination == Termination.WORK_LIMIT else report.time_limit
                _note_search(database, entry.fingerprint, Request(str(report.solver), effort))
            if name is not None:
                _name(database, plan_id, name)
        return plan_id

    def get(self, reference: Reference) -> Plan:
        """A stored plan with its stored figures. `validate` says whether it fits today's inputs."""
        with opened(self.path) as database:
            entry = records.select(database, self._find(database, reference))
        try:
            return plan_from(entry.header, entry.placements, Plan)
        except InvalidInput as error:
            raise InvalidInput(f"{self.path}: plan {reference!r}: {error}") from None

    def records(self, reference: Reference | None = None) -> list[Record]:
        """Every plan, oldest first. With a reference, only the history of that plan's inputs."""
        with opened(self.path) as database:
            found = records.listing(database)
            if reference is None:
                return found
            plan_id = self._find(database, reference)
        [fingerprint] = [record.fingerprint for record in found if record.id == plan_id]
        return [record for record in found if record.fingerprint == fingerprint]

    def name(self, reference: Reference, name: str) -> int:
        """Gives a plan a name, which any other plan loses. Returns its id."""
        with opened(self.path, write=True) as database:
            plan_id = self._find(database, reference)
            _name(database, plan_id, name)
        return plan_id

    def rollback(self, reference: Reference) -> int:
        """Makes an earlier plan the current one for its inputs again. Later plans are kept. Returns its id."""
        with opened(self.path, write=True) as database:
            plan_id = self._find(database, reference)
            records.promote(database, plan_id)
        return plan_id

    def remove(self, *references: Reference) -> list[int]:
        """Removes all of these plans, with their names, or none if one is not found. Returns their ids."""
        with opened(self.path, write=True) as database:
            ids = sorted({self._find(database, reference) for reference in references})
            for plan_id in ids:
                [(fingerprint,)] = database.execute("SELECT fingerprint FROM plans WHERE id = ?", (plan_id,))
                if records.current_id(database, fingerprint) == plan_id:
                    database.execute("DELETE FROM searches WHERE fingerprint = ?", (fingerprint,))
                database.execute("DELETE FROM plans WHERE id = ?", (plan_id,))
        return ids

    def lookup(self, fingerprint: str, request: Request) -> tuple[Entry | None, bool]:
        """The current entry for a fingerprint, and whether a search as thorough as `request` was already run."""
        with opened(self.path) as database:
            plan_id = records.current_id(database, fingerprint)
            if plan_id is None:
                return None, False
            query = "SELECT 1 FROM searches WHERE fingerprint = ? AND solver = ? AND effort >= ? AND move = ?"
            return records.select(database, plan_id), bool(database.execute(query, (fingerprint, *request)).fetchone())

    def has_unnamed_plan(self, fingerprint: str) -> bool:
        """Whether a plan with this fingerprint names no cost model."""
        with opened(self.path) as database:
            ids = database.execute("SELECT id FROM plans WHERE fingerprint = ?", (fingerprint,)).fetchall()
            return any("cost_model" not in records.select(database, id_).header["inputs"] for (id_,) in ids)

    def offer(self, entry: Entry, request: Request | None, force: bool = False) -> Entry:
        """Stores an entry if it is better than the current one, or with `force`. Returns the one that is then current.

        `request` is the search that found it, or `None` if that was cut short.
        """
        with opened(self.path, write=True) as database:
            plan_id = records.current_id(database, entry.fingerprint)
            current = None if plan_id is None or force else records.select(database, plan_id)
            if current is None or _is_better(entry, current):
                records.insert(database, entry)
                current = entry
            if request:
                _note_search(database, entry.fingerprint, request)
                _note_search(database, entry.fingerprint, request._replace(move=""))  # a restart keeps the replan
        return current

    def __len__(self) -> int:
        return len(self.records())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"PlanStore({str(self.path)!r})"

    def _find(self, database: sqlite3.Connection, reference: Reference) -> int:
        word = str(reference)
        names = dict(database.execute("SELECT name, plan FROM names"))
        if word in names:
            return names[word]
        if database.execute("SELECT 1 FROM plans WHERE CAST(id AS TEXT) = ?", (word,)).fetchone():
            return int(word)
        query = "SELECT DISTINCT fingerprint FROM plans WHERE substr(fingerprint, 1, ?) = ?"
        matches = database.execute(query, (max(len(word), _SHORTEST_PREFIX), word)).fetchall()
        if len(matches) > 1:
            raise InvalidInput(f"{self.path}: {len(matches)} fingerprints start with {word!r}; give more digits")
        if matches and (plan_id := records.current_id(database, matches[0][0])):
            return plan_id
        advice = f"; {suggestion(word, names)}" if names and not word.isdigit() else ""
        raise InvalidInput(f"{self.path}: no plan has the id, name or fingerprint {word!r}{advice}")


def _is_better(new: Entry, old: Entry) -> bool:
    """A faster plan is better, and so is the same plan with a higher bound."""
    if new.placements == old.placements:
        return new.lower_bound_ms > old.lower_bound_ms * (1 + ROUNDING)
    return new.critical_path_ms < old.critical_path_ms * (1 - ROUNDING)


def _name(database: sqlite3.Connection, plan_id: int, name: str) -> None:
    if re.fullmatch("[0-9]+|[0-9a-f]{32}", text("a plan's name", name)) or not name.isprintable():
        raise InvalidInput(f"a plan's name must be printable, and unlike an id or a fingerprint, but it is {name!r}")
    database.execute("INSERT OR REPLACE INTO names VALUES (?, ?)", (name, plan_id))


def _note_search(database: sqlite3.Connection, fingerprint: str, request: Request) -> None:
    database.execute(
        "INSERT INTO searches (fingerprint, solver, effort, move) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (fingerprint, solver, move) DO UPDATE SET effort = max(effort, excluded.effort)",
        (fingerprint, *request),
    )
