"""Updates `best_known.json`: `python -m tests.quality.update`. The best values only ever improve."""

import json
from pathlib import Path

from optplan import examples, optimize
from optplan.planning.comparison import ALL_SOLVERS

PATH = Path(__file__).with_name("best_known.json")
WORK_LIMIT = 1


def solve(example, solver):
    return optimize(examples.load(example), solver=solver, work_limit=WORK_LIMIT)


def main():
    known = json.loads(PATH.read_text())
    for example in examples.NAMES:
        plans = {solver: solve(example, solver) for solver in ALL_SOLVERS}
        found = [plan.critical_path_ms for plan in (*plans.values(), optimize(examples.load(example), time_limit=3))]
        known[example] = {
            "best_ms": min(*found, known.get(example, {}).get("best_ms", float("inf"))),
            **{name: {"ms": plan.critical_path_ms, "bound_ms": plan.lower_bound_ms} for name, plan in plans.items()},
        }
    PATH.write_text(json.dumps(known, indent=1) + "\n")


if __name__ == "__main__":
    main()
