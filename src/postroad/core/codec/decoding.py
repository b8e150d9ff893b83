"""JSON to values of an annotated type.

msgspec decodes most annotations itself. For a class that it does not know, it calls
`_decode_custom`. An annotation that it refuses, such as a union of two dataclasses, is replaced
by a `Placeholder` class, so that it reaches `_decode_custom` too.
"""

import collections
import functools
import os
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import GenericAlias
from typing import (
    Annotated,
    Any,
    Literal,
    LiteralString,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
)
from uuid import UUID

import msgspec

from postroad.core.codec import models
from postroad.core.codec.encoding import TEXT_TYPES, encode
from postroad.core.codec.hints import (
    Field,
    class_of,
    is_alias,
    is_pydantic,
    is_pydantic_type,
    is_subclass,
    is_union,
    label,
    reachable,
    record_fields,
    unwrap,
    unwrap_once,
)
from postroad.core.codec.unions import Decode, union_converter

Convert = Callable[[Any], Any]
"""Builds a value of some type from parsed JSON."""

_JSON_TYPES = (dict, list, str, int, float, bool, type(None))
_SCALARS = (str, int, float, bytes, Decimal)
_ARRAYS = (list, tuple, set, frozenset, collections.deque, collections.UserList)
_MISSING: Any = object()


class Placeholder(type):
    """A class that stands in for an annotation that msgspec refuses."""

    convert: Convert
    alternatives: list[Any]
    """Annotations that msgspec accepts and that together describe the same JSON."""

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec checks the class of what `convert` returns.


def build_decoder(annotation: Any) -> Decode:
    """Raises NameError if the annotation refers ahead, and TypeError if it cannot be used."""
    if is_pydantic(annotation):
        return annotation.model_validate_json  # type: ignore[no-any-return]
    return _decoder(adapt(annotation))


def adapt(annotation: Any) -> Any:
    """The annotation, with placeholders for the parts that msgspec refuses."""
    return _Adapter().adapt(annotation)


def why_impossible(annotation: Any, parents: tuple[Any, ...] = ()) -> str | None:
    """Why no value of this annotation can ever be sent. None if some value can."""
    annotation = unwrap(annotation)
    if annotation in parents:
        return None
    parents = (*parents, annotation)
    cls = class_of(annotation)
    if is_union(annotation):
        reasons = [why_impossible(member, parents) for member in get_args(annotation)]
        return reasons[0] if all(reasons) else None
    if (fields := record_fields(annotation)) is not None:
        for field in (field for field in fields if field.required):
            if field.name.startswith("_") and hasattr(cls, "__attrs_attrs__"):
                return f"{label(cls)}.{field.name} is private, and private attributes are not sent"
            if reason := why_impossible(field.annotation, parents):
                return reason
        return None
    if not isinstance(cls, type) or is_pydantic(cls) or is_pydantic_type(cls):
        return None
    if not _is_refused(annotation) and _is_custom(cls) and _converter(annotation) is None:
        return f"JSON cannot hold a {label(cls)}"
    return None


