"""Tells the user when TorchRec's defaults stand in for the job's real traffic."""

import warnings
from collections.abc import Sequence

from torchrec.distributed.planner.constants import POOLING_FACTOR

from optplan.torchrec.reading.model_tables import ModelTable


class DefaultTrafficWarning(UserWarning):
    """The planner was not told the batch size or the pooling factors, so its plan and bound are for made-up traffic."""


def warn_of_default_traffic(tables: Sequence[ModelTable], guessed_batch_size: int | None) -> None:
    # A factor that the user gave is another object than TorchRec's constant, even if it is 1.0 too.
    unknown = [t.name for t in tables if all(factor is POOLING_FACTOR for factor in t.options[0].input_lengths)]
    guesses = []
    if guessed_batch_size:
        guesses.append(f"No batch_size was given, so it is taken to be {guessed_batch_size}: pass batch_size=.")
    if unknown:
        guesses.append(
            f"{len(unknown):,} of {len(tables):,} tables, such as {unknown[0]!r}, have no pooling factors, so each "
            "is taken to get one id a sample: measure them with `optplan profile`, and pass profile='profile.json'."
        )
    if guesses:
        message = " ".join([*guesses, "The plan and its bound hold only for these guesses."])
        warnings.warn(message, DefaultTrafficWarning, stacklevel=3)
