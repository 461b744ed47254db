"""Steal: the time for which a virtual machine's processors had work, but their host ran something else."""

from pathlib import Path

from optplan.runtime.comm.ranks import Ranks

TOLERABLE_STEAL = 0.1

_COUNTERS = Path("/proc/stat")


class StealMeter:
    """Counts from when it is made. It finds none where the system does not report it, as outside Linux."""

    def __init__(self) -> None:
        self._stolen, self._worked = _ticks()

    def read(self) -> float:
        """The stolen part of the time that the processors wanted, on the worst host. Every rank must call it."""
        stolen, worked = _ticks()
        stolen, worked = stolen - self._stolen, worked - self._worked
        return max(Ranks().gather(stolen / max(stolen + worked, 1)))


def _ticks() -> tuple[int, int]:
    try:
        user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, _COUNTERS.read_bytes().split()[1:9])
    except (OSError, ValueError):
        return 0, 0
    return steal, user + nice + system + irq + softirq
