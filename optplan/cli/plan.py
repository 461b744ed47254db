"""`optplan plan` finds a job's best plan, or replays a stored one."""

import argparse

from optplan.analysis.difference import diff
from optplan.cli import options
from optplan.cli.report import check_page, write_page
from optplan.cli.show import print_plan
from optplan.cli.store import existing_store
from optplan.models.common.errors import InvalidInput
from optplan.plan import Plan
from optplan.result.fingerprint import require_same_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_job_arguments(parser)
    options.add_solver_arguments(parser)
    parser.add_argument("-o", "--output", metavar="PLAN.json", help="save the plan")
    parser.add_argument("--report", metavar="PAGE.html", help="write it as a page, beside the previous plan if any")
    options.add_view_arguments(parser)
    parser.add_argument("--store", metavar="STORE", help="replay the plan stored for this job, or keep the new one")
    parser.add_argument(
        "--replay", metavar="PLAN", help="with --store: use this id or name, or fail if the job differs"
    )
    parser.add_argument("--previous", metavar="PLAN.json", help="the plan in use; move as little as possible from it")
    parser.add_argument("--max-moved", metavar="AMOUNT", help="with --previous: the most to move, such as 10GiB")
    parser.add_argument(
        "--keep-layout", action="store_true", help="with --previous: keep the keys and shapes of TorchRec's checkpoint"
    )


def run(args: argparse.Namespace) -> None:
    if args.output == "-":
        args.output, args.json = None, True
    if args.output is not None:
        options.check_output(args.output, args.job, args.store, args.profile)
    check_page(args.report, args.output, args.job, args.store, args.profile, args.previous)
    job = options.job_from(args)
    previous = None if args.previous is None else Plan.load(args.previous)
    if args.replay is None:
        limits = {"max_moved": args.max_moved, "keep_layout": args.keep_layout}
        plan = options.solve(job, args, store=args.store, previous=previous, **limits)
    elif args.store is None:
        raise InvalidInput("--replay needs --store")
    elif args.keep_layout:
        raise InvalidInput("--replay gives a stored plan as it is, so it cannot go with --keep-layout")
    else:
        plan = existing_store(args.store).get(args.replay)
        require_same_inputs(plan.job, job, what=f"the stored plan {args.replay!r}")
    try:
        if args.output is not None:
            plan.save(args.output)
    finally:  # a full disk must not cost the user the result
        print_plan(plan, args)
    if previous and not args.json:
        print(f"\n{diff(previous, plan).describe(args.full)}")
    write_page(args.report, plan, previous, "the previous plan")
    if args.output is not None and not args.json:
        print(f"\nSaved to {args.output}")
