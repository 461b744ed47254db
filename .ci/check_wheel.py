"""Run beside an installed wheel: it must be complete, and every solver must work without torch."""

import importlib.util
import os
import sys
from importlib.metadata import version
from pathlib import Path

import optplan
from optplan import Constraints, Plan, Table, Topology, optimize


def files_under(package: Path) -> set[Path]:
    return {
        Path(folder, name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


source, installed = Path(sys.argv[1], "optplan"), Path(optplan.__file__).parent
assert installed != source
assert not (missing := files_under(source) - files_under(installed)), f"not in the wheel: {sorted(missing)}"
assert importlib.util.find_spec("torch") is None
assert Plan.load("plan.json").gap < 0.3

# Only an engine can prove this plan optimal: the loads do not balance.
tables = [Table(f"t{length}", 10_000, 128, pooling_factors=length) for length in (310, 290, 230, 200, 130)]
whole = {"*": Constraints(sharding_types=["table_wise"])}
for solver in ("lp", "cpsat", "auto"):
    assert optimize(Topology(3), tables, constraints=whole, solver=solver, work_limit=5).status == "optimal", solver
optimize(Topology(1, device="cpu"), [Table("item", 100, 8)], solver="greedy").save("small.json")  # to train next
print(f"The wheel works on Python {sys.version.split()[0]} with PuLP {version('pulp')}.")
