"""How the tables train: by `shard`'s arguments, or else as `apply_optimizer_in_backward` has marked them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput
from optplan.models.inputs.job import Job
from optplan.runtime.lookups.table_settings import TableSettings, checked_patterns, settings_by_table
from optplan.torchrec.reading.optimizers import optimizer_of
from optplan.torchrec.sharded.found import FoundTable

# What a fused kernel has where it is told nothing, whatever the defaults of the optimizer's class.
_DEFAULTS = {"learning_rate": 0.01, "eps": 1e-8, "beta1": 0.9, "beta2": 0.999}


@dataclass(frozen=True)
class Training:
    """`optimizer` is `None` if nothing names one. `rates` are those of the tables that have their own."""

    optimizer: Optimizer | str | None
    learning_rate: float
    eps: float
    betas: tuple[float, float]
    rates: Mapping[str, float]
    frozen: frozenset[str]

    @classmethod
    def of(
        cls,
        tables: Sequence[FoundTable],
        optimizer: Optimizer | str | None,
        learning_rate: float | None,
        eps: float | None,
        betas: tuple[float, float] | None,
    ) -> "Training":
        marks = {found.table.name: _marks(found) for found in tables if found.weight.requires_grad}

        def shared(argument: str, given: Any, *keys: str) -> Any:
            values = {name: tuple(each[key] for key in keys) for name, each in marks.items()}
            if given is None and len(set(values.values())) > 1:
                (one, first), (other, second) = list({v: (name, v) for name, v in values.items()}.values())[:2]
                raise InvalidInput(
                    f"the runtime has one {argument} for all tables, but {one!r} has {', '.join(map(str, first))} "
                    f"and {other!r} has {', '.join(map(str, second))}; pass {argument}="
                )
            common = next(iter(values.values()), tuple(map(_DEFAULTS.get, keys)))
            return given if given is not None else common if len(keys) > 1 else common[0]

        is_marked = any(hasattr(found.weight, "_optimizer_classes") for found in tables)
        rates = {name: each["learning_rate"] for name, each in marks.items() if learning_rate is None}
        if learning_rate is None:
            learning_rate = next(iter(rates.values()), _DEFAULTS["learning_rate"])
        return cls(
            shared("optimizer", optimizer, "optimizer") if is_marked else optimizer,
            learning_rate,
            shared("eps", eps, "eps"),
            shared("betas", betas, "beta1", "beta2"),
            {name: rate for name, rate in rates.items() if rate != learning_rate},
            frozenset(found.table.name for found in tables if not found.weight.requires_grad),
        )

    def by_table(self, per_table: Mapping[str, TableSettings] | None, job: Job) -> dict[str, TableSettings]:
        """Each table's settings. `per_table` wins over what the model says."""
        patterns = checked_patterns({} if per_table is None else per_table, job)
        settings = settings_by_table(patterns, job)
        decided = {
            name for key, given in patterns.items() if given.frozen is not None for name in job.names_matching(key)
        }
        for name in self.frozen - decided:
            settings[name] = replace(settings[name], frozen=True)
        for name, rate in self.rates.items():
            if settings[name].learning_rate is None:
                settings[name] = replace(settings[name], learning_rate=rate)
        return settings


def _marks(found: FoundTable) -> dict[str, Any]:
    """The table's optimizer and its settings, under FBGEMM's names."""
    classes = getattr(found.weight, "_optimizer_classes", None)
    if not classes:
        return {**_DEFAULTS, "optimizer": Optimizer.SGD}
    given, fused = dict(getattr(found.weight, "_optimizer_kwargs", [{}])[0]), optimizer_of(found.weight, {})
    if "lr" in given:
        given["learning_rate"] = given.pop("lr")
    if "betas" in given:
        given["beta1"], given["beta2"] = given.pop("betas")
    problem = f"cannot shard table {found.table.name!r}: the runtime does not have"
    if not fused.is_ours or len(classes) > 1:
        raise InvalidInput(f"{problem} its optimizer, {' with '.join(each.__name__ for each in classes)}")
    for key, value in given.items():
        if value and key not in (*_DEFAULTS, "optimizer"):
            advice = "; per_table= gives a decoupled one" * (key == "weight_decay")
            raise InvalidInput(f"{problem} {key}={value!r}, which apply_optimizer_in_backward was given{advice}")
    return _DEFAULTS | given | {"optimizer": fused.nearest}
