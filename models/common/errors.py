"""Every error that optplan raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class OptplanError(Exception):
    """The base of optplan's errors. `exit_code` is what the command line exits with."""

    exit_code = 1


class InvalidInput(OptplanError, ValueError):
    """An argument or a file is wrong."""

    exit_code = 2


class Infeasible(OptplanError):
    """It is proved that no plan fits. Where the proof covers only the candidates, the message says so."""

    exit_code = 3


class NoPlanFound(OptplanError):
    """The budget ran out before a plan, or a proof that there is none, was found."""

    exit_code = 4
    lower_bound_ms = 0.0  # what the search did prove of the plans that it might have found


class PlanMismatch(OptplanError):
    """A stored plan was made for other inputs than today's."""

    exit_code = 5


class StorageError(OptplanError):
    """The files of a `key_value` table cannot be used: the disk is full, or something else has them."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Puts `subject`, such as a file or a table, before the message of any `InvalidInput` that the block raises."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{subject}: {error}") from None
