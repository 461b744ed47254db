"""What changing from an earlier plan costs."""

from dataclasses import dataclass, replace

import numpy as np

from optplan.models.common.arrays import Columns, Flags, Floats, Ints, expand
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import Amount, parse_bytes
from optplan.models.problem.problem import Assignment, Problem


def move_budget(previous: object, max_moved: Amount | None) -> int | None:
    """The bytes that a user allows a replan to move."""
    if previous is None and max_moved is not None:
        raise InvalidInput("max_moved needs the previous plan to move from")
    return None if max_moved is None else parse_bytes("max_moved", max_moved)


@dataclass(frozen=True)
class Stays(Columns):
    """`kept` bytes are already in place if this piece of this candidate starts at a rank from `start` to `stop - 1`.

    They are sorted by candidate. Both ranks are multiples of its span, and stays that overlap add up.
    """

    candidate: Ints
    piece: Ints
    start: Ints
    stop: Ints
    kept: Floats

    @classmethod
    def none(cls) -> "Stays":
        empty = np.zeros(0, np.int64)
        return cls(empty, empty, empty, empty, np.zeros(0))


@dataclass(frozen=True)
class Moves:
    """An assignment moves the `total` bytes of each chosen candidate, less what stays. Each item needs its own kind.

    With a `budget`, the goal is the best objective that moves no more. Without one, it is to move least while the
    objective stays within `Settings.tolerance` of the best found.
    """

    total: Floats
    stays: Stays
    budget: float | None = None

    def only(self, keep: Flags) -> "Moves":
        """The moves of only these candidates, numbered as `Problem.only` numbers them."""
        stays = self.stays.take(keep[self.stays.candidate])
        candidate = (np.cumsum(keep) - 1)[stays.candidate]
        return Moves(self.total[keep], replace(stays, candidate=candidate), self.budget)

    def moved(self, problem: Problem, assignment: Assignment) -> float:
        first = np.searchsorted(self.stays.candidate, assignment.choice)
        item, index = expand(np.searchsorted(self.stays.candidate, assignment.choice, side="right") - first)
        stays = self.stays.take(first[item] + index)
        start = assignment.starts[problem.first_slot[item] + stays.piece]
        in_place = (stays.start <= start) & (start < stays.stop)
        return float(self.total[assignment.choice].sum() - stays.kept[in_place].sum())

    def least(self, problem: Problem) -> float:
        """A lower bound on the bytes that any assignment moves, even with memory to spare."""
        piece_key = self.stays.candidate * problem.candidates.pieces.max() + self.stays.piece
        _, first, piece = np.unique(piece_key, return_index=True, return_inverse=True)
        # Along each piece's ranks, a stay adds its bytes where it starts, and takes them away where it stops.
        piece, change = np.tile(piece, 2), np.append(-self.stays.kept, self.stays.kept)
        order = np.lexsort((np.append(self.stays.stop, self.stays.start), piece))
        most_kept = np.zeros(len(first))
        np.maximum.at(most_kept, piece[order], np.cumsum(change[order]))
        kept = np.bincount(self.stays.candidate[first], most_kept, len(self.total))
        return float(np.minimum.reduceat(self.total - kept, problem.first_candidate[:-1]).sum())
