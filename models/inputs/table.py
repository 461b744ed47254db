"""An embedding table and the traffic that it sees."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from optplan.models.common import limits
from optplan.models.common.checked import Checked
from optplan.models.common.enums import DataType, Ids, Optimizer, Pooling
from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.validation import is_list, number, one_or_many, whole_number

Rows = Annotated[int, whole_number, 1, limits.MAX_ROWS]
Width = Annotated[int, whole_number, 1, limits.MAX_DIM]
BatchSize = Annotated[int, whole_number, 1, limits.MAX_BATCH_SIZE]
PoolingFactor = Annotated[float, number, 0, limits.MAX_POOLING_FACTOR]

DEFAULT_MODULE = "embeddings"


@dataclass(frozen=True, init=False)
class Table(Checked):
    """An embedding table of `rows` x `dim`, looked up by one or more features.

    The first four keywords hold one value per feature; a bare value stands for every feature.

    Args:
        pooling_factors: The mean number of ids in a bag. Default 1.
        num_poolings: The number of bags in a sample. Default 1.
        batch_sizes: Samples per rank, where that differs from the job's batch size.
        feature_names: By default the table's name, or `name_0`, `name_1`, ... for several features.
        pooling: "sum", "mean", or "none" for a sequence table.
        dtype: "fp32" or "fp16"; for inference also "int8" or "int4".
        weighted: Whether each id comes with a weight.
        module: Tables of one module and sharding type share a collective.
        optimizer: The table's own, where that is not the job's.
        compact: For a sequence table: its features come as their distinct rows and an index into those.
        ids: "rows" if ids count the rows from 0. With "raw" an id is any int64, and `rows` is the table's capacity.
    """

    name: str
    rows: Rows
    dim: Width
    pooling_factors: tuple[PoolingFactor, ...]
    num_poolings: tuple[PoolingFactor, ...]
    batch_sizes: tuple[BatchSize, ...] | None
    feature_names: tuple[str, ...]
    pooling: Pooling
    dtype: DataType
    weighted: bool
    module: str
    optimizer: Optimizer | None
    compact: bool
    ids: Ids

    def __init__(
        self,
        name: str,
        rows: int,
        dim: int,
        *,
        pooling_factors: Iterable[float] | float | None = None,
        num_poolings: Iterable[float] | float | None = None,
        batch_sizes: Iterable[int] | int | None = None,
        feature_names: Iterable[str] | str | None = None,
        pooling: Pooling | str = Pooling.SUM,
        dtype: DataType | str = DataType.FP32,
        weighted: bool = False,
        module: str = DEFAULT_MODULE,
        optimizer: Optimizer | str | None = None,
        compact: bool = False,
        ids: Ids | str = Ids.ROWS,
    ) -> None:
        with about(f"table {name!r}"):
            features = _for_each_feature(
                name,
                pooling_factors=1.0 if pooling_factors is None else pooling_factors,
                num_poolings=1.0 if num_poolings is None else num_poolings,
                batch_sizes=batch_sizes,
                feature_names=feature_names,
            )
            self._set(locals(), **features)
            if len(set(self.feature_names)) < len(self.feature_names):
                raise InvalidInput(f"feature_names repeats a name: {list(self.feature_names)}")
            if self.weighted and self.is_sequence:
                raise InvalidInput("weighted needs sum or mean pooling; a sequence table takes no weights")
            if self.compact and not self.is_sequence:
                raise InvalidInput(f'compact is for a sequence table, whose pooling is "none", not "{self.pooling}"')

    @property
    def is_sequence(self) -> bool:
        return self.pooling is Pooling.NONE

    @property
    def is_raw(self) -> bool:
        return self.ids is Ids.RAW

    @property
    def id_range(self) -> range:
        """The ids that the table takes."""
        return range(-(2**63), 2**63) if self.is_raw else range(self.rows)

    def feature_batch_sizes(self, batch_size: int) -> tuple[int, ...]:
        """Returns each feature's samples per rank, in a job with this batch size."""
        return self.batch_sizes or (batch_size,) * len(self.feature_names)


def _for_each_feature(table: str, **given: Any) -> dict[str, list[Any]]:
    """Repeats each bare value as often as the lists have features, and names the features if they have no names."""
    lists = {field: one_or_many(field, value) for field, value in given.items() if is_list(value)}
    count = max(map(len, lists.values()), default=1)
    if any(len(values) != count for values in lists.values()):
        counts = ", ".join(f"{field} has {len(values)}" for field, values in lists.items())
        raise InvalidInput(f"each feature needs one value, but {counts}")
    whole_number("the number of features", count, 1, limits.MAX_FEATURES_PER_TABLE)
    names = [table] if count == 1 else [f"{table}_{index}" for index in range(count)]
    repeated = {field: [value] * count for field, value in given.items() if value is not None}
    return {"feature_names": names} | repeated | lists
