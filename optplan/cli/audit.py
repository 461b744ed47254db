"""`optplan audit` prices the plan in a TorchRec job's log, and compares it with optplan's."""

import argparse
import json
import os
from functools import partial

from optplan.audit import LoggedPlan, read_logged_plan
from optplan.audit.report import audit_figures, logged_blocks, saving_blocks
from optplan.cli import options
from optplan.cli.progress import live_progress
from optplan.cli.report import check_page, write_page
from optplan.display.text import as_text
from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.topology import Topology
from optplan.models.sharding.torchrec_shapes import torchrec_fault
from optplan.plan import Plan
from optplan.planning.task import Task
from optplan.solvers.control.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="a job's log, with the statistics that TorchRec's planner prints")
    parser.add_argument("--topology", metavar="FILE.toml", help="a [topology] section, in place of the guesses")
    parser.add_argument("--optimizer", help=f"{', '.join(Optimizer)} (default: what the log shows)")
    parser.add_argument("--profile", metavar="FILE", help="measured traffic, in place of the log's pooling factors")
    options.add_model_arguments(parser)
    options.add_solver_arguments(parser)
    parser.add_argument("-o", "--output", metavar="PLAN.json", help="save optplan's plan")
    parser.add_argument("--save-logged", metavar="PLAN.json", help="save the log's plan, for `diff` or `--previous`")
    parser.add_argument("--report", metavar="PAGE.html", help="write optplan's plan as a page, beside the log's")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    outputs = [path for path in (args.output, args.save_logged) if path is not None]
    for path in outputs:
        options.check_output(path, args.log, args.topology, args.profile)
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise InvalidInput("--output and --save-logged name the same file")
    check_page(args.report, *outputs, args.log, args.topology, args.profile)
    settings = options.solver_options(args)
    Settings(**settings)  # a wrong option is refused before anything is printed
    topology = None if args.topology is None else Topology.load(args.topology)
    job_options = options.job_options(args)
    given = job_options.pop("optimizer", None), job_options.pop("profile", None)
    logged = read_logged_plan(args.log, topology, *given).priced_with(**job_options)
    if args.save_logged is not None:
        logged.plan.save(args.save_logged)
    if not args.json:
        print(as_text(logged_blocks(logged)), end="\n\n", flush=True)
    with live_progress() as show:
        ours = _solve(
            logged, Settings(**settings, gap_limit=logged.plan.job.gap_limit, progress=partial(show, args.solver))
        )
    print(json.dumps(audit_figures(logged, ours), indent=2) if args.json else as_text(saving_blocks(logged, ours)))
    if args.output is not None:
        ours.save(args.output)
    write_page(args.report, ours, logged.plan if logged.knows_traffic else None, "the log's plan")


def _solve(logged: LoggedPlan, settings: Settings) -> Plan:
    if not logged.knows_traffic:
        return logged.plan
    from optplan.planning.plan_job import plan_job  # the solvers take a while to import

    model = cost_model_of(logged.plan.job)
    is_usable = not (logged.overflow or torchrec_fault(model.job, logged.plan.placements))
    return plan_job(Task(model, settings, start=logged.plan if is_usable else None))
