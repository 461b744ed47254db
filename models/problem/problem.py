"""The integer program as arrays. This is all that a solver sees."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from optplan.models.common.arrays import Columns, Flags, Floats, Ints, expand
from optplan.models.common.limits import MAX_SHARDS
from optplan.models.step.step_time import pipelined_ms, step_ms


@dataclass(frozen=True)
class Candidates(Columns):
    """The ways to place each kind of item, sorted by kind.

    Each of a candidate's `pieces` occupies `span` consecutive ranks, from a multiple of `span`. They are identical, but
    that the first few may be `larger`, as where the columns do not divide evenly.
    """

    kind: Ints
    pieces: Ints
    larger: Ints
    span: Ints
    one_host: Flags  # its pieces must share a host
    mask: Ints  # the row of `Problem.masks` that says where a piece may start
    cost: Floats  # added to the objective wherever the pieces go
    overlapped_cost: Floats  # likewise added to the overlapped phases
    setups: Ints  # 2-D, padded with -1: the entries of `Problem.setup_cost` that it incurs


@dataclass(frozen=True)
class Loads(Columns):
    """What one piece adds, sorted by candidate: `amount` of `resource` to each of its ranks `start` to `stop - 1`.

    A larger piece adds `extra` to that. Ranks count from the piece's first. Two loads of one candidate and resource
    never overlap.
    """

    candidate: Ints
    resource: Ints
    start: Ints
    stop: Ints
    amount: Floats
    extra: Floats

    @property
    def least(self) -> Floats:
        """What a piece of either size adds. A user's perf model may charge a larger piece less."""
        return self.amount + np.minimum(self.extra, 0)

    @property
    def most(self) -> Floats:
        return self.amount + np.maximum(self.extra, 0)


@dataclass(frozen=True)
class Assignment:
    """Item `i` uses candidate `choice[i]`, and its piece `j` starts at rank `starts[problem.first_slot[i] + j]`."""

    choice: Ints
    starts: Ints


