"""Turns dataclasses into JSON's types and back with cattrs, so that a new field needs no new code."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import StrEnum
from functools import cache
from typing import Any, NoReturn

import numpy as np
from cattrs import BaseValidationError, Converter, ForbiddenExtraKeysError, transform_error
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn
from cattrs.v import format_exception

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import choice, mapping, suggestion
from optplan.models.inputs.topology import Topology
from optplan.models.step.perf_models import BUILT_IN, PerfModel, ShardTimes


class AbsentPerfModel(PerfModel):
    """Stands in for a user's perf model in a plan that was loaded, or sent to another process."""

    def __init__(self, name: str, version: int | str) -> None:
        self._name, self.version = name, version

    @property
    def name(self) -> str:
        return self._name

    def phases(self, shard: ShardTimes) -> NoReturn:
        raise InvalidInput(f"a plan holds only the name of the perf model {self.name!r}; pass it as perf_model=")


def encode(value: Any, keep_defaults: bool = True) -> Any:
    """Returns `value` as lists, dicts, numbers and text. A field whose default is `None` is left out while it is."""
    return _encoder(keep_defaults).unstructure(value)


def decode(kind: Any, data: Any) -> Any:
    """Reverses `encode` for a value of the type `kind`. Data of another shape raises `InvalidInput`."""
    try:
        return _decoder().structure(data, kind)
    except (BaseValidationError, TypeError, ValueError) as error:
        reason, _, place = transform_error(error, "", _worded)[0].rpartition(" @ ")
        raise InvalidInput(f"{place.lstrip('.')}: {reason}" if place else reason) from None


def decode_perf_model(data: Any) -> PerfModel:
    name, version = decode(str, mapping("perf_model", data).get("name")), data.get("version")
    if name in BUILT_IN and BUILT_IN[name].version == version:
        return BUILT_IN[name]()
    return AbsentPerfModel(name, version)


def _perf_model_identity(model: PerfModel) -> dict[str, int | str]:
    # A subclass of a built-in model inherits its name, and must not be taken for it.
    inherited = model.name in BUILT_IN and type(model) not in (BUILT_IN[model.name], AbsentPerfModel)
    version = model.version if type(model.version) is int else str(model.version)
    return {"name": type(model).__name__ if inherited else str(model.name), "version": version}


@cache
def _encoder(keep_defaults: bool) -> Converter:
    converter = Converter(unstruct_collection_overrides={tuple: list})

    def by_field(kind: Any) -> Callable[[Any], Any]:
        if hasattr(kind, "to_dict"):  # its version says how it is stored and not what it is, so fingerprints lack that
            return lambda value: {k: v for k, v in value.to_dict().items() if keep_defaults or k != "format_version"}
        to_dict = make_dict_unstructure_fn(kind, converter, _cattrs_omit_if_default=not keep_defaults)
        optional = {field.name for field in fields(kind) if field.default is None}
        return lambda value: {k: v for k, v in to_dict(value).items() if v is not None or k not in optional}

    converter.register_unstructure_hook_factory(is_dataclass, by_field)
    converter.register_unstructure_hook(PerfModel, _perf_model_identity)
    converter.register_unstructure_hook(StrEnum, str)
    for kind in (int, float, np.generic):
        converter.register_unstructure_hook(kind, _one_spelling)
    return converter


@cache
def _decoder() -> Converter:
    converter = Converter(forbid_extra_keys=True)

    def by_field(kind: Any) -> Callable[[Any, Any], Any]:
        if hasattr(kind, "from_dict"):
            return lambda data, _: kind.from_dict(data)
        construct = make_dict_structure_fn(kind, converter)
        return lambda data, _: construct(mapping(kind.__name__, data), kind)

    converter.register_structure_hook_factory(is_dataclass, by_field)
    converter.register_structure_hook(PerfModel, lambda data, _: decode_perf_model(data))
    converter.register_structure_hook(Topology, lambda data, _: Topology(**mapping("topology", data), warn=False))
    converter.register_structure_hook(StrEnum, lambda data, kind: choice(kind.__name__, data, kind))
    for kind in (bool, int, float, str):
        converter.register_structure_hook(kind, _exactly)
    return converter


def _one_spelling(number: Any) -> Any:
    """Gives 1, 1.0 and NumPy's 1 the same text, and so the same fingerprint."""
    number = number.item() if isinstance(number, np.generic) else number
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _exactly(data: Any, kind: type) -> Any:
    """Refuses what cattrs would coerce, such as 1.5 or "1" for an int."""
    if type(data) is not kind and (type(data), kind) != (int, float):
        raise InvalidInput(f"expected {kind.__name__}, not {data!r:.60}")
    return kind(data)


def _worded(error: BaseException, kind: type | None) -> str:
    if isinstance(error, ForbiddenExtraKeysError):
        key, known = min(error.extra_fields), [field.name for field in fields(error.cl)]
        return f"unknown key {key!r}, perhaps from a newer optplan; {suggestion(key, known)}"
    return str(error) if isinstance(error, InvalidInput) else format_exception(error, kind)
