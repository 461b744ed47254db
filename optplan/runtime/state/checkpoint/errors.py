"""How saving and loading fail."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from optplan.models.common.errors import InvalidInput, OptplanError, PlanMismatch

MOST_FAULTS = 5


class CheckpointMismatch(PlanMismatch, InvalidInput):
    """A checkpoint is of other tables, shapes or optimizers than those that it is to fill."""


def refuse(folder: Path, faults: Sequence[str], advice: str = "") -> None:
    if faults:
        more = f"; and {len(faults) - MOST_FAULTS:,} more" if len(faults) > MOST_FAULTS else ""
        listed = "; ".join(faults[:MOST_FAULTS])
        raise CheckpointMismatch(f"{folder}: the checkpoint does not match the model: {listed}{more}{advice}")


@contextmanager
def naming_failures(folder: Path, problem: str) -> Iterator[None]:
    try:
        yield
    except OptplanError:
        raise
    except Exception as error:  # torch and pickle raise many kinds for one damaged file
        raise InvalidInput(f"{folder}: {problem} ({type(error).__name__}: {error})") from error
