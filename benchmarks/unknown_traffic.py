"""Hides pooling factors from the drop-in and from TorchRec's planner, and prices both plans with the true ones.

Prints our critical path over TorchRec's, modelled. With every factor hidden the two plans should be the same.
"""

import argparse
import logging
import random
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.types import PlannerError

from optplan import Table, Topology, examples
from optplan.models.inputs.job import Job
from optplan.torchrec import JobModel, OptimalShardingPlanner

HIDDEN: dict[str, Callable[[Table], bool]] = {
    "all": lambda table: True,
    "half": lambda table: random.Random(table.name).random() < 0.5,
    "a tenth": lambda table: random.Random(table.name).random() < 0.1,
    "one-hot": lambda table: set(table.pooling_factors) == {1},
}


def ratios(job: Job, is_hidden: Callable[[Table], bool], work_limit: float) -> str:
    model = JobModel(job)
    truth: dict[str, Any] = model.planner_arguments() | {"stats": NoopEmbeddingStats()}
    known = {table.name: truth["constraints"][table.name] for table in job.tables if not is_hidden(table)}
    started = time.perf_counter()
    try:
        theirs = EmbeddingShardingPlanner(**truth | {"constraints": known}).plan(model, model.sharders())
    except PlannerError:
        return "TorchRec finds no plan"
    middle = time.perf_counter()
    ours = OptimalShardingPlanner(**truth | {"constraints": known}, work_limit=work_limit).plan(model, model.sharders())
    figures = [f"planned in {time.perf_counter() - middle:.1f} s against {middle - started:.1f} s"]
    for name in ("torchrec", "hardware"):
        judge = OptimalShardingPlanner(**truth, cost_model=name)
        mine, stock = (
            judge.from_sharding_plan(plan, model, model.sharders()).critical_path_ms for plan in (ours, theirs)
        )
        figures.insert(0, f"{name} {mine / stock:.3f}")
    return ", ".join(figures) + (", the same plan" if ours == theirs else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", default=examples.NAMES)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--hide", choices=list(HIDDEN), nargs="+", default=["all"])
    parser.add_argument("--work-limit", type=float, default=10)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in args.examples:
        job = examples.load(name)
        for ranks in args.ranks:
            topology = Topology(**{**vars(job.topology), "world_size": ranks, "local_world_size": min(ranks, 8)})
            for hidden in args.hide:
                result = ratios(replace(job, topology=topology), HIDDEN[hidden], args.work_limit)
                print(f"{name} on {ranks} ranks, {hidden} hidden: {result}", flush=True)


if __name__ == "__main__":
    main()
