"""`optplan profile` measures sample files, and writes their profile."""

import argparse
import re
from pathlib import Path

import numpy as np

from optplan.cli.options import check_output
from optplan.display.text import Grid, as_text, counted
from optplan.files import read_job, read_tables
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.profile import Profile, TableProfile
from optplan.models.inputs.table import Table
from optplan.models.inputs.traffic import miss_rates
from optplan.profiling import Profiler, save_profile
from optplan.profiling.layout import FORMATS

_SHOWN_LOAD_FACTORS = (0.01, 0.1, 0.5)
_SHOWN_SHARDS = 8
_MOST_SHOWN_TABLES = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB.toml", help="a job file, or a tables file")
    parser.add_argument(
        "samples",
        nargs="+",
        metavar="SAMPLES",
        help="Parquet, CSV or NumPy files, or folders of them, in training order, with a column for each feature",
    )
    parser.add_argument("-o", "--output", default="profile.json", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--modulo", action="store_true", help="take each id modulo its table's rows")
    parser.add_argument("--format", choices=FORMATS, help="Criteo's click logs; implies --hex and --modulo")
    parser.add_argument("--columns", metavar="NAME,...", help="name all the columns, in place of a header")
    parser.add_argument("--hex", action="store_true", help="the ids in text are hexadecimal")
    parser.add_argument(
        "--bag-separator", type=_unescaped, metavar="CHAR", help=r"what separates the ids in a cell, such as : or \x03"
    )


def run(args: argparse.Namespace) -> None:
    check_output(args.output, args.job, *args.samples)
    if Path(args.output).suffix.lower() in (".parquet", ".pq", ".npy", ".npz", ".gz"):
        raise InvalidInput(f"{args.output}: looks like a sample file; choose a name such as profile.json")
    tables = tables_of(args.job)
    profiler = Profiler(tables, modulo=args.modulo)
    profiler.read(
        *args.samples, format=args.format, columns=args.columns, hex=args.hex, bag_separator=args.bag_separator
    )
    profile = profiler.profile()
    save_profile(profile, args.output)
    measured = [profile.by_name[each.name].at_capacity_of(each) for each in tables if each.name in profile.by_name]
    print(_describe(Profile(measured), args.output))


def _unescaped(text: str) -> str:
    """Reads Python's escapes, since a control character is hard to type in a shell."""
    escapes = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3][0-7]{0,2}|[t\\])"
    return re.sub(escapes, lambda escape: escape[0].encode().decode("unicode_escape"), text)


def tables_of(path: str) -> list[Table]:
    if Path(path).suffix.lower() in (".csv", ".tsv"):
        return read_tables(path)
    return list(read_job(path, profile=None).tables)  # its profile may be the one to be written


def _describe(profile: Profile, output: str) -> str:
    largest = sorted(profile.tables, key=lambda table: -table.rows)[:_MOST_SHOWN_TABLES]
    sizes = [f"{factor:.0%} cache" for factor in _SHOWN_LOAD_FACTORS]
    titles = ["table", "rows", "pooling factors", *sizes, f"busiest 1/{_SHOWN_SHARDS}"]
    rows = [_summary(table) for table in largest]
    shown = f" These are the {len(largest)} largest." if len(largest) < len(profile.tables) else ""
    return as_text(
        [
            f"Wrote the profile of {counted(len(profile.tables), 'table')} to {output}.{shown}",
            Grid(titles, "<" + ">" * (len(titles) - 1), rows),
            "The percentages are of a table's ids: those that miss each cache, and those in its busiest row shard.",
        ]
    )


def _summary(table: TableProfile) -> list[str]:
    factors = [f"{factor:.4g}" for factor in table.pooling_factors.values()]
    cells = [table.name, f"{table.rows:,}", "|".join([*factors[:4], "..."] if len(factors) > 4 else factors)]
    if not table.miss_curves:
        return cells + ["-"] * (len(_SHOWN_LOAD_FACTORS) + 1)
    shares = (table.row_edges, table.id_shares) if table.row_edges else ((0, table.rows), (0, 1))
    below = np.interp(np.linspace(0, table.rows, _SHOWN_SHARDS + 1), *shares)
    return cells + [f"{share:.1%}" for share in (*miss_rates(table, _SHOWN_LOAD_FACTORS), np.diff(below).max())]
