"""Reads one row of "Parameter Info", the list of tables in the statistics of TorchRec's planner."""

import re
from dataclasses import dataclass

from optplan.models.common.enums import ComputeKernel, ShardingType
from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_FEATURES_PER_TABLE, MAX_RANKS
from optplan.models.common.validation import choice, whole_number

GIB = 2**30  # what TorchRec calls a GB
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[+-]?\d+)?")
SHARDING_TYPES = {
    "TW": ShardingType.TABLE_WISE,
    "CW": ShardingType.COLUMN_WISE,
    "TWCW": ShardingType.TABLE_COLUMN_WISE,
    "RW": ShardingType.ROW_WISE,
    "TWRW": ShardingType.TABLE_ROW_WISE,
    "GS": ShardingType.GRID_SHARD,
    "DP": ShardingType.DATA_PARALLEL,
}

_TITLES_BEFORE_1_1 = {
    "Pooling Factor": "Sum Pooling Factor",
    "Num Poolings": "Sum Num Poolings",
    "Weighing": "Weighted",
}
_NEAREST_KERNELS = {  # for those of TorchRec's that optplan lacks
    "dram_virtual_table": ComputeKernel.KEY_VALUE,
    "ssd_virtual_table": ComputeKernel.KEY_VALUE,
    "dram_ssd_virtual_table": ComputeKernel.KEY_VALUE,
    "quant_uvm": ComputeKernel.QUANT,
    "quant_uvm_caching": ComputeKernel.QUANT,
    "fused_triton": ComputeKernel.FUSED,
}


@dataclass(frozen=True)
class LoggedTable:
    """Holds one row of "Parameter Info". Times and bytes are summed over its shards, and `ranks` is sorted."""

    fqn: str
    sharding_type: ShardingType
    kernel_name: str
    kernel: ComputeKernel
    total_ms: float
    rounded_ms: tuple[float, ...]  # forward compute and comms, backward compute and comms, prefetch
    stored_bytes: float | None  # None where the log leaves the weights out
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

    @property
    def is_virtual(self) -> bool:
        """A virtual table holds only the rows that it has seen, and `rows` is the size of its space of ids."""
        return self.kernel_name.endswith("_virtual_table")

    @property
    def has_default_pooling(self) -> bool:
        """TorchRec prints one id a bag both where it was told so and where it was told nothing."""
        return self.pooling_factor_sum == self.features


def logged_table(cells: dict[str, str]) -> LoggedTable:
    """Reads a row, given by the titles of its columns. Raises `KeyError` for a missing one, or else `ValueError`."""
    row = {_TITLES_BEFORE_1_1.get(title, title): cell for title, cell in cells.items()}
    total_ms, *rounded_ms = numbers_in(row["Perf (ms)"])
    dims = [int(dim) for dim in numbers_in(row["Emb Dim (CW Dim)"])]
    if not dims or not all(dims):
        raise InvalidInput("it has no dim")
    kernel_name, load_factor = row["Compute Kernel"], row.get("Cache Load Factor", "None")
    kernel = _NEAREST_KERNELS.get(kernel_name) or choice("compute kernel", kernel_name, ComputeKernel)
    features = whole_number("Features", int(row["Features"]), 1, MAX_FEATURES_PER_TABLE)
    lengths, bags = float(row["Sum Pooling Factor"]), float(row["Sum Num Poolings"])
    return LoggedTable(
        fqn=row["FQN"],
        sharding_type=SHARDING_TYPES[row["Sharding"]],
        kernel_name=kernel_name,
        kernel=kernel,
        total_ms=total_ms,
        rounded_ms=tuple(rounded_ms),
        stored_bytes=_stored_bytes(row, kernel),
        cache_load_factor=float(load_factor) if kernel.is_cached and load_factor != "None" else None,
        pooling_factor_sum=lengths,
        num_poolings_sum=bags,
        ids_per_sample=float(row.get("Num Indices", lengths * bags / features)),
        is_sequence=row["Output"] == "sequence",
        weighted=row["Weighted"] == "weighted",
        sharder=row.get("Sharder", ""),
        features=features,
        dim=dims[0],
        width=dims[-1],
        rows=int(row["Hash Size"]),
        ranks=_ranks(row["Ranks"]),
        batch_sizes=_batch_sizes(row.get("Batch Sizes", "n/a")),
    )


def numbers_in(text: str) -> list[float]:
    return [float(number) for number in NUMBER.findall(text)]


def _stored_bytes(row: dict[str, str], kernel: ComputeKernel) -> float | None:
    """TorchRec 0.5 prints no storage, none before 1.6 prints the SSD, and none counts a virtual table's rows."""
    amounts = numbers_in(next((cell for title, cell in row.items() if title.startswith("Storage")), ""))
    with_weights = amounts[2:] if kernel is ComputeKernel.KEY_VALUE else amounts
    return sum(amounts) * GIB if any(with_weights) else None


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
