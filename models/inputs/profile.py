"""What real batches look like: how many ids each feature has, where they fall, and how often a cache misses them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any

import numpy as np

from optplan.models.common import limits
from optplan.models.common.checked import Checked
from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.text_files import FilePath, read_text
from optplan.models.common.validation import format_version, freeze, listed, mapping, number, whole_number
from optplan.models.inputs.table import PoolingFactor, Rows, Table

FORMAT_VERSION = 1
RAW_ROWS = limits.MAX_ROWS  # the rows in a profile of raw ids, which so holds for a table of any capacity

_MOST_POINTS = 4096
_MOST_CURVES = 256
_ROUNDING = 1e-3

_Row = Annotated[int, whole_number, 0, limits.MAX_ROWS]
_RowAxis = Annotated[tuple[_Row, ...], listed, _MOST_POINTS]
_FractionAxis = Annotated[tuple[Annotated[float, number, 0, 1], ...], listed, _MOST_POINTS]


@dataclass(frozen=True, init=False)
class MissCurve(Checked):
    """How often a fully associative LRU cache misses the rows from `first_row` up to the next curve's.

    With `cache_rows[i]` of these rows cached, `miss_rates[i]` of all the table's ids are misses among them. The curve
    starts at an empty cache, is straight between its points, and falls to zero where all of its rows are cached.
    """

    cache_rows: _RowAxis
    miss_rates: _FractionAxis
    first_row: _Row

    def __init__(self, cache_rows: Iterable[int], miss_rates: Iterable[float], first_row: int = 0) -> None:
        self._set(locals())
        _check_axes("cache_rows", self.cache_rows, "miss_rates", self.miss_rates)
        if self.cache_rows[:1] != (0,):
            raise InvalidInput("cache_rows must start at 0")
        if any(larger > smaller for smaller, larger in pairwise(self.miss_rates)):
            raise InvalidInput("miss_rates must not rise as the cache grows")


@dataclass(frozen=True, init=False)
class TableProfile(Checked):
    """The traffic of one table. Whatever is left out stays as it is without a profile.

    Args:
        pooling_factors: The mean number of ids in a bag, by the name of the feature.
        miss_curves: One for the whole table, or one for each range of rows where these differ.
        row_edges: With `id_shares`, where the ids fall: `id_shares[i]` of them are below row `row_edges[i]`, and they
            are spread evenly between edges.
    """

    name: str
    rows: Rows
    pooling_factors: Annotated[Mapping[str, PoolingFactor], mapping] = field(hash=False)
    miss_curves: Annotated[tuple[MissCurve, ...], listed, _MOST_CURVES]
    row_edges: _RowAxis
    id_shares: _FractionAxis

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
        with about(f"profile of table {name!r}"):
            self._set(locals(), pooling_factors={} if pooling_factors is None else pooling_factors)
            freeze(self, pooling_factors=dict(sorted(self.pooling_factors.items())))
            self._check_curves()
            self._check_shares()

    @property
    def curve_edges(self) -> list[int]:
        """The first row of each miss curve, and the end of the last."""
        return [*(curve.first_row for curve in self.miss_curves), self.rows]

    def at_capacity_of(self, table: Table) -> "TableProfile":
        """Returns a profile of raw ids as that of a table of this capacity, and any other profile as it is."""
        if table.is_raw and self.row_edges:
            raise InvalidInput(f"table {table.name!r} has raw ids, but its profile is of row numbers; profile it again")
        if not table.is_raw or self.rows != RAW_ROWS:
            return self
        curves = []
        for curve in self.miss_curves:
            sizes = [*(size for size in curve.cache_rows if size < table.rows - 1), table.rows - 1]
            curves.append(MissCurve(sizes, np.minimum.accumulate(np.interp(sizes, curve.cache_rows, curve.miss_rates))))
        return replace(self, rows=table.rows, miss_curves=tuple(curves))

    def applied_to(self, table: Table) -> Table:
        """Returns the table with the measured pooling factors in place of its own."""
        if table.rows != self.rows:
            theirs = "raw ids" if self.rows == RAW_ROWS else f"{self.rows:,}"
            raise InvalidInput(f"table {table.name!r} has {table.rows:,} rows, but its profile is of {theirs}")
        measured = self.pooling_factors
        for feature in sorted(measured.keys() - set(table.feature_names)):
            raise InvalidInput(f"table {table.name!r} has no feature {feature!r}, which its profile has")
        given = dict(zip(table.feature_names, table.pooling_factors, strict=True))
        return replace(table, pooling_factors=tuple({**given, **measured}.values()))

    def _check_curves(self) -> None:
        curves = self.miss_curves
        if curves and (curves[0].first_row or abs(sum(curve.miss_rates[0] for curve in curves) - 1) > _ROUNDING):
            raise InvalidInput("miss_curves must start at row 0, and together miss every id of an empty cache")
        for curve, (start, stop) in zip(curves, pairwise(self.curve_edges), strict=True):
            if start >= stop or curve.cache_rows[-1] > stop - start:
                raise InvalidInput(f"the miss curve from row {start:,} is out of order, or caches rows that it lacks")

    def _check_shares(self) -> None:
        edges, shares = self.row_edges, self.id_shares
        _check_axes("row_edges", edges, "id_shares", shares)
        if edges and ((edges[0], shares[0], edges[-1], shares[-1]) != (0, 0, self.rows, 1)):
            raise InvalidInput(f"row_edges must run from 0 to {self.rows:,}, and id_shares from 0 to 1")
        if any(later < earlier for earlier, later in pairwise(shares)):
            raise InvalidInput("id_shares must not fall")


@dataclass(frozen=True, init=False, repr=False)
class Profile(Checked):
    """The measured traffic of some tables, sorted by name. `optplan profile` makes one from sample batches."""

    tables: Annotated[tuple[TableProfile, ...], listed, limits.MAX_TABLES]

    def __init__(self, tables: Iterable[TableProfile]) -> None:
        self._set(locals())
        freeze(self, tables=tuple(sorted(self.tables, key=lambda table: table.name)))
        for table, following in pairwise(self.tables):
            if table.name == following.name:
                raise InvalidInput(f"the profile has table {table.name!r} twice")

    @cached_property
    def by_name(self) -> dict[str, TableProfile]:
        return {table.name: table for table in self.tables}

    def __repr__(self) -> str:
        return f"<Profile of {len(self.tables):,} {'table' if len(self.tables) == 1 else 'tables'}>"

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of a profile file."""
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


def _check_axes(x_field: str, rows: tuple[int, ...], y_field: str, fractions: tuple[float, ...]) -> None:
    if len(rows) != len(fractions):
        raise InvalidInput(f"{x_field} has {len(rows)} entries, but {y_field} has {len(fractions)}")
    if any(later <= earlier for earlier, later in pairwise(rows)):
        raise InvalidInput(f"{x_field} must rise")
