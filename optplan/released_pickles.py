"""A migration for the plans that earlier releases pickled, which name the modules that their classes were in.

`tests/released` has such pickles. If a class that they name moves, its old module belongs here.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each module that such a pickle names, and the module that has its classes today. Both are below `optplan`.
MOVED = {
    "models.calibration": "models.inputs.calibration",
    "models.constraints": "models.inputs.constraints",
    "models.enums": "models.common.enums",
    "models.job": "models.inputs.job",
    "models.perf_models": "models.step.perf_models",
    "models.placement": "models.sharding.placement",
    "models.pricing": "models.costs.pricing",
    "models.profile": "models.inputs.profile",
    "models.table": "models.inputs.table",
    "models.topology": "models.inputs.topology",
    "models.traffic": "models.inputs.traffic",
    "serialization": "result.serialization",
    "solvers.settings": "solvers.control.settings",
}


class _MovedModules(MetaPathFinder, Loader):
    """Imports a released path as a module that has the names of today's."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        if package != "optplan" or path not in MOVED:
            return None
        return ModuleSpec(name, self, loader_state=f"optplan.{MOVED[path]}")

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        names = vars(importlib.import_module(module.__spec__.loader_state))
        vars(module).update(names | vars(module))


def install() -> None:
    sys.meta_path.insert(0, _MovedModules())
