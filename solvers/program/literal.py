"""The manual's integer program, in PuLP. `optplan export` saves it, and tests hold the fast one to its optimum."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pulp import LpContinuous, LpInteger, LpMinimize, LpProblem, lpSum

from optplan.models.problem.problem import Problem

_BYTES_PER_MIB = 2**20  # bytes would put coefficients of 1e11 beside times of 1e-3


class Names(NamedTuple):
    """What a `Problem` numbers, in words that an LP file can hold. `candidates` are unique within their table."""

    tables: Sequence[str]
    candidates: Sequence[str]
    phases: Sequence[str]
    memories: Sequence[str]
    setups: Sequence[str]


class LiteralProgram:
    """Builds `model`, whose objective is the critical path in milliseconds. Each table must be a kind of its own.

    Attributes:
        uses: 1 if a candidate is its table's choice.
        placed: By candidate and rank, how many of its pieces start there.
        larger: Likewise, how many of those are its larger pieces.
        length: For each phase, the milliseconds of its busiest rank.
        paid: 1 if any table needs a setup, such as a collective.
        overrun: In a pipelined job, how long the overlapped phases go on after the step before has ended.
    """

    def __init__(self, problem: Problem, names: Names) -> None:
        self.problem, self.names, self.model = problem, names, LpProblem("sharding", LpMinimize)
        candidates = problem.candidates
        self.labels = [f"{names.tables[t]}.{name}" for t, name in zip(candidates.kind, names.candidates, strict=True)]
        self.uses = [self._integer(f"uses.{label}") for label in self.labels]
        self.placed = [
            {rank: self._integer(f"placed.{label}.rank{rank}", candidates.pieces[c]) for rank in problem.starts_of(c)}
            for c, label in enumerate(self.labels)
        ]
        self.larger = {
            c: {rank: self._integer(f"larger.{self.labels[c]}.rank{rank}", larger) for rank in self.placed[c]}
            for c, larger in enumerate(candidates.larger.tolist())
            if larger
        }
        self.length = [self.model.add_variable(f"length.{phase}", 0, None, LpContinuous) for phase in names.phases]
        self.paid = {s: self._integer(f"paid.{name}") for s, name in enumerate(names.setups) if problem.setup_cost[s]}
        self.overrun = self.model.add_variable("overrun", 0, None, LpContinuous) if problem.overlaps else 0
        self.load = self._loads()

        self.minimise_the_critical_path()
        self.one_candidate_for_each_table()
        self.every_piece_is_placed()
        self.some_pieces_are_larger()
        self.phases_last_as_long_as_their_busiest_rank()
        self.memories_fit()
        self.setups_in_use_are_paid()
        self.pieces_share_a_host()
        self.tables_of_a_group_share_a_rank()
        if problem.overlaps:
            self.overlapped_phases_count_as_far_as_they_outlast_the_step()

    def minimise_the_critical_path(self) -> None:
        self.model += self._milliseconds(overlapped=False) + self.overrun, "critical_path_ms"

    def one_candidate_for_each_table(self) -> None:
        for table, name in enumerate(self.names.tables):
            self.model += lpSum(self.uses[c] for c in self.problem.candidates_of(table)) == 1, f"choose.{name}"

    def every_piece_is_placed(self) -> None:
        for c, pieces in enumerate(self.problem.candidates.pieces.tolist()):
            self.model += lpSum(self.placed[c].values()) == pieces * self.uses[c], f"place.{self.labels[c]}"

    def some_pieces_are_larger(self) -> None:
        for c, by_rank in self.larger.items():
            count = int(self.problem.candidates.larger[c])
            self.model += lpSum(by_rank.values()) == count * self.uses[c], f"widen.{self.labels[c]}"
            for rank, larger in by_rank.items():
                self.model += larger <= self.placed[c][rank], f"among.{self.labels[c]}.rank{rank}"

    def phases_last_as_long_as_their_busiest_rank(self) -> None:
        for phase, name in enumerate(self.names.phases):
            for rank, milliseconds in self.load[phase].items():
                self.model += milliseconds <= self.length[phase], f"time.{name}.rank{rank}"

    def memories_fit(self) -> None:
        for memory, name in enumerate(self.names.memories):
            capacity = (self.problem.capacity[memory] / _BYTES_PER_MIB).tolist()
            for rank, used in self.load[self.problem.phases + memory].items():
                self.model += used * (1 / _BYTES_PER_MIB) <= capacity[rank], f"mib.{name}.rank{rank}"

    def setups_in_use_are_paid(self) -> None:
        for c, setups in enumerate(self.problem.candidates.setups.tolist()):
            for setup in self.paid.keys() & setups:
                self.model += self.uses[c] <= self.paid[setup], f"pay.{self.labels[c]}.{setup}"

    def pieces_share_a_host(self) -> None:
        """A host has all the pieces of a table-column-wise table, or none."""
        candidates, size = self.problem.candidates, self.problem.ranks_per_host
        for c in candidates.one_host.nonzero()[0]:
            for host in range(self.problem.ranks // size):
                name = f"{self.labels[c]}.host{host}"
                here = lpSum(placed for rank, placed in self.placed[c].items() if rank // size == host)
                self.model += here == int(candidates.pieces[c]) * self._integer(f"sits.{name}"), f"together.{name}"

    def tables_of_a_group_share_a_rank(self) -> None:
        def sits(table: int, rank: int) -> Any:
            return lpSum(self.placed[c].get(rank, 0) for c in self.problem.candidates_of(table))

        for table, leader in enumerate(self.problem.leader.tolist()):
            for rank in range(self.problem.ranks if table != leader else 0):
                self.model += sits(table, rank) == sits(leader, rank), f"group.{self.names.tables[table]}.rank{rank}"

    def overlapped_phases_count_as_far_as_they_outlast_the_step(self) -> None:
        step_before = self._milliseconds(overlapped=False) + self.problem.dense_ms
        self.model += self._milliseconds(overlapped=True) <= step_before + self.overrun, "overlap"

    def _milliseconds(self, overlapped: bool) -> Any:
        """Sums the phases, the setups and what every rank pays for a table: the overlapped ones, or the others."""
        problem = self.problem.swapped() if overlapped else self.problem
        return (
            lpSum(length for length, skip in zip(self.length, problem.overlapped, strict=True) if not skip)
            + lpSum(
                float(problem.setup_cost[s]) * paid for s, paid in self.paid.items() if not problem.overlapped_setups[s]
            )
            + lpSum(float(cost) * uses for cost, uses in zip(problem.candidates.cost, self.uses, strict=True))
        )

    def _loads(self) -> list[dict[int, Any]]:
        """By resource and rank, the sum of what each placed piece adds there."""
        terms: list[dict[int, list[Any]]] = [defaultdict(list) for _ in range(self.problem.resources)]
        columns = (column.tolist() for column in vars(self.problem.loads).values())
        for candidate, resource, start, stop, amount, extra in zip(*columns, strict=True):
            for first, placed in self.placed[candidate].items():
                for rank in range(first + start, first + stop):
                    terms[resource][rank].append(amount * placed)
                    if extra:
                        terms[resource][rank].append(extra * self.larger[candidate][first])
        return [{rank: lpSum(by_rank[rank]) for rank in sorted(by_rank)} for by_rank in terms]

    def _integer(self, name: str, most: int = 1) -> Any:
        return self.model.add_variable(name, 0, int(most), LpInteger)
