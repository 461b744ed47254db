"""`optplan store` lists and changes the plans in a store."""

import argparse
import json
import os

from optplan.cli import options
from optplan.cli.show import print_plan
from optplan.display.summary import format_ms
from optplan.display.text import Grid, as_text
from optplan.models.common.errors import InvalidInput
from optplan.plan import Plan
from optplan.store import PlanStore, Record

_PLAN = "an id, a name, or the start of a fingerprint"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)

    def action(name: str, summary: str, plans: str | None = None) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary)
        command.add_argument("store", metavar="STORE", help="the store's file")
        command.add_argument("plan", metavar="PLAN", nargs=plans, help="a plan file" if name == "add" else _PLAN)
        return command

    listing = action("list", "list all plans, or the history of one plan's inputs", plans="?")
    listing.add_argument("--json", action="store_true", help="print JSON")
    options.add_view_arguments(action("show", "print a plan"))
    action("add", "store a plan file as the current plan for its inputs").add_argument("--name")
    action("name", "give a plan a name").add_argument("name", metavar="NAME")
    action("export", "save a plan file").add_argument("-o", "--output", metavar="PLAN.json", required=True)
    action("rollback", "make an earlier plan the current one for its inputs")
    action("remove", "remove plans", plans="+")


def run(args: argparse.Namespace) -> None:
    match args.action:
        case "list":
            _print_records(existing_store(args.store).records(args.plan), args)
        case "show":
            print_plan(existing_store(args.store).get(args.plan), args)
        case "add":
            plan = Plan.load(args.plan)  # first, so that a bad file makes no store
            print(f"Stored as plan {PlanStore(args.store).put(plan, args.name)}")
        case "name":
            print(f"Plan {existing_store(args.store).name(args.plan, args.name)} is now named {args.name}")
        case "export":
            options.check_output(args.output, args.store)
            existing_store(args.store).get(args.plan).save(args.output)
        case "rollback":
            print(f"Plan {existing_store(args.store).rollback(args.plan)} is now replayed for its inputs")
        case "remove":
            for plan_id in existing_store(args.store).remove(*args.plan):
                print(f"Removed plan {plan_id}")


def existing_store(path: str) -> PlanStore:
    """Opens a store only if it exists, since a misspelt path must not make an empty one."""
    if not os.path.exists(path):
        raise InvalidInput(f"{path}: there is no such plan store")
    return PlanStore(path)


def _print_records(records: list[Record], args: argparse.Namespace) -> None:
    if args.json:
        print(json.dumps([record._asdict() | {"created": record.created.isoformat()} for record in records], indent=2))
        return
    rows = [
        (
            f"*{record.id}" if record.current else str(record.id),
            ", ".join(record.names),
            record.fingerprint[:12],
            f"{record.created:%Y-%m-%d %H:%M}",
            f"{record.tables:,}",
            f"{record.world_size:,}",
            record.solver or "-",
            format_ms(record.critical_path_ms),
            format_ms(record.lower_bound_ms),
        )
        for record in records
    ]
    titles = ("id", "names", "fingerprint", "stored (UTC)", "tables", "ranks", "solver", "ms", "bound ms")
    print(as_text([Grid(titles, "><<<>><>>", rows), "* is replayed for its inputs"] if rows else ["No plans"]))