class _Adapter:
    """Adapts one annotation. It remembers its placeholders, so that a type may contain itself."""

    def __init__(self) -> None:
        self._placeholders: list[tuple[Any, Placeholder]] = []

    def adapt(self, annotation: Any) -> Any:
        if get_origin(annotation) in (Required, NotRequired):
            return self.adapt(get_args(annotation)[0])
        # The list resolves every name first. If msgspec met an undefined one, it would keep
        # what it had learned so far on the classes.
        if not any(map(_is_refused, list(reachable(annotation)))):
            return annotation
        bare = unwrap(annotation)
        if bare is LiteralString:
            return str
        if get_origin(annotation) is Annotated and _is_container(bare):
            inner, *constraints = get_args(annotation)
            if inner is bare:
                return Annotated[self._adapt_items(bare), *constraints]
        for known, placeholder in self._placeholders:
            if known == bare:
                return placeholder
        placeholder = Placeholder(getattr(bare, "__name__", "Union"), (), {})
        self._placeholders.append((bare, placeholder))
        placeholder.alternatives, placeholder.convert = self._build(bare)
        return placeholder

    def _build(self, annotation: Any) -> tuple[list[Any], Convert]:
        if is_union(annotation):
            members = _members(annotation)
            adapted = [self.adapt(member) for member in members]
            return adapted, union_converter(list(zip(members, map(_decoder, adapted), strict=True)))
        if (fields := record_fields(annotation)) is not None:
            return self._build_record(class_of(annotation), fields)
        if is_pydantic_type(annotation):
            validate = models.adapter(annotation).validate_json
            return [Any], lambda value: validate(msgspec.json.encode(value))
        if get_origin(annotation) is Literal or is_subclass(annotation, Enum):
            return [Any], _choice_converter(get_args(annotation) or tuple(annotation))
        adapted_container = self._adapt_items(annotation)
        return [adapted_container], _via_json(adapted_container)

    def _adapt_items(self, container: Any) -> Any:
        return GenericAlias(class_of(container), tuple(map(self.adapt, get_args(container))))

    def _build_record(self, cls: Any, fields: list[Field]) -> tuple[list[Any], Convert]:
        """Decode into a Struct of the same shape, and build the record from its fields."""
        in_json = getattr(cls, "__struct_encode_fields__", [field.name for field in fields])
        specs = [
            (f"field{i}", self.adapt(field.annotation), _field(name, field.required))
            for i, (field, name) in enumerate(zip(fields, in_json, strict=True))
        ]
        shape = msgspec.defstruct(cls.__name__, specs, kw_only=True, **_struct_options(cls))
        to_shape = _via_json(shape)

        def convert(value: Any) -> Any:
            values = zip(fields, msgspec.structs.astuple(to_shape(value)), strict=True)
            return _construct(cls, {f.name: item for f, item in values if item is not _MISSING})

        return [shape], convert


def _field(name: str, required: bool) -> Any:
    if required:
        return msgspec.field(name=name)
    return msgspec.field(name=name, default_factory=lambda: _MISSING)


def _struct_options(cls: Any) -> dict[str, Any]:
    if not issubclass(cls, msgspec.Struct):
        return {"array_like": issubclass(cls, tuple)}
    names = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
    return {name: getattr(cls.__struct_config__, name) for name in names}


def _construct(cls: Any, values: dict[str, Any]) -> Any:
    declared = getattr(cls, "__attrs_attrs__", None)
    declared = declared or getattr(cls, "__dataclass_fields__", {}).values()
    late = {f.name: values.pop(f.name) for f in declared if not f.init and f.name in values}
    aliases = {f.name: getattr(f, "alias", f.name) for f in declared}
    record = cls(**{aliases.get(name, name): value for name, value in values.items()})
    for name, value in late.items():
        object.__setattr__(record, name, value)
    return record


def _is_container(annotation: Any) -> bool:
    return is_subclass(get_origin(annotation), (*_ARRAYS, dict)) and not record_fields(annotation)


def _is_refused(annotation: Any) -> bool:
    """Whether msgspec cannot decode this annotation, whatever the annotations inside it are."""
    if isinstance(annotation, TypeVar):
        return bool(annotation.__constraints__)
    if is_alias(annotation):
        # msgspec cannot follow an alias that contains itself.
        return annotation in reachable(unwrap_once(annotation))
    if unwrap_once(annotation) is not annotation:
        return False
    if is_union(annotation):
        stubs = [_stub(member) for member in _members(annotation)]
        return not _compiles(Union[tuple(stubs)])  # noqa: UP007
    if get_origin(annotation) is Literal or is_subclass(annotation, Enum):
        return not _compiles(annotation)
    # Validation may return another class than the annotated one: an `EmailStr` is a plain str.
    return annotation is LiteralString or (is_pydantic_type(annotation) and _is_custom(annotation))


