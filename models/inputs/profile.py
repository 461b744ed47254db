"""What real batches look like: how many ids each feature has, where they fall, and how often a cache misses them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from optplan.models.common import limits
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath, read_text
from optplan.models.common.validation import format_version, freeze, is_list, number, text, whole_number
from optplan.models.inputs.table import Table

FORMAT_VERSION = 1

_MOST_POINTS = 4096
_MOST_CURVES = 256
_ROUNDING = 1e-3


@dataclass(frozen=True, init=False)
class MissCurve:
    """How often a fully associative LRU cache misses the rows from `first_row` up to the next curve's.

    With `cache_rows[i]` of these rows cached, `miss_rates[i]` of all the table's ids are misses among them. The curve
    starts at an empty cache, is straight between its points, and falls to zero where all of its rows are cached.
    """

    cache_rows: tuple[int, ...]
    miss_rates: tuple[float, ...]
    first_row: int

    def __init__(self, cache_rows: Iterable[int], miss_rates: Iterable[float], first_row: int = 0) -> None:
        sizes, rates = _points("cache_rows", cache_rows, "miss_rates", miss_rates)
        if not sizes or sizes[0]:
            raise InvalidInput("cache_rows must start at 0")
        if any(larger > smaller for smaller, larger in pairwise(rates)):
            raise InvalidInput("miss_rates must not rise as the cache grows")
        first_row = whole_number("first_row", first_row, 0, limits.MAX_ROWS)
        freeze(self, cache_rows=sizes, miss_rates=rates, first_row=first_row)


@dataclass(frozen=True, init=False)
class TableProfile:
    """The traffic of one table. Whatever is left out stays as it is without a profile.

    Args:
        pooling_factors: The mean number of ids in a bag, by the name of the feature.
        miss_curves: One for the whole table, or one for each range of rows where these differ.
        row_edges: With `id_shares`, where the ids fall: `id_shares[i]` of them are below row `row_edges[i]`, and they
            are spread evenly between edges.
    """

    name: str
    rows: int
    pooling_factors: Mapping[str, float] = field(hash=False)
    miss_curves: tuple[MissCurve, ...]
    row_edges: tuple[int, ...]
    id_shares: tuple[float, ...]

    def __init__(
        self,
        name: str,
        rows: int,
        *,
        pooling_factors: Mapping[str, float] | None = None,
        miss_curves: Iterable[MissCurve] = (),
        row_edges: Iterable[int] = (),
        id_shares: Iterable[float] = (),
    ) -> None:
        freeze(self, name=text("a profiled table's name", name))
        try:
            freeze(self, rows=whole_number("rows", rows, 1, limits.MAX_ROWS))
            self._set_pooling_factors({} if pooling_factors is None else pooling_factors)
            self._set_curves(miss_curves)
            self._set_shares(*_points("row_edges", row_edges, "id_shares", id_shares))
        except InvalidInput as error:
            raise InvalidInput(f"profile of table {name!r}: {error}") from None

    @property
    def curve_edges(self) -> list[int]:
        """The first row of each miss curve, and the end of the last."""
        return [*(curve.first_row for curve in self.miss_curves), self.rows]

    def applied_to(self, table: Table) -> Table:
        """The table with the measured pooling factors in place of its own."""
        if table.rows != self.rows:
            raise InvalidInput(f"table {table.name!r} has {table.rows:,} rows, but its profile is of {self.rows:,}")
        measured = self.pooling_factors
        for feature in sorted(measured.keys() - set(table.feature_names)):
            raise InvalidInput(f"table {table.name!r} has no feature {feature!r}, which its profile has")
        given = dict(zip(table.feature_names, table.pooling_factors, strict=True))
        return replace(table, pooling_factors=tuple({**given, **measured}.values()))

    def _set_pooling_factors(self, given: Mapping[str, float]) -> None:
        if not isinstance(given, Mapping):
            raise InvalidInput("pooling_factors must map the name of a feature to a number")
        factors = [
            (text("a feature's name", name), number("pooling_factors", factor, 0, limits.MAX_POOLING_FACTOR))
            for name, factor in given.items()
        ]
        freeze(self, pooling_factors=dict(sorted(factors)))

    def _set_curves(self, given: Iterable[MissCurve]) -> None:
        curves = _listed("miss_curves", given, _MOST_CURVES)
        if not all(isinstance(curve, MissCurve) for curve in curves):
            raise InvalidInput("miss_curves must hold only MissCurve")
        freeze(self, miss_curves=tuple(curves))
        if curves and (curves[0].first_row or abs(sum(curve.miss_rates[0] for curve in curves) - 1) > _ROUNDING):
            raise InvalidInput("miss_curves must start at row 0, and together miss every id of an empty cache")
        for curve, (start, stop) in zip(curves, pairwise(self.curve_edges), strict=True):
            if start >= stop or curve.cache_rows[-1] > stop - start:
                raise InvalidInput(f"the miss curve from row {start:,} is out of order, or caches rows that it lacks")

    def _set_shares(self, edges: tuple[int, ...], shares: tuple[float, ...]) -> None:
        if edges and ((edges[0], shares[0], edges[-1], shares[-1]) != (0, 0, self.rows, 1)):
            raise InvalidInput(f"row_edges must run from 0 to {self.rows:,}, and id_shares from 0 to 1")
        if any(later < earlier for earlier, later in pairwise(shares)):
            raise InvalidInput("id_shares must not fall")
        freeze(self, row_edges=edges, id_shares=shares)


@dataclass(frozen=True, init=False, repr=False)
class Profile:
    """The measured traffic of some tables, sorted by name. `optplan profile` makes one from sample batches."""

    tables: tuple[TableProfile, ...]

    def __init__(self, tables: Iterable[TableProfile]) -> None:
        given = _listed("a profile's tables", tables, limits.MAX_TABLES)
        if not all(isinstance(table, TableProfile) for table in given):
            raise InvalidInput("a profile's tables must hold only TableProfile")
        freeze(self, tables=tuple(sorted(given, key=lambda table: table.name)))
        for table, following in pairwise(self.tables):
            if table.name == following.name:
                raise InvalidInput(f"the profile has table {table.name!r} twice")

    @cached_property
    def by_name(self) -> dict[str, TableProfile]:
        return {table.name: table for table in self.tables}

    def __repr__(self) -> str:
        return f"<Profile of {len(self.tables):,} table{'s' * (len(self.tables) != 1)}>"

    def to_dict(self) -> dict[str, Any]:
        """What a profile file holds."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, data: Any) -> "Profile":
        format_version(data.get("format_version", 1) if isinstance(data, dict) else 1, FORMAT_VERSION)
        if not isinstance(data, dict) or data.keys() != {"format_version", "tables"}:
            raise InvalidInput("this is not a profile, which has just a format_version and tables")
        try:
            return cls([_table_from_dict(**table) for table in data["tables"]])
        except TypeError as error:
            raise InvalidInput(f"the profile is malformed: {str(error).split('() ')[-1]}") from None

    @classmethod
    def load(cls, path: FilePath) -> "Profile":
        content = read_text(path)
        try:
            return cls.from_dict(json.loads(content))
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{path}: is not a profile, or is cut short: {error}") from None


def _table_from_dict(miss_curves: Iterable[dict[str, Any]] = (), **fields: Any) -> TableProfile:
    return TableProfile(**fields, miss_curves=[MissCurve(**curve) for curve in miss_curves])


def _listed(what: str, values: Any, most: int) -> list[Any]:
    if not is_list(values):
        raise InvalidInput(f"{what} must be a list, not {type(values).__name__}")
    listed = list(values)
    if len(listed) > most:
        raise InvalidInput(f"{what} has more than {most:,} entries, which is the limit")
    return listed


def _points(x_field: str, xs: Any, y_field: str, ys: Any) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """A curve whose x are rising numbers of rows, and whose y are fractions."""
    rows = tuple(whole_number(x_field, x, 0, limits.MAX_ROWS) for x in _listed(x_field, xs, _MOST_POINTS))
    fractions = tuple(number(y_field, y, 0, 1) for y in _listed(y_field, ys, _MOST_POINTS))
    if len(rows) != len(fractions):
        raise InvalidInput(f"{x_field} has {len(rows)} entries, but {y_field} has {len(fractions)}")
    if any(later <= earlier for earlier, later in pairwise(rows)):
        raise InvalidInput(f"{x_field} must rise")
    return rows, fractions
