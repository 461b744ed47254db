"""What has become of a table's raw ids."""

from dataclasses import astuple, dataclass
from operator import add, sub


@dataclass
class IdStats:
    """An id counts once in each forward in training. Subtract two readings to get those of the steps between.

    Attributes:
        used: The rows that have an id.
        admitted: The ids that were given a row, also by `write_rows`.
        evicted: Those that lost it, to another id, to `max_age` or to `drop_coldest`.
        missed: Those that had none and got none, and so read as zeros.
    """

    used: int = 0
    admitted: int = 0
    evicted: int = 0
    missed: int = 0

    def __add__(self, other: "IdStats") -> "IdStats":
        return IdStats(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "IdStats") -> "IdStats":
        return IdStats(*map(sub, astuple(self), astuple(other)))
