"""Finds TorchRec's "Planner Statistics" in a job's log, whatever the logger has put around each line."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from optplan.audit.logged_table import GIB, NUMBER, SHARDING_TYPES, LoggedTable, logged_table, numbers_in
from optplan.files.text_streams import open_text
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_RANKS
from optplan.models.common.text_files import FilePath, require_path
from optplan.models.common.units import format_bytes
from optplan.models.common.validation import whole_number

MAX_LOG_BYTES = 2**30

_LONGEST_LINE = 2**22  # a longer one is no line of the statistics, and is read in pieces
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_GAP = re.compile(r"\s\s+|\t")
_MEMORY_USE = re.compile(r"[\d.e-]+ \(\d+%\)")


@dataclass
class _Report:
    """Collects the lines of one planning run. `sections` has the lines of text under each title."""

    output_mib: dict[int, float] = field(default_factory=dict)  # by rank
    titles: list[str] = field(default_factory=list)
    rows: list[tuple[int, tuple[str, ...]]] = field(default_factory=list)
    sections: dict[str, dict[str, str]] = field(default_factory=lambda: {"": {}})
    section: str = ""

    @property
    def has_ended(self) -> bool:
        return "Batch Size" in self.sections[""]

    def add(self, number: int, cells: list[str]) -> None:
        if "FQN" in cells:
            self.titles = cells[cells.index("FQN") :]
        elif len(cells) > 7 and cells[-7].isdecimal() and _MEMORY_USE.fullmatch(cells[-6]):
            self.output_mib[int(cells[-7][:9])] = sum(numbers_in(cells[-2]))
        elif self.titles and len(cells) >= len(self.titles) and cells[1 - len(self.titles)] in SHARDING_TYPES:
            self.rows.append((number, tuple(cells[-len(self.titles) :])))
        elif len(cells) > 1 and cells[-2].endswith("#"):  # the lines of a section are indented
            self.sections.setdefault(self.section, {})[cells[-1].partition(":")[0]] = cells[-1]
        elif "# " in cells[-1]:
            text = cells[-1].rpartition("# ")[2]
            key, _, value = text.partition(":")
            self.section = key
            if value:
                self.sections[""][key] = text


@dataclass(frozen=True)
class PlannerLog:
    """Holds the statistics of the last plan in a log. `runs` counts all the planning runs in it."""

    tables: tuple[LoggedTable, ...]
    world_size: int
    batch_size: int
    output_bytes: float  # of all shards in a step
    runs: int
    sections: dict[str, dict[str, str]]

    @property
    def critical_path_ms(self) -> float | None:
        return next(iter(numbers_in(self.sections[""].get("Critical Path (comms + compute)", ""))), None)

    @property
    def usable_fraction(self) -> float:
        """Returns the part of the HBM that is not reserved, as TorchRec prints it up to 0.7."""
        percent = numbers_in(self.sections.get("Usable Memory", {}).get("Percent of Total HBM", ""))
        return sum(percent) / 100 or 1.0

    def amounts(self, section: str) -> list[float]:
        """Returns the sizes that the log lists under a title, in bytes and in their order."""
        text = " ".join(self.sections.get(section, {}).values())
        return [float(number) * GIB for number in re.findall(rf": ({NUMBER.pattern}) GB", text)]


def read_planner_log(path: FilePath) -> PlannerLog:
    require_path(path)
    report, runs = _Report(), 1
    try:
        for number, line in enumerate(_lines(path), 1):
            if line.count("#") < 2:
                continue
            line = _COLOUR.sub("", line).replace("\N{NO-BREAK SPACE}", " ")  # as copied from a web page
            if "--- Planner Statistics ---" not in line:
                report.add(number, _GAP.split(line.rpartition("#")[0].rstrip()))
            elif report.has_ended:
                report, runs = _Report(), runs + 1
        return _interpret(report, runs)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _lines(path: FilePath) -> Iterator[str]:
    try:
        size, characters = os.path.getsize(path), 0  # a pipe or a gzipped log is measured as it is read
        with open_text(path) as text:
            while max(size, characters) <= MAX_LOG_BYTES and (line := text.readline(_LONGEST_LINE)):
                characters += len(line)
                yield line
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InvalidInput(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None
    if max(size, characters) > MAX_LOG_BYTES:
        raise InvalidInput(f"is larger than {format_bytes(MAX_LOG_BYTES)}, which is the limit")


def _interpret(report: _Report, runs: int) -> PlannerLog:
    if not report.rows and report.has_ended:
        raise InvalidInput("its Planner Statistics list no tables; run TorchRec's planner with debug=True")
    if not report.rows and not report.output_mib:
        raise InvalidInput(
            "it has no Planner Statistics; TorchRec logs them on rank 0, "
            "if the logger torchrec.distributed.planner.stats is at level INFO"
        )
    if "World Size" in report.sections[""]:
        raise InvalidInput("TorchRec's planner found no plan in its last run, so there is none to audit")
    counts = report.sections.get("Compute Kernels Count") or report.sections.get("Compute Kernels", {})
    if not report.has_ended or not counts or not report.output_mib:
        raise InvalidInput(
            "its last Planner Statistics are cut short; they must run from the ranks to the kernel counts"
        )
    listed = int(sum(sum(numbers_in(text)[-1:]) for text in counts.values()))
    tables = []
    for number, cells in _one_copy(report.rows, listed):
        try:
            tables.append(logged_table(dict(zip(report.titles, cells, strict=True))))
        except KeyError as column:
            raise InvalidInput(f"its Parameter Info has no column {column}; it needs TorchRec 0.5 or later") from None
        except ValueError as error:
            raise InvalidInput(f"line {number}: cannot read the row of {cells[0]!r}: {error}") from None
    world_size = whole_number("the number of ranks", max(report.output_mib) + 1, 1, MAX_RANKS)
    if len(report.output_mib) < world_size:
        raise InvalidInput(f"its table of ranks has only {len(report.output_mib)} of {world_size} lines")
    batch_size = int(sum(numbers_in(report.sections[""]["Batch Size"])[:1]))
    output_bytes = sum(report.output_mib.values()) * 2**20
    return PlannerLog(tuple(tables), world_size, batch_size, output_bytes, runs, report.sections)


def _one_copy(rows: list[tuple[int, tuple[str, ...]]], listed: int) -> list[tuple[int, tuple[str, ...]]]:
    """Drops the repeats of each row that come from two log handlers, or from several ranks that all plan."""
    copies, seen = max(len(rows) // max(listed, 1), 1), Counter[tuple[str, ...]]()
    kept = []
    for row in rows:
        if seen[row[1]] % copies == 0:
            kept.append(row)
        seen[row[1]] += 1
    if len(kept) != listed:
        raise InvalidInput(
            f"it counts {listed:,} tables, but {len(rows):,} rows of Parameter Info can be read; "
            "lines are missing or wrapped, or those of several runs are mixed"
        )
    return kept
