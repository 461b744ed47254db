"""What a cache has done."""

from dataclasses import astuple, dataclass
from operator import add, sub


@dataclass
class Counters:
    """Each distinct row of a batch is one hit or one miss. Subtract two readings to get those of the steps between.

    Attributes:
        conflict_misses: The misses that went to the scratch pad, because their set was full of rows in use.
        bytes_read: Fetched from the files for a batch, weights and optimizer state alike.
        bytes_written: Written back to the files.
    """

    hits: int = 0
    misses: int = 0
    conflict_misses: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    @property
    def miss_rate(self) -> float:
        return self.misses / max(self.hits + self.misses, 1)

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Counters") -> "Counters":
        return Counters(*map(sub, astuple(self), astuple(other)))
