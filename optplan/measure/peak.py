"""Measures how much memory some work takes at its peak, as Linux sees it."""

import gc
import re
from collections.abc import Callable
from pathlib import Path

from optplan.runtime.comm.buffers import trim_heap


def peak_growth(work: Callable[[], object]) -> int:
    """The most bytes by which this process grew while it did the work. It needs Linux and glibc."""
    gc.collect()
    trim_heap(0)  # or the work could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # restarts the record of the peak
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
