"""The closed sets of names. Sharding types, kernels and optimizers have TorchRec's spellings."""

from enum import StrEnum


class ShardingType(StrEnum):
    TABLE_WISE = "table_wise"
    COLUMN_WISE = "column_wise"
    TABLE_COLUMN_WISE = "table_column_wise"
    ROW_WISE = "row_wise"
    TABLE_ROW_WISE = "table_row_wise"
    GRID_SHARD = "grid_shard"
    DATA_PARALLEL = "data_parallel"

    @property
    def splits_columns(self) -> bool:
        return self in (ShardingType.COLUMN_WISE, ShardingType.TABLE_COLUMN_WISE, ShardingType.GRID_SHARD)

    @property
    def splits_rows(self) -> bool:
        return self is ShardingType.ROW_WISE or self.fills_host

    @property
    def fills_host(self) -> bool:
        """Whether each block of columns is split by rows over the ranks of one host (or pod)."""
        return self in (ShardingType.TABLE_ROW_WISE, ShardingType.GRID_SHARD)

    @property
    def fills_world(self) -> bool:
        """Whether every rank holds a shard."""
        return self in (ShardingType.ROW_WISE, ShardingType.DATA_PARALLEL)


class ComputeKernel(StrEnum):
    DENSE = "dense"
    FUSED = "fused"
    FUSED_UVM = "fused_uvm"
    FUSED_UVM_CACHING = "fused_uvm_caching"
    KEY_VALUE = "key_value"
    QUANT = "quant"

    @property
    def is_managed(self) -> bool:
        """Whether the rows live in CUDA managed memory, on the host."""
        return self in (ComputeKernel.FUSED_UVM, ComputeKernel.FUSED_UVM_CACHING)

    @property
    def is_cached(self) -> bool:
        return self in (ComputeKernel.FUSED_UVM_CACHING, ComputeKernel.KEY_VALUE)

    @property
    def is_offloaded(self) -> bool:
        """Whether the rows live outside the fast memory."""
        return self.is_managed or self.is_cached


class Exchange(StrEnum):
    """What a shard's holder sends: an output for each bag or id, or a row for each distinct id of a rank's batch."""

    OUTPUTS = "outputs"
    DISTINCT_ROWS = "distinct_rows"


class Wire(StrEnum):
    """The type in which outputs and their gradients travel between ranks."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"


class Runtime(StrEnum):
    """What runs a plan: `shard` and `ShardedEmbeddings`, or TorchRec's `DistributedModelParallel`."""

    OPTPLAN = "optplan"
    TORCHREC = "torchrec"


class Optimizer(StrEnum):
    SGD = "sgd"
    ADAGRAD = "adagrad"
    ROWWISE_ADAGRAD = "rowwise_adagrad"
    ADAM = "adam"


class Ids(StrEnum):
    """What a table's ids are: the numbers of its rows, or any 64-bit numbers, which are given rows as they come."""

    ROWS = "rows"
    RAW = "raw"


class Pooling(StrEnum):
    SUM = "sum"
    MEAN = "mean"
    NONE = "none"


class DataType(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"
    INT4 = "int4"

    @property
    def bits(self) -> int:
        return {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}[self.value]

    @property
    def is_integer(self) -> bool:
        return self in (DataType.INT8, DataType.INT4)

    @property
    def width_multiple(self) -> int:
        """FBGEMM takes only widths that are a multiple of this, so others are padded."""
        return 8 if self is DataType.INT4 else 4


class Device(StrEnum):
    CUDA = "cuda"
    CPU = "cpu"


class Memory(StrEnum):
    HBM = "hbm"
    DDR = "ddr"
    SSD = "ssd"
