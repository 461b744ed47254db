"""Keeps a fault in one step of a solve from losing what the others have found."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from optplan.models.common.errors import OptplanError


class EngineMissing(OptplanError):
    """The engine's package cannot be imported. No later call would do better."""


@contextmanager
def survived(step: str) -> Iterator[None]:
    """Turns an error into a warning. A step enters only finished plans and proofs, so those in hand stay true."""
    try:
        yield
    except EngineMissing:
        raise
    except Exception as fault:
        message = f"{step} failed, which is a fault in optplan; going on without it. {type(fault).__name__}: {fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
