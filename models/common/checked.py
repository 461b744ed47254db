"""The base of the input classes, which has cattrs convert a constructor's arguments to the types of the fields."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from enum import StrEnum
from functools import cache
from typing import Annotated, Any, get_args, get_origin

from cattrs import Converter

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import choice, flag, instance, text

_FIELD = "<field>"  # stands for the field's name in a message, as cattrs does not pass that to its hooks


class Checked:
    """A frozen dataclass whose constructor takes any spelling of a value, and keeps the canonical one.

    A field of type `Annotated[int, whole_number, 1, 8]` is checked by `whole_number(field, value, 1, 8)`. Text, flags,
    enums and instances need no annotation. A field has the default that the constructor gives it, and so does a pickle
    from before the field existed.
    """

    def __init_subclass__(cls) -> None:
        bare_fields = inspect.get_annotations(cls).keys() - vars(cls).keys()
        for name, parameter in inspect.signature(cls.__init__).parameters.items():
            if name in bare_fields and parameter.default is not parameter.empty:
                setattr(cls, name, parameter.default)

    def _set(self, arguments: Mapping[str, Any], **replaced: Any) -> None:
        """Checks and sets each field that is in `replaced`, or else in `arguments`."""
        values = {**arguments, **replaced}
        kind: type = type(self)
        try:
            for name, annotation, convert in _converters(kind):
                if name in values:
                    self.__dict__[name] = convert(values[name], annotation)
        except InvalidInput as error:
            raise InvalidInput(str(error).replace(_FIELD, name, 1)) from None


@cache
def _converters(kind: Any) -> list[tuple[str, Any, Callable[[object, object], object]]]:
    return [(field.name, field.type, _converter.get_structure_hook(field.type)) for field in fields(kind)]


def _annotated(annotated: Any) -> Callable[[object, object], object]:
    kind, check, *limits = get_args(annotated)
    convert = _converter.get_structure_hook(kind)
    return lambda value, _: convert(check(_FIELD, value, *limits), kind)


def _instance(value: object, kind: type) -> object:
    return instance(_FIELD, value, kind)


_converter = Converter(detailed_validation=False, structure_fallback_factory=lambda _: _instance)
_converter.register_structure_hook(str, lambda value, _: text(_FIELD, value))
_converter.register_structure_hook(bool, lambda value, _: flag(_FIELD, value))
_converter.register_structure_hook(StrEnum, lambda value, kind: choice(_FIELD, value, kind))
_converter.register_structure_hook_func(is_dataclass, _instance)
_converter.register_structure_hook_factory(lambda kind: get_origin(kind) is Annotated, _annotated)
