"""`optplan diff` shows what changes between two plans."""

import argparse
import json

from optplan.analysis.difference import diff
from optplan.cli import options
from optplan.cli.store import existing_store
from optplan.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json")
    parser.add_argument("new", metavar="NEW.json")
    parser.add_argument("--store", metavar="STORE", help="OLD and NEW are ids or names in this store")
    options.add_view_arguments(parser)


def run(args: argparse.Namespace) -> None:
    load = Plan.load if args.store is None else existing_store(args.store).get
    result = diff(load(args.old), load(args.new))
    if not args.json:
        print(result.describe(args.full))
        return
    summary = {key: getattr(result, key) for key in ("moved_bytes", "added", "dropped", "resized", "warnings")}
    summary["moved_bytes_by_table"] = {change.table: change.moved_bytes for change in result.changes}
    summary["critical_path_ms"] = {"old": result.old.critical_path_ms, "new": result.new.critical_path_ms}
    summary["cost_model"] = {"old": result.old.cost_model, "new": result.new.cost_model}
    summary["saving"] = result.saving and result.saving.figures()
    if args.full:
        summary["transfers"] = [transfer._asdict() for transfer in result.transfers]
    print(json.dumps(summary, indent=None if args.full else 2))
