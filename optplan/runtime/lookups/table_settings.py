"""How single tables train, where that differs from the rest."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import Any

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import (
    choice,
    flag,
    freeze,
    instance,
    mapping,
    number,
    one_or_many,
    suggestion,
    whole_number,
)
from optplan.models.inputs.job import Job


class Eviction(StrEnum):
    LRU = "lru"
    LFU = "lfu"


def checked_learning_rate(value: object) -> float:
    return number("learning_rate", value, 0, 1e30)


def checked_eps(value: object) -> float:
    return number("eps", value, 1e-30, 1)  # at zero, a row without a gradient would become NaN


def checked_betas(value: Any) -> tuple[float, float]:
    betas = [number("betas", beta, 0, 1) for beta in one_or_many("betas", value)]
    if len(betas) != 2 or 1 in betas:
        raise InvalidInput(f"betas must be two numbers below 1, not {value!r}")
    return betas[0], betas[1]


@dataclass(frozen=True)
class TableSettings:
    """A table's own settings for training. A field that is `None` is left to other patterns, or to its default.

    Args:
        learning_rate: The table's own rate, in place of the module's. Backward steps a table that has either.
        weight_decay: Each step first multiplies the rows that it looked up by `1 - learning_rate * weight_decay`.
        frozen: Whether the table's weights and optimizer state stay as they are for good.
        eps: What Adagrad and Adam add to their denominators, in place of the module's or the optimizer's.
        betas: The decay rates of Adam's two moments, likewise.
        max_gradient: Clamps each value of the gradient of the table's outputs, once it is divided by the ranks.
        admit_after: A raw id gets a row in this many-th forward in training that has it. By default, in the first.
        evict: Which raw id loses its row to a new one: the least recently used, "lru", or the least often, "lfu".
        max_age: A raw id loses its row once this many steps have gone without it.
    """

    learning_rate: float | None = None
    weight_decay: float | None = None
    frozen: bool | None = None
    eps: float | None = None
    betas: tuple[float, float] | None = None
    max_gradient: float | None = None
    admit_after: int | None = None
    evict: str | None = None
    max_age: int | None = None

    def __post_init__(self) -> None:
        checks: dict[str, Callable[[Any], Any]] = {
            "learning_rate": checked_learning_rate,
            "weight_decay": lambda value: number("weight_decay", value, 0, 1e30),
            "frozen": lambda value: flag("frozen", value),
            "eps": checked_eps,
            "betas": checked_betas,
            "max_gradient": lambda value: number("max_gradient", value, 0, 1e30),
            "admit_after": lambda value: whole_number("admit_after", value, 1, 100_000),
            "evict": lambda value: choice("evict", value, Eviction).value,
            "max_age": lambda value: whole_number("max_age", value, 1, 2**31),
        }
        freeze(self, **{field: checks[field](value) for field, value in vars(self).items() if value is not None})


DEFAULT_SETTINGS = TableSettings(weight_decay=0.0, frozen=False)


def checked_patterns(per_table: object, job: Job) -> dict[str, TableSettings]:
    """Copies the argument `per_table`, and refuses a name or a glob that matches no table."""
    patterns = {}
    for pattern, settings in mapping("per_table", per_table).items():
        patterns[str(pattern)] = instance(f"per_table for {pattern!r}", settings, TableSettings)
        if not job.names_matching(str(pattern)):
            raise InvalidInput(f"per_table for {pattern!r} matches no table; {suggestion(pattern, job.table_index)}")
        is_for_raw_ids = settings.admit_after or settings.evict or settings.max_age
        if is_for_raw_ids and not any(job.table(name).is_raw for name in job.names_matching(str(pattern))):
            raise InvalidInput(
                f"per_table for {pattern!r} sets admit_after, evict or max_age, which need a table with ids='raw'"
            )
    return patterns


def settings_by_table(patterns: Mapping[str, TableSettings], job: Job) -> dict[str, TableSettings]:
    """Finds each table's settings. Field by field, a later glob wins, and a table's own name wins over all."""
    settings = dict.fromkeys(job.table_index, DEFAULT_SETTINGS)
    for pattern in sorted(patterns, key=settings.__contains__):
        given = {field: value for field, value in asdict(patterns[pattern]).items() if value is not None}
        for name in job.names_matching(pattern):
            settings[name] = replace(settings[name], **given)
    return settings
