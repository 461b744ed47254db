"""Reads tables from a CSV file, as people and spreadsheets save them."""

import re
import unicodedata
import warnings
from dataclasses import fields
from typing import Any

from optplan.files.lookalikes import check_lists, check_summaries, warn_of_skipped_tables
from optplan.files.numbers import NumberStyle
from optplan.files.sheet import Row, read_sheet
from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.limits import MAX_TABLES
from optplan.models.common.text_files import FilePath
from optplan.models.inputs.table import Table

REQUIRED = ("name", "rows", "dim")

_OTHER_TITLES = {
    "name": ("table", "table_name"),
    "rows": ("num_embeddings", "num_rows", "hash_size"),
    "dim": ("embedding_dim", "emb_dim"),
    "pooling_factors": ("pooling_factor",),
    "batch_sizes": ("batch_size",),
    "feature_names": ("feature_name",),
    "dtype": ("data_type",),
    "weighted": ("is_weighted",),
}
_COLUMNS = {title: field.name for field in fields(Table) for title in (field.name, *_OTHER_TITLES.get(field.name, ()))}
_WHOLE = ("rows", "dim", "batch_sizes")
_FRACTIONAL = ("pooling_factors", "num_poolings")
_PER_FEATURE = (*_FRACTIONAL, "batch_sizes", "feature_names")
_FLAGS = dict.fromkeys(("true", "yes", "t", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "no", "f", "n", "0", "0.0"), False
)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def read_tables(path: FilePath) -> list[Table]:
    """Reads a file with the columns `name,rows,dim`, and optionally any other field of `Table`.

    Per-feature values are separated by `|`, and an empty cell means the default.
    """
    sheet = read_sheet(path, _COLUMNS, REQUIRED, max_rows=MAX_TABLES + 2)
    warn_of_skipped_tables(path, sheet)
    if not sheet.rows:
        raise InvalidInput(f"{path}: has a header but no tables")
    if len(sheet.rows) - _is_named_total(sheet.rows[-1]) > MAX_TABLES:
        raise InvalidInput(f"{path}: has more than {MAX_TABLES:,} tables, which is the limit")
    style = NumberStyle.of(_numbers(sheet.rows, _WHOLE), _numbers(sheet.rows, _FRACTIONAL), sheet.separator)
    if sheet.separator == "," and style.shown == {","} and any("," in n for n in _numbers(sheet.rows, _FRACTIONAL)):
        warnings.warn(f"{path}: a comma in a number was read as a decimal mark; separate features with |", stacklevel=2)
    tables: list[Table] = []
    modules: dict[str, str] = {}
    first_lines: dict[str, int] = {}
    for row in sheet.rows:
        with about(f"{path}, line {row.line}"):
            if row is sheet.rows[-1] and _is_total(row, tables, style):
                break
            tables.append(_table(row, style))
            if (first := first_lines.setdefault(tables[-1].name, row.line)) != row.line:
                raise InvalidInput(f"the name {tables[-1].name!r} is already on line {first}")
            _check_spelling(tables[-1].module, modules)
    check_summaries(path, sheet.rows, tables)
    check_lists(path, sheet, (*_FRACTIONAL, "batch_sizes"), _numbers(sheet.rows, ("rows",)))
    return tables


def _numbers(rows: list[Row], columns: tuple[str, ...]) -> list[str]:
    return [part.strip() for row in rows for column in columns for part in row.cells.get(column, "0").split("|")]


def _is_named_total(row: Row) -> bool:
    return bool(_TOTAL.fullmatch(row.cells.get("name", "")))


def _is_total(row: Row, tables: list[Table], style: NumberStyle) -> bool:
    """Whether this is a spreadsheet's line of sums, and not a table that happens to be called `total`."""
    if not tables or not _is_named_total(row):
        return False
    if "rows" not in row.cells or "dim" not in row.cells:
        return True
    return style.parse("rows", row.cells["rows"], whole=True) == sum(table.rows for table in tables)


def _check_spelling(module: str, seen: dict[str, str]) -> None:
    """Refuses a module that is nearly an earlier one, since a slip would silently add a collective to every step."""
    earlier = seen.setdefault(unicodedata.normalize("NFKC", module).casefold().rstrip("."), module)
    if earlier != module:
        raise InvalidInput(f"module {module!r} is nearly the earlier {earlier!r}; spell them alike, or clearly apart")


def _table(row: Row, style: NumberStyle) -> Table:
    for column in REQUIRED:
        if column not in row.cells:
            raise InvalidInput(f"{column} is empty")
    return Table(**{column: _value(column, cell, style) for column, cell in row.cells.items()})


def _value(column: str, cell: str, style: NumberStyle) -> Any:
    if column in _PER_FEATURE and "|" in cell:
        return [_value(column, part.strip(), style) for part in cell.split("|")]
    if column in ("weighted", "compact"):
        return _FLAGS.get(cell.lower(), cell)
    if column not in _WHOLE + _FRACTIONAL:
        return cell
    if column in _WHOLE and re.fullmatch("0[0-9]{2}", cell):
        raise InvalidInput(f"{column} {cell!r} looks like the end of a longer number; put quotes around 30,000")
    try:
        return style.parse(column, cell, whole=column in _WHOLE)
    except InvalidInput as error:
        is_list = column in _PER_FEATURE and re.search(r"\d[,;/ ] ?\d", cell) and "could be" not in str(error)
        raise InvalidInput(f"{error}; separate features with |" if is_list else str(error)) from None
