"""A mixed-integer linear program that belongs to no engine, and what an engine makes of it."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from optplan.models.common.arrays import Flags, Floats, Ints

Term = tuple[ArrayLike, ArrayLike, ArrayLike]  # rows, variables and coefficients, broadcast together


class Program:
    """Minimise `cost @ x` with `0 <= x <= upper`, subject to rows `matrix @ x <= limit`, or `==` where `is_equality`.

    A variable that is not `whole` by nature only ever relaxes a row as it grows. One that is may still be `relaxed`:
    an engine is then free to give it a fraction.
    """

    def __init__(self) -> None:
        self.upper: Floats = np.zeros(0)
        self.cost: Floats = np.zeros(0)
        self.whole: Flags = np.zeros(0, bool)
        self.relaxed: Flags = np.zeros(0, bool)
        self.limit: Floats = np.zeros(0)
        self.is_equality: Flags = np.zeros(0, bool)
        self._entries: list[list[np.ndarray]] = []

    def add_variables(
        self, upper: ArrayLike, cost: ArrayLike = 0, whole: bool = True, relaxed: ArrayLike = False
    ) -> Ints:
        uppers = np.atleast_1d(np.asarray(upper, np.float64))
        self.upper = np.append(self.upper, uppers)
        self.cost = np.append(self.cost, np.broadcast_to(cost, uppers.shape))
        self.whole = np.append(self.whole, np.broadcast_to(whole, uppers.shape))
        self.relaxed = np.append(self.relaxed, np.broadcast_to(relaxed, uppers.shape))
        return np.arange(len(self.upper) - len(uppers), len(self.upper))

    def add_rows(self, limit: ArrayLike, *terms: Term, equal: bool = False) -> None:
        """The terms number the new rows from zero."""
        limits = np.atleast_1d(np.asarray(limit, np.float64))
        for term in terms:
            rows, variables, coefficients = (part.ravel() for part in np.broadcast_arrays(*term))
            self._entries.append([coefficients.astype(np.float64), rows + len(self.limit), variables])
        self.limit = np.append(self.limit, limits)
        self.is_equality = np.append(self.is_equality, np.full(len(limits), equal))

    def matrix(self) -> csr_array:
        coefficients, rows, variables = map(np.concatenate, zip(*self._entries, strict=True))
        matrix = csr_array((coefficients, (rows, variables)), shape=(len(self.limit), len(self.upper)))
        matrix.eliminate_zeros()
        return matrix


class Outcome(Enum):
    SOLVED = auto()
    INFEASIBLE = auto()
    STOPPED = auto()


@dataclass(frozen=True)
class Solution:
    """`bound` is the engine's proof, `values` its best solution if it has one, and `work` what that took."""

    outcome: Outcome
    bound: float
    values: Floats | None = None
    work: float = 0.0


@dataclass(frozen=True)
class Effort:
    """An engine stops at this relative `gap`, or after this `work`: a count, of which a unit takes about a second."""

    work: float
    gap: float
    seed: int = 0
