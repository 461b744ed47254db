"""What a replan costs and moves, beside a fresh plan, after 2% more tables join a job.

python benchmarks/replan.py [JOB.toml ...] [--time-limit SECONDS]
"""

import argparse
import math
import random
from dataclasses import replace
from pathlib import Path

from optplan import diff, examples, optimize, read_job
from optplan.display.text import Grid, as_text
from optplan.models.common.units import format_bytes

GROWTH = 0.02


def measure(source: str, time_limit: float) -> tuple[str, ...]:
    job = examples.load(source) if source in examples.NAMES else read_job(source)
    copied = random.Random(0).sample(job.tables, math.ceil(GROWTH * len(job.tables)))
    added = [replace(table, name=f"new_{table.name}", feature_names=None) for table in copied]
    grown = replace(job, tables=[*job.tables, *added])
    previous, fresh = (optimize(each, time_limit=time_limit) for each in (job, grown))
    near = optimize(grown, time_limit=time_limit, previous=previous)
    moved = [format_bytes(diff(previous, plan).moved_bytes) for plan in (fresh, near)]
    slower = near.critical_path_ms / fresh.critical_path_ms - 1
    return Path(source).stem, f"{len(job.tables)} + {len(added)}", f"{slower:+.1%}", *moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=["nvidia-medium"], help="job files or examples")
    parser.add_argument("--time-limit", type=float, default=10)
    args = parser.parse_args()
    titles = "job", "tables", "replan's critical path", "a fresh plan moves", "the replan moves"
    print(as_text([Grid(titles, "<>>>>", [measure(source, args.time_limit) for source in args.jobs])]))


if __name__ == "__main__":
    main()
