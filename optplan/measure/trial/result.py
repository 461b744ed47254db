"""What a trial found: which plan is fastest, and which others the clock cannot tell from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from statistics import geometric_mean
from typing import Any

import numpy as np
from scipy.stats import studentized_range

from optplan.display.summary import describe_job, describe_model, format_ms
from optplan.display.text import Block, Grid, Printable, counted
from optplan.measure.steal import TOLERABLE_STEAL
from optplan.measure.trial.entrants import STOCK, fits
from optplan.measure.trial.turn import Rules, Turn
from optplan.measure.workload import timed_dense_ms
from optplan.models.common.arrays import Floats
from optplan.models.common.enums import Device, Runtime
from optplan.models.inputs.job import Job
from optplan.plan import Plan

CONFIDENCE = 0.95


@dataclass(eq=False)
class Entry:
    """A plan on a runtime, with its turn in each round, or else why it cannot run."""

    name: str
    runtime: Runtime
    plan: Plan | None
    failure: str = ""
    turns: list[Turn] = field(default_factory=list)

    def __str__(self) -> str:
        return f'"{self.name}" on {self.runtime}'


@dataclass(frozen=True, repr=False)
class Trial(Printable):
    """`job` is as the plans hold it. Only the rounds count that every plan which can run has finished."""

    job: Job
    entries: list[Entry]
    rules: Rules

    @cached_property
    def turn_ms(self) -> dict[Entry, Floats]:
        running = [entry for entry in self.entries if not entry.failure]
        rounds = min((len(entry.turns) for entry in running), default=0)
        return {entry: np.array([turn.ms for turn in entry.turns[:rounds]]) for entry in running if rounds}

    @cached_property
    def ms(self) -> dict[Entry, float]:
        """The geometric mean of each entry that ran, fastest first. A slow round scales all of them alike."""
        means = ((entry, geometric_mean(ms.tolist())) for entry, ms in self.turn_ms.items())
        return dict(sorted(means, key=lambda item: item[1]))

    @property
    def fastest(self) -> Entry | None:
        return next(iter(self.ms), None)

    @property
    def rival(self) -> Entry | None:
        """What the fastest is compared with: TorchRec's plan, on its runtime if it ran there, or else the next best."""
        others = [*self.ms][1:]
        stock = [entry for entry in others if entry.name == STOCK]
        return next(iter(sorted(stock, key=lambda entry: entry.runtime is not Runtime.TORCHREC) + others), None)

    def is_slower(self, entry: Entry) -> bool:
        """Whether the clock tells an entry from the fastest."""
        return math.log(self.ms[entry] / min(self.ms.values())) > self._resolution

    def figures(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        rows = [
            {
                "name": entry.name,
                "runtime": entry.runtime,
                "modelled_ms": entry.plan and self._modelled_ms(entry.plan),
                "measured_ms": self.ms.get(entry),
                "turns_ms": self.turn_ms[entry].tolist() if entry in self.ms else [],
                "fastest": entry is self.fastest,
                "slower_than_fastest": self.is_slower(entry) if entry in self.ms else None,
                "failure": entry.failure or None,
            }
            for entry in self._in_order()
        ]
        scope = {"cost_model": self.job.priced_by, "device": self.rules.device, "dense_ms": timed_dense_ms(self.job)}
        return {**scope, "plans": rows, "notes": list(self._notes())}

    @cached_property
    def _resolution(self) -> float:
        return resolution(np.stack([*self.turn_ms.values()]))

    def _in_order(self) -> list[Entry]:
        return [*self.ms, *(entry for entry in self.entries if entry not in self.ms)]

    def _modelled_ms(self, plan: Plan) -> float:
        return plan.critical_path_ms + timed_dense_ms(self.job)

    def _blocks(self) -> list[Block]:
        dense_ms, rounds = timed_dense_ms(self.job), len(next(iter(self.turn_ms.values()), ()))
        scope = f"a whole step, with about {dense_ms:g} ms of dense layers" if dense_ms else "the embeddings alone"
        titles = "plan", "runtime", "modelled ms", "measured ms", "range of turns", "over fastest"
        return [
            f"Trial of {describe_job(self.job)}, on {self.rules.device.upper()}",
            f"Times of {scope}: by {describe_model(self.job)}, and by the clock in {counted(rounds, 'round')}",
            Grid(titles, "<<>>>>", [self._row(entry) for entry in self._in_order()]),
            *self._verdict(),
            *(f"{entry} cannot run: {entry.failure}" for entry in self.entries if entry.failure),
            *self._notes(),
        ]

    def _row(self, entry: Entry) -> tuple[str, ...]:
        known = entry.name, entry.runtime, "-" if entry.plan is None else format_ms(self._modelled_ms(entry.plan))
        if entry not in self.ms:
            return *known, "cannot run" if entry.failure else "-", "-", "-"
        ms, turns = self.ms[entry], self.turn_ms[entry]
        over = f"{'' if self.is_slower(entry) else '~ '}{ms / min(self.ms.values()) - 1:.1%}"
        spread = f"{format_ms(turns.min())} to {format_ms(turns.max())}"
        return *known, format_ms(ms), spread, "fastest" if entry is self.fastest else over

    def _verdict(self) -> Iterator[str]:
        fastest, rival = self.fastest, self.rival
        if fastest is None:
            return
        yield f"The fastest is {fastest}." if rival else f"Only {fastest} ran."
        if rival and self.is_slower(rival):
            saved, dense_ms = self.ms[rival] - self.ms[fastest], self.job.dense_ms
            whole_ms = self.ms[rival] + dense_ms - timed_dense_ms(self.job)
            parts = [] if timed_dense_ms(self.job) else [f"{saved / self.ms[rival]:.1%} of the embeddings' time"]
            if dense_ms:
                parts.append(f"{saved / whole_ms:.1%} of a whole step")
            yield f"By the clock, it saves {format_ms(saved)} ms a step over {rival}: {', and '.join(parts)}."
        if alike := [str(entry) for entry in [*self.ms][1:] if not self.is_slower(entry)]:
            hidden = f"up to {math.expm1(self._resolution):.1%}" if self._resolution < 1 else "any size"
            yield f"~ It cannot be told apart from {', '.join(alike)}."
            yield f"Noise can explain differences of {hidden}. More --rounds would narrow that."

    def _notes(self) -> Iterator[str]:
        job, rules, plans = self.job, self.rules, [entry.plan for entry in self.ms if entry.plan]
        if rules.device is Device.CPU and job.priced_by != "calibrated":
            yield "The model is of GPUs and the clock is of CPUs, so at most the order of their times can agree."
        if job.profile is None:
            yield "Ids were uniform. A --profile gives them your data's skew and reuse."
        if any(placement.compute_kernel.is_cached for plan in plans for placement in plan.placements):
            yield f"Caches were filled by only {counted(rules.warm_up, 'step')}. Raise --warm-up if they hold more."
        if any(plan.replicas > 1 for plan in plans) and rules.steps % job.sync_every:
            yield f"Give --steps a multiple of {job.sync_every:,}, so that each run pays its share of the averaging."
        if (fastest := self.fastest) and fastest.plan and not fits(fastest.plan):
            yield "By optplan's estimate, the fastest plan takes more memory than the job allows its tables."
        if (steal := np.mean([turn.steal for entry in self.ms for turn in entry.turns] or 0)) > TOLERABLE_STEAL:
            yield f"Other virtual machines took {steal:.0%} of the processors' time."


def resolution(ms: Floats) -> float:
    """The least difference that noise does not explain, between the mean logarithms of times by entry and round.

    It is Tukey's honest significant difference, with each round as a block. That allows for a drift in the machine's
    speed, and for the fastest having been picked as the least of several noisy times.
    """
    entries, rounds = ms.shape
    if not (freedom := (entries - 1) * (rounds - 1)):
        return math.inf
    logs = np.log(ms)
    residuals = logs - logs.mean(axis=0) - logs.mean(axis=1, keepdims=True) + logs.mean()
    return _critical_range(entries, freedom) * math.sqrt((residuals**2).sum() / freedom / rounds)


@cache
def _critical_range(entries: int, freedom: int) -> float:
    return float(studentized_range.ppf(CONFIDENCE, entries, freedom))
