"""Infers each table's data type and the optimizer, which a log does not name, from the sizes that it prints."""

from collections import Counter
from typing import NamedTuple

from optplan.audit.logged_table import GIB, LoggedTable
from optplan.audit.planner_log import PlannerLog
from optplan.models.common.enums import ComputeKernel, DataType, Optimizer, ShardingType
from optplan.models.costs.memory import STATES_PER_WEIGHT
from optplan.models.costs.shard_batch import ID_BYTES
from optplan.models.inputs.constraints import DEFAULT_CACHE_LOAD_FACTOR
from optplan.models.inputs.job import DEFAULT_OPTIMIZER

_ROUNDING = GIB / 1000
_MOST_COPIES_OF_IDS = 10  # that any of TorchRec's pipelines keeps
_MOST_BYTES_PER_ROW = 24  # of a column shard, for row-wise state and a cache's index
_FLOAT_TYPES = (DataType.FP32, DataType.FP16)
_BY_STATES_PER_WEIGHT = {1: Optimizer.ADAGRAD, 2: Optimizer.ADAM}


class _Hypothesis(NamedTuple):
    """Holds what follows if the log's storage counts this many values of optimizer state for each weight."""

    states: int
    shown: list[DataType | None]
    usual: DataType  # of the tables whose storage shows no type
    unexplained_tables: int
    output_error: float

    @property
    def doubt(self) -> tuple[int, float, int]:
        """Orders hypotheses by how well they explain the storage, then the outputs, then by how few types they mix."""
        return self.unexplained_tables, self.output_error, sum(dtype not in (None, self.usual) for dtype in self.shown)


def optimizer_and_types(log: PlannerLog, given: Optimizer | None, notes: list[str]) -> tuple[Optimizer, list[DataType]]:
    """Returns the optimizer, which is `given` if there is one, and each table's type. `notes` gets each assumption."""
    printed = _printed_optimizer(log)
    # TorchRec counts no state for an optimizer that is set through `fused_params`.
    possible = [printed] if printed else [given, Optimizer.SGD] if given else list(Optimizer)
    hypotheses = [_hypothesis(log, states) for states in dict.fromkeys(map(STATES_PER_WEIGHT.__getitem__, possible))]
    best = min(hypotheses, key=lambda hypothesis: hypothesis.doubt)
    inferred = printed or _BY_STATES_PER_WEIGHT.get(best.states)
    if not given:
        notes.append(_optimizer_note(inferred))
    notes.append(_types_note(best))
    return given or inferred or DEFAULT_OPTIMIZER, [dtype or best.usual for dtype in best.shown]


def _printed_optimizer(log: PlannerLog) -> Optimizer | None:
    """Infers the optimizer from the ratio of its state to the weights, which TorchRec prints from 1.8 on."""
    weights, state = (sum(log.amounts(f"Compute Kernels {part}")) for part in ("Embedding Weights", "Optimizer State"))
    if weights < 10 * _ROUNDING:
        return None
    if state > weights / 2:
        return Optimizer.ADAM if state > 1.5 * weights else Optimizer.ADAGRAD
    return Optimizer.ROWWISE_ADAGRAD if state else Optimizer.SGD


def _hypothesis(log: PlannerLog, states: int) -> _Hypothesis:
    """FP16 with Adagrad's state takes as much storage as FP32 with none, but its outputs are half the size."""
    shown, explained = zip(*(_type_by_storage(table, log, states) for table in log.tables), strict=True)
    elements = [_output_elements(table, log) for table in log.tables]

    def output_error(usual: DataType) -> float:
        expected = sum(count * (dtype or usual).bits / 8 for count, dtype in zip(elements, shown, strict=True))
        return round(abs(expected / log.output_bytes - 1), 1) if log.output_bytes else 0.0

    usual = min(_FLOAT_TYPES, key=lambda dtype: (output_error(dtype), -shown.count(dtype)))
    return _Hypothesis(states, list(shown), usual, explained.count(False), output_error(usual))


def _type_by_storage(table: LoggedTable, log: PlannerLog, states: int) -> tuple[DataType | None, bool]:
    """Returns a table's type, or `None` if its buffers are too large to tell, and whether it explains the storage."""
    if table.kernel is ComputeKernel.QUANT:
        return DataType.INT8, True
    if (stored := table.stored_bytes) is None:
        return None, True
    copies: float = log.world_size if table.sharding_type is ShardingType.DATA_PARALLEL else 1
    if table.kernel is ComputeKernel.FUSED_UVM_CACHING:
        copies += table.cache_load_factor or DEFAULT_CACHE_LOAD_FACTOR
    as_fp32 = 4 * table.rows * table.dim * (1 + states) * copies
    samples = max(table.batch_sizes or [log.batch_size]) * log.world_size
    vectors = table.ids_per_sample if table.is_sequence else table.num_poolings_sum
    buffers = samples * (_MOST_COPIES_OF_IDS * ID_BYTES * table.ids_per_sample + 4 * vectors * table.width)
    row_state = _MOST_BYTES_PER_ROW * table.rows * (table.dim // table.width) * copies
    overhead = buffers * len(table.ranks) + row_state + _ROUNDING
    explained = any(-_ROUNDING <= stored - size <= overhead for size in (as_fp32, as_fp32 / 2))
    if stored < as_fp32 - _ROUNDING:
        return DataType.FP16, explained
    return (DataType.FP32 if stored > as_fp32 / 2 + overhead else None), explained


def _output_elements(table: LoggedTable, log: PlannerLog) -> float:
    """Counts the numbers that all of a table's shards put out in a step. Each row shard puts out a whole bag's sum."""
    sizes = table.batch_sizes or [log.batch_size]
    samples = sum(sizes) / len(sizes) * log.world_size
    if table.is_sequence:
        return samples * table.ids_per_sample * table.dim
    row_shards = len(table.ranks) / max(table.dim // table.width, 1) if table.sharding_type.splits_rows else 1
    return samples * min(table.num_poolings_sum, table.ids_per_sample) * table.dim * row_shards


def _optimizer_note(inferred: Optimizer | None) -> str:
    if inferred is None:
        return f"The log does not show the optimizer, so it is taken to be {DEFAULT_OPTIMIZER}."
    if inferred is Optimizer.SGD:
        return "The log counts no optimizer state, so the optimizer is taken to be sgd; it omits `fused_params`."
    return f"By the size of its state, the optimizer is {inferred}."


def _types_note(hypothesis: _Hypothesis) -> str:
    found, unknown = Counter(filter(None, hypothesis.shown)), hypothesis.shown.count(None)
    counts = ", ".join(f"{count:,} are {dtype}" for dtype, count in found.most_common())
    rest = f"the other {unknown:,} are" if found else "all are"
    parts = [f"by their storage, {counts}"] if found else []
    if unknown:
        parts.append(f"{rest} taken to be {hypothesis.usual}")
    return f"The log does not give the tables' types: {'; '.join(parts)}."
