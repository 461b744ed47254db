"""Builds a profile from batches, one after another."""

import json
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optplan.files.atomic import atomic_writer
from optplan.models.common.arrays import Floats, Ints
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.common.validation import suggestion
from optplan.models.inputs.job import sorted_tables
from optplan.models.inputs.profile import Profile, TableProfile
from optplan.models.inputs.table import Table
from optplan.profiling.chunks import Jagged, from_padded, whole_numbers
from optplan.profiling.curves import id_shares, miss_curves
from optplan.profiling.reuse import ReuseCounter
from optplan.profiling.sample_files import open_samples

_TRACKED_ROWS = 2**21  # over all tables
_TRACKED_ROWS_PER_TABLE = (2**12, 2**18)
_FEWEST_IDS = 1000  # below this, a curve would be mostly noise


class Profiler:
    """Takes samples in the order in which training sees them. How they are cut into batches does not matter.

    Args:
        modulo: Whether to take each id modulo its table's rows, as a model with hashed ids does.
    """

    def __init__(self, tables: Iterable[Table], *, modulo: bool = False) -> None:
        self._tables = sorted_tables(tables)
        self._modulo = modulo
        self._features = dict.fromkeys(feature for table in self._tables for feature in table.feature_names)
        self._most_tracked = int(np.clip(_TRACKED_ROWS // len(self._tables), *_TRACKED_ROWS_PER_TABLE))
        self._counters: dict[str, ReuseCounter] = {}
        self._ids: Counter[str] = Counter()
        self._bags: Counter[str] = Counter()

    def add(self, batch: Mapping[str, ArrayLike | tuple[ArrayLike, ArrayLike]]) -> None:
        """Counts a batch, which maps each feature to a tuple of ids and bag lengths, or an array with a row a bag.

        In an array, -1 is padding. A batch that is refused is not counted at all.
        """
        if not isinstance(batch, Mapping):
            raise InvalidInput(f"a batch must map the name of each feature to its ids, not be a {type(batch).__name__}")
        for feature in batch:
            if feature not in self._features:
                raise InvalidInput(f"no table has the feature {feature!r}; {suggestion(feature, self._features)}")
        bags = {feature: _checked(feature, given) for feature, given in batch.items()}
        streams = [(table, self._stream(table, bags)) for table in self._tables if bags.keys() & table.feature_names]
        for feature, (ids, lengths) in bags.items():
            self._ids[feature] += len(ids)
            self._bags[feature] += len(lengths)
        for table, ids in streams:
            if table.name not in self._counters:
                self._counters[table.name] = ReuseCounter(table.rows, self._most_tracked)
            self._counters[table.name].add(ids)

    def read(self, *paths: FilePath) -> None:
        """Streams Parquet, CSV and NumPy files, or folders of them."""
        for name, chunks in open_samples(paths, self._features):
            try:
                for chunk in chunks:
                    self.add(chunk)
            except InvalidInput as error:
                raise InvalidInput(f"{name}: {error}") from None

    def profile(self) -> Profile:
        """Returns the profile of all the samples so far, and warns of features and tables that have too few."""
        seen = [table for table in self._tables if any(self._bags[feature] for feature in table.feature_names)]
        if not seen:
            raise InvalidInput("there are no samples to profile")
        if absent := [feature for feature in self._features if not self._bags[feature]]:
            _warn("have no samples, and keep their pooling factors", "features", absent)
        profiles = [self._profile_of(table) for table in seen]
        if thin := [table.name for table in profiles if not table.miss_curves]:
            _warn(f"have under {_FEWEST_IDS:,} ids, too few for a miss-rate curve", "tables", thin)
        return Profile(profiles)

    def _profile_of(self, table: Table) -> TableProfile:
        factors = {name: self._ids[name] / self._bags[name] for name in table.feature_names if self._bags[name]}
        counter = self._counters[table.name]
        counter.count_pending()
        if counter.ids < _FEWEST_IDS:
            return TableProfile(table.name, table.rows, pooling_factors=factors)
        edges, shares = id_shares(counter)
        curves = miss_curves(counter)
        return TableProfile(
            table.name, table.rows, pooling_factors=factors, miss_curves=curves, row_edges=edges, id_shares=shares
        )

    def _stream(self, table: Table, bags: Mapping[str, tuple[Any, Ints]]) -> Ints:
        """Interleaves a table's features sample by sample, so that any stretch of its ids has its share of each."""
        features = [feature for feature in table.feature_names if feature in bags]
        ids = np.concatenate([self._rows(table, feature, bags[feature][0]) for feature in features])
        if len(features) == 1:
            return ids
        return ids[np.argsort(np.concatenate([_positions(bags[feature][1]) for feature in features]), kind="stable")]

    def _rows(self, table: Table, feature: str, ids: Any) -> Ints:
        wide = ids.astype(np.uint64 if ids.dtype.kind == "u" else np.int64)
        if self._modulo:
            return (wide % table.rows).astype(np.int64)
        if len(ids) and not 0 <= wide.min() <= wide.max() < table.rows:
            raise InvalidInput(
                f"feature {feature!r} has the id {wide[(wide < 0) | (wide >= table.rows)][0]}, but table "
                f"{table.name!r} has {table.rows:,} rows; if the model wraps ids around, ask for modulo (--modulo)"
            )
        return wide.astype(np.int64, copy=False)


def save_profile(profile: Profile, path: FilePath) -> None:
    """Writes JSON with a line for each table, whole or not at all. `Profile.load` reads it."""
    content = profile.to_dict()
    tables = ",\n".join(map(json.dumps, content["tables"]))
    with atomic_writer(path) as file:
        file.write(f'{{"format_version": {content["format_version"]}, "tables": [\n{tables}\n]}}\n')


def _checked(feature: str, given: Any) -> tuple[Any, Ints]:
    what = f"the ids of feature {feature!r}"
    try:
        bags = Jagged(*given) if isinstance(given, tuple) else from_padded(what, given)
        ids = whole_numbers(what, bags.ids)
        lengths = whole_numbers(f"the lengths of feature {feature!r}", bags.lengths).astype(np.int64)
    except InvalidInput:
        raise
    except (TypeError, ValueError):
        raise InvalidInput(f"feature {feature!r} needs a rectangular array, or a tuple of ids and lengths") from None
    if ids.ndim != 1 or lengths.ndim != 1 or ((lengths < 0) | (lengths > len(ids))).any() or lengths.sum() != len(ids):
        raise InvalidInput(
            f"the lengths of feature {feature!r} must be a flat list that adds up to its {ids.size:,} ids"
        )
    return ids, lengths


def _positions(lengths: Ints) -> Floats:
    """Returns, for each id, the position of its bag as a fraction of the batch."""
    return np.repeat(np.arange(len(lengths)) / max(len(lengths), 1), lengths)


def _warn(problem: str, noun: str, names: list[str]) -> None:
    listed = ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
    warnings.warn(f"these {noun} {problem}: {listed}", stacklevel=3)
