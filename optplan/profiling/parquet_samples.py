"""Streams Parquet with a column for each feature: an id, a list of ids, or text as in a CSV file."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from optplan.models.common.errors import InvalidInput
from optplan.profiling.bag_parser import BagParser, warn_of_other_bases
from optplan.profiling.chunks import CHUNK_IDS, Chunk, Jagged, match_columns
from optplan.profiling.layout import Layout

_BUFFER_BYTES = 2**16  # for each column; unbuffered, a whole row group is read at once


def read_parquet(path: Path, features: Collection[str], layout: Layout) -> Iterator[Chunk]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise InvalidInput("reading Parquet needs pyarrow: in optplan's clone, pip install '.[parquet]'") from None
    with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        titles = file.schema_arrow.names
        places = match_columns(layout.titles(titles, features), features)
        columns = {feature: titles[index] for feature, index in places.items()}
        parsers = {feature: BagParser(feature, layout) for feature in columns}
        first_row = 1
        for group in range(file.num_row_groups):
            rows = _rows_per_chunk(file.metadata.row_group(group))
            for batch in file.iter_batches(rows, [group], list(columns.values()), use_threads=False):
                yield {
                    feature: _bags(batch.column(title), parsers[feature], first_row)
                    for feature, title in columns.items()
                }
                first_row += len(batch)
    warn_of_other_bases(path, parsers.values(), layout)


def _rows_per_chunk(group: Any) -> int:
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(1, CHUNK_IDS * group.num_rows // max(values, group.total_byte_size // 8, 1))


def _bags(column: Any, parser: BagParser, first_row: int) -> Jagged:
    from pyarrow import types

    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if types.is_string(column.type) or types.is_large_string(column.type):
        return parser.parse(column.fill_null("").to_pylist(), "row", range(first_row, first_row + len(column)))
    bag = np.arange(len(column))
    ids = column
    if hasattr(column, "value_lengths"):
        bag, ids = np.repeat(bag, column.value_lengths().fill_null(0).to_numpy()), column.flatten()
    present = ~ids.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    return Jagged(ids.filter(present).to_numpy(zero_copy_only=False), np.bincount(bag[present], minlength=len(column)))
