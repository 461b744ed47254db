"""Updates `best_known.json`: `python -m tests.quality.update`. Delete a cost model's entries when its prices change."""

import json
from functools import partial
from pathlib import Path

from optplan import Table, Topology, examples, optimize
from optplan.models.inputs.job import Job
from optplan.models.inputs.profile import Profile
from optplan.planning.comparison import ALL_SOLVERS
from tests.solvers.tiny import sorted_by_frequency

PATH = Path(__file__).with_name("best_known.json")
WORK_LIMIT = 1


def tight_job():
    """MLPerf's DLRM, with hardly more memory than its tables take."""
    return examples.load("mlperf-dlrm").but(
        topology=Topology.preset("a100", 16, hbm="14.4 GB", ddr=0, reserved_fraction=0)
    )


def skewed_job():
    sizes = [(400_000_000, 100), (60_000_000, 30), (20_000_000, 10), (5_000_000, 3)]
    tables = [Table(f"t{index}", rows, 128, pooling_factors=bag) for index, (rows, bag) in enumerate(sizes)]
    return Job(Topology.preset("h100", 8), tables, batch_size=8192, profile=Profile(map(sorted_by_frequency, tables)))


JOBS = {name: partial(examples.load, name) for name in examples.NAMES} | {"tight": tight_job, "skewed": skewed_job}
# `lp` and `cpsat` share the search of `auto`, so they and the other cost model get only these.
VARIED = ("mlperf-dlrm", "hugectr-180", "tight", "skewed")
CASES = {(name, "hardware"): ALL_SOLVERS if name in VARIED else ("greedy", "auto") for name in JOBS}
CASES |= {(name, "torchrec"): ("greedy", "auto") for name in VARIED}


def solve(example, cost_model, solver):
    return optimize(JOBS[example](), cost_model=cost_model, solver=solver, work_limit=WORK_LIMIT)


def main():
    known = json.loads(PATH.read_text())
    for (example, cost_model), solvers in CASES.items():
        plans = {solver: solve(example, cost_model, solver) for solver in solvers}
        longer = optimize(JOBS[example](), cost_model=cost_model, work_limit=3)
        earlier = known.setdefault(cost_model, {}).get(example, {}).get("best_ms", float("inf"))
        known[cost_model][example] = {
            "best_ms": min(earlier, *(plan.critical_path_ms for plan in (*plans.values(), longer))),
            **{name: {"ms": plan.critical_path_ms, "bound_ms": plan.lower_bound_ms} for name, plan in plans.items()},
        }
    PATH.write_text(json.dumps(known, indent=1) + "\n")


if __name__ == "__main__":
    main()
