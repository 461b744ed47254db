"""What each unit of work costs on some hardware, as `optplan calibrate` measured it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from optplan.models.common.checked import Checked
from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.limits import MAX_DIM
from optplan.models.common.units import Amount, parse_bytes
from optplan.models.common.validation import check_keys, format_version, mapping, number, whole_number

FORMAT_VERSION = 1

_LOOKUP = ("lookups", "features", "vectors", "ids", "id_bytes", "cold_ids", "cold_bytes", "output_values")
_EXCHANGE = ("collectives", "blocks", "features", "link", "output_values")
_UPDATE = ("shards", "id_values", "rows", "row_values", "cold_rows", "cold_row_values")
# FBGEMM's row-wise Adagrad has a generated kernel for FP32 tables of one feature, and a plain loop for the rest.
_ROWWISE_UPDATE = ("shards", *(f"{path}_{unit}" for path in ("kernel", "loop") for unit in _UPDATE[1:]))

ACTIVITIES: dict[str, tuple[str, ...]] = {
    "read_batch": ("steps", "own_features", "own_bags", "own_ids"),
    "split_ids": ("collectives", "blocks", "bags", "block_ids", "sequence_ids"),
    "send_ids": ("collectives", "features", "bags", "ids", "weighted_ids", "id_link"),
    "lookup": (*_LOOKUP, "weighted_ids", "mean_values"),
    "quant_lookup": _LOOKUP,
    "dense_lookup": ("collectives", "half_table_values"),
    "hand_over": ("collectives", "features"),
    "send_vectors": (*_EXCHANGE, "own_values", "joined_values"),
    "send_sums": (*_EXCHANGE, "sequence_values"),
    "send_gradients": (*_EXCHANGE, "own_values", "joined_values"),
    "spread_gradients": (*_EXCHANGE, "sequence_values"),
    "all_reduce": ("collectives", "features", "output_values", "table_link"),
    "group_gradients": ("lookups", "features", "vectors", "ids", "cold_ids", "weighted_ids", "output_values"),
    "fused_fp16": ("half_id_values", "half_row_values"),
    "fused_sgd": _UPDATE,
    "fused_adagrad": _UPDATE,
    "fused_rowwise_adagrad": _ROWWISE_UPDATE,
    "fused_adam": _UPDATE,
    "dense_gradients": ("collectives", "vectors", "ids", "id_values", "cold_bytes", "half_table_values"),
    **{f"dense_{optimizer}": ("shards", "table_rows", "table_values", "row_values") for optimizer in Optimizer},
}
"""The parts of a step, each with the units of work that it is charged for. `calibrated_time` counts the units."""

_MOST_NANOSECONDS = 1e12


@dataclass(frozen=True, init=False)
class Calibration(Checked):
    """The `[topology.calibration]` section of a machine file.

    Args:
        cache: The size of table at which half of the lookups miss the processor's caches.
        widest_in_loop: Up to this width, the runtime prefers row-wise Adagrad's plain loop to its kernel.
        costs: Nanoseconds, by activity and unit of work. There must be one for each in `ACTIVITIES`.
    """

    cache: int
    widest_in_loop: Annotated[int, whole_number, 0, MAX_DIM]
    costs: Mapping[str, Mapping[str, float]]

    def __init__(self, cache: Amount, widest_in_loop: int, costs: Mapping[str, Mapping[str, float]]) -> None:
        checked = {
            activity: {
                unit: number(f"costs.{activity}.{unit}", cost, 0, _MOST_NANOSECONDS)
                for unit, cost in _exactly(f"costs.{activity}", by_unit, ACTIVITIES[activity]).items()
            }
            for activity, by_unit in _exactly("costs", costs, ACTIVITIES).items()
        }
        self._set(locals(), cache=max(1, parse_bytes("cache", cache)), costs=checked)

    def to_dict(self) -> dict[str, Any]:
        costs = {activity: dict(by_unit) for activity, by_unit in self.costs.items()}
        return {"format_version": FORMAT_VERSION, **vars(self), "costs": costs}

    @classmethod
    def from_dict(cls, section: object) -> "Calibration":
        with about("calibration"):
            if not isinstance(section, Mapping):
                raise InvalidInput(
                    "must be a section of a machine file; read one with Topology.load, or topology = in a job"
                )
            format_version(section.get("format_version"), FORMAT_VERSION)
            check_keys(section, ["format_version", *cls.__dataclass_fields__], cls.__dataclass_fields__)
            return cls(**{key: section[key] for key in cls.__dataclass_fields__})

    def __hash__(self) -> int:
        return hash((self.cache, *(cost for by_unit in self.costs.values() for cost in by_unit.values())))

    def __repr__(self) -> str:
        return f"<Calibration: {sum(map(len, self.costs.values()))} costs>"


def _exactly(field: str, given: object, keys: Collection[str]) -> dict[str, Any]:
    """Returns the values of just these keys, in their order. A cost that is missing would look free to a solver."""
    values = mapping(field, given)
    with about(field):
        check_keys(values, keys, required=keys)
    return {key: values[key] for key in keys}
