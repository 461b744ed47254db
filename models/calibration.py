"""What each unit of work costs on some hardware, as `optplan calibrate` measured it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from optplan.models.enums import Optimizer
from optplan.models.errors import InvalidInput
from optplan.models.units import Amount, parse_bytes
from optplan.models.validation import freeze, number, suggestion, whole_number

FORMAT_VERSION = 1

_LOOKUP = ("lookups", "features", "bags", "ids", "id_bytes", "cold_ids", "cold_bytes", "output_values")
_EXCHANGE = ("collectives", "blocks", "features", "link", "output_values")
_UPDATE = (
    "shards",
    "id_values",
    "rows",
    "row_values",
    "cold_rows",
    "cold_row_values",
    "half_id_values",
    "half_row_values",
)

ACTIVITIES: dict[str, tuple[str, ...]] = {
    "read_batch": ("steps", "own_features", "own_bags", "own_ids"),
    "split_ids": ("collectives", "blocks", "bags", "block_ids"),
    "send_ids": ("collectives", "features", "bags", "ids", "weighted_ids", "id_link"),
    "lookup": (*_LOOKUP, "weighted_ids"),
    "quant_lookup": _LOOKUP,
    "dense_lookup": ("collectives", "half_table_values"),
    "send_vectors": (*_EXCHANGE, "own_values", "joined_values"),
    "send_sums": (*_EXCHANGE, "sequence_values"),
    "return_outputs": ("steps", "own_features", "own_values", "mean_values"),
    "send_gradients": (*_EXCHANGE, "own_values", "joined_values"),
    "spread_gradients": (*_EXCHANGE, "sequence_values"),
    "all_reduce": ("collectives", "features", "output_values", "table_link"),
    "group_gradients": ("lookups", "bags", "ids", "cold_ids", "weighted_ids", "output_values"),
    **{f"fused_{optimizer}": _UPDATE for optimizer in Optimizer},
    "shared_rowwise_adagrad": ("shared_id_values", "shared_row_values"),
    "dense_gradients": ("collectives", "bags", "ids", "id_values", "cold_bytes", "half_table_values"),
    **{f"dense_{optimizer}": ("shards", "table_rows", "table_values", "row_values") for optimizer in Optimizer},
}
"""The parts of a step, each with the units of work that it is charged for. `calibrated_time` counts the units."""

_MOST_NANOSECONDS = 1e12


@dataclass(frozen=True, init=False)
class Calibration:
    """The `[topology.calibration]` section of a machine file.

    Args:
        cache: The size of table at which half of the lookups miss the processor's caches.
        costs: Nanoseconds, by activity and unit of work. There must be one for each in `ACTIVITIES`.
    """

    cache: int
    costs: Mapping[str, Mapping[str, float]]

    def __init__(self, cache: Amount, costs: Mapping[str, Mapping[str, float]]) -> None:
        checked = {}
        for activity, given in _exactly("costs", costs, ACTIVITIES).items():
            by_unit = _exactly(f"costs.{activity}", given, ACTIVITIES[activity])
            checked[activity] = {
                unit: number(f"costs.{activity}.{unit}", cost, 0, _MOST_NANOSECONDS) for unit, cost in by_unit.items()
            }
        freeze(self, cache=max(1, parse_bytes("cache", cache)), costs=checked)

    def to_dict(self) -> dict[str, Any]:
        costs = {activity: dict(by_unit) for activity, by_unit in self.costs.items()}
        return {"format_version": FORMAT_VERSION, "cache": self.cache, "costs": costs}

    @classmethod
    def from_dict(cls, section: object) -> "Calibration":
        try:
            if not isinstance(section, Mapping):
                raise InvalidInput(
                    "must be a section of a machine file; read one with Topology.load, or topology = in a job"
                )
            version = whole_number("format_version", section.get("format_version"), 1, 2**31)
            if version > FORMAT_VERSION:
                raise InvalidInput(
                    f"has format_version {version}, and this optplan reads up to {FORMAT_VERSION}; upgrade it"
                )
            values = _exactly("the section", section, ["format_version", "cache", "costs"])
            return cls(values["cache"], values["costs"])
        except InvalidInput as error:
            raise InvalidInput(f"calibration: {error}") from None

    def __hash__(self) -> int:
        return hash((self.cache, *(cost for by_unit in self.costs.values() for cost in by_unit.values())))

    def __repr__(self) -> str:
        return f"<Calibration: {sum(map(len, self.costs.values()))} costs>"


def _exactly(field: str, given: object, keys: Iterable[str]) -> dict[str, Any]:
    """The values of these keys, in their order. A cost that is missing would look free to a solver."""
    keys = list(keys)
    if not isinstance(given, Mapping):
        raise InvalidInput(f"{field} must have the keys {', '.join(keys)}, and not be {given!r:.40}")
    if unknown := [key for key in given if key not in keys]:
        raise InvalidInput(f"{field} has an unknown key {unknown[0]!r}; {suggestion(unknown[0], keys)}")
    if missing := [key for key in keys if key not in given]:
        raise InvalidInput(f"{field} lacks {missing[0]}; the file may be cut short")
    return {key: given[key] for key in keys}
