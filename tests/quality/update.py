"""Updates `best_known.json`: `python -m tests.quality.update`. Delete a cost model's entries when its prices change."""

import json
from pathlib import Path

from optplan import examples, optimize
from optplan.planning.comparison import ALL_SOLVERS

PATH = Path(__file__).with_name("best_known.json")
SOLVERS = {"hardware": ALL_SOLVERS, "torchrec": ("greedy", "auto")}
WORK_LIMIT = 1


def solve(example, cost_model, solver):
    return optimize(examples.load(example), cost_model=cost_model, solver=solver, work_limit=WORK_LIMIT)


def main():
    known = json.loads(PATH.read_text())
    for cost_model, solvers in SOLVERS.items():
        for example in examples.NAMES:
            plans = {solver: solve(example, cost_model, solver) for solver in solvers}
            longer = optimize(examples.load(example), cost_model=cost_model, time_limit=3)
            earlier = known.setdefault(cost_model, {}).get(example, {}).get("best_ms", float("inf"))
            known[cost_model][example] = {
                "best_ms": min(earlier, *(plan.critical_path_ms for plan in (*plans.values(), longer))),
                **{
                    name: {"ms": plan.critical_path_ms, "bound_ms": plan.lower_bound_ms} for name, plan in plans.items()
                },
            }
    PATH.write_text(json.dumps(known, indent=1) + "\n")


if __name__ == "__main__":
    main()
