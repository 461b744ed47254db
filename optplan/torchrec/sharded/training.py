"""How the tables train: by `shard`'s arguments, or else by `apply_optimizer_in_backward` and the sharders."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optplan.models.common.enums import DataType, Optimizer
from optplan.models.common.errors import InvalidInput, about
from optplan.models.inputs.job import Job
from optplan.runtime.lookups.table_settings import TableSettings, checked_patterns, settings_by_table
from optplan.torchrec.reading.optimizers import optimizer_of
from optplan.torchrec.sharded.found import FoundCollection, FoundTable
from optplan.torchrec.sharded.managed_collisions import eviction_of

# What a fused kernel has where it is told nothing, whatever the defaults of the optimizer's class.
_DEFAULTS = {"eps": 1e-8, "beta1": 0.9, "beta2": 0.999}
_READ = {*_DEFAULTS, "optimizer", "learning_rate", "max_gradient", "gradient_clipping"}
# These say how an optimizer or a kernel runs, and not what it computes.
_IGNORED = {
    *(
        "foreach",
        "fused",
        "capturable",
        "bounds_check_mode",
        "enforce_hbm",
        "prefetch_pipeline",
        "use_experimental_tbe",
    ),
    *("cache_algorithm", "cache_load_factor", "cache_reserved_memory", "cache_sets", "multipass_prefetch_config"),
    *("gather_uvm_cache_stats", "record_cache_metrics", "stats_reporter_config", "uvm_host_mapped"),
    *("uvm_non_rowwise_momentum", "embedding_table_index_type", "embedding_table_offset_type"),
}


@dataclass(frozen=True)
class Training:
    """What the model and its sharders say of the tables, where `shard`'s arguments leave that open.

    Attributes:
        optimizer: The job's: that of the argument, or one that the model gives all its tables, or else `None`.
        optimizers: Those that the model gives to tables, by their names.
        unrated: The tables that the model wants stepped in backward, though nothing has given their rate.
        frozen: Those whose weights require no gradient.
        fused_params: All that TorchRec would pass to each table's TBE.
        rated: Those whose rate is the model's. `with_per_table` finds them.
    """

    optimizer: Optimizer | str | None
    optimizers: Mapping[str, Optimizer]
    settings: Mapping[str, TableSettings]
    unrated: frozenset[str]
    frozen: frozenset[str]
    fused_params: Mapping[str, Mapping[str, Any]]
    rated: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        collections: Sequence[FoundCollection],
        sharders: Sequence[Any],
        optimizer: Optimizer | str | None,
        **arguments: Any,
    ) -> "Training":
        """`arguments` are fields of `TableSettings`, which win over the model's unless they are `None`."""
        by_type, optimizers, settings, fused_params = _fused_params(sharders), {}, {}, {}
        overruled: dict[str, Any] = {field: None for field, value in arguments.items() if value is not None}
        for collection in collections:
            for found in collection.tables:
                marked = getattr(found.weight, "_optimizer_kwargs", [{}])[0]  # which wins, as in TorchRec
                given = _as_fbgemm(by_type.get(collection.sharded_as, {})) | _as_fbgemm(marked)
                with about(f"cannot shard table {found.table.name!r}"):
                    kind, own = _read(found, given)
                fused_params[found.table.name] = given
                evict = None if found.id_map is None else eviction_of(found.id_map)
                settings[found.table.name] = replace(own, evict=evict, **overruled)
                if kind is not None:
                    optimizers[found.table.name] = kind
        has_rate, has_all = "learning_rate" in overruled, len(optimizers) == len(settings)
        unrated = frozenset(name for name in optimizers if settings[name].learning_rate is None and not has_rate)
        if optimizer is None and has_all and len(set(optimizers.values())) == 1:
            optimizer = next(iter(optimizers.values()))
        elif optimizer is not None and (has_all or has_rate):  # otherwise it is for the tables that have none
            optimizers = {}
        frozen = (found.table.name for each in collections for found in each.tables if not found.weight.requires_grad)
        return cls(optimizer, optimizers, settings, unrated, frozenset(frozen), fused_params)

    def with_per_table(self, per_table: Mapping[str, TableSettings], job: Job) -> "Training":
        """`per_table` wins over what the model says."""
        patterns, settings, rated = checked_patterns(per_table, job), {}, set()
        for name, own in settings_by_table(patterns, job).items():
            settings[name] = replace(self.settings[name], **{k: v for k, v in vars(own).items() if v is not None})
            if own.learning_rate is None and settings[name].learning_rate is not None:
                rated.add(name)
            if name in self.unrated and own.learning_rate is None and not (own.frozen or job.inference):
                raise InvalidInput(
                    f"table {name!r} has an optimizer from apply_optimizer_in_backward or a sharder's fused_params, "
                    "but no rate; give one there, or pass learning_rate="
                )
        thawed = (name for key, own in patterns.items() if own.frozen is False for name in job.names_matching(key))
        return replace(self, settings=settings, frozen=self.frozen.difference(thawed), rated=frozenset(rated))


def _fused_params(sharders: Sequence[Any]) -> dict[type, Mapping[str, Any]]:
    if not isinstance(sharders, Sequence) or not all(hasattr(each, "module_type") for each in sharders):
        raise InvalidInput(f"sharders must be a list of TorchRec's sharders, not {sharders!r}")
    return {each.module_type: getattr(each, "fused_params", None) or {} for each in sharders}


def _read(found: FoundTable, given: Mapping[str, Any]) -> tuple[Optimizer | None, TableSettings]:
    classes, fused = getattr(found.weight, "_optimizer_classes", []), optimizer_of(found.weight, given)
    if not fused.is_ours or len(classes) > 1:
        name = " with ".join(each.__name__ for each in classes) or given["optimizer"]
        raise InvalidInput(f"the runtime does not have its optimizer, {name}")
    for key, value in given.items():
        if key not in _READ | _IGNORED and not _is_as_here(key, value, found):
            advice = "; per_table= gives a decoupled one" if key == "weight_decay" else ""
            raise InvalidInput(
                f"the runtime does not have {key}={value!r}, which the model or its sharder gives{advice}"
            )
    if getattr(given.get("optimizer"), "name", None) == "NONE":  # which leaves the table to the job's own optimizer
        return None, TableSettings()
    if not classes and not given.keys() & {"optimizer", "learning_rate"}:
        return None, TableSettings(eps=given.get("eps"), max_gradient=_max_gradient(given))
    eps, *betas = (given.get(key, default) for key, default in _DEFAULTS.items())
    settings = TableSettings(given.get("learning_rate"), eps=eps, betas=tuple(betas), max_gradient=_max_gradient(given))
    return fused.nearest, settings


def _as_fbgemm(settings: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {"learning_rate" if key == "lr" else key: value for key, value in settings.items()}
    if "betas" in renamed:
        renamed["beta1"], renamed["beta2"] = renamed.pop("betas")
    return renamed


def _is_as_here(key: str, value: Any, found: FoundTable) -> bool:
    if key == "stochastic_rounding":
        return bool(value) or found.table.dtype is DataType.FP32
    return not value or getattr(value, "name", None) in ("NONE", "FP32")


def _max_gradient(given: Mapping[str, Any]) -> float | None:
    if "max_gradient" in given and "gradient_clipping" not in given:
        warnings.warn(
            "max_gradient applies here, though FBGEMM ignores it without gradient_clipping=True", stacklevel=5
        )
    return given.get("max_gradient", 1.0) if given.get("gradient_clipping", "max_gradient" in given) else None