@dataclass(frozen=True)
class Problem:
    """Choose a candidate for each item and ranks for its pieces, so that the memories fit and the objective is least.

    The objective is the sum of each phase's `weight` times its greatest load on any rank, plus the `cost` of the
    chosen candidates, plus the cost of each setup that any of them incurs. Resources are numbered phases first, and
    then memories. Items of one kind are interchangeable. Consecutive items with one `leader` must share a rank: each
    is a kind of its own, whose candidates have one piece on one rank.

    In a pipelined job, the `overlapped` phases, costs and setups make a second such sum, which counts only as far as
    it outlasts the first and `dense_ms` together.
    """

    ranks_per_host: int
    weight: Floats  # for each phase
    capacity: Floats  # memories x ranks; the first is the one whose peak is worth lowering
    item_kind: Ints
    leader: Ints  # for each item, the first of its group, or else itself
    module: Ints  # for each item. It changes no assignment's cost, but says where the problem comes apart.
    first_slot: Ints  # for each item, and one more: where its pieces are in `Assignment.starts`
    candidates: Candidates
    loads: Loads
    masks: Flags  # masks x ranks; the first allows every rank
    setup_cost: Floats
    overlapped: Flags  # for each phase
    overlapped_setups: Flags
    dense_ms: float = 0.0

    @property
    def ranks(self) -> int:
        return self.capacity.shape[1]

    @property
    def phases(self) -> int:
        return len(self.weight)

    @property
    def resources(self) -> int:
        return self.phases + len(self.capacity)

    @cached_property
    def host_span(self) -> int:
        """The ranks of a piece that fills a host, or one if no candidate has such pieces."""
        span = self.candidates.span
        return int(span[span < self.ranks].max(initial=1))

    @cached_property
    def kind_count(self) -> Ints:
        return np.bincount(self.item_kind)

    @cached_property
    def first_candidate(self) -> Ints:
        """Where each kind's candidates begin, and where the last kind's end."""
        return np.searchsorted(self.candidates.kind, np.arange(len(self.kind_count) + 1))

    @cached_property
    def first_load(self) -> Ints:
        """Where each candidate's loads begin, and where the last one's end."""
        return np.searchsorted(self.loads.candidate, np.arange(len(self.candidates.kind) + 1))

    @cached_property
    def group_size(self) -> Ints:
        """For each item, how many must share its rank, itself included."""
        return np.bincount(self.leader)[self.leader]

    def candidates_of(self, kind: int) -> range:
        return range(self.first_candidate[kind], self.first_candidate[kind + 1])

    def starts_of(self, candidate: int) -> list[int]:
        """The ranks at which a piece of this candidate may start."""
        allowed = self.masks[self.candidates.mask[candidate]]
        return [rank for rank in range(0, self.ranks, self.candidates.span[candidate]) if allowed[rank]]

    def choice_near(self, uses: Floats) -> Ints:
        """Gives the items candidates in proportion to these counts. Golden-ratio steps spread the rounding evenly."""
        choice, turn = np.empty_like(self.item_kind), np.arange(len(self.item_kind))
        points = turn + 0.01 + 0.98 * (turn * 0.618034 % 1)
        choice[np.argsort(self.item_kind, kind="stable")] = np.searchsorted(np.cumsum(uses), points)
        return choice.clip(self.first_candidate[self.item_kind], self.first_candidate[self.item_kind + 1] - 1)

    def only(self, keep: Flags) -> "Problem":
        """The same problem with only these candidates, numbered afresh."""
        loads = self.loads.take(keep[self.loads.candidate])
        loads = replace(loads, candidate=(np.cumsum(keep) - 1)[loads.candidate])
        return replace(self, candidates=self.candidates.take(keep), loads=loads)

    def pieces_of(self, assignment: Assignment) -> tuple[Ints, Ints]:
        """The item and the first rank of every piece."""
        item, index = expand(self.candidates.pieces[assignment.choice])
        return item, assignment.starts[self.first_slot[item] + index]

    def shards_of(self, choice: Ints) -> int:
        return int(self.candidates.pieces[choice] @ self.candidates.span[choice])

    def load_of(self, assignment: Assignment, counted: Flags | bool = True) -> Floats:
        """The load that the `counted` items put on every resource and rank, as resources x ranks."""
        item, number = expand(self.candidates.pieces[assignment.choice] * counted)
        candidate = assignment.choice[item]
        is_larger = number < self.candidates.larger[candidate]
        piece, index = expand(np.diff(self.first_load)[candidate])
        loads = self.loads.take(self.first_load[candidate[piece]] + index)
        amount, width = loads.amount + loads.extra * is_larger[piece], self.ranks + 1
        origin = loads.resource * width + assignment.starts[self.first_slot[item] + number][piece]
        edges = np.concatenate([origin + loads.start, origin + loads.stop])
        steps = np.bincount(edges, np.concatenate([amount, -amount]), self.resources * width)
        return np.cumsum(steps.reshape(-1, width), axis=1, dtype=np.float64)[:, :-1]

    @property
    def load_totals(self) -> Floats:
        """What each of the loads comes to, over all its candidate's pieces and ranks."""
        loads, candidates = self.loads, self.candidates
        on_a_rank = loads.amount * candidates.pieces[loads.candidate] + loads.extra * candidates.larger[loads.candidate]
        return on_a_rank * (loads.stop - loads.start)

    def objective(self, assignment: Assignment) -> float:
        """The critical path of an assignment, or infinity if a memory overflows or it has too many shards."""
        load = self.load_of(assignment)
        if (load[self.phases :] > self.capacity).any() or self.shards_of(assignment.choice) > MAX_SHARDS:
            return np.inf
        return pipelined_ms(*self.sums(assignment.choice, load[: self.phases]), self.dense_ms)

    def sums(self, choice: Ints, load: Floats) -> tuple[float, float]:
        """The exposed and the overlapped milliseconds of these candidates, whose phases have these loads."""
        setups = np.setdiff1d(self.candidates.setups[choice], -1)

        def chain(cost: Floats, is_overlapped: bool) -> float:
            paid = self.setup_cost[setups[self.overlapped_setups[setups] == is_overlapped]]
            return step_ms(load, self.weight * (self.overlapped == is_overlapped)) + float(
                cost[choice].sum() + paid.sum()
            )

        return chain(self.candidates.cost, False), chain(self.candidates.overlapped_cost, True)

    @property
    def overlaps(self) -> bool:
        return bool(self.overlapped.any() or self.overlapped_setups.any() or self.candidates.overlapped_cost.any())

    def swapped(self) -> "Problem":
        """The problem in which the overlapped sum is the exposed one, for code that reads only that."""
        candidates = replace(
            self.candidates, cost=self.candidates.overlapped_cost, overlapped_cost=self.candidates.cost
        )
        return replace(
            self, candidates=candidates, overlapped=~self.overlapped, overlapped_setups=~self.overlapped_setups
        )


def slots_for(item_kind: Ints, candidates: Candidates) -> Ints:
    """`Problem.first_slot`, with room for each item's candidate of most pieces."""
    most = np.ones(item_kind.max() + 1, np.int64)
    np.maximum.at(most, candidates.kind, candidates.pieces)
    return np.concatenate([[0], np.cumsum(most[item_kind])])


def tidy_loads(loads: Loads) -> Loads:
    """Sorts loads, drops empty ones, adds up those on the same ranks, and joins equal neighbours."""
    loads = loads.take(((loads.amount > 0) | (loads.extra > 0)) & (loads.stop > loads.start))
    if not len(loads.amount):
        return loads
    key = (loads.candidate * (loads.resource.max() + 1) + loads.resource) * loads.stop.max() + loads.start
    order = np.argsort(key, kind="stable")
    first = np.flatnonzero(np.diff(key[order], prepend=-1))
    amount, extra = (np.add.reduceat(column[order], first) for column in (loads.amount, loads.extra))
    loads = replace(loads.take(order[first]), amount=amount, extra=extra)
    continues = loads.start[1:] == loads.stop[:-1]
    for column in (loads.candidate, loads.resource, loads.amount, loads.extra):
        continues &= column[1:] == column[:-1]
    return replace(loads.take(np.append(True, ~continues)), stop=loads.stop[np.append(~continues, True)])
