"""Importing this refuses a torch or an FBGEMM that the runtime does not work with, and says what to install."""

import re
from importlib.metadata import distributions
from importlib.util import find_spec

OLDEST_TORCH = (2, 12)
_MINOR_LEAD = 5  # FBGEMM 1.N is built for torch 2.(N + 5)
_BUILDS = ("fbgemm-gpu-cpu", "fbgemm-gpu")


def problem(torch: str | None, fbgemm: str | None) -> str | None:
    """What is wrong with this pair of versions. A torch that would do is never to be replaced."""
    if torch is None:
        return "it needs torch and FBGEMM; in optplan's clone, pip install '.[cpu]' or '.[cuda]'"
    major, minor = _release(torch)
    if (major, minor) < OLDEST_TORCH:
        return f"it needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or later, and this is {torch}"
    wanted = (1, minor - _MINOR_LEAD)
    if fbgemm is not None and (_release(fbgemm) == wanted or _release(fbgemm)[0] > 2000):  # a nightly build has a date
        return None
    return (
        f"torch {torch} needs FBGEMM 1.{wanted[1]}, and there is {fbgemm or 'none'}; "
        f"pip install 'fbgemm-gpu-cpu==1.{wanted[1]}.*', or for CUDA 'fbgemm-gpu==1.{wanted[1]}.*'"
    )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)[:2]))


def _installed(*names: str) -> str | None:
    return next((found.version for name in names for found in distributions(name=name)), None)


def _check() -> None:
    """A build from source may have no version on record, and is then taken on trust."""
    torch, fbgemm = _installed("torch"), _installed(*_BUILDS)
    is_on_trust = (torch is None and find_spec("torch")) or (fbgemm is None and find_spec("fbgemm_gpu"))
    if not is_on_trust and (found := problem(torch, fbgemm)):
        raise ImportError(f"optplan.runtime cannot run: {found}")


_check()
