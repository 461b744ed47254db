"""Calls `torch.distributed.checkpoint` on a group of ranks, or on none."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException, FileSystemWriter

from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.runtime.comm.ranks import Ranks


class Writer(FileSystemWriter):
    """Reports a full disk as such. torch hides that error behind one about an "unexpected pos" in its archive."""

    def write_data(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().write_data(*arguments, **options)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def call(function: Callable[..., Any], state: dict[str, Any], folder: Path, ranks: Ranks, **options: Any) -> None:
    """Runs its `save` or `load`, both of which fail on every rank if they fail on one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that a single process is assumed
        try:
            function(state, checkpoint_id=folder, process_group=ranks.group, no_dist=ranks.size == 1, **options)
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise OptplanError(f"{folder}: rank {rank} could not {function.__name__}: {cause}") from error


@contextmanager
def naming_failures(folder: Path, problem: str) -> Iterator[None]:
    try:
        yield
    except OptplanError:
        raise
    except Exception as error:  # torch and pickle raise many kinds for one damaged file
        raise InvalidInput(f"{folder}: {problem} ({type(error).__name__}: {error})") from error
