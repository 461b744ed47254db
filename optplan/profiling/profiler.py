"""Builds a profile from batches, one after another."""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optplan.files.atomic import atomic_writer
from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.common.validation import is_list
from optplan.models.inputs.job import sorted_tables
from optplan.models.inputs.profile import RAW_ROWS, Profile, TableProfile
from optplan.models.inputs.table import Table
from optplan.profiling.batches import Bags, KeyedJagged, bags_of
from optplan.profiling.curves import id_shares, miss_curves
from optplan.profiling.layout import Layout
from optplan.profiling.reuse import ReuseCounter
from optplan.profiling.sample_files import open_samples

_TRACKED_ROWS = 2**21  # over all tables
_TRACKED_ROWS_PER_TABLE = (2**12, 2**18)
_FEWEST_IDS = 1000  # below this, a curve would be mostly noise


class Profiler:
    """Takes samples in the order in which training sees them. How they are cut into batches does not matter.

    Args:
        modulo: Whether to take each id modulo its table's rows, as a model with hashed ids does, or the names of the
            tables for which to do so. Raw ids are always taken as they are.
    """

    def __init__(self, tables: Iterable[Table], *, modulo: bool | Collection[str] = False) -> None:
        self._tables = sorted_tables(tables)
        self._names = {table.name for table in self._tables}
        self._wrapped = set(modulo) if is_list(modulo) else self._names if modulo else set()  # type: ignore[arg-type]
        self._features = dict.fromkeys(feature for table in self._tables for feature in table.feature_names)
        self._most_tracked = int(np.clip(_TRACKED_ROWS // len(self._tables), *_TRACKED_ROWS_PER_TABLE))
        self._counters: dict[str, ReuseCounter] = {}
        self._ids: Counter[str] = Counter()
        self._bags: Counter[str] = Counter()

    def add(self, batch: Mapping[str, ArrayLike | tuple[ArrayLike, ArrayLike]] | KeyedJagged) -> None:
        """Counts a batch. One that is refused is not counted at all.

        A batch maps each feature to a tuple of its ids and the length of each bag, or to an array with a row for each
        bag, in which -1 is padding. Or it is a `KeyedJaggedTensor` on any device, whose other keys are ignored.
        """
        self._count(bags_of(batch, self._features), self._wrapped)

    def read(
        self,
        *paths: FilePath,
        format: str | None = None,
        columns: Sequence[str] | str | None = None,
        hex: bool = False,
        bag_separator: str | None = None,
    ) -> None:
        """Streams Parquet, CSV and NumPy files, or folders of them.

        Args:
            format: "criteo" for Criteo's click logs, whose ids are hexadecimal and are taken modulo the rows.
            columns: The names of all the columns or arrays, in order, in place of any that a file has.
            hex: Whether the ids in text are hexadecimal.
            bag_separator: What separates the ids in a cell, besides `|`, `,`, `;` and a space.
        """
        layout = Layout.of(format, columns, hex, bag_separator)
        for name, chunks in open_samples(paths, self._features, layout):
            try:
                for chunk in chunks:
                    self._count(bags_of(chunk, self._features), self._names if layout.is_criteo else self._wrapped)
            except InvalidInput as error:
                raise InvalidInput(f"{name}: {error}") from None

    def profile(self) -> Profile:
        """Returns the profile of all the samples so far, and warns of features and tables that have too few."""
        return whole_profile(self._tables, self.table_profiles())

    def table_profiles(self) -> list[TableProfile]:
        """Returns the profile of each table that has samples, without warnings."""
        seen = [table for table in self._tables if any(self._bags[feature] for feature in table.feature_names)]
        return [self._profile_of(table) for table in seen]

    def _count(self, bags: Mapping[str, Bags], wrapped: Collection[str]) -> None:
        tables = [table for table in self._tables if bags.keys() & table.feature_names]
        streams = [_stream(table, bags, modulo=table.name in wrapped) for table in tables]
        for feature, (ids, lengths) in bags.items():
            self._ids[feature] += len(ids)
            self._bags[feature] += len(lengths)
        for table, ids in zip(tables, streams, strict=True):
            if table.name not in self._counters:
                self._counters[table.name] = ReuseCounter(RAW_ROWS if table.is_raw else table.rows, self._most_tracked)
            self._counters[table.name].add(ids)

    def _profile_of(self, table: Table) -> TableProfile:
        factors = {name: self._ids[name] / self._bags[name] for name in table.feature_names if self._bags[name]}
        counter = self._counters[table.name]
        counter.count_pending()
        if counter.ids < _FEWEST_IDS:
            return TableProfile(table.name, counter.rows, pooling_factors=factors)
        if table.is_raw:  # a hash spreads its ids over the row shards
            return TableProfile(table.name, RAW_ROWS, pooling_factors=factors, miss_curves=miss_curves(counter, most=1))
        edges, shares = id_shares(counter)
        curves = miss_curves(counter)
        return TableProfile(
            table.name, table.rows, pooling_factors=factors, miss_curves=curves, row_edges=edges, id_shares=shares
        )


def whole_profile(tables: Sequence[Table], profiles: Sequence[TableProfile]) -> Profile:
    """Joins the profiles of some of these tables, and warns of the features and tables that have too few samples."""
    features = dict.fromkeys(feature for table in tables for feature in table.feature_names)
    if not profiles:
        raise InvalidInput(f"there are no samples to profile of any feature, such as {list(features)[:8]}")
    measured = {feature for table in profiles for feature in table.pooling_factors}
    if absent := [feature for feature in features if feature not in measured]:
        _warn("have no samples, and keep their pooling factors", "features", absent)
    if thin := [table.name for table in profiles if not table.miss_curves]:
        _warn(f"have under {_FEWEST_IDS:,} ids, too few for a miss-rate curve", "tables", thin)
    return Profile(profiles)


def save_profile(profile: Profile, path: FilePath) -> None:
    """Writes JSON with a line for each table, whole or not at all. `Profile.load` reads it."""
    content = profile.to_dict()
    tables = ",\n".join(map(json.dumps, content["tables"]))
    with atomic_writer(path) as file:
        file.write(f'{{"format_version": {content["format_version"]}, "tables": [\n{tables}\n]}}\n')


def _stream(table: Table, bags: Mapping[str, Bags], modulo: bool) -> Ints:
    """Interleaves a table's features sample by sample, so that any stretch of its ids has its share of each."""
    features = [feature for feature in table.feature_names if feature in bags]
    ids = np.concatenate([_rows(table, feature, bags[feature].ids, modulo) for feature in features])
    if len(features) == 1:
        return ids
    return ids[np.argsort(np.concatenate([_positions(bags[feature].lengths) for feature in features]), kind="stable")]


def _rows(table: Table, feature: str, ids: Any, modulo: bool) -> Ints:
    wide = ids.astype(np.uint64 if ids.dtype.kind == "u" else np.int64)
    if table.is_raw:
        return _hashed(wide.view(np.uint64))
    if modulo:
        return (wide % table.rows).astype(np.int64)
    if len(ids) and not 0 <= wide.min() <= wide.max() < table.rows:
        raise InvalidInput(
            f"feature {feature!r} has the id {wide[(wide < 0) | (wide >= table.rows)][0]}, but table "
            f"{table.name!r} has {table.rows:,} rows; if the model wraps ids around, pass modulo=True (--modulo), "
            'and if it maps them to rows, give the table ids="raw"'
        )
    return wide.astype(np.int64, copy=False)


def _hashed(ids: NDArray[np.uint64]) -> Ints:
    """Folds raw ids into `RAW_ROWS`, by SplitMix64's finaliser. Among a billion, one in a thousand meets another."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        ids = (ids ^ ids >> np.uint64(shift)) * np.uint64(multiplier)
    return ((ids ^ ids >> np.uint64(31)) % np.uint64(RAW_ROWS)).astype(np.int64)


def _positions(lengths: Ints) -> Floats:
    """Returns, for each id, the position of its bag as a fraction of the batch."""
    return np.repeat(np.arange(len(lengths)) / max(len(lengths), 1), lengths)


def _warn(problem: str, noun: str, names: list[str]) -> None:
    listed = ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
    warnings.warn(f"these {noun} {problem}: {listed}", stacklevel=4)
