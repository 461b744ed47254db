"""Catches what a tables file may mean otherwise than it is read, so that no table is lost or made up in silence."""

import re
import statistics
import warnings
from collections.abc import Callable, Iterable, Sequence

from optplan.files.sheet import Row, Sheet
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.inputs.table import Table

_SUMMARIES: dict[str, Callable[[list[int]], float]] = {
    **dict.fromkeys(("total", "totals", "subtotal", "sum"), sum),
    **dict.fromkeys(("average", "avg", "mean"), statistics.fmean),
    **dict.fromkeys(("min", "minimum"), min),
    **dict.fromkeys(("max", "maximum"), max),
    "median": statistics.median,
    "count": len,
}
_MOST_SUSPECTS = 10
_NUMBER_OR_LIST = re.compile(r"[1-9]\d{0,2}(?P<mark>[ ,])(?:[1-9]\d\d(?P=mark))*[1-9]\d\d(?:\.\d+)?")


def warn_of_skipped_tables(path: FilePath, sheet: Sheet) -> None:
    """Warns of a title or a comment that has a table's numbers, such as the line of a table named `#clicks`."""
    sized = (row for row in sheet.skipped if all(row.cells.get(key, "")[:1].isdigit() for key in ("rows", "dim")))
    if row := next(sized, None):
        others = sum(1 for _ in sized)
        more = f", and {others:,} more" if others else ""
        warnings.warn(
            f"{path}, line {row.line}: skipped what looks like the table {row.cells.get('name')!r}"
            f"{more}; put a table below the header, and a leading # in quotes",
            stacklevel=3,
        )


def check_summaries(path: FilePath, rows: Sequence[Row], tables: Sequence[Table]) -> None:
    """Refuses a row such as `Average` if its figure is that of the rows above, and otherwise warns of it."""
    words = [table.name.casefold().rstrip(":").rpartition(" ")[2] for table in tables]
    suspects = [index for index, word in enumerate(words) if index and word in _SUMMARIES][-_MOST_SUSPECTS:]
    for index in suspects:
        table, where = tables[index], f"{path}, line {rows[index].line}: {tables[index].name!r}"
        above = [each.rows for each, word in zip(tables[:index], words, strict=False) if word not in _SUMMARIES]
        if len(set(above)) > 1 and abs(_SUMMARIES[words[index]](above) - table.rows) < 1:
            raise InvalidInput(f"{where} sums up the rows above; delete it, or move it to the top if it is a table")
        warnings.warn(f"{where} was read as a table; delete it if it only sums up others", stacklevel=3)


def check_lists(path: FilePath, sheet: Sheet, per_feature: Iterable[str], row_counts: Iterable[str]) -> None:
    """Objects to a cell such as `1 200`, which may be one value or two, unless the row counts are written so too."""
    marks = set("".join(row_counts))
    for column in per_feature:
        for row in sheet.rows:
            match = _NUMBER_OR_LIST.fullmatch(cell := row.cells.get(column, ""))
            if match and match["mark"] not in marks:
                one, several = cell.replace(match["mark"], ""), cell.replace(match["mark"], "|")
                message = f"{path}, line {row.line}: {column} {cell!r} could be {one} or {several}; write one of those"
                if match["mark"] == " ":
                    raise InvalidInput(message)
                warnings.warn(f"{message}. It was read as one number", stacklevel=3)  # as spreadsheets format it
                marks.add(match["mark"])
