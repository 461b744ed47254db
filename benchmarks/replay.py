"""Times the replay of a stored plan, and saving and loading a plan of a million shards.

Exits 1 if a replay takes over 0.5 s or differs from the stored plan.
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from optplan import Placement, Plan, PlanStore, ShardingType, Table, Topology, examples, optimize
from optplan.models.sharding.splits import make_shards

EXAMPLE = "nvidia-medium"
TARGET_SECONDS = 0.5
REPEATS = 5


def report(name: str, action: Callable[[], object], repeats: int = REPEATS) -> float:
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    print(f"{name:50}{statistics.median(seconds):8.3f} s (median of {repeats}; slowest {max(seconds):.3f})")
    return max(seconds)


def time_replay(folder: Path) -> bool:
    job, store = examples.load(EXAMPLE), folder / "plans.db"
    stored = optimize(job, time_limit=1, store=store)
    replays: list[Plan] = []

    def replay() -> None:
        tables = random.Random(len(replays)).sample(job.tables, len(job.tables))
        replays.append(optimize(job, tables, time_limit=1, store=PlanStore(store)))

    command = [sys.executable, "-m", "optplan", "plan", "--example", EXAMPLE, "--time-limit=1", f"--store={store}"]
    slowest = report(f"replay {len(job.tables)} shuffled tables", replay)
    report("the same as a command, with Python's start-up", lambda: subprocess.check_output(command))
    return slowest < TARGET_SECONDS and all(plan.replayed and plan == stored for plan in replays)


def time_large_plan(folder: Path) -> None:
    topology, path = Topology(1024), folder / "plan.json"
    tables = [Table(f"t{index}", 1_000_000 + index, 16) for index in range(1000)]
    row_wise = ShardingType.ROW_WISE
    placements = [Placement(table.name, row_wise, "fused", make_shards(table, row_wise, topology)) for table in tables]
    plan = Plan.from_placements(topology, tables, placements, batch_size=16)
    report("save 1,024,000 shards", lambda: plan.save(path), repeats=3)
    report("load them", lambda: Plan.load(path), repeats=3)
    report("store them", lambda: PlanStore(folder / "large.db").put(plan), repeats=3)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        met = time_replay(Path(folder))
        time_large_plan(Path(folder))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
