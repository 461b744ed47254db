"""`optplan size` prints the capacities that tables of raw ids need."""

import argparse
from pathlib import Path

from optplan.cli.profile import tables_of
from optplan.display.text import Grid, as_text
from optplan.files import read_job
from optplan.models.common.enums import Optimizer
from optplan.models.common.units import format_bytes
from optplan.models.inputs.job import DEFAULT_BATCH_SIZE, DEFAULT_OPTIMIZER
from optplan.models.inputs.profile import Profile
from optplan.planning.sizing import predicted_miss_rate, size_tables, stored_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB.toml", help="a job file, or a tables file")
    parser.add_argument("profile", metavar="PROFILE.json", help="what `optplan profile` wrote for those tables")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--miss-rate", type=float, metavar="PART", help="the part of each table's ids that may miss")
    goal.add_argument("--memory", metavar="BYTES", help='what all the tables may take, such as "200 GiB"')
    parser.add_argument("--optimizer", choices=list(map(str, Optimizer)), help="default: the job's")


def run(args: argparse.Namespace) -> None:
    job = read_job(args.job, profile=None) if Path(args.job).suffix.lower() == ".toml" else None
    optimizer = Optimizer(args.optimizer or (job.optimizer if job else DEFAULT_OPTIMIZER))
    before, profile = list(job.tables) if job else tables_of(args.job), Profile.load(args.profile)
    goal = {"miss_rate": args.miss_rate, "memory": args.memory}
    after = size_tables(
        before, profile, **goal, optimizer=optimizer, batch_size=job.batch_size if job else DEFAULT_BATCH_SIZE
    )
    rows = [
        [
            new.name,
            *(cell for each in (old, new) for cell in (f"{each.rows:,}", f"{predicted_miss_rate(each, profile):.2%}")),
            format_bytes(stored_bytes(new, optimizer)),
        ]
        for old, new in zip(before, after, strict=True)
        if new.is_raw
    ]
    total = format_bytes(sum(stored_bytes(table, optimizer) for table in after))
    grid = Grid(["table", "rows now", "misses", "rows to give it", "misses", "memory"], "<>>>>>", rows)
    print(as_text([grid, f"All the tables would take {total}. The misses are predicted from the profile."]))
