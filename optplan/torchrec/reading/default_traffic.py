"""Tells the user when TorchRec's defaults stand in for the job's real traffic."""

from collections.abc import Sequence
from typing import NamedTuple

from torchrec.distributed.planner.constants import POOLING_FACTOR

from optplan.torchrec.reading.model_tables import ModelTable

_HOW_TO_MEASURE = """Measure the traffic, which is where optplan gains:
    profile = optplan.torchrec.profile_batches(model, itertools.islice(loader, 100))
    {call}
`optplan profile` does that for files. {one_hot}"""


class DefaultTrafficWarning(UserWarning):
    """The planner was not told the batch size or some pooling factors, so it claims no gap."""


class Guesses(NamedTuple):
    """The tables that have no pooling factors, the batch size if none was given, and whether that is all there is."""

    tables: list[str]
    batch_size: int | None
    nothing_is_known: bool

    @classmethod
    def of(cls, tables: Sequence[ModelTable], guessed_batch_size: int | None) -> "Guesses | None":
        # A factor that the user gave is another object than TorchRec's constant, even if it is 1.0 too.
        unknown = [t.name for t in tables if all(factor is POOLING_FACTOR for factor in t.options[0].input_lengths)]
        nothing = len(unknown) == len(tables) and not any(table.cache_statistics for table in tables)
        return cls(unknown, guessed_batch_size, nothing) if unknown or guessed_batch_size else None

    def message(self, total: int, outcome: str, call: str, one_hot: str) -> str:
        """`call` is the line that takes the profile, and `one_hot` says what to do instead of measuring."""
        parts = []
        if self.batch_size:
            parts.append(f"No batch_size was given, so it is taken to be {self.batch_size}: pass batch_size=.")
        if self.tables:
            parts.append(
                f"{len(self.tables):,} of {total:,} tables, such as {self.tables[0]!r}, have no pooling factors."
            )
        parts.append(f"{outcome}, and no gap is claimed.")
        if self.tables:
            parts.append(_HOW_TO_MEASURE.format(call=call, one_hot=one_hot))
        return " ".join(parts)
