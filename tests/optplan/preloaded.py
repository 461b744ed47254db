"""What the server that forks the tests' ranks does once, to save each rank some seconds."""

import gc
from contextlib import suppress

import pytest  # noqa: F401
from numba.core.registry import cpu_target

from optplan.runtime.comm import waiting

with suppress(ImportError):
    import optplan.torchrec  # noqa: F401

cpu_target.target_context.refresh()
waiting._POLLING_SECONDS = 1e-4  # the tests' ranks outnumber the cores
gc.freeze()
gc.set_threshold(20_000)
