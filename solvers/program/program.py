"""A mixed-integer linear program that belongs to no engine, and what an engine makes of it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from optplan.models.common.arrays import Flags, Floats, Ints


class Sums:
    """A linear expression for each of many rows, so that a whole family of constraints is written as one formula.

    `total` and `each` make them. They add up, and `<=` or `equals` turns them into `Rows` for `Program.add`.
    """

    def __init__(self, *terms: "_Terms", constant: ArrayLike = 0) -> None:
        self.terms, self.constant = terms, np.asarray(constant, np.float64)

    def __add__(self, other: "Sums | ArrayLike") -> "Sums":
        other = other if isinstance(other, Sums) else Sums(constant=other)
        return Sums(*self.terms, *other.terms, constant=self.constant + other.constant)

    def __neg__(self) -> "Sums":
        return Sums(*(term._replace(coefficient=-term.coefficient) for term in self.terms), constant=-self.constant)

    def __le__(self, other: "Sums | ArrayLike") -> "Rows":
        return Rows(self + -(Sums() + other), is_equality=False)

    def equals(self, other: "Sums | ArrayLike") -> "Rows":
        return (self <= other)._replace(is_equality=True)


class _Terms(NamedTuple):
    row: np.ndarray
    variable: np.ndarray
    coefficient: Floats


class Rows(NamedTuple):
    """Each of the sums is at most zero, or equal to it."""

    sums: Sums
    is_equality: bool


def total(variables: ArrayLike, times: ArrayLike = 1, by: ArrayLike = 0) -> Sums:
    """The sum of the variables, each `times` its coefficient. Row `i` sums those whose `by` is `i`."""
    row, variable, coefficient = (part.ravel() for part in np.broadcast_arrays(by, variables, times))
    return Sums(_Terms(row, variable, coefficient.astype(np.float64)))


def each(variables: Ints, times: ArrayLike = 1) -> Sums:
    """One row for each of the variables."""
    return total(variables, times, by=np.arange(len(variables)))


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
        self._terms: list[_Terms] = []

    def add_variables(
        self, upper: ArrayLike, cost: ArrayLike = 0, whole: bool = True, relaxed: ArrayLike = False
    ) -> Ints:
        uppers = np.atleast_1d(np.asarray(upper, np.float64))
        self.upper = np.append(self.upper, uppers)
        self.cost = np.append(self.cost, np.broadcast_to(cost, uppers.shape))
        self.whole = np.append(self.whole, np.broadcast_to(whole, uppers.shape))
        self.relaxed = np.append(self.relaxed, np.broadcast_to(relaxed, uppers.shape))
        return np.arange(len(self.upper) - len(uppers), len(self.upper))

    def add(self, rows: Rows) -> None:
        terms, constant = rows.sums.terms, rows.sums.constant
        count = len(constant) if constant.ndim else max(term.row.max(initial=-1) for term in terms) + 1
        self._terms += [term._replace(row=term.row + len(self.limit)) for term in terms]
        self.limit = np.append(self.limit, np.zeros(count) - constant)
        self.is_equality = np.append(self.is_equality, np.full(count, rows.is_equality))

    def most(self, sums: Sums) -> float:
        """The greatest value of a sum whose coefficients are not negative."""
        return float(sum(term.coefficient @ self.upper[term.variable] for term in sums.terms))

    def matrix(self) -> csr_array:
        rows, variables, coefficients = map(np.concatenate, zip(*self._terms, strict=True))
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
class EngineLimits:
    """An engine stops at this relative `gap`, or after this `work`: a count, of which a unit takes about a second.

    It need not look for solutions above `cutoff`, and its bound then counts only up to that. With `lean`, the bound is
    all that matters, so it should spend nothing on finding solutions.
    """

    work: float
    gap: float
    seed: int = 0
    cutoff: float = np.inf
    lean: bool = False
