"""Reading type annotations: what kind each one is, and which annotations it contains."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from types import UnionType
from typing import (
    Annotated,
    Any,
    Final,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec

_QUALIFIERS = (Annotated, Final, Required, NotRequired)


class Field(NamedTuple):
    """A field of a record: a dataclass, attrs class, Struct, TypedDict or NamedTuple."""

    name: str
    annotation: Any
    required: bool


def is_pydantic(cls: object) -> bool:
    """Whether this is a pydantic model class. It does not import pydantic."""
    return isinstance(cls, type) and hasattr(cls, "model_validate_json")


def is_pydantic_type(cls: object) -> bool:
    """Whether this is a class other than a model that pydantic validates, such as `HttpUrl`."""
    return hasattr(cls, "__get_pydantic_core_schema__") and field_names(class_of(cls)) is None


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (Union, UnionType)


def is_alias(annotation: Any) -> bool:
    """Whether this was made by a `type` statement, or by its backport in typing_extensions."""
    return type(class_of(annotation)).__name__ == "TypeAliasType"


def is_subclass(cls: object, bases: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, bases)


def class_of(annotation: Any) -> Any:
    """`list` for `list[int]`, and `int` for `int`."""
    return get_origin(annotation) or annotation


def label(annotation: Any) -> str:
    """An annotation as an error message shows it."""
    return annotation.__name__ if isinstance(annotation, type) else repr(annotation)


def field_names(cls: object) -> tuple[str, ...] | None:
    """The fields of a dataclass, Struct, attrs class or pydantic model. None for other classes."""
    return _field_names(cls) if isinstance(cls, type) else None


@functools.lru_cache(maxsize=1_024)
def _field_names(cls: Any) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__struct_fields__"):
        return tuple(cls.__struct_fields__)
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    return tuple(cls.model_fields) if is_pydantic(cls) else None


def unwrap(annotation: Any) -> Any:
    """The type behind `Annotated`, `NewType`, a `type` alias, a type variable and their like."""
    inner = unwrap_once(annotation)
    return annotation if inner is annotation else unwrap(inner)


def unwrap_once(annotation: Any) -> Any:
    cls = class_of(annotation)
    if any(cls is qualifier for qualifier in _QUALIFIERS) and get_args(annotation):
        return get_args(annotation)[0]
    if isinstance(annotation, NewType):
        return annotation.__supertype__
    if isinstance(annotation, TypeVar):
        constraints = annotation.__constraints__
        return Union[constraints] if constraints else annotation.__bound__ or Any  # noqa: UP007
    if is_alias(annotation):
        arguments = dict(zip(cls.__type_params__, get_args(annotation), strict=False))
        return _substitute(evaluate(cls.__value__, module_globals(cls)), arguments)
    return type(None) if annotation is None else annotation


def evaluate(
    annotation: Any, namespace: dict[str, Any], local: dict[str, Any] | None = None
) -> Any:
    """An annotation with the strings in it resolved. Raises NameError for an undefined name."""

    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    return get_type_hints(holder, namespace, local or {}, include_extras=True)["value"]


def module_globals(definition: Any) -> dict[str, Any]:
    """The names of the module in which a class or an alias is defined."""
    module = sys.modules.get(getattr(definition, "__module__", ""))
    return vars(module) if module else {}


def record_fields(annotation: Any) -> list[Field] | None:
    """The fields of a record, with its type variables filled in. None if it is no record."""
    cls = class_of(annotation)
    required = _required_by_field(cls) if isinstance(cls, type) else None
    if required is None:
        return None
    hints = get_type_hints(cls, include_extras=True)
    arguments = _type_arguments(annotation)
    return [
        Field(name, _substitute(hints.get(name, Any), arguments), is_required)
        for name, is_required in required.items()
    ]


def reachable(annotation: Any) -> Iterator[Any]:
    """An annotation and all those inside it. It does not look into pydantic models."""
    seen, pending = [], [annotation]
    while pending:
        current = pending.pop()
        if current in seen:
            continue
        seen.append(current)
        yield current
        if (inner := unwrap_once(current)) is not current:
            pending.append(inner)
        elif (fields := record_fields(current)) is not None:
            pending += [field.annotation for field in fields]
        elif get_origin(current) is not Literal:
            pending += [each for each in get_args(current) if not isinstance(each, list)]


def _required_by_field(cls: Any) -> dict[str, bool] | None:
    if dataclasses.is_dataclass(cls):
        return {
            field.name: field.default is field.default_factory is dataclasses.MISSING
            for field in dataclasses.fields(cls)
        }
    if issubclass(cls, msgspec.Struct):
        return {field.name: field.required for field in msgspec.structs.fields(cls)}
    if hasattr(cls, "__attrs_attrs__"):
        from attr import NOTHING

        return {field.name: field.default is NOTHING for field in cls.__attrs_attrs__}
    if hasattr(cls, "__required_keys__"):
        # __required_keys__ overlooks a NotRequired that is written as a string.
        return {
            name: name in cls.__required_keys__ and get_origin(hint) is not NotRequired
            for name, hint in get_type_hints(cls, include_extras=True).items()
        }
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return {name: name not in cls._field_defaults for name in cls._fields}
    return None


def _type_arguments(annotation: Any) -> dict[Any, Any]:
    """What each type variable of a generic class, and of its bases, stands for."""
    cls = class_of(annotation)
    own = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    inherited: dict[Any, Any] = {}
    for base in getattr(cls, "__orig_bases__", ()):
        inherited |= {name: _substitute(to, own) for name, to in _type_arguments(base).items()}
    return inherited | own


def _substitute(annotation: Any, arguments: dict[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return arguments.get(annotation, annotation)
    variables = getattr(annotation, "__parameters__", ()) if get_origin(annotation) else ()
    if not (variables and arguments):
        return annotation
    return annotation[tuple(arguments.get(variable, variable) for variable in variables)]
