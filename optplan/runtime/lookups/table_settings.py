"""How single tables train, where that differs from the rest."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import flag, freeze, instance, mapping, number, suggestion
from optplan.models.inputs.job import Job


def checked_learning_rate(value: object) -> float:
    return number("learning_rate", value, 0, 1e30)


@dataclass(frozen=True)
class TableSettings:
    """A table's own settings for training. A field that is `None` is left to other patterns, or to its default.

    Args:
        learning_rate: A fixed rate, in place of the module's.
        weight_decay: Each step first multiplies the rows that it looked up by `1 - learning_rate * weight_decay`.
        frozen: Whether the table's weights and optimizer state stay as they are.
    """

    learning_rate: float | None = None
    weight_decay: float | None = None
    frozen: bool | None = None

    def __post_init__(self) -> None:
        rate, decay, frozen = self.learning_rate, self.weight_decay, self.frozen
        freeze(
            self,
            learning_rate=None if rate is None else checked_learning_rate(rate),
            weight_decay=None if decay is None else number("weight_decay", decay, 0, 1e30),
            frozen=None if frozen is None else flag("frozen", frozen),
        )


DEFAULT_SETTINGS = TableSettings(weight_decay=0.0, frozen=False)


def checked_patterns(per_table: object, job: Job) -> dict[str, TableSettings]:
    """Copies the argument `per_table`, and refuses a name or a glob that matches no table."""
    patterns = {}
    for pattern, settings in mapping("per_table", per_table).items():
        patterns[str(pattern)] = instance(f"per_table for {pattern!r}", settings, TableSettings)
        if not job.names_matching(str(pattern)):
            raise InvalidInput(f"per_table for {pattern!r} matches no table; {suggestion(pattern, job.table_index)}")
    return patterns


def settings_by_table(patterns: Mapping[str, TableSettings], job: Job) -> dict[str, TableSettings]:
    """Finds each table's settings. Field by field, a later glob wins, and a table's own name wins over all."""
    settings = dict.fromkeys(job.table_index, DEFAULT_SETTINGS)
    for pattern in sorted(patterns, key=settings.__contains__):
        given = {field: value for field, value in asdict(patterns[pattern]).items() if value is not None}
        for name in job.names_matching(pattern):
            settings[name] = replace(settings[name], **given)
    return settings
