"""Dataclasses to and from JSON's types, field by field, so that a new field needs no new code."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, NoReturn, Union, get_args, get_origin, get_type_hints

import numpy as np

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import suggestion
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
    """Plain lists, dicts, numbers and text. A field that is `None` by default is always left out while it is."""
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)  # so that 1, 1.0 and -0.0 each have one spelling
    if isinstance(value, tuple | list):
        return [encode(item, keep_defaults) for item in value]
    if isinstance(value, PerfModel):
        return _perf_model_identity(value)
    if hasattr(value, "to_dict"):
        # Its format's version says how it is stored and not what it is, so fingerprints leave that out too.
        return {key: item for key, item in value.to_dict().items() if keep_defaults or key != "format_version"}
    if is_dataclass(value):
        kind: type = type(value)
        return {
            name: encode(item, keep_defaults)
            for name, default in _defaults(kind).items()
            if not _is_default(item := getattr(value, name), default) or (keep_defaults and item is not None)
        }
    if isinstance(value, Mapping):
        return {str(key): encode(item, keep_defaults) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return encode(value.tolist())
    raise TypeError(f"cannot store a {type(value).__name__}")


def decode(kind: Any, data: Any) -> Any:
    """The inverse of `encode`, for a value of the type `kind`. Raises `InvalidInput` for data of another shape."""
    return _decoder(kind)(data)


def decode_perf_model(data: Any) -> PerfModel:
    name, version = decode(str, _expect(data, dict).get("name")), decode(int | str, data.get("version"))
    if name in BUILT_IN and BUILT_IN[name].version == version:
        return BUILT_IN[name]()
    return AbsentPerfModel(name, version)


def _perf_model_identity(model: PerfModel) -> dict[str, int | str]:
    # A subclass of a built-in model inherits its name, and must not be taken for it.
    inherited = model.name in BUILT_IN and type(model) not in (BUILT_IN[model.name], AbsentPerfModel)
    version = model.version if type(model.version) is int else str(model.version)
    return {"name": type(model).__name__ if inherited else str(model.name), "version": version}


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    """Each field that the constructor takes, with its default there or else in the class."""
    given = {name: p.default for name, p in inspect.signature(kind).parameters.items() if p.default is not p.empty}
    return {field.name: given.get(field.name, field.default) for field in fields(kind) if field.init}


def _is_default(value: Any, default: Any) -> bool:
    return default is not MISSING and not isinstance(value, np.ndarray) and value == default


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return lambda data: _decode_any_of(parts, data)
    if origin in (NoneType, bool, int, str):
        return lambda data: _expect(data, origin)
    if origin is float:
        return lambda data: float(_expect(data, float, int))
    if origin is PerfModel:
        return decode_perf_model
    if hasattr(origin, "from_dict"):
        return origin.from_dict
    if is_dataclass(origin):
        return _dataclass_decoder(origin)
    if issubclass(origin, Enum):
        return origin
    if issubclass(origin, Mapping):
        key, item = map(_decoder, parts)
        return lambda data: {key(name): item(value) for name, value in _expect(data, dict).items()}
    if origin is np.ndarray:
        return lambda data: np.array(_expect(data, list), get_args(parts[1])[0])
    if hasattr(origin, "_fields"):
        return lambda data: origin(*decode(tuple[*get_type_hints(origin).values()], data))  # type: ignore[misc]
    if parts[-1] is ...:
        item = _decoder(parts[0])
        return lambda data: tuple(map(item, _expect(data, list)))
    return lambda data: tuple(decode(part, value) for part, value in zip(parts, _expect(data, list), strict=True))


def _dataclass_decoder(kind: Any) -> Callable[[Any], Any]:
    hints, names = get_type_hints(kind), _defaults(kind)

    def decode_fields(data: Any) -> Any:
        values = {}
        for name, value in _expect(data, dict).items():
            if name not in names:
                raise InvalidInput(f"unknown key {name!r}, perhaps from a newer optplan; {suggestion(name, names)}")
            try:
                values[name] = decode(hints[name], value)
            except ValueError as error:
                raise InvalidInput(f"{name}: {error}") from None
        try:
            return kind(**values)
        except TypeError:
            missing = [name for name, default in names.items() if default is MISSING and name not in values]
            raise InvalidInput(f"needs the keys {missing}") from None

    return decode_fields


def _decode_any_of(kinds: tuple[Any, ...], data: Any) -> Any:
    errors = []
    for kind in kinds:
        try:
            return decode(kind, data)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _expect(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise InvalidInput(f"expected {kinds[0].__name__}, not {data!r:.60}")
    return data