def _members(union: Any) -> list[Any]:
    """The members of a union, including those of unions that hide behind an alias."""
    return [
        each
        for member in get_args(union)
        for each in (_members(unwrap(member)) if is_union(unwrap(member)) else [member])
    ]


def _stub(member: Any) -> Any:
    """A type that msgspec treats like this member of a union, with nothing inside to refuse."""
    member = unwrap(member)
    cls = class_of(member)
    if record_fields(member) is not None:
        return msgspec.defstruct("Stub", [], **_struct_options(cls))
    if cls is not Literal and get_args(member):
        return GenericAlias(cls, (type("Stub", (), {}),) * len(get_args(member)))
    return member


def _compiles(annotation: Any) -> bool:
    try:
        msgspec.json.Decoder(annotation)
    except TypeError:
        return False
    return True


def _is_custom(cls: Any) -> bool:
    """Whether msgspec leaves this class to `_decode_custom`."""
    return isinstance(msgspec.inspect.type_info(cls), msgspec.inspect.CustomType)


def _choice_converter(choices: tuple[Any, ...]) -> Convert:
    by_json = {encode(choice): choice for choice in choices}

    def convert(value: Any) -> Any:
        if (text := encode(value)) not in by_json:
            raise ValueError(f"Invalid enum value {value!r}")
        return by_json[text]

    return convert


def _decoder(adapted: Any) -> Decode:
    return msgspec.json.Decoder(adapted, dec_hook=_decode_custom).decode


def _via_json(adapted: Any) -> Convert:
    decode = _decoder(adapted)
    return lambda value: decode(msgspec.json.encode(value))


def _decode_custom(annotation: Any, value: Any) -> Any:
    if isinstance(annotation, Placeholder):
        return annotation.convert(value)
    convert = _converter(annotation)
    return value if convert is None else convert(value)  # msgspec then reports the wrong type.


@functools.lru_cache(maxsize=1_024)
def _converter(annotation: Any) -> Convert | None:
    """How to build a class that msgspec does not know. None if JSON cannot hold it."""
    cls, arguments = class_of(annotation), get_args(annotation)
    if is_pydantic(cls):
        # A strict model accepts dates and their like only from JSON text.
        return lambda value: cls.model_validate_json(msgspec.json.encode(value))
    if cls is os.PathLike:
        return _then(str, Path)
    if issubclass(cls, (*TEXT_TYPES, UUID, collections.UserString)):
        return _then(str, cls)
    if issubclass(cls, (datetime, date, time)):
        return _then(str, cls.fromisoformat)
    if issubclass(cls, timedelta):
        return _then(timedelta, lambda t: cls(t.days, t.seconds, t.microseconds))
    if cls.__module__ == "numpy" and hasattr(cls, "item") and not hasattr(cls, "__len__"):
        return _then(bool | int | float, cls)
    if base := next((base for base in _SCALARS if issubclass(cls, base)), None):
        return _then(base, cls)
    if issubclass(cls, (dict, collections.UserDict)):
        if issubclass(cls, collections.Counter) and arguments:
            arguments = (*arguments, int)
        items = GenericAlias(dict, arguments) if len(arguments) == 2 else dict
        is_default = issubclass(cls, collections.defaultdict)
        return _then(items, functools.partial(cls, None) if is_default else cls)
    if issubclass(cls, _ARRAYS):
        return _then(GenericAlias(list, arguments) if len(arguments) == 1 else list, cls)
    return (lambda value: value) if _json_is_instance(cls) else None


def _then(annotation: Any, build: Convert) -> Convert:
    """Decode as `annotation`, and pass the result to `build`."""
    convert = _via_json(adapt(annotation))
    return lambda value: build(convert(value))


def _json_is_instance(cls: type) -> bool:
    """Whether some parsed JSON is already of this class, as with `object` and `Iterable`."""
    try:
        return any(isinstance(json_type(), cls) for json_type in _JSON_TYPES)
    except TypeError:  # A Protocol that is not runtime-checkable.
        return False
