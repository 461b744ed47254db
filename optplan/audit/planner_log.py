"""Finds TorchRec's "Planner Statistics" in a job's log, whatever the logger has put around each line."""

import re
from collections import Counter
from dataclasses import dataclass, field

from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_FEATURES_PER_TABLE, MAX_RANKS
from optplan.models.common.text_files import FilePath, read_text
from optplan.models.common.validation import choice, whole_number

GIB = 2**30  # what TorchRec calls a GB
MAX_LOG_BYTES = 2**30

_SHARDING_TYPES = {
    "TW": ShardingType.TABLE_WISE,
    "CW": ShardingType.COLUMN_WISE,
    "TWCW": ShardingType.TABLE_COLUMN_WISE,
    "RW": ShardingType.ROW_WISE,
    "TWRW": ShardingType.TABLE_ROW_WISE,
    "GS": ShardingType.GRID_SHARD,
    "DP": ShardingType.DATA_PARALLEL,
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_GAP = re.compile(r"\s\s+|\t")
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[+-]?\d+)?")
_MEMORY_USE = re.compile(r"[\d.e-]+ \(\d+%\)")


@dataclass(frozen=True)
class LoggedTable:
    """Holds one row of "Parameter Info". Times and bytes are summed over its shards, and `ranks` is sorted."""

    fqn: str
    sharding_type: ShardingType
    kernel: ComputeKernel
    total_ms: float
    rounded_ms: tuple[float, ...]  # forward compute and comms, backward compute and comms, prefetch
    stored_bytes: float
    cache_load_factor: float | None
    pooling_factor_sum: float
    num_poolings_sum: float
    ids_per_sample: float
    is_sequence: bool
    weighted: bool
    sharder: str
    features: int
    dim: int
    width: int
    rows: int
    ranks: tuple[int, ...]
    batch_sizes: tuple[int, ...] | None


@dataclass
class _Report:
    """Collects the lines of one planning run. `sections` has the lines of text under each title."""

    ranks: set[int] = field(default_factory=set)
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
            self.ranks.add(int(cells[-7][:9]))
        elif self.titles and len(cells) >= len(self.titles) and cells[1 - len(self.titles)] in _SHARDING_TYPES:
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
    runs: int
    sections: dict[str, dict[str, str]]

    @property
    def critical_path_ms(self) -> float | None:
        return next(iter(_numbers(self.sections[""].get("Critical Path (comms + compute)", ""))), None)

    def amounts(self, section: str) -> list[float]:
        """Returns the sizes that the log lists under a title, in bytes and in their order."""
        text = " ".join(self.sections.get(section, {}).values())
        return [float(number) * GIB for number in re.findall(rf": ({_NUMBER.pattern}) GB", text)]


def read_planner_log(path: FilePath) -> PlannerLog:
    reports = [_Report()]
    text = read_text(path, MAX_LOG_BYTES).replace("\N{NO-BREAK SPACE}", " ")  # as copied from a web page
    for number, line in enumerate(text.split("\n"), 1):
        if "--- Planner Statistics ---" in line:
            reports += [_Report()] if reports[-1].has_ended else []
        elif line.count("#") > 1:
            reports[-1].add(number, _GAP.split(_COLOUR.sub("", line).rpartition("#")[0].rstrip()))
    try:
        return _interpret(reports[-1], runs=len(reports))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _interpret(report: _Report, runs: int) -> PlannerLog:
    if not report.rows and report.has_ended:
        raise InvalidInput("its Planner Statistics list no tables; run TorchRec's planner with debug=True")
    if not report.rows and not report.ranks:
        raise InvalidInput(
            "it has no Planner Statistics; TorchRec logs them on rank 0, "
            "if the logger torchrec.distributed.planner.stats is at level INFO"
        )
    if "World Size" in report.sections[""]:
        raise InvalidInput("TorchRec's planner found no plan in its last run, so there is none to audit")
    counts = report.sections.get("Compute Kernels Count", {})
    if not report.has_ended or not counts or not report.ranks:
        raise InvalidInput(
            "its last Planner Statistics are cut short; they must run from the ranks to the kernel counts"
        )
    listed = int(sum(sum(_numbers(text)[-1:]) for text in counts.values()))
    tables = []
    for number, cells in _one_copy(report.rows, listed):
        try:
            tables.append(_table(dict(zip(report.titles, cells, strict=True))))
        except KeyError as column:
            raise InvalidInput(f"its Parameter Info has no column {column}; it needs a newer TorchRec") from None
        except ValueError as error:
            raise InvalidInput(f"line {number}: cannot read the row of {cells[0]!r}: {error}") from None
    world_size = whole_number("the number of ranks", max(report.ranks) + 1, 1, MAX_RANKS)
    if len(report.ranks) < world_size:
        raise InvalidInput(f"its table of ranks has only {len(report.ranks)} of {world_size} lines")
    batch_size = int(sum(_numbers(report.sections[""]["Batch Size"])[:1]))
    return PlannerLog(tuple(tables), world_size, batch_size, runs, report.sections)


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


def _table(row: dict[str, str]) -> LoggedTable:
    total_ms, *rounded_ms = _numbers(row["Perf (ms)"])
    storage = next((cell for title, cell in row.items() if title.startswith("Storage")), "")
    dims = [int(dim) for dim in _numbers(row["Emb Dim (CW Dim)"])]
    if not dims or not all(dims):
        raise InvalidInput("it has no dim")
    load_factor = row.get("Cache Load Factor", "None")
    return LoggedTable(
        fqn=row["FQN"],
        sharding_type=_SHARDING_TYPES[row["Sharding"]],
        kernel=choice("compute kernel", row["Compute Kernel"], ComputeKernel),
        total_ms=total_ms,
        rounded_ms=tuple(rounded_ms),
        stored_bytes=sum(_numbers(storage)) * GIB,
        cache_load_factor=None if load_factor == "None" else float(load_factor),
        pooling_factor_sum=float(row["Sum Pooling Factor"]),
        num_poolings_sum=float(row["Sum Num Poolings"]),
        ids_per_sample=float(row["Num Indices"]),
        is_sequence=row["Output"] == "sequence",
        weighted=row["Weighted"] == "weighted",
        sharder=row.get("Sharder", ""),
        features=whole_number("Features", int(row["Features"]), 1, MAX_FEATURES_PER_TABLE),
        dim=dims[0],
        width=dims[-1],
        rows=int(row["Hash Size"]),
        ranks=_ranks(row["Ranks"]),
        batch_sizes=_batch_sizes(row.get("Batch Sizes", "n/a")),
    )


def _numbers(text: str) -> list[float]:
    return [float(number) for number in _NUMBER.findall(text)]


def _ranks(cell: str) -> tuple[int, ...]:
    """Reads a range of ranks such as "0-95", or a list such as "5,35,35,40"."""
    first, dash, last = cell.partition("-")
    if dash:
        return tuple(range(int(first), whole_number("Ranks", int(last), int(first), MAX_RANKS) + 1))
    return tuple(whole_number("Ranks", int(rank), 0, MAX_RANKS) for rank in cell.split(","))


def _batch_sizes(cell: str) -> tuple[int, ...] | None:
    """Reads the batch size of each feature from text such as "512 * 2, 1024"."""
    if cell == "n/a":
        return None
    sizes: list[int] = []
    for size, _, times in (part.partition("*") for part in cell.split(",")):
        sizes += [int(size)] * whole_number("Batch Sizes", int(times or 1), 1, MAX_FEATURES_PER_TABLE - len(sizes))
    return tuple(sizes)
