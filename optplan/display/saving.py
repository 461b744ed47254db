"""What one plan saves over another. Two times are subtracted only if one model priced both, for one job."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from optplan.display.summary import describe_model, format_ms, peak_bytes
from optplan.display.text import Grid
from optplan.models.common.enums import Runtime
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import stored_cost_model
from optplan.models.sharding.legality import check_legal
from optplan.result.priced_plan import AnyPlan, PricedPlan

_PARTS_OF_A_STEP = ("input dist", "prefetch", "compute", "comms")


@dataclass(frozen=True)
class Saving:
    """How much shorter the critical path of `new` is than that of `old`, which is priced for the same job."""

    old: PricedPlan
    new: PricedPlan

    @classmethod
    def between(cls, old: PricedPlan, new: PricedPlan) -> "Saving | None":
        """Prices `old` again if it must, and returns `None` if it cannot."""
        alike = priced_like(old, new)
        return None if alike is None else cls(alike, new)

    @property
    def ms(self) -> float:
        return self.old.critical_path_ms - self.new.critical_path_ms

    @property
    def of_embeddings(self) -> float:
        return self.ms / self.old.critical_path_ms if self.old.critical_path_ms else 0.0

    @property
    def of_whole_step(self) -> float | None:
        """The part of a whole step that is saved. It is unknown unless the job has a `dense_ms`."""
        dense_ms = self.new.job.dense_ms
        return self.ms / (self.old.critical_path_ms + dense_ms) if dense_ms else None

    def figures(self) -> dict[str, Any]:
        parts = {"of_embeddings": self.of_embeddings, "of_whole_step": self.of_whole_step}
        return {"cost_model": self.new.cost_model, "ms": self.ms, **parts}

    def sentence(self, subject: str) -> str:
        lead = f"By {describe_model(self.new.job)}, {subject}"
        if math.isclose(self.old.critical_path_ms, self.new.critical_path_ms):
            return f"{lead} saves none of the embeddings' time."
        whole = (
            ", and less of a whole step"
            if self.of_whole_step is None
            else f", and {abs(self.of_whole_step):.1%} of a whole step with {format_ms(self.new.job.dense_ms)} ms of "
            "dense layers"
        )
        return (
            f"{lead} {'saves' if self.ms > 0 else 'adds'} {format_ms(abs(self.ms))} ms a step: "
            f"{abs(self.of_embeddings):.1%} of the embeddings' time{whole}."
        )


def priced_like(plan: AnyPlan, other: PricedPlan) -> AnyPlan | None:
    """Returns a plan's placements as priced for another's job and by its model, whether or not they fit there.

    They keep their number of replicas. The result is `None` if they are of other tables or ranks, or if the model that
    priced `other` is not at hand.
    """
    if (plan.fingerprint, plan.price.runtime) == (other.fingerprint, other.price.runtime):
        return plan
    try:
        model = stored_cost_model(other.job)
        if not math.isclose(price(model, other.placements).critical_path_ms, other.critical_path_ms):
            return None
        if other.job.replicas != "auto":
            model = stored_cost_model(other.job.but(replicas=plan.replicas))
        model = model.with_replicas(plan.replicas)
        check_legal(model.job.but(constraints={}, runtime=Runtime.OPTPLAN), plan.placements)
    except InvalidInput:
        return None
    return type(plan)(model.job, plan.placements, price(model, plan.placements))


def time_lines(old: PricedPlan, new: PricedPlan, saving: Saving | None, names: tuple[str, str]) -> list[str]:
    """Gives the critical paths of two plans with the models that priced them, and the saving or why there is none."""
    before, after = (f"{format_ms(plan.critical_path_ms)} ms" for plan in (old, new))
    old_model, new_model = describe_model(old.job), describe_model(new.job)
    if saving is None:
        before += f" (by {old_model})" if old_model != new_model else ""
        return [
            f"Critical path {before} -> {after} (by {new_model})",
            f"The difference is no saving, as {names[0]} cannot be priced for the same inputs and by the same model.",
        ]
    lines = [f"Critical path {format_ms(saving.old.critical_path_ms)} ms -> {after} (modelled)"]
    if saving.old is not old:
        lines.append(f"For that, {names[0]} was priced again. As it was made, {old_model} gave it {before}.")
    return [*lines, saving.sentence(names[1])]


def side_by_side(plans: Mapping[str, PricedPlan]) -> Grid:
    """Sets out the times, memory and sharding types of plans that one model priced."""

    def total(plan: PricedPlan, word: str) -> float:
        return sum(phase.ms for phase in plan.phases if word in phase.name.partition("(")[0])

    times = {word: [total(plan, word) for plan in plans.values()] for word in _PARTS_OF_A_STEP}
    times["critical path"] = [plan.critical_path_ms for plan in plans.values()]
    rows = [(f"{part} ms", *map(format_ms, each)) for part, each in times.items() if any(each)]
    memory = next(iter(plans.values())).job.topology.fast_memory
    rows.append((f"fullest rank's {memory}", *(format_bytes(peak_bytes(plan)) for plan in plans.values())))
    if any(sent := [max(plan.network_bytes) for plan in plans.values()]):
        rows.append(("most sent to other hosts", *map(format_bytes, sent)))
    counts = [Counter(placement.sharding_type for placement in plan.placements) for plan in plans.values()]
    rows += [(f"{kind} tables", *(f"{count[kind]:,}" for count in counts)) for kind in sum(counts, Counter())]
    return Grid(("", *plans), "<" + ">" * len(plans), rows)
