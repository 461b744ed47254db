"""Keeps the import paths of earlier releases alive, for the programs and pickles that name them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each released module, and the module that has its names today. Both are below `optplan`.
MOVED = {
    "comparison": "planning.comparison",
    "difference": "analysis.difference",
    "explain": "analysis.explain",
    "report": "display.report",
    "serialization": "result.serialization",
    "transfers": "models.costs.transfers",
    "models.calibration": "models.inputs.calibration",
    "models.constraints": "models.inputs.constraints",
    "models.enums": "models.common.enums",
    "models.errors": "models.common.errors",
    "models.job": "models.inputs.job",
    "models.perf_models": "models.step.perf_models",
    "models.placement": "models.sharding.placement",
    "models.pricing": "models.costs.pricing",
    "models.profile": "models.inputs.profile",
    "models.table": "models.inputs.table",
    "models.topology": "models.inputs.topology",
    "models.traffic": "models.inputs.traffic",
    "solvers.settings": "solvers.control.settings",
    "runtime.bench": "measure.bench",
    "runtime.bench.timing": "measure.timing",
    "runtime.cache": "runtime.lookups.cache",
    "runtime.calibration": "measure.calibration",
    "runtime.calibration.probes": "measure.calibration.probes",
}


class _MovedModules(MetaPathFinder, Loader):
    """Imports a released path as a module that has the names of today's."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        if package != "optplan" or path not in MOVED:
            return None
        return ModuleSpec(name, self, loader_state=f"optplan.{MOVED[path]}", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        names = vars(importlib.import_module(module.__spec__.loader_state))
        vars(module).update(names | vars(module))


def install() -> None:
    """Also imports the paths that need no torch, because `import optplan` made them attributes of their packages."""
    sys.meta_path.insert(0, _MovedModules())
    for path in MOVED:
        if not path.startswith("runtime"):
            importlib.import_module(f"optplan.{path}")
