"""An embedding table and the traffic that it sees."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from optplan.models.common import limits
from optplan.models.common.enums import DataType, Pooling
from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import choice, flag, freeze, is_list, number, one_or_many, text, whole_number

DEFAULT_MODULE = "embeddings"


@dataclass(frozen=True, init=False)
class Table:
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
    """

    name: str
    rows: int
    dim: int
    pooling_factors: tuple[float, ...]
    num_poolings: tuple[float, ...]
    batch_sizes: tuple[int, ...] | None
    feature_names: tuple[str, ...]
    pooling: Pooling
    dtype: DataType
    weighted: bool
    module: str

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
    ) -> None:
        freeze(self, name=text("a table's name", name))
        try:
            freeze(
                self,
                rows=whole_number("rows", rows, 1, limits.MAX_ROWS),
                dim=whole_number("dim", dim, 1, limits.MAX_DIM),
                pooling=choice("pooling", pooling, Pooling),
                dtype=choice("dtype", dtype, DataType),
                weighted=flag("weighted", weighted),
                module=text("module", module),
            )
            self._set_features(
                pooling_factors=1.0 if pooling_factors is None else pooling_factors,
                num_poolings=1.0 if num_poolings is None else num_poolings,
                batch_sizes=batch_sizes,
                feature_names=feature_names,
            )
            if self.weighted and self.is_sequence:
                raise InvalidInput("weighted needs sum or mean pooling; a sequence table takes no weights")
        except InvalidInput as error:
            raise InvalidInput(f"table {name!r}: {error}") from None

    @property
    def is_sequence(self) -> bool:
        return self.pooling is Pooling.NONE

    def feature_batch_sizes(self, batch_size: int) -> tuple[int, ...]:
        """Samples per rank for each feature, in a job with this batch size."""
        return self.batch_sizes or (batch_size,) * len(self.feature_names)

    def _set_features(self, **given: Any) -> None:
        lists = {field: one_or_many(field, value) for field, value in given.items() if is_list(value)}
        if len({len(values) for values in lists.values()}) > 1:
            counts = ", ".join(f"{field} has {len(values)}" for field, values in lists.items())
            raise InvalidInput(f"each feature needs one value, but {counts}")
        count = max(map(len, lists.values()), default=1)
        whole_number("the number of features", count, 1, limits.MAX_FEATURES_PER_TABLE)
        values = {field: [value] * count for field, value in given.items() if value is not None} | lists

        default_names = [self.name] if count == 1 else [f"{self.name}_{index}" for index in range(count)]
        names = tuple(text("feature_names", name) for name in values.get("feature_names", default_names))
        if len(set(names)) < count:
            raise InvalidInput(f"feature_names repeats a name: {list(names)}")
        sizes = tuple(whole_number("batch_sizes", v, 1, limits.MAX_BATCH_SIZE) for v in values.get("batch_sizes", ()))
        freeze(self, feature_names=names, batch_sizes=sizes or None)
        for field in ("pooling_factors", "num_poolings"):
            freeze(self, **{field: tuple(number(field, v, 0, limits.MAX_POOLING_FACTOR) for v in values[field])})
